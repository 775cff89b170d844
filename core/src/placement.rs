use crate::limits::{MAX_EXPERT_SLOTS, MAX_RANKS, at_most, expert_table, positive};
use crate::{Error, Result};

/// The places that experts' weights can be in. Slot `s` is on rank `s / (slots / ranks)`, and a
/// node is a run of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Topology {
    ranks: usize,
    slots: usize,
    nodes: usize,
}

impl Topology {
    /// `slots` slots in all, shared evenly by `ranks` ranks on one node.
    pub fn new(ranks: usize, slots: usize) -> Result<Self> {
        positive("ranks", ranks)?;
        positive("slots", slots)?;
        at_most("the number of ranks", ranks, MAX_RANKS)?;
        at_most("the number of expert slots", slots, MAX_EXPERT_SLOTS)?;
        if !slots.is_multiple_of(ranks) {
            let reason = format!("are {slots}, which {ranks} ranks cannot share evenly");
            return Err(Error::invalid("slots", reason));
        }
        Ok(Self { ranks, slots, nodes: 1 })
    }

    /// The same ranks, shared evenly by `nodes` nodes.
    pub fn on_nodes(self, nodes: usize) -> Result<Self> {
        positive("nodes", nodes)?;
        if !self.ranks.is_multiple_of(nodes) {
            let reason = format!("are {nodes}, which cannot share {} ranks evenly", self.ranks);
            return Err(Error::invalid("nodes", reason));
        }
        Ok(Self { nodes, ..self })
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The number of slots on all ranks together.
    pub fn slots(&self) -> usize {
        self.slots
    }

    /// The number of nodes.
    pub fn nodes(&self) -> usize {
        self.nodes
    }

    /// The slots of one rank.
    pub fn slots_per_rank(&self) -> usize {
        self.slots / self.ranks
    }

    /// The ranks of one node.
    pub fn ranks_per_node(&self) -> usize {
        self.ranks / self.nodes
    }

    /// The rank that has `slot`.
    pub fn rank_of(&self, slot: usize) -> usize {
        slot / self.slots_per_rank()
    }

    /// The node that has `rank`.
    pub fn node_of(&self, rank: usize) -> usize {
        rank / self.ranks_per_node()
    }

    pub(crate) fn check_room(&self, experts: usize) -> Result<()> {
        if self.slots < experts {
            let reason = format!("are {}, too few for {experts} experts", self.slots);
            return Err(Error::invalid("slots", reason));
        }
        Ok(())
    }
}

/// Which expert each slot of each layer holds. Every expert has at least one slot, its *replicas*.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    topology: Topology,
    experts: usize,
    table: Vec<u32>,
}

impl Placement {
    /// Takes `table`, `[layers, slots]`: the expert in each slot.
    pub fn new(topology: Topology, experts: usize, table: Vec<u32>) -> Result<Self> {
        let slots = topology.slots;
        if !table.len().is_multiple_of(slots) {
            let reason =
                format!("has {} entries, which are not rows of {slots} slots", table.len());
            return Err(Error::invalid("placement", reason));
        }
        check_sizes(topology, table.len() / slots, experts)?;
        for (layer, row) in table.chunks(slots).enumerate() {
            let mut is_placed = vec![false; experts];
            for (slot, &expert) in row.iter().enumerate() {
                *is_placed.get_mut(expert as usize).ok_or_else(|| {
                    let place = format!("has expert {expert} in slot {slot} of layer {layer}");
                    Error::invalid("placement", format!("{place}, but there are {experts} experts"))
                })? = true;
            }
            if let Some(expert) = is_placed.iter().position(|is_placed| !is_placed) {
                let reason = format!("lacks expert {expert} in layer {layer}");
                return Err(Error::invalid("placement", reason));
            }
        }
        Ok(Self { topology, experts, table })
    }

    /// Expert `s mod experts` in slot `s` of every layer, as SGLang starts.
    pub fn trivial(topology: Topology, layers: usize, experts: usize) -> Result<Self> {
        check_sizes(topology, layers, experts)?;
        let row: Vec<_> = (0..topology.slots).map(|slot| (slot % experts) as u32).collect();
        Ok(Self { topology, experts, table: row.repeat(layers) })
    }

    /// The ranks and their slots.
    pub fn topology(&self) -> Topology {
        self.topology
    }

    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.table.len() / self.topology.slots
    }

    /// The number of experts in a layer.
    pub fn experts(&self) -> usize {
        self.experts
    }

    /// The expert in each slot of `layer`, if there is such a layer.
    pub fn layer(&self, layer: usize) -> Option<&[u32]> {
        self.rows().nth(layer)
    }

    /// The expert in each slot, layer by layer.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[u32]> + DoubleEndedIterator + Clone {
        self.table.chunks_exact(self.topology.slots)
    }
}

fn check_sizes(topology: Topology, layers: usize, experts: usize) -> Result<()> {
    expert_table(layers, experts)?;
    topology.check_room(experts)
}
