//! The experts' weights on one rank, and moving them between ranks.

use moeity::balance::{Location, WeightCopy};
use moeity::{GatedMlp, MlpSpec, Stream, Topology};
use moeity_formats::{StoredExpert, Tensor};

use crate::failure::{Failure, Result};
use crate::ranks::Rank;
use crate::transfer::{Resident, download};

/// One of the model's experts, where a stream's work can read it.
pub struct Slot {
    id: usize,
    expert: StoredExpert<Resident>,
}

impl Slot {
    pub fn new(stream: &Stream, experts: &[StoredExpert], id: usize) -> moeity::Result<Self> {
        Ok(Self { id, expert: experts[id].try_map(|tensor| Resident::new(stream, tensor))? })
    }

    pub fn expert(&self) -> &StoredExpert<Resident> {
        &self.expert
    }
}

/// The bundled GEMM over `experts`, for up to `rows` rows.
pub fn mlp<'w>(
    stream: &Stream,
    experts: impl IntoIterator<Item = &'w StoredExpert<Resident>>,
    spec: MlpSpec,
    rows: usize,
) -> moeity::Result<GatedMlp<'w>> {
    let weights = experts.into_iter().map(|expert| expert.weights(Resident::view));
    GatedMlp::with_spec(stream, &weights.collect::<moeity::Result<Vec<_>>>()?, spec, rows)
}

/// Does this rank's part of `copies`, as an engine would: the bytes come from the source's memory.
/// Of the model's `experts` it takes only the description, which has NVFP4's global scales.
pub fn perform(
    rank: &mut Rank<'_>,
    stream: &Stream,
    topology: Topology,
    copies: &[WeightCopy],
    experts: &[StoredExpert],
    slots: &mut [Slot],
) -> Result<()> {
    let mut spare = None;
    for copy in copies {
        let (source, target) = (copy.from.rank(topology), copy.to.rank(topology));
        let from = match copy.from {
            Location::Slot(slot) => Some(&slots[slot % slots.len()]),
            Location::Spare { .. } => spare.as_ref(),
        };
        let from = from.filter(|_| source == rank.index);
        let id = from.map_or(0, |slot| slot.id as u64).to_le_bytes();
        let id = rank.broadcast(stream, source, &id, id.len())?.try_into().map(u64::from_le_bytes);
        let Some(id) = id.ok().map(|id| id as usize).filter(|&id| id < experts.len()) else {
            return Err(Failure::usage("the ranks read different models"));
        };
        let mut ours = from.into_iter().flat_map(|slot| slot.expert.tensors());
        let received = experts[id].try_map(|like| {
            let sent = ours.next().map(|it| download(stream, it.view()?)).transpose()?;
            let (sent, len) = (sent.as_ref().map_or(&[][..], Tensor::bytes), like.bytes().len());
            match rank.broadcast(stream, source, sent, len)? {
                bytes if bytes.len() == len => {
                    Ok(Tensor::from_bytes(bytes, like.dtype(), like.shape()))
                }
                _ => Err(Failure::usage("the ranks read different models")),
            }
        })?;
        drop(ours);
        if target == rank.index {
            let slot = Slot { id, expert: received.try_map(|it| Resident::new(stream, it))? };
            match copy.to {
                Location::Slot(index) => slots[index % slots.len()] = slot,
                Location::Spare { .. } => spare = Some(slot),
            }
        }
    }
    Ok(())
}
