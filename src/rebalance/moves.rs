//! Moving weights a layer at a time. All of a layer's are read before any is written, so a failed
//! transfer leaves the layer as it was.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use moeity_balance::{Location, WeightCopy, copies};
use moeity_core::{Error, Placement, Replicas, Result, Stream, Topology};

use super::SlotWeights;
use super::peers::{Messages, Peers, garbled};

/// Turns the weights and the tables into those of `new`. No rank returns before all have done so.
pub fn perform<E: From<Error>>(
    stream: &Stream,
    new: &Placement,
    replicas: &mut Replicas,
    weights: &mut SlotWeights<'_>,
    peers: &mut Peers<'_, E>,
) -> Result<(), E> {
    let (topology, rank) = (new.topology(), replicas.rank());
    // An error goes to the other ranks with the next round.
    let mut done = Ok(());
    for copies in copies(replicas.placement(), new)?.chunk_by(|a, b| a.layer == b.layer) {
        let moves = Moves { topology, rank, layer: copies[0].layer, origins: origins(copies) };
        let received = peers.swap(done.and_then(|()| moves.read(stream, weights)))?;
        done = moves
            .write(stream, weights, &received)
            .and_then(|()| replicas.update(&with_layer(replicas.placement(), new, moves.layer)?));
    }
    peers.swap(done.map(|()| vec![Vec::new(); topology.ranks()])).map(drop)
}

/// Each slot that `copies` write, and the slot that had those weights before the first of them.
fn origins(copies: &[WeightCopy]) -> BTreeMap<usize, usize> {
    let mut origins = HashMap::new();
    for copy in copies {
        origins.insert(copy.to, origins.get(&copy.from).copied().unwrap_or(copy.from));
    }
    let slots = |pair| match pair {
        (Location::Slot(slot), Location::Slot(origin)) => Some((slot, origin)),
        _ => None,
    };
    origins.into_iter().filter_map(slots).collect()
}

fn with_layer(old: &Placement, new: &Placement, layer: usize) -> Result<Placement> {
    let rows = old.rows().zip(new.rows()).enumerate();
    let table = rows.flat_map(|(number, (old, new))| if number == layer { new } else { old });
    Placement::new(old.topology(), old.experts(), table.copied().collect())
}

/// One rank's view of one layer's moves.
struct Moves {
    topology: Topology,
    rank: usize,
    layer: usize,
    origins: BTreeMap<usize, usize>,
}

impl Moves {
    /// The slots whose weights make up the message from one rank to another, each once.
    fn sent(&self, from: usize, to: usize) -> BTreeSet<usize> {
        let slots = self.topology.slots_per_rank();
        let origins = self.origins.range(to * slots..(to + 1) * slots).map(|(_, &origin)| origin);
        origins.filter(|&origin| self.topology.rank_of(origin) == from).collect()
    }

    fn read(&self, stream: &Stream, weights: &SlotWeights<'_>) -> Result<Messages> {
        let slots = self.topology.slots_per_rank();
        let mut messages = vec![Vec::new(); self.topology.ranks()];
        for (peer, message) in messages.iter_mut().enumerate() {
            for origin in self.sent(self.rank, peer) {
                weights.read(stream, self.layer, origin % slots, slots, message)?;
            }
        }
        Ok(messages)
    }

    fn write(
        &self,
        stream: &Stream,
        weights: &mut SlotWeights<'_>,
        received: &Messages,
    ) -> Result<()> {
        let slots = self.topology.slots_per_rank();
        let (bytes, mut arrived) = (weights.expert_bytes(self.layer, slots), HashMap::new());
        for (peer, message) in received.iter().enumerate() {
            let origins = self.sent(peer, self.rank);
            if message.len() != origins.len() * bytes {
                return Err(garbled(peer));
            }
            for (index, origin) in origins.into_iter().enumerate() {
                arrived.insert(origin, &message[index * bytes..][..bytes]);
            }
        }
        for (slot, origin) in self.origins.range(self.rank * slots..(self.rank + 1) * slots) {
            weights.write(stream, self.layer, slot % slots, slots, arrived[origin])?;
        }
        Ok(())
    }
}
