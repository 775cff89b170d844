//! Allocations, copies and fills. Device memory is the host's, at the same address.

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use moeity_core::host::shared;
use moeity_core::ops::Address;

use crate::queue::{Action, Work};
use crate::sharing::BLOCK;
use crate::state::State;
use crate::{Device, Driver, Handle, Out, Result, Status};

/// The alignment that both vendors promise, and the bytes watched on each side of an allocation.
pub(crate) const GUARD: usize = 256;
/// Fresh memory reads as NaN in every float type, and as an index far out of range.
const POISON: u8 = 0xff;
const GUARD_BYTE: u8 = 0xa5;

/// Where an allocation is, and who sees its writes while a kernel runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residence {
    /// On the device. Peers can use flags in it only if it is coherent.
    Device {
        /// Always on NVIDIA; on AMD, if it is fine-grained or uncached.
        coherent: bool,
    },
    /// Pinned on the host, and mapped into every context.
    Host {
        /// Always on NVIDIA; on AMD, by the flags.
        coherent: bool,
    },
}

/// What the two ends of a copy are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Direction {
    HostToDevice,
    DeviceToHost,
    DeviceToDevice,
    /// As the addresses show.
    Inferred,
}

/// Work that names an allocation keeps its bytes, so a use after free is found and is harmless.
pub(crate) struct Allocation {
    pub context: Handle,
    pub residence: Residence,
    pub address: usize,
    pub bytes: usize,
    pub backing: Backing,
}

pub(crate) enum Backing {
    Heap,
    /// Another process can open it by these bytes.
    Shared([u8; 24]),
    Imported,
}

impl Allocation {
    fn new(context: Handle, residence: Residence, bytes: usize) -> Option<Self> {
        let (block, backing) = if bytes.is_multiple_of(BLOCK) {
            let (address, file) = shared::allocate(bytes + 3 * GUARD).ok()?;
            (address.pointer(), Backing::Shared(file.try_into().ok()?))
        } else {
            // SAFETY: the layout is not empty.
            (unsafe { alloc::alloc(Self::layout(bytes)) }, Backing::Heap)
        };
        let block = NonNull::new(block)?;
        // SAFETY: both fills lie inside the block.
        let start = unsafe {
            block.write_bytes(GUARD_BYTE, bytes + 2 * GUARD);
            block.add(GUARD).write_bytes(POISON, bytes);
            block.add(GUARD)
        };
        Some(Self {
            context,
            residence,
            address: start.as_ptr().expose_provenance(),
            bytes,
            backing,
        })
    }

    fn layout(bytes: usize) -> Layout {
        Layout::from_size_align(bytes + 2 * GUARD, GUARD).expect("at most a device's memory")
    }

    fn is_on_host(&self) -> bool {
        matches!(self.residence, Residence::Host { .. })
    }

    fn guards_hold(&self) -> bool {
        [self.address - GUARD, self.address + self.bytes].into_iter().all(|guard| {
            // SAFETY: the guards belong to the allocation.
            unsafe { *pointer(guard).cast::<[u8; GUARD]>() == [GUARD_BYTE; GUARD] }
        })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let block = pointer(self.address - GUARD);
        // SAFETY: this is the block that was allocated or mapped, and no work holds it.
        unsafe {
            match self.backing {
                Backing::Heap => alloc::dealloc(block, Self::layout(self.bytes)),
                _ => _ = shared::release(Address::of(block)),
            }
        }
    }
}

pub(crate) fn pointer(address: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}

impl State {
    fn free_bytes(&mut self) -> Result<usize> {
        let context = self.current()?;
        let own = self.allocations.values().filter(|allocation| allocation.context == context);
        Ok(Device::BYTES - own.map(|allocation| allocation.bytes).sum::<usize>())
    }

    /// Where kernels find pinned host memory: at its own address.
    pub fn mapped_address(&mut self, address: usize, flags: u32) -> Result<usize> {
        self.current()?;
        let is_pinned = self.allocation_at(address).is_some_and(|found| found.is_on_host());
        Status::InvalidValue.unless(is_pinned && flags == 0, "not pinned memory, or flags")?;
        Ok(address)
    }

    /// The start and the size of the allocation that holds `address`.
    pub fn address_range(&mut self, address: usize, base: Out<usize>, bytes: Out<usize>) -> Result {
        self.current()?;
        let found = self.span(address, 1)?;
        base.offer(found.address).and(bytes.offer(found.bytes))
    }

    pub(crate) fn allocation_at(&self, address: usize) -> Option<&Arc<Allocation>> {
        let (start, allocation) = self.allocations.range(..=address).next_back()?;
        (address - start < allocation.bytes).then_some(allocation)
    }

