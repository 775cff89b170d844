//! The serving thread's side: steps and spans.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use moeity_core::limits::MAX_LAYERS;
use moeity_core::sizes::at_most;
use moeity_core::timeline::{Timeline, host_ticks};
use moeity_core::{Error, PassKind, Result, Stream, View};

use crate::annotate::Annotator;
use crate::clock::Calibrator;
use crate::collector::Collector;
use crate::control::Shared;
use crate::payload::{Action, Label};
use crate::tags::Tags;
use crate::{Capability, Control, Options, Scope, Trace, Window, lock};

/// Records one stream's spans, in the steps that a [`Window`] chooses.
///
/// Outside those steps a span costs one branch. Inside, it is a mark at each end, which neither
/// allocates nor waits. A call takes the stream that the profiler was made on, or a borrowed one.
#[derive(Debug)]
pub struct Profiler {
    /// Whether spans make marks: in a recorded step, or for a graph.
    is_on: Cell<bool>,
    is_in_step: Cell<bool>,
    is_capturing: Cell<bool>,
    next_step: Cell<u64>,
    /// Spans that have begun and not ended.
    depth: Cell<usize>,
    timeline: RefCell<Timeline>,
    control: Control,
    stream: Stream,
    annotator: Option<&'static Annotator>,
    capabilities: Vec<Capability>,
    has_shapes: bool,
    is_host: bool,
    /// Whether a kernel writes the marks, some time after they are queued.
    has_kernel: bool,
}

impl Profiler {
    /// Allocates the ring and loads its kernel. It is off, unless `MOEITY_PROFILE` has a [`Window`].
    ///
    /// The ring is a buffer on `stream`, which lives as long as the profiler or any [`Control`] of it.
    pub fn new(stream: &Stream, options: Options) -> Result<Self> {
        use Capability::*;
        options.validate()?;
        let (backend, info) = (stream.backend(), stream.backend().info());
        let wish = |capability: Capability| options.wishes[capability as usize];
        let mut capabilities = Capability::of(backend);
        capabilities.retain(|&capability| wish(capability) != Some(false));
        let has_kernel = !info.is_host && capabilities.contains(&DeviceTiming);
        capabilities.retain(|&capability| capability != GraphTiming || has_kernel);

        let timeline = Timeline::new(stream, 2 * options.capacity + 2, has_kernel)?;
        let is_missing = |it: &Capability| wish(*it) == Some(true) && !capabilities.contains(it);
        let collector = Collector {
            ring: timeline.ring().clone(),
            calibrator: has_kernel.then(|| Calibrator::new(backend)).transpose()?,
            expert: options.expert,
            blank: Trace {
                rank: options.rank,
                ranks: options.ranks,
                backend: info.backend.to_owned(),
                device: info.name.clone(),
                missing: Capability::ALL.into_iter().filter(is_missing).collect(),
                ..Trace::default()
            },
            known_tags: Vec::new(),
        };
        let control = Control(Arc::new(Shared {
            is_armed: false.into(),
            schedule: Mutex::default(),
            tags: Mutex::new(Tags::new()),
            collector: Mutex::new(collector),
            writer: Mutex::default(),
            writer_process: 0.into(),
            rank: options.rank,
            ranks: options.ranks,
            capacity: options.capacity,
        }));
        if options.reads_environment {
            Window::from_environment()?.map_or(Ok(()), |window| control.start(window))?;
        }
        let (is_on, is_in_step, is_capturing, next_step, depth) = Default::default();
        Ok(Self {
            is_on,
            is_in_step,
            is_capturing,
            next_step,
            depth,
            timeline: RefCell::new(timeline),
            control,
            stream: stream.clone(),
            annotator: Annotator::get().filter(|_| capabilities.contains(&Annotations)),
            has_shapes: capabilities.contains(&Shapes),
            is_host: info.is_host,
            has_kernel,
            capabilities,
        })
    }

    /// What it records: all that the backend has and the options allow.
    pub fn capabilities(&self) -> &[Capability] {
        &self.capabilities
    }

    /// Its switch. Clone it for another thread.
    pub fn control(&self) -> &Control {
        &self.control
    }

    /// Whether spans make marks now.
    #[inline]
    pub fn is_recording(&self) -> bool {
        self.is_on.get()
    }

    /// Counts a step, and records it if it is in the window. A step still open is ended first.
    /// Call it around a graph's replay, not in the graph.
    #[inline]
    pub fn begin_step(&self, stream: &Stream, kind: PassKind) -> Result<()> {
        self.end_step(stream)?;
        let number = self.next_step.replace(self.next_step.get() + 1);
        match self.control.0.is_armed.load(Ordering::Relaxed) {
            true => self.open_step(stream, number, kind),
            false => Ok(()),
        }
    }

    /// Ends the step, and any span that is still open.
    #[inline]
    pub fn end_step(&self, stream: &Stream) -> Result<()> {
        if self.is_in_step.get() { self.close_step(stream) } else { Ok(()) }
    }

