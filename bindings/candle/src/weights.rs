//! Finding a block's tensors under the names that checkpoints give them.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use candle_nn::VarBuilder;
use moeity::MlpWeights;

use crate::context::Context;
use crate::views::BlockViews;
use crate::{OrCandle, invalid};

const GATES: [&str; 3] = ["gate.weight", "router.layer.weight", "router.weight"];
const BIAS: &str = "gate.e_score_correction_bias";
/// Gate and up rows, then down, of all experts in one tensor each.
const FUSED: [[&str; 2]; 2] = [
    ["input_linear.weight", "output_linear.weight"],
    ["experts.gate_up_proj", "experts.down_proj"],
];
const PROJECTIONS: [[&str; 3]; 2] = [["gate_proj", "up_proj", "down_proj"], ["w1", "w3", "w2"]];

/// Copies that no other tensor shares, so nothing can write or replace their storage.
pub struct Weights {
    gate: Tensor,
    bias: Option<Tensor>,
    /// Gate, up and down of each of this rank's experts.
    experts: Vec<[Tensor; 3]>,
    shared: Option<[Tensor; 3]>,
    shared_gate: Option<Tensor>,
}

fn private(tensor: Tensor) -> Result<Tensor> {
    tensor.detach().force_contiguous()
}

impl Weights {
    pub fn load(vb: &VarBuilder<'_>, all: usize, own: Range<usize>) -> Result<Self> {
        let optional = |name, dtype| {
            vb.contains_tensor(name)
                .then(|| private(vb.get_unchecked_dtype(name, dtype)?))
                .transpose()
        };
        let gate = GATES.into_iter().find_map(|name| optional(name, vb.dtype()).transpose());
        let absent =
            || invalid("vb", format!("has no router, such as {}.{}", vb.prefix(), GATES[0]));
        let shared = ["shared_experts", "shared_expert"].map(|name| vb.pp(name));
        let shared = shared.iter().find(|vb| vb.contains_tensor("gate_proj.weight"));
        Ok(Self {
            gate: gate.ok_or_else(absent)??,
            // Rounding it would change which experts are chosen.
            bias: optional(BIAS, DType::F32)?,
            experts: experts(vb, all, own)?,
            shared: shared.map(mlp).transpose()?,
            shared_gate: optional("shared_expert_gate.weight", vb.dtype())?,
        })
    }

    pub fn into_views(self, context: &Context) -> Result<BlockViews> {
        // SAFETY: the tensors become the views' owner, and nothing else has them.
        let view = |tensor: &Tensor| unsafe { context.input("vb", tensor)?.lasting() }.or_candle();
        let expert = |[gate, up, down]: &[Tensor; 3]| {
            Ok(MlpWeights::new(view(gate)?, view(up)?, view(down)?))
        };
        Ok(BlockViews {
            gate: view(&self.gate)?,
            gate_bias: None,
            bias: self.bias.as_ref().map(view).transpose()?,
            experts: self.experts.iter().map(expert).collect::<Result<_>>()?,
            shared: self.shared.as_ref().map(expert).transpose()?,
            shared_gate: self.shared_gate.as_ref().map(view).transpose()?,
            owner: Box::new(self),
        })
    }
}

fn mlp(vb: &VarBuilder<'_>) -> Result<[Tensor; 3]> {
    let names = PROJECTIONS[usize::from(vb.contains_tensor("w1.weight"))];
    let [gate, up, down] = names.map(|name| private(vb.pp(name).get_unchecked("weight")?));
    Ok([gate?, up?, down?])
}

fn experts(vb: &VarBuilder<'_>, all: usize, own: Range<usize>) -> Result<Vec<[Tensor; 3]>> {
    let Some([gate_up, down]) = FUSED.into_iter().find(|names| vb.contains_tensor(names[0])) else {
        return own.map(|id| mlp(&vb.pp("experts").pp(id))).collect();
    };
    let (gate_up, down) = (vb.get_unchecked(gate_up)?, vb.get_unchecked(down)?);
    let (count, hidden, inner) = down.dims3()?;
    if count != all || gate_up.dims() != [all, 2 * inner, hidden] {
        let shapes = format!("{:?} and {:?}", gate_up.dims(), down.dims());
        return Err(invalid(
            "vb",
            format!("has experts of shapes {shapes}, which are not those of {all} experts"),
        ));
    }
    let expert = |id: usize| {
        let half = |first| private(gate_up.get(id)?.narrow(0, first, inner)?);
        Ok([half(0)?, half(inner)?, private(down.get(id)?)?])
    };
    own.map(expert).collect()
}
