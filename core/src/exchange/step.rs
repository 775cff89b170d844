//! One dispatch, its rounds and its combine.

use super::arguments::Outgoing;
use super::{CombineInto, Dispatch, Exchange, Round};
use crate::ops::Delivery;
use crate::{Error, Phase, Result, Stream, View};

/// A dispatch under way: take each [`Self::next_round`], send it back, and [`Self::combine`].
///
/// Dropping it while peers still expect something ends the exchange on every rank.
#[derive(Debug)]
#[must_use = "the other ranks wait for this one's rounds"]
pub struct Step<'a> {
    /// `None` once [`Self::combine`] has handed it on.
    exchange: Option<&'a mut Exchange>,
    pub(super) stream: &'a Stream,
    dispatch: Dispatch<'a>,
    outgoing: Outgoing,
    /// `None` until the device has been asked.
    rounds: Option<usize>,
    /// Rounds that have been handed out, and those of them that have been sent back.
    taken: usize,
    returned: usize,
}

/// The routes of a finished step, counted already. It borrows them, so they cannot have changed.
#[derive(Debug)]
pub struct Routes<'a> {
    exchange: &'a mut Exchange,
    stream: &'a Stream,
    dispatch: Dispatch<'a>,
}

impl<'a> Routes<'a> {
    /// Sends another payload by the same routes. Other ranks may reuse theirs or not; if all
    /// do, rows take the same replicas again.
    pub fn dispatch(self, rows: View<'a>, scales: Option<View<'a>>) -> Result<Step<'a>> {
        let mut dispatch = self.dispatch;
        (dispatch.rows, dispatch.scales, dispatch.record) = (rows, scales, None);
        Step::begin(self.exchange, self.stream, dispatch, true)
    }
}

impl<'a> Step<'a> {
    pub(super) fn begin(
        exchange: &'a mut Exchange,
        stream: &'a Stream,
        dispatch: Dispatch<'a>,
        is_counted: bool,
    ) -> Result<Self> {
        exchange.admit(stream)?;
        abandon_unfinished(exchange, stream, Phase::Rows);
        exchange.failure()?;
        let outgoing = dispatch.checked(&exchange.geometry, exchange.rank(), stream)?;
        let is_capturing = stream.is_capturing()?;
        let rounds = rounds_unasked(exchange, dispatch.may_wait && !is_capturing)?;
        if is_capturing {
            exchange.barrier.leave();
        }

        (exchange.is_mid_step, exchange.is_capturing) = (true, is_capturing);
        let exchange = Some(exchange);
        let mut step = Self { exchange, stream, dispatch, outgoing, rounds, taken: 0, returned: 0 };
        // SAFETY: the arguments were checked, reused ids are still borrowed, and no step is open.
        step.outgoing = step.attempt(Phase::Counts, |exchange| unsafe {
            let outgoing = exchange.quantize(stream, outgoing)?;
            if !is_counted {
                exchange.count(stream, &outgoing)?;
            }
            exchange.swap_counts(stream, outgoing.layer)?;
            if rounds.is_none() {
                exchange.planned.record(stream)?;
            }
            exchange.send(stream, &outgoing, 0, false).map(|()| outgoing)
        })?;
        Ok(step)
    }

    /// Receives the next round's rows, or returns `None` after the last. There is one round unless
    /// the batch is skewed beyond the capacity.
    ///
    /// After [`Error::TooManyRounds`], which every rank gets, no row has moved and the exchange is
    /// ready for another step.
    pub fn next_round(&mut self) -> Result<Option<Round<'_, 'a>>> {
        self.exchange().failure()?;
        if self.returned < self.taken {
            return Err(Error::invalid("round", "must be sent back before the next is taken"));
        }
        // The first round is certain unless it can be refused, so its work is queued unasked.
        let geometry = &self.exchange().geometry;
        let can_overflow = geometry.max_rounds < geometry.worst_case_rounds;
        if (self.taken > 0 || can_overflow) && self.taken >= self.ask_rounds()? {
            return Ok(None);
        }
        let Self { stream, outgoing, taken: round, .. } = *self;
        // SAFETY: the round before this one has been sent back.
        self.attempt(Phase::Rows, |exchange| unsafe {
            if round == 0 {
                exchange.wait(stream, Phase::Rows, 0, None)?;
            } else {
                exchange.wait(stream, Phase::Returns, round - 1, Some(round))?;
                exchange.send(stream, &outgoing, round, true)?;
            }
            exchange.receive(stream)
        })?;
        self.exchange().failure()?;
        self.taken += 1;
        Ok(Some(Round::new(self)))
    }

