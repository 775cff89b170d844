//! Threads that help whoever calls. The caller never waits for one to wake, and nothing allocates.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, ptr};

use moeity_core::fork::Process;

/// An idle helper stays awake this long, which bridges the stages of a layer.
const VIGIL: Duration = Duration::from_micros(200);
/// A thread first waits this long without yielding, which beside a busy process costs a time slice.
const SPIN: Duration = Duration::from_micros(100);
/// Work that moves fewer bytes than this is quicker alone.
pub const GRAIN: usize = 64 << 10;

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    items: usize,
    next: AtomicUsize,
    has_panicked: AtomicBool,
}

impl Job<'_> {
    fn help(&self) {
        let take = || Some(self.next.fetch_add(1, Relaxed)).filter(|&item| item < self.items);
        // Unwinding must not leave the job's frame while others still use it.
        if catch_unwind(AssertUnwindSafe(|| std::iter::from_fn(take).for_each(self.work))).is_err()
        {
            self.has_panicked.store(true, Relaxed);
        }
    }
}

#[derive(Default)]
struct Shared {
    job: AtomicPtr<Job<'static>>,
    /// Jobs so far.
    posted: AtomicUsize,
    /// Helpers that may have seen `job`.
    visitors: AtomicUsize,
    is_taken: AtomicBool,
    is_closed: AtomicBool,
}

impl Shared {
    fn serve(&self) {
        let (mut seen, mut idle_since) = (0, Instant::now());
        while !self.is_closed.load(Acquire) {
            let posted = self.posted.load(Acquire);
            if posted != seen {
                seen = posted;
                self.visitors.fetch_add(1, SeqCst);
                // SAFETY: its owner clears the pointer, and then waits for all visitors to leave.
                if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() } {
                    job.help();
                }
                self.visitors.fetch_sub(1, Release);
                idle_since = Instant::now();
                continue;
            }
            match idle_since.elapsed() {
                idle if idle < SPIN => std::hint::spin_loop(),
                idle if idle < VIGIL => thread::yield_now(),
                _ => thread::park(),
            }
        }
    }
}

pub struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
    /// The one that has the helpers. In a forked child the caller works alone.
    process: Process,
}

impl Pool {
    pub fn new(threads: usize) -> io::Result<Self> {
        let mut pool =
            Self { shared: Arc::default(), helpers: Vec::new(), process: Process::current() };
        // A thread allocates as it starts, which must be over before the first call.
        let (starting, all_started) = mpsc::channel::<()>();
        for _ in 1..threads {
            let (shared, starting) = (pool.shared.clone(), starting.clone());
            pool.helpers.push(thread::Builder::new().name("moeity".into()).spawn(move || {
                drop(starting);
                shared.serve();
            })?);
        }
        drop(starting);
        let _ = all_started.recv();
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    fn is_alone(&self) -> bool {
        self.helpers.is_empty() || !self.process.is_current()
    }

    /// Runs `work` once for each of `0..items`, on any threads.
    pub fn run(&self, items: usize, work: &(dyn Fn(usize) + Sync)) {
        let shared = &*self.shared;
        if items < 2 || self.is_alone() || shared.is_taken.swap(true, Acquire) {
            return (0..items).for_each(work);
        }
        let job =
            Job { work, items, next: AtomicUsize::new(0), has_panicked: AtomicBool::new(false) };
        shared.job.store(ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        shared.posted.fetch_add(1, Release);
        self.helpers.iter().take(items - 1).for_each(|helper| helper.thread().unpark());
        job.help();
        shared.job.store(ptr::null_mut(), SeqCst);
        let mut since = None;
        while shared.visitors.load(SeqCst) != 0 {
            if since.get_or_insert_with(Instant::now).elapsed() < SPIN {
                std::hint::spin_loop()
            } else {
                thread::yield_now()
            }
        }
        shared.is_taken.store(false, Release);
        assert!(!job.has_panicked.load(Relaxed), "a thread of the CPU backend panicked");
    }

    /// Runs `work` on ranges that together are `0..count`. An item costs as much as `bytes` moved.
    pub fn share(&self, count: usize, bytes: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        let least = GRAIN.div_ceil(bytes.max(1));
        if count <= least || self.is_alone() {
            return if count > 0 {
                work(0..count)
            };
        }
        // Long runs keep a thread's prefetches useful, and short ones last let all finish together.
        let long = (count / (8 * self.threads())).max(least);
        let (longs, short) = (count * 3 / 4 / long, (long / 8).max(least));
        let start = |item: usize| item.min(longs) * long + item.saturating_sub(longs) * short;
        let items = longs + (count - longs * long).div_ceil(short);
        self.run(items, &|item| work(start(item)..count.min(start(item + 1))));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // The handles may name new threads of the child by now, so even detaching is wrong.
            return self.helpers.drain(..).for_each(std::mem::forget);
        }
        self.shared.is_closed.store(true, Release);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            let _ = helper.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn every_item_runs_once_whoever_else_calls() {
        let pool = Pool::new(4).unwrap();
        let caller = || {
            for items in 0..300 {
                let runs: Vec<_> = (0..items).map(|_| AtomicUsize::new(0)).collect();
                pool.run(items, &|item| _ = runs[item].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| [(); 3].map(|()| scope.spawn(caller)).map(|it| it.join().unwrap()));
    }

    #[test]
    fn shares_cover_everything_once() {
        let pool = Pool::new(3).unwrap();
        for (count, bytes) in (0..700).flat_map(|count| [(count, GRAIN), (count, GRAIN / 5)]) {
            let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            pool.share(count, bytes, &|some| some.for_each(|i| _ = runs[i].fetch_add(1, Relaxed)));
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
        }
    }

    #[test]
    fn sleeping_helpers_wake_also_after_a_panic() {
        let pool = Pool::new(3).unwrap();
        assert!(
            catch_unwind(AssertUnwindSafe(|| pool.run(9, &|item| assert_ne!(item, 4)))).is_err()
        );
        thread::sleep(20 * VIGIL);
        let all_three = Barrier::new(3);
        pool.run(3, &|_| _ = all_three.wait());
    }
}
