//! The profiler as an engine uses it.

mod amd;
mod analysis;
mod breakdown;
mod engine;
mod files;
mod foreign;
mod layer;
mod planted;
mod spans;
mod steps;
mod windows;

use moeity::backend::{self, Lanes, Simulator};
use moeity::profile::{Options, Profiler, Trace, Window};
use moeity::{PassKind, Result, Stream};

/// Quotes, markup, SQL and a terminal's escape.
const HOSTILE: &str =
    "\"a\" </title><script>alert('é')</script>\\ '); DROP TABLE x;--\n\x1b[2J&amp;";

fn simulated(lanes: Lanes) -> Stream {
    Simulator::new(lanes).backend().stream().unwrap()
}

fn streams() -> [Stream; 4] {
    let [reference, cpu] =
        [backend::reference(), backend::cpu().unwrap()].map(|it| it.stream().unwrap());
    [reference, cpu, simulated(Lanes::ThirtyTwo), simulated(Lanes::SixtyFour)]
}

fn idle(stream: &Stream, options: Options) -> Profiler {
    Profiler::new(stream, options.ignore_environment()).unwrap()
}

fn recording(stream: &Stream, options: Options) -> Profiler {
    let profiler = idle(stream, options);
    profiler.control().start(Window::new()).unwrap();
    profiler
}

/// One decode step of `work`, collected.
fn step(profiler: &Profiler, stream: &Stream, work: impl FnOnce() -> Result<()>) -> Trace {
    profiler.begin_step(stream, PassKind::Decode).unwrap();
    work().unwrap();
    profiler.end_step(stream).unwrap();
    profiler.collect(stream).unwrap()
}
