//! Chooses each token's experts, as DeepSeek-V3 does. It needs no feature and no other crate.

use moeity::{Moe, Result, RouteInput, Router, Spec, View, ViewMut, backend};

fn main() -> Result<()> {
    let (tokens, experts, top_k) = (2, 256, 8);
    let router = Router::sigmoid().groups(8, 4).renormalize().scale(2.5);
    let cpu = backend::cpu()?;
    let moe = Moe::plan(&cpu, &Spec::new(experts, top_k).router(router))?;

    let logits: Vec<f32> = (0..tokens * experts).map(|index| (index as f32).sin()).collect();
    let bias = vec![0.0_f32; experts];
    let (mut ids, mut weights) = (vec![0_i32; tokens * top_k], vec![0_f32; tokens * top_k]);
    moe.route(
        &cpu.stream()?,
        &RouteInput::new(View::new(&logits, tokens, experts)?).bias(View::vector(&bias)),
        ViewMut::new(&mut ids, tokens, top_k)?,
        ViewMut::new(&mut weights, tokens, top_k)?,
    )?;

    for (ids, weights) in ids.chunks(top_k).zip(weights.chunks(top_k)) {
        println!("experts {ids:?}, weights {weights:.3?}");
        assert!((weights.iter().sum::<f32>() - 2.5).abs() < 1e-5);
    }
    Ok(())
}