    /// Begins a span inside those that are open.
    #[inline]
    pub fn begin<'a>(&self, stream: &Stream, scope: impl Into<Scope<'a>>) -> Result<()> {
        if self.is_on.get() { self.open_span(stream, &scope.into(), false) } else { Ok(()) }
    }

    /// Ends the innermost span and begins another, with one mark instead of two.
    #[inline]
    pub fn next<'a>(&self, stream: &Stream, scope: impl Into<Scope<'a>>) -> Result<()> {
        if self.is_on.get() { self.open_span(stream, &scope.into(), true) } else { Ok(()) }
    }

    /// Ends the innermost span, if there is one.
    #[inline]
    pub fn end(&self, stream: &Stream) -> Result<()> {
        if self.depth.get() > 0 { self.close_span(stream) } else { Ok(()) }
    }

    /// Makes a span of what `work` queues, even if it fails.
    #[inline]
    pub fn span<'a, T, E: From<Error>>(
        &self,
        stream: &Stream,
        scope: impl Into<Scope<'a>>,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let depth = self.depth.get();
        self.begin(stream, scope)?;
        let done = work();
        let ended = self.unwind(stream, depth);
        done.and_then(|value| Ok(ended.map(|()| value)?))
    }

    /// While this is set, spans make marks even outside a window. Set it around a graph's capture:
    /// the graph then always launches them, and they are stored only in a recorded step.
    pub fn set_capturing(&self, is_capturing: bool) {
        self.is_capturing.set(is_capturing && self.capabilities.contains(&Capability::GraphTiming));
        self.is_on.set(self.is_capturing.get() || self.is_in_step.get());
    }

    /// Waits for `stream`, and takes every step that has ended since the last call. There are none
    /// while a window's own thread takes them.
    pub fn collect(&self, stream: &Stream) -> Result<Trace> {
        let shared = &self.control.0;
        shared.refuse_inherited()?;
        if lock(&shared.schedule).has_writer {
            return Ok(lock(&shared.collector).blank.clone());
        }
        stream.synchronize()?;
        lock(&shared.collector).take(&shared.tags)
    }

    /// Ends the step and the window, and waits until its output is written. Dropping the profiler
    /// does the same on its own stream, but only prints an error.
    pub fn finish(&self, stream: &Stream) -> Result<()> {
        self.control.stop();
        self.end_step(stream)?;
        stream.synchronize()?;
        if self.control.0.is_inherited() { Ok(()) } else { self.control.join() }
    }

    fn open_step(&self, stream: &Stream, number: u64, kind: PassKind) -> Result<()> {
        self.refuse_capture(stream)?;
        let shared = &self.control.0;
        if shared.is_inherited() || !shared.admits(number, kind) {
            return Ok(());
        }
        let opened = self.mark(stream, Action::OpenStep(number, kind), None);
        opened.inspect_err(|_| lock(&shared.schedule).admitted -= 1)?;
        self.is_in_step.set(true);
        self.is_on.set(true);
        self.annotator.inspect(|annotator| annotator.push_step(number));
        Ok(())
    }

    fn close_step(&self, stream: &Stream) -> Result<()> {
        self.refuse_capture(stream)?;
        self.unwind(stream, 0)?;
        self.mark(stream, Action::CloseStep, None)?;
        self.is_in_step.set(false);
        self.is_on.set(self.is_capturing.get());
        self.annotator.inspect(|annotator| annotator.pop());
        Ok(())
    }

    fn refuse_capture(&self, stream: &Stream) -> Result<()> {
        match stream.is_capturing()? {
            true => Err(Error::invalid("stream", "is capturing; a step goes around the replay")),
            false => Ok(()),
        }
    }

    fn open_span(&self, stream: &Stream, scope: &Scope<'_>, replaces: bool) -> Result<()> {
        if self.control.0.is_inherited() {
            return Ok(());
        }
        scope.layer.map_or(Ok(()), |layer| at_most("the layer", layer, MAX_LAYERS - 1))?;
        let shape = scope.shape.filter(|_| self.has_shapes);
        let longest = shape.map_or(0, |(_, rows, cols)| rows.max(cols));
        at_most("a side of a span's shape", longest, u32::MAX as usize)?;
        let can_count = self.has_shapes && (self.has_kernel || self.is_host);
        let counts = scope.counts.filter(|_| can_count);
        let (bytes, flops) = if self.has_shapes { (scope.bytes, scope.flops) } else { (0, 0) };
        let tag = lock(&self.control.0.tags).number(scope.tag)?;
        let label = Label {
            tag,
            layer: scope.layer.map(|layer| layer as u16),
            activity: scope.activity,
            has_counts: counts.is_some(),
            shape,
            bytes: bytes as f32,
            flops: flops as f32,
        };
        let replaces = replaces && self.depth.get() > 0;
        self.mark(
            stream,
            if replaces { Action::Next(label) } else { Action::Begin(label) },
            counts,
        )?;
        self.depth.set(self.depth.get() + usize::from(!replaces));
        if let Some(annotator) = self.annotator {
            if replaces {
                annotator.pop();
            }
            annotator.push(lock(&self.control.0.tags).for_c(tag));
        }
        Ok(())
    }

    fn close_span(&self, stream: &Stream) -> Result<()> {
        self.mark(stream, Action::End, None)?;
        self.depth.set(self.depth.get() - 1);
        self.annotator.inspect(|annotator| annotator.pop());
        Ok(())
    }

    #[inline]
    fn unwind(&self, stream: &Stream, depth: usize) -> Result<()> {
        (depth..self.depth.get()).try_for_each(|_| self.close_span(stream))
    }

    fn mark(&self, stream: &Stream, action: Action, counts: Option<View<'_>>) -> Result<()> {
        let is_for_graph = !self.is_host && stream.is_capturing()?;
        if is_for_graph && !self.capabilities.contains(&Capability::GraphTiming) {
            return Ok(());
        }
        let queued = (self.has_kernel && !is_for_graph).then(host_ticks);
        self.timeline.borrow_mut().mark(stream, action.kind(), action.encode(queued), counts)
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        if self.control.0.is_inherited() {
            // The writer's handle must not be dropped here.
            return std::mem::forget(self.control.clone());
        }
        self.control.stop();
        // A garbage collector may get here in the middle of a capture.
        if self.stream.can_wait() {
            let _ = self.end_step(&self.stream).and_then(|()| self.stream.synchronize());
        }
        lock(&self.control.0.schedule).is_abandoned = true;
        let _ = self.control.join();
    }
}
