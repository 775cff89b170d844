//! The bundled experts' activations, and what they refuse.

use moeity_core::DType::{BF16, F8E4M3Fn, F32, I32, U8};
use moeity_core::{
    Activation, DType, ExpertBatch, Experts, GatedMlp, Gather, Layout, MlpSpec, MlpWeights,
    RowIndex, Shape, View, ViewMut, Weight, WeightFormat, reference,
};

#[test]
fn activations_agree_with_pytorch() {
    let gates = [-30.0, -2.5, -0.3, 0.01, 0.6, 3.0, 9.0];
    let ups = [1.0, -9.0, 0.02, 2.0, -0.7, 8.0, -1.5];
    let limit = 2.0;
    // From PyTorch 2.13, in f64.
    #[rustfmt::skip]
    let cases: [(Activation, [f64; 7]); 9] = [
        (Activation::Silu, [-2.807287e-12, 1.706809, -0.002553345, 0.01005, -0.2711756, 22.86178, -13.49833]),
        (Activation::GeluTanh, [0.0, 0.1357584, -0.002292582, 0.01007979, -0.3047906, 23.9709, -13.5]),
        (Activation::Relu, [0.0, 0.0, 0.0, 0.02, -0.42, 24.0, -13.5]),
        (Activation::ReluSquared, [0.0, 0.0, 0.0, 0.0002, -0.252, 72.0, -121.5]),
        (Activation::ClampedSilu { limit }, [-2.807287e-12, 0.3792909, -0.002553345, 0.01005, -0.2711756, 3.523188, -2.642391]),
        (Activation::CappedSilu { limit }, [-2.807287e-12, 0.3792909, -0.002553345, 0.01005, -0.2711756, 4.0, -3.0]),
        (Activation::SwigluOai { alpha: 1.702, limit }, [-4.00936e-21, 0.03498617, -0.1147662, 0.01512765, 0.1323371, 5.806976, -0.9678293]),
        (Activation::Situ { gate_cap: 4.0, up_cap: Some(25.0) }, [-3.741052e-13, 1.452347, -0.002548568, 0.01002859, -0.2690897, 18.72599, -5.860402]),
        (Activation::Situ { gate_cap: 4.0, up_cap: None }, [-3.743047e-13, 1.514553, -0.002548568, 0.01004998, -0.26916, 19.36085, -5.867433]),
    ];
    for (activation, expected) in cases {
        for ((gate, up), expected) in gates.into_iter().zip(ups).zip(expected) {
            let found = f64::from(activation.of_gate(gate) * activation.of_up(up));
            let is_close = (found - expected).abs() <= 5e-6 * expected.abs();
            assert!(is_close, "{activation:?} of {gate} and {up} is {found}, not {expected}");
        }
        assert!(activation.of_gate(f32::NAN).is_nan() && activation.of_up(f32::NAN).is_nan());
    }
}

fn zeros(dtype: DType, rows: usize, cols: usize) -> View<'static> {
    static MEMORY: [u64; 1 << 14] = [0; _];
    let bytes = &bytemuck::cast_slice(&MEMORY)[..rows * cols * dtype.size()];
    View::from_bytes(bytes, dtype, rows, cols).unwrap()
}

