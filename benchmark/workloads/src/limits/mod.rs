//! What the host allows, with its widest instructions. Each function does the work once, and
//! returns its time. None of this calls moeity.

mod fma;
mod read;

use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::{Duration, Instant};

pub use fma::MultiplyAdds;
pub use read::read;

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

/// One `memcpy` a thread, since the C library streams only large copies past the cache.
pub fn copy(threads: usize, from: &[u8], to: &mut [u8]) -> Duration {
    let len = from.len().div_ceil(threads).next_multiple_of(4096);
    let parts = from.chunks(len).zip(to.chunks_mut(len));
    on_threads(threads, parts, |(from, to)| to.copy_from_slice(from))
}
