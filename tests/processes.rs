//! A rank in another process that is killed or stopped in each phase.
#![cfg(target_os = "linux")]

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use moeity::backend::Cpu;
use moeity::{
    ADDRESS_BYTES, Buffer, DType, Dispatch, Endpoint, Error, Exchange, ExchangeSpec, Phase, Result,
    Spec, Stream, Transport,
};
use moeity_conformance::patiently;
use moeity_sim::{Lanes, Simulator};
use rustix::process::{Signal, getpid, kill_process};

const VICTIM: &str = "MOEITY_TEST_VICTIM";
const PHASES: [Phase; 3] = [Phase::Counts, Phase::Rows, Phase::Returns];
/// What is missed if a rank ends before each of those, where the rows come with the counts.
const LOW_LATENCY_PHASES: [Phase; 3] = [Phase::Rows, Phase::Returns, Phase::Returns];
const FIRST_LOW_LATENCY: usize = 12;
/// For a killed rank that a host waits for, which is noticed long before.
const LONG_DEADLINE: Duration = Duration::from_secs(120);

fn open(is_gpu: bool) -> Stream {
    let backend = if is_gpu {
        Simulator::new(Lanes::ThirtyTwo).backend()
    } else {
        Cpu::new().threads(1).backend().unwrap()
    };
    backend.stream().unwrap()
}

/// Every rank sends two tokens to expert 0, which takes two rounds.
fn spec(ranks: usize, case: usize) -> ExchangeSpec {
    let spec = ExchangeSpec::new(&Spec::new(6, 1), ranks, 2, 1, DType::F32);
    let spec = if case >= FIRST_LOW_LATENCY { spec.low_latency() } else { spec };
    spec.capacity(ranks).transport(Transport::Processes)
}

/// One step whose experts leave their rows as they are. `before` is told what is delivered next.
fn step(stream: &Stream, exchange: &mut Exchange, before: impl Fn(Phase)) -> Result<Vec<f32>> {
    let (values, ids) =
        (Buffer::from_slice(stream, &[2_f32, 3.0])?, Buffer::from_slice(stream, &[0_i32; 2])?);
    let (values, mut output) = (values.view(DType::F32, 2, 1)?, Buffer::new(stream, 8)?);
    before(Phase::Counts);
    let mut step =
        exchange.dispatch(stream, Dispatch::new(values, ids.view(DType::I32, 2, 1)?, values))?;
    while let Some(round) = step.next_round()? {
        before(Phase::Returns);
        round.send_back()?;
        before(Phase::Rows);
    }
    step.combine(output.view_mut(DType::F32, 2, 1)?)?;
    exchange.synchronize(stream)?;
    output.to_vec()
}

/// Rank 1 of three. It makes one whole step, and meets its end in the second.
fn be_the_victim(case: usize) {
    let (stream, mut addresses) = (open(case % 2 == 1), [0; 3 * ADDRESS_BYTES]);
    let endpoint = Endpoint::new(&stream, &spec(3, case), 1).unwrap();
    std::io::stderr().write_all(endpoint.address()).unwrap();
    std::io::stdin().read_exact(&mut addresses).unwrap();
    let mut exchange = endpoint.connect(addresses.as_chunks::<ADDRESS_BYTES>().0).unwrap();
    step(&stream, &mut exchange, |_| ()).unwrap();
    let signal = [Signal::KILL, Signal::STOP][case / 2 % 2];
    let _ = step(&stream, &mut exchange, |phase| {
        if phase == PHASES[case / 4 % 3] {
            kill_process(getpid(), signal).unwrap();
            // The signal may take a moment to reach this thread.
            thread::sleep(Duration::from_secs(3600));
        }
    });
}

