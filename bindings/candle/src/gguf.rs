//! A block's `QTensor`s, under llama.cpp's names, viewed where they lie.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Error, Result};
use moeity::{Activation, DType, MlpWeights, Spec, View, Weight, WeightFormat};

use crate::context::Context;
use crate::views::BlockViews;
use crate::{OrCandle, invalid};

/// A layer's tensor is part of its MoE block if its name has one of these.
const MARKS: [&str; 5] = ["exps.", "_shexp.", "ffn_gate_inp", "exp_probs_b", "ffn_latent"];
const ROUTER: &str = "ffn_gate_inp.weight";

pub struct Reader<'a> {
    context: &'a Context,
    tensors: &'a HashMap<String, Arc<QTensor>>,
    prefix: String,
    /// Every tensor that has been viewed, by its name.
    held: HashMap<String, Arc<QTensor>>,
}

impl<'a> Reader<'a> {
    pub fn new(
        context: &'a Context,
        tensors: &'a HashMap<String, Arc<QTensor>>,
        layer: usize,
    ) -> Self {
        Self { context, tensors, prefix: format!("blk.{layer}."), held: HashMap::new() }
    }

    /// The block with the experts in `own`.
    pub fn block(
        mut self,
        spec: &Spec,
        own: Range<usize>,
        activation: Activation,
    ) -> Result<BlockViews> {
        let (logits, hidden) = (spec.logits(), self.width(ROUTER)?);
        let gate = self.floats(ROUTER, &[logits, hidden])?;
        let gate_bias = self.optional("ffn_gate_inp.bias", &[logits])?;
        // One architecture's converter leaves the ending out.
        let bias = if self.has("exp_probs_b") { "exp_probs_b" } else { "exp_probs_b.bias" };
        let bias = self.optional(bias, &[logits])?;

        let has_only_own =
            self.get("ffn_down_exps.weight")?.shape().dims().starts_with(&[own.len()]);
        let (count, own) =
            if has_only_own { (own.len(), 0..own.len()) } else { (spec.experts, own) };
        let stacked = self.experts("exps", &[count], hidden, activation)?;
        let experts = stacked.unstack(count).or_candle()?.drain(own).collect();

        let has_shared = self.unread().any(|name| name.contains("_shexp."));
        let has_limit =
            matches!(activation, Activation::CappedSilu { .. } | Activation::ClampedSilu { .. });
        if has_shared && has_limit {
            let reason = "has a limit, but in some models the shared expert has a limit of its own \
                          or none; leave out the `_shexp` tensors, and add its output yourself";
            return Err(invalid("activation", reason));
        }
        let shared =
            has_shared.then(|| self.experts("shexp", &[], hidden, activation)).transpose()?;
        let shared_gate = self.optional("ffn_gate_inp_shexp.weight", &[1, hidden])?;

        if let Some(name) = self.unread().min() {
            let reason = format!("has `{name}`, a tensor of the block whose use is unknown");
            return Err(invalid("tensors", reason));
        }
        let owner = Box::new(self.held);
        Ok(BlockViews { gate, gate_bias, bias, experts, shared, shared_gate, owner })
    }

