//! The handshake's part of a launch.

use moeity_core::ops::{AllToAll, Handshake, LayerTables, RankSetup};

use super::{Grid, Launcher};
use crate::arguments::{HandshakeArgs, RowIndex};
use crate::constants::{NONE, SCAN_SPARE};
use crate::twin::Pointer;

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

/// Two words, and then either the waits for each peer or, if it `plans`, two tables by bucket.
pub(super) fn handshake_bytes(setup: &RankSetup, plans: bool) -> usize {
    4 * (SCAN_SPARE + 2 + 2 * setup.ranks.max(if plans { setup.buckets.count + 1 } else { 0 }))
}

impl Grid {
    /// With shared memory for a handshake too, whose tables the rows' lists replace.
    pub(super) fn meeting(
        self,
        setup: &RankSetup,
        before: Option<&Handshake>,
        plans: bool,
    ) -> Self {
        let bytes = before.map_or(0, |_| handshake_bytes(setup, plans));
        Self { shared_bytes: self.shared_bytes.max(bytes), ..self }
    }
}

impl Launcher {
    /// Blocks that wait for peers must leave room for another stream's work, which those peers may need
    /// first, and a GEMM's cluster takes whole processors. So they take half, in place of `otherwise`.
    pub(super) fn blocks_after(&self, before: Option<&Handshake>, otherwise: usize) -> usize {
        if before.is_some() { self.processors.div_ceil(2) } else { otherwise }
    }

    /// The step's tables, and the handshake if there is one.
    pub(super) fn handshake_arguments(
        &self,
        setup: &RankSetup,
        layer: LayerTables,
        call: Option<&Handshake>,
    ) -> HandshakeArgs {
        let ticks = setup.deadline.as_secs_f64() * self.ticks_per_second() as f64;
        let tables = HandshakeArgs {
            setup: setup.into(),
            index: row_index(setup),
            replicas: layer.replicas.into(),
            record: layer.record.into(),
            tokens: layer.tokens as u32,
            deadline: ticks as i64 as u64,
            ..HandshakeArgs::default()
        };
        let Some(call) = call else { return tables };
        HandshakeArgs {
            is_due: true,
            phase: call.phase as u32,
            round: call.round as u32,
            plans: call.plans.map_or(NONE, |round| round as u32),
            blames: call.blames.map_or(NONE, |culprit| culprit as u32),
            opens: call.opens,
            signals: call.signals,
            waits: call.waits,
            ..tables
        }
    }
}
