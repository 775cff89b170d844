//! Setting an exchange up in one call, which first tries the links between the GPUs.
//!
//! A driver may grant peer access and still lose what a peer writes: some answer a request for
//! uncached memory with cached memory, and some PCIe paths need a flush that only RCCL does. So a
//! small exchange runs first, with the real kernels, and its rows are compared.

use super::{ADDRESS_BYTES, Dispatch, Endpoint, Exchange, ExchangeSpec};
use crate::DType::{F32, I32};
use crate::{Buffer, Error, Result, Spec, Stream};

/// Each row spans several cache lines and pages.
const COLUMNS: usize = 2048;
/// By the third step every word has been read before, so a stale cache has something to show.
const STEPS: usize = 3;
/// Starts a message that holds a failure. No address starts so.
const FAILED: u8 = b'!';

impl Exchange {
    /// Sets up one rank of an exchange over peer memory. All ranks call this together.
    ///
    /// `all_gather` takes [`ADDRESS_BYTES`] bytes, and returns every rank's in rank order. On GPUs
    /// the ranks first send rows and flags to each other, and refuse a link that loses any. If one
    /// rank fails, the others return [`Error::PeerFailed`].
    pub fn connect<E: From<Error>>(
        stream: &Stream,
        spec: &ExchangeSpec,
        rank: usize,
        mut all_gather: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>, E>,
    ) -> Result<Self, E> {
        Self::try_links(stream, spec, rank, &mut all_gather)?;
        Ranks(all_gather).connect(stream, spec, rank)
    }

    /// For bindings that connect an [`Endpoint`] themselves: the trial that [`Self::connect`] makes.
    #[doc(hidden)]
    pub fn try_links<E: From<Error>>(
        stream: &Stream,
        spec: &ExchangeSpec,
        rank: usize,
        all_gather: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>, E>,
    ) -> Result<(), E> {
        if stream.backend().info().is_host {
            return Ok(());
        }
        let mut ranks = Ranks(all_gather);
        let probe = ranks.agree(Probe::new(stream, spec, rank))?;
        if spec.ranks > 1 {
            let mut exchange = ranks.connect(stream, &probe.spec, rank)?;
            ranks.agree(probe.run(&mut exchange))?;
        }
        Ok(())
    }
}

struct Ranks<G>(G);

impl<E: From<Error>, G: FnMut(&[u8]) -> Result<Vec<Vec<u8>>, E>> Ranks<G> {
    fn connect(
        &mut self,
        stream: &Stream,
        spec: &ExchangeSpec,
        rank: usize,
    ) -> Result<Exchange, E> {
        let made = Endpoint::new(stream, spec, rank);
        let (endpoint, addresses) = self.share(made, |endpoint| endpoint.address().into())?;
        self.agree(endpoint.connect(&addresses))
    }

    /// Waits for all ranks, and fails if any has.
    fn agree<T>(&mut self, ours: Result<T>) -> Result<T, E> {
        Ok(self.share(ours, |_| Vec::new())?.0)
    }

    fn share<T>(
        &mut self,
        ours: Result<T>,
        message: impl Fn(&T) -> Vec<u8>,
    ) -> Result<(T, Vec<Vec<u8>>), E> {
        let failure = |error: &Error| [&[FAILED], error.to_string().as_bytes()].concat();
        let mut message = ours.as_ref().map_or_else(failure, message);
        message.resize(ADDRESS_BYTES, 0);
        let all = (self.0)(&message);
        let (ours, all) = (ours?, all?);
        for (peer, theirs) in all.iter().enumerate() {
            if let [FAILED, reason @ ..] = &theirs[..] {
                let reason = String::from_utf8_lossy(reason).trim_end_matches('\0').to_owned();
                return Err(Error::PeerFailed { peer, reason }.into());
            }
        }
        Ok((ours, all))
    }
}

/// A token for each rank, which sends it back as it came.
struct Probe {
    spec: ExchangeSpec,
    rows: Buffer,
    ids: Buffer,
    weights: Buffer,
    output: Buffer,
}

impl Probe {
    fn new(stream: &Stream, real: &ExchangeSpec, rank: usize) -> Result<Self> {
        real.size()?;
        crate::limits::at_most("the rank", rank, real.ranks - 1)?;
        let (ranks, bytes) = (real.ranks, 4 * real.ranks * COLUMNS);
        let spec = ExchangeSpec::new(&Spec::new(ranks, 1), ranks, ranks, COLUMNS, F32);
        Ok(Self {
            spec: spec
                .capacity(ranks)
                .max_rounds(1)
                .transport(real.transport)
                .deadline(real.deadline),
            rows: Buffer::new(stream, bytes)?,
            ids: Buffer::from_slice(stream, &Vec::from_iter(0..ranks as i32))?,
            weights: Buffer::from_slice(stream, &vec![1_f32; ranks])?,
            output: Buffer::new(stream, bytes)?,
        })
    }

    fn run(mut self, exchange: &mut Exchange) -> Result<()> {
        let (rank, ranks) = (exchange.rank(), self.spec.ranks);
        let refuse = |what, peer| {
            let reason = format!(
                "is peer memory, but {what} between ranks {rank} and {peer} were lost; \
                 use the collective transport (Transport::Collective), over NCCL or RCCL"
            );
            Error::invalid("transport", reason)
        };
        // A rank that has seen a loss goes on, since the others wait for its steps.
        let mut lossy = None;
        for step in 0..STEPS {
            let value = |index| ((index * STEPS + step) * 31 + rank) as f32;
            let sent = Vec::from_iter((0..ranks * COLUMNS).map(|index| value(index % 65_521)));
            let returned = self.echo(exchange, &sent).map_err(|error| match error {
                Error::PeerLost { peer, .. } => refuse("flags", peer),
                error => error,
            })?;
            let wrong = sent.iter().zip(&returned).position(|(sent, returned)| sent != returned);
            lossy = lossy.or(wrong.map(|index| index / COLUMNS));
        }
        lossy.map_or(Ok(()), |peer| Err(refuse("rows", peer)))
    }

    fn echo(&mut self, exchange: &mut Exchange, sent: &[f32]) -> Result<Vec<f32>> {
        let (stream, ranks) = (self.rows.stream().clone(), self.spec.ranks);
        stream.write(self.rows.view_mut(F32, ranks, COLUMNS)?, sent)?;
        let (ids, weights) = (self.ids.view(I32, ranks, 1)?, self.weights.view(F32, ranks, 1)?);
        let tokens = Dispatch::new(self.rows.view(F32, ranks, COLUMNS)?, ids, weights);
        let mut step = exchange.dispatch(&stream, tokens)?;
        while let Some(round) = step.next_round()? {
            round.send_back()?;
        }
        step.combine(self.output.view_mut(F32, ranks, COLUMNS)?)?;
        exchange.synchronize(&stream)?;
        self.output.to_vec()
    }
}
