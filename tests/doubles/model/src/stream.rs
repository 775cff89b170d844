//! Streams and events.

use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};
use std::time::Instant;

use crate::capture::{Branch, Capture};
use crate::queue::{Action, Mark, Work};
use crate::state::State;
use crate::{Driver, Handle, Result, Status};

/// The current context's default stream, as null is too.
const LEGACY_STREAM: Handle = 1;
const PER_THREAD_STREAM: Handle = 2;
const NON_BLOCKING: u32 = 1;
const DISABLE_TIMING: u32 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Legacy,
    PerThread(ThreadId),
    Blocking,
    NonBlocking,
}

pub(crate) struct Stream {
    pub context: Handle,
    pub kind: Kind,
    /// Its last work.
    pub end: Mark,
    pub capture: Option<Capture>,
    /// Set while it is a branch of another stream's capture.
    pub branch: Option<Branch>,
}

impl Stream {
    pub fn is_created(&self) -> bool {
        matches!(self.kind, Kind::Blocking | Kind::NonBlocking)
    }
}

pub(crate) struct Event {
    pub context: Handle,
    is_timed: bool,
    record: Record,
}

#[derive(Clone)]
enum Record {
    Never,
    /// In the capture that this stream is part of.
    Captured(Handle),
    Queued(Mark, Arc<OnceLock<Instant>>),
}

impl State {
    /// Creates a stream in the current context.
    pub fn create_stream(&mut self, flags: u32) -> Result<Handle> {
        Status::InvalidValue.unless(flags <= NON_BLOCKING, "unknown flags")?;
        self.add_stream(if flags == NON_BLOCKING { Kind::NonBlocking } else { Kind::Blocking })
    }

    /// Streams that synchronise with the legacy one share its queue, which orders them. The others
    /// take the least used of the rest.
    fn add_stream(&mut self, kind: Kind) -> Result<Handle> {
        let context = self.current()?;
        let queues = self.device_of(context)?.queues.clone();
        let users = |&queue: &usize| self.streams.values().filter(|s| s.end.queue == queue).count();
        let own = queues.clone().skip(1).min_by_key(users).filter(|_| kind == Kind::NonBlocking);
        let end = Mark { queue: own.unwrap_or(queues.start), position: 0 };
        Ok(self.streams.add(Stream { context, kind, end, capture: None, branch: None }))
    }

    /// The stream that a caller's handle means on this thread.
    pub(crate) fn resolve_stream(&mut self, handle: Handle) -> Result<Handle> {
        let context = self.current()?;
        let kind = match handle {
            0 | LEGACY_STREAM => Kind::Legacy,
            PER_THREAD_STREAM => Kind::PerThread(thread::current().id()),
            _ => return self.streams.get(handle).map(|_| handle),
        };
        let blocks = |stream: &Stream| {
            stream.context == context
                && stream.capture.is_some()
                && stream.kind != Kind::NonBlocking
        };
        let is_usable = kind != Kind::Legacy || self.streams.find(blocks).is_none();
        Status::CaptureImplicit.unless(is_usable, "a blocking stream is capturing")?;
        let found = self.streams.find(|stream| stream.context == context && stream.kind == kind);
        found.map_or_else(|| self.add_stream(kind), Ok)
    }

    /// Destroys a stream. What it has queued still runs.
    pub fn destroy_stream(&mut self, stream: Handle) -> Result {
        self.current()?;
        let is_capturing = self.streams.get(stream)?.capture.is_some();
        self.streams.remove(stream)?;
        Status::IllegalState.unless(!is_capturing, "the stream was capturing")
    }

    /// Creates an event in the current context.
    pub fn create_event(&mut self, flags: u32) -> Result<Handle> {
        let context = self.current()?;
        Status::InvalidValue.unless(flags < 4, "flags that are not modelled")?;
        let is_timed = flags & DISABLE_TIMING == 0;
        Ok(self.events.add(Event { context, is_timed, record: Record::Never }))
    }

    /// Destroys an event.
    pub fn destroy_event(&mut self, event: Handle) -> Result {
        self.current()?;
        self.events.remove(event)
    }

