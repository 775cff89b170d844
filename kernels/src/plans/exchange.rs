use moeity_core::ops::{
    self, AllToAll, Delivery, Handshake, Matrix, RankSetup, RanksCall, RawStream, SendCall,
};
use moeity_core::{Phase, Result};

use super::rows::{THREADS, columns_of, is_aligned};
use super::{Grid, Launcher};
use crate::Family;
use crate::arguments::{HandshakeArgs, InboxArgs, RanksArgs, RowIndex, ScaleRows, SendArgs};
use crate::constants::{DESTINATION_BYTES, NONE, SCAN_SPARE};
use crate::twin::Pointer;

/// No more than are resident: the device shares the records out evenly, since only it knows their
/// number, so a block that had to wait would double the time.
const BLOCKS_PER_PROCESSOR: usize = 3;

/// Each piece of a row looks its record up again, which must stay small beside the piece.
const FEWEST_PASSES: usize = 2;

fn row_index(setup: &RankSetup) -> RowIndex {
    let (received, rows) = (&setup.received, setup.received.input.rows);
    let by_expert = |address| Pointer::to((!setup.form.by_token).then_some(address), rows);
    RowIndex {
        indices: Pointer::to(received.indices, rows),
        offsets: received.offsets.into(),
        counts: received.counts.into(),
        row_experts: by_expert(received.experts),
        block_experts: Pointer::to(received.block_experts, rows),
        row_weights: by_expert(received.weights),
        padding: received.padding(),
        ..RowIndex::empty(received.layout, rows)
    }
}

impl Launcher {
    /// The arguments and the grid of a kernel that moves each record's `rows`.
    fn plan_inbox(
        &self,
        setup: &RankSetup,
        records: Option<usize>,
        rows: Matrix,
        as_floats: bool,
    ) -> (InboxArgs, Grid) {
        let (received, (columns, pass, whole)) = (&setup.received, columns_of(&rows, as_floats));
        let pass = if as_floats { FEWEST_PASSES * pass } else { pass };
        let by_token = |address| Pointer::to(setup.form.by_token.then_some(address), rows.rows);
        let argument = InboxArgs {
            setup: setup.into(),
            index: row_index(setup),
            rows: rows.into(),
            token_ids: by_token(received.experts),
            token_weights: by_token(received.weights),
            total: received.total.into(),
            records: records.map_or(NONE, |records| records as u32),
            columns: columns as u32,
            pass: pass as u32,
            is_wide: is_aligned(&rows) && columns.is_multiple_of(whole),
            ..InboxArgs::default()
        };
        let waves =
            records.unwrap_or(setup.inbox.headers.rows) * columns.div_ceil(pass * self.lanes);
        let blocks = (waves * self.lanes).div_ceil(THREADS);
        let blocks = blocks.clamp(1, self.processors * BLOCKS_PER_PROCESSOR);
        (argument, self.with_lists(Grid { blocks, threads: THREADS, shared_bytes: 0 }, setup.slots))
    }
}

impl AllToAll for Launcher {
    fn ticks_per_second(&self) -> u64 {
        self.device.clock_rate()
    }

    unsafe fn find_ranks(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        call: &RanksCall,
    ) -> Result<()> {
        let count = call.assignments.ids.elements();
        let argument = RanksArgs {
            assignments: call.assignments.into(),
            setup: setup.into(),
            replicas: call.layer.replicas.into(),
            record: call.layer.record.into(),
            status: call.status.into(),
            count: count as u32,
        };
        let blocks = count.div_ceil(THREADS).min(self.processors * BLOCKS_PER_PROCESSOR);
        let grid = Grid { blocks, threads: THREADS, shared_bytes: 0 };
        // SAFETY: the kernel stays within the call's matrices, for which the caller vouches.
        unsafe { self.launch(stream, Family::FindRanks.kernel(), grid, &argument) }
    }

