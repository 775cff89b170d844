//! A block's tensors in a GGUF file.

use moeity_core::{DType, WeightFormat};
use serde_json::Value;

use super::{Gguf, types};
use crate::model::expert::{Encoding, Gate, Matrix, assemble, mismatch};
use crate::model::traits::Traits;
use crate::{Error, ModelConfig, Result, StoredBlock, StoredExpert, Tensor};

/// A layer's tensor is part of its MoE block if its name has one of these.
const MARKS: [&str; 5] = ["exps.", "_shexp.", "ffn_gate_inp", "exp_probs_b", "ffn_latent"];

impl Gguf {
    /// Returns the block, and a tensor of it that was not read, if there is one.
    pub fn block(
        &self,
        config: &ModelConfig,
        layer: usize,
    ) -> Result<(StoredBlock, Option<String>)> {
        let (logits, hidden, traits) =
            (config.spec.logits(), config.row_width()?, Traits::of(config));
        let prefix = format!("blk.{layer}.");
        let mut reader = Reader { file: self, prefix, traits, hidden, read: Vec::new() };
        let router = reader.floats("ffn_gate_inp.weight", &[logits, hidden])?;
        let router_bias =
            reader.optional("ffn_gate_inp.bias", reader.traits.has_biases, &[logits])?;
        // One architecture's converter leaves the ending out.
        let bias = if reader.has("exp_probs_b") { "exp_probs_b" } else { "exp_probs_b.bias" };
        let selection_bias = reader.optional(bias, config.has_bias, &[logits])?;
        let experts = reader.experts("exps", Some(config.spec.experts), config.expert_width()?)?;

        let has_shared = reader.traits.needs_shared
            || self.states_shared_expert()
            || ["gate", "up", "down"]
                .iter()
                .any(|it| reader.has(&format!("ffn_{it}_shexp.weight")));
        let (mut shared, mut shared_gate) = (None, None);
        if has_shared {
            let down = self.find(&format!("{}ffn_down_shexp.weight", reader.prefix));
            let width = down.and_then(|(_, entry)| entry.shape.last().copied());
            let missing = || reader.missing("ffn_down_shexp.weight");
            shared = reader.experts("shexp", None, width.ok_or_else(missing)?)?.pop();
            let is_needed = reader.traits.has_shared_gate;
            let gate = reader.optional("ffn_gate_inp_shexp.weight", is_needed, &[hidden])?;
            shared_gate = gate.map(|gate| gate.reshaped(&[1, hidden]));
        }
        let block = StoredBlock {
            gate: router,
            gate_bias: router_bias,
            bias: selection_bias,
            experts,
            activation: config.activation(layer)?,
            shared,
            shared_activation: config.shared_activation(layer)?,
            shared_gate,
        };
        let names = self.parts.iter().flat_map(|part| part.header.tensors.keys());
        let unused = names.filter(|name| {
            let is_ours =
                name.starts_with(&reader.prefix) && MARKS.iter().any(|it| name.contains(it));
            is_ours && !reader.read.contains(name) && !name.ends_with(".input_scale")
        });
        Ok((block, unused.min().cloned()))
    }

    fn states_shared_expert(&self) -> bool {
        let is_shared = |key: &str| {
            key.ends_with(".expert_shared_count")
                || key.ends_with(".expert_shared_feed_forward_length")
        };
        let mut metadata = self.parts[0].header.metadata.iter();
        metadata.any(|(key, value)| is_shared(key) && Value::as_u64(value) > Some(0))
    }
}

struct Reader<'a> {
    file: &'a Gguf,
    prefix: String,
    traits: Traits,
    hidden: usize,
    read: Vec<String>,
}

