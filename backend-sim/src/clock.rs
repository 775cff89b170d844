//! Waiting, and the virtual clock.
//!
//! A simulated peer is thousands of times slower than a real one, so deadlines cannot use the wall
//! clock. A block's clock runs only while it sleeps and all its peers have long been quiet.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::lock;

/// Quiet that costs no virtual time: a live peer may be in host code, or waiting for a core.
const GRACE: Duration = Duration::from_millis(500);
/// Quiet after which a wait that does not look at the clock is a deadlock.
const DEADLOCK: Duration = Duration::from_secs(3);
/// Pauses that only yield, since the peer is often about to answer.
const YIELDS: u32 = 4;
const SLEEP_STEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// One device's signs of life.
#[derive(Debug, Default)]
pub(crate) struct Activity {
    /// Operations under way, less those that wait.
    working: AtomicUsize,
    finished: AtomicU64,
}

/// A device, and those that it may wait for. Strangers must not delay its deadlines.
#[derive(Debug)]
pub struct Peers {
    pub(crate) own: Arc<Activity>,
    all: Mutex<Vec<Arc<Activity>>>,
}

impl Default for Peers {
    fn default() -> Self {
        Self::new()
    }
}

impl Peers {
    pub(crate) fn new() -> Self {
        let own = Arc::<Activity>::default();
        Self { all: Mutex::new(vec![own.clone()]), own }
    }

    pub(crate) fn add(&self, peer: Arc<Activity>) {
        let mut all = lock(&self.all);
        // Only this list still knows a device that is gone.
        all.retain(|known| !Arc::ptr_eq(known, &peer) && Arc::strong_count(known) > 1);
        all.push(peer);
    }

    /// Counts the device as working until the result is dropped.
    pub fn launch(&self) -> Launched<'_> {
        self.own.working.fetch_add(1, Relaxed);
        Launched(self)
    }

    /// Operations finished so far, or `None` while one is working.
    fn progress(&self) -> Option<u64> {
        let finished = |peer: &Arc<Activity>| {
            (peer.working.load(Relaxed) == 0).then(|| peer.finished.load(Relaxed))
        };
        lock(&self.all).iter().map(finished).sum()
    }
}

/// An operation under way.
pub struct Launched<'a>(&'a Peers);

impl Launched<'_> {
    /// Counts the operation as waiting until the result is dropped.
    pub fn wait(&self) -> Wait<'_> {
        self.0.own.working.fetch_sub(1, Relaxed);
        Wait {
            peers: self.0,
            pauses: 0,
            progress: None,
            quiet: Duration::ZERO,
            unwatched: Duration::ZERO,
        }
    }
}

impl Drop for Launched<'_> {
    fn drop(&mut self) {
        self.0.own.finished.fetch_add(1, Relaxed);
        self.0.own.working.fetch_sub(1, Relaxed);
    }
}

/// A block from its first pause to its end.
pub struct Wait<'a> {
    peers: &'a Peers,
    pauses: u32,
    progress: Option<u64>,
    /// Sleep asked for since the peers last moved. A loaded machine sleeps longer, uncounted.
    quiet: Duration,
    /// The part of it since the block last read its clock.
    unwatched: Duration,
}

impl Wait<'_> {
    /// Gives up the core for a while. Returns false on a deadlock.
    ///
    /// `clock` is the block's, in nanoseconds, and `reads` counts the block's looks at it.
    pub fn pause(&mut self, clock: &Cell<u64>, reads: &Cell<u64>) -> bool {
        self.pauses = self.pauses.saturating_add(1);
        let Some(steps) = self.pauses.checked_sub(YIELDS) else {
            std::thread::yield_now();
            return true;
        };
        let sleep = (SLEEP_STEP * (steps + 1)).min(LONGEST_SLEEP);
        std::thread::sleep(sleep);

        let progress = self.peers.progress();
        if progress.is_none() || progress != self.progress {
            (self.progress, self.quiet) = (progress, Duration::ZERO);
        }
        self.quiet += sleep;
        if self.quiet > GRACE {
            clock.update(|ticks| ticks + sleep.as_nanos() as u64);
        }
        let watched = reads.take() > 0;
        self.unwatched =
            if watched { Duration::ZERO } else { self.quiet.min(self.unwatched + sleep) };
        self.unwatched < DEADLOCK
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.peers.own.working.fetch_add(1, Relaxed);
    }
}
