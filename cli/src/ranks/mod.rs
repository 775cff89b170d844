//! Starting ranks as threads or processes, connecting them, and collecting what they return.

mod link;
#[cfg(feature = "mpi")]
mod mpi;
mod processes;

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use clap::ValueEnum;
use link::{Link, Message};
pub use link::{pack, unpack};
use moeity::collective::{NcclId, nccl};
use moeity::limits::MAX_RANKS;
use moeity::{Backend, Communicator, Exchange, ExchangeSpec, Layer, Stream, Transport};

use crate::backend::BackendArgs;
use crate::failure::{Failure, Result};
use crate::text::counted;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum TransportName {
    /// Ranks are threads of this process, and write to each other's memory
    Threads,
    /// Ranks are processes that this command starts, and write to each other's memory
    Processes,
    /// Ranks are processes that mpirun starts; needs the cargo feature `mpi`
    Mpi,
    /// Ranks are threads with a GPU each, and communicate through NCCL or RCCL
    Nccl,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct RankArgs {
    /// The number of ranks (parallel workers) that the tokens and the experts are spread over
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    ranks: Option<u16>,
    /// How the ranks are started and how they communicate
    #[arg(long, value_enum, value_name = "NAME", default_value = "threads")]
    pub transport: TransportName,
    /// The most rows (copies of tokens) that a rank can receive at once; a larger batch takes
    /// several rounds
    #[arg(long, value_name = "ROWS", value_parser = clap::value_parser!(u64).range(1..))]
    pub capacity: Option<u64>,
    /// Fail if a batch needs more than N rounds [default: no limit]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub max_rounds: Option<u64>,
    /// Use the low-latency protocol, meant for decoding: a rank sends its tokens without first
    /// exchanging counts
    #[arg(long)]
    pub low_latency: bool,
    /// Fail after waiting this long for another rank
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    deadline: Duration,
    #[command(flatten)]
    pub backend: BackendArgs,
    /// Be this rank of the command that started this process
    #[arg(long, hide = true)]
    as_rank: Option<usize>,
}

fn seconds(text: &str) -> Result<Duration, String> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|it| !it.is_zero()).ok_or_else(|| "it must be a positive number".into())
}

/// What a rank's work is given.
pub struct Rank<'a> {
    pub index: usize,
    pub count: usize,
    pub backend: Backend,
    args: &'a RankArgs,
    channel: HostChannel<'a>,
}

