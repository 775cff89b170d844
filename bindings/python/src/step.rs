//! A step that stays open between calls: what it keeps, the order of its calls, and how it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use moeity::{Error, Status, Step, Stream};
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;

use crate::call::Call;
use crate::dlpack::Array;
use crate::error::{Result, invalid};
use crate::handle::Ticket;
use crate::plan::Tables;
use crate::record::Record;
use crate::wait::drop_interruptibly;

/// The last half that was made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Sent,
    Received,
    SentBack,
    Combined,
}

impl Stage {
    /// Refuses a call that follows none of `stages`, and says which call is due.
    pub fn require(self, stages: &[Self]) -> Result<()> {
        let reason = match self {
            _ if stages.contains(&self) => return Ok(()),
            Self::Sent => "has no batch yet; call dispatch_receive first",
            Self::Received => {
                "has a batch that has not been sent back; call combine or combine_send"
            }
            Self::SentBack => {
                "has had its batch sent back; call dispatch_receive if it has rounds_left, or else combine_receive"
            }
            Self::Combined => COMBINED,
        };
        Err(invalid("handle", reason))
    }
}

const COMBINED: &str = "has been combined already; each dispatch gives a new one";

/// It keeps all that the dispatch borrowed, so the step can be resumed for as long as this lives.
pub struct Open {
    pub ticket: Arc<Ticket>,
    pub stage: Stage,
    /// That of the latest call.
    pub stream: Stream,
    pub is_captured: bool,
    /// The tokens, whose kind new arrays take.
    pub like: Py<PyAny>,
    /// Those of the sums.
    pub dimensions: Vec<usize>,
    pub arrays: Vec<(&'static str, Array)>,
    /// On the CPU a step has its own, so that it raises only its own faults.
    pub status: Option<Status>,
    pub record: Option<Py<Record>>,
    pub _replicas: Option<Tables>,
    /// Weak, since a batch keeps its exchange.
    pub batch: Option<Py<PyWeakrefReference>>,
}

impl Open {
    pub fn is_orphaned(&self) -> bool {
        self.ticket.is_dropped.load(Ordering::Relaxed)
    }

    /// The first argument of the dispatch whose memory is no longer where it was.
    fn moved(&self, py: Python<'_>) -> PyResult<Option<&'static str>> {
        for (argument, array) in &self.arrays {
            if array.storage.as_ref().map_or(Ok(false), |it| it.has_changed(py))? {
                return Ok(Some(argument));
            }
        }
        Ok(None)
    }

    /// Ends the step of a dropped handle. The exchange lasts if the peers have all that they need.
    pub fn leave(self, exchange: &mut moeity::Exchange) {
        let is_whole = matches!(Python::try_attach(|py| self.moved(py)), Some(Ok(None)));
        // Any earlier, the library might wait for the peers only to learn that it must give up.
        let may_finish = is_whole && self.stage == Stage::SentBack && !self.is_captured;
        drop_interruptibly(Ending { exchange, stream: &self.stream, may_finish });
    }

    pub fn abandon(self, exchange: &mut moeity::Exchange) {
        self.ticket.ending.get_or_init(|| "is of a step that was abandoned");
        drop_interruptibly(Ending { exchange, stream: &self.stream, may_finish: false });
    }
}

struct Ending<'a> {
    exchange: &'a mut moeity::Exchange,
    stream: &'a Stream,
    may_finish: bool,
}

impl Drop for Ending<'_> {
    /// Both ways fail only in a forked child, whose parent goes on with the step.
    fn drop(&mut self) {
        if self.may_finish {
            // SAFETY: the `Open` outlives this, its arrays are in place, and the stream is its own.
            drop(unsafe { self.exchange.resume(self.stream) });
        } else {
            let _ = self.exchange.abandon(self.stream);
        }
    }
}

/// Does `work` on the step in `slot`, and empties that if the step is then over.
pub fn advance<T: Send>(
    slot: &mut Option<Open>,
    exchange: &mut moeity::Exchange,
    call: &Call<'_>,
    work: impl FnOnce(&mut Step<'_>, &mut Stage) -> moeity::Result<T> + Send,
) -> Result<T> {
    let (py, open) = (call.like.py(), slot.as_mut().expect("the handle has been checked"));
    if call.stream.is_capturing()? != open.is_captured {
        let reason =
            "is of a step that would be captured only in part; capture all its calls or none";
        return Err(invalid("handle", reason));
    }
    let record = open.record.as_ref().map(|it| it.clone_ref(py));
    let _recorder = record.as_ref().map(|it| it.get().lend(py)).transpose()?;
    if let Some(argument) = open.moved(py)? {
        slot.take().expect("it is open").abandon(exchange);
        return Err(invalid(
            argument,
            "was moved or freed during its step, which ends the exchange",
        ));
    }
    open.stream = call.stream.clone();
    let (stage, status, mut is_over) = (&mut open.stage, &mut open.status, false);
    let done = call.run(|stream| {
        // SAFETY: `open` keeps what was dispatched, and it is in place. The replicas refuse updates,
        // and a recorder's memory never moves. Ordering streams is the user's task, as with any tensor.
        let mut step = unsafe { exchange.resume(stream) }?;
        let done = work(&mut step, stage);
        let is_lost = matches!(done, Err(Error::PeerLost { .. } | Error::PlacementMismatch { .. }));
        is_over = is_lost || !step.is_open();
        if !is_over {
            step.suspend();
        } else if let (Ok(_), Some(status)) = (&done, status) {
            status.check()?;
        }
        done
    });
    if let Some(over) = slot.take_if(|_| is_over) {
        let ending =
            if over.stage == Stage::Combined { COMBINED } else { "is of a step that failed" };
        over.ticket.ending.get_or_init(|| ending);
    }
    done
}
