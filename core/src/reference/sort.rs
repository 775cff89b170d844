use super::{Cells, Reference, Target, Targets};
use crate::limits::{MAX_EXPERTS, MAX_SHARED_EXPERTS};
use crate::ops::{Address, RawStream, SortCall, Sorting};
use crate::{Arrangement, DType, Faults, Result, host};

const MAX_BUCKETS: usize = MAX_EXPERTS + MAX_SHARED_EXPERTS;

/// An output of 32-bit words that the caller may not have asked for.
struct Output(Option<Cells>);

impl Output {
    fn set(&self, index: usize, value: i64) {
        if let Some(cells) = self.0 {
            cells.set_integer(0, index, value);
        }
    }

    fn fill(self, value: i64) -> Self {
        (0..self.0.map_or(0, |cells| cells.cols())).for_each(|index| self.set(index, value));
        self
    }
}

impl Sorting for Reference {
    unsafe fn sort(&self, _: RawStream, call: &SortCall) -> Result<()> {
        let &SortCall { layout, buckets, rows, .. } = call;
        let (tokens, slots) = (call.assignments.ids.rows, call.assignments.ids.cols);
        // SAFETY: the caller vouches for every matrix of the call.
        let targets = unsafe { Targets::of(call.assignments) };
        // SAFETY: likewise for its addresses.
        let words = |address, len| unsafe { Cells::dense(address, DType::I32, 1, len) };
        let output = |address: Option<Address>, len| Output(address.map(|at| words(at, len)));
        let weights = call.weights.map(|weights| words(weights, tokens * slots));

        let mut faults = Faults::NONE;
        // SAFETY: the caller vouches for the table.
        let chooser = unsafe { host::take_turn(call) };
        // An assignment's bucket, and the id that the outputs give its expert. `seen` counts each
        // expert's earlier assignments.
        let mut bucket_of = |index: usize, seen: &mut [u32; MAX_BUCKETS]| match targets.get(
            index / slots,
            index % slots,
            &mut faults,
        ) {
            Target::Expert { global, .. } if chooser.is_some() => {
                let (table, turn) = chooser.as_ref()?;
                let slot = table.choose(global, seen[global] as usize, *turn);
                seen[global] += 1;
                table.local(slot).map(|local| (local, local as i64))
            }
            Target::Expert { global, local } if layout.keeps_remote => {
                Some((global, local.map_or(-1, |local| local as i64)))
            }
            Target::Expert { local: Some(local), .. } => Some((local, local as i64)),
            _ => None,
        };

        let (mut sizes, mut seen) = ([0_u32; MAX_BUCKETS], [0; MAX_BUCKETS]);
        for (bucket, _) in (0..tokens * slots).filter_map(|index| bucket_of(index, &mut seen)) {
            sizes[bucket] += 1;
        }
        // SAFETY: the caller vouches for the recorder.
        unsafe { host::record_sort(call, &sizes[..buckets], chooser.as_ref()) };
        seen.fill(0);
        let mut starts = [0; MAX_BUCKETS + 1];
        for bucket in 0..buckets {
            starts[bucket + 1] = starts[bucket]
                + match layout.arrangement {
                    Arrangement::Blocks(block) => (sizes[bucket] as usize).next_multiple_of(block),
                    Arrangement::Masked(max_rows) => max_rows,
                };
        }

        let indices = output(call.indices, rows).fill(call.padding().into());
        let positions = output(call.positions, tokens * slots).fill(-1);
        let row_experts = output(call.row_experts, rows).fill(-1);
        let block_experts = output(call.block_experts, layout.blocks_in(rows)).fill(-1);
        let row_weights = output(call.row_weights, rows).fill(0);
        let mut next = starts;
        let mut overflow = Faults::NONE;
        for index in 0..tokens * slots {
            let Some((bucket, expert)) = bucket_of(index, &mut seen) else { continue };
            let row = next[bucket];
            if row == starts[bucket + 1] {
                overflow = Faults::OVERFLOW;
                continue;
            }
            next[bucket] += 1;
            indices.set(row, call.index(index / slots, index % slots).into());
            positions.set(index, row as i64);
            row_experts.set(row, expert);
            if let Arrangement::Blocks(block) = layout.arrangement {
                block_experts.set(row / block, expert);
            }
            if let Some(weights) = weights {
                row_weights.set(row, weights.integer(0, index));
            }
        }

        let (counts, offsets) = (output(call.counts, buckets), output(call.offsets, buckets + 1));
        (0..buckets).for_each(|bucket| counts.set(bucket, (next[bucket] - starts[bucket]) as i64));
        (0..=buckets).for_each(|bucket| offsets.set(bucket, starts[bucket] as i64));
        if let Some(total) = call.total {
            let cells = words(total.address, total.cols);
            for (col, value) in [starts[buckets], tokens].into_iter().take(total.cols).enumerate() {
                cells.set_integer(0, col, value as i64);
            }
        }
        // SAFETY: the caller vouches for the status word.
        unsafe { host::report(call.status, faults | overflow) };
        Ok(())
    }
}
