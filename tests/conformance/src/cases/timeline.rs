//! The profiler's marks, and the ring that takes them to the host.

use std::time::Duration;

use fastrand::Rng;
use moeity_core::limits::MAX_EXPERT_SLOTS;
use moeity_core::timeline::MarkKind::{self, Begin, CloseStep, End, OpenStep};
use moeity_core::timeline::{Mark, Timeline};
use moeity_core::{Buffer, DType, Result, Stream};

use crate::context::{Checked, Context, ensure, expect};
use crate::device::Device;
use crate::strategies::{seed, size};
use crate::values::pick;

fn without_ticks(marks: &[Mark]) -> Vec<Mark> {
    marks.iter().map(|&mark| Mark { ticks: 0, ..mark }).collect()
}

/// What the host finds after each batch of marks in any order. It does not always look, so the ring
/// fills.
fn readings(device: &Device, capacity: usize, seed: u64) -> Result<Vec<(Vec<Mark>, u64, u64)>> {
    let rng = &mut Rng::with_seed(seed);
    let count = |_| pick(rng, &[0, 0, 1, 7, 4096, -1, i32::MAX, i32::MIN]);
    let counts =
        Buffer::from_slice(&device.stream, &Vec::from_iter((0..MAX_EXPERT_SLOTS).map(count)))?;
    let (mut timeline, mut found) = (Timeline::new(&device.stream, capacity, true)?, Vec::new());
    for batch in (0..8).rev() {
        device.submit(|stream| {
            (0..rng.usize(1..12)).try_for_each(|_| {
                let kind: MarkKind = pick(rng, &[OpenStep, CloseStep, Begin, Begin, End, End]);
                let experts = pick(rng, &[0, 0, 1, 31, 33, 256, MAX_EXPERT_SLOTS]);
                let counts = (experts > 0).then(|| counts.view(DType::I32, 1, experts));
                timeline.mark(stream, kind, [(); 4].map(|()| rng.u64(..)), counts.transpose()?)
            })
        })?;
        if batch == 0 || rng.bool() {
            let (marks, lost) = timeline.ring().take();
            found.push((without_ticks(&marks), lost, timeline.ring().steps()));
        }
    }
    Ok(found)
}

pub fn random(context: &Context) -> Checked {
    context.random((size(2, 40), seed()), |&(capacity, seed)| {
        let found = readings(&context.device, capacity, seed)?;
        expect(
            "the marks, lost spans and steps",
            found,
            readings(&context.reference, capacity, seed)?,
        )
    })
}

/// One graph, replayed, writes new marks each time and goes round the ring, with a clock that runs.
pub fn replayed_steps(context: &Context) -> Checked {
    let stream = &context.device.stream;
    let counts = Buffer::from_slice(stream, &[3, 0, -1, 4])?;
    let mut timeline = Timeline::new(stream, 8, true)?;
    let ring = timeline.ring().clone();
    let mut marks = |stream: &Stream| {
        timeline.mark(stream, OpenStep, [1; 4], None)?;
        timeline.mark(stream, Begin, [2; 4], Some(counts.view(DType::I32, 1, 4)?))?;
        timeline.mark(stream, CloseStep, [3; 4], None)
    };
    // SAFETY: the graph is dropped before what it uses, and each replay runs alone.
    let graph =
        (!stream.backend().info().is_host).then(|| unsafe { stream.capture(|| marks(stream)) });
    let (mut graph, mut last) = (graph.transpose()?, 0);
    let expected = [(1, 0, 0), (2, 7, 2), (3, 0, 0)].map(|(word, rows, experts)| Mark {
        ticks: 0,
        rows,
        experts,
        payload: [word; 4],
    });
    for step in 1..=5 {
        graph.as_mut().map_or_else(|| marks(stream), |graph| graph.replay())?;
        stream.synchronize()?;
        let (found, lost) = ring.take();
        expect("the marks", &without_ticks(&found)[..], &expected)?;
        expect("the lost spans and the steps", (lost, ring.steps()), (0, step))?;
        let ticks: Vec<_> = found.iter().map(|mark| mark.ticks).collect();
        ensure!(ticks.is_sorted() && ticks[2] > last, "the clock read {ticks:?} after {last}");
        last = ticks[2];
        // Longer than any device's tick.
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}
