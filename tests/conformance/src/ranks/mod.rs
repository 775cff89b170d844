//! Running an exchange on all its ranks, and holding it to an oracle that shares no code with it.

pub mod channels;
mod layers;
mod oracle;
mod picture;
mod setup;
mod trial;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

pub use layers::Layers;
use moeity_core::{Backend, Endpoint, Exchange, ExchangeSpec, Result, Stream, Transport};
pub use setup::{Batch, Form, Payload, Setup};
pub use trial::Trial;

use crate::context::{Checked, Context, Stop, expect};

/// One rank of an exchange.
pub struct Rank {
    pub stream: Stream,
    pub exchange: Exchange,
}

/// Runs `work` for each item on a thread of its own, and returns all results.
pub fn on_threads<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(usize, T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let work = &work;
        let spawn = |(index, item)| scope.spawn(move || work(index, item));
        let threads: Vec<_> = items.into_iter().enumerate().map(spawn).collect();
        threads
            .into_iter()
            .map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

/// The first error that is not merely the echo of another rank's.
pub fn all_succeed(results: Vec<Result<()>>) -> Checked {
    let errors = results.into_iter().filter_map(Result::err);
    let cause = errors.min_by_key(|error| matches!(error, moeity_core::Error::PeerLost { .. }));
    cause.map_or(Ok(()), |error| Err(error.into()))
}

pub fn streams(context: &Context, ranks: usize) -> Result<Vec<Stream>> {
    (0..ranks).map(|rank| context.target.open(rank)?.stream()).collect()
}

/// Whether each rank has a device of its own. They take the devices in turn.
fn are_apart(streams: &[Stream]) -> bool {
    let ordinal = |stream: &Stream| stream.backend().info().ordinal;
    streams[1..].iter().all(|stream| ordinal(stream) != ordinal(&streams[0]))
}

/// Connects over peer memory, with each rank's own spec.
pub fn connect(streams: &[Stream], spec: impl Fn(usize) -> ExchangeSpec) -> Result<Vec<Rank>> {
    let endpoints =
        streams.iter().enumerate().map(|(rank, stream)| Endpoint::new(stream, &spec(rank), rank));
    let endpoints = endpoints.collect::<Result<Vec<_>>>()?;
    let addresses: Vec<_> = endpoints.iter().map(|endpoint| endpoint.address().to_vec()).collect();
    let join = |(endpoint, stream): (Endpoint, &Stream)| {
        Ok(Rank { stream: stream.clone(), exchange: endpoint.connect(&addresses)? })
    };
    endpoints.into_iter().zip(streams).map(join).collect()
}

/// Connects over a collective, with each rank's own spec.
pub fn connect_over(
    context: &Context,
    streams: &[Stream],
    spec: impl Fn(usize) -> ExchangeSpec + Sync,
) -> Result<Vec<Result<Rank>>> {
    let backends: Vec<Backend> = streams.iter().map(|stream| stream.backend().clone()).collect();
    let group = match &context.target.group {
        Some(group) if are_apart(streams) => group(&backends)?,
        _ => channels::group(streams.len()),
    };
    Ok(on_threads(streams, |rank, stream| {
        Ok(Rank {
            stream: stream.clone(),
            exchange: Exchange::over(stream, &spec(rank), &group[rank])?,
        })
    }))
}

impl Setup {
    pub fn connect(&self, context: &Context, streams: &[Stream]) -> Result<Vec<Rank>> {
        match self.transport {
            Transport::Threads | Transport::Processes => connect(streams, |_| self.exchange()),
            _ => connect_over(context, streams, |_| self.exchange())?.into_iter().collect(),
        }
    }

    /// Runs `steps`, each a batch for every rank, on one exchange. Ranks drift apart between them,
    /// and some ask the device for the rounds while others queue the most there can be.
    pub fn check(&self, context: &Context, steps: &[Vec<Batch>]) -> Checked {
        let expected: Vec<_> = steps
            .iter()
            .enumerate()
            .map(|(step, batches)| oracle::expect(context, self, step, batches))
            .collect::<Checked<_>>()?;
        let most_rounds = expected.iter().map(|step| step.rounds).max().unwrap_or(1);
        let is_bounded = self.transport != Transport::Collective
            && (self.seed.is_multiple_of(2) || context.device.graphs);
        let limit = if self.transport == Transport::PaddedCollective {
            1
        } else {
            most_rounds + self.seed as usize / 2 % 2
        };
        let setup = Setup { max_rounds: is_bounded.then_some(limit), ..*self };

        let streams = streams(context, self.ranks)?;
        let mut ranks = setup.connect(context, &streams)?;
        // Graphs on one card may share a hardware queue, and our channels cannot be captured.
        let can_capture = context.device.graphs
            && are_apart(&streams)
            && (matches!(self.transport, Transport::Threads | Transport::Processes)
                || context.target.group.is_some());
        let (mut tables, mut all) = (Vec::new(), Vec::new());
        for (index, rank) in ranks.iter_mut().enumerate() {
            let (mut trials, may_wait) = (Vec::new(), !is_bounded || index % 3 == 1);
            tables.push(Arc::new(Layers::new(self, &rank.stream, &rank.exchange)?));
            for (batches, step) in steps.iter().zip(&expected) {
                let mut trial = Trial::new(
                    &rank.stream,
                    &setup,
                    &batches[index],
                    &step.ranks[index],
                    may_wait,
                )?;
                trial.inputs.layers = (tables[index].clone(), trials.len());
                if can_capture && !may_wait {
                    // SAFETY: the trial replays before it and the ranks are dropped, one at a time.
                    unsafe { trial.capture(&mut rank.exchange) }?;
                }
                trial.upload()?;
                trials.push(trial);
            }
            all.push(trials);
        }

        let results = on_threads(ranks.iter_mut().zip(&mut all), |index, (rank, trials)| {
            let mut rng = fastrand::Rng::with_seed(self.seed + index as u64);
            let mut dawdle = || {
                thread::sleep(Duration::from_micros(if rng.u8(..8) == 0 {
                    rng.u64(..500)
                } else {
                    0
                }))
            };
            let done =
                trials.iter_mut().try_for_each(|trial| trial.run(&mut rank.exchange, &mut dawdle));
            done.and_then(|()| rank.exchange.synchronize(&rank.stream))
                .inspect_err(|_| _ = rank.exchange.abandon(&rank.stream))
        });
        all_succeed(results)?;

        let peak = expected.iter().map(|step| step.peak).max().unwrap_or(0);
        for (index, (rank, trials)) in ranks.iter().zip(&mut all).enumerate() {
            for (step, trial) in trials.iter_mut().enumerate() {
                trial
                    .verify()
                    .map_err(|stop: Stop| stop.on(format_args!("rank {index}, step {step}")))?;
            }
            expect("the high-water mark", rank.exchange.high_water(), peak)?;
            expect(
                "the last step's rounds",
                Some(rank.exchange.rounds()),
                expected.last().map(|step| step.rounds),
            )?;
        }
        drop(all);
        tables.iter_mut().enumerate().try_for_each(|(rank, layers)| {
            let layers = Arc::get_mut(layers)
                .ok_or_else(|| Stop::failed("a trial has outlived its step"))?;
            layers.verify(self, rank, steps)
        })
    }

    /// One eager trial for each rank.
    pub fn trials(
        &self,
        context: &Context,
        streams: &[Stream],
        batches: &[Batch],
    ) -> Checked<Vec<Trial>> {
        let step = oracle::expect(context, self, 0, batches)?;
        let trial = |rank: usize| {
            let mut trial =
                Trial::new(&streams[rank], self, &batches[rank], &step.ranks[rank], true)?;
            trial.upload()?;
            Ok(trial)
        };
        (0..self.ranks).map(trial).collect()
    }
}