enum HostChannel<'a> {
    Link(&'a mut dyn Link),
    #[cfg_attr(not(feature = "mpi"), expect(dead_code, reason = "only MPI starts with one"))]
    Group(&'a Communicator),
}

/// One rank's work, which returns bytes for the report.
pub type Work<'a> = &'a (dyn Fn(Rank<'_>) -> Result<Vec<u8>> + Sync);

impl Rank<'_> {
    /// Whether the flags ask for nothing that only an exchange has.
    pub fn is_alone(&self) -> bool {
        let RankArgs { transport, capacity, max_rounds, low_latency, .. } = *self.args;
        self.count == 1
            && !low_latency
            && transport == TransportName::Threads
            && capacity.or(max_rounds).is_none()
    }

    /// The longest that it is safe to wait for the stream, if its kernels have no deadline.
    pub fn patience(&self) -> Option<Duration> {
        (self.args.transport == TransportName::Nccl).then_some(self.args.deadline)
    }

    /// Joins the other ranks, with the settings of the flags.
    pub fn connect(&mut self, stream: &Stream, spec: ExchangeSpec) -> Result<Exchange> {
        let args = self.args;
        let spec = args.capacity.into_iter().fold(spec, |spec, rows| spec.capacity(rows as usize));
        let spec =
            args.max_rounds.into_iter().fold(spec, |spec, most| spec.max_rounds(most as usize));
        let spec = if args.low_latency { spec.low_latency() } else { spec }.deadline(args.deadline);
        let collective = spec.transport(Transport::Collective);
        Ok(match &mut self.channel {
            HostChannel::Group(group) => Exchange::over(stream, &collective, group)?,
            HostChannel::Link(link) if args.transport == TransportName::Nccl => {
                let ours = (self.index == 0).then(|| NcclId::new(&self.backend)).transpose()?;
                let ids = link.all_gather(ours.map_or(vec![], |id| id.0.into()))?;
                let id = NcclId(ids[0][..].try_into().map_err(Failure::other)?);
                Exchange::over(
                    stream,
                    &collective,
                    &nccl(&self.backend, &id, self.index, self.count)?,
                )?
            }
            HostChannel::Link(link) => {
                let is_apart = args.transport == TransportName::Processes;
                let spec = spec.transport(if is_apart {
                    Transport::Processes
                } else {
                    Transport::Threads
                });
                let all_gather = |ours: &[u8]| link.all_gather(ours.into()).map(|all| all.to_vec());
                Exchange::connect(stream, &spec, self.index, all_gather)?
            }
        })
    }

    /// Adds up all ranks' values.
    pub fn sum(&mut self, stream: &Stream, ours: &[u64]) -> Result<Vec<u64>> {
        let bytes: Vec<_> = ours.iter().flat_map(|value| value.to_le_bytes()).collect();
        let all = match &mut self.channel {
            HostChannel::Link(link) => link.all_gather(bytes)?.concat(),
            HostChannel::Group(group) => group.all_gather(stream, &bytes, self.args.deadline)?,
        };
        let mut sums = vec![0; ours.len()];
        for (index, &value) in all.as_chunks().0.iter().enumerate() {
            sums[index % ours.len()] += u64::from_le_bytes(value);
        }
        Ok(sums)
    }

    /// Sends each rank its message, and returns the one from each rank.
    pub fn all_to_all(&mut self, stream: &Stream, mut ours: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let link = match &mut self.channel {
            HostChannel::Link(link) => link,
            HostChannel::Group(group) => {
                return Ok(group.all_to_all(stream, &ours, self.args.deadline)?);
            }
        };
        // A link gives every rank all messages, so one that is for everyone goes only once.
        if ours.iter().all(|message| *message == ours[0]) {
            ours.truncate(1);
        }
        let all = link.all_gather(pack(ours.iter().map(Vec::as_slice)))?;
        let for_us = |packed: &Vec<u8>| {
            let messages = unpack(packed);
            messages.get(self.index).or(messages.first()).map_or(vec![], |it| it.to_vec())
        };
        Ok(all.iter().map(for_us).collect())
    }

    /// Waits until every rank is set up. A failure so far then stops all, with no deadline to pass.
    ///
    /// It must come between allocating or freeing on a GPU and the next step. Those calls can wait
    /// for a peer's card, which would be waiting for our step.
    pub fn start_together(&mut self) -> Result<()> {
        match &mut self.channel {
            HostChannel::Link(link) => link.all_gather(vec![]).map(drop),
            HostChannel::Group(_) => Ok(()),
        }
    }
}

/// Waits for a step that has been queued, and reports what the device made of it. If the step has
/// failed here, the other ranks are told.
pub fn settle(
    stream: &Stream,
    layer: &mut Layer,
    queued: moeity::Result<()>,
) -> moeity::Result<()> {
    let Some(exchange) = layer.exchange() else { return queued };
    match queued.and_then(|()| exchange.synchronize(stream)) {
        // Every rank has that one already.
        done @ (Ok(()) | Err(moeity::Error::TooManyRounds { .. })) => done,
        failed => failed.inspect_err(|_| _ = exchange.abandon(stream)),
    }
}

impl RankArgs {
    /// Threads over peer memory, for a command that has no flags for ranks.
    pub fn threads(backend: BackendArgs) -> Self {
        Self {
            ranks: None,
            transport: TransportName::Threads,
            low_latency: false,
            capacity: None,
            max_rounds: None,
            deadline: Duration::from_secs(60),
            backend,
            as_rank: None,
        }
    }

    /// Whether the ranks will compute on a CPU backend.
    pub fn run_on_host(&self) -> Result<bool> {
        Ok(self.transport == TransportName::Mpi || self.backend.open()?.info().is_host)
    }

    /// Whether another process of ours has started this one.
    pub fn is_child(&self) -> bool {
        self.as_rank.is_some()
    }

    /// Whether the flags ask for exactly one rank.
    pub fn is_one_rank(&self) -> bool {
        self.ranks == Some(1)
    }

    /// The most ranks that may run. Only MPI knows how many it has started.
    pub fn most(&self, default_ranks: usize) -> usize {
        let is_mpi = self.transport == TransportName::Mpi;
        self.ranks.map_or(if is_mpi { MAX_RANKS } else { default_ranks }, usize::from)
    }

    /// Runs `work` on every rank. One process gets all their results; the others get `None`.
    pub fn launch(&self, default_ranks: usize, work: Work<'_>) -> Result<Option<Vec<Vec<u8>>>> {
        let count = self.ranks.map_or(default_ranks, usize::from);
        match (self.transport, self.as_rank) {
            (TransportName::Processes, Some(index)) => {
                processes::serve(|link| self.run(index, count, link, work))
            }
            (TransportName::Processes, None) => {
                processes::launch(count, self.deadline.saturating_add(link::START_UP)).map(Some)
            }
            #[cfg(feature = "mpi")]
            (TransportName::Mpi, _) => mpi::run(self, work),
            #[cfg(not(feature = "mpi"))]
            (TransportName::Mpi, _) => {
                Err(Failure::usage("--transport mpi needs a build with the cargo feature `mpi`"))
            }
            (TransportName::Nccl, _) => {
                self.check_gpus(count).and_then(|()| self.on_threads(count, work)).map(Some)
            }
            _ => self.on_threads(count, work).map(Some),
        }
    }

    fn check_gpus(&self, ranks: usize) -> Result<()> {
        match self.backend.like(&self.backend.open()?).gpus()? {
            Some(gpus) if gpus >= ranks => Ok(()),
            gpus => Err(Failure::usage(format!(
                "--transport nccl needs a GPU for each of {}, but the backend has {}",
                counted(ranks, "rank"),
                gpus.unwrap_or(0)
            ))),
        }
    }

    fn run(
        &self,
        index: usize,
        count: usize,
        link: &mut dyn Link,
        work: Work<'_>,
    ) -> Result<Vec<u8>> {
        let backend = self.backend.open_rank(index, count)?;
        work(Rank { index, count, backend, args: self, channel: HostChannel::Link(link) })
    }

    fn on_threads(&self, count: usize, work: Work<'_>) -> Result<Vec<Vec<u8>>> {
        thread::scope(|scope| {
            let (events, inbox) = mpsc::channel();
            let mut replies = Vec::new();
            for index in 0..count {
                let (reply, mut link) = link::local(index, events.clone());
                let rank = move || {
                    let result = self.run(index, count, &mut link, work);
                    link.send(Message::Done(result));
                };
                let started = thread::Builder::new().spawn_scoped(scope, rank);
                started.map_err(|error| {
                    Failure::other(format!("cannot start rank {index}: {error}"))
                })?;
                replies.push(reply);
            }
            drop(events);
            // A thread cannot be stopped, and every failure of one is reported.
            link::coordinate(count, Duration::MAX, &inbox, move |all| {
                replies.iter().for_each(|reply| _ = reply.send(all.clone()))
            })
        })
    }
}
