//! The experts' weights on one rank.

use std::convert::Infallible;

use moeity::{GatedMlp, MlpSpec, Result, SlotWeights, Stream};
use moeity_formats::StoredExpert;

use crate::transfer::Resident;

/// One of the model's experts, where a stream's work can read it.
pub struct Slot {
    /// It has an index into `tensors` in place of each tensor.
    description: StoredExpert<usize>,
    tensors: Vec<Resident>,
}

impl Slot {
    pub fn new(stream: &Stream, expert: &StoredExpert) -> Result<Self> {
        let tensors = expert.tensors().map(|tensor| Resident::new(stream, tensor));
        Ok(Self { description: description(expert), tensors: tensors.collect::<Result<_>>()? })
    }

    /// Follows a rebalance that has written `expert`'s tensors here. NVFP4's global scales are in
    /// the description, and do not move with them.
    pub fn describe_as(&mut self, expert: &StoredExpert) {
        self.description = description(expert);
    }
}

fn description(expert: &StoredExpert) -> StoredExpert<usize> {
    let mut count = 0;
    let Ok(numbered) = expert.try_map(|_| {
        count += 1;
        Ok::<_, Infallible>(count - 1)
    });
    numbered
}

/// The bundled GEMM over `slots`, for up to `rows` rows.
pub fn mlp<'w>(
    stream: &Stream,
    slots: &'w [Slot],
    spec: MlpSpec,
    rows: usize,
) -> Result<GatedMlp<'w>> {
    let weights = slots.iter().map(|it| it.description.weights(|&index| it.tensors[index].view()));
    GatedMlp::with_spec(stream, &weights.collect::<Result<Vec<_>>>()?, spec, rows)
}

/// All tensors of `slots`, as those of layer 0.
pub fn writable<'w>(stream: &Stream, slots: &'w mut [Slot]) -> Result<SlotWeights<'w>> {
    let mut weights = SlotWeights::new();
    for (index, slot) in slots.iter_mut().enumerate() {
        for tensor in &mut slot.tensors {
            weights = weights.single(0, index, tensor.view_mut(stream)?);
        }
    }
    Ok(weights)
}
