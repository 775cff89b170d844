//! Stream capture and graphs.

use std::thread::{self, ThreadId};

use crate::queue::Work;
use crate::state::State;
use crate::stream::Kind;
use crate::{Handle, Out, Refusal, Result, Status};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

pub(crate) struct Capture {
    thread: ThreadId,
    mode: u32,
    /// `None` once a forbidden call has invalidated the capture.
    work: Option<Vec<Work>>,
}

/// A stream's part in a capture that another began. The graph keeps the order of submission.
#[derive(Clone, Copy)]
pub(crate) struct Branch {
    origin: Handle,
    /// Whether some other stream of the capture has waited for its work since the last was added.
    pub is_joined: bool,
}

impl Capture {
    pub fn add(&mut self, work: Work) -> Result {
        self.work.as_mut().ok_or_else(invalidated)?.push(work);
        Ok(())
    }

    pub fn invalidate(&mut self) -> Refusal {
        self.work = None;
        Status::CaptureUnsupported.because("a capture forbids this call")
    }
}

fn invalidated() -> Refusal {
    Status::CaptureInvalidated.because("an earlier call invalidated the capture")
}

#[derive(Clone)]
pub(crate) struct Graph {
    pub context: Handle,
    pub work: Vec<Work>,
}

impl State {
    /// Starts capturing a stream.
    pub fn begin_capture(&mut self, stream: Handle, mode: u32) -> Result {
        let stream = self.resolve_stream(stream)?;
        let stream = self.streams.get(stream)?;
        Status::InvalidValue.unless(mode <= RELAXED, "an unknown mode")?;
        Status::CaptureUnsupported.unless(stream.kind != Kind::Legacy, "the legacy stream")?;
        Status::IllegalState.unless(stream.capture.is_none(), "it is capturing already")?;
        let thread = thread::current().id();
        stream.capture = Some(Capture { thread, mode, work: Some(Vec::new()) });
        Ok(())
    }

    /// The capture that a stream has begun, or is a branch of.
    pub(crate) fn capture_of(&mut self, stream: Handle) -> Result<Option<&mut Capture>> {
        let origin = self.origin_of(stream)?;
        Ok(self.streams.get(origin)?.capture.as_mut())
    }

    fn origin_of(&mut self, stream: Handle) -> Result<Handle> {
        Ok(self.streams.get(stream)?.branch.map_or(stream, |branch| branch.origin))
    }

    /// Makes `stream` wait for an event that `source` recorded in a capture.
    pub(crate) fn follow_capture(&mut self, stream: Handle, source: Handle) -> Result {
        Status::CapturedEvent
            .unless(self.capture_of(source)?.is_some(), "its capture has ended")?;
        let origin = self.origin_of(source)?;
        if self.capture_of(stream)?.is_none() {
            self.streams.get(stream)?.branch = Some(Branch { origin, is_joined: true });
        }
        Status::CaptureUnsupported
            .unless(self.origin_of(stream)? == origin, "two captures would merge")?;
        self.streams.get(source)?.branch.iter_mut().for_each(|branch| branch.is_joined = true);
        Ok(())
    }

    /// 0 if the stream is not capturing, 1 if it is, and 2 if its capture is invalid.
    pub fn capture_status(&mut self, stream: Handle) -> Result<u32> {
        let stream = self.resolve_stream(stream)?;
        let capture = self.capture_of(stream)?;
        Ok(capture.map_or(0, |capture| if capture.work.is_some() { 1 } else { 2 }))
    }

    /// Ends a capture, and stores its graph, or null on failure.
    pub fn end_capture(&mut self, stream: Handle, out: Out<Handle>) -> Result {
        out.set(0)?;
        let origin = self.resolve_stream(stream)?;
        let branches = self
            .streams
            .values_mut()
            .filter_map(|it| it.branch.take_if(|branch| branch.origin == origin));
        let unjoined = branches.filter(|branch| !branch.is_joined).count();
        let stream = self.streams.get(origin)?;
        Status::IllegalState.unless(stream.capture.is_some(), "the stream is not capturing")?;
        let may_end = |it: &mut Capture| it.mode == RELAXED || it.thread == thread::current().id();
        let capture = stream.capture.take_if(may_end);
        let capture = capture.ok_or_else(|| Status::CaptureWrongThread.because("another began"))?;
        Status::CaptureInvalidated.unless(unjoined == 0, "a branch was not joined")?;
        let graph = Graph { context: stream.context, work: capture.work.ok_or_else(invalidated)? };
        if self.thread().is_failing { Ok(()) } else { out.set(self.graphs.add(graph)) }
    }

    /// The rule for the calls that `cuda.h` calls potentially unsafe.
    pub(crate) fn refuse_during_capture(&mut self) -> Result {
        let (thread, mode) = (thread::current().id(), self.thread().capture_mode);
        self.invalidate_captures(|_, capture| {
            let is_own = capture.mode != RELAXED && capture.thread == thread;
            (mode != RELAXED && is_own) || (mode == GLOBAL && capture.mode == GLOBAL)
        })
    }

    /// Swaps the thread's mode with the caller's.
    pub fn exchange_capture_mode(&mut self, mode: Out<u32>) -> Result {
        let wanted = mode.get()?;
        Status::InvalidValue.unless(wanted <= RELAXED, "an unknown mode")?;
        mode.set(std::mem::replace(&mut self.thread().capture_mode, wanted))
    }

    /// Refuses if there is a capture, in some context, that the call conflicts with.
    pub(crate) fn invalidate_captures(
        &mut self,
        conflicts: impl Fn(Handle, &Capture) -> bool,
    ) -> Result {
        let mut result = Ok(());
        for stream in self.streams.values_mut() {
            if let Some(capture) = &mut stream.capture
                && conflicts(stream.context, capture)
            {
                result = Err(capture.invalidate());
            }
        }
        result
    }

    /// Makes an executable copy of a graph.
    pub fn instantiate(&mut self, graph: Handle, flags: u64) -> Result<Handle> {
        self.current()?;
        Status::InvalidValue.unless(flags == 0, "flags that are not modelled")?;
        let graph = self.graphs.get(graph)?.clone();
        Ok(self.executables.add(graph))
    }

    /// Queues an executable graph, with the arguments that were captured.
    pub fn launch_graph(&mut self, executable: Handle, stream: Handle) -> Result {
        let stream = self.resolve_stream(stream)?;
        let Graph { context, work } = self.executables.get(executable)?.clone();
        let is_own = context == self.streams.get(stream)?.context;
        Status::InvalidHandle.unless(is_own, "the graph and the stream are of two contexts")?;
        work.into_iter().try_for_each(|work| self.submit(stream, work))
    }

    /// Destroys a graph, but not its executable copies.
    pub fn destroy_graph(&mut self, graph: Handle) -> Result {
        self.graphs.remove(graph)
    }

    /// Destroys an executable graph.
    pub fn destroy_executable(&mut self, executable: Handle) -> Result {
        self.executables.remove(executable)
    }
}
