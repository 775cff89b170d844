//! The specification: every operation, one value at a time, with no thought for speed.

mod cells;
mod decode;
mod multiply;
mod route;
mod rows;
mod sort;

use crate::host::{HostRows, HostRuntime};
use crate::ops::{Assignments, Operations, Runtime};
use crate::{Backend, DeviceInfo, Faults};
pub(crate) use cells::Cells;
pub use decode::decode;

/// The scalar reference.
pub fn backend() -> Backend {
    let info = DeviceInfo::new("reference", "scalar reference", std::env::consts::ARCH);
    Backend::new(Reference(HostRuntime::new(info)))
}

struct Reference(HostRuntime);

impl Operations for Reference {
    fn runtime(&self) -> &dyn Runtime {
        &self.0
    }
}

impl HostRows for Reference {}

/// An index below `len`. Anything else is skipped, and unless it is −1 it is a fault.
fn in_range(index: i64, len: usize, fault: Faults, faults: &mut Faults) -> Option<usize> {
    let found = usize::try_from(index).ok().filter(|&index| index < len);
    if found.is_none() && index != -1 {
        *faults |= fault;
    }
    found
}

/// What an id stands for.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    /// An expert with weights. It has no local id if it is on another device.
    Expert {
        global: usize,
        local: Option<usize>,
    },
    Identity,
    Nothing,
}

pub(crate) struct Targets {
    assignments: Assignments,
    ids: Cells,
    map: Option<Cells>,
}

impl Targets {
    /// # Safety
    ///
    /// As for [`Cells::of`], for the ids and the map.
    pub unsafe fn of(assignments: Assignments) -> Self {
        // SAFETY: the caller's promise.
        let cells = |matrix| unsafe { Cells::of(matrix) };
        Self { assignments, ids: cells(assignments.ids), map: assignments.map.map(cells) }
    }

    pub fn get(&self, token: usize, slot: usize, faults: &mut Faults) -> Target {
        let Assignments { experts, identity_experts, local_experts, .. } = self.assignments;
        let id = self.ids.integer(token, slot);
        match in_range(id, experts + identity_experts, Faults::BAD_ID, faults) {
            None => Target::Nothing,
            Some(id) if id >= experts => Target::Identity,
            Some(global) => {
                let local = self.map.map_or(id, |map| map.integer(0, global));
                let local = in_range(local, local_experts, Faults::BAD_ID, faults);
                Target::Expert { global, local }
            }
        }
    }
}
