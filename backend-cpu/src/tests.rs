//! What needs a backend with AVX-512's shapes, which not every machine can run.

use moeity_conformance::sample_outputs;
use moeity_core::{DType, GatedMlp, MlpWeights, Precision, View, ViewMut, bf16, f16};

use super::*;

fn sixteen_lanes() -> Result<Backend> {
    let runtime = HostRuntime::new(DeviceInfo::new("cpu", std::env::consts::ARCH, "16 lanes"));
    // SAFETY: plain arrays need no instruction set.
    let tiles = unsafe { TileKernels::plain::<lanes::paired::Paired>() };
    Ok(Parts { pool: Pool::new(2).unwrap(), runtime }.backend(simd::Scalar::<16>, tiles))
}

mod conformance {
    moeity_conformance::tests!([
        moeity_conformance::Target::new(|_| crate::tests::sixteen_lanes())
    ]);
}

#[test]
fn two_rows_in_a_vector_give_the_bits_of_one() -> Result<()> {
    let (one, two) =
        (Cpu::new().instruction_set(InstructionSet::Scalar).backend()?, sixteen_lanes()?);
    for precision in [Precision::F32, Precision::BF16, Precision::Int8] {
        assert!(sample_outputs(&one, precision) == sample_outputs(&two, precision), "{precision}");
    }
    Ok(())
}

/// Both products are longer than a panel widens at once, and end within a block and a tile.
#[test]
fn long_products_have_the_same_bits_in_any_batch_on_any_instruction_set() -> Result<()> {
    let (rows, hidden, inner) = (11, 1571, 803);
    let value = |i: usize| (i.wrapping_mul(2_654_435_761) % 2003) as f32 / 20_000.0 - 0.05;
    let singles: Vec<f32> = (0..3 * hidden * inner).map(value).collect();
    let brains: Vec<_> = singles.iter().map(|&x| bf16::from_f32(x)).collect();
    let halves: Vec<_> = singles.iter().map(|&x| f16::from_f32(x)).collect();
    let input = View::new(&singles[7..][..rows * hidden], rows, hidden)?;
    let sets = InstructionSet::available().map(|set| Cpu::new().instruction_set(set).backend());
    let backends = sets.chain([sixteen_lanes()]).collect::<Result<Vec<_>>>()?;

    let len = hidden * inner;
    for all in
        [View::new(&singles, 3, len)?, View::new(&brains, 3, len)?, View::new(&halves, 3, len)?]
    {
        let dtype: DType = all.dtype();
        let matrix = |i, rows, cols| all.slice_rows(i..i + 1)?.reshape(dtype, rows, cols);
        let weights = [MlpWeights::new(
            matrix(0, inner, hidden)?,
            matrix(1, inner, hidden)?,
            matrix(2, hidden, inner)?,
        )];
        let mut outputs = Vec::new();
        for (backend, batch) in backends.iter().flat_map(|backend| [(backend, 3), (backend, rows)])
        {
            let (stream, mut output) = (backend.stream()?, vec![0.0_f32; rows * hidden]);
            let mut mlp = GatedMlp::new(&stream, &weights, rows)?;
            for (start, output) in (0..).step_by(batch).zip(output.chunks_mut(batch * hidden)) {
                let count = output.len() / hidden;
                mlp.run_dense(
                    &stream,
                    input.slice_rows(start..start + count)?,
                    ViewMut::new(output, count, hidden)?,
                )?;
            }
            outputs.push(output);
        }
        assert!(outputs[0].iter().all(|x| x.is_normal()));
        assert_eq!(outputs.iter().position(|output| *output != outputs[0]), None, "{dtype}");
    }
    Ok(())
}
