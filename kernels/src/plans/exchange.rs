use moeity_core::Result;
use moeity_core::ops::{
    AllToAll, CombineCall, Delivery, Handshake, LayerTables, Matrix, RankSetup, RanksCall,
    RawStream, Received, Scales, SendCall, Tokens,
};

use super::meeting::handshake_bytes;
use super::rows::{THREADS, columns_of, fp8, is_aligned};
use super::{Grid, Launcher};
use crate::arguments::{InboxArgs, Outgoing, RanksArgs, ReturnsArgs, ScaleRows, SendArgs};
use crate::constants::{DESTINATION_BYTES, NONE};
use crate::twin::Pointer;
use crate::{Family, Vendor};

/// No more than are resident: the device shares the records out evenly, since only it knows their
/// number, so a block that had to wait would double the time. Each block that sends also fences.
const BLOCKS_PER_PROCESSOR: usize = 3;

/// Each piece of a row looks its record up again, which must stay small beside the piece.
const FEWEST_PASSES: usize = 2;

impl Launcher {
    /// The arguments and the grid of a kernel that sends `tokens`.
    pub(super) fn plan_outgoing(
        &self,
        setup: &RankSetup,
        tokens: &Tokens,
        most_blocks: usize,
    ) -> (Outgoing, Grid) {
        let (rows, scales) = (tokens.rows, tokens.scales);
        let format = tokens.quantizer.and_then(|call| match call.scales {
            Scales::Quantize { format, layout, .. } => Some(fp8(format, layout)),
            _ => None,
        });
        let (columns, pass, whole) =
            if format.is_some() { (rows.cols, 16, 16) } else { columns_of(&rows, false) };
        // A record takes its place from a cursor once, so one wave moves all of its row.
        let pass = match setup.delivery {
            Delivery::Direct => FEWEST_PASSES * pass,
            _ => columns.next_multiple_of(pass),
        };
        let (tiling, grid) = self.tile(rows.rows, columns, pass, most_blocks);
        let argument = Outgoing {
            assignments: tokens.assignments.into(),
            rows: rows.into(),
            scales: scales.into(),
            weights: Pointer::to(tokens.weights, rows.rows),
            tiling,
            format: format.unwrap_or_default(),
            columns: columns as u32,
            scale_bytes: scales.map_or(0, |scales| scales.row_bytes() as u32),
            scales_are_words: scales.is_some_and(|scales| scales.dtype.size() >= 4),
            quantizes: format.is_some(),
            weighs: tokens.quantizer.is_some_and(|call| call.weights.is_some()),
            is_wide: is_aligned(&rows) && columns.is_multiple_of(whole),
        };
        let shared_bytes = grid.threads / self.lanes * setup.slots * DESTINATION_BYTES;
        (argument, Grid { shared_bytes, ..grid })
    }

    /// The same for a kernel that fills the layout.
    pub(super) fn plan_layout(
        &self,
        setup: &RankSetup,
        before: Option<&Handshake>,
        layer: LayerTables,
        records: Option<usize>,
    ) -> (InboxArgs, Grid) {
        let Received { input, scales, column_major, .. } = setup.received;
        let (mut argument, grid) = self.plan_inbox(setup, records, input, setup.form.weighs_input);
        argument.handshake = self.handshake_arguments(setup, layer, before);
        argument.weighs_rows = setup.form.weighs_input;
        if let Some((from, to)) = setup.inbox.scales.zip(scales) {
            argument.scales = ScaleRows::new(to, from.cols, column_major);
        }
        let blocks = grid.blocks.min(self.blocks_after(before, grid.blocks));
        (argument, Grid { blocks, ..grid }.meeting(setup, before, true))
    }

    /// The same for a kernel that sends a round's outputs home.
    pub(super) fn plan_outputs(
        &self,
        setup: &RankSetup,
        round: usize,
        records: Option<usize>,
    ) -> (InboxArgs, Grid) {
        let sums = setup.form.reduces && !setup.form.by_token;
        let (argument, grid) = self.plan_inbox(setup, records, setup.received.output, sums);
        let argument = InboxArgs {
            handshake: self.handshake_arguments(setup, LayerTables::default(), None),
            round: round as u32,
            sums,
            weighs_rows: sums && !setup.form.weights_applied,
            ..argument
        };
        (argument, grid)
    }

    /// What those two share: moving each record's `rows`.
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

    fn caches_peer_memory(&self) -> bool {
        self.target.vendor() == Vendor::Nvidia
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
        let grid = Grid { blocks, threads: THREADS, shared_bytes: size_of::<u32>() };
        // SAFETY: the kernel stays within the call's matrices, for which the caller vouches.
        unsafe { self.launch(stream, Family::FindRanks.kernel(), grid, &argument) }
    }

    unsafe fn handshake(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        call: &Handshake,
    ) -> Result<()> {
        let argument = self.handshake_arguments(setup, call.layer, Some(call));
        let recorded = call.layer.record.map_or(0, |record| record.experts);
        let plans = call.plans.is_some() || call.opens;
        let wanted = if plans { setup.buckets.count.max(recorded) } else { 1 };
        let threads = wanted.next_multiple_of(64).min(THREADS);
        let grid = Grid { blocks: 1, threads, shared_bytes: handshake_bytes(setup, true) };
        // SAFETY: the kernel stays within the rank's set-up, for which the caller vouches.
        unsafe { self.launch(stream, Family::Handshake.kernel(), grid, &argument) }
    }

    unsafe fn send(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        before: Option<&Handshake>,
        call: &SendCall,
    ) -> Result<()> {
        let most_blocks = self.blocks_after(before, self.processors * BLOCKS_PER_PROCESSOR);
        let (tokens, grid) = self.plan_outgoing(setup, &call.tokens, most_blocks);
        let layer = call.tokens.layer;
        let layer = LayerTables { record: layer.record.filter(|_| call.round == 0), ..layer };
        let handshake = self.handshake_arguments(setup, layer, before);
        let argument = SendArgs { handshake, tokens, round: call.round as u32 };
        // SAFETY: the kernel stays within the call and the rank's set-up, for which the caller vouches.
        unsafe {
            self.launch(stream, Family::Send.kernel(), grid.meeting(setup, before, true), &argument)
        }
    }

    unsafe fn receive(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        before: Option<&Handshake>,
        records: Option<usize>,
    ) -> Result<()> {
        let (argument, grid) = self.plan_layout(setup, before, LayerTables::default(), records);
        // SAFETY: the kernel stays within the rank's set-up, for which the caller vouches.
        unsafe { self.launch(stream, Family::Receive.kernel(), grid, &argument) }
    }

    unsafe fn send_back(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        round: usize,
        records: Option<usize>,
    ) -> Result<()> {
        let (argument, grid) = self.plan_outputs(setup, round, records);
        // SAFETY: the kernel stays within the rank's set-up, for which the caller vouches.
        unsafe { self.launch(stream, Family::SendBack.kernel(), grid, &argument) }
    }

    unsafe fn combine_returns(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        before: Option<&Handshake>,
        call: &CombineCall,
    ) -> Result<()> {
        if before.is_none() && call.output.rows == 0 {
            return Ok(());
        }
        let (combine, grid) =
            self.plan_combine(call, self.blocks_after(before, self.most_blocks()));
        let handshake = self.handshake_arguments(setup, LayerTables::default(), before);
        let (argument, grid) =
            (ReturnsArgs { handshake, combine }, grid.meeting(setup, before, false));
        // SAFETY: the kernel stays within the call and the rank's set-up, for which the caller vouches.
        unsafe { self.launch(stream, Family::CombineReturns.kernel(), grid, &argument) }
    }
}
