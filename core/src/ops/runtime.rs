use std::time::Duration;

use super::Address;
use crate::{DeviceInfo, Result};

/// A driver's stream handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawStream(pub u64);

/// A driver's event handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawEvent(pub u64);

/// A driver's handle of a graph that is ready to launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawGraph(pub u64);

/// Who can reach an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// The device's kernels.
    Local,
    /// Also the kernels of peers, coherently while both run.
    Peer,
    /// Also the host, at the same address, coherently while a kernel runs.
    Mapped,
}

/// Memory, streams, events and graphs of one device.
///
/// Any thread may call any method, and finds its own current device as it left it. Byte counts are
/// never zero. Freeing, destroying, and waiting for a stream that is not capturing leave every
/// capture whole, whoever began it.
///
/// # Safety
///
/// An implementation does what each method says, since safe code relies on it: work on a stream
/// runs in order, and has finished when a method that waits returns `Ok`.
pub unsafe trait Runtime: Send + Sync + 'static {
    /// What the device is.
    fn info(&self) -> &DeviceInfo;

    /// Runs `work` with the device current on this thread, for a vendor's other libraries.
    fn with_device(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        work()
    }

    /// Allocates on a multiple of [`ALIGNMENT`](super::ALIGNMENT). Memory that the host can reach
    /// is initialised, to any value.
    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<Address>;
    /// Frees an allocation, after the work that is queued now. No later work uses it.
    unsafe fn free(&self, address: Address, bytes: usize, kind: MemoryKind) -> Result<()>;
    /// Lets this device's kernels reach the [`MemoryKind::Peer`] memory of a device of the same
    /// backend, which may be itself. Doing so twice is no error.
    fn enable_peer(&self, peer: &DeviceInfo) -> Result<()>;

    /// Allocates [`MemoryKind::Peer`] memory for other processes of this user, and returns the
    /// handle, of at most 64 bytes, that opens it. It outlives no process that has it.
    fn allocate_shared(&self, bytes: usize) -> Result<(Address, Vec<u8>)>;
    /// Maps `bytes` bytes that another process of the same backend shared, or refuses if it shared fewer.
    fn open_shared(&self, handle: &[u8], bytes: usize) -> Result<Address>;
    /// Unmaps what [`Self::open_shared`] mapped, once no work uses it.
    unsafe fn close_shared(&self, address: Address) -> Result<()>;
    /// Frees what [`Self::allocate_shared`] gave, once no work uses it. Unless the device
    /// [is the host](DeviceInfo::is_host), every other process has closed it or exited.
    unsafe fn free_shared(&self, address: Address) -> Result<()>;

    /// Copies from the host in stream order, and waits.
    unsafe fn upload(&self, stream: RawStream, to: Address, from: &[u8]) -> Result<()>;
    /// Copies to the host in stream order, and waits.
    unsafe fn download(&self, stream: RawStream, from: Address, to: &mut [u8]) -> Result<()>;
    /// Queues a copy within the device.
    unsafe fn copy(
        &self,
        stream: RawStream,
        from: Address,
        to: Address,
        bytes: usize,
    ) -> Result<()>;
    /// Queues setting bytes.
    unsafe fn fill(&self, stream: RawStream, to: Address, byte: u8, bytes: usize) -> Result<()>;

    /// Creates a stream that does not wait for the default one.
    fn create_stream(&self) -> Result<RawStream>;
    /// Destroys a stream from [`Self::create_stream`].
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()>;
    /// Waits for the stream's work.
    unsafe fn synchronize(&self, stream: RawStream) -> Result<()>;
    /// Whether the stream's work has finished. A runtime that runs work at once need not override it.
    unsafe fn is_idle(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.synchronize(stream) }.map(|()| true)
    }

    /// Creates an event that records a time.
    fn create_event(&self) -> Result<RawEvent>;
    /// Destroys an event.
    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()>;
    /// Queues recording the time.
    unsafe fn record(&self, stream: RawStream, event: RawEvent) -> Result<()>;
    /// Queues waiting for an event's last recording, if it has one.
    unsafe fn queue_wait(&self, stream: RawStream, event: RawEvent) -> Result<()>;
    /// Waits for `end`, and returns the time between two recorded events.
    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration>;

    /// Starts recording the stream's work instead of running it. Other threads go on unhindered.
    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()>;
    /// Whether the stream is recording, whoever started it.
    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool>;
    /// Stops recording, on the thread that started.
    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph>;
    /// Queues a graph's work.
    unsafe fn replay(&self, stream: RawStream, graph: RawGraph) -> Result<()>;
    /// Destroys a graph.
    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()>;
}
