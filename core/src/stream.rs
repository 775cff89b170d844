use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use crate::backend::unique_id;
use crate::ops::{Matrix, RawGraph, RawStream, Runtime};
use crate::view::Place;
use crate::{Backend, DType, Element, Error, Event, Result, View, ViewMut};

/// An ordered queue of work on one backend. On the CPU the work is done when a call returns.
#[derive(Clone, Debug)]
pub struct Stream {
    pub(crate) backend: Backend,
    pub(crate) raw: RawStream,
    /// `None` for an engine's stream.
    owner: Option<Arc<Owner>>,
}

#[derive(Debug)]
struct Owner {
    backend: Backend,
    raw: RawStream,
    id: u64,
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: this is the last handle to a stream that this runtime created.
        let _ = unsafe { self.backend.runtime().destroy_stream(self.raw) };
    }
}

impl Stream {
    pub(crate) fn create(backend: &Backend) -> Result<Self> {
        let raw = backend.runtime().create_stream()?;
        let owner = Owner { backend: backend.clone(), raw, id: unique_id() };
        Ok(Self { backend: backend.clone(), raw, owner: Some(Arc::new(owner)) })
    }

    pub(crate) fn borrowed(backend: &Backend, raw: RawStream) -> Self {
        Self { backend: backend.clone(), raw, owner: None }
    }

    /// The backend that the stream belongs to.
    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    /// The `CUstream` or `hipStream_t`, for an engine's own kernels.
    pub fn handle(&self) -> u64 {
        self.raw.0
    }

