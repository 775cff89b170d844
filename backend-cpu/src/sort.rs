//! A counting sort, on the caller's thread: it takes a few nanoseconds for each assignment.

use std::mem::MaybeUninit;
use std::ops::Range;

use moeity_core::limits::{MAX_EXPERTS, MAX_SHARED_EXPERTS};
use moeity_core::ops::{Address, RawStream, SortCall, Sorting};
use moeity_core::{Arrangement, Faults, Result, host};

use crate::ids::Targets;
use crate::simd::Simd;
use crate::{Tuned, filled};

const MAX_BUCKETS: usize = MAX_EXPERTS + MAX_SHARED_EXPERTS;

/// An output that the caller may not have asked for.
struct Output<'a>(&'a mut [i32]);

impl Output<'_> {
    #[inline(always)]
    fn set(&mut self, index: usize, value: i32) {
        if let Some(word) = self.0.get_mut(index) {
            *word = value;
        }
    }

    #[inline(always)]
    fn fill(&mut self, range: Range<usize>, value: i32) {
        if let Some(words) = self.0.get_mut(range).filter(|words| !words.is_empty()) {
            words.fill(value);
        }
    }
}

/// Finds each assignment's bucket, in order.
trait Buckets {
    fn of(&mut self, index: usize, faults: &mut Faults) -> Option<usize>;

    /// Goes back to the first assignment.
    fn rewind(&mut self) {}
}

struct Experts<'a> {
    targets: Targets<'a>,
    experts: usize,
    keeps_remote: bool,
}

impl Buckets for Experts<'_> {
    #[inline(always)]
    fn of(&mut self, index: usize, faults: &mut Faults) -> Option<usize> {
        let expert = self.targets.global(index, faults).filter(|&id| id < self.experts)?;
        let local = self.targets.local(expert, faults);
        if self.keeps_remote { Some(expert) } else { local }
    }
}

/// This rank's slots, as each expert's rows take its replicas in turn.
struct Slots<'a> {
    experts: Experts<'a>,
    chooser: &'a (host::Table<'a>, u32),
    /// Each expert's next replica.
    next: &'a mut [u16],
}

impl Buckets for Slots<'_> {
    #[inline(always)]
    fn of(&mut self, index: usize, faults: &mut Faults) -> Option<usize> {
        let expert = self.experts.of(index, faults)?;
        let (slots, next) = (self.chooser.0.slots_of(expert), &mut self.next[expert]);
        let slot = slots[usize::from(*next)];
        *next = if usize::from(*next) + 1 == slots.len() { 0 } else { *next + 1 };
        self.chooser.0.local(slot as usize)
    }

    fn rewind(&mut self) {
        let (table, turn) = self.chooser;
        for (expert, next) in self.next.iter_mut().enumerate() {
            let replicas = table.slots_of(expert).len() as u32;
            *next = if replicas == 1 { 0 } else { (turn % replicas) as u16 };
        }
    }
}

/// Writes where each bucket starts and the last ends. Lists those that take room, and returns how many.
#[inline(always)]
fn lay_out(
    sizes: &[u32],
    starts: &mut [u32],
    used: &mut [u16],
    room: impl Fn(u32) -> u32,
) -> usize {
    let (mut end, mut count) = (0, 0);
    for (bucket, (&size, next_start)) in sizes.iter().zip(&mut starts[1..]).enumerate() {
        end += room(size);
        (*next_start, used[count]) = (end, bucket as u16);
        count += usize::from(room(size) > 0);
    }
    count
}

impl<S: Simd> Sorting for Tuned<S> {
    unsafe fn sort(&self, _: RawStream, call: &SortCall) -> Result<()> {
        // SAFETY: the caller vouches for the call.
        unsafe {
            let experts = Experts {
                targets: Targets::of(&call.assignments),
                experts: call.assignments.experts,
                keeps_remote: call.layout.keeps_remote,
            };
            let Some(chooser) = &host::take_turn(call) else {
                return self.sort_by(call, experts, None);
            };
            let mut memory = [MaybeUninit::uninit(); MAX_BUCKETS];
            let next = filled(&mut memory, call.keys(), 0);
            self.sort_by(call, Slots { experts, chooser, next }, Some(chooser))
        }
    }
}

