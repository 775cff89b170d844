//! One rank's moves, on either kind of transport. [`super::step`] puts them in order.
//!
//! # Safety
//!
//! Every method takes a stream that admits the exchange, and arguments checked against it. An
//! [`Outgoing`] has the ids that were counted last. The moves follow the order of the protocol.

use super::Exchange;
use super::arguments::Outgoing;
use super::collective::CollectiveTransport;
use crate::fp8::Format;
use crate::ops::{
    Assignments, Handshake, LayerTables, Matrix, PermuteCall, RanksCall, Scales, SendCall, SortCall,
};
use crate::{DType, Error, Layout, Phase, Result, Stream};

const QUIET: Handshake = Handshake {
    phase: Phase::Counts,
    round: 0,
    signals: false,
    waits: false,
    plans: None,
    blames: None,
    layer: LayerTables { replicas: None, record: None, tokens: 0 },
};

#[expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]
impl Exchange {
    /// Returns what is to be sent: the tokens as they are, or their quantised copy.
    pub(super) unsafe fn quantize(&self, stream: &Stream, outgoing: Outgoing) -> Result<Outgoing> {
        let (payload, tokens) = (self.geometry.spec.payload, outgoing.rows.rows);
        let (Some(staging), Some(layout), Some(format), 1..) =
            (self.memory.staging, payload.quantized_as, Format::of(payload.dtype), tokens)
        else {
            return Ok(outgoing);
        };
        let [rows, scales] =
            [staging.rows, staging.scales].map(|all| Matrix { rows: tokens, ..all });
        let call = PermuteCall {
            input: outgoing.rows,
            positions: Matrix::dense(staging.positions, DType::I32, tokens, 1),
            weights: self.geometry.weighs_before_quantizing().then_some(outgoing.weights),
            output: rows,
            scales: Scales::Quantize { format, output: scales, layout },
            status: None,
        };
        self.ops().permute(stream.raw, &call)?;
        Ok(Outgoing { rows, scales: Some(scales), ..outgoing })
    }

    /// Counts and numbers our rows by bucket.
    pub(super) unsafe fn count(&self, stream: &Stream, outgoing: &Outgoing) -> Result<()> {
        let (setup, &Outgoing { mut assignments, status, layer, .. }) =
            (&self.memory.setup, outgoing);
        if setup.form.by_token {
            // Nothing else needs `returned` until the first send.
            let ids = Matrix { address: setup.sent.returned, dtype: DType::I32, ..assignments.ids };
            if ids.rows > 0 {
                self.ops().find_ranks(
                    stream.raw,
                    setup,
                    &RanksCall { assignments, layer, status },
                )?;
            }
            let (experts, local_experts) = (setup.ranks, setup.ranks);
            assignments =
                Assignments { ids, experts, identity_experts: 0, map: None, local_experts };
        }
        let call = SortCall {
            assignments,
            weights: None,
            layout: Layout::sorted(),
            buckets: setup.buckets.counted,
            rows: assignments.ids.elements(),
            indices: None,
            positions: Some(setup.sent.positions),
            offsets: Some(setup.sent.offsets),
            counts: Some(setup.sent.counts),
            row_experts: None,
            block_experts: None,
            row_weights: None,
            total: None,
            replicas: layer.replicas,
            stamp: Some(setup.sent.counts.offset(4 * setup.buckets.counted)),
            record: None,
            scratch: self.memory.sort_scratch,
            status,
        };
        self.ops().sort(stream.raw, &call)
    }

    /// Tells every rank our counts, learns theirs, and plans the step and its first round.
    pub(super) unsafe fn swap_counts(&mut self, stream: &Stream, layer: LayerTables) -> Result<()> {
        if let Some(collective) = &mut self.collective {
            collective.carry_counts(stream)?;
        }
        self.handshake(
            stream,
            Handshake { signals: true, waits: true, plans: Some(0), layer, ..QUIET },
        )
    }

