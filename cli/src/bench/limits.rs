//! What the machine allows: the plainest way to do the same work, on as many threads as we use.

use std::hint::black_box;
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use moeity::DType::U8;

use super::timing::{Limit, Repeats};
use super::{Bench, fma};
use crate::failure::Result;

/// The time from when all threads are ready until the last part is done. They take parts as they get
/// free, as ours do, so that a slow core does not flatter us.
fn on_threads<T>(
    threads: usize,
    parts: impl Iterator<Item = T> + Send,
    work: impl Fn(T) + Sync,
) -> Duration {
    let (ready, parts) = (Barrier::new(threads), Mutex::new(parts));
    let timed = || {
        ready.wait();
        let start = Instant::now();
        std::iter::from_fn(|| parts.lock().ok()?.next()).for_each(&work);
        (start, Instant::now())
    };
    let spans: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(timed)).collect();
        threads.into_iter().filter_map(|thread| thread.join().ok()).collect()
    });
    let (first, last) =
        (spans.iter().map(|span| span.0).min(), spans.iter().map(|span| span.1).max());
    first.zip(last).map_or(Duration::ZERO, |(first, last)| last - first)
}

fn threads(bench: Bench<'_>) -> usize {
    bench.stream.backend().info().processors
}

fn share(bench: Bench<'_>, bytes: usize) -> usize {
    bytes.div_ceil(threads(bench)).next_multiple_of(4096)
}

/// `memcpy`, or a device's own copy, between two buffers of `bytes` bytes.
pub fn copy<'a>(bench: Bench<'a>, name: &'static str, bytes: usize) -> Result<Limit<'a>> {
    let filled = |seed| bench.random(seed, bytes.div_ceil(2), 1.0);
    let (from, mut to) = (filled(1)?, filled(2)?);
    if !bench.is_host() {
        let work = move || bench.stream.copy(from.view(U8, 1, bytes)?, to.view_mut(U8, 1, bytes)?);
        // SAFETY: the closure owns both buffers.
        let sample = unsafe { bench.sampler(Repeats { host: 1, device: 16 }, work) }?;
        return Ok(Limit { name, sample });
    }
    let sample = move || {
        let (from, mut to) = (from.view(U8, 1, bytes)?, to.view_mut(U8, 1, bytes)?);
        let parts = from.host_row::<u8>(0)?.chunks(share(bench, bytes));
        let parts = parts.zip(to.host_row_mut::<u8>(0)?.chunks_mut(share(bench, bytes)));
        Ok(on_threads(threads(bench), parts, |(from, to)| to.copy_from_slice(from)))
    };
    Ok(Limit { name, sample: Box::new(sample) })
}

/// Reading host memory once. A core needs several streams to keep the memory busy.
pub fn read<'a>(bench: Bench<'a>, name: &'static str, memory: &'a [u8]) -> Limit<'a> {
    const STREAMS: usize = 4;
    // Not a power of two, which would put all streams in one set of the cache.
    const PART: usize = STREAMS * 64 * 16_411;
    let read = |part: &[u8]| {
        let lines = part.as_chunks::<64>().0;
        let (len, mut seen) = (lines.len() / STREAMS, [0; 64]);
        let streams: [_; STREAMS] = std::array::from_fn(|index| &lines[index * len..][..len]);
        for line in 0..len {
            for lines in streams {
                seen.iter_mut().zip(&lines[line]).for_each(|(seen, byte)| *seen ^= byte);
            }
        }
        black_box(seen);
    };
    let sample = move || Ok(on_threads(threads(bench), memory.chunks(PART), read));
    Limit { name, sample: Box::new(sample) }
}

/// `count` f32 multiply-adds on the host, if it has SIMD.
pub fn arithmetic(bench: Bench<'_>, count: usize) -> Option<Limit<'static>> {
    let (spin, threads) = (fma::widest().filter(|_| bench.is_host())?, threads(bench));
    let parts = std::iter::repeat_n(count.div_ceil(64 * threads), 64 * threads);
    let sample = move || Ok(on_threads(threads, parts.clone(), spin));
    Some(Limit { name: "its multiply-adds at the peak rate", sample: Box::new(sample) })
}