    /// Queues recording an event.
    pub fn record(&mut self, event: Handle, stream: Handle) -> Result {
        let stream = self.resolve_stream(stream)?;
        let is_own = self.events.get(event)?.context == self.streams.get(stream)?.context;
        Status::InvalidHandle.unless(is_own, "the event and the stream are of two contexts")?;
        let time = Arc::new(OnceLock::new());
        self.submit(stream, Work { action: Action::Record(time.clone()), memory: Vec::new() })?;
        let end = self.streams.get(stream)?.end;
        self.events.get(event)?.record = match self.capture_of(stream)? {
            Some(_) => Record::Captured(stream),
            None => Record::Queued(end, time),
        };
        Ok(())
    }

    /// Queues waiting for an event's last recording.
    pub fn queue_wait(&mut self, stream: Handle, event: Handle, flags: u32) -> Result {
        let stream = self.resolve_stream(stream)?;
        Status::InvalidValue.unless(flags == 0, "flags that are not modelled")?;
        match self.events.get(event)?.record {
            Record::Never => Ok(()),
            Record::Captured(source) => self.follow_capture(stream, source),
            Record::Queued(mark, _) => match self.capture_of(stream)? {
                Some(capture) => Err(capture.invalidate()),
                None => {
                    self.submit(stream, Work { action: Action::Wait(mark), memory: Vec::new() })
                }
            },
        }
    }

    /// Milliseconds between two events that have happened.
    pub fn elapsed(&mut self, start: Handle, end: Handle) -> Result<f32> {
        self.current()?;
        let is_own = self.events.get(start)?.context == self.events.get(end)?.context;
        Status::InvalidHandle.unless(is_own, "the events are of two contexts")?;
        if let Record::Queued(mark, _) = self.events.get(end)?.record {
            self.poll(mark);
        }
        let mut time = |event| match self.events.get(event)? {
            Event { is_timed: true, record: Record::Queued(_, time), .. } => {
                time.get().copied().ok_or_else(|| Status::NotReady.because("it is still queued"))
            }
            _ => Err(Status::InvalidHandle.because("the event holds no time")),
        };
        let (start, end) = (time(start)?, time(end)?);
        Ok((end - start).as_secs_f32() * 1e3)
    }
}

impl Driver {
    /// Waits for a stream.
    pub fn synchronize_stream(&mut self, stream: Handle) -> Result {
        let stream = self.resolve_stream(stream)?;
        if let Some(capture) = self.capture_of(stream)? {
            return Err(capture.invalidate());
        }
        self.refuse_during_capture()?;
        let &mut Stream { context, kind, end, .. } = self.streams.get(stream)?;
        self.drain(if kind == Kind::Legacy { self.end_of(end.queue) } else { end });
        self.check_fault(context)
    }

    /// Succeeds if a stream has no work left.
    pub fn query_stream(&mut self, stream: Handle) -> Result {
        let stream = self.resolve_stream(stream)?;
        if let Some(capture) = self.capture_of(stream)? {
            return Err(capture.invalidate());
        }
        let &mut Stream { context, end, .. } = self.streams.get(stream)?;
        Status::NotReady.unless(self.poll(end), "work is queued")?;
        self.check_fault(context)
    }

    /// Waits for an event.
    pub fn synchronize_event(&mut self, event: Handle) -> Result {
        self.current()?;
        self.refuse_during_capture()?;
        let Event { context, record, .. } = self.events.get(event)?;
        let context = *context;
        match *record {
            Record::Never => {}
            Record::Captured(_) => return Err(Status::CapturedEvent.because("it is in a graph")),
            Record::Queued(mark, _) => self.drain(mark),
        }
        self.check_fault(context)
    }

    /// Waits for the current context. No capture in it survives that, whatever its mode.
    pub fn synchronize_context(&mut self) -> Result {
        let context = self.current()?;
        self.invalidate_captures(|owner, _| owner == context)?;
        self.drain_device(context)?;
        self.check_fault(context)
    }
}
