//! Exchanges that cannot go on, and say why.

use std::time::Duration;

use moeity_core::{Endpoint, Error, ExchangeSpec, Phase, Result, Spec, Stream, Transport};

use crate::context::{Checked, Context, Stop, each, ensure, expect};
use crate::patiently;
use crate::ranks::{Rank, Setup, Trial, all_succeed, connect, connect_over, on_threads, streams};

fn setup(context: &Context, ranks: usize) -> Setup {
    Setup::new(context, Spec::new(6, 2), ranks, 4, 16)
}

fn run_all(ranks: &mut [Rank], trials: &mut [Trial]) -> Vec<Result<()>> {
    on_threads(ranks.iter_mut().zip(trials), |_, (rank, trial)| {
        trial.run(&mut rank.exchange, &mut || ())?;
        rank.exchange.synchronize(&rank.stream)
    })
}

/// Runs a step that needs few rounds, and checks it.
fn works(context: &Context, setup: &Setup, streams: &[Stream], ranks: &mut [Rank]) -> Checked {
    let batches = setup.step_of(&mut context.rng(), &vec![1; ranks.len()], |rank, _, slot| {
        (2 * rank + slot) as i64
    });
    let mut trials = setup.trials(context, streams, &batches)?;
    all_succeed(run_all(ranks, &mut trials))?;
    trials.iter_mut().try_for_each(Trial::verify)
}

fn is_all_nan(trial: &Trial) -> Checked {
    let output = trial.output()?.floats();
    ensure!(
        !output.is_empty() && output.iter().all(|x| x.is_nan()),
        "the output of a failed step is not NaN"
    );
    Ok(())
}

pub fn too_many_rounds(context: &Context) -> Checked {
    each(setup(context, 3).transports(), |&transport| {
        let setup =
            Setup { capacity: Some(5), max_rounds: Some(2), transport, ..setup(context, 3) };
        let (streams, skewed) =
            (streams(context, 3)?, setup.step_of(&mut context.rng(), &[4, 4, 3], |_, _, _| 1));
        let (mut ranks, mut trials) =
            (setup.connect(context, &streams)?, setup.trials(context, &streams, &skewed)?);
        if transport == Transport::Threads {
            trials[2].never_wait();
        }
        let refusal = Err(Error::TooManyRounds { needed: 5, allowed: 2, capacity: 11 });
        expect("the results", run_all(&mut ranks, &mut trials), vec![refusal; 3])?;
        if transport == Transport::Threads {
            is_all_nan(&trials[2])?;
        }
        works(context, &setup, &streams, &mut ranks)?;
        Setup { capacity: Some(11), ..setup }.check(context, &[skewed])
    })
}

pub fn batch_above_the_limit(context: &Context) -> Checked {
    let (setup, streams) = (setup(context, 2), streams(context, 2)?);
    let (mut ranks, larger) = (setup.connect(context, &streams)?, Setup { max_tokens: 5, ..setup });
    let batches = larger.step_of(&mut context.rng(), &[5, 0], |_, _, _| 0);
    let refused =
        larger.trials(context, &streams, &batches)?[0].run(&mut ranks[0].exchange, &mut || ());
    ensure!(
        matches!(refused, Err(Error::Limit { value: 5, limit: 4, .. })),
        "5 tokens gave {refused:?}"
    );
    works(context, &setup, &streams, &mut ranks)
}

/// Skips a trial in which a live rank missed the deadline, which says nothing of the silent one.
fn expect_loss(results: &[Result<()>], expected: &[Result<()>]) -> Checked {
    let is_unplanned = |(found, expected): (&Result<()>, &Result<()>)| {
        found != expected && matches!(found, Err(Error::PeerLost { .. }))
    };
    match expect("the results", results, expected) {
        Err(Stop::Failed { reason, .. }) if results.iter().zip(expected).any(is_unplanned) => {
            Err(Stop::Skipped(reason))
        }
        other => other,
    }
}

/// Repeats a trial that is skipped with longer deadlines, and fails if none is long enough.
fn until_on_time(trial: impl Fn(Duration) -> Checked) -> Checked {
    let ended = patiently(|deadline| match trial(deadline) {
        Err(Stop::Skipped(reason)) => Err(Stop::failed(reason)),
        other => Ok(other),
    });
    ended.flatten()
}

