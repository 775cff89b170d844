//! What the machine allows: the plainest way to move the same bytes, on as many threads as we use.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use moeity::{DType, Stream, View, ViewMut};

use crate::failure::Result;

/// The time from when all parts are ready until the last is done.
fn on_threads<T: Send>(parts: Vec<T>, work: impl Fn(T) + Sync) -> Duration {
    let ready = Barrier::new(parts.len());
    let timed = |part| {
        ready.wait();
        let start = Instant::now();
        work(part);
        (start, Instant::now())
    };
    let spans: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = parts.into_iter().map(|part| scope.spawn(|| timed(part))).collect();
        threads.into_iter().filter_map(|thread| thread.join().ok()).collect()
    });
    let (first, last) =
        (spans.iter().map(|span| span.0).min(), spans.iter().map(|span| span.1).max());
    first.zip(last).map_or(Duration::ZERO, |(first, last)| last - first)
}

fn share(stream: &Stream, bytes: usize) -> usize {
    bytes.div_ceil(stream.backend().info().processors).next_multiple_of(4096)
}

/// `memcpy`, or a device's own copy.
pub fn copy(stream: &Stream, from: View<'_>, to: ViewMut<'_>) -> Result<Duration> {
    if !stream.backend().info().is_host {
        return Ok(stream.time(|| stream.copy(from, to))?);
    }
    let bytes = from.rows() * from.cols() * from.dtype().size();
    let (from, mut to) =
        (from.reshape(DType::U8, 1, bytes)?.host_row::<u8>(0)?, to.reshape(DType::U8, 1, bytes)?);
    let parts = from
        .chunks(share(stream, bytes))
        .zip(to.host_row_mut::<u8>(0)?.chunks_mut(share(stream, bytes)));
    Ok(on_threads(parts.collect(), |(from, to)| to.copy_from_slice(from)))
}

/// Reading host memory once. A core needs several streams to keep the memory busy.
pub fn read(stream: &Stream, memory: &[u8]) -> Duration {
    const STREAMS: usize = 4;
    on_threads(memory.chunks(share(stream, memory.len())).collect(), |part| {
        let lines = part.as_chunks::<64>().0;
        let (len, mut seen) = (lines.len() / STREAMS, [0; 64]);
        let streams: [_; STREAMS] = std::array::from_fn(|index| &lines[index * len..][..len]);
        for line in 0..len {
            for lines in streams {
                seen.iter_mut().zip(&lines[line]).for_each(|(seen, byte)| *seen ^= byte);
            }
        }
        black_box(seen);
    })
}
