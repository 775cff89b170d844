//! Memory that peers write, and that therefore outlives all of them.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use super::address::{Location, this_process};
use crate::backend::unique_id;
use crate::fork::PerProcess;
use crate::host::shared::Lease;
use crate::ops::{Address, MemoryKind};
use crate::{Backend, Error, Result};

/// How long a drop waits for other processes to let go, before it leaves the freeing for later.
const PATIENCE: Duration = Duration::from_secs(1);

/// This process's arenas, by key.
static LIVE: PerProcess<BTreeMap<u64, Weak<Arena>>> = PerProcess::new();
/// Device memory that another process still has open.
static RETIRED: PerProcess<Vec<Mapping>> = PerProcess::new();

/// One rank's. Each rank of this process that writes it holds it until its own stream is idle.
#[derive(Debug)]
pub(super) struct Arena {
    pub backend: Backend,
    pub address: Address,
    pub location: Location,
    /// How far its rank's host has got; see [`super::shared_card`].
    pub ticket: AtomicU64,
    bytes: usize,
    /// The fingerprint of the ranks that may write it. Two groups would write the same rows.
    group: OnceLock<u64>,
    /// Present if other processes can open it.
    lease: Option<Lease>,
}

impl Arena {
    pub fn new(backend: &Backend, bytes: usize, across_processes: bool) -> Result<Arc<Self>> {
        RETIRED.lock().retain(|retired| !retired.try_free());
        let mut location = Location { process: this_process(), key: unique_id(), handle: vec![] };
        let (address, lease) = if across_processes {
            let lease = Lease::offer(&mut location.handle)?;
            let (address, handle) = backend.runtime().allocate_shared(bytes)?;
            location.handle.extend(handle);
            (address, Some(lease))
        } else {
            (backend.runtime().allocate(bytes, MemoryKind::Peer)?, None)
        };
        let (backend, ticket, group) = (backend.clone(), AtomicU64::new(0), OnceLock::new());
        let arena = Arc::new(Self { backend, address, location, ticket, bytes, group, lease });
        LIVE.lock().insert(arena.location.key, Arc::downgrade(&arena));
        Ok(arena)
    }

    /// The arena of a rank of `group` that is in this process.
    pub fn join(group: u64, rank: usize, key: u64, bytes: usize) -> Result<Arc<Self>> {
        let refuse = |what| Error::invalid("addresses", format!("name rank {rank}, which {what}"));
        let found = LIVE.lock().get(&key).and_then(Weak::upgrade);
        let arena = found.filter(|arena| arena.bytes == bytes).ok_or_else(|| refuse("is gone"))?;
        if *arena.group.get_or_init(|| group) != group {
            return Err(refuse("has been connected to other ranks"));
        }
        Ok(arena)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        LIVE.lock().remove(&self.location.key);
        let Self { address, bytes, .. } = *self;
        let Some(lease) = self.lease.take() else {
            // SAFETY: every rank that could use it has waited for its stream and let go.
            let _ = unsafe { self.backend.runtime().free(address, bytes, MemoryKind::Peer) };
            return;
        };
        if lease.is_inherited() {
            return;
        }
        let mapping = Mapping { backend: self.backend.clone(), address, lease };
        let start = Instant::now();
        while !mapping.try_free() {
            if start.elapsed() > PATIENCE {
                return RETIRED.lock().push(mapping);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

#[derive(Debug)]
struct Mapping {
    backend: Backend,
    address: Address,
    lease: Lease,
}

impl Mapping {
    /// Frees our own shared memory, unless a device of another process may still write it. The
    /// host's lasts as long as anyone maps it.
    fn try_free(&self) -> bool {
        let can_free = self.backend.info().is_host || self.lease.try_end();
        if can_free {
            // SAFETY: this process has done with it, and so have all others that need it to stay.
            let _ = unsafe { self.backend.runtime().free_shared(self.address) };
        }
        can_free
    }
}

/// Another process's arena. Its holder waits for its stream before it drops it.
#[derive(Debug)]
pub(super) struct Imported(Mapping);

impl Imported {
    pub fn open(backend: &Backend, location: &Location, bytes: usize) -> Result<Self> {
        let (lease, handle) = Lease::take(&location.handle)?;
        let address = backend.runtime().open_shared(handle, bytes)?;
        Ok(Self(Mapping { backend: backend.clone(), address, lease }))
    }

    pub fn address(&self) -> Address {
        self.0.address
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        // SAFETY: no work of ours uses it any more.
        let _ = unsafe { self.0.backend.runtime().close_shared(self.0.address) };
        self.0.lease.give_back();
    }
}
