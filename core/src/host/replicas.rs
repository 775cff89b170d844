//! Reading a [`ReplicaTable`] on the host.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::ops::{ReplicaTable, SortCall, stamp};

/// Each expert's slots in one layer.
#[derive(Clone, Debug)]
pub struct Table<'a> {
    header: &'a [AtomicU32],
    firsts: &'a [u32],
    slots: &'a [u32],
    /// This rank's slots.
    pub own: Range<usize>,
}

impl<'a> Table<'a> {
    /// # Safety
    ///
    /// The table is live host memory, which is not updated while the result is used.
    pub unsafe fn of(table: &ReplicaTable) -> Self {
        let (firsts, each) =
            (table.address.offset(4 * stamp::WORDS), table.topology.slots_per_rank());
        // SAFETY: the caller's promise. Only the turn changes, and atomically.
        unsafe {
            Self {
                header: table.address.slice(stamp::WORDS),
                firsts: firsts.slice(table.experts + 1),
                slots: firsts.offset(4 * (table.experts + 1)).slice(table.topology.slots()),
                own: table.rank * each..(table.rank + 1) * each,
            }
        }
    }

    /// An expert's slots, ascending.
    #[inline]
    pub fn slots_of(&self, expert: usize) -> &'a [u32] {
        &self.slots[self.firsts[expert] as usize..self.firsts[expert + 1] as usize]
    }

    /// The slot that comes `number` places after the one whose turn it is.
    #[inline]
    pub fn choose(&self, expert: usize, number: usize, turn: u32) -> usize {
        let slots = self.slots_of(expert);
        slots[(number + turn as usize) % slots.len()] as usize
    }

    /// A slot's id on this rank, if it is here.
    #[inline]
    pub fn local(&self, slot: usize) -> Option<usize> {
        self.own.contains(&slot).then(|| slot - self.own.start)
    }

    pub(super) fn take_turn(&self) -> u32 {
        self.header[stamp::TURN].fetch_add(1, Ordering::Relaxed)
    }

    /// Writes what other ranks check of the placement.
    pub(super) fn stamp(&self, to: &mut [u32], turn: u32) {
        for word in [stamp::FINGERPRINT, stamp::FINGERPRINT + 1] {
            to[word] = self.header[word].load(Ordering::Relaxed);
        }
        to[stamp::TURN] = turn;
    }

    pub(super) fn next_turn(&self) -> u32 {
        self.header[stamp::TURN].load(Ordering::Relaxed)
    }
}

/// Takes the layer's turn, and stamps the counts if they are for other ranks. Otherwise it returns
/// the table and the turn, by which the sort chooses.
///
/// # Safety
///
/// The contract of [`crate::ops`].
pub unsafe fn take_turn<'a>(call: &SortCall) -> Option<(Table<'a>, u32)> {
    // SAFETY: the caller's promise.
    let table = unsafe { Table::of(call.replicas.as_ref()?) };
    let turn = table.take_turn();
    let Some(to) = call.stamp else { return Some((table, turn)) };
    // SAFETY: the caller's promise.
    table.stamp(unsafe { to.slice_mut(stamp::WORDS) }, turn);
    None
}
