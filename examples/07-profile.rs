//! Times an engine's own work and our stages, without waiting for the device until the end.

use moeity::profile::{Options, Profiler, Scope, Window};
use moeity::*;

fn main() -> Result<()> {
    let stream = &backend::auto()?.stream()?;
    let moe = Moe::plan(stream.backend(), &Spec::new(64, 4).router(Router::softmax()))?;
    let logits = Buffer::from_slice(stream, &[0.5_f32; 16 * 64])?;
    let mut routes = Buffer::new(stream, 1024)?;

    // MOEITY_PROFILE would open a window with no change to the program.
    let profiler = Profiler::new(stream, Options::new().ignore_environment())?;
    profiler.control().start(Window::new().first_step(2).steps(3))?;
    for _ in 0..10 {
        profiler.begin_step(stream, PassKind::Decode)?;
        for layer in 0..2 {
            let [ids, weights] = routes.split([(DType::I32, 16, 4), (DType::F32, 16, 4)])?;
            let input = RouteInput::new(logits.view(DType::F32, 16, 64)?);
            profiler.span(stream, Scope::new("route").layer(layer), || {
                moe.route(stream, &input, ids, weights)
            })?;
        }
        profiler.end_step(stream)?;
    }

    let trace = profiler.collect(stream)?;
    trace.steps.iter().for_each(|step| println!("{step}"));
    assert_eq!(trace.statistics().iter().map(|it| it.count).collect::<Vec<_>>(), [3, 3]);
    Ok(())
}
