//! Puts an engine's own GEMM between permute and combine, in the blocks that vLLM's kernel takes.

use moeity::*;

const BLOCK: usize = 4;

/// Expert e multiplies by e + 1. A real one would queue a kernel on `stream`.
fn my_gemm(stream: &Stream, mut batch: ExpertBatch<'_>) -> Result<()> {
    let blocks = batch.index().block_experts.expect("the layout has blocks");
    for (block, expert) in stream.read::<i32>(blocks)?.into_iter().enumerate() {
        for row in (block * BLOCK..(block + 1) * BLOCK).take_while(|_| expert >= 0) {
            // The output is the input's own memory here.
            batch
                .output()
                .host_row_mut::<f32>(row)?
                .iter_mut()
                .for_each(|x| *x *= (expert + 1) as f32);
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let stream = backend::cpu()?.stream()?;
    let spec = Spec::new(4, 2).router(Router::softmax().renormalize());
    let mut layer = Layer::local(&stream, &spec, Layout::aligned(BLOCK), (DType::F32, 16, 2))?;

    let hidden = [1.0_f32, 2.0, 10.0, 20.0];
    let logits = [9.0_f32, 9.0, 0.0, 0.0, 0.0, 0.0, 9.0, 9.0];
    let (routing, mut output) = (RouteInput::new(View::new(&logits, 2, 4)?), [0.0_f32; 4]);
    let pass =
        Forward::with_logits(View::new(&hidden, 2, 2)?, routing, ViewMut::new(&mut output, 2, 2)?);
    layer.forward(&stream, pass, &mut my_gemm)?;

    println!("{hidden:?} becomes {output:?}");
    assert_eq!(output, [1.5, 3.0, 35.0, 70.0]);
    Ok(())
}
