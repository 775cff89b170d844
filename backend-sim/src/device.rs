//! The simulator as a [`Device`]. A handle is the address of a box.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use moeity_core::host::shared;
use moeity_core::ops::{Address, MemoryKind, RawEvent, RawGraph, RawStream, Runtime};
use moeity_core::{DeviceInfo, Error, Result};
use moeity_kernels::{Device, Kernel, Launch, Target};

use crate::clock::{Activity, Peers};
use crate::grid::Grid;
use crate::stream::{Event, Graph, Operation, Stream};
use crate::{CLOCK_RATE, Lanes, Simulator, lock, memory};

/// The live devices, by ordinal.
static DEVICES: Mutex<BTreeMap<usize, Arc<Activity>>> = Mutex::new(BTreeMap::new());

pub struct SimulatedDevice {
    info: DeviceInfo,
    settings: Simulator,
    loaded: [AtomicBool; Kernel::ALL.len()],
    peers: Peers,
    /// The stream with handle 0, which an engine may lend as it would a driver's.
    default_stream: Mutex<Stream>,
}

impl SimulatedDevice {
    pub fn new(settings: Simulator) -> Self {
        static NEXT_ORDINAL: AtomicUsize = AtomicUsize::new(0);
        let lanes = settings.cores.lanes();
        let backend = match lanes {
            Lanes::ThirtyTwo => "sim32",
            Lanes::SixtyFour => "sim64",
        };
        let mut target = format!("{} lanes", lanes as u32);
        if settings.cores != lanes.usual_cores() {
            target += &format!(", as {}", settings.cores.target());
        }
        let mut info = DeviceInfo::new(backend, "GPU simulator", target);
        info.software = format!("seed {}", settings.seed);
        info.ordinal = NEXT_ORDINAL.fetch_add(1, Ordering::Relaxed);
        info.processors = settings.processors;
        let peers = Peers::new();
        lock(&DEVICES).insert(info.ordinal, peers.own.clone());
        let default_stream = Mutex::new(Stream::new(settings.seed));
        Self {
            info,
            settings,
            loaded: [const { AtomicBool::new(false) }; _],
            peers,
            default_stream,
        }
    }

    /// Waits for what other threads run on the stream, and keeps them out.
    ///
    /// # Safety
    ///
    /// The stream is live and of this device.
    unsafe fn stream(&self, stream: RawStream) -> MutexGuard<'_, Stream> {
        // SAFETY: the caller's promise.
        lock(if stream.0 == 0 { &self.default_stream } else { unsafe { borrow(stream.0) } })
    }

    /// # Safety
    ///
    /// As for [`Self::stream`] and [`Stream::submit`].
    unsafe fn submit(&self, stream: RawStream, operation: Operation) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.stream(stream).submit(&operation, &[], &self.peers) }
    }

    /// # Safety
    ///
    /// The stream is live and of this device, and both ranges are valid.
    unsafe fn transfer(
        &self,
        stream: RawStream,
        from: Address,
        to: Address,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let mut stream = unsafe { self.stream(stream) };
        stream.wait()?;
        // SAFETY: the stream is not capturing, so the copy runs now.
        unsafe { stream.submit(&Operation::Copy { from, to, bytes }, &[], &self.peers) }
    }
}

impl Drop for SimulatedDevice {
    fn drop(&mut self) {
        lock(&DEVICES).remove(&self.info.ordinal);
    }
}

fn handle<T>(value: T) -> u64 {
    Address::of(Box::into_raw(Box::new(value))).0
}

/// # Safety
///
/// `handle` came from [`handle`] with a `T`, and is not destroyed during `'a`.
unsafe fn borrow<'a, T>(handle: u64) -> &'a T {
    // SAFETY: the caller's promise.
    unsafe { &*Address(handle).pointer() }
}

/// # Safety
///
/// `handle` came from [`handle`] with a `T`, and is not used again.
unsafe fn destroy<T>(handle: u64) -> Result<()> {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(Address(handle).pointer::<T>()) });
    Ok(())
}

// SAFETY: a launch runs the source as compiled for these lanes, under its stream's lock.
unsafe impl Device for SimulatedDevice {
    fn target(&self) -> Target {
        self.settings.cores.target()
    }

    fn clock_rate(&self) -> u64 {
        CLOCK_RATE
    }