/// Takes rank 1 as far as the phase that it does not deliver, and returns the survivors' results.
/// They carry on to the end whatever they hear, as a graph would.
fn lose_rank(context: &Context, phase: Phase, deadline: Duration, says_so: bool) -> Checked {
    let (setup, streams) = (setup(context, 3), streams(context, 3)?);
    // Only rank 0 can miss a deadline, so rank 2 must hear of it from there.
    let mut ranks = connect(&streams, |rank| {
        setup.exchange().deadline(if rank == 0 { deadline } else { Duration::MAX })
    })?;
    let batches =
        setup.step_of(&mut context.rng(), &[4; 3], |_, token, slot| (token + slot) as i64);
    let mut trials = setup.trials(context, &streams, &batches)?;
    let results = on_threads(ranks.iter_mut().zip(&mut trials), |index, (rank, trial)| {
        let Rank { stream, exchange } = rank;
        if index == 1 && phase == Phase::Counts {
            return if says_so { exchange.abandon(stream) } else { Ok(()) };
        }
        let mut step = exchange.dispatch(stream, trial.inputs.dispatch()?)?;
        if index == 1 {
            let _unanswered = step.next_round()?;
            if !says_so {
                std::mem::forget(step);
            }
            return Ok(());
        }
        let _ = trial.rest.serve(&mut step, &mut || ());
        let _ = step.combine(trial.rest.sum()?);
        exchange.synchronize(stream)
    });
    // At low latency it is the rows that are missed, since the counts come with them.
    let is_missed = setup.low_latency && phase == Phase::Counts && !says_so;
    let lost = Err(Error::PeerLost { peer: 1, phase: if is_missed { Phase::Rows } else { phase } });
    expect_loss(&results, &[lost.clone(), Ok(()), lost.clone()])?;
    for index in [0, 2] {
        is_all_nan(&trials[index])?;
        expect("a later step", &trials[index].run(&mut ranks[index].exchange, &mut || ()), &lost)?;
    }
    ensure!(says_so || !ranks[0].exchange.waited_for(1).is_zero(), "no wait was recorded");
    ensure!(ranks[0].exchange.waited_for(0).is_zero(), "a rank waited for itself");

    let (survivors, streams) =
        (Setup { ranks: 2, ..setup }, [streams[0].clone(), streams[2].clone()]);
    works(context, &survivors, &streams, &mut survivors.connect(context, &streams)?)
}

/// Dispatch sends the first round at once, so only a second can go missing. At low latency that is
/// the second round's outputs.
fn lose_second_round(context: &Context, deadline: Duration) -> Checked {
    let (setup, streams) = (Setup { capacity: Some(4), ..setup(context, 2) }, streams(context, 2)?);
    let mut ranks = connect(&streams, |_| setup.exchange().deadline(deadline))?;
    let mut trials = setup.trials(
        context,
        &streams,
        &setup.step_of(&mut context.rng(), &[2; 2], |_, _, _| 0),
    )?;
    let results = on_threads(
        ranks.iter_mut().zip(&mut trials),
        |index, (Rank { stream, exchange }, trial)| {
            if index == 0 {
                return trial.run(exchange, &mut || ()).and_then(|()| exchange.synchronize(stream));
            }
            let mut step =
                std::mem::ManuallyDrop::new(exchange.dispatch(stream, trial.inputs.dispatch()?)?);
            step.next_round()?.map_or(Ok(()), |round| round.send_back())
        },
    );
    let phase = if setup.low_latency { Phase::Returns } else { Phase::Rows };
    expect_loss(&results, &[Err(Error::PeerLost { peer: 1, phase }), Ok(())])
}

pub fn silent_rank(context: &Context) -> Checked {
    let phases = [Phase::Counts, Phase::Rows, Phase::Returns];
    let lose = |&phase: &Phase| {
        until_on_time(|deadline| match phase {
            Phase::Rows => lose_second_round(context, deadline),
            _ => lose_rank(context, phase, deadline, false),
        })
    };
    match context.device.backend().info().backend {
        // On a card, one exchange's long wait would hold up the others.
        "cuda" | "rocm" => each(phases, lose),
        _ => on_threads(&phases, |_, phase| lose(phase)).into_iter().collect(),
    }
}

pub fn abandoned_step(context: &Context) -> Checked {
    each([Phase::Counts, Phase::Returns], |&phase| {
        until_on_time(|_| lose_rank(context, phase, Duration::from_secs(60), true))
    })
}