    /// The one allocation that holds all of these bytes.
    pub(crate) fn span(&self, address: usize, bytes: usize) -> Result<Arc<Allocation>> {
        let found = self.allocation_at(address);
        let found = found.filter(|found| bytes <= found.address + found.bytes - address);
        found.cloned().ok_or_else(|| {
            let reason = format!("{bytes} bytes at {address:#x} are not inside a live allocation");
            Status::InvalidValue.because(reason)
        })
    }

    /// Whether work in `context` can touch the allocation.
    pub(crate) fn reaches(&mut self, context: Handle, allocation: &Allocation) -> Result<bool> {
        Ok(allocation.context == context
            || allocation.is_on_host()
            || self.context(context)?.peers.contains(&allocation.context))
    }

    /// Queues a copy. Host memory is read or written only when the copy runs.
    pub fn copy(
        &mut self,
        stream: Handle,
        (to, from): (usize, usize),
        bytes: usize,
        direction: Direction,
    ) -> Result {
        let stream = self.resolve_stream(stream)?;
        if bytes == 0 {
            return Ok(());
        }
        let host_ends = match direction {
            Direction::HostToDevice => [false, true],
            Direction::DeviceToHost => [true, false],
            Direction::DeviceToDevice => [false, false],
            Direction::Inferred => {
                [to, from].map(|end| self.allocation_at(end).is_none_or(|end| end.is_on_host()))
            }
        };
        let mut memory = Vec::new();
        for (end, is_host) in [to, from].into_iter().zip(host_ends) {
            Status::InvalidValue.unless(end != 0, "a pointer is null")?;
            if !is_host || self.allocation_at(end).is_some() {
                let allocation = self.span(end, bytes)?;
                let fits = !is_host || allocation.is_on_host();
                Status::InvalidValue.unless(fits, "the host's end is device memory")?;
                memory.push(allocation);
            }
        }
        Status::InvalidValue.unless(to.abs_diff(from) >= bytes, "the two ends overlap")?;
        self.submit(stream, Work { action: Action::Copy { to, from, bytes }, memory })
    }

    /// Queues setting bytes.
    pub fn fill(&mut self, stream: Handle, to: usize, byte: u8, bytes: usize) -> Result {
        let stream = self.resolve_stream(stream)?;
        if bytes == 0 {
            return Ok(());
        }
        let (context, allocation) = (self.streams.get(stream)?.context, self.span(to, bytes)?);
        let is_reached = self.reaches(context, &allocation)?;
        Status::InvalidValue.unless(is_reached, "the memory is another context's")?;
        let action = Action::Fill { to, byte, bytes };
        self.submit(stream, Work { action, memory: vec![allocation] })
    }
}

impl Driver {
    /// Allocates in the current context. That can wait for the devices of its peers.
    pub fn allocate(&mut self, bytes: usize, residence: Residence) -> Result<usize> {
        let context = self.current()?;
        self.refuse_during_capture()?;
        if bytes == 0 {
            return Status::InvalidValue.unless(self.is_hip(), "zero bytes").map(|()| 0);
        }
        self.drain_peers(context)?;
        Status::OutOfMemory.unless(bytes <= self.free_bytes()?, "the device is full")?;
        let allocation = Allocation::new(context, residence, bytes)
            .ok_or_else(|| Status::OutOfMemory.because("the host is full"))?;
        let address = allocation.address;
        self.allocations.insert(address, Arc::new(allocation));
        Ok(address)
    }

    /// Waits for the devices that peer access links with `context`. Real drivers only sometimes do
    /// (NVIDIA/nccl 744). The first device is slow to get here, so that the others can run ahead.
    fn drain_peers(&mut self, context: Handle) -> Result {
        let mut peers = self.context(context)?.peers.clone();
        peers.extend(self.contexts.all(|other| other.peers.contains(&context)));
        if !peers.is_empty() && self.context(context)?.device == 0 {
            self.unlocked(|| std::thread::sleep(std::time::Duration::from_micros(500)));
        }
        for peer in peers {
            // A context that has gone has no work.
            let _ = self.drain_device(peer);
        }
        Ok(())
    }

    /// Frees device or pinned memory. As in the real drivers, that waits for the whole device,
    /// and for its peers'.
    pub fn free(&mut self, address: usize, on_host: bool) -> Result {
        self.current()?;
        self.refuse_during_capture()?;
        if address == 0 && self.is_hip() {
            return Ok(());
        }
        let unknown = || Status::InvalidValue.because("no allocation of this kind starts here");
        let found = self.allocations.get(&address).filter(|found| {
            found.is_on_host() == on_host && !matches!(found.backing, Backing::Imported)
        });
        let context = found.ok_or_else(unknown)?.context;
        self.drain_device(context)?;
        self.drain_peers(context)?;
        let allocation = self.allocations.remove(&address).ok_or_else(unknown)?;
        let is_open = allocation.importers().is_some_and(|count| count.load(Ordering::SeqCst) > 0);
        Status::IllegalState.unless(!is_open, "another process has it open")?;
        Status::IllegalAddress.unless(allocation.guards_hold(), "a write went past the allocation")
    }
}
