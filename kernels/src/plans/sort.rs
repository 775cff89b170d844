use moeity_core::Result;
use moeity_core::ops::{RawStream, SortCall, Sorting};

use super::{Grid, Launcher};
use crate::arguments::{RowIndex, SortArgs};
use crate::constants::{SCAN_SPARE, TEAM};
use crate::twin::Pointer;
use crate::{Family, Kernel};

/// Above this, 48 KiB of shared memory no longer hold counters for each of a block's waves.
const MANY_EXPERTS: usize = 640;
/// Up to here one block is quicker than a second launch.
const BLOCK_RUN: usize = 2048;
/// Every block reads every block's counts, which spares a scanning launch but bounds the blocks.
const MAX_BLOCKS: usize = 128;

/// Entries of padding that one block writes, where the device has processors to spare.
const PADDING_RUN: usize = 2048;
/// Blocks whose counts one thread reads at once.
const READ_DEPTH: usize = 8;

fn blocks_for(assignments: usize) -> usize {
    assignments.div_ceil(BLOCK_RUN).clamp(1, MAX_BLOCKS)
}

impl Launcher {
    pub(super) fn sort_kernel(&self, experts: usize) -> Kernel {
        let large = Family::Sort.variant(1);
        if experts > MANY_EXPERTS && large.exists_on(self.target) {
            large
        } else {
            Family::Sort.kernel()
        }
    }

    /// The blocks that the padding can keep busy.
    fn padding_blocks(&self, call: &SortCall) -> usize {
        let has_rows = call.indices.or(call.row_experts).or(call.row_weights).is_some();
        let rows = call.rows.saturating_sub(call.assignments.ids.elements());
        let blocks = call.block_experts.map_or(0, |_| call.layout.blocks_in(call.rows));
        (blocks + if has_rows { rows } else { 0 }).div_ceil(PADDING_RUN).min(self.processors)
    }

    /// The arguments of a sort by `blocks` blocks of `kernel`, and the grid with its shared memory.
    /// The grid has more blocks if there is much padding.
    pub(super) fn plan_sort(
        &self,
        call: &SortCall,
        blocks: usize,
        kernel: Kernel,
    ) -> (SortArgs, Grid) {
        let &SortCall { layout, buckets, rows, .. } = call;
        let count = call.assignments.ids.elements();
        let block_run = count.div_ceil(blocks);
        let (keys, threads) = (call.keys(), kernel.max_threads() as usize);
        let fixed_words = SCAN_SPARE + 2 * buckets + 1 + keys;
        let waves_that_fit = (kernel.max_shared_bytes() as usize / 4 - fixed_words) / keys.max(1);
        let sorting_waves =
            block_run.div_ceil(self.lanes).clamp(1, waves_that_fit.min(threads / self.lanes));
        let chooses = call.replicas.is_some() && call.stamp.is_none();
        let readers = (threads / keys.max(1)).min(blocks.div_ceil(READ_DEPTH)).clamp(1, TEAM);
        let argument = SortArgs {
            assignments: call.assignments.into(),
            replicas: call.replicas.into(),
            record: call.record.into(),
            stamp: call.replicas.and(call.stamp).into(),
            index: RowIndex {
                indices: Pointer::to(call.indices, rows),
                offsets: call.offsets.into(),
                counts: Pointer::to(call.counts, buckets),
                row_experts: Pointer::to(call.row_experts, rows),
                block_experts: Pointer::to(call.block_experts, rows),
                row_weights: Pointer::to(call.row_weights, rows),
                padding: call.padding() as u32,
                ..RowIndex::empty(layout, rows)
            },
            weights: Pointer::to(call.weights, count),
            positions: Pointer::to(call.positions, count),
            total: call.total.map(|total| total.address).into(),
            block_counts: Pointer::to(call.scratch, (blocks - 1) * keys),
            status: call.status.into(),
            count: count as u32,
            buckets: buckets as u32,
            keys: keys as u32,
            chooses,
            sorting_blocks: blocks as u32,
            readers: 1 << readers.ilog2(),
            block_run: block_run as u32,
            sorting_waves: sorting_waves as u32,
            keeps_remote: layout.keeps_remote,
            packed_indices: layout.packed_indices,
            total_has_tokens: call.total.is_some_and(|total| total.cols > 1),
        };
        let shared_bytes = 4 * (fixed_words + sorting_waves * keys);
        // A lone block advances the replicas' turn, which another could read before or after.
        let blocks = if chooses && blocks == 1 { 1 } else { blocks.max(self.padding_blocks(call)) };
        (argument, Grid { blocks, threads, shared_bytes })
    }
}

impl Sorting for Launcher {
    fn sort_scratch_bytes(&self, assignments: usize, experts: usize) -> usize {
        match blocks_for(assignments) {
            1 => 0,
            blocks => 4 * blocks * experts,
        }
    }

    unsafe fn sort(&self, stream: RawStream, call: &SortCall) -> Result<()> {
        let blocks = blocks_for(call.assignments.ids.elements());
        let kernel = self.sort_kernel(call.assignments.experts);
        let (argument, grid) = self.plan_sort(call, blocks, kernel);
        // SAFETY: the kernels stay within the call's matrices, for which the caller vouches.
        unsafe {
            if blocks > 1 {
                let grid = Grid { blocks, shared_bytes: 4 * call.keys(), ..grid };
                self.launch(stream, Family::Count.kernel(), grid, &argument)?;
            }
            self.launch(stream, kernel, grid, &argument)
        }
    }
}