/// The error is a loss other than the victim's, which a busy machine can cause.
fn survive(case: usize, deadline: Duration) -> Result<()> {
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args(["--exact", "survivors_name_the_lost_rank_and_carry_on"])
        .env(VICTIM, case.to_string());
    let mut victim =
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut theirs = vec![0; ADDRESS_BYTES];
    victim.stderr.as_mut().unwrap().read_exact(&mut theirs).unwrap();

    // Its memory has no name that could outlive it, and is its user's alone.
    let files = fs::read_dir(format!("/proc/{}/fd", victim.id()))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let shared: Vec<_> = files
        .filter(|file| {
            fs::read_link(file).is_ok_and(|to| to.as_os_str() == "/memfd:moeity (deleted)")
        })
        .collect();
    assert!(
        !shared.is_empty()
            && shared
                .iter()
                .all(|file| file.metadata().unwrap().permissions().mode() & 0o777 == 0o600)
    );

    let streams = [(); 2].map(|()| open(case % 2 == 1));
    let is_noticed = case.is_multiple_of(4);
    let impatient = spec(3, case).deadline(if is_noticed { LONG_DEADLINE } else { deadline });
    let [first, last] =
        [0, 1].map(|index| Endpoint::new(&streams[index], &impatient, 2 * index).unwrap());
    let addresses = [first.address().to_vec(), theirs, last.address().to_vec()];
    victim.stdin.as_mut().unwrap().write_all(&addresses.concat()).unwrap();
    let exchanges = [first, last].map(|endpoint| endpoint.connect(&addresses).unwrap());

    let fresh = [0, 1].map(|rank| Endpoint::new(&streams[rank], &spec(2, case), rank).unwrap());
    let addresses = &fresh.each_ref().map(|endpoint| endpoint.address().to_vec());
    let results = thread::scope(|scope| {
        let ranks =
            streams.iter().zip(exchanges).zip(fresh).map(|((stream, mut exchange), fresh)| {
                scope.spawn(move || {
                    let [whole, lost] = [(); 2].map(|()| step(stream, &mut exchange, |_| ()));
                    assert!(
                        !is_noticed || exchange.waited_for(1) < LONG_DEADLINE / 2,
                        "case {case}"
                    );
                    drop(exchange);
                    [
                        whole,
                        lost,
                        fresh
                            .connect(addresses)
                            .and_then(|mut fresh| step(stream, &mut fresh, |_| ())),
                    ]
                })
            });
        Vec::from_iter(ranks).into_iter().map(|rank| rank.join()).collect::<Vec<_>>()
    });
    victim.kill().unwrap();
    victim.wait().unwrap();
    for results in results {
        let phases = if case >= FIRST_LOW_LATENCY { LOW_LATENCY_PHASES } else { PHASES };
        let lost = Err(Error::PeerLost { peer: 1, phase: phases[case / 4 % 3] });
        let expected = [Ok(vec![4.0, 9.0]), lost, Ok(vec![4.0, 9.0])];
        for (found, expected) in results.unwrap().into_iter().zip(expected) {
            if found != expected && matches!(found, Err(Error::PeerLost { .. })) {
                return found.map(drop);
            }
            assert_eq!(found, expected, "case {case}");
        }
    }
    Ok(())
}

#[test]
fn a_rank_that_cannot_connect_is_named_to_the_others() {
    let (stream, mut failure) = (open(false), Vec::new());
    let keep = |ours: &[u8]| {
        failure = ours.to_vec();
        Ok::<_, Error>(Vec::new())
    };
    let cause = Exchange::connect(&stream, &spec(2, 0), 2, keep).unwrap_err().to_string();
    let gather = |ours: &[u8]| Ok::<_, Error>(vec![ours.to_vec(), failure.clone()]);
    let error = Exchange::connect(&stream, &spec(2, 0), 0, gather).unwrap_err();
    assert!(matches!(error, Error::PeerFailed { peer: 1, reason } if reason == cause));
}

#[test]
fn survivors_name_the_lost_rank_and_carry_on() {
    match env::var(VICTIM) {
        Ok(case) => be_the_victim(case.parse().unwrap()),
        // The CPU and the simulator, killed and stopped, in three phases of two protocols.
        Err(_) => {
            let check = |case| assert_eq!(patiently(|it| survive(case, it)), Ok(()), "case {case}");
            thread::scope(|scope| {
                (0..2 * FIRST_LOW_LATENCY).for_each(|case| _ = scope.spawn(move || check(case)))
            })
        }
    }
}
