//! What `moeity run` runs: a checkpoint's block on the user's tokens, or the built-in layer.

use std::path::Path;

use moeity::{Activation, MlpSpec, Precision, Router, Spec, WeightFormat, bf16};
use moeity_formats::{Mlp, Model, ModelConfig, StoredExpert, Tensor, TensorFile};

use crate::failure::Result;

/// Where the router's logits come from.
#[derive(Clone)]
pub enum Gate {
    /// The gate's linear layer, `[experts, hidden]`.
    Weights(Tensor),
    /// Recorded logits, `[tokens, experts]`.
    Logits(Tensor),
}

#[derive(Clone)]
pub struct Workload {
    pub name: String,
    pub config: Option<ModelConfig>,
    /// Its number, and how many the model has.
    pub layer: usize,
    pub layers: usize,
    pub spec: Spec,
    pub hidden: Tensor,
    pub gate: Gate,
    pub gate_bias: Option<Tensor>,
    pub selection_bias: Option<Tensor>,
    pub experts: Vec<StoredExpert>,
    pub shared: Option<StoredExpert>,
    pub shared_gate: Option<Tensor>,
    /// Of the routed experts, and of the shared one.
    activations: [Activation; 2],
    pub precision: Precision,
    is_f16: bool,
}

impl Workload {
    /// Checks all that it can before the weights, which may have to download.
    pub fn load(model: &Path, layer: usize, input: &Path) -> Result<Self> {
        let input = TensorFile::open(input)?;
        let model = Model::find(model)?;
        let config = model.config();
        let hidden = input.floats("hidden", &[None, Some(config.row_width()?)])?;
        let block = model.block(layer)?;
        Ok(Self {
            name: format!("{} layer {layer}", config.model_type),
            config: Some(config.clone()),
            layer,
            layers: config.layers().unwrap_or(layer + 1),
            spec: config.spec,
            hidden,
            gate: Gate::Weights(block.gate),
            gate_bias: block.gate_bias,
            selection_bias: block.bias,
            activations: [block.activation, block.shared_activation],
            precision: Precision::F32,
            is_f16: model.is_f16(),
            experts: block.experts,
            shared: block.shared,
            shared_gate: block.shared_gate,
        })
    }

    /// A real model's routing, over experts narrow enough for the simulator and the reference.
    pub fn built_in() -> Result<Self> {
        const TOP_K: usize = 8;
        const HIDDEN: usize = 256;
        const INTERMEDIATE: usize = 128;
        let recording: &[u8] = include_bytes!("../../data/granite-logits.safetensors");
        let logits = TensorFile::from_bytes("the built-in logits", recording)?.tensor("logits")?;
        let mut random = fastrand::Rng::with_seed(12);
        let mut matrix = |rows: usize, cols: usize, variance: f32| {
            let bound = (3.0 * variance).sqrt();
            let values = (0..rows * cols).map(|_| (2.0 * random.f32() - 1.0) * bound);
            Tensor::new(values.map(bf16::from_f32).collect(), &[rows, cols])
        };
        let hidden = matrix(logits.rows(), HIDDEN, 1.0);
        let mut linear = |outputs, inputs| matrix(outputs, inputs, 1.0 / inputs as f32);
        let expert = |_| {
            let (gate, up) = (linear(INTERMEDIATE, HIDDEN), linear(INTERMEDIATE, HIDDEN));
            Mlp::new(gate, up, linear(HIDDEN, INTERMEDIATE)).into()
        };
        Ok(Self {
            name: "router logits of granite-3.1-1b-a400m layer 12, seeded experts".to_owned(),
            config: None,
            layer: 0,
            layers: 1,
            spec: Spec::new(logits.cols(), TOP_K).router(Router::softmax().renormalize()),
            hidden,
            experts: (0..logits.cols()).map(expert).collect(),
            gate: Gate::Logits(logits),
            gate_bias: None,
            selection_bias: None,
            activations: [Activation::Silu; 2],
            precision: Precision::F32,
            is_f16: false,
            shared: None,
            shared_gate: None,
        })
    }

    pub fn in_precision(self, precision: Precision) -> Self {
        let is_f16 = self.is_f16 || self.formats().contains(&WeightFormat::F16);
        let precision =
            if precision == Precision::BF16 && is_f16 { Precision::F16 } else { precision };
        Self { precision, ..self }
    }

    /// Whether any matrix of the routed or the shared experts is.
    pub fn is_quantised(&self) -> bool {
        let mut formats =
            self.experts.first().into_iter().chain(&self.shared).flat_map(StoredExpert::formats);
        formats.any(|format| format.float_type().is_none())
    }

    /// Whether int8 is asked for and applies to none of the routed experts' matrices.
    pub fn ignores_int8(&self) -> bool {
        self.precision == Precision::Int8 && !self.formats().iter().any(|it| it.takes_int8())
    }

    /// Of the routed experts' gate, up and down matrices.
    pub fn formats(&self) -> Vec<WeightFormat> {
        self.experts.first().map(StoredExpert::formats).unwrap_or_default()
    }

    /// Of the routed experts, and of the shared one.
    pub fn mlp_specs(&self) -> [MlpSpec; 2] {
        self.activations.map(|it| MlpSpec::new().activation(it).precision(self.precision))
    }

    pub fn tokens(&self) -> usize {
        self.hidden.rows()
    }

    /// The experts' multiply-adds for one token.
    pub fn token_cost(&self) -> usize {
        let cost =
            |it: &StoredExpert| it.formats().len() * it.intermediate_size() * self.hidden.cols();
        self.spec.top_k * self.experts.first().map_or(0, cost)
            + self.shared.as_ref().map_or(0, cost)
    }

    /// The same layer on some of the tokens.
    pub fn with_tokens(&self, tokens: &[usize]) -> Self {
        let gate = match &self.gate {
            Gate::Logits(logits) => Gate::Logits(select_rows(logits, tokens)),
            weights => weights.clone(),
        };
        Self { hidden: select_rows(&self.hidden, tokens), gate, ..self.clone() }
    }
}

fn select_rows(matrix: &Tensor, rows: &[usize]) -> Tensor {
    let mut bytes = Vec::new();
    for &row in rows {
        bytes.extend_from_slice(matrix.slice_rows(row..row + 1).bytes());
    }
    Tensor::from_bytes(bytes, matrix.dtype(), &[rows.len(), matrix.cols()])
}
