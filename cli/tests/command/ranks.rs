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
            ["--ranks 3 --capacity 1", "--ranks 12 --capacity 9 --steps 2", "--ranks 1"]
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
    for flags in ["--backend cpu --steps 2000", "--backend sim64 --steps 60 --ranks 3"] {
        let report = sandbox.moeity("soak --json").words(flags).succeeds().json();
        assert!(report["rounds"].as_u64() > report["steps"].as_u64(), "{report}");
    }
}

#[cfg(target_os = "linux")]
mod processes {
    use std::process::{Child, Stdio};
    use std::time::{Duration, Instant};
    use std::{fs, thread};

    use rustix::process::{Pid, Signal, kill_process};

    use super::*;

    fn eventually<T>(what: &str, attempt: impl Fn() -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(found) = attempt() {
                return found;
            }
            assert!(start.elapsed() < Duration::from_secs(60), "{what}");
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// The state and the parent of a process.
    fn status(pid: u32) -> Option<(String, u32)> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        Some((fields.next()?.into(), fields.next()?.parse().ok()?))
    }

    /// An endless run, and its ranks once they are well into their steps.
    fn start(sandbox: &Sandbox) -> (Child, [u32; 3]) {
        let mut call = run(sandbox, "mixtral")
            .words("--backend cpu --transport processes --ranks 3 --deadline 3 --steps 1000000000");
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
        let ranks = [0, 1, 2].map(|index| eventually("a rank did not start", || rank(index)));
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
        let (mut parent, ranks) = start(&sandbox);
        signal(ranks[1], Signal::STOP);
        parent.kill().unwrap();
        parent.wait().unwrap();
        assert_gone(ranks);
    }

    #[test]
    fn a_killed_or_stopped_rank_is_named() {
        for fate in [Signal::KILL, Signal::STOP] {
            let sandbox = Sandbox::new();
            let (parent, ranks) = start(&sandbox);
            signal(ranks[1], fate);
            let ended = parent.wait_with_output().unwrap();
            let error = String::from_utf8(ended.stderr).unwrap();
            assert!(
                ended.status.code() == Some(1) && error.starts_with("error: rank 1 is lost"),
                "{error}"
            );
            assert!(!sandbox.path("out/result").exists());
            assert_gone(ranks);
        }
    }
}
