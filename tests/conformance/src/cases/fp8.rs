//! The FP8 conversions and scales, as a permute makes them.

use moeity_core::fp8::{Format, GROUP};
use moeity_core::{DType, ScaleLayout, bf16, f16};

use super::permute::{Permuting, SCALE_LAYOUTS, Scales};
use crate::context::{Checked, Context, each, ensure};
use crate::job::Outcome;
use crate::tensor::Tensor;

const FORMATS: [(DType, Format); 2] =
    [(DType::F8E4M3Fn, Format::Fn), (DType::F8E4M3Fnuz, Format::Fnuz)];

/// Quantises `input` with each token in the row of its own number.
fn quantize(context: &Context, input: Tensor, fp8: DType, layout: ScaleLayout) -> Checked<Outcome> {
    let permuting = Permuting {
        scales: Scales::Quantize(fp8, layout),
        ..Permuting::new(1, input.rows, input.cols, context.seed)
    };
    let positions = Tensor::from_integers((DType::I32, input.rows, 1), |token, _| token as i64);
    context.agree(&permuting.job().input_rows("input", input).input("positions", positions))
}

/// Groups that each start with `first` and go on with the next of `values`.
fn groups(dtype: DType, first: f32, values: &[f32]) -> Tensor {
    let shape = (dtype, values.len().div_ceil(GROUP - 1), GROUP);
    Tensor::from_floats(shape, |row, col| match col {
        0 => first,
        _ => values.get(row * (GROUP - 1) + col - 1).copied().unwrap_or(0.0),
    })
}

/// With a scale of 1, each code's value, each midpoint, and the f32 on either side of both.
pub fn every_code_and_boundary(context: &Context) -> Checked {
    each(FORMATS, |&(dtype, format)| {
        let mut table = vec![(f32::INFINITY, format.largest())];
        for code in (0..=format.largest()).filter(|&code| format.decode(code) <= format.target()) {
            let value = format.decode(code);
            table.extend([(value, code), (value.next_down().max(0.0), code)]);
            if value < format.target() {
                let middle = (value + format.decode(code + 1)) / 2.0;
                table.extend([(value.next_up(), code), (middle.next_down(), code)]);
                table.extend([(middle, code + code % 2), (middle.next_up(), code + 1)]);
            }
        }
        let negative = |code| if code == 0 && format == Format::Fnuz { 0 } else { code | 0x80 };
        table.extend(table.clone().into_iter().map(|(value, code)| (-value, negative(code))));
        table.push((f32::NAN, format.nan()));

        let values: Vec<f32> = table.iter().map(|entry| entry.0).collect();
        let input = groups(DType::F32, format.target(), &values);
        let outcome = quantize(context, input, dtype, ScaleLayout::RowMajor)?;
        ensure!(outcome.get("scales").floats().iter().all(|&s| s == 1.0), "a scale is not 1");
        let codes = outcome.get("output").bytes.chunks(GROUP).flat_map(|group| &group[1..]);
        for (&(value, expected), &code) in table.iter().zip(codes) {
            let right = code == expected || (value.is_nan() && format.decode(code).is_nan());
            ensure!(right, "{value:e} became {code:#04x}, expected {expected:#04x}");
        }
        Ok(())
    })
}

/// Every bf16 and f16, first with a scale of 1 where that is possible and then among its like.
pub fn every_half_value(context: &Context) -> Checked {
    let inputs = [DType::BF16, DType::F16].into_iter().flat_map(|half| FORMATS.map(|f| (half, f)));
    each(inputs, |&(half, (dtype, format))| {
        let value = |bits| match half {
            DType::F16 => f16::from_bits(bits).to_f32(),
            _ => bf16::from_bits(bits).to_f32(),
        };
        let values: Vec<f32> = (0..=u16::MAX).map(value).collect();
        quantize(context, groups(half, format.target(), &values), dtype, ScaleLayout::RowMajor)?;
        let in_order =
            Tensor::from_integers((half, 64, 1024), |row, col| (row * 1024 + col) as i64);
        quantize(context, in_order, dtype, ScaleLayout::Ue8m0ColumnMajor).map(drop)
    })
}

/// Largest magnitudes at the floor, at the top of f32, and around each power of two of the scale.
pub fn scales(context: &Context) -> Checked {
    let inputs = FORMATS.into_iter().flat_map(|f| SCALE_LAYOUTS.iter().map(move |&l| (f, l)));
    each(inputs, |&((dtype, format), layout)| {
        let powers = (-24..=119).step_by(11).map(|power| format.target() * 2_f32.powi(power));
        let mut largest = vec![0.0, 1e-45, f32::MAX, f32::INFINITY, f32::NAN];
        largest.extend(powers.chain([1e-4]).flat_map(|x: f32| [x.next_down(), x, -x.next_up()]));
        // Six groups, the last one short, each with its largest value in another place.
        let input = Tensor::from_floats((DType::F32, largest.len(), 5 * GROUP + 64), |row, col| {
            let amax = largest[(row + col / GROUP) % largest.len()];
            if col % 64 == (row * 7) % 64 { amax } else { amax * ((col % 61) as f32 / 64.0) }
        });
        quantize(context, input, dtype, layout).map(drop)
    })
}
