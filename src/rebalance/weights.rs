//! Where a rank's slots have their weights.

use std::collections::BTreeMap;
use std::ops::Range;

use moeity_core::{DType, Error, Result, Stream, Topology, View, ViewMut};

/// The tensors that [`rebalance`](crate::rebalance) moves in place: all that differs between two
/// experts, such as codes, scales, zero points and biases. They move as bytes, so any format will do.
///
/// A *slot* is a place for one expert on a rank.
/// Every slot of a layer has the same types and shapes in the same order, on every rank. A layer
/// without experts needs none.
#[derive(Debug, Default)]
#[must_use]
pub struct SlotWeights<'w> {
    layers: BTreeMap<usize, Vec<Tensor<'w>>>,
}

#[derive(Debug)]
struct Tensor<'w> {
    /// `None` if it has all the rank's slots.
    slot: Option<usize>,
    view: ViewMut<'w>,
}

impl Tensor<'_> {
    /// The rows that belong to `slot`, one of the rank's `slots`.
    fn rows_of(&self, slot: usize, slots: usize) -> Option<Range<usize>> {
        let rows = self.view.as_view().rows();
        match self.slot {
            None => Some(rows / slots * slot..rows / slots * (slot + 1)),
            Some(own) => (own == slot).then_some(0..rows),
        }
    }
}

impl<'w> SlotWeights<'w> {
    /// No tensors yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor of `layer` that holds all this rank's slots: the rows of slot 0, then as many of
    /// slot 1, and so on.
    pub fn stacked(self, layer: usize, tensor: ViewMut<'w>) -> Self {
        self.add(layer, Tensor { slot: None, view: tensor })
    }

    /// Adds a tensor of one slot of `layer`. The rank's first slot is 0.
    pub fn single(self, layer: usize, slot: usize, tensor: ViewMut<'w>) -> Self {
        self.add(layer, Tensor { slot: Some(slot), view: tensor })
    }

    fn add(mut self, layer: usize, tensor: Tensor<'w>) -> Self {
        self.layers.entry(layer).or_default().push(tensor);
        self
    }

    pub(super) fn has(&self, layer: usize) -> bool {
        self.layers.contains_key(&layer)
    }

    /// Finds all that would make reading or writing a slot fail.
    pub(super) fn check(&self, stream: &Stream, topology: Topology, layers: usize) -> Result<()> {
        let slots = topology.slots_per_rank();
        for (&layer, tensors) in &self.layers {
            let refuse =
                |why: String| Err(Error::invalid("weights", format!("of layer {layer} {why}")));
            if layer >= layers {
                return refuse(format!("are beyond the replicas' {layers} layers"));
            }
            for Tensor { slot, view } in tensors {
                let rows = view.as_view().rows();
                match *slot {
                    None if !rows.is_multiple_of(slots) => {
                        return refuse(format!(
                            "have {rows} rows, which {slots} slots cannot share"
                        ));
                    }
                    Some(slot) if slot >= slots => {
                        return refuse(format!(
                            "are for slot {slot}, but a rank has {slots} slots"
                        ));
                    }
                    _ => {}
                }
                if let Err(error) = stream.read::<u8>(view.as_view().slice_rows(0..0)?) {
                    return refuse(format!("cannot be read: {error}"));
                }
            }
            let first = self.shapes(layer, 0, slots);
            if let Some(slot) = (1..slots).find(|&slot| self.shapes(layer, slot, slots) != first) {
                let other = self.shapes(layer, slot, slots);
                return refuse(format!("are {first:?} in slot 0, but {other:?} in slot {slot}"));
            }
        }
        Ok(())
    }

    /// The layers, types and shapes, as numbers that ranks compare.
    pub(super) fn outline(&self, topology: Topology) -> impl Iterator<Item = usize> {
        self.layers.keys().flat_map(move |&layer| {
            let shapes = self.shapes(layer, 0, topology.slots_per_rank()).into_iter();
            shapes.flat_map(move |(dtype, rows, cols)| [layer, dtype as usize, rows, cols])
        })
    }

    pub(super) fn expert_bytes(&self, layer: usize, slots: usize) -> usize {
        let shapes = self.shapes(layer, 0, slots).into_iter();
        shapes.map(|(dtype, rows, cols)| dtype.size() * rows * cols).sum()
    }

    /// Appends the bytes of a slot to `message`.
    pub(super) fn read(
        &self,
        stream: &Stream,
        layer: usize,
        slot: usize,
        slots: usize,
        message: &mut Vec<u8>,
    ) -> Result<()> {
        for (view, rows) in self.parts(layer, slot, slots) {
            message.extend(stream.read::<u8>(view.slice_rows(rows)?)?);
        }
        Ok(())
    }

    /// Gives a slot the [`Self::expert_bytes`] bytes that [`Self::read`] took from another.
    pub(super) fn write(
        &mut self,
        stream: &Stream,
        layer: usize,
        slot: usize,
        slots: usize,
        mut bytes: &[u8],
    ) -> Result<()> {
        for tensor in self.layers.get_mut(&layer).into_iter().flatten() {
            let Some(rows) = tensor.rows_of(slot, slots) else { continue };
            let (view, part) = (tensor.view.as_view(), rows.len());
            let (ours, rest) = bytes.split_at(part * view.cols() * view.dtype().size());
            stream.write(tensor.view.reborrow().slice_rows(rows)?, ours)?;
            bytes = rest;
        }
        Ok(())
    }

    fn shapes(&self, layer: usize, slot: usize, slots: usize) -> Vec<(DType, usize, usize)> {
        let parts = self.parts(layer, slot, slots);
        parts.map(|(view, rows)| (view.dtype(), rows.len(), view.cols())).collect()
    }

    fn parts(
        &self,
        layer: usize,
        slot: usize,
        slots: usize,
    ) -> impl Iterator<Item = (View<'_>, Range<usize>)> {
        let tensors = self.layers.get(&layer).into_iter().flatten();
        tensors.filter_map(move |it| Some((it.view.as_view(), it.rows_of(slot, slots)?)))
    }
}