    unsafe fn handshake(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        call: &Handshake,
    ) -> Result<()> {
        let ticks = setup.deadline.as_secs_f64() * self.ticks_per_second() as f64;
        let argument = HandshakeArgs {
            setup: setup.into(),
            index: row_index(setup),
            replicas: call.layer.replicas.into(),
            record: call.layer.record.into(),
            tokens: call.layer.tokens as u32,
            deadline: ticks as i64 as u64,
            phase: call.phase as u32,
            round: call.round as u32,
            plans: call.plans.map_or(NONE, |round| round as u32),
            signals: call.signals,
            waits: call.waits,
            blames: call.blames.map_or(NONE, |culprit| culprit as u32),
        };
        // Two words, and then either the waits for each peer or two tables by bucket.
        let words = SCAN_SPARE + 2 + 2 * setup.ranks.max(setup.buckets.count + 1);
        let plans = call.plans.is_some() || call.phase == Phase::Counts;
        let recorded = call.layer.record.map_or(0, |record| record.experts);
        let wanted = if plans { setup.buckets.count.max(recorded) } else { 1 };
        let threads = wanted.next_multiple_of(64).min(THREADS);
        let grid = Grid { blocks: 1, threads, shared_bytes: 4 * words };
        // SAFETY: the kernel stays within the rank's set-up, for which the caller vouches.
        unsafe { self.launch(stream, Family::Handshake.kernel(), grid, &argument) }
    }

    unsafe fn send(&self, stream: RawStream, setup: &RankSetup, call: &SendCall) -> Result<()> {
        let (row_bytes, pass, whole) = columns_of(&call.rows, false);
        // A record takes its place from a cursor once, so one wave moves all of its row.
        let pass = if setup.delivery == Delivery::Direct {
            FEWEST_PASSES * pass
        } else {
            row_bytes.next_multiple_of(pass)
        };
        let (tiling, grid) = self.tile(call.rows.rows, row_bytes, pass);
        let argument = SendArgs {
            setup: setup.into(),
            assignments: call.assignments.into(),
            replicas: call.layer.replicas.into(),
            record: call.layer.record.filter(|_| call.round == 0).into(),
            rows: call.rows.into(),
            scales: call.scales.into(),
            weights: call.weights.into(),
            tiling,
            round: call.round as u32,
            row_bytes: row_bytes as u32,
            scale_bytes: call.scales.map_or(0, |scales| scales.row_bytes() as u32),
            scales_are_words: call.scales.is_some_and(|scales| scales.dtype.size() >= 4),
            is_wide: is_aligned(&call.rows) && row_bytes.is_multiple_of(whole),
        };
        let grid = Grid {
            shared_bytes: grid.threads / self.lanes * setup.slots * DESTINATION_BYTES,
            ..grid
        };
        // SAFETY: the kernel stays within the call and the rank's set-up, for which the caller vouches.
        unsafe { self.launch(stream, Family::Send.kernel(), grid, &argument) }
    }

    unsafe fn receive(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        records: Option<usize>,
    ) -> Result<()> {
        let ops::Received { input, scales, column_major, .. } = setup.received;
        let (mut argument, grid) = self.plan_inbox(setup, records, input, setup.form.weighs_input);
        argument.weighs_rows = setup.form.weighs_input;
        if let Some((from, to)) = setup.inbox.scales.zip(scales) {
            argument.scales = ScaleRows::new(to, from.cols, column_major);
        }
        // SAFETY: the kernel stays within the rank's set-up, for which the caller vouches.
        unsafe { self.launch(stream, Family::Receive.kernel(), grid, &argument) }
    }

    unsafe fn send_back(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        records: Option<usize>,
    ) -> Result<()> {
        let sums = setup.form.reduces && !setup.form.by_token;
        let (mut argument, grid) = self.plan_inbox(setup, records, setup.received.output, sums);
        (argument.sums, argument.weighs_rows) = (sums, sums && !setup.form.weights_applied);
        // SAFETY: the kernel stays within the rank's set-up, for which the caller vouches.
        unsafe { self.launch(stream, Family::SendBack.kernel(), grid, &argument) }
    }
}
