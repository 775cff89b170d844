//! The experts' weights on one rank, and moving them between ranks.

use moeity::balance::{Location, WeightCopy};
use moeity::{GatedMlp, MlpWeights, Stream, Topology};
use moeity_formats::{Mlp, Tensor};

use crate::failure::{Failure, Result};
use crate::ranks::Rank;
use crate::transfer::{Resident, download};

/// An expert's gate, up and down matrices.
pub type Expert = [Resident; 3];

pub fn resident(stream: &Stream, mlp: &Mlp) -> moeity::Result<Expert> {
    let resident = |tensor| Resident::new(stream, tensor);
    Ok([resident(&mlp.gate)?, resident(&mlp.up)?, resident(&mlp.down)?])
}

/// The bundled GEMM over `experts`, for up to `rows` rows.
pub fn mlp<'w>(
    stream: &Stream,
    experts: &'w [Expert],
    rows: usize,
) -> moeity::Result<GatedMlp<'w>> {
    let weights =
        |[gate, up, down]: &'w Expert| Ok(MlpWeights::new(gate.view()?, up.view()?, down.view()?));
    GatedMlp::new(stream, &experts.iter().map(weights).collect::<moeity::Result<Vec<_>>>()?, rows)
}

/// Does this rank's part of `copies`, as an engine would: the bytes come from the source's memory.
pub fn perform(
    rank: &mut Rank<'_>,
    stream: &Stream,
    topology: Topology,
    copies: &[WeightCopy],
    slots: &mut [Expert],
) -> Result<()> {
    let mut spare = None;
    for copy in copies {
        let (source, target) = (copy.from.rank(topology), copy.to.rank(topology));
        let from = match copy.from {
            Location::Slot(slot) => Some(&slots[slot % slots.len()]),
            Location::Spare { .. } => spare.as_ref(),
        };
        let mut matrices = Vec::new();
        for (index, like) in slots[0].iter().enumerate() {
            let like = like.view()?;
            let ours =
                from.filter(|_| source == rank.index).map(|it| download(stream, it[index].view()?));
            let (ours, shape) = (ours.transpose()?, [like.rows(), like.cols()]);
            let len = shape[0] * shape[1] * like.dtype().size();
            let bytes =
                rank.broadcast(stream, source, ours.as_ref().map_or(&[], Tensor::bytes), len)?;
            if target == rank.index {
                matrices
                    .push(Resident::new(stream, &Tensor::from_bytes(bytes, like.dtype(), &shape))?);
            }
        }
        if target == rank.index {
            let expert =
                matrices.try_into().map_err(|_| Failure::other("an expert lacks a matrix"))?;
            match copy.to {
                Location::Slot(slot) => slots[slot % slots.len()] = expert,
                Location::Spare { .. } => spare = Some(expert),
            }
        }
    }
    Ok(())
}
