//! Adding a call's counts and ids to a recorder in host memory.

use std::sync::atomic::{AtomicU64, Ordering};

use super::replicas::Table;
use crate::limits::{MAX_EXPERTS, MAX_SHARED_EXPERTS};
use crate::ops::record::{KINDS, RecordCall, TOKEN_HEADER, state};
use crate::ops::{Assignments, SortCall};
use crate::reference::Cells;

/// One call's part in a recorder. It holds the lock, since threads can share a recorder.
pub(super) struct Entry<'a> {
    lock: &'a AtomicU64,
    totals: &'a mut [u64],
    /// Empty if there is no ring.
    pass: &'a mut [u32],
    /// The call's first row of the token buffer, which may be past its end.
    pub first_token: u64,
}

impl Entry<'_> {
    /// Advances the cursors for a call of `tokens` tokens, unless the recorder is off.
    ///
    /// # Safety
    ///
    /// The recorder is live host memory, which only entries change meanwhile.
    pub unsafe fn begin(call: &RecordCall, tokens: usize, ids_per_token: usize) -> Option<Self> {
        let word = |index: usize| call.state.offset(8 * index);
        // SAFETY: the caller's promise, and no entry writes the switch.
        let (is_on, lock) = unsafe {
            (
                word(state::IS_ON).pointer::<u64>().read(),
                AtomicU64::from_ptr(word(state::SPARE).pointer()),
            )
        };
        if is_on == 0 {
            return None;
        }
        // A holder from before a fork is gone, and its lock counts as free.
        let here = crate::fork::Process::current().number().into();
        while lock.swap(here, Ordering::Acquire) == here {
            std::thread::yield_now();
        }
        // SAFETY: the lock makes these words, and the layer's rows, ours alone.
        unsafe {
            let [first_layer, pass, offered] = [state::FIRST_LAYER, state::PASS, state::TOKENS]
                .map(|at| &mut *word(at).pointer::<u64>());
            if *first_layer == 0 || !call.continues && (call.layer as u64) < *first_layer {
                *first_layer = call.layer as u64 + 1;
                *pass = (*pass / KINDS + 1) * KINDS + u64::from(call.kind);
            }
            let (number, first_token) = (*pass / KINDS - 1, *offered);
            *offered += tokens as u64;
            for token in first_token..(*offered).min(call.token_capacity as u64) {
                let header =
                    call.tokens.offset(4 * token as usize * (TOKEN_HEADER + ids_per_token));
                header.pointer::<[u32; TOKEN_HEADER]>().write([number as u32, call.layer as u32]);
            }
            let mut row = &mut [][..];
            if let Some(index) = number.checked_rem(call.passes as u64).map(|index| index as usize)
            {
                row = call.ring.offset(4 * index * call.columns).slice_mut(call.columns);
                if call.labels.offset(8 * index).pointer::<u64>().replace(*pass) != *pass {
                    row.fill(0);
                }
            }
            Some(Self { lock, totals: call.totals.slice_mut(call.columns), pass: row, first_token })
        }
    }

    /// Adds `rows` to the columns from `first` on.
    #[inline(always)]
    pub fn add(&mut self, first: usize, rows: &[u32]) {
        let totals = self.totals[first..].iter_mut().zip(rows);
        totals.for_each(|(total, &rows)| *total = total.wrapping_add(rows.into()));
        let pass = self.pass.get_mut(first..).unwrap_or_default().iter_mut().zip(rows);
        pass.for_each(|(count, &rows)| *count = count.saturating_add(rows));
    }

    /// Adds rows by slot, and their sums by expert.
    pub fn add_slots(&mut self, table: &Table<'_>, experts: usize, first: usize, rows: &[u32]) {
        self.add(experts + first, rows);
        for expert in 0..experts {
            let of_slot = |&slot: &u32| rows.get((slot as usize).wrapping_sub(first));
            self.add(expert, &[table.slots_of(expert).iter().filter_map(of_slot).sum()]);
        }
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.lock.store(0, Ordering::Release);
    }
}

/// Writes a token's ids to its row of the buffer, if it has one. `slot_of(index, expert)` is called
/// in order, for each of them that gets a row.
///
/// # Safety
///
/// The ids are valid, and `first_token` is of this call's [`Entry`].
pub(super) unsafe fn record_token(
    call: &RecordCall,
    (first_token, token): (u64, usize),
    assignments: &Assignments,
    mut slot_of: impl FnMut(usize, usize) -> usize,
) {
    let (row, width) = (first_token.saturating_add(token as u64), assignments.ids.cols);
    if row >= call.token_capacity as u64 {
        return;
    }
    let words = call.tokens.offset(4 * (row as usize * (TOKEN_HEADER + width) + TOKEN_HEADER));
    // SAFETY: the caller's promise, and the entry has set the row aside for this token.
    let (ids, words) = unsafe { (Cells::of(assignments.ids), words.slice_mut::<u32>(width)) };
    for (column, word) in words.iter_mut().enumerate() {
        *word = match usize::try_from(ids.integer(token, column)) {
            Ok(id) if id < assignments.experts => {
                (slot_of(token * width + column, id) << 16 | id) as u32
            }
            Ok(id) if id < assignments.experts + assignments.identity_experts => {
                0xffff << 16 | id as u32
            }
            _ => u32::MAX,
        };
    }
}

/// Records a sort that found `sizes` rows for its buckets, before any overflow.
///
/// # Safety
///
/// The contract of [`crate::ops`].
#[inline(always)]
pub unsafe fn record_sort(call: &SortCall, sizes: &[u32], chooser: Option<&(Table<'_>, u32)>) {
    let (Some(record), ids) = (&call.record, call.assignments.ids) else { return };
    // SAFETY: the caller's promise.
    let Some(mut entry) = (unsafe { Entry::begin(record, ids.rows, ids.cols) }) else { return };
    match (chooser, call.assignments.map) {
        (Some((table, _)), _) => entry.add_slots(table, record.experts, table.own.start, sizes),
        (None, None) => entry.add(0, sizes),
        (None, Some(map)) => {
            // SAFETY: the caller's promise.
            let map = unsafe { Cells::of(map) };
            for expert in 0..record.experts {
                if let Ok(local) = usize::try_from(map.integer(0, expert))
                    && local < call.assignments.local_experts
                {
                    entry.add(
                        expert,
                        &[sizes[if call.layout.keeps_remote { expert } else { local }]],
                    );
                }
            }
        }
    }
    if entry.first_token < record.token_capacity as u64 {
        // SAFETY: the caller's promise.
        unsafe { record_tokens(record, entry.first_token, &call.assignments, chooser) };
    }
}

unsafe fn record_tokens(
    call: &RecordCall,
    first_token: u64,
    assignments: &Assignments,
    chooser: Option<&(Table<'_>, u32)>,
) {
    let mut seen = [0_u32; MAX_EXPERTS + MAX_SHARED_EXPERTS];
    let mut slot_of = |_, expert: usize| {
        seen[expert] += 1;
        chooser
            .map_or(expert, |(table, turn)| table.choose(expert, seen[expert] as usize - 1, *turn))
    };
    for token in 0..assignments.ids.rows {
        // SAFETY: the caller's promise.
        unsafe { record_token(call, (first_token, token), assignments, &mut slot_of) };
    }
}
