use moeity_core::Result;
use moeity_core::ops::{CollectCall, Handshake, LowLatency, PostCall, RankSetup, RawStream};

use super::{Grid, Launcher};
use crate::Family;
use crate::arguments::{CollectArgs, PostArgs};

/// Shared memory for the waves' counters. With many buckets, fewer waves count.
const COUNTER_BYTES: usize = 32 << 10;
/// So few that the block which counts, the grid's last, starts with the first.
const POSTING_BLOCKS_PER_PROCESSOR: usize = 1;

impl LowLatency for Launcher {
    unsafe fn post(&self, stream: RawStream, setup: &RankSetup, call: &PostCall) -> Result<()> {
        let most_blocks = self.processors * POSTING_BLOCKS_PER_PROCESSOR;
        let (tokens, grid) = self.plan_outgoing(setup, &call.tokens, most_blocks);
        let (assignments, wave_bytes) =
            (call.tokens.assignments.ids.elements(), 4 * setup.buckets.count);
        let most_waves = (COUNTER_BYTES / wave_bytes).clamp(1, grid.threads / self.lanes);
        let run = assignments.max(1).div_ceil(most_waves).next_multiple_of(self.lanes);
        let counting_waves = assignments.div_ceil(run);
        let argument = PostArgs {
            setup: setup.into(),
            tokens,
            replicas: call.tokens.layer.replicas.into(),
            record: call.tokens.layer.record.into(),
            status: call.status.into(),
            counting_waves: counting_waves as u32,
            run: run as u32,
            repeats: call.repeats,
        };
        let shared_bytes = grid.shared_bytes.max(counting_waves * wave_bytes);
        let grid = Grid { blocks: grid.blocks + 1, shared_bytes, ..grid };
        // SAFETY: the kernel stays within the call and the rank's set-up, for which the caller vouches.
        unsafe { self.launch(stream, Family::Post.kernel(), grid, &argument) }
    }

    unsafe fn collect(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        before: Option<&Handshake>,
        call: &CollectCall,
    ) -> Result<()> {
        let (mut inbox, grid) = self.plan_layout(setup, before, call.tokens.layer, None);
        inbox.round = call.round as u32;
        let argument = CollectArgs { inbox, assignments: call.tokens.assignments.into() };
        // SAFETY: the kernel stays within the call and the rank's set-up, for which the caller vouches.
        unsafe { self.launch(stream, Family::Collect.kernel(), grid, &argument) }
    }

    unsafe fn answer(&self, stream: RawStream, setup: &RankSetup, round: usize) -> Result<()> {
        let (argument, grid) = self.plan_outputs(setup, round, None);
        // SAFETY: the kernel stays within the rank's set-up, for which the caller vouches.
        unsafe { self.launch(stream, Family::Answer.kernel(), grid, &argument) }
    }
}
