//! One dispatch, its rounds and its combine.

use super::arguments::Outgoing;
use super::{CombineInto, Exchange, Round};
use crate::ops::Delivery;
use crate::{Error, Phase, Result, Stream, View};

/// A dispatch under way: take each [`Self::next_round`], send it back, and [`Self::combine`].
///
/// Dropping it while peers still expect something ends the exchange on every rank.
#[derive(Debug)]
#[must_use = "the other ranks wait for this one's rounds"]
pub struct Step<'a> {
    /// `None` once it has been handed on. `'a` also keeps what was dispatched alive.
    exchange: Option<&'a mut Exchange>,
    pub(super) stream: &'a Stream,
    progress: Progress,
}

/// How far a step has got.
#[derive(Clone, Copy, Debug)]
pub(super) struct Progress {
    outgoing: Outgoing,
    /// `None` until the device has been asked.
    rounds: Option<usize>,
    /// Rounds whose arrival has been queued, those handed out, and those sent back.
    received: usize,
    taken: usize,
    returned: usize,
}

/// The routes of a finished step, counted already. It borrows them, so they cannot have changed.
#[derive(Debug)]
pub struct Routes<'a> {
    exchange: &'a mut Exchange,
    stream: &'a Stream,
    outgoing: Outgoing,
}

impl<'a> Routes<'a> {
    /// Sends another payload by the same routes. Other ranks may reuse theirs or not; if all
    /// do, rows take the same replicas again.
    pub fn dispatch(self, rows: View<'a>, scales: Option<View<'a>>) -> Result<Step<'a>> {
        let Self { exchange, stream, outgoing } = self;
        Step::begin(exchange, stream, true, |exchange| {
            outgoing.with_payload(&exchange.geometry, stream, rows, scales)
        })
    }
}

impl<'a> Step<'a> {
    /// `check` gives what is sent, all of which is borrowed for `'a`.
    pub(super) fn begin(
        exchange: &'a mut Exchange,
        stream: &'a Stream,
        is_counted: bool,
        check: impl FnOnce(&Exchange) -> Result<Outgoing>,
    ) -> Result<Self> {
        exchange.admit(stream)?;
        exchange.progress = None;
        abandon_unfinished(exchange, stream, Phase::Rows);
        exchange.failure()?;
        let outgoing = check(exchange)?;
        let is_capturing = stream.is_capturing()?;
        let rounds = rounds_unasked(exchange, outgoing.may_wait && !is_capturing)?;
        if is_capturing {
            exchange.barrier.leave();
        }

        (exchange.is_mid_step, exchange.is_capturing) = (true, is_capturing);
        let progress = Progress { outgoing, rounds, received: 0, taken: 0, returned: 0 };
        let mut step = Self::resumed(exchange, stream, progress);
        let phase = step.first_phase();
        // SAFETY: the arguments were checked, reused ids are still borrowed, and no step is open.
        step.attempt(phase, |exchange| unsafe {
            if exchange.geometry.spec.low_latency {
                return exchange.post(stream, &outgoing, is_counted);
            } else if !is_counted {
                exchange.count(stream, &outgoing)?;
            }
            exchange.send(stream, &outgoing, 0, rounds.is_none())
        })?;
        Ok(step)
    }

    pub(super) fn resumed(
        exchange: &'a mut Exchange,
        stream: &'a Stream,
        progress: Progress,
    ) -> Self {
        exchange.progress = None;
        Self { exchange: Some(exchange), stream, progress }
    }

    /// Releases the borrow of the exchange but keeps the step open, for [`Exchange::resume`] to
    /// continue. Starting another dispatch before then is an error that ends the exchange.
    pub fn suspend(mut self) {
        let progress = self.progress;
        self.exchange().progress = Some(progress);
        self.exchange = None;
    }

    /// Receives the next round's rows, or returns `None` after the last. There is one round unless
    /// the batch is skewed beyond the capacity.
    ///
    /// After [`Error::TooManyRounds`], which every rank gets, no expert has a row and the exchange is
    /// ready for another step.
    pub fn next_round(&mut self) -> Result<Option<Round<'_, 'a>>> {
        self.exchange().failure()?;
        let Progress { taken, returned, .. } = self.progress;
        if returned < taken {
            return Err(Error::invalid("round", "must be sent back before the next is taken"));
        }
        // The first round is certain unless it can be refused, so its work is queued unasked.
        let geometry = &self.exchange().geometry;
        let can_overflow = geometry.max_rounds < geometry.worst_case_rounds;
        if (taken > 0 || can_overflow) && taken >= self.ask_rounds()? {
            return Ok(None);
        }
        self.receive(taken)?;
        self.exchange().failure()?;
        self.progress.taken += 1;
        Ok(Some(Round::new(self)))
    }

    /// The round that has been taken and not yet sent back, if there is one.
    pub fn current_round(&mut self) -> Option<Round<'_, 'a>> {
        (self.progress.returned < self.progress.taken).then(|| Round::new(self))
    }

