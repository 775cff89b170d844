//! Finds a block's tensors.
//!
//! Names vary with the model and with how transformers saved it, so each is looked for. Shapes
//! come from the config, so that weights of another model are refused.

use super::matrix::{Reader, Wanted, codes_of};
use super::{Shards, Source, names};
use crate::model::dense;
use crate::model::expert::{Gate, assemble, mismatch};
use crate::model::traits::Traits;
use crate::{Error, ModelConfig, Result, StoredBlock, StoredExpert, Tensor};

/// Returns the block, and a tensor of it that was not read, if there is one.
pub(crate) fn load(
    config: &ModelConfig,
    source: &dyn Source,
    layer: usize,
) -> Result<(StoredBlock, Option<String>)> {
    let (width, hidden) = (config.expert_width()?, config.row_width()?);
    if width == 0 || hidden == 0 {
        return Err(config.keys.error(format!("has experts of {width} by {hidden}")));
    }
    let (activation, shared_activation) =
        (config.activation(layer)?, config.shared_activation(layer)?);
    let shards = Shards::open(source)?;
    let (base, prefix, router) = find_router(&shards, layer)?;
    let (logits, traits) = (config.spec.logits(), Traits::of(config));
    let shared = find_shared(config, &shards, [&prefix, &base], layer)?;
    let mut module = Module { reader: Reader::new(config, shards), traits, prefix, hidden };

    let bias_name = router.strip_suffix("weight").unwrap_or(&router).to_owned() + "bias";
    let router = module.reader.shards.floats(&router, &[logits, hidden])?;
    let selection_bias =
        config.has_bias.then(|| module.selection_bias(&base, logits)).transpose()?;
    let shards = &mut module.reader.shards;
    let router_bias = module.traits.has_biases || shards.is_unread(&bias_name);
    let router_bias = router_bias.then(|| shards.floats(&bias_name, &[logits])).transpose()?;
    let gate_name = module.prefix.clone() + names::SHARED_GATE;
    let is_gated =
        shared.is_some() && (module.traits.has_shared_gate || shards.contains(&gate_name));
    let shared_gate = is_gated.then(|| shards.floats(&gate_name, &[1, hidden])).transpose()?;
    let experts = module.experts(config.spec.experts, width)?;
    let shared_expert = shared.as_ref().map(|(name, width)| module.shared(name, *width));
    let block = StoredBlock {
        gate: router,
        gate_bias: router_bias,
        bias: selection_bias,
        experts,
        activation,
        shared: shared_expert.transpose()?,
        shared_activation,
        shared_gate,
    };
    let mut prefixes = match module.prefix == base {
        true => vec![base.clone() + "experts.", base + "gate."],
        false => vec![module.prefix],
    };
    prefixes.extend(shared.map(|(name, _)| name));
    let unread = prefixes.iter().flat_map(|it| module.reader.shards.unread(it));
    let is_needless = |name: &str| {
        names::IGNORED.iter().any(|it| name.ends_with(it))
            || has_empty_shared(config) && name.contains(".shared_expert")
    };
    let unused = unread.filter(|name| !is_needless(name)).min();
    Ok((block, unused.cloned()))
}

/// The layer's prefix, the block's, and the name of the router's weight.
fn find_router(shards: &Shards<'_>, layer: usize) -> Result<(String, String, String)> {
    let layers = names::MODELS.map(|model| format!("{model}layers.{layer}."));
    let Some(base) = layers.iter().find(|base| shards.has_prefix(base)) else {
        let reason = format!("has no layer {layer}: no tensor is named `{}*`", layers[0]);
        return Err(Error::input(shards.model(), reason));
    };
    let blocks = names::BLOCKS.map(|block| format!("{base}{block}"));
    for prefix in &blocks {
        if let Some(router) = shards.first(prefix, &names::ROUTERS) {
            return Ok((base.clone(), prefix.clone(), router));
        }
    }
    if shards.has_prefix(&format!("{base}mlp.down_proj.")) {
        return Err(dense(shards.model(), layer));
    }
    let usual = &blocks[0];
    let reason = format!("has no router for layer {layer}, such as `{usual}{}`", names::ROUTERS[0]);
    Err(Error::input(shards.model(), reason))
}

/// transformers saves a shared expert of no width as empty tensors, with its gate.
fn has_empty_shared(config: &ModelConfig) -> bool {
    matches!(config.keys.count(&["shared_expert_intermediate_size"]), Ok(Some(0)))
}

/// The shared expert's prefix, and its intermediate size if the config settles that.
fn find_shared(
    config: &ModelConfig,
    shards: &Shards<'_>,
    places: [&str; 2],
    layer: usize,
) -> Result<Option<(String, Option<usize>)>> {
    let keys = &config.keys;
    let candidates =
        places.into_iter().flat_map(|it| names::SHARED_EXPERTS.map(|name| it.to_owned() + name));
    let found = candidates.into_iter().find(|prefix| shards.has_prefix(prefix));
    let width = match config.model_type {
        "qwen2_moe" => {
            let key = &["shared_expert_intermediate_size"];
            Some(keys.required(key, "the shared expert's intermediate size")?)
        }
        "deepseek_v3" | "glm4_moe" => {
            let key = &["n_shared_experts"];
            let count = keys.count(key)?.unwrap_or(usize::from(!keys.is_null(key)));
            Some(config.expert_width()?.saturating_mul(count))
        }
        "granitemoe" | "mixtral" | "olmoe" | "qwen3_moe" => Some(0),
        _ => has_empty_shared(config).then_some(0),
    };
    let is_stated = |key| matches!(keys.count(&[key]), Ok(Some(1..)));
    let is_needed = width.map_or_else(
        || Traits::of(config).needs_shared || names::SHARED_KEYS.into_iter().any(is_stated),
        |width| width > 0,
    );
    let refuse =
        |reason: &str| Err(Error::input(shards.model(), format!("layer {layer} {reason}")));
    match found {
        Some(prefix) if width == Some(0) && prefix.ends_with("shared_experts.") => {
            refuse("has shared experts, but its config gives none")
        }
        Some(_) if width == Some(0) => Ok(None),
        None if is_needed => refuse(&format!(
            "lacks the shared expert of its config: no tensor is named `{}shared_expert*`",
            places[0]
        )),
        found => Ok(found.map(|prefix| (prefix, width))),
    }
}