impl<S: Simd> Tuned<S> {
    /// # Safety
    ///
    /// As for [`Sorting::sort`].
    unsafe fn sort_by(
        &self,
        call: &SortCall,
        mut bucket: impl Buckets,
        chooser: Option<&(host::Table<'_>, u32)>,
    ) -> Result<()> {
        let &SortCall { assignments, layout, buckets, rows, .. } = call;
        let (tokens, slots, count) =
            (assignments.ids.rows, assignments.ids.cols, assignments.ids.elements());
        let output = |at: Option<Address>, len| {
            // SAFETY: the caller vouches for each output, and each is taken once.
            Output(at.map_or(&mut [], |at| unsafe { at.slice_mut(len) }))
        };
        // SAFETY: the caller vouches for the inputs.
        let (targets, weights) = unsafe {
            (
                Targets::of(&call.assignments),
                call.weights.map_or(&[][..], |at| at.slice::<i32>(count)),
            )
        };
        let mut faults = Faults::NONE;
        let mut memory = [MaybeUninit::uninit(); MAX_BUCKETS];
        let sizes = filled(&mut memory, buckets, 0_u32);
        bucket.rewind();
        for index in 0..count {
            if let Some(bucket) = bucket.of(index, &mut faults) {
                sizes[bucket] += 1;
            }
        }
        bucket.rewind();
        if call.record.is_some() {
            self.simd.run(
                #[inline(always)]
                // SAFETY: the caller vouches for the recorder.
                || unsafe { host::record_sort(call, sizes, chooser) },
            );
        }

        let (mut indices, mut row_weights) =
            (output(call.indices, rows), output(call.row_weights, rows));
        let (counts, offsets) = (output(call.counts, buckets), output(call.offsets, buckets + 1));
        let mut row_experts = output(call.row_experts, rows);
        let mut block_experts = output(call.block_experts, layout.blocks_in(rows));
        let mut pad = |range: Range<usize>, row_experts: &mut Output<'_>| {
            indices.fill(range.clone(), call.padding());
            row_weights.fill(range.clone(), 0);
            row_experts.fill(range, -1);
        };
        // With few tokens most buckets are empty, so only those that take room are visited twice.
        let (mut starts, mut used) =
            ([MaybeUninit::uninit(); MAX_BUCKETS + 1], [MaybeUninit::uninit(); MAX_BUCKETS]);
        let (starts, used) = (filled(&mut starts, buckets + 1, 0), filled(&mut used, buckets, 0));
        let (in_use, most) = match layout.arrangement {
            Arrangement::Masked(max_rows) => {
                (lay_out(sizes, starts, used, |_| max_rows as u32), max_rows)
            }
            Arrangement::Blocks(1) => (lay_out(sizes, starts, used, |size| size), rows),
            Arrangement::Blocks(block) => {
                let room =
                    |size: u32| if size == 0 { 0 } else { size.next_multiple_of(block as u32) };
                (lay_out(sizes, starts, used, room), rows)
            }
        };
        let start = starts[buckets] as usize;
        offsets.0.iter_mut().zip(&*starts).for_each(|(offset, &start)| *offset = start as i32);
        counts
            .0
            .iter_mut()
            .zip(&*sizes)
            .for_each(|(count, &size)| *count = size.min(most as u32) as i32);
        // From here on a bucket's start is its next row, and its size the end of its live rows.
        for bucket in used[..in_use].iter().map(|&bucket| usize::from(bucket)) {
            let (start, room_end) = (starts[bucket] as usize, starts[bucket + 1] as usize);
            let end = room_end.min(start + sizes[bucket] as usize);
            sizes[bucket] = end as u32;
            let local =
                if layout.keeps_remote { targets.local(bucket, &mut faults) } else { Some(bucket) };
            let expert = local.map_or(-1, |local| local as i32);
            row_experts.fill(start..end, expert);
            if !block_experts.0.is_empty() {
                block_experts.fill(layout.blocks_in(start)..layout.blocks_in(room_end), expert);
            }
            pad(end..room_end, &mut row_experts);
        }
        pad(start..rows, &mut row_experts);
        block_experts.fill(layout.blocks_in(start)..layout.blocks_in(rows), -1);
        let mut total =
            output(call.total.map(|total| total.address), call.total.map_or(0, |total| total.cols));
        total.set(0, start as i32);
        total.set(1, tokens as i32);

        let mut positions = output(call.positions, count);
        for token in 0..tokens {
            for slot in 0..slots {
                let index = token * slots + slot;
                let mut position = -1;
                match bucket
                    .of(index, &mut faults)
                    .map(|bucket| (&mut starts[bucket], sizes[bucket]))
                {
                    None => {}
                    Some((next, end)) if *next == end => faults |= Faults::OVERFLOW,
                    Some((next, _)) => {
                        position = *next as i32;
                        // There are more streams of rows than the hardware would follow.
                        self.simd
                            .prefetch(indices.0.as_ptr().wrapping_add(*next as usize + 16).cast());
                        indices.set(*next as usize, call.index(token, slot));
                        row_weights.set(*next as usize, weights.get(index).copied().unwrap_or(0));
                        *next += 1;
                    }
                }
                positions.set(index, position);
            }
        }
        // SAFETY: the caller vouches for the status word.
        unsafe { host::report(call.status, faults) };
        Ok(())
    }
}
