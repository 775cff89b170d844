use std::collections::HashMap;

use moeity_balance::{Location, copies};
use moeity_core::Placement;

use crate::support::*;

#[test]
fn performing_the_copies_in_order_gives_the_new_placement() {
    for_problems(500, |problem, rng| {
        let (old, new) = (problem.any_placement(rng), problem.any_placement(rng));
        let (topology, list) = (problem.topology, copies(&old, &new).unwrap());
        let mut rows: Vec<_> = old.rows().map(<[u32]>::to_vec).collect();
        let mut spare = None;
        for copy in &list {
            let row = &mut rows[copy.layer];
            let weights = match copy.from {
                Location::Slot(slot) => row[slot],
                Location::Spare { rank } => spare.take().filter(|&(at, _)| at == rank).unwrap().1,
            };
            assert_eq!(weights as usize, copy.expert);
            match copy.to {
                Location::Slot(slot) => {
                    assert_ne!(std::mem::replace(&mut row[slot], weights), weights)
                }
                Location::Spare { rank } => assert_eq!(spare.replace((rank, weights)), None),
            }
            let distance = |from: usize| {
                let to = copy.to.rank(topology);
                (from != to, topology.node_of(from) != topology.node_of(to))
            };
            let holders =
                old.layer(copy.layer).unwrap().iter().enumerate().filter(|it| *it.1 == weights);
            let nearest = holders.map(|(slot, _)| distance(topology.rank_of(slot))).min().unwrap();
            assert!(distance(copy.from.rank(topology)) <= nearest);
        }
        assert!(rows.iter().eq(new.rows()));
        let crossing = list.iter().filter(|it| it.from.rank(topology) != it.to.rank(topology));
        assert_eq!(crossing.count(), moves(&old, &new));
    });
}

#[test]
fn a_swap_takes_three_copies_and_no_change_none() {
    let place = |row: [u32; 2]| Placement::new(topology(2, 2, 1), 2, row.to_vec()).unwrap();
    assert_eq!(copies(&place([0, 1]), &place([0, 1])).unwrap(), []);
    assert_eq!(copies(&place([0, 1]), &place([1, 0])).unwrap().len(), 3);
    let longer = Placement::trivial(topology(2, 2, 1), 2, 2).unwrap();
    assert!(copies(&place([0, 1]), &longer).unwrap_err().to_string().contains("[2, 2, 2, 2]"));
}

#[test]
fn equally_near_replicas_share_the_sending() {
    let place = |row: [u32; 7]| Placement::new(topology(7, 7, 1), 2, row.to_vec()).unwrap();
    let mut sent = HashMap::new();
    for copy in copies(&place([0, 0, 1, 1, 1, 1, 1]), &place([0, 0, 0, 0, 0, 0, 1])).unwrap() {
        *sent.entry(copy.from).or_insert(0) += 1;
    }
    assert_eq!(sent, [(Location::Slot(0), 2), (Location::Slot(1), 2)].into());
}