    /// Sums each token's returned rows by their weights. It is the receive half of the last round:
    /// work queued since [`Round::send_back`] has overlapped the transfer.
    ///
    /// If the step has failed, the output is NaN. A device may find that out after this returns, so
    /// [`Exchange::check`] has the last word. Over NCCL and RCCL that is [`Exchange::synchronize`],
    /// and the output of a failed step is unspecified.
    pub fn combine<'o>(mut self, into: impl Into<CombineInto<'o>>) -> Result<Routes<'a>> {
        self.combine_in_place(into)?;
        let exchange = self.exchange.take().expect("the step is still ours");
        Ok(Routes { exchange, stream: self.stream, outgoing: self.progress.outgoing })
    }

    /// For bindings: like [`Self::combine`], but after an error in the arguments or in the order of
    /// calls the step can go on. [`Self::is_open`] says so.
    #[doc(hidden)]
    pub fn combine_in_place<'o>(&mut self, into: impl Into<CombineInto<'o>>) -> Result<()> {
        let (stream, Progress { outgoing, taken, returned, .. }) = (self.stream, self.progress);
        let exchange = self.exchange();
        let call = into.into().call(&outgoing, &exchange.geometry, &exchange.memory, stream)?;
        if exchange.failure().is_ok() && !exchange.is_mid_step {
            return Err(Error::invalid("step", "has been combined already"));
        } else if exchange.failure().is_ok() && (taken > returned || self.ask_rounds()? > returned)
        {
            return Err(Error::invalid("step", "has rounds that have not been sent back"));
        }
        // SAFETY: every round has been sent back, or else the step is poisoned and reads none.
        self.attempt(Phase::Returns, |exchange| unsafe {
            exchange.combine(stream, returned, &call)
        })?;
        self.finish();
        self.exchange().failure()
    }

    /// For bindings: checks the arguments of a combine that is yet to come.
    #[doc(hidden)]
    pub fn check_combine<'o>(&mut self, into: impl Into<CombineInto<'o>>) -> Result<()> {
        let (stream, outgoing) = (self.stream, self.progress.outgoing);
        let exchange = self.exchange();
        into.into().call(&outgoing, &exchange.geometry, &exchange.memory, stream).map(drop)
    }

    /// For bindings: the rounds that have not been taken. It may wait for the device's plan.
    #[doc(hidden)]
    pub fn rounds_left(&mut self) -> Result<usize> {
        Ok(self.ask_rounds()?.saturating_sub(self.progress.taken))
    }

    /// For bindings: whether peers expect more of the step.
    #[doc(hidden)]
    pub fn is_open(&self) -> bool {
        self.exchange.as_ref().is_some_and(|it| it.is_mid_step) && self.progress.rounds != Some(0)
    }

    pub(super) fn send_back(&mut self) -> Result<()> {
        let (stream, round) = (self.stream, self.progress.returned);
        // SAFETY: the round has been received, and its one `Round` is being consumed.
        self.attempt(Phase::Returns, |exchange| unsafe {
            match exchange.geometry.spec.low_latency {
                true => exchange.answer(stream, round),
                false => exchange.send_back(stream, round),
            }
        })?;
        self.progress.returned += 1;
        Ok(())
    }

    pub(super) fn exchange(&mut self) -> &mut Exchange {
        self.exchange.as_mut().expect("only methods that consume the step take it")
    }

    /// What the ranks first wait for.
    fn first_phase(&mut self) -> Phase {
        if self.exchange().geometry.spec.low_latency { Phase::Rows } else { Phase::Counts }
    }

    /// Queues the arrival of a round, unless that has been done.
    fn receive(&mut self, round: usize) -> Result<()> {
        let (stream, Progress { outgoing, rounds, received, .. }) = (self.stream, self.progress);
        if round < received {
            return Ok(());
        }
        self.progress.received += 1;
        // SAFETY: the round before this one has been sent back.
        self.attempt(Phase::Rows, |exchange| unsafe {
            if exchange.geometry.spec.low_latency {
                exchange.collect(stream, &outgoing, round)?;
                return if rounds.is_none() { exchange.planned.record(stream) } else { Ok(()) };
            } else if round > 0 {
                exchange.send(stream, &outgoing, round, false)?;
            }
            exchange.receive(stream, round)
        })
    }

    fn ask_rounds(&mut self) -> Result<usize> {
        if let Some(rounds) = self.progress.rounds {
            return Ok(rounds);
        }
        let phase = self.first_phase();
        if phase == Phase::Rows {
            // The counts come with the rows.
            self.receive(0)?;
        }
        self.attempt(phase, |exchange| exchange.planned.synchronize())?;
        self.exchange().failure()?;
        let rounds = self.exchange().rounds();
        self.progress.rounds = Some(rounds);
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
        let (stream, Progress { received, taken, returned, .. }) = (self.stream, self.progress);
        // At low latency the rounds are known only after a wait, which a step that is given up is spared.
        let is_planned = received > 0 || self.first_phase() == Phase::Counts;
        if is_planned && taken == returned && self.ask_rounds().is_ok_and(|all| all == returned) {
            // A swap of counts would tell the peers all that our last wait does. Without one, our
            // next rows must not arrive while they still read these.
            if returned > 0 && self.first_phase() == Phase::Rows {
                // SAFETY: every round has been sent back.
                let _ = self.attempt(Phase::Returns, |exchange| unsafe {
                    exchange.await_answers(stream, returned - 1)
                });
            }
            return self.finish();
        }
        let phase = if taken > returned { Phase::Returns } else { Phase::Rows };
        match self.progress.rounds {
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
