use std::time::Duration;

use crate::ops::RawEvent;
use crate::{Backend, Result, Stream};

/// A point in a stream's work, for another stream to [wait](Stream::wait) for.
#[derive(Debug)]
pub struct Event {
    pub(crate) backend: Backend,
    pub(crate) raw: RawEvent,
}

impl Event {
    /// An event that is not recorded yet, so that waiting for it does nothing.
    pub fn new(backend: &Backend) -> Result<Self> {
        Ok(Self { raw: backend.runtime().create_event()?, backend: backend.clone() })
    }

    /// Makes the event stand for all the work that `stream` has queued so far. Waits that were queued
    /// earlier are not affected.
    pub fn record(&mut self, stream: &Stream) -> Result<()> {
        stream.serves(&self.backend)?;
        // SAFETY: the stream and the event are live, and of this runtime.
        unsafe { self.backend.runtime().record(stream.raw, self.raw) }
    }

    /// Waits on the host for the work before the last recording.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.since(self).map(drop)
    }

    pub(crate) fn since(&self, start: &Self) -> Result<Duration> {
        // SAFETY: both events are live.
        unsafe { self.backend.runtime().elapsed(start.raw, self.raw) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event came from this runtime and is not used again. Drivers keep one that is awaited.
        let _ = unsafe { self.backend.runtime().destroy_event(self.raw) };
    }
}
