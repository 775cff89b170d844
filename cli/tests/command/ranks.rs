//! Capacities, transports, and ranks that die.

use crate::run::run;
use crate::support::*;

#[test]
fn the_bytes_do_not_depend_on_the_capacity_or_the_transport() {
    let sandbox = Sandbox::new();
    let transports =
        if cfg!(target_os = "linux") { &["threads", "processes"][..] } else { &["threads"] };
    for backend in BACKENDS {
        let call = || run(&sandbox, "deepseek_v3").flag("--backend", backend);
        let expected = call().succeeds().bytes;
        for (transport, flags) in transports.iter().flat_map(|it| {
            [
                "--ranks 3 --capacity 1",
                "--ranks 12 --capacity 9 --steps 2",
                "--ranks 1",
                "--ranks 3 --capacity 2 --low-latency",
            ]
            .map(|flags| (it, flags))
        }) {
            assert!(
                call().flag("--transport", transport).words(flags).succeeds().bytes == expected,
                "{backend} {transport} {flags}"
            );
        }
    }
}

#[test]
fn too_many_rounds_gives_the_least_capacity_that_serves() {
    let sandbox = Sandbox::new();
    let call = |capacity: usize| {
        sandbox.moeity(&format!("run --output out/result --max-rounds 3 --capacity {capacity}"))
    };
    call(100).fails(1, &["needs 11 rounds", "a capacity of 350 rows"]);
    call(349).fails(1, &["needs 4 rounds", "a capacity of 350 rows"]);
    assert_eq!(call(350).words("--json").succeeds().json()["rounds"], 3);
}

#[test]
fn a_short_soak_finds_no_mismatch() {
    let sandbox = Sandbox::new();
    for flags in [
        "--backend cpu --steps 2000",
        "--backend sim64 --steps 60 --ranks 3",
        "--backend cpu --steps 2000 --low-latency",
        "--backend sim32 --steps 60 --ranks 3 --low-latency",
    ] {
        let report = sandbox.moeity("soak --json").words(flags).succeeds().json();
        assert!(report["rounds"].as_u64() > report["steps"].as_u64(), "{report}");
    }
}

#[test]
fn a_soak_does_not_take_its_warm_up_for_a_leak() {
    let soak = |flags| Sandbox::new().moeity("soak --backend cpu --json").words(flags).succeeds();
    assert!(soak("--steps 20 --ranks 100").json()["growth_bytes"].is_null());
    assert_eq!(soak("--steps 101").json()["growth_bytes"].is_u64(), cfg!(target_os = "linux"));
}

#[cfg(target_os = "linux")]
mod processes {
    use std::process::{Child, Stdio};
    use std::time::Duration;
    use std::{fs, thread};

    use moeity_conformance::patiently;
    use rustix::process::{Pid, Signal, kill_process};

    use super::*;

    fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
        // It counts its naps, which a busy machine lengthens along with the ranks' work.
        let nap = |_| {
            thread::sleep(Duration::from_millis(10));
            attempt()
        };
        (0..12_000).find_map(nap).expect(what)
    }

    /// The state and the parent of a process.
    fn status(pid: u32) -> Option<(String, u32)> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        Some((fields.next()?.into(), fields.next()?.parse().ok()?))
    }

    /// An endless run, and its ranks once they are well into their steps. It may end before.
    fn start(sandbox: &Sandbox, deadline: Duration) -> (Child, Option<[u32; 3]>) {
        let mut call = run(sandbox, "mixtral")
            .words("--backend cpu --transport processes --ranks 3 --steps 1000000000")
            .flag("--deadline", deadline.as_secs().to_string());
        let parent = call.command.stderr(Stdio::piped()).spawn().unwrap();
        let file = |pid: u32, name: &str| {
            fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default()
        };
        let is_running = |pid| {
            // User and system time, in hundredths of a second.
            let stat = file(pid, "stat");
            let ticks =
                stat.split(' ').skip(13).take(2).filter_map(|ticks| ticks.parse::<u64>().ok());
            file(pid, "maps").matches("memfd:moeity").count() == 3 && ticks.sum::<u64>() > 30
        };
        let rank = |rank: usize| {
            let pids = fs::read_dir("/proc")
                .unwrap()
                .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
            let mut children =
                pids.filter(|&pid| status(pid).is_some_and(|it| it.1 == parent.id()));
            children.find(|&pid| {
                file(pid, "cmdline").contains(&format!("--as-rank={rank}")) && is_running(pid)
            })
        };
        let ranks = eventually("a rank did not start", || match status(parent.id())?.0.as_str() {
            "Z" => Some(None),
            _ => Some(Some([rank(0)?, rank(1)?, rank(2)?])),
        });
        (parent, ranks)
    }

    fn signal(pid: u32, signal: Signal) {
        kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
    }

    fn assert_gone(ranks: [u32; 3]) {
        eventually("a rank is left behind", || {
            ranks.iter().all(|&pid| status(pid).is_none_or(|it| it.0 == "Z")).then_some(())
        });
    }

    #[test]
    fn a_killed_command_leaves_no_rank_behind_not_even_a_stopped_one() {
        let sandbox = Sandbox::new();
        let (mut parent, ranks) = start(&sandbox, Duration::from_secs(3600));
        let ranks = ranks.expect("the run goes on");
        signal(ranks[1], Signal::STOP);
        parent.kill().unwrap();
        parent.wait().unwrap();
        assert_gone(ranks);
    }

    #[test]
    fn a_killed_or_stopped_rank_is_named() {
        for fate in [Signal::KILL, Signal::STOP] {
            let sandbox = Sandbox::new();
            let attempt = |deadline| {
                let (parent, ranks) = start(&sandbox, deadline);
                // A live rank that misses the deadline ends the run, even before the signal.
                let pid = |ranks: [u32; 3]| Pid::from_raw(ranks[1] as i32).unwrap();
                let ranks = ranks.filter(|&ranks| kill_process(pid(ranks), fate).is_ok());
                let ended = parent.wait_with_output().unwrap();
                let error = String::from_utf8(ended.stderr).unwrap();
                assert!(ended.status.code() == Some(1) && error.contains("is lost"), "{error}");
                ranks.filter(|_| error.starts_with("error: rank 1 is lost")).ok_or(error)
            };
            let ranks = patiently(attempt).unwrap();
            assert!(!sandbox.path("out/result").exists());
            assert_gone(ranks);
        }
    }
}
