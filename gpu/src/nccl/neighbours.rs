//! The ranks of one group that are threads of this process.
//!
//! Allocating or freeing device memory can wait for every card with peer access, and so for a
//! neighbour's transfer, which waits for ours (NVIDIA/nccl 744). Neighbours therefore meet on the
//! host between the two.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use moeity_core::fork::PerProcess;

use super::ID_BYTES;

#[derive(Default)]
struct Counts {
    members: AtomicUsize,
    arrivals: AtomicUsize,
}

/// One rank's view. By default it has no neighbour.
#[derive(Default)]
pub(super) struct Neighbours {
    counts: Arc<Counts>,
    meetings: usize,
}

impl Neighbours {
    /// Call it before joining the group, which waits for all ranks: then all have been counted.
    pub fn join(id: &[u8; ID_BYTES]) -> Self {
        static GROUPS: PerProcess<BTreeMap<[u8; ID_BYTES], Weak<Counts>>> = PerProcess::new();
        let mut groups = GROUPS.lock();
        groups.retain(|_, counts| counts.strong_count() > 0);
        let counts = groups.get(id).and_then(Weak::upgrade).unwrap_or_default();
        groups.insert(*id, Arc::downgrade(&counts));
        counts.members.fetch_add(1, Ordering::SeqCst);
        Self { counts, meetings: 0 }
    }

    pub fn arrive(&mut self) {
        self.meetings += 1;
        self.counts.arrivals.fetch_add(1, Ordering::SeqCst);
    }

    pub fn have_all_arrived(&self) -> bool {
        let Counts { members, arrivals } = &*self.counts;
        arrivals.load(Ordering::SeqCst) >= self.meetings * members.load(Ordering::SeqCst)
    }
}
