//! Every code of the one-byte scales, which random weights do not reach.

use moeity_core::{
    Activation, Backend, DType, GatedMlp, MlpSpec, MlpWeights, Result, View, ViewMut, Weight,
    WeightFormat, reference,
};
use moeity_cpu::{Cpu, InstructionSet};

const ROWS: usize = 256;

/// The bits of the first column of `down`, with one pattern for all NaNs.
fn first_column(backend: &Backend, down: Weight<'_>) -> Result<Vec<u32>> {
    let (stream, mut one_hot, mut output) =
        (backend.stream()?, vec![0.0_f32; 32 * ROWS], [0.0_f32; ROWS]);
    one_hot[0] = 1.0;
    let expert = MlpWeights::ungated(Weight::float(View::new(&one_hot, 32, ROWS)?), down);
    let spec = MlpSpec::new().activation(Activation::Relu);
    let mut mlp = GatedMlp::with_spec(&stream, &[expert], spec, 1)?;
    mlp.run_dense(&stream, View::vector(&one_hot[..ROWS]), ViewMut::vector(&mut output))?;
    Ok(output.map(|x| if x.is_nan() { u32::MAX } else { x.to_bits() }).into())
}

#[test]
fn every_scale_has_the_value_that_the_reference_gives_it() -> Result<()> {
    let all = Vec::from_iter(0..=u8::MAX);
    let twice = Vec::from_iter(all.iter().flat_map(|&code| [code; 2]));
    let blocks = Vec::from_iter(all.iter().flat_map(|&code| [code].into_iter().chain([0x11; 16])));
    let (halves, ones) = ([0x11_u8; 16 * ROWS], [0x38_u8; 32 * ROWS]);
    let (nibbles, exponents) = (View::new(&halves, ROWS, 16)?, View::new(&all, ROWS, 1)?);
    for weight in [
        Weight::mxfp4(nibbles, exponents),
        Weight::gguf(WeightFormat::GgufMxfp4, View::new(&blocks, ROWS, 17)?),
        Weight::nvfp4(nibbles, View::from_bytes(&twice, DType::F8E4M3Fn, ROWS, 2)?, 0.3),
        Weight::fp8(View::from_bytes(&ones, DType::F8E4M3Fn, ROWS, 32)?, exponents, [1, 32]),
    ] {
        let expected = first_column(&reference::backend(), weight)?;
        for set in InstructionSet::available() {
            let found = first_column(&Cpu::new().instruction_set(set).backend()?, weight)?;
            assert_eq!(found, expected, "{} on {set}", weight.format());
        }
    }
    Ok(())
}