struct Module<'a> {
    reader: Reader<'a>,
    traits: Traits,
    prefix: String,
    hidden: usize,
}

impl Module<'_> {
    fn selection_bias(&mut self, layer: &str, logits: usize) -> Result<Tensor> {
        let (shards, usual) = (&mut self.reader.shards, names::SELECTION_BIASES[0]);
        let name = shards.first(&self.prefix, &names::SELECTION_BIASES);
        let name = name.or_else(|| shards.first(layer, &[names::BIAS_IN_LAYER]));
        let name = name.unwrap_or_else(|| self.prefix.clone() + usual);
        // Ernie's is a row.
        let shape = if shards.outline(&name)?.1.len() == 2 { &[1, logits][..] } else { &[logits] };
        Ok(shards.floats(&name, shape)?.reshaped(&[logits]))
    }

    fn experts(&mut self, count: usize, width: usize) -> Result<Vec<StoredExpert>> {
        let module = format!("{}experts.", self.prefix);
        let mut stacks = [module.clone(), self.prefix.clone()].into_iter();
        let experts = match stacks.find(|prefix| self.projections(prefix).is_some()) {
            Some(prefix) => self.read(&prefix, Some(count), width)?,
            None => {
                let each = (0..count).map(|id| self.read(&format!("{module}{id}."), None, width));
                each.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect()
            }
        };
        self.checked(&module, experts)
    }

    fn shared(&mut self, prefix: &str, width: Option<usize>) -> Result<StoredExpert> {
        let (gate, up, _) = self.projections(prefix).unwrap_or(names::PROJECTIONS[0]);
        let width = match (width, codes_of(&self.reader.shards, &format!("{prefix}{up}"))) {
            (Some(width), _) => width,
            (None, Some(name)) => {
                let rows = self.reader.shards.outline(&name)?.1.first().copied().unwrap_or(0);
                rows / if gate.is_none() { 2 } else { 1 }
            }
            (None, None) => {
                return Err(self.reader.error(format!("has no tensor `{prefix}{up}.weight`")));
            }
        };
        let expert = self.read(prefix, None, width.max(1))?;
        Ok(self.checked(prefix, expert)?.remove(0))
    }

    /// The names that the projections under `prefix` have, also if one of them is missing.
    fn projections(
        &self,
        prefix: &str,
    ) -> Option<(Option<&'static str>, &'static str, &'static str)> {
        let has = |name: &str| codes_of(&self.reader.shards, &format!("{prefix}{name}")).is_some();
        let mut all = names::PROJECTIONS.into_iter();
        let by_both = all.clone().find(|(gate, up, _)| has(up) && gate.is_none_or(has));
        let by_up = by_both.or_else(|| all.clone().find(|(_, up, _)| has(up)));
        // A stack is usually fused.
        let is_stack = prefix.ends_with(".experts.");
        by_up.or_else(|| all.find(|(gate, _, down)| has(down) && gate.is_none() == is_stack))
    }

    /// One expert, or a `stack` of them.
    fn read(
        &mut self,
        prefix: &str,
        stack: Option<usize>,
        width: usize,
    ) -> Result<Vec<StoredExpert>> {
        let (gate, up, down) = self.projections(prefix).unwrap_or(names::PROJECTIONS[0]);
        let (hidden, Traits { is_gated, is_interleaved, has_biases, .. }) =
            (self.hidden, &self.traits);
        let (gate, fused, rows) = match gate {
            _ if !is_gated => (None, Gate::Absent, width),
            Some(_) => (gate, Gate::Absent, width),
            None if *is_interleaved || up == names::INTERLEAVED => {
                (None, Gate::EvenRows, width.saturating_mul(2))
            }
            None => (None, Gate::FirstHalf, width.saturating_mul(2)),
        };
        let mut ends_with = |projection, shape: [usize; 2]| {
            let name = codes_of(&self.reader.shards, &format!("{prefix}{projection}"));
            let found = name.map(|name| self.reader.shards.outline(&name)).transpose()?;
            Result::Ok(found.is_some_and(|(_, found)| found.len() == 3 && found.ends_with(&shape)))
        };
        // A square matrix cannot tell, but only one of a fused pair can be square.
        let is_transposed = rows != width
            && (rows != hidden && ends_with(up, [hidden, rows])?
                || width != hidden && ends_with(down, [width, hidden])?);
        let mut matrices = |name: &str, shape| {
            let (projection, needs_bias) = (&*format!("{prefix}{name}"), *has_biases);
            self.reader.matrices(&Wanted { projection, stack, shape, is_transposed, needs_bias })
        };
        let gates = gate.map(|gate| matrices(gate, [rows, hidden])).transpose()?;
        let ups = matrices(up, [rows, hidden])?;
        Ok(assemble(gates, &fused, ups, matrices(down, [hidden, width])?))
    }

    fn checked(&self, prefix: &str, experts: Vec<StoredExpert>) -> Result<Vec<StoredExpert>> {
        match mismatch(&experts) {
            None => Ok(experts),
            Some(why) => {
                Err(self.reader.error(format!("`{}` {why}", prefix.trim_end_matches('.'))))
            }
        }
    }
}
