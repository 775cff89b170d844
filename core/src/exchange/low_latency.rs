//! One rank's moves in the protocol for decoding, under the contract of [`super::protocol`].

use super::Exchange;
use super::arguments::Outgoing;
use super::protocol::QUIET;
use crate::ops::{CollectCall, Handshake, PostCall};
use crate::{Phase, Result, Stream};

#[expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]
impl Exchange {
    /// Sends all rows and the counts. If it `repeats` the last step, rows take the same replicas.
    pub(super) unsafe fn post(
        &self,
        stream: &Stream,
        outgoing: &Outgoing,
        repeats: bool,
    ) -> Result<()> {
        let call = PostCall { tokens: self.tokens(outgoing), repeats, status: outgoing.status };
        self.ops().post(stream.raw, &self.memory.setup, &call)?;
        self.barrier.announce(0, Phase::Rows);
        Ok(())
    }

    /// Lays out a round. Only the first waits, since all rows have arrived by then.
    pub(super) unsafe fn collect(
        &mut self,
        stream: &Stream,
        outgoing: &Outgoing,
        round: usize,
    ) -> Result<()> {
        let layer = outgoing.layer;
        let plans = Handshake { phase: Phase::Rows, round, plans: Some(round), ..QUIET };
        let before = match round {
            0 => self.meeting(stream, Handshake { opens: true, waits: true, layer, ..plans })?,
            _ => Some(plans),
        };
        let call = CollectCall { round, tokens: self.tokens(outgoing) };
        self.ops().collect(stream.raw, &self.memory.setup, before.as_ref(), &call)
    }

    pub(super) unsafe fn answer(&self, stream: &Stream, round: usize) -> Result<()> {
        self.ops().answer(stream.raw, &self.memory.setup, round)?;
        self.barrier.announce(round, Phase::Returns);
        Ok(())
    }

    /// The step's one wait for returns, after the `last` round that was queued, used or not.
    pub(super) unsafe fn answers(
        &mut self,
        stream: &Stream,
        last: usize,
    ) -> Result<Option<Handshake>> {
        self.meeting_after(stream, Handshake { phase: Phase::Returns, waits: true, ..QUIET }, last)
    }

    /// That wait, for a step that is not combined.
    pub(super) unsafe fn await_answers(&mut self, stream: &Stream, last: usize) -> Result<()> {
        match self.answers(stream, last)? {
            Some(call) => self.ops().handshake(stream.raw, &self.memory.setup, &call),
            None => Ok(()),
        }
    }
}