    /// Waits for all work queued so far.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: `self` keeps the stream valid.
        unsafe { self.runtime().synchronize(self.raw) }
    }

    /// Makes the work that is queued on this stream from now on wait for `event`, as it was last
    /// recorded. The host does not wait.
    ///
    /// If the event was recorded while a graph was being captured, this stream joins that capture.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.serves(&event.backend)?;
        // SAFETY: the stream and the event are live, and of this runtime.
        unsafe { self.runtime().queue_wait(self.raw, event.raw) }
    }

    /// [`Self::wait`]s for all that `other` has queued so far.
    pub fn join(&self, other: &Self) -> Result<()> {
        let mut event = Event::new(&self.backend)?;
        event.record(other)?;
        self.wait(&event)
    }

    /// A new stream, whose work follows all that this one has queued so far.
    pub fn fork(&self) -> Result<Self> {
        let branch = Self::create(&self.backend)?;
        branch.join(self).map(|()| branch)
    }

    /// Waits, and returns a view's elements row by row. `T` is the view's type, or `u8` for its
    /// bytes.
    pub fn read<T: Element>(&self, view: View<'_>) -> Result<Vec<T>> {
        let bytes = self.admit_transfer::<T>(view)?;
        let mut data = bytemuck::allocation::try_zeroed_vec(bytes / size_of::<T>())
            .map_err(|()| Error::OutOfMemory { bytes })?;
        let runs = bytemuck::cast_slice_mut(&mut data).chunks_mut(run_bytes(&view.matrix));
        for (row, run) in runs.enumerate() {
            // SAFETY: the run lies in a view that this stream admits.
            unsafe { self.runtime().download(self.raw, view.matrix.row(row), run) }?;
        }
        Ok(data)
    }

    /// Copies `data` into a view, row by row, and waits. `T` is as for [`Self::read`].
    pub fn write<T: Element>(&self, view: ViewMut<'_>, data: &[T]) -> Result<()> {
        let view = view.view;
        if self.admit_transfer::<T>(view)? != size_of_val(data) {
            return Err(view.wrong_shape("view", format!("{} bytes", size_of_val(data))));
        }
        for (row, run) in bytemuck::cast_slice(data).chunks(run_bytes(&view.matrix)).enumerate() {
            // SAFETY: the run lies in a writable view that this stream admits.
            unsafe { self.runtime().upload(self.raw, view.matrix.row(row), run) }?;
        }
        Ok(())
    }

    /// Queues a copy between contiguous views of one type and shape.
    pub fn copy(&self, from: View<'_>, to: ViewMut<'_>) -> Result<()> {
        let source = self.matrix("from", from, &[from.dtype()], [from.rows(), from.cols()])?;
        let target = self.matrix("to", to.view, &[from.dtype()], [from.rows(), from.cols()])?;
        from.check_contiguous("from")?;
        to.view.check_contiguous("to")?;
        match source.rows * source.row_bytes() {
            0 => Ok(()),
            // SAFETY: both views are admitted and that long, and the borrows keep them apart.
            bytes => unsafe {
                self.runtime().copy(self.raw, source.address, target.address, bytes)
            },
        }
    }

    /// Waits for what `work` queues on this stream, and returns its time on the device's clock.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let (mut start, mut end) = (Event::new(&self.backend)?, Event::new(&self.backend)?);
        start.record(self)?;
        work()?;
        end.record(self)?;
        end.since(&start)
    }

    /// Records what `work` queues on this stream, without running it. The CPU backends refuse.
    /// The capture ends even if `work` fails or panics.
    ///
    /// # Safety
    ///
    /// A graph borrows nothing. Everything that `work` uses (views, plans, workspaces, exchanges)
    /// must stay alive until the last replay has finished, and each replay must have the access
    /// to it that the captured calls had. `work` must not wait for the stream or allocate.
    pub unsafe fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        // SAFETY: `self` keeps the stream valid.
        unsafe { self.runtime().begin_capture(self.raw) }?;
        let recorded = panic::catch_unwind(AssertUnwindSafe(work));
        // SAFETY: the capture began above, on this thread.
        let raw = unsafe { self.runtime().end_capture(self.raw) };
        let graph = raw.map(|raw| Graph { stream: self.clone(), raw });
        recorded.unwrap_or_else(|panic| panic::resume_unwind(panic)).and(graph)
    }

    /// Whether work is being recorded as a graph, by [`Self::capture`] or by the engine.
    pub fn is_capturing(&self) -> Result<bool> {
        // SAFETY: `self` keeps the stream valid.
        unsafe { self.runtime().is_capturing(self.raw) }
    }

    /// Whether waiting would leave every capture whole. Asking fails for the default stream while
    /// a stream that it waits for is capturing.
    #[doc(hidden)]
    pub fn can_wait(&self) -> bool {
        matches!(self.is_capturing(), Ok(false))
    }

    /// For destructors, which a garbage collector may run in the middle of a capture. The work from
    /// before the capture is then left to [`Runtime::free`] to wait for.
    pub(crate) fn wait_before_freeing(&self) -> Result<()> {
        if self.can_wait() { self.synchronize() } else { Ok(()) }
    }

    pub(crate) fn runtime(&self) -> &dyn Runtime {
        self.backend.runtime()
    }

    /// The place of a buffer that is tied to this stream.
    pub(crate) fn place(&self) -> Place {
        if self.backend.info().is_host {
            return Place::Host;
        }
        let stream = self.owner.as_ref().map_or(0, |owner| owner.id);
        Place::Device { backend: self.backend.id, stream }
    }

    /// Refuses memory that this stream's work could outlive, or not reach.
    pub(crate) fn admit(&self, argument: &'static str, place: Place) -> Result<()> {
        let reason = match (place, self.place()) {
            (Place::Foreign, _) => return Ok(()),
            (theirs, ours) if theirs == ours => return Ok(()),
            (Place::Host, _) => "is host memory, but the stream is a device's; use a Buffer",
            (Place::Device { backend, .. }, _) if backend != self.backend.id => {
                "is memory of another backend than the stream's"
            }
            _ if self.owner.is_none() => return Ok(()),
            _ => "is tied to another stream",
        };
        Err(Error::invalid(argument, reason))
    }

    fn admit_transfer<T: Element>(&self, view: View<'_>) -> Result<usize> {
        self.admit("view", view.place)?;
        if T::DTYPE != DType::U8 {
            view.check_dtype("view", &[T::DTYPE])?;
        }
        Ok(view.rows() * view.matrix.row_bytes())
    }
}

/// Bytes that one transfer moves: everything, unless the rows have gaps.
fn run_bytes(matrix: &Matrix) -> usize {
    let rows = if matrix.is_contiguous() { matrix.rows } else { 1 };
    (rows * matrix.row_bytes()).max(1)
}

/// Work recorded by [`Stream::capture`].
#[derive(Debug)]
pub struct Graph {
    stream: Stream,
    raw: RawGraph,
}

impl Graph {
    /// Queues the recorded work on the stream that captured it.
    pub fn replay(&mut self) -> Result<()> {
        // SAFETY: the caller of `capture` vouched for every replay.
        unsafe { self.stream.runtime().replay(self.stream.raw, self.raw) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _ = self.stream.wait_before_freeing();
        // SAFETY: the graph came from this runtime and is not used again.
        let _ = unsafe { self.stream.runtime().destroy_graph(self.raw) };
    }
}
