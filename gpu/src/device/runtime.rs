//! Memory, streams, events and graphs.

use std::time::Duration;

use moeity_core::ops::{ALIGNMENT, Address, MemoryKind, RawEvent, RawGraph, RawStream, Runtime};
use moeity_core::{DeviceInfo, Error, Result, interrupt};

use super::{Direction, Driver, Gpu};

/// `CUDA_ERROR_NOT_READY` and `hipErrorNotReady`.
const NOT_READY: i32 = 600;

/// `driver.$method(..)` with the device current, and if asked so, beside any capture.
macro_rules! forward {
    ($gpu:ident.$method:ident($($argument:expr),*)) => {
        forward!(within: $gpu.$method($($argument),*))
    };
    ($how:ident: $gpu:ident.$method:ident($($argument:expr),*)) => {
        // SAFETY: the device is current, and our caller keeps the rest of the method's contract.
        $gpu.driver.$how(|driver| unsafe { driver.$method($($argument),*) })
    };
}

/// # Safety
///
/// The device is current, and this thread is capturing the stream.
unsafe fn abandon_capture(driver: &impl Driver, stream: RawStream) -> Result<()> {
    // SAFETY: the caller's promise, and nothing else has the recording.
    unsafe { driver.destroy_recording(driver.end_capture(stream)?) }
}

// SAFETY: each method is the driver's, and those that promise to wait call its waits.
unsafe impl<D: Driver> Runtime for Gpu<D> {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn with_device(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.driver.within(|_| work())
    }

    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<Address> {
        // SAFETY: the device is current, nothing else has the allocation, and the host reaches
        // mapped memory at the same address.
        unsafe {
            let make = |driver: &D| {
                let address = driver.allocate(bytes, kind)?;
                if !address.0.is_multiple_of(ALIGNMENT as u64) {
                    let _ = driver.free(address, kind);
                    let reason = format!("from the driver is not aligned to {ALIGNMENT} bytes");
                    return Err(Error::invalid("allocation", reason));
                }
                if kind == MemoryKind::Mapped {
                    (address.0 as *mut u8).write_bytes(0, bytes);
                }
                Ok(address)
            };
            self.driver.acquire(make, |driver, address| driver.free(address, kind))
        }
    }

    unsafe fn free(&self, address: Address, _bytes: usize, kind: MemoryKind) -> Result<()> {
        forward!(beside_captures: self.free(address, kind))
    }

    fn enable_peer(&self, peer: &DeviceInfo) -> Result<()> {
        let ours = &self.info;
        if peer.backend == ours.backend && forward!(self.enable_peer(peer))? {
            return Ok(());
        }
        let name = |info: &DeviceInfo| format!("{} device {}", info.backend, info.ordinal);
        let reason = format!("is {}, whose memory {} cannot reach", name(peer), name(ours));
        Err(Error::invalid("peer", reason))
    }

    fn allocate_shared(&self, bytes: usize) -> Result<(Address, Vec<u8>)> {
        // A handle opens the whole block that an allocation is cut from, and NVIDIA's have 2 MiB.
        let address = self.allocate(bytes.next_multiple_of(2 << 20), MemoryKind::Peer)?;
        let handle = forward!(self.export(address));
        handle
            .map(|handle| (address, handle.to_vec()))
            .inspect_err(|_| _ = forward!(self.free(address, MemoryKind::Peer)))
    }

    fn open_shared(&self, handle: &[u8], bytes: usize) -> Result<Address> {
        let damaged = |_| Error::invalid("addresses", "hold a handle that is not of device memory");
        let handle = handle.try_into().map_err(damaged)?;
        // SAFETY: the device is current, and nothing else has the mapping.
        unsafe {
            let check = |driver: &D, address| match driver.allocation_bytes(address)? {
                shared if shared >= bytes => Ok(address),
                shared => {
                    let reason = format!("hold a handle of {shared} bytes, but {bytes} are needed");
                    Err(Error::invalid("addresses", reason))
                }
            };
            let make = |driver: &D| {
                let address = driver.import(handle)?;
                check(driver, address).inspect_err(|_| _ = driver.close_import(address))
            };
            self.driver.acquire(make, |driver, address| driver.close_import(address))
        }
    }

