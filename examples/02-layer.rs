//! Runs a whole MoE block with the bundled experts, on a GPU if the build and the machine have one.

use moeity::*;

const EXPERTS: usize = 4;
const HIDDEN: usize = 8;
const INNER: usize = 16;
const TOKENS: usize = 3;

fn main() -> Result<()> {
    let stream = backend::auto()?.stream()?;
    let spec = Spec::new(EXPERTS, 2).router(Router::softmax().renormalize());
    let mut layer = Layer::local(&stream, &spec, Layout::sorted(), (DType::F32, 64, HIDDEN))?;

    // One buffer stands for the input and for every weight.
    let values = Buffer::from_slice(&stream, &[0.25_f32; INNER * HIDDEN])?;
    let matrix = |rows, cols| values.view(DType::F32, rows, cols);
    let gate = Projection::new(stream.backend(), matrix(EXPERTS, HIDDEN)?)?;
    let expert =
        MlpWeights::new(matrix(INNER, HIDDEN)?, matrix(INNER, HIDDEN)?, matrix(HIDDEN, INNER)?);
    let mut experts = GatedMlp::new(&stream, &[expert; EXPERTS], layer.max_rows()?)?;

    let mut output = Buffer::new(&stream, 4 * TOKENS * HIDDEN)?;
    let pass =
        Forward::new(matrix(TOKENS, HIDDEN)?, &gate, output.view_mut(DType::F32, TOKENS, HIDDEN)?);
    layer.forward(&stream, pass, &mut experts)?;

    let first = output.to_vec::<f32>()?[0];
    println!("{} gives {first:.4}", stream.backend().info().backend);
    assert!((first - 0.6225).abs() < 1e-4);
    Ok(())
}