    fn load(&self, kernels: &[Kernel]) -> Result<()> {
        for kernel in kernels {
            kernel.check_target(self.target())?;
            self.loaded[kernel.index()].store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    unsafe fn launch(&self, stream: RawStream, launch: &Launch<'_>) -> Result<()> {
        if !self.loaded[launch.kernel.index()].load(Ordering::Relaxed) {
            let reason = format!("is of {}, which is not loaded", launch.kernel.name());
            return Err(Error::invalid("launch", reason));
        }
        let operation = Operation::Launch(Grid::new(self.settings.cores, launch)?);
        // SAFETY: the caller's promise.
        unsafe { self.stream(stream).submit(&operation, launch.argument, &self.peers) }
    }
}

// SAFETY: work runs to its end under its stream's lock, in the host's memory, unless it is
// captured; and a stream that captures refuses to wait.
unsafe impl Runtime for SimulatedDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize, _: MemoryKind) -> Result<Address> {
        let _working = self.peers.launch();
        let address = memory::allocate(bytes)?;
        counter!(allocated(address, bytes));
        Ok(address)
    }

    unsafe fn free(&self, address: Address, bytes: usize, _: MemoryKind) -> Result<()> {
        counter!(freed(address));
        // SAFETY: the caller's promise.
        unsafe { memory::free(address, bytes) };
        Ok(())
    }

    fn enable_peer(&self, peer: &DeviceInfo) -> Result<()> {
        let known = lock(&DEVICES).get(&peer.ordinal).cloned();
        let Some(activity) = known.filter(|_| peer.backend == self.info.backend) else {
            let (theirs, ordinal, ours) = (peer.backend, peer.ordinal, self.info.backend);
            let reason = format!("is {theirs} device {ordinal}, not a live {ours} device");
            return Err(Error::invalid("peer", reason));
        };
        self.peers.add(activity);
        Ok(())
    }

    fn allocate_shared(&self, bytes: usize) -> Result<(Address, Vec<u8>)> {
        let (address, handle) = shared::allocate(bytes)?;
        // SAFETY: it was just allocated, and nobody has its handle.
        unsafe { memory::poison(address, bytes) };
        Ok((address, handle))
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
        unsafe { self.transfer(stream, Address::of(from.as_ptr()), to, from.len()) }
    }

    unsafe fn download(&self, stream: RawStream, from: Address, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for `from`, and the slice is host memory too.
        unsafe { self.transfer(stream, from, Address::of(to.as_mut_ptr()), to.len()) }
    }

    unsafe fn copy(
        &self,
        stream: RawStream,
        from: Address,
        to: Address,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submit(stream, Operation::Copy { from, to, bytes }) }
    }

    unsafe fn fill(&self, stream: RawStream, to: Address, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submit(stream, Operation::Fill { to, byte, bytes }) }
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(RawStream(handle(Mutex::new(Stream::new(self.settings.seed)))))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { destroy::<Mutex<Stream>>(stream.0) }
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.stream(stream) }.wait()
    }

    fn create_event(&self) -> Result<RawEvent> {
        Ok(RawEvent(handle(Event::default())))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { destroy::<Event>(event.0) }
    }

    unsafe fn record(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submit(stream, Operation::Record(borrow::<Event>(event.0).clone())) }
    }

    unsafe fn queue_wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.stream(stream).follow(borrow(event.0)) }
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        let time = |event: RawEvent| {
            // SAFETY: the caller's promise.
            lock(unsafe { borrow::<Event>(event.0) })
                .time
                .ok_or_else(|| Error::invalid("event", "is not recorded, or only in a capture"))
        };
        Ok(time(end)? - time(start)?)
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.stream(stream) }.begin_capture()
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.stream(stream) }.is_capturing())
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        // SAFETY: the caller's promise.
        Ok(RawGraph(handle(unsafe { self.stream(stream) }.end_capture()?)))
    }

    unsafe fn replay(&self, stream: RawStream, graph: RawGraph) -> Result<()> {
        // SAFETY: the caller's promise.
        let (mut stream, graph) = unsafe { (self.stream(stream), borrow::<Graph>(graph.0)) };
        graph.iter().try_for_each(|(operation, argument)| {
            // SAFETY: whoever captured the graph vouched for every replay.
            unsafe { stream.submit(operation, argument, &self.peers) }
        })
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { destroy::<Graph>(graph.0) }
    }
}