impl Reader<'_> {
    /// One expert, or a `stack` of them.
    fn experts(
        &mut self,
        kind: &str,
        stack: Option<usize>,
        width: usize,
    ) -> Result<Vec<StoredExpert>> {
        let (hidden, is_gated) = (self.hidden, self.traits.is_gated);
        let is_fused = self.has(&format!("ffn_gate_up_{kind}.weight"));
        let mut matrices = |name, shape| self.matrices(&format!("ffn_{name}_{kind}"), stack, shape);
        let (gates, fused, ups) = if is_fused {
            (None, Gate::FirstHalf, matrices("gate_up", [width.saturating_mul(2), hidden])?)
        } else {
            let gates = is_gated.then(|| matrices("gate", [width, hidden])).transpose()?;
            (gates, Gate::Absent, matrices("up", [width, hidden])?)
        };
        let experts = assemble(gates, &fused, ups, matrices("down", [hidden, width])?);
        match mismatch(&experts) {
            None => Ok(experts),
            Some(why) => Err(self.error(format!("`{}ffn_*_{kind}` {why}", self.prefix))),
        }
    }

    fn matrices(
        &mut self,
        name: &str,
        stack: Option<usize>,
        shape: [usize; 2],
    ) -> Result<Vec<Matrix>> {
        let stacked = |shape: &[usize]| [stack.as_slice(), shape].concat();
        let (format, codes) = self.tensor(&format!("{name}.weight"), &stacked(&shape))?;
        let encoding = format.float_type().map_or(Encoding::Gguf(format), |_| Encoding::Float);
        let bias =
            self.optional(&format!("{name}.bias"), self.traits.has_biases, &stacked(&shape[..1]))?;
        Ok(Matrix { bias, ..Matrix::new(shape, encoding, codes) }.unstack(stack.unwrap_or(1)))
    }

    fn optional(&mut self, name: &str, is_needed: bool, shape: &[usize]) -> Result<Option<Tensor>> {
        (is_needed || self.has(name)).then(|| self.floats(name, shape)).transpose()
    }

    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        match self.tensor(name, shape)? {
            (format, tensor) if format.float_type().is_some() => Ok(tensor),
            (format, _) => Err(self.error(format!(
                "`{}{name}` has type {}, expected f32, f16 or bf16",
                self.prefix,
                types::name_of(format)
            ))),
        }
    }

    /// Floats of `shape`, or else rows of bytes.
    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<(WeightFormat, Tensor)> {
        let found = self.file.find(&format!("{}{name}", self.prefix));
        let (part, entry) = found.ok_or_else(|| self.missing(name))?;
        let name = format!("{}{name}", self.prefix);
        let Some(format) = WeightFormat::from_gguf_type(entry.ggml_type) else {
            let (kind, runnable) = (types::name(entry.ggml_type), types::runnable());
            return Err(part.error(format!("`{name}` has type {kind}; only {runnable} can be run")));
        };
        // Leading dimensions of 1 may be written or not.
        let trimmed =
            |shape: &[usize]| Vec::from_iter(shape.iter().copied().skip_while(|&it| it == 1));
        if shape.contains(&0) {
            return Err(part.error(format!("`{name}` is empty: its shape is to be {shape:?}")));
        } else if trimmed(&entry.shape) != trimmed(shape) {
            let found = &entry.shape;
            return Err(part.error(format!("`{name}` has shape {found:?}, expected {shape:?}")));
        }
        let mut shape = shape.to_vec();
        if let (None, Some(cols)) = (format.float_type(), shape.last_mut()) {
            *cols = *cols / format.block_values() * format.block_bytes();
        }
        let dtype = format.float_type().unwrap_or(DType::U8);
        self.read.push(name);
        Ok((format, Tensor::within(part.storage.clone(), entry.bytes.clone(), dtype, &shape)))
    }

    fn has(&self, name: &str) -> bool {
        self.file.find(&format!("{}{name}", self.prefix)).is_some()
    }

    fn missing(&self, name: &str) -> Error {
        self.error(format!("has no tensor `{}{name}`", self.prefix))
    }

    fn error(&self, reason: String) -> Error {
        Error::input(self.file.path(), reason)
    }
}
