//! A stream: it runs each operation at once, or records it in a graph.

use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use fastrand::Rng;
use moeity_core::ops::Address;
use moeity_core::{Error, Result};

use crate::clock::Peers;
use crate::grid::{Grid, Worker};
use crate::lock;

/// The last recording. A graph keeps its events alive.
pub type Event = Arc<Mutex<Recording>>;

#[derive(Default)]
pub struct Recording {
    /// When it last ran.
    pub time: Option<Instant>,
    /// The capture that it went into, if any.
    capture: Weak<Mutex<Graph>>,
}

/// Recorded operations, each with its argument.
pub type Graph = Vec<(Operation, Vec<u8>)>;

#[derive(Clone)]
pub enum Operation {
    Launch(Grid),
    Copy { from: Address, to: Address, bytes: usize },
    Fill { to: Address, byte: u8, bytes: usize },
    Record(Event),
}

pub struct Stream {
    worker: Worker,
    /// Gives each launch its own seed.
    rng: Rng,
    /// The capture that this stream began.
    own: Option<Arc<Mutex<Graph>>>,
    /// That, or another stream's of which this is a branch. A graph keeps the order of submission.
    capture: Weak<Mutex<Graph>>,
}

impl Stream {
    pub fn new(seed: u64) -> Self {
        Self {
            worker: Worker::borrow(),
            rng: Rng::with_seed(seed),
            own: None,
            capture: Weak::new(),
        }
    }

    /// Runs or records an operation.
    ///
    /// # Safety
    ///
    /// The memory that it names is valid whenever it runs.
    pub unsafe fn submit(
        &mut self,
        operation: &Operation,
        argument: &[u8],
        peers: &Peers,
    ) -> Result<()> {
        if let Operation::Record(event) = operation {
            lock(event).capture = self.capture.clone();
        }
        if let Some(graph) = self.capture.upgrade() {
            lock(&graph).push((operation.clone(), argument.to_vec()));
            return Ok(());
        }
        match *operation {
            Operation::Launch(ref grid) => {
                // SAFETY: the caller's promise.
                return unsafe { self.worker.run(grid, argument, self.rng.u64(..), peers) };
            }
            Operation::Copy { from, to, bytes } => {
                let _working = peers.launch();
                // SAFETY: the caller's promise.
                unsafe { from.pointer::<u8>().copy_to(to.pointer(), bytes) };
            }
            Operation::Fill { to, byte, bytes } => {
                let _working = peers.launch();
                // SAFETY: the caller's promise.
                unsafe { to.pointer::<u8>().write_bytes(byte, bytes) };
            }
            Operation::Record(ref event) => lock(event).time = Some(Instant::now()),
        }
        Ok(())
    }

    /// All work has run already, but a real stream refuses this while it captures.
    pub fn wait(&mut self) -> Result<()> {
        if self.is_capturing() {
            return Err(Error::invalid(
                "stream",
                "is capturing a graph, so nothing can wait for it",
            ));
        }
        self.worker.synchronize();
        Ok(())
    }

    /// Work outside a capture has run already, so only an event of one has any effect.
    pub fn follow(&mut self, event: &Event) -> Result<()> {
        let Recording { time, capture } = &*lock(event);
        if !self.is_capturing() {
            self.capture = capture.clone();
        } else if !self.capture.ptr_eq(capture) && (time.is_some() || capture.strong_count() > 0) {
            return Err(Error::invalid("event", "was recorded outside the stream's capture"));
        }
        Ok(())
    }

    pub fn is_capturing(&self) -> bool {
        self.capture.strong_count() > 0
    }

    pub fn begin_capture(&mut self) -> Result<()> {
        if self.is_capturing() {
            return Err(Error::invalid("stream", "is capturing a graph already"));
        }
        self.capture = Arc::downgrade(self.own.insert(Arc::default()));
        Ok(())
    }

    pub fn end_capture(&mut self) -> Result<Graph> {
        let graph = self.own.take().map(|graph| std::mem::take(&mut *lock(&graph)));
        graph.ok_or_else(|| Error::invalid("stream", "is not capturing a graph"))
    }
}