    /// The matrices of one expert, or of a `stack` of them.
    fn experts(
        &mut self,
        kind: &str,
        stack: &[usize],
        hidden: usize,
        activation: Activation,
    ) -> Result<MlpWeights<'static>> {
        let [gate, up, gate_up, down] =
            ["gate", "up", "gate_up", "down"].map(|name| format!("ffn_{name}_{kind}"));
        let inner = self.width(&format!("{down}.weight"))?;
        let down = self.weight(&down, stack, [hidden, inner])?;
        if self.has(&format!("{gate_up}.weight")) {
            let gate_up = self.weight(&gate_up, stack, [inner.saturating_mul(2), hidden])?;
            return Ok(MlpWeights::concatenated(gate_up, down));
        }
        let up = self.weight(&up, stack, [inner, hidden])?;
        // Only Nemotron's experts have no gate. Any other model has lost it.
        if activation == Activation::ReluSquared && !self.has(&format!("{gate}.weight")) {
            return Ok(MlpWeights::ungated(up, down));
        }
        Ok(MlpWeights::gated(self.weight(&gate, stack, [inner, hidden])?, up, down))
    }

    fn weight(&mut self, name: &str, stack: &[usize], size: [usize; 2]) -> Result<Weight<'static>> {
        let (format, view) = self.view(&format!("{name}.weight"), &[stack, &size].concat())?;
        let weight = match view.dtype() {
            DType::U8 => Weight::gguf(format, view),
            _ => Weight::float(view),
        };
        let bias = self.optional(&format!("{name}.bias"), &[stack, &size[..1]].concat())?;
        Ok(bias.into_iter().fold(weight, Weight::bias))
    }

    fn optional(&mut self, name: &str, shape: &[usize]) -> Result<Option<View<'static>>> {
        self.has(name).then(|| self.floats(name, shape)).transpose()
    }

    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<View<'static>> {
        match self.get(name)?.dtype() {
            GgmlDType::F32 | GgmlDType::F16 | GgmlDType::BF16 => Ok(self.view(name, shape)?.1),
            other => Err(self.fault(name, format!("of type {}, not of floats", type_name(other)))),
        }
    }

    /// Rows of floats or of bytes, which last as long as `held`.
    fn view(&mut self, name: &str, shape: &[usize]) -> Result<(WeightFormat, View<'static>)> {
        let tensor = self.get(name)?;
        let Some((format, dtype)) = stored_as(tensor.dtype()) else {
            let (found, known) = (type_name(tensor.dtype()), "Q4_0, Q8_0, Q4_K, Q5_K and Q6_K");
            let reason = format!("of type {found}; only F32, F16, BF16, {known} can be run");
            return Err(self.fault(name, reason));
        };
        let (theirs, ours) = (tensor.device(), &self.context.device);
        if !theirs.same_device(ours) {
            let (theirs, ours) = (theirs.location(), ours.location());
            return Err(self.fault(name, format!("on {theirs:?}, not the workspace's {ours:?}")));
        }
        let found = tensor.shape().dims();
        if !without_leading_ones(found).eq(without_leading_ones(shape)) {
            return Err(self.fault(name, format!("of shape {found:?}, expected {shape:?}")));
        }
        let (values, leading) = shape.split_last().expect("no tensor of a block is a scalar");
        let rows = leading.iter().copied().fold(1, usize::saturating_mul);
        let row_bytes = (values / format.block_values()).saturating_mul(format.block_bytes());
        // `QTensor::new` takes any shape for any storage.
        let (bytes, needed) = (tensor.storage_size_in_bytes(), rows.saturating_mul(row_bytes));
        if bytes != needed {
            return Err(self.fault(name, format!("with {bytes} bytes, but its shape has {needed}")));
        }
        self.held.insert(format!("{}{name}", self.prefix), tensor.clone());
        let (address, cols) = (address(tensor)?, row_bytes / dtype.size());
        // SAFETY: the storage has these bytes and is on our device. `held` keeps it, and candle has
        // no way to write or move the storage of a shared `QTensor`.
        let view = unsafe { View::from_raw(address, dtype, rows, cols, cols) }.or_candle()?;
        Ok((format, view))
    }

    /// The values in a row.
    fn width(&self, name: &str) -> Result<usize> {
        self.get(name)?
            .shape()
            .dims()
            .last()
            .copied()
            .ok_or_else(|| self.fault(name, "as a scalar"))
    }

    fn get(&self, name: &str) -> Result<&'a Arc<QTensor>> {
        let name = format!("{}{name}", self.prefix);
        self.tensors.get(&name).ok_or_else(|| invalid("tensors", format!("has no `{name}`")))
    }

    fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(&format!("{}{name}", self.prefix))
    }

    /// The block's tensors that have not been viewed. Activations' scales are never used.
    fn unread(&self) -> impl Iterator<Item = &String> {
        self.tensors.keys().filter(|name| {
            let is_ours =
                name.starts_with(&self.prefix) && MARKS.iter().any(|mark| name.contains(mark));
            is_ours && !self.held.contains_key(*name) && !name.ends_with(".input_scale")
        })
    }

    fn fault(&self, name: &str, reason: impl AsRef<str>) -> Error {
        invalid("tensors", format!("has `{}{name}` {}", self.prefix, reason.as_ref()))
    }
}

/// The format, and the type of a view of it.
fn stored_as(dtype: GgmlDType) -> Option<(WeightFormat, DType)> {
    Some(match dtype {
        GgmlDType::F32 => (WeightFormat::F32, DType::F32),
        GgmlDType::F16 => (WeightFormat::F16, DType::F16),
        GgmlDType::BF16 => (WeightFormat::BF16, DType::BF16),
        GgmlDType::Q4_0 => (WeightFormat::Q4_0, DType::U8),
        GgmlDType::Q8_0 => (WeightFormat::Q8_0, DType::U8),
        GgmlDType::Q4K => (WeightFormat::Q4K, DType::U8),
        GgmlDType::Q5K => (WeightFormat::Q5K, DType::U8),
        GgmlDType::Q6K => (WeightFormat::Q6K, DType::U8),
        _ => return None,
    })
}

/// As llama.cpp and the names of files spell it.
fn type_name(dtype: GgmlDType) -> String {
    format!("{dtype:?}").replace('K', "_K")
}

/// A file may have them or not.
fn without_leading_ones(shape: &[usize]) -> impl Iterator<Item = &usize> {
    shape.iter().skip_while(|&&size| size == 1)
}

/// `data` would copy a GPU's tensor to the host, and `device_ptr` is an error on the CPU.
fn address(tensor: &QTensor) -> Result<u64> {
    let start = match tensor.device() {
        Device::Cpu => match tensor.data()? {
            Cow::Borrowed(bytes) => bytes.as_ptr(),
            Cow::Owned(_) => return Err(invalid("tensors", "has one that candle does not lend")),
        },
        _ => tensor.device_ptr()?,
    };
    Ok(start.expose_provenance() as u64)
}