/// Nothing has run, so the exchange goes on.
pub fn failed_capture(context: &Context) -> Checked {
    if context.device.backend().info().is_host {
        return Err(Stop::Skipped("the CPU backends have no graphs".into()));
    }
    let (setup, streams) = (setup(context, 2), streams(context, 2)?);
    let mut ranks = setup.connect(context, &streams)?;
    let trials = setup.trials(
        context,
        &streams,
        &setup.step_of(&mut context.rng(), &[2; 2], |_, _, _| 0),
    )?;
    let (Rank { stream, exchange }, refusal) = (&mut ranks[0], Error::Experts("no kernel".into()));
    let work = || {
        let mut step = exchange.dispatch(stream, trials[0].inputs.dispatch()?)?;
        step.next_round().and(Err(refusal.clone()))
    };
    // SAFETY: no graph comes of it.
    expect("the capture", unsafe { stream.capture(work) }.err(), Some(refusal))?;
    works(context, &setup, &streams, &mut ranks)
}

pub fn mismatch(context: &Context) -> Checked {
    let (base, streams) = (setup(context, 2), streams(context, 2)?);
    let others: [(&str, ExchangeSpec); 7] = [
        ("hidden", Setup { hidden: 32, ..base }.exchange()),
        ("max_tokens", Setup { max_tokens: 5, ..base }.exchange()),
        ("top_k", Setup { spec: Spec::new(6, 3), ..base }.exchange()),
        ("capacity", base.exchange().capacity(3)),
        ("max_rounds", base.exchange().max_rounds(3)),
        ("by_token", base.exchange().by_token()),
        ("pre_reduced", base.exchange().pre_reduced()),
    ];
    each(others, |&(name, other)| {
        let specs = [base.exchange(), other];
        let endpoints =
            [Endpoint::new(&streams[0], &specs[0], 0)?, Endpoint::new(&streams[1], &other, 1)?];
        let addresses = endpoints.each_ref().map(|endpoint| endpoint.address().to_vec());
        let direct = endpoints.map(|endpoint| endpoint.connect(&addresses).err());
        let collective =
            connect_over(context, &streams, |rank| specs[rank].transport(Transport::Collective))?;
        for (index, error) in
            direct.into_iter().chain(collective.into_iter().map(Result::err)).enumerate()
        {
            let is_named = matches!(&error, Some(Error::Mismatch { peer, field, .. }) if *peer != index % 2 && field == name);
            ensure!(is_named, "rank {} got {error:?}", index % 2);
        }
        Ok(())
    })
}

/// The two protocols do not mix, and only one has collectives.
pub fn other_protocol(context: &Context) -> Checked {
    let (spec, streams) =
        (Setup { low_latency: false, ..setup(context, 2) }.exchange(), streams(context, 2)?);
    let error = connect(&streams, |rank| if rank == 0 { spec } else { spec.low_latency() }).err();
    let is_named =
        matches!(&error, Some(Error::Mismatch { peer: 1, field, .. }) if field == "low_latency");
    ensure!(is_named, "rank 0 got {error:?}");
    each([Transport::Collective, Transport::PaddedCollective], |&transport| {
        let size = spec.low_latency().transport(transport).size();
        ensure!(matches!(size, Err(Error::Invalid { argument: "low_latency", .. })), "{size:?}");
        Ok(())
    })
}

pub fn wrong_addresses(context: &Context) -> Checked {
    let (spec, streams) = (setup(context, 2).exchange(), streams(context, 2)?);
    let endpoint = |rank: usize| Endpoint::new(&streams[rank], &spec, rank);
    let (gone, rival, taken) = (endpoint(1)?.address().to_vec(), endpoint(0)?, endpoint(1)?);
    let pair = [rival.address().to_vec(), taken.address().to_vec()];
    let _connected = taken.connect(&pair)?;
    type Addresses = fn(Vec<u8>, &[Vec<u8>; 2], &[u8]) -> Vec<Vec<u8>>;
    let cases: [(&str, Addresses); 6] = [
        ("there are 2 ranks", |ours, _, _| vec![ours]),
        ("rank order", |ours, pair, _| vec![pair[1].clone(), ours]),
        ("lack our own", |_, pair, _| pair.to_vec()),
        ("no address at index 1", |ours, pair, _| vec![ours, pair[1][..100].to_vec()]),
        ("is gone", |ours, _, gone| vec![ours, gone.to_vec()]),
        ("connected to other ranks", |ours, pair, _| vec![ours, pair[1].clone()]),
    ];
    each(cases, |(cause, addresses)| {
        let ours = endpoint(0)?;
        let addresses = addresses(ours.address().to_vec(), &pair, &gone);
        let error =
            ours.connect(&addresses).err().map(|error| error.to_string()).unwrap_or_default();
        ensure!(error.contains(cause), "the error is `{error}`");
        Ok(())
    })
}
