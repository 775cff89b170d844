//! Memory between processes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use moeity_core::host::shared;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use crate::memory::{Allocation, Backing, GUARD, pointer};
use crate::state::State;
use crate::{Driver, Residence, Result, Status};

/// A `CUipcMemHandle` or a `hipIpcMemHandle_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle {
    file: [u8; 24],
    bytes: u64,
    process: u64,
    is_coherent: u64,
    unused: [u64; 2],
}

/// A real driver cuts smaller allocations from one block, all of which a handle would expose.
pub(crate) const BLOCK: usize = 2 << 20;

impl Allocation {
    /// Other processes that have it open. The count lies after the guard.
    pub(crate) fn importers(&self) -> Option<&AtomicU32> {
        // SAFETY: a shared block has that aligned word, which is only accessed atomically.
        let word =
            || unsafe { AtomicU32::from_ptr(pointer(self.address + self.bytes + GUARD).cast()) };
        (!matches!(self.backing, Backing::Heap)).then(word)
    }
}

impl State {
    /// The handle of a whole allocation of device memory.
    pub fn export(&mut self, address: usize) -> Result<IpcHandle> {
        self.current()?;
        match self
            .allocations
            .get(&address)
            .map(|found| (&found.backing, found.residence, found.bytes))
        {
            Some((&Backing::Shared(file), Residence::Device { coherent }, bytes)) => {
                Ok(IpcHandle {
                    file,
                    bytes: bytes as u64,
                    process: std::process::id().into(),
                    is_coherent: coherent.into(),
                    unused: [0; _],
                })
            }
            _ => {
                Err(Status::InvalidValue.because("not the start of whole blocks of device memory"))
            }
        }
    }

    /// Maps another process's allocation into the current context.
    pub fn import(&mut self, handle: IpcHandle, flags: u32) -> Result<usize> {
        let (context, bytes) = (self.current()?, handle.bytes as usize);
        self.refuse_during_capture()?;
        Status::InvalidValue.unless(flags == 1, "the flags must enable peer access")?;
        Status::InvalidContext.unless(
            handle.process != u64::from(std::process::id()),
            "the handle is this process's own",
        )?;
        let block = shared::open(&handle.file, bytes + 3 * GUARD)
            .map_err(|error| Status::InvalidHandle.because(error.to_string()))?;
        let (address, residence) =
            (block.0 as usize + GUARD, Residence::Device { coherent: handle.is_coherent != 0 });
        lose_writes(block.0 as usize, bytes)?;
        let allocation =
            Allocation { context, residence, address, bytes, backing: Backing::Imported };
        allocation.importers().map(|count| count.fetch_add(1, Ordering::SeqCst));
        self.allocations.insert(address, Arc::new(allocation));
        Ok(address)
    }
}

/// Puts private pages over a mapping, as `MOEITY_DOUBLE_LOSES` says. Flags are in the first page.
fn lose_writes(start: usize, bytes: usize) -> Result {
    const PAGE: usize = 4096;
    let kept = match std::env::var("MOEITY_DOUBLE_LOSES").as_deref() {
        Ok("flags") => 0,
        Ok("rows") => PAGE,
        _ => return Ok(()),
    };
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
    // SAFETY: these are whole pages of a mapping that nothing uses yet.
    let mapped =
        unsafe { mmap_anonymous(pointer(start + kept).cast(), bytes - kept, access, flags) };
    mapped.map(drop).map_err(|error| Status::OutOfMemory.because(error.to_string()))
}

impl Driver {
    /// Unmaps what [`State::import`] mapped. It waits for no work, so any that is queued is a fault.
    pub fn close_import(&mut self, address: usize) -> Result {
        self.current()?;
        let is_imported = self
            .allocations
            .get(&address)
            .is_some_and(|found| matches!(found.backing, Backing::Imported));
        Status::InvalidValue.unless(is_imported, "nothing was imported here")?;
        let allocation = self.allocations.remove(&address);
        allocation
            .as_ref()
            .and_then(|found| found.importers())
            .map(|count| count.fetch_sub(1, Ordering::SeqCst));
        Ok(())
    }
}