fn refusal(experts: &[MlpWeights<'_>], spec: MlpSpec) -> String {
    let stream = reference::backend().stream().unwrap();
    GatedMlp::with_spec(&stream, experts, spec, 1).unwrap_err().to_string()
}

#[test]
fn a_weight_whose_parts_do_not_fit_is_refused() {
    let (fp8, nibbles, words) = (zeros(F8E4M3Fn, 12, 256), zeros(U8, 12, 128), zeros(I32, 12, 32));
    let refused = [
        (
            Weight::fp8(fp8, zeros(F32, 1, 1), [128, 128]),
            "`scales` has shape [1, 1], expected [1, 2]",
        ),
        (Weight::fp8(fp8, zeros(I32, 1, 2), [128, 128]), "`scales` has type i32"),
        (Weight::fp8(fp8, zeros(F32, 12, 16), [1, 16]), "or a multiple of 32 columns"),
        (Weight::fp8(fp8, zeros(F32, 1, 1), [0, 0]), "a scale for each [0, 0] values"),
        (Weight::fp8(nibbles, zeros(F32, 1, 1), [128, 128]), "`up` has type u8, expected e4m3fn"),
        (Weight::mxfp4(nibbles, zeros(U8, 12, 4)), "expected [12, 8]"),
        (Weight::mxfp4(zeros(U8, 12, 20), zeros(U8, 12, 1)), "whole mxfp4 blocks"),
        (Weight::nvfp4(nibbles, zeros(F8E4M3Fn, 12, 16), f32::NAN), "the global scale NaN"),
        (Weight::nvfp4_divided(nibbles, zeros(F8E4M3Fn, 12, 16), 0.0), "the global scale 0"),
        (Weight::int4(words, zeros(BF16, 12, 3), None), "columns that divide 256"),
        (Weight::int4(words, zeros(BF16, 12, 0), None), "columns that divide 256"),
        (Weight::int4(words, zeros(BF16, 12, 8), Some(zeros(I32, 1, 8))), "expected [2, 8]"),
        (Weight::gguf(WeightFormat::Q4K, nibbles), "whole q4_k blocks, which have 144 bytes"),
        (Weight::gguf(WeightFormat::Mxfp4, nibbles), "is mxfp4, which is no GGUF type"),
        (Weight::gguf(WeightFormat::F16, zeros(F32, 12, 128)), "has type f32, expected f16"),
        (Weight::float(zeros(F32, 12, 256)).bias(zeros(F32, 1, 11)), "expected 12 elements"),
        (Weight::transposed(zeros(F32, 12, 256)), "`down` has shape [256, 12], expected [12, 256]"),
    ];
    for (up, says) in refused {
        let expert = MlpWeights::ungated(up, Weight::float(zeros(F32, 256, 12)));
        let found = refusal(&[expert], MlpSpec::new());
        assert!(found.contains(says), "{found}");
    }
}

#[test]
fn experts_that_do_not_go_together_are_refused() {
    let square = Weight::float(zeros(F32, 32, 32));
    let plain = MlpWeights::ungated(square, square);
    let other = MlpWeights::ungated(square, Weight::gguf(WeightFormat::Q4_0, zeros(U8, 32, 18)));
    assert!(refusal(&[plain, other], MlpSpec::new()).contains("number 1 is not as the first"));
    let odd = MlpWeights::interleaved(Weight::float(zeros(F32, 63, 32)), square);
    assert!(refusal(&[odd], MlpSpec::new()).contains("`gate_up` has shape [63, 32]"));
    let no_limit = MlpSpec::new().activation(Activation::ClampedSilu { limit: 0.0 });
    assert!(refusal(&[plain], no_limit).contains("finite and positive"));
    assert!(plain.unstack(3).unwrap_err().to_string().contains("equal rows for 3 experts"));
}

/// What one expert says to three rows of 640, with scales that may be column-major.
fn run_rows(dtype: DType, scales: Option<(Shape, bool)>, gathers: bool) -> Result<(), String> {
    let (stream, zeros) = (reference::backend().stream().unwrap(), [0_u32; 3 * 640]);
    let view = |(dtype, rows, cols): Shape| {
        let bytes = &bytemuck::cast_slice(&zeros)[..rows * cols * dtype.size()];
        View::from_bytes(bytes, dtype, rows, cols).unwrap()
    };
    let weights = MlpWeights::new(view((F32, 1, 640)), view((F32, 1, 640)), view((F32, 640, 1)));
    let index = RowIndex::new(Layout::sorted(), View::vector(&[3_u32]), View::vector(&[0_u32]));
    let (input, mut output) = (view((dtype, 3, 640)), [0.0_f32; 3 * 640]);
    let output = ViewMut::new(&mut output, 3, 640).unwrap();
    let batch = match gathers {
        true => ExpertBatch::gathered(input, Gather::new(view((I32, 1, 3)), 1), output, index),
        false => ExpertBatch::new(input, output, index),
    };
    let batch = match scales {
        Some((shape, true)) => batch.with_scales_column_major(view(shape)),
        Some((shape, false)) => batch.with_scales(view(shape)),
        None => batch,
    };
    let mut mlp = GatedMlp::new(&stream, &[weights], 3).unwrap();
    mlp.run(&stream, batch).map_err(|error| error.to_string())
}

#[test]
fn aiters_packed_indices_are_not_gathered_by() {
    let (stream, values, mut output) = (reference::backend().stream().unwrap(), [1_f32], [0_f32]);
    let (one, words) = (View::new(&values, 1, 1).unwrap(), View::vector(&[0_u32]));
    let index = RowIndex::new(Layout::aiter(16), View::vector(&[1_u32]), words);
    let output = ViewMut::new(&mut output, 1, 1).unwrap();
    let batch = ExpertBatch::gathered(one, Gather::new(words, 1), output, index);
    let mut mlp = GatedMlp::new(&stream, &[MlpWeights::new(one, one, one)], 1).unwrap();
    assert!(mlp.run(&stream, batch).unwrap_err().to_string().contains("packed indices"));
}

#[test]
fn fp8_rows_need_scales_that_fit() {
    for scales in [((F32, 3, 5), false), ((F32, 5, 3), true), ((DType::U32, 2, 4), true)] {
        assert_eq!(run_rows(F8E4M3Fn, Some(scales), false), Ok(()));
    }
    for (dtype, scales, gathers, cause) in [
        (F8E4M3Fn, None, false, "`input` is e4m3fn, but has no scales"),
        (BF16, Some(((F32, 3, 5), false)), false, "are for FP8 rows, but the input is bf16"),
        (F8E4M3Fn, Some(((F32, 3, 5), false)), true, "only floats can be gathered"),
        (F8E4M3Fn, Some(((U8, 3, 5), false)), false, "expected f32 or i32 or u32"),
        (F8E4M3Fn, Some(((F32, 5, 4), false)), false, "[3, 5], row-major"),
        (F8E4M3Fn, Some(((F32, 2, 5), false)), false, "[3, 5], row-major"),
        (F8E4M3Fn, Some(((I32, 3, 5), false)), false, "[3, 2], row-major, with one for each 512"),
        (F8E4M3Fn, Some(((F32, 5, 2), true)), false, "[5, at least 3], column-major"),
        (F8E4M3Fn, Some(((F32, 4, 4), true)), false, "[5, at least 3], column-major"),
    ] {
        let error = run_rows(dtype, scales, gathers).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
