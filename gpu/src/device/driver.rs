use std::ffi::{CStr, c_char};

use moeity_core::fork::Claim;
use moeity_core::ops::{Address, MemoryKind, RawEvent, RawGraph, RawStream};
use moeity_core::{DeviceInfo, Error, Result};
use moeity_kernels::Launch;

/// Both vendors' handle of memory between processes.
pub type IpcHandle = [u8; 64];

/// Both vendors' number of the mode in which no capture restricts a thread.
const CAPTURE_MODE_RELAXED: u32 = 2;

/// Which side of a copy is the host's ordinary memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The source.
    Upload,
    /// The destination.
    Download,
    /// Neither.
    Within,
}

/// A vendor's calls for one device. Handles without a type of their own are `u64`.
///
/// A caller of an unsafe method has made the device current with [`Self::enter`], passes live
/// handles of this device, and keeps the contract of the method of `Runtime` or `Device` that
/// it serves.
///
/// # Safety
///
/// Each method does what the vendor's call of that name does, and holds nothing when it fails.
#[expect(clippy::missing_safety_doc, reason = "one contract covers every method")]
pub unsafe trait Driver: Sized + Send + Sync + 'static {
    /// What [`Self::leave`] needs to put the thread back as it was.
    type Outer: Copy;

    /// Makes the device current on this thread. `None` if it already is.
    fn enter(&self) -> Result<Option<Self::Outer>>;
    /// Undoes this thread's last [`Self::enter`].
    unsafe fn leave(&self, outer: Self::Outer) -> Result<()>;

    /// Allocates.
    unsafe fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<Address>;
    /// Frees.
    unsafe fn free(&self, address: Address, kind: MemoryKind) -> Result<()>;
    /// Lets kernels reach the memory of a device of this backend, or says that they cannot.
    unsafe fn enable_peer(&self, peer: &DeviceInfo) -> Result<bool>;
    /// The handle by which another process opens an allocation of peer memory.
    unsafe fn export(&self, address: Address) -> Result<IpcHandle>;
    /// Maps another process's allocation, with peer access if it is on another device.
    unsafe fn import(&self, handle: IpcHandle) -> Result<Address>;
    /// The size of the allocation that starts at `address`.
    unsafe fn allocation_bytes(&self, address: Address) -> Result<usize>;
    /// Unmaps what [`Self::import`] mapped.
    unsafe fn close_import(&self, address: Address) -> Result<()>;
    /// Queues a copy.
    unsafe fn copy(
        &self,
        stream: RawStream,
        direction: Direction,
        from: Address,
        to: Address,
        bytes: usize,
    ) -> Result<()>;
    /// Queues setting bytes.
    unsafe fn fill(&self, stream: RawStream, to: Address, byte: u8, bytes: usize) -> Result<()>;

    /// Creates a stream that does not wait for the default one.
    unsafe fn create_stream(&self) -> Result<RawStream>;
    /// Destroys a stream.
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()>;
    /// Waits for a stream.
    unsafe fn synchronize(&self, stream: RawStream) -> Result<()>;
    /// Whether a stream's work has finished.
    unsafe fn is_idle(&self, stream: RawStream) -> Result<bool>;

    /// Creates an event that records a time.
    unsafe fn create_event(&self) -> Result<RawEvent>;
    /// Destroys an event.
    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()>;
    /// Queues recording the time.
    unsafe fn record(&self, stream: RawStream, event: RawEvent) -> Result<()>;
    /// Queues waiting for an event.
    unsafe fn queue_wait(&self, stream: RawStream, event: RawEvent) -> Result<()>;
    /// Waits for an event.
    unsafe fn wait_for(&self, event: RawEvent) -> Result<()>;
    /// The time between two finished events.
    unsafe fn milliseconds(&self, start: RawEvent, end: RawEvent) -> Result<f32>;

    /// Starts a capture that restricts this thread only.
    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()>;
    /// Sets which captures restrict this thread, and returns the setting before.
    unsafe fn exchange_capture_mode(&self, mode: u32) -> Result<u32>;
    /// Whether a capture has begun and not ended, even one that has failed.
    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool>;
    /// Ends a capture, and returns the recording.
    unsafe fn end_capture(&self, stream: RawStream) -> Result<u64>;
    /// Makes a graph that does not need the recording.
    unsafe fn instantiate(&self, recording: u64) -> Result<RawGraph>;
    /// Destroys a recording.
    unsafe fn destroy_recording(&self, recording: u64) -> Result<()>;
    /// Queues a graph.
    unsafe fn replay(&self, stream: RawStream, graph: RawGraph) -> Result<()>;
    /// Destroys a graph.
    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()>;

    /// Loads an ELF image, which is aligned to 8 and outlives the module.
    unsafe fn load_module(&self, image: *const u8) -> Result<u64>;
    /// Unloads a module.
    unsafe fn unload_module(&self, module: u64) -> Result<()>;
    /// Looks up a kernel.
    unsafe fn function(&self, module: u64, name: &CStr) -> Result<u64>;
    /// The largest block that the device can run a function with.
    unsafe fn max_threads(&self, function: u64) -> Result<u32>;
    /// Lets launches of a function have this much dynamic shared memory, which the card has.
    unsafe fn allow_shared_bytes(&self, function: u64, bytes: u32) -> Result<()>;
    /// Queues a function, whose argument has the right size. Allocates nothing.
    unsafe fn launch(&self, stream: RawStream, function: u64, launch: &Launch<'_>) -> Result<()>;

    /// Runs `work` with the device current.
    fn within<T>(&self, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        self.acquire(work, |_, _| Ok(()))
    }

    /// Like [`Self::within`], for a call that an engine's capture would otherwise forbid and be
    /// spoilt by. It must not touch a stream that is capturing.
    fn beside_captures<T>(&self, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        self.within(|driver| {
            // SAFETY: both modes are the driver's own, and the setting is this thread's.
            let exchange = |mode| unsafe { driver.exchange_capture_mode(mode) };
            let outer = exchange(CAPTURE_MODE_RELAXED)?;
            let done = work(driver);
            exchange(outer).and(done)
        })
    }

    /// Runs `make` with the device current, and `undo` if its result cannot be returned after all.
    fn acquire<T>(
        &self,
        make: impl FnOnce(&Self) -> Result<T>,
        undo: impl FnOnce(&Self, T) -> Result<()>,
    ) -> Result<T> {
        claim_drivers()?;
        let Some(outer) = self.enter()? else { return make(self) };
        let made = make(self);
        // SAFETY: this thread entered above, and is still inside for as long as leaving fails.
        let leave = || unsafe { self.leave(outer) };
        let Err(error) = leave() else { return made };
        let undone = made.map(|made| undo(self, made));
        let _ = leave();
        undone.and(Err(error))
    }
}

/// Comes before a call to a driver. One that has started does not survive a fork.
#[inline]
pub fn claim_drivers() -> Result<()> {
    static DRIVERS: Claim = Claim::new();
    let reason = "this process was forked from one that had used a GPU; spawn it instead";
    let refusal = || Error::Unavailable { backend: "GPU", reason: reason.into() };
    DRIVERS.take().then_some(()).ok_or_else(refusal)
}

/// A string from a vendor's library, which may be null.
///
/// # Safety
///
/// A pointer that is not null points to a string that ends in a zero.
pub unsafe fn text_of(text: *const c_char) -> String {
    if text.is_null() {
        return "unknown".into();
    }
    // SAFETY: as the caller says.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
