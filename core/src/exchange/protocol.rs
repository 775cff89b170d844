//! One rank's moves, on either kind of transport. [`super::step`] puts them in order.
//!
//! # Safety
//!
//! Every method takes a stream that admits the exchange, and arguments checked against it. An
//! [`Outgoing`] has the ids that were counted last. The moves follow the order of the protocol.

use super::arguments::Outgoing;
use super::collective::CollectiveTransport;
use super::{Exchange, ExchangeSpec};
use crate::fp8::Format;
use crate::ops::{
    Assignments, CombineCall, Handshake, LayerTables, Matrix, PermuteCall, RanksCall, Scales,
    SendCall, SortCall, Tokens,
};
use crate::{DType, Error, Layout, Phase, Result, Stream};

pub(super) const QUIET: Handshake = Handshake {
    phase: Phase::Counts,
    round: 0,
    opens: false,
    signals: false,
    waits: false,
    plans: None,
    blames: None,
    layer: LayerTables { replicas: None, record: None, tokens: 0 },
};

#[expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]
impl Exchange {
    /// What a backend sends, and how it quantises that on the way.
    pub(super) fn tokens(&self, outgoing: &Outgoing) -> Tokens {
        let &Outgoing { assignments, weights, rows, scales, layer, .. } = outgoing;
        let payload = self.geometry.spec.payload;
        let how = self.memory.staging.zip(payload.quantized_as).zip(Format::of(payload.dtype));
        let quantizer = how.map(|((staging, layout), format)| {
            let used = |all| Matrix { rows: rows.rows, ..all };
            PermuteCall {
                input: rows,
                positions: Matrix::dense(staging.positions, DType::I32, rows.rows, 1),
                weights: self.geometry.weighs_before_quantizing().then_some(weights),
                output: used(staging.rows),
                scales: Scales::Quantize { format, output: used(staging.scales), layout },
                status: None,
            }
        });
        Tokens { layer, assignments, weights, rows, scales, quantizer }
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

    /// Sends a round. The first follows a swap of counts, and a later one the returns before it. If it
    /// `will_ask` for the step's rounds, the event says when they are known.
    pub(super) unsafe fn send(
        &mut self,
        stream: &Stream,
        outgoing: &Outgoing,
        round: usize,
        will_ask: bool,
    ) -> Result<()> {
        let plans = Handshake { waits: true, plans: Some(round), ..QUIET };
        let meeting = match round.checked_sub(1) {
            Some(round) => Handshake { phase: Phase::Returns, round, ..plans },
            None => Handshake { opens: true, signals: true, layer: outgoing.layer, ..plans },
        };
        if let Some(collective) = self.collective.as_mut().filter(|_| round == 0) {
            collective.carry_counts(stream)?;
        }
        let before = self.meeting(stream, meeting)?;
        if let Some(collective) = &self.collective {
            collective.clear_outbox(stream)?;
        }
        let call = SendCall { round, tokens: self.tokens(outgoing) };
        self.ops().send(stream.raw, &self.memory.setup, before.as_ref(), &call)?;
        self.barrier.announce(round, Phase::Rows);
        // Before a collective's transfer, for which only a wait with a deadline may wait.
        if will_ask {
            self.planned.record(stream)?;
        }
        self.collective.as_mut().map_or(Ok(()), |it| it.carry_records(stream, round))
    }

    pub(super) unsafe fn receive(&mut self, stream: &Stream, round: usize) -> Result<()> {
        let before = self.delivery(stream, Phase::Rows, round)?;
        self.ops().receive(stream.raw, &self.memory.setup, before.as_ref(), self.arrived())
    }

    pub(super) unsafe fn send_back(&mut self, stream: &Stream, round: usize) -> Result<()> {
        self.ops().send_back(stream.raw, &self.memory.setup, round, self.arrived())?;
        self.barrier.announce(round, Phase::Returns);
        self.collective.as_mut().map_or(Ok(()), |collective| collective.carry_returns(stream))
    }

    /// Takes delivery of the last of `rounds`, if there were any, and sums.
    pub(super) unsafe fn combine(
        &mut self,
        stream: &Stream,
        rounds: usize,
        call: &CombineCall,
    ) -> Result<()> {
        let mut before = match rounds.checked_sub(1) {
            Some(last) if self.geometry.spec.low_latency => self.answers(stream, last)?,
            Some(last) => self.delivery(stream, Phase::Returns, last)?,
            None => None,
        };
        // A launch that waits has few blocks, and a prefill's sum by expert reads many rows.
        let ExchangeSpec { low_latency, by_token, .. } = self.geometry.spec;
        if let Some(wait) = before.take_if(|_| !low_latency && !by_token) {
            self.ops().handshake(stream.raw, &self.memory.setup, &wait)?;
        }
        self.ops().combine_returns(stream.raw, &self.memory.setup, before.as_ref(), call)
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

    /// The wait for what peers have sent. A collective delivers it in the stream's own order.
    unsafe fn delivery(
        &mut self,
        stream: &Stream,
        phase: Phase,
        round: usize,
    ) -> Result<Option<Handshake>> {
        match self.collective {
            Some(_) => Ok(None),
            None => self.meeting(stream, Handshake { phase, round, waits: true, ..QUIET }),
        }
    }

    /// Returns `call` for the next launch to begin with, or else makes it now.
    pub(super) unsafe fn meeting(
        &mut self,
        stream: &Stream,
        call: Handshake,
    ) -> Result<Option<Handshake>> {
        self.meeting_after(stream, call, call.round)
    }

    /// The same, where the ranks on our card have signalled by the time that they queue `round`.
    pub(super) unsafe fn meeting_after(
        &mut self,
        stream: &Stream,
        mut call: Handshake,
        round: usize,
    ) -> Result<Option<Handshake>> {
        // The waiting grids of several ranks could fill a card, and keep out the one that they wait for.
        if self.collective.is_none() && !self.barrier.is_shared() {
            return Ok(Some(call));
        }
        let setup = self.memory.setup;
        if self.barrier.is_needed() && call.signals {
            let signal = Handshake { waits: false, plans: None, ..call };
            self.ops().handshake(stream.raw, &setup, &signal)?;
            self.barrier.announce(round, call.phase);
            call.signals = false;
        }
        if self.barrier.is_needed()
            && let blames @ Some(_) =
                self.barrier.wait(self.rank(), round, call.phase, setup.deadline)
        {
            let verdict = Handshake { phase: call.phase, blames, ..QUIET };
            self.ops().handshake(stream.raw, &setup, &verdict)?;
            self.barrier.fail();
        }
        self.ops().handshake(stream.raw, &setup, &call).map(|()| None)
    }
}