    /// Sums each token's returned rows by their weights. It is the receive half of the last round:
    /// work queued since [`Round::send_back`] has overlapped the transfer.
    ///
    /// If the step has failed, the output is NaN. A device may find that out after this returns, so
    /// [`Exchange::check`] has the last word. Over NCCL and RCCL that is [`Exchange::synchronize`],
    /// and the output of a failed step is unspecified.
    pub fn combine<'o>(mut self, into: impl Into<CombineInto<'o>>) -> Result<Routes<'a>> {
        let Self { stream, dispatch, returned, .. } = self;
        let exchange = self.exchange();
        let call = into.into().call(&dispatch, &exchange.geometry, &exchange.memory, stream)?;
        if exchange.failure().is_ok() && (self.taken > returned || self.ask_rounds()? > returned) {
            return Err(Error::invalid("step", "has rounds that have not been sent back"));
        }
        // SAFETY: every round has been sent back, or else the step is poisoned and reads none.
        self.attempt(Phase::Returns, |exchange| unsafe {
            if returned > 0 {
                exchange.wait(stream, Phase::Returns, returned - 1, None)?;
            }
            if call.output.rows > 0 { exchange.ops().combine(stream.raw, &call) } else { Ok(()) }
        })?;
        self.finish();
        let exchange = self.exchange.take().expect("only this method takes it");
        exchange.failure().map(|()| Routes { exchange, stream, dispatch })
    }

    pub(super) fn send_back(&mut self) -> Result<()> {
        let (stream, round) = (self.stream, self.returned);
        // SAFETY: the round has been received, and its one `Round` is being consumed.
        self.attempt(Phase::Returns, |exchange| unsafe { exchange.send_back(stream, round) })?;
        self.returned += 1;
        Ok(())
    }

    pub(super) fn exchange(&mut self) -> &mut Exchange {
        self.exchange.as_mut().expect("only `combine` takes it, and that consumes the step")
    }

    fn ask_rounds(&mut self) -> Result<usize> {
        if let Some(rounds) = self.rounds {
            return Ok(rounds);
        }
        self.attempt(Phase::Counts, |exchange| exchange.planned.wait())?;
        self.exchange().failure()?;
        let rounds = self.exchange().rounds();
        self.rounds = Some(rounds);
        if rounds == 0 {
            self.exchange().check()?;
        }
        Ok(rounds)
    }

    /// A move that is half made cannot be taken back, so its error ends the exchange.
    fn attempt<T>(
        &mut self,
        phase: Phase,
        moves: impl FnOnce(&mut Exchange) -> Result<T>,
    ) -> Result<T> {
        let (stream, exchange) = (self.stream, self.exchange());
        exchange.process.check("exchange")?;
        moves(exchange).inspect_err(|error| exchange.give_up(stream, error.clone(), phase))
    }

    fn finish(&mut self) {
        let exchange = self.exchange();
        exchange.is_mid_step = false;
        exchange.barrier.end_step();
    }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        if !self.exchange.as_ref().is_some_and(|exchange| exchange.is_mid_step) {
            return;
        }
        // The next counts tell the peers all that our last wait would have.
        if self.taken == self.returned && self.ask_rounds().is_ok_and(|all| all == self.returned) {
            return self.finish();
        }
        let phase = if self.taken > self.returned { Phase::Returns } else { Phase::Rows };
        let stream = self.stream;
        match self.rounds {
            Some(0) => self.finish(),
            _ => abandon_unfinished(self.exchange(), stream, phase),
        }
    }
}

fn abandon_unfinished(exchange: &mut Exchange, stream: &Stream, phase: Phase) {
    if exchange.is_mid_step {
        exchange.give_up(stream, Error::PeerLost { peer: exchange.rank(), phase }, phase);
    }
}

/// The rounds to queue, unless the device must be asked.
fn rounds_unasked(exchange: &Exchange, may_wait: bool) -> Result<Option<usize>> {
    let geometry = &exchange.geometry;
    match geometry.delivery {
        Delivery::Packed if !may_wait => {
            let reason = "has exact sizes, which the host must wait for; use PaddedCollective";
            Err(Error::invalid("transport", reason))
        }
        Delivery::Padded => Ok(Some(1)),
        _ if geometry.worst_case_rounds == 1 => Ok(Some(1)),
        _ if may_wait => Ok(None),
        _ if geometry.spec.max_rounds.is_some() => Ok(Some(geometry.max_rounds)),
        _ => Err(Error::invalid(
            "max_rounds",
            "must be set for a step that is captured or cannot wait",
        )),
    }
}
