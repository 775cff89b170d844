//! A layer on ids from the engine's own router, with experts that gather their input.

use moeity::backend::{Cpu, reference};
use moeity::{
    DType, ExpertBatch, Experts, Forward, GatedMlp, Layer, Layout, MlpSpec, MlpWeights, Precision,
    Result, Spec, Stream, View, ViewMut, Weight, WeightFormat, bf16,
};

const EXPERTS: usize = 5;
const TOKENS: usize = 23;
const HIDDEN: usize = 64;

/// Q8_0 blocks with the scale 2⁻¹⁰.
fn blocks(rng: &mut fastrand::Rng, values: usize) -> Vec<u8> {
    let byte = |index: usize| if index % 34 < 2 { [0, 0x14][index % 34] } else { rng.u8(..) };
    (0..values / 32 * 34).map(byte).collect()
}

/// `permutes` hides the experts in a closure, which cannot gather.
fn output(
    stream: &Stream,
    spec: Spec,
    layout: Layout,
    precision: Precision,
    permutes: bool,
) -> Result<Vec<f32>> {
    let rng = &mut fastrand::Rng::with_seed(1);
    let (gate_up, down) = (blocks(rng, EXPERTS * 64 * HIDDEN), blocks(rng, EXPERTS * HIDDEN * 32));
    let hidden = Vec::from_iter((0..TOKENS * HIDDEN).map(|_| bf16::from_f32(rng.f32() - 0.5)));
    let ids = Vec::from_iter((0..TOKENS * 2).map(|_| rng.i64(-1..EXPERTS as i64)));
    let weights = Vec::from_iter(ids.iter().map(|_| rng.f32()));

    let q8 = |bytes, rows, blocks: usize| {
        View::new::<u8>(bytes, rows, 34 * blocks).map(|it| Weight::gguf(WeightFormat::Q8_0, it))
    };
    let stacked = MlpWeights::concatenated(
        q8(&gate_up[..], EXPERTS * 64, 2)?,
        q8(&down[..], EXPERTS * HIDDEN, 1)?,
    );
    let mut layer = Layer::without_router(stream, &spec, layout, (DType::BF16, TOKENS, HIDDEN))?;
    let mlp_spec = MlpSpec::new().precision(precision);
    let mut mlp =
        GatedMlp::with_spec(stream, &stacked.unstack(EXPERTS)?, mlp_spec, layer.max_rows()?)?;
    assert!(mlp.can_gather());

    let mut output = vec![0.0; TOKENS * HIDDEN];
    let pass = Forward::with_routes(
        View::new(&hidden, TOKENS, HIDDEN)?,
        View::new(&ids, TOKENS, 2)?,
        View::new(&weights, TOKENS, 2)?,
        ViewMut::new(&mut output, TOKENS, HIDDEN)?,
    );
    if permutes {
        layer.forward(stream, pass, &mut |stream: &Stream, batch: ExpertBatch<'_>| {
            assert!(batch.gather().is_none());
            mlp.run(stream, batch)
        })?;
    } else {
        layer.forward(stream, pass, &mut mlp)?;
    }
    assert_eq!(layer.routes()?.0.rows(), 0);
    Ok(output)
}

#[test]
fn gathering_gives_the_bits_of_permuting() -> Result<()> {
    let layouts =
        [Layout::sorted(), Layout::aligned(16), Layout::aiter(32), Layout::masked(2 * TOKENS)];
    for stream in [reference().stream()?, Cpu::new().threads(3).backend()?.stream()?] {
        for spec in [Spec::new(EXPERTS, 2), Spec::new(EXPERTS, 2).weight_on_input()] {
            for precision in [Precision::F32, Precision::BF16, Precision::Int8] {
                let expected = output(&stream, spec, Layout::sorted(), precision, true)?;
                assert!(expected.iter().any(|x| x.abs() > 1e-3));
                for layout in layouts {
                    let found = output(&stream, spec, layout, precision, false)?;
                    assert!(found == expected, "{precision}, {layout:?}, {spec:?}");
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_layer_without_a_router_says_so() -> Result<()> {
    let (stream, spec) = (reference().stream()?, Spec::new(2, 1));
    let mut layer = Layer::without_router(&stream, &spec, Layout::sorted(), (DType::F32, 1, 2))?;
    let (row, mut output) = (View::new(&[0.0_f32; 2], 1, 2)?, [0.0_f32; 2]);
    let pass =
        Forward::with_logits(row, moeity::RouteInput::new(row), ViewMut::vector(&mut output));
    let error = layer.forward(&stream, pass, &mut |_: &Stream, _: ExpertBatch<'_>| Ok(()));
    assert_eq!(error.unwrap_err().to_string(), "`spec` has no router");
    Ok(())
}
