//! Dispatch and combine between ranks. `docs/exchange.md` is the manual.

mod address;
mod arena;
mod arguments;
mod collective;
mod endpoint;
mod geometry;
mod links;
mod low_latency;
mod memory;
mod protocol;
mod report;
mod round;
mod shared_card;
mod spec;
mod step;

use std::sync::Arc;
use std::time::Duration;

pub use address::ADDRESS_BYTES;
pub use arguments::{CombineInto, Dispatch};
pub use collective::Communicator;
pub use endpoint::Endpoint;
pub use round::{Round, TokenBatch};
pub use spec::{ExchangeSize, ExchangeSpec, Transport};
pub use step::{Routes, Step};

use crate::Event;
use crate::fork::Process;
use crate::ops::report as word;
use crate::{Buffer, Error, Phase, Result, Stream};

/// One rank's end of an all-to-all. [`Exchange::connect`], an [`Endpoint`] or [`Exchange::over`]
/// makes it.
///
/// One exchange serves every layer, one step at a time; each micro-batch in flight has its own.
/// All ranks make the same steps, with or without tokens.
#[derive(Debug)]
pub struct Exchange {
    geometry: geometry::Geometry,
    memory: memory::Memory,
    report: report::Report,
    /// Recorded once the device knows a step's rounds.
    planned: Event,
    barrier: shared_card::SharedCardBarrier,
    collective: Option<collective::CollectiveTransport>,
    /// The one that connected it. A forked child would write the same memory at every peer.
    process: Process,
    /// What ended the exchange, if the host saw it first.
    lost: Option<Error>,
    /// How far the current step has got, until it is combined or dropped.
    progress: Option<step::Progress>,
    /// Whether peers expect more of the current step. A step can be forgotten instead of dropped.
    is_mid_step: bool,
    /// Whether that step is only being recorded.
    is_capturing: bool,
    workspace: Buffer,
    rows: Buffer,
    /// Last: during a capture it is only the freeing of the buffers that waits for our kernels.
    holdings: Holdings,
}

/// The arenas that our kernels write. Imports go first, since their owners may be waiting for that.
#[derive(Debug, Default)]
struct Holdings {
    imported: Vec<arena::Imported>,
    arenas: Vec<Arc<arena::Arena>>,
}

impl Exchange {
    /// Sends this rank's tokens towards their experts. It is the send half: work queued before
    /// [`Step::next_round`] overlaps the transfer.
    ///
    /// An error in the arguments comes before any peer hears of the step, so it can be tried again.
    pub fn dispatch<'a>(
        &'a mut self,
        stream: &'a Stream,
        dispatch: Dispatch<'a>,
    ) -> Result<Step<'a>> {
        Step::begin(self, stream, false, |exchange| {
            dispatch.checked(&exchange.geometry, exchange.rank(), stream)
        })
    }

    /// Takes up the step that [`Step::suspend`] left, for a caller that cannot keep a borrow between
    /// its calls. It is an error if there is none.
    ///
    /// # Safety
    ///
    /// All that the step's [`Dispatch`] borrowed has stayed alive and unchanged, and stays so for `'a`.
    /// `stream` is the step's own, or has waited for it.
    pub unsafe fn resume<'a>(&'a mut self, stream: &'a Stream) -> Result<Step<'a>> {
        self.admit(stream)?;
        match self.progress {
            Some(progress) => Ok(Step::resumed(self, stream, progress)),
            None => Err(Error::invalid("step", "is over, or was never dispatched")),
        }
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.memory.setup.rank
    }

    /// What was set up.
    pub fn spec(&self) -> &ExchangeSpec {
        &self.geometry.spec
    }

    /// Reports what the device has seen so far, without waiting for it: a lost peer from then on,
    /// and a step that needed too many rounds once. Both leave NaN in that step's output.
    /// Only [`Self::synchronize`] learns of a failure in NCCL or RCCL.
    pub fn check(&mut self) -> Result<()> {
        self.failure()?;
        self.report.take_overflow(&self.geometry)
    }

    /// Waits for `stream`, and then [`Self::check`]s. Unlike [`Stream::synchronize`], it keeps the
    /// deadline over NCCL and RCCL too.
    pub fn synchronize(&mut self, stream: &Stream) -> Result<()> {
        self.admit(stream)?;
        if let Some(collective) = &self.collective {
            // After a failure the stream may never finish.
            self.failure()?;
            self.lost = collective.wait(stream, Phase::Returns).err();
            self.failure()?;
        }
        stream.synchronize()?;
        self.check()
    }

    /// Ends the exchange between steps. With peer memory, the other ranks then fail at once instead
    /// of at their deadlines.
    pub fn abandon(&mut self, stream: &Stream) -> Result<()> {
        self.admit(stream)?;
        self.give_up(
            stream,
            Error::PeerLost { peer: self.rank(), phase: Phase::Counts },
            Phase::Counts,
        );
        Ok(())
    }

    /// The rounds of the latest step that the device has planned.
    pub fn rounds(&self) -> usize {
        self.report.word(word::ROUNDS) as usize
    }

    /// The most rows that any rank has been sent in one step: the capacity that would have needed
    /// one round every time. With a masked layout it is the most for any expert.
    pub fn high_water(&self) -> usize {
        self.report.word(word::HIGH_WATER) as usize
    }

    /// How long this rank has waited for `peer` so far, over peer memory.
    pub fn waited_for(&self, peer: usize) -> Duration {
        let rate = self.workspace.stream().backend().ops.ticks_per_second();
        let ticks = self.report.word(peer.saturating_add(word::WAITS));
        Duration::from_secs_f64(ticks as f64 / rate as f64) + self.barrier.waited_for(peer)
    }

    fn failure(&self) -> Result<()> {
        self.process.check("exchange")?;
        self.lost.clone().map_or_else(|| self.report.failure(), Err)
    }

    fn admit(&self, stream: &Stream) -> Result<()> {
        self.process.check("exchange")?;
        stream.serves(self.workspace.stream().backend())?;
        stream.admit("exchange", self.workspace.stream().place())
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.barrier.leave();
        if !self.process.is_current() {
            std::mem::forget(self.collective.take());
        }
        let stream = self.workspace.stream();
        if let Some(collective) = self.collective.as_ref().filter(|_| stream.can_wait()) {
            let _ = collective.wait(stream, Phase::Returns);
        }
        let may_be_stuck =
            self.collective.as_ref().is_some_and(|collective| collective.may_be_stuck());
        // Work that may never end could still write our memory, and a leak is the lesser harm.
        if may_be_stuck || stream.wait_before_freeing().is_err() {
            [&mut self.workspace, &mut self.rows, &mut self.report.words]
                .into_iter()
                .for_each(Buffer::leak);
            std::mem::forget(std::mem::take(&mut self.holdings));
        }
    }
}