    unsafe fn close_shared(&self, address: Address) -> Result<()> {
        forward!(beside_captures: self.close_import(address))
    }

    unsafe fn free_shared(&self, address: Address) -> Result<()> {
        forward!(beside_captures: self.free(address, MemoryKind::Peer))
    }

    unsafe fn upload(&self, stream: RawStream, to: Address, from: &[u8]) -> Result<()> {
        interrupt::poll(|| forward!(beside_captures: self.is_idle(stream)))?;
        let host = Address(from.as_ptr() as u64);
        // SAFETY: the device is current, and the slice is borrowed until the wait is over.
        self.driver.within(|driver| unsafe {
            driver.copy(stream, Direction::Upload, host, to, from.len())?;
            driver.synchronize(stream)
        })
    }

    unsafe fn download(&self, stream: RawStream, from: Address, to: &mut [u8]) -> Result<()> {
        interrupt::poll(|| forward!(beside_captures: self.is_idle(stream)))?;
        let host = Address(to.as_mut_ptr() as u64);
        // SAFETY: the device is current, and the slice is borrowed until the wait is over.
        self.driver.within(|driver| unsafe {
            driver.copy(stream, Direction::Download, from, host, to.len())?;
            driver.synchronize(stream)
        })
    }

    unsafe fn copy(
        &self,
        stream: RawStream,
        from: Address,
        to: Address,
        bytes: usize,
    ) -> Result<()> {
        forward!(self.copy(stream, Direction::Within, from, to, bytes))
    }

    unsafe fn fill(&self, stream: RawStream, to: Address, byte: u8, bytes: usize) -> Result<()> {
        forward!(self.fill(stream, to, byte, bytes))
    }

    fn create_stream(&self) -> Result<RawStream> {
        // SAFETY: the device is current, and nothing else has the stream.
        unsafe {
            self.driver.acquire(|driver| driver.create_stream(), |d, new| d.destroy_stream(new))
        }
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        forward!(beside_captures: self.destroy_stream(stream))
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        interrupt::poll(|| forward!(beside_captures: self.is_idle(stream)))?;
        forward!(beside_captures: self.synchronize(stream))
    }

    unsafe fn is_idle(&self, stream: RawStream) -> Result<bool> {
        forward!(beside_captures: self.is_idle(stream))
    }

    fn create_event(&self) -> Result<RawEvent> {
        // SAFETY: the device is current, and nothing else has the event.
        unsafe {
            self.driver.acquire(|driver| driver.create_event(), |d, new| d.destroy_event(new))
        }
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        forward!(self.destroy_event(event))
    }

    unsafe fn record(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        forward!(self.record(stream, event))
    }

    unsafe fn queue_wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        forward!(self.queue_wait(stream, event))
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        interrupt::poll(|| match forward!(self.milliseconds(end, end)) {
            Err(Error::Driver { code: NOT_READY, .. }) => Ok(false),
            done => done.map(|_| true),
        })?;
        forward!(self.wait_for(end))?;
        let seconds = f64::from(forward!(self.milliseconds(start, end))?) / 1e3;
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or_default())
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the device is current, the stream is live, and the undoing is on this thread.
        unsafe {
            let abandon = |driver: &D, ()| abandon_capture(driver, stream);
            self.driver.acquire(|driver| driver.begin_capture(stream), abandon)
        }
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        forward!(self.is_capturing(stream))
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        // SAFETY: the device is current, and nothing else has the recording or the graph.
        unsafe {
            let mut has_tried = false;
            let make = |driver: &D| {
                has_tried = true;
                let recording = driver.end_capture(stream)?;
                let graph = driver.instantiate(recording);
                let destroyed = driver.destroy_recording(recording);
                let graph = graph?;
                destroyed.map(|()| graph).inspect_err(|_| _ = driver.destroy_graph(graph))
            };
            let graph = self.driver.acquire(make, |driver, graph| driver.destroy_graph(graph));
            if !has_tried {
                // A stream that is left capturing could never be waited for again.
                let _ = self.driver.within(|driver| abandon_capture(driver, stream));
            }
            graph
        }
    }

    unsafe fn replay(&self, stream: RawStream, graph: RawGraph) -> Result<()> {
        forward!(self.replay(stream, graph))
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        forward!(beside_captures: self.destroy_graph(graph))
    }
}
