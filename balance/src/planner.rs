use moeity_core::limits::MAX_GROUPS;
use moeity_core::sizes::at_most;
use moeity_core::{Error, Placement, Result, Topology};

use crate::search::{self, Layer, Row};
use crate::{Load, sglang};

/// How an engine shares an expert's rows among its replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DispatchPolicy {
    /// In equal parts, as moeity does.
    #[default]
    Even,
    /// Each source rank always uses one replica, as SGLang's `static` algorithm does after it has
    /// loaded a map. Every rank is taken to send the same mix of experts.
    SglangStatic,
}

/// A placement, and what it is worth.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Plan {
    /// The expert in each slot.
    pub placement: Placement,
    /// What the planner's [`DispatchPolicy`] will deliver: see [`Planner::imbalance`].
    pub imbalance: f64,
    /// No placement that keeps the planner's groups on nodes has a lower imbalance.
    pub lower_bound: f64,
    /// Experts that a rank must fetch, over all layers that have load. A fresh plan counts them
    /// from [`Placement::trivial`].
    pub moves: usize,
}

/// Places experts on ranks. The same input gives the same plan on every machine.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Planner {
    topology: Topology,
    groups: Option<usize>,
    dispatch: DispatchPolicy,
    max_moves: Option<usize>,
}

impl Planner {
    /// A planner that may put any expert on any rank, for [`DispatchPolicy::Even`].
    pub fn new(topology: Topology) -> Self {
        Self { topology, groups: None, dispatch: DispatchPolicy::Even, max_moves: None }
    }

    /// Keeps each of `groups` equal runs of experts on one node, with as many on every node.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups: Some(groups), ..self }
    }

    /// Plans for, and reports, what `dispatch` delivers.
    pub fn dispatch(self, dispatch: DispatchPolicy) -> Self {
        Self { dispatch, ..self }
    }

    /// Gives [`Self::replan`] a budget of moves, over all layers.
    pub fn max_moves(self, moves: usize) -> Self {
        Self { max_moves: Some(moves), ..self }
    }

    /// Plans with no regard to where experts are now.
    pub fn plan(&self, load: &Load) -> Result<Plan> {
        let trivial = Placement::trivial(self.topology, load.layers(), load.experts())?;
        let layers = self.layers(load)?;
        let rows = match self.dispatch {
            DispatchPolicy::Even => layers.iter().map(search::fresh).collect(),
            DispatchPolicy::SglangStatic => sglang::plan(&layers),
        };
        self.finish(&layers, &trivial, rows)
    }

    /// Improves `present`, and leaves each expert that stays on a rank in its slot.
    ///
    /// With no budget, it moves as little as it can to come within 1% of what the greedy method
    /// of DeepSeek's EPLB plans afresh. A budget is spent where it lowers the imbalance most. The
    /// imbalance never rises, unless there is no budget and groups must first be gathered on nodes.
    pub fn replan(&self, load: &Load, present: &Placement) -> Result<Plan> {
        let (layers, old) = (self.layers(load)?, self.rows(load, present)?);
        let rows = match self.dispatch {
            DispatchPolicy::Even => search::replan(&layers, &old, self.max_moves),
            DispatchPolicy::SglangStatic => sglang::replan(&layers, &old, self.max_moves),
        };
        self.finish(&layers, present, rows)
    }

    /// The busiest rank's load over the mean, averaged over the layers that have load. It is 1 if
    /// none has.
    pub fn imbalance(&self, load: &Load, placement: &Placement) -> Result<f64> {
        Ok(self.delivered(&self.layers(load)?, &self.rows(load, placement)?))
    }

    fn delivered(&self, layers: &[Layer], rows: &[Row]) -> f64 {
        match self.dispatch {
            DispatchPolicy::Even => search::imbalance(layers, rows),
            DispatchPolicy::SglangStatic => sglang::imbalance(layers, rows),
        }
    }

    fn finish(&self, layers: &[Layer], before: &Placement, mut rows: Vec<Row>) -> Result<Plan> {
        let mut moves = 0;
        for ((layer, old), row) in layers.iter().zip(before.rows()).zip(&mut rows) {
            let fetched = search::keep_slots(layer, old, row);
            moves += if layer.has_load { fetched } else { 0 };
        }
        let imbalance = self.delivered(layers, &rows);
        let bound = search::mean(layers, layers.iter().map(|layer| layer.lower_bound));
        let placement = Placement::new(self.topology, before.experts(), rows.concat())?;
        Ok(Plan { placement, imbalance, lower_bound: bound.min(imbalance), moves })
    }

    fn layers(&self, load: &Load) -> Result<Vec<Layer>> {
        let (experts, slots, nodes) =
            (load.experts(), self.topology.slots(), self.topology.nodes());
        if slots < experts {
            let reason = format!("are {slots}, too few for {experts} experts");
            return Err(Error::invalid("slots", reason));
        }
        if let Some(groups) = self.groups {
            let refuse = |why| Err(Error::invalid("groups", format!("are {groups}, which {why}")));
            at_most("the number of groups", groups, MAX_GROUPS)?;
            if !experts.is_multiple_of(groups) {
                return refuse(format!("cannot share {experts} experts evenly"));
            } else if !groups.is_multiple_of(nodes) {
                return refuse(format!("{nodes} nodes cannot share evenly"));
            }
        }
        if self.dispatch == DispatchPolicy::SglangStatic {
            sglang::check_size(self.topology, load)?;
        }
        let groups = self.groups.filter(|_| nodes > 1);
        Ok(load.rows().map(|row| Layer::new(self.topology, groups, row)).collect())
    }

    fn rows(&self, load: &Load, placement: &Placement) -> Result<Vec<Row>> {
        let (ours, theirs) = (self.topology, placement.topology());
        let expected = [load.layers(), load.experts(), ours.slots(), ours.ranks()];
        let found = [placement.layers(), placement.experts(), theirs.slots(), theirs.ranks()];
        if found != expected {
            let reason =
                format!("has [layers, experts, slots, ranks] = {found:?}, not {expected:?}");
            return Err(Error::invalid("placement", reason));
        }
        Ok(placement.rows().map(<[u32]>::to_vec).collect())
    }
}
