//! `reference::decode` beside each format's own library.

use moeity_core::{Weight, WeightFormat, reference};
use moeity_formats::{Tensor, TensorFile};

use crate::support::data;

/// As in `tests/data/decoders/make.py`.
fn digest(row: &[f32]) -> i64 {
    let bits = |value: f32| if value.is_nan() { 0x7fc0_0000 } else { (value + 0.0).to_bits() };
    row.iter().zip((1..).step_by(2)).map(|(&value, factor)| i64::from(bits(value)) * factor).sum()
}

#[test]
fn every_code_of_every_format_has_its_librarys_value() {
    let file = TensorFile::open(data("decoders/codes.safetensors")).unwrap();
    let (names, mut formats, mut faults) = (file.names(), Vec::new(), Vec::new());
    for case in names.iter().filter_map(|name| name.strip_suffix(".digests")) {
        let tensors = ["codes", "scales", "zero_points", "factor", "divisor", "digests"]
            .map(|part| file.tensor(&format!("{case}.{part}")).ok());
        let [codes, scales, zero_points] =
            [0, 1, 2].map(|it| tensors[it].as_ref().map(|it| it.view().unwrap()));
        let (codes, scales) = (codes.unwrap(), || scales.unwrap());
        let number = |index: usize| tensors[index].as_ref().and_then(Tensor::floats).unwrap()[0];
        let weight = match case {
            "fp8" | "mxfp8" => Weight::fp8(codes, scales(), [1, codes.cols()]),
            "mxfp4" | "mxfp4_gpt_oss" => Weight::mxfp4(codes, scales()),
            "nvfp4" => Weight::nvfp4(codes, scales(), number(3)),
            "nvfp4_ct" => Weight::nvfp4_divided(codes, scales(), number(4)),
            "int4" | "int4_asymmetric" => Weight::int4(codes, scales(), zero_points),
            _ => {
                let number = case.strip_prefix("gguf_").unwrap().parse().unwrap();
                Weight::gguf(WeightFormat::from_gguf_type(number).unwrap(), codes)
            }
        };
        let values = reference::decode(&weight).unwrap();
        let expected = tensors[5].as_ref().and_then(Tensor::integers).unwrap();
        let rows = values.chunks(values.len() / expected.len()).zip(expected).enumerate();
        let wrong: Vec<_> =
            rows.filter(|(_, (row, sum))| digest(row) != *sum).map(|it| it.0).collect();
        faults.extend((!wrong.is_empty()).then(|| format!("{case}: rows {wrong:?}")));
        formats.push(weight.format());
    }
    assert!(faults.is_empty(), "{faults:#?}");
    for format in WeightFormat::ALL.iter().filter(|format| format.float_type().is_none()) {
        assert!(formats.contains(format), "no case is in {format}");
    }
}
