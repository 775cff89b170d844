use moeity_core::{Error, Placement, Result, Topology};

/// Where one expert's weights can be. An engine must handle every case, so there will be no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Location {
    /// A slot of the layer, numbered over all ranks.
    Slot(usize),
    /// A rank's one spare buffer, of the size of an expert. All layers share it.
    Spare {
        /// The rank that has it.
        rank: usize,
    },
}

impl Location {
    /// The rank that it is on.
    pub fn rank(self, topology: Topology) -> usize {
        match self {
            Self::Slot(slot) => topology.rank_of(slot),
            Self::Spare { rank } => rank,
        }
    }
}

/// One copy of an expert's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WeightCopy {
    /// The layer.
    pub layer: usize,
    /// The expert whose weights are copied.
    pub expert: usize,
    /// Where they are.
    pub from: Location,
    /// Where they go.
    pub to: Location,
}

/// The copies that turn `old` into `new` when performed in order, layer by layer.
///
/// Each reads the nearest old replica: on its own rank, else its node, else anywhere, and among
/// those on the rank that has sent least. One copy crosses ranks for each move. A cycle goes through
/// a spare buffer, and no two of those are in use at once. Nodes are those of `new`.
pub fn copies(old: &Placement, new: &Placement) -> Result<Vec<WeightCopy>> {
    let [before, after] = [old, new]
        .map(|it| [it.layers(), it.experts(), it.topology().slots(), it.topology().ranks()]);
    if before != after {
        let reason = format!("has [layers, experts, slots, ranks] = {after:?}, not {before:?}");
        return Err(Error::invalid("placement", reason));
    }
    let topology = new.topology();
    let (mut list, mut sent) = (Vec::new(), vec![0; topology.ranks()]);
    for (layer, (before, after)) in old.rows().zip(new.rows()).enumerate() {
        let Sources { sources, repeats } = sources(topology, before, after, &mut sent);
        let mut push = |slot: usize, from, to| {
            list.push(WeightCopy { layer, expert: after[slot] as usize, from, to });
        };
        order(topology, sources, &mut push);
        for (first, slot) in repeats {
            push(slot, Location::Slot(first), Location::Slot(slot));
        }
    }
    Ok(list)
}

struct Sources {
    /// The old slot that each slot reads, if any.
    sources: Vec<Option<usize>>,
    /// A slot that fetches an expert, and another of its rank that copies it from there afterwards.
    repeats: Vec<(usize, usize)>,
}

fn sources(topology: Topology, old: &[u32], new: &[u32], sent: &mut [usize]) -> Sources {
    let mut holders = vec![Vec::new(); old.len()];
    old.iter().enumerate().for_each(|(slot, &expert)| holders[expert as usize].push(slot));
    let (mut sources, mut repeats) = (vec![None; new.len()], Vec::new());
    let mut fetcher = vec![None; old.len()];
    for slot in (0..new.len()).filter(|&slot| old[slot] != new[slot]) {
        let (rank, expert) = (topology.rank_of(slot), new[slot] as usize);
        if let Some(first) = fetcher[expert].filter(|&first| topology.rank_of(first) == rank) {
            repeats.push((first, slot));
            continue;
        }
        fetcher[expert] = Some(slot);
        sources[slot] = holders[expert].iter().copied().min_by_key(|&source| {
            let from = topology.rank_of(source);
            let is_far = topology.node_of(from) != topology.node_of(rank);
            (from != rank, is_far, sent[from], old[source] != new[source])
        });
        if let Some(from) = sources[slot].map(|source| topology.rank_of(source)) {
            sent[from] += usize::from(from != rank);
        }
    }
    Sources { sources, repeats }
}

/// Writes each slot once nobody needs what it holds. `push` gets the slot that a copy is for.
fn order(
    topology: Topology,
    mut sources: Vec<Option<usize>>,
    push: &mut impl FnMut(usize, Location, Location),
) {
    let mut readers = vec![0; sources.len()];
    sources.iter().flatten().for_each(|&source| readers[source] += 1);
    // What the first round leaves are cycles, since each slot has one source.
    for breaks_cycles in [false, true] {
        for start in 0..sources.len() {
            let (mut slot, mut parked) = (start, None);
            if breaks_cycles && let Some(source) = sources[start].take() {
                let spare = Location::Spare { rank: topology.rank_of(start) };
                push(start, Location::Slot(source), spare);
                readers[source] -= 1;
                (slot, parked) = (source, Some(spare));
            }
            while let Some(source) = sources[slot].take_if(|_| readers[slot] == 0) {
                push(slot, Location::Slot(source), Location::Slot(slot));
                readers[source] -= 1;
                slot = source;
            }
            if let Some(spare) = parked {
                push(start, spare, Location::Slot(start));
            }
        }
    }
}