    /// Sends a round that has been planned. `waits` also takes delivery of everyone's.
    pub(super) unsafe fn send(
        &mut self,
        stream: &Stream,
        outgoing: &Outgoing,
        round: usize,
        waits: bool,
    ) -> Result<()> {
        let &Outgoing { assignments, weights, rows, scales, layer, .. } = outgoing;
        if let Some(collective) = &self.collective {
            collective.clear_outbox(stream)?;
        }
        if rows.rows > 0 {
            let call = SendCall { round, layer, assignments, weights, rows, scales };
            self.ops().send(stream.raw, &self.memory.setup, &call)?;
        }
        match &mut self.collective {
            Some(collective) => collective.carry_records(stream, round),
            None => self.handshake(
                stream,
                Handshake { phase: Phase::Rows, round, signals: true, waits, ..QUIET },
            ),
        }
    }

    /// Takes delivery of a phase, and then plans a round if asked.
    pub(super) unsafe fn wait(
        &mut self,
        stream: &Stream,
        phase: Phase,
        round: usize,
        plans: Option<usize>,
    ) -> Result<()> {
        if self.collective.is_some() && plans.is_none() {
            return Ok(());
        }
        self.handshake(stream, Handshake { phase, round, waits: true, plans, ..QUIET })
    }

    pub(super) unsafe fn receive(&self, stream: &Stream) -> Result<()> {
        self.ops().receive(stream.raw, &self.memory.setup, self.arrived())
    }

    pub(super) unsafe fn send_back(&mut self, stream: &Stream, round: usize) -> Result<()> {
        self.ops().send_back(stream.raw, &self.memory.setup, self.arrived())?;
        match &mut self.collective {
            Some(collective) => collective.carry_returns(stream),
            None => self.handshake(
                stream,
                Handshake { phase: Phase::Returns, round, signals: true, ..QUIET },
            ),
        }
    }

    /// Ends the exchange for `cause`, and tells the peers if it can. `stream` admits the exchange.
    pub(super) fn give_up(&mut self, stream: &Stream, cause: Error, phase: Phase) {
        if std::mem::take(&mut self.is_mid_step) && self.is_capturing {
            // Nothing has run, and the graph is of no use.
            return;
        } else if !self.process.is_current() {
            // The parent goes on with the step.
            return;
        }
        let gave_up = Error::PeerLost { peer: self.rank(), phase };
        let cause = if cause == crate::interrupt::error() { gave_up } else { cause };
        self.lost = Some(self.failure().err().unwrap_or(cause));
        if let Some(collective) = &self.collective {
            // Only here can a transfer that will never end be aborted, and the stream be freed.
            let _ = collective.wait(stream, phase);
        }
        let call = Handshake { phase, blames: Some(self.rank()), ..QUIET };
        // SAFETY: abandoning touches only our state and our flags, and fits anywhere in the order.
        let _ = unsafe { self.ops().handshake(stream.raw, &self.memory.setup, &call) };
        self.barrier.fail();
    }

    pub(super) fn ops(&self) -> &dyn crate::ops::Operations {
        &*self.workspace.stream().backend().ops
    }

    fn arrived(&self) -> Option<usize> {
        self.collective.as_ref().map(CollectiveTransport::arrived)
    }

    unsafe fn handshake(&mut self, stream: &Stream, call: Handshake) -> Result<()> {
        let setup = self.memory.setup;
        if !self.barrier.is_needed() {
            return self.ops().handshake(stream.raw, &setup, &call);
        }
        if call.signals {
            self.ops().handshake(
                stream.raw,
                &setup,
                &Handshake { waits: false, plans: None, ..call },
            )?;
            self.barrier.announce(call.round, call.phase);
        }
        if call.waits {
            let missing = self.barrier.wait(self.rank(), call.round, call.phase, setup.deadline);
            if missing.is_some() {
                self.ops().handshake(
                    stream.raw,
                    &setup,
                    &Handshake { phase: call.phase, blames: missing, ..QUIET },
                )?;
                self.barrier.fail();
            }
            self.ops().handshake(stream.raw, &setup, &Handshake { signals: false, ..call })?;
        }
        Ok(())
    }
}
