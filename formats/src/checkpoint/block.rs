//! The names and shapes of a block's tensors.
//!
//! Names vary with the model and with how transformers saved it, so each is looked for. Shapes
//! come from the config, so that weights of another model are refused.

use super::{Block, Mlp, Shards, dense};
use crate::{Error, ModelConfig, Result, Tensor};

const MODULES: [&str; 2] = ["mlp", "block_sparse_moe"];
const GATES: [&str; 3] = ["gate.weight", "router.layer.weight", "router.weight"];
/// Gate and up rows, then down, of all experts in one tensor each.
const FUSED: [[&str; 2]; 2] = [
    ["input_linear.weight", "output_linear.weight"],
    ["experts.gate_up_proj", "experts.down_proj"],
];
/// Gate, up and down of one expert.
const PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
const MIXTRAL_PROJECTIONS: [&str; 3] = ["w1", "w3", "w2"];

pub(super) fn load(config: &ModelConfig, shards: Shards<'_>, layer: usize) -> Result<Block> {
    let (keys, experts, hidden) = (&config.keys, config.spec.experts, config.row_width()?);
    let width_key = match config.model_type {
        "granitemoe" | "mixtral" | "olmoe" => "intermediate_size",
        _ => "moe_intermediate_size",
    };
    let width = keys.required(&[width_key], "the experts' intermediate size")?;
    let (shared_name, shared_width) = match config.model_type {
        "qwen2_moe" => {
            let key = &["shared_expert_intermediate_size"];
            ("shared_expert", keys.required(key, "the shared expert's intermediate size")?)
        }
        "deepseek_v3" | "glm4_moe" => {
            let key = &["n_shared_experts"];
            let count = keys.count(key)?.unwrap_or(usize::from(!keys.is_null(key)));
            ("shared_experts", width.saturating_mul(count))
        }
        _ => ("", 0),
    };

    let (prefix, gate) = find_gate(&shards, layer)?;
    if shared_width == 0 && shards.has_prefix(&format!("{prefix}shared_experts.")) {
        let reason = format!("layer {layer} has shared experts, but its config gives none");
        return Err(Error::input(shards.model(), reason));
    }
    let mut module = Module { shards, prefix, hidden };
    let gate = module.floats(gate, [experts, hidden])?;
    let bias = config.has_bias.then(|| module.floats("gate.e_score_correction_bias", [experts]));
    let shared = (shared_width > 0).then(|| module.mlp(shared_name, shared_width));
    let shared_gate = (shared.is_some() && config.model_type == "qwen2_moe")
        .then(|| module.floats("shared_expert_gate.weight", [1, hidden]));
    let block = Block {
        gate,
        bias: bias.transpose()?,
        experts: module.experts(experts, width)?,
        shared: shared.transpose()?,
        shared_gate: shared_gate.transpose()?,
    };
    module.check_one_type("experts", &block.experts)?;
    module.check_one_type(shared_name, block.shared.as_slice())?;
    Ok(block)
}

/// The block's prefix, and the name of its gate.
fn find_gate(shards: &Shards<'_>, layer: usize) -> Result<(String, &'static str)> {
    // A model saved without its head has no `model.`.
    let layers = [format!("model.layers.{layer}."), format!("layers.{layer}.")];
    let Some(base) = layers.iter().find(|base| shards.has_prefix(base)) else {
        let reason = format!("has no layer {layer}: no tensor is named `{}*`", layers[0]);
        return Err(Error::input(shards.model(), reason));
    };
    for prefix in MODULES.map(|module| format!("{base}{module}.")) {
        if let Some(gate) = GATES.iter().find(|gate| shards.contains(&format!("{prefix}{gate}"))) {
            return Ok((prefix, gate));
        }
    }
    if shards.has_prefix(&format!("{base}mlp.down_proj.")) {
        return Err(dense(shards.model(), layer));
    }
    let reason = format!("has no router for layer {layer}, such as `{base}mlp.{}`", GATES[0]);
    Err(Error::input(shards.model(), reason))
}

struct Module<'a> {
    shards: Shards<'a>,
    prefix: String,
    hidden: usize,
}

impl Module<'_> {
    fn contains(&self, name: &str) -> bool {
        self.shards.contains(&format!("{}{name}", self.prefix))
    }

    fn floats<const N: usize>(&mut self, name: &str, shape: [usize; N]) -> Result<Tensor> {
        self.shards.floats(&format!("{}{name}", self.prefix), shape)
    }

    fn mlp(&mut self, name: &str, width: usize) -> Result<Mlp> {
        let is_mixtral = self.contains("experts.0.w1.weight");
        let [gate, up, down] = if is_mixtral { MIXTRAL_PROJECTIONS } else { PROJECTIONS }
            .map(|projection| format!("{name}.{projection}.weight"));
        Ok(Mlp {
            gate: self.floats(&gate, [width, self.hidden])?,
            up: self.floats(&up, [width, self.hidden])?,
            down: self.floats(&down, [self.hidden, width])?,
        })
    }

    fn experts(&mut self, count: usize, width: usize) -> Result<Vec<Mlp>> {
        let Some([gate_up, down]) = FUSED.into_iter().find(|names| self.contains(names[0])) else {
            return (0..count).map(|id| self.mlp(&format!("experts.{id}"), width)).collect();
        };
        let hidden = self.hidden;
        let gate_up = self.floats(gate_up, [count, width.saturating_mul(2), hidden])?;
        let down = self.floats(down, [count, hidden, width])?;
        let half = |index: usize| gate_up.slice_rows(index * width..(index + 1) * width);
        let expert = |id: usize| Mlp {
            gate: half(2 * id),
            up: half(2 * id + 1),
            down: down.slice_rows(id * hidden..(id + 1) * hidden),
        };
        Ok((0..count).map(expert).collect())
    }

    fn check_one_type(&self, name: &str, mlps: &[Mlp]) -> Result<()> {
        let matrices = mlps.iter().flat_map(|mlp| [&mlp.gate, &mlp.up, &mlp.down]);
        let mut dtypes = matrices.map(Tensor::dtype);
        let Some(first) = dtypes.next() else { return Ok(()) };
        match dtypes.find(|&dtype| dtype != first) {
            None => Ok(()),
            Some(other) => Err(Error::input(
                self.shards.model(),
                format!("`{}{name}` mixes the types {first} and {other}", self.prefix),
            )),
        }
    }
}
