//! What the two synchronous backends have in common: the host's memory, and no queue.

pub mod flags;
mod handshake;
mod inbox;
mod low_latency;
mod record;
mod replicas;
mod rows;
mod send;
pub mod shared;
mod shares;

pub use record::record_sort;
pub use replicas::{Table, take_turn};
pub use rows::{HostRows, Mover};

use std::alloc::Layout;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use crate::ops::{ALIGNMENT, Address, MemoryKind, RawEvent, RawGraph, RawStream, Runtime};
use crate::{DeviceInfo, Error, Faults, Result};

/// The [`Runtime`] of a backend that does its work before each call returns.
#[derive(Debug)]
pub struct HostRuntime {
    info: DeviceInfo,
}

impl HostRuntime {
    /// A runtime that describes itself by `info`.
    pub fn new(info: DeviceInfo) -> Self {
        Self { info: DeviceInfo { is_host: true, ..info } }
    }
}

/// Adds faults to a status word in host memory.
///
/// # Safety
///
/// `status` is an aligned u32 that is only accessed atomically meanwhile.
#[inline]
pub unsafe fn report(status: Option<Address>, faults: Faults) {
    if let Some(status) = status.filter(|_| faults != Faults::NONE) {
        // SAFETY: the caller's promise.
        unsafe { AtomicU32::from_ptr(status.pointer()) }.fetch_or(faults.bits(), Ordering::Relaxed);
    }
}

/// The allocator zeroes lazily only at its natural alignment, and a large workspace should cost
/// only the pages, huge or not, in use. So we align by hand, and keep the true start just before the result.
fn padded_layout(bytes: usize) -> Result<Layout> {
    Layout::from_size_align(bytes.saturating_add(ALIGNMENT), align_of::<usize>())
        .map_err(|_| Error::OutOfMemory { bytes })
}

/// Rows are scattered over a workspace, and with small pages each would miss the TLB.
#[cfg(target_os = "linux")]
fn prefer_huge_pages(start: *mut u8, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = start.addr().wrapping_neg() % HUGE_PAGE;
    let (start, bytes) = (start.wrapping_add(skipped), bytes.saturating_sub(skipped));
    if bytes >= HUGE_PAGE {
        let advice = rustix::mm::Advice::LinuxHugepage;
        // SAFETY: the pages are ours, and this advice changes no contents. A kernel may refuse it.
        _ = unsafe { rustix::mm::madvise(start.cast(), bytes - bytes % HUGE_PAGE, advice) };
    }
}

#[cfg(not(target_os = "linux"))]
fn prefer_huge_pages(_: *mut u8, _: usize) {}

fn no_graphs() -> Error {
    Error::invalid("stream", "is a CPU backend's, which runs each call at once and has no graphs")
}

// SAFETY: each method has done its work, in the host's memory, when it returns.
unsafe impl Runtime for HostRuntime {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize, _: MemoryKind) -> Result<Address> {
        // SAFETY: the layout is not empty.
        let start = unsafe { std::alloc::alloc_zeroed(padded_layout(bytes)?) };
        if start.is_null() {
            return Err(Error::OutOfMemory { bytes });
        }
        prefer_huge_pages(start, bytes);
        // SAFETY: `start` is aligned for a pointer, so the gap holds one and is within the padding.
        unsafe {
            let aligned = start.add(ALIGNMENT - start.addr() % ALIGNMENT);
            aligned.cast::<*mut u8>().sub(1).write(start);
            Ok(Address::of(aligned))
        }
    }

    unsafe fn free(&self, address: Address, bytes: usize, _: MemoryKind) -> Result<()> {
        let layout = padded_layout(bytes)?;
        // SAFETY: `allocate` left the start of this layout's allocation there.
        unsafe { std::alloc::dealloc(address.pointer::<*mut u8>().sub(1).read(), layout) };
        Ok(())
    }

    fn enable_peer(&self, _: &DeviceInfo) -> Result<()> {
        Ok(())
    }

    fn allocate_shared(&self, bytes: usize) -> Result<(Address, Vec<u8>)> {
        shared::allocate(bytes)
    }

    fn open_shared(&self, handle: &[u8], bytes: usize) -> Result<Address> {
        shared::open(handle, bytes)
    }

    unsafe fn close_shared(&self, address: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { shared::release(address) }
    }

    unsafe fn free_shared(&self, address: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { shared::release(address) }
    }

    unsafe fn upload(&self, stream: RawStream, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for `to`, and the slice is host memory too.
        unsafe { self.copy(stream, Address::of(from.as_ptr()), to, from.len()) }
    }

    unsafe fn download(&self, stream: RawStream, from: Address, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for `from`, and the slice is host memory too.
        unsafe { self.copy(stream, from, Address::of(to.as_mut_ptr()), to.len()) }
    }

    unsafe fn copy(&self, _: RawStream, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { std::ptr::copy_nonoverlapping(from.pointer::<u8>(), to.pointer(), bytes) };
        Ok(())
    }

    unsafe fn fill(&self, _: RawStream, to: Address, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { to.pointer::<u8>().write_bytes(byte, bytes) };
        Ok(())
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(RawStream(0))
    }

    unsafe fn destroy_stream(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    unsafe fn synchronize(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    fn create_event(&self) -> Result<RawEvent> {
        Ok(RawEvent(Address::of(Box::into_raw(Box::new(Instant::now()))).0))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        // SAFETY: an event is a boxed instant.
        drop(unsafe { Box::from_raw(Address(event.0).pointer::<Instant>()) });
        Ok(())
    }

    unsafe fn record(&self, _: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: an event is a boxed instant.
        unsafe { Address(event.0).pointer::<Instant>().write(Instant::now()) };
        Ok(())
    }

    unsafe fn queue_wait(&self, _: RawStream, _: RawEvent) -> Result<()> {
        Ok(())
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        // SAFETY: an event is a boxed instant.
        let read = |event: RawEvent| unsafe { Address(event.0).pointer::<Instant>().read() };
        Ok(read(end) - read(start))
    }

    unsafe fn begin_capture(&self, _: RawStream) -> Result<()> {
        Err(no_graphs())
    }

    unsafe fn is_capturing(&self, _: RawStream) -> Result<bool> {
        Ok(false)
    }

    unsafe fn end_capture(&self, _: RawStream) -> Result<RawGraph> {
        Err(no_graphs())
    }

    unsafe fn replay(&self, _: RawStream, _: RawGraph) -> Result<()> {
        Err(no_graphs())
    }

    unsafe fn destroy_graph(&self, _: RawGraph) -> Result<()> {
        Err(no_graphs())
    }
}
