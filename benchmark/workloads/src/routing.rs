//! Routing, alone or with the sort.

use moeity::{Layout, Moe, Result, RouteInput, Sort, Stream, View, ViewMut};

/// What a sort writes, in the sorted layout.
pub enum SortOutputs<'a> {
    /// What permute and combine take.
    Positions(ViewMut<'a>),
    /// What PyTorch's `bincount` and `argsort` give.
    CountsAndIndices(ViewMut<'a>, ViewMut<'a>),
}

impl SortOutputs<'_> {
    /// A sort into these.
    #[inline]
    pub fn sort<'s>(&'s mut self, scratch: &'s mut ViewMut<'_>) -> Sort<'s> {
        let sort = Sort::new(Layout::sorted()).scratch(scratch.reborrow());
        match self {
            Self::Positions(positions) => sort.positions(positions.reborrow()),
            Self::CountsAndIndices(counts, indices) => {
                sort.counts(counts.reborrow()).indices(indices.reborrow())
            }
        }
    }
}

/// A plan, with all that a pass uses but its logits.
pub struct Routing<'a> {
    /// The plan.
    pub moe: Moe,
    /// The router's bias, if it has one.
    pub bias: Option<View<'a>>,
    /// Where the ids go.
    pub ids: ViewMut<'a>,
    /// Where the weights go.
    pub weights: ViewMut<'a>,
    /// The outputs and the scratch of a sort, if a pass has one.
    pub sort: Option<(SortOutputs<'a>, ViewMut<'a>)>,
}

impl Routing<'_> {
    /// Queues one pass.
    #[inline]
    pub fn pass(&mut self, stream: &Stream, logits: View<'_>) -> Result<()> {
        let input = self.bias.into_iter().fold(RouteInput::new(logits), RouteInput::bias);
        let (ids, weights) = (self.ids.reborrow(), self.weights.reborrow());
        match &mut self.sort {
            Some((outputs, scratch)) => {
                self.moe.route_and_sort(stream, &input, ids, weights, outputs.sort(scratch))
            }
            None => self.moe.route(stream, &input, ids, weights),
        }
    }
}
