//! Finding a block's tensors under the names that checkpoints give them.

use std::ops::Range;

use candle_core::{DType, Error, Result, Tensor};
use candle_nn::VarBuilder;
use moeity::MlpWeights;

use crate::context::Context;
use crate::views::BlockViews;
use crate::{OrCandle, invalid, names};

const QUANTISED: &str = "a part of quantised weights";

/// Copies that no other tensor shares, so nothing can write or replace their storage.
pub struct Weights {
    gate: Tensor,
    gate_bias: Option<Tensor>,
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
        let has_weight = |name: &&str| vb.contains_tensor(&format!("{name}.weight"));
        let router = names::ROUTERS.into_iter().find(has_weight).ok_or_else(|| {
            invalid("vb", format!("has no router, such as {}", path(vb, "gate.weight")))
        })?;
        for (what, names) in names::UNSUPPORTED {
            refuse(vb, "", names, what)?;
        }
        refuse(vb, router, &names::QUANTISED, QUANTISED)?;
        refuse_extras(vb, names::SHARED_GATE)?;
        Ok(Self {
            gate: weight(vb, router)?,
            // Rounding a bias would change which experts are chosen.
            gate_bias: optional(vb, &format!("{router}.bias"), DType::F32)?,
            bias: selection_bias(vb)?,
            experts: experts(vb, all, own)?,
            shared: shared(vb)?,
            shared_gate: optional(vb, &format!("{}.weight", names::SHARED_GATE), vb.dtype())?,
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
            gate_bias: self.gate_bias.as_ref().map(view).transpose()?,
            bias: self.bias.as_ref().map(view).transpose()?,
            experts: self.experts.iter().map(expert).collect::<Result<_>>()?,
            shared: self.shared.as_ref().map(expert).transpose()?,
            shared_gate: self.shared_gate.as_ref().map(view).transpose()?,
            owner: Box::new(self),
        })
    }
}

fn path(vb: &VarBuilder<'_>, name: &str) -> String {
    format!("{}.{name}", vb.prefix()).trim_start_matches('.').to_owned()
}

fn unsupported(vb: &VarBuilder<'_>, name: &str, what: &str) -> Error {
    invalid("vb", format!("has `{}`, {what}, which a block cannot use", path(vb, name)))
}

/// The first name of `stem` and an ending that is a tensor's.
fn find(vb: &VarBuilder<'_>, stem: &str, endings: &[&str]) -> Option<String> {
    endings.iter().map(|ending| format!("{stem}{ending}")).find(|name| vb.contains_tensor(name))
}

fn refuse(vb: &VarBuilder<'_>, stem: &str, endings: &[&str], what: &str) -> Result<()> {
    find(vb, stem, endings).map_or(Ok(()), |name| Err(unsupported(vb, &name, what)))
}

/// Refuses a projection that is more than one matrix of floats.
fn refuse_extras(vb: &VarBuilder<'_>, projection: &str) -> Result<()> {
    refuse(vb, projection, &names::BIASES, "a bias outside the router")?;
    refuse(vb, projection, &names::QUANTISED, QUANTISED)
}

fn weight(vb: &VarBuilder<'_>, projection: &str) -> Result<Tensor> {
    private(vb.pp(projection).get_unchecked("weight")?)
}

fn optional(vb: &VarBuilder<'_>, name: &str, dtype: DType) -> Result<Option<Tensor>> {
    vb.contains_tensor(name).then(|| private(vb.get_unchecked_dtype(name, dtype)?)).transpose()
}

fn selection_bias(vb: &VarBuilder<'_>) -> Result<Option<Tensor>> {
    match (find(vb, "", &names::SELECTION_BIASES), vb.prefix().rsplit_once('.')) {
        (Some(name), _) => optional(vb, &name, DType::F32),
        (None, Some((layer, _))) => {
            optional(&vb.set_prefix(layer), names::BIAS_IN_LAYER, DType::F32)
        }
        (None, None) => Ok(None),
    }
}

fn mlp(vb: &VarBuilder<'_>) -> Result<[Tensor; 3]> {
    names::PROJECTIONS.as_flattened().iter().try_for_each(|name| refuse_extras(vb, name))?;
    let names = names::PROJECTIONS[usize::from(vb.contains_tensor("w1.weight"))];
    let [gate, up, down] = names.map(|name| weight(vb, name));
    Ok([gate?, up?, down?])
}

fn shared(vb: &VarBuilder<'_>) -> Result<Option<[Tensor; 3]>> {
    let endings = [&[".weight", ""][..], &names::QUANTISED].concat();
    let mut found = None;
    for vb in names::SHARED_EXPERTS.map(|name| vb.pp(name)) {
        let has_gate = names::PROJECTIONS.iter().any(|it| find(&vb, it[0], &endings).is_some());
        if has_gate && found.is_none() {
            found = Some(mlp(&vb)?);
            continue;
        }
        let what =
            if has_gate { "a second shared expert" } else { "a fused or ungated shared expert" };
        names::DOWN_PROJECTIONS.iter().try_for_each(|down| refuse(&vb, down, &endings, what))?;
    }
    Ok(found)
}

fn experts(vb: &VarBuilder<'_>, all: usize, own: Range<usize>) -> Result<Vec<[Tensor; 3]>> {
    for name in names::FUSED.as_flattened() {
        refuse_extras(vb, name.trim_end_matches(".weight"))?;
    }
    let Some(names) = names::FUSED.into_iter().find(|names| vb.contains_tensor(names[0])) else {
        return own.map(|id| mlp(&vb.pp("experts").pp(id))).collect();
    };
    let (gate_up, down) = (vb.get_unchecked(names[0])?, vb.get_unchecked(names[1])?);
    let (count, hidden, inner) = down.dims3()?;
    if count != all || gate_up.dims() != [all, 2 * inner, hidden] {
        let [first, second] = names.map(|name| path(vb, name));
        let shapes = format!("{:?} and {:?}", gate_up.dims(), down.dims());
        let reason = format!(
            "has `{first}` and `{second}` of shapes {shapes}, which are not those of {all} experts \
             as [experts, outputs, inputs]"
        );
        return Err(invalid("vb", reason));
    }
    let expert = |id: usize| {
        let half = |first| private(gate_up.get(id)?.narrow(0, first, inner)?);
        Ok([half(0)?, half(inner)?, private(down.get(id)?)?])
    };
    own.map(expert).collect()
}
