//! Kernels that wait for each other, and the virtual clock.

use std::thread;
use std::time::Duration;

use moeity_core::ops::Address;

use super::{LANES, Probe};
use crate::clock::Peers;
use crate::grid::Worker;
use crate::{CLOCK_RATE, Lanes};

/// What a rank with a deadline of a millisecond reads, while its peer does `work` and then runs
/// the probe `signal`: 7, or 0 after the deadline.
pub fn handshake(signal: &'static str, work: impl FnOnce(&Peers) + Send) -> u32 {
    let (mut data, mut flag) = (vec![1u32; 2], Box::new(0u64));
    let memory = (Address::of(data.as_mut_ptr()), Address::of(&raw mut *flag));
    let (waiter, sender) = (Peers::new(), Peers::new());
    waiter.add(sender.own.clone());
    let (mut waiting, mut sending) = (Worker::borrow(), Worker::borrow());
    thread::scope(|scope| {
        scope.spawn(|| {
            work(&sender);
            let probe = Probe::new(signal, Lanes::SixtyFour);
            probe.run_among(&mut sending, &sender, memory.0, memory.1).unwrap();
        });
        let probe = Probe::new("wait_until", Lanes::SixtyFour).n(CLOCK_RATE / 1000);
        probe.run_among(&mut waiting, &waiter, memory.0, memory.1).unwrap();
    });
    data[0]
}

#[test]
fn a_peer_that_works_for_long_is_not_late() {
    let work = |peers: &Peers| {
        let _working = peers.launch();
        thread::sleep(Duration::from_millis(1500));
    };
    assert_eq!(handshake("signal", work), 7);
}

#[test]
fn a_peer_that_is_briefly_in_host_code_is_not_late() {
    assert_eq!(handshake("signal", |_| thread::sleep(Duration::from_millis(20))), 7);
}

#[test]
fn a_dead_peer_is_late_however_busy_a_stranger_is() {
    let stranger = Peers::new();
    let _working = stranger.launch();
    let mut data = [1, 1];
    Probe::new("wait_until", Lanes::ThirtyTwo).n(CLOCK_RATE / 100).run_on(&mut data).unwrap();
    assert_eq!(data[0], 0);
}

#[test]
fn ranks_that_all_wait_reach_their_deadlines() {
    let ranks = [Peers::new(), Peers::new()];
    ranks[0].add(ranks[1].own.clone());
    ranks[1].add(ranks[0].own.clone());
    let mut flag = Box::new(0u64);
    let flag = Address::of(&raw mut *flag);
    let mut data = vec![[1u32; 2]; 2];
    thread::scope(|scope| {
        for (peers, data) in ranks.iter().zip(&mut data) {
            let data = Address::of(data.as_mut_ptr());
            scope.spawn(move || {
                let probe = Probe::new("wait_until", Lanes::ThirtyTwo).n(CLOCK_RATE / 100);
                probe.run_among(&mut Worker::borrow(), peers, data, flag).unwrap();
            });
        }
    });
    assert_eq!(data, [[0, 1]; 2]);
}

#[test]
fn a_spinning_thread_does_not_starve_its_block() {
    for lanes in LANES {
        for n in [0, 127] {
            assert_eq!(Probe::new("wait_for_sibling", lanes).n(n).run(128).unwrap(), [1; 128]);
        }
    }
}
