//! The FP8 formats against their definition. The conformance suite holds each backend to them.

use moeity_core::fp8::{self, Format};

const FORMATS: [(Format, i32); 2] = [(Format::Fn, 7), (Format::Fnuz, 8)];

fn nan_codes(format: Format) -> &'static [u8] {
    if format == Format::Fn { &[0x7f, 0xff] } else { &[0x80] }
}

#[test]
fn every_code_has_its_value() {
    for (format, bias) in FORMATS {
        for code in 0..=u8::MAX {
            let value = format.decode(code);
            if nan_codes(format).contains(&code) {
                assert!(value.is_nan(), "{format:?} {code:#x}");
                continue;
            }
            let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
            let magnitude = match exponent {
                0 => fraction * 2_f32.powi(1 - bias),
                _ => (1.0 + fraction) * 2_f32.powi(exponent - bias),
            };
            let expected = if code < 0x80 { magnitude } else { -magnitude };
            assert_eq!(value.to_bits(), expected.to_bits(), "{format:?} {code:#x}");
            assert_eq!(format.encode(value), code, "{format:?} {value}");
        }
    }
}

#[test]
fn every_boundary_rounds_to_nearest_even() {
    for (format, _) in FORMATS {
        for code in 0..format.largest() {
            let middle = (format.decode(code) + format.decode(code + 1)) / 2.0;
            let even = code + code % 2;
            for (x, code) in
                [(middle.next_down(), code), (middle, even), (middle.next_up(), code + 1)]
            {
                let negative = if (format, code) == (Format::Fnuz, 0) { 0 } else { code | 0x80 };
                assert_eq!(
                    [format.encode(x), format.encode(-x)],
                    [code, negative],
                    "{format:?} {x}"
                );
            }
        }
    }
}

#[test]
fn large_values_saturate() {
    for (format, largest) in [(Format::Fn, 448_f32), (Format::Fnuz, 240.0)] {
        for x in [largest, largest.next_up(), largest * 1.1, f32::MAX, f32::INFINITY] {
            let round_trip = |x| format.decode(format.encode(x));
            assert_eq!([round_trip(x), round_trip(-x)], [largest, -largest], "{format:?} {x}");
        }
        for nan in [f32::NAN, -f32::NAN] {
            assert_eq!(format.encode(nan), nan_codes(format)[0]);
        }
    }
}

#[test]
fn a_scale_ignores_what_is_not_finite() {
    let values = [1.0, f32::NAN, -896.0, f32::INFINITY];
    assert_eq!([Format::Fn.scale(&values), Format::Fnuz.scale(&values)], [2.0, 4.0]);
    assert_eq!(Format::Fn.scale(&[0.0, f32::NAN]), 1e-4 / 448.0);
}

#[test]
fn ue8m0_rounds_up_to_a_power_of_two() {
    for exponent in 2..254 {
        let power = fp8::from_ue8m0(exponent);
        assert_eq!(f64::from(power), 2_f64.powi(i32::from(exponent) - 127));
        let around = [power.next_down(), power, power.next_up()].map(fp8::ue8m0);
        assert_eq!(around, [exponent, exponent, exponent + 1]);
    }
}
