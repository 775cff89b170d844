//! Faulty kernels are caught, and named.

use super::{LANES, Probe};
use crate::Lanes;

/// The error, with each `file:line` of probes.h replaced by that line's text.
fn fault(probe: Probe) -> String {
    let mut message = probe.run(1024).unwrap_err().to_string();
    let lines: Vec<_> = (1..).zip(include_str!("probes.h").lines()).collect();
    for (number, text) in lines.into_iter().rev() {
        message = message.replace(&format!("probes.h:{number}"), &format!("`{}`", text.trim()));
    }
    message
}

#[test]
fn a_thread_that_exits_before_a_barrier() {
    for lanes in LANES {
        let probe = Probe::new("early_exit", lanes).blocks(4);
        let expected = |waiting, exited| {
            format!(
                "early_exit failed with code 1: simulated block 2 diverged: \
                 threads {waiting} in sync_block at `sync_block();`; threads {exited} exited"
            )
        };
        assert_eq!(fault(probe.n(64)), expected("0-63", "64-127"));
        assert_eq!(fault(probe.n(127)), expected("96-126", "127"));
        assert!(probe.n(128).run(0).is_ok(), "a fault leaves the fibers usable");
    }
}

#[test]
fn barriers_in_two_places() {
    for lanes in LANES {
        for n in [1, 32, 64] {
            let message = fault(Probe::new("two_barriers", lanes).n(n));
            assert!(message.contains("in sync_block at `if (thread_index() < p.n)"), "{message}");
            assert!(message.contains(&format!("; threads {n}-")), "{message}");
        }
    }
}

#[test]
fn a_shuffle_that_one_lane_skips() {
    for lanes in LANES {
        let message = fault(Probe::new("partial_shuffle", lanes).n(70));
        assert!(message.contains("threads 64-69, 71-95 in team_shuffle at `if ("), "{message}");
        assert!(message.contains("threads 70 in sync_block"), "{message}");
    }
}

#[test]
fn an_assumed_lane_count() {
    assert!(Probe::new("first_team_syncs_wave", Lanes::ThirtyTwo).run(0).is_ok());
    let message = fault(Probe::new("first_team_syncs_wave", Lanes::SixtyFour));
    assert!(message.contains("threads 0-31 in sync_wave"), "{message}");
    assert!(message.contains("threads 32-63 exited"), "{message}");
}

#[test]
fn a_shuffle_from_outside_the_team() {
    for lanes in LANES {
        let probe = Probe::new("shuffle_from", lanes);
        assert!(probe.n(31).run(0).is_ok());
        let message = fault(probe.n(32));
        assert!(message.contains("read lane 32 of a team: thread 40"), "{message}");
    }
}

#[test]
fn a_wait_that_nothing_ends() {
    let message = fault(Probe::new("wait_forever", Lanes::SixtyFour));
    assert!(message.starts_with("wait_forever failed with code 2"), "{message}");
    assert!(message.contains("block 0 is deadlocked"), "{message}");
    assert!(message.contains("threads 0-4, 6-127 in sync_block"), "{message}");
    assert!(message.contains("threads 5 in pause"), "{message}");
}

#[test]
#[cfg(not(any(sanitizer = "address", sanitizer = "thread")))]
fn a_write_past_shared_memory() {
    for bytes in [0, 7, 512] {
        let mut probe = Probe::new("write_shared_byte", Lanes::ThirtyTwo);
        probe.grid.shared_bytes = bytes;
        let message = fault(probe.n(bytes.into()));
        assert!(
            message.ends_with(&format!("past its {bytes} bytes of shared memory")),
            "{message}"
        );
        assert!(bytes == 0 || probe.n(u64::from(bytes) - 1).run(0).is_ok());
    }
}

#[test]
#[cfg(not(sanitizer = "thread"))]
fn a_barrier_that_is_too_narrow_reads_poison() {
    for lanes in LANES {
        for (name, n) in [("after_sync_wave", lanes as u64), ("after_shuffle", 32)] {
            let out = Probe::new(name, lanes).n(n).run(128).unwrap();
            assert_eq!(out.iter().filter(|&&word| word >= 128).count(), 64, "{name}");
        }
    }
}
