//! What a model and a GEMM fix, and the names of their options.

use std::path::PathBuf;

use moeity::{PassKind, Router, ScaleLayout};
use moeity_formats::ModelConfig;
use pyo3::prelude::*;

use crate::call::With;
use crate::error::{Result, invalid};

/// What a model fixes about its MoE layers.
///
/// `groups` is how many groups of experts there are, and how many of them stay eligible.
/// With `bias_on_logits`, experts are chosen by logit plus bias instead of score plus bias.
#[pyclass(frozen, eq, module = "moeity")]
#[derive(PartialEq)]
pub struct Spec(pub moeity::Spec);

#[pymethods]
impl Spec {
    #[new]
    #[pyo3(signature = (
        experts, top_k, *, score = "softmax", renormalize = false, scale = 1.0, groups = None,
        identity_experts = 0, fused_shared_experts = 0, shared_weight = 1.0, weight_on_input = false,
        local_experts = None, bias_on_logits = false
    ))]
    fn new(
        experts: usize,
        top_k: usize,
        score: &str,
        renormalize: bool,
        scale: f32,
        groups: Option<(usize, usize)>,
        identity_experts: usize,
        fused_shared_experts: usize,
        shared_weight: f32,
        weight_on_input: bool,
        local_experts: Option<usize>,
        bias_on_logits: bool,
    ) -> Result<Self> {
        let router = match score {
            "softmax" => Router::softmax(),
            "sigmoid" => Router::sigmoid(),
            "sqrt_softplus" => Router::sqrt_softplus(),
            _ => {
                return Err(invalid(
                    "score",
                    format!("is {score:?}, not softmax, sigmoid or sqrt_softplus"),
                ));
            }
        };
        let router = router
            .scale(scale)
            .when(renormalize, Router::renormalize)
            .when(bias_on_logits, Router::bias_on_logits)
            .with(groups, |it, (count, keep)| it.groups(count, keep));
        let spec = moeity::Spec::new(experts, top_k)
            .router(router)
            .identity_experts(identity_experts)
            .fused_shared_experts(fused_shared_experts, shared_weight)
            .when(weight_on_input, moeity::Spec::weight_on_input)
            .with(local_experts, moeity::Spec::local_experts);
        Ok(spec.validate().map(|()| Self(spec))?)
    }

    /// The routed experts of a config.json, or of the one in a directory.
    #[staticmethod]
    fn from_config(path: PathBuf) -> Result<Self> {
        Ok(Self(ModelConfig::read(path)?.spec))
    }

    /// Like `from_config`, from the file's text.
    #[staticmethod]
    fn from_json(text: &str) -> Result<Self> {
        Ok(Self(ModelConfig::from_json(text)?.spec))
    }

    /// The same spec for a device that holds `count` experts, where every rank sees every token.
    fn with_local_experts(&self, count: usize) -> Result<Self> {
        let spec = self.0.local_experts(count);
        Ok(spec.validate().map(|()| Self(spec))?)
    }

    /// Routed experts that have weights.
    #[getter]
    fn experts(&self) -> usize {
        self.0.experts
    }

    /// Experts chosen for each token.
    #[getter]
    fn top_k(&self) -> usize {
        self.0.top_k
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// Where each expert's rows go.
#[pyclass(frozen, module = "moeity")]
pub struct Layout(pub moeity::Layout);

#[pymethods]
impl Layout {
    /// By expert, with no padding.
    #[staticmethod]
    fn sorted() -> Self {
        Self(moeity::Layout::sorted())
    }

    /// As vLLM's and SGLang's moe_align_block_size.
    #[staticmethod]
    fn aligned(block: usize) -> Self {
        Self(moeity::Layout::aligned(block))
    }

    /// As aiter's moe_sorting.
    #[staticmethod]
    fn aiter(block: usize) -> Self {
        Self(moeity::Layout::aiter(block))
    }

    /// Each expert starts on a multiple of `block`, for DeepGEMM's contiguous GEMM.
    #[staticmethod]
    fn contiguous(block: usize) -> Self {
        Self(moeity::Layout::contiguous(block))
    }

    /// `max_rows` rows for each expert, for DeepGEMM's masked GEMM.
    #[staticmethod]
    fn masked(max_rows: usize) -> Self {
        Self(moeity::Layout::masked(max_rows))
    }

    /// Keeps the rows of other devices' experts, as vLLM does by default.
    fn keep_remote(&self) -> Self {
        Self(self.0.keep_remote())
    }

    /// The rows that `tokens` tokens can need, with their padding.
    fn rows(&self, spec: &Spec, tokens: usize) -> Result<usize> {
        Ok(self.0.rows(&spec.0, tokens)?)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

pub fn layout_or_sorted(layout: Option<&Layout>) -> moeity::Layout {
    layout.map_or(moeity::Layout::sorted(), |layout| layout.0)
}

pub fn scale_layout(name: &str) -> Result<ScaleLayout> {
    Ok(match name {
        "row_major" => ScaleLayout::RowMajor,
        "column_major" => ScaleLayout::ColumnMajor,
        "ue8m0_row_major" => ScaleLayout::Ue8m0RowMajor,
        "ue8m0_column_major" => ScaleLayout::Ue8m0ColumnMajor,
        _ => {
            return Err(invalid(
                "scale_layout",
                format!("is {name:?}, not [ue8m0_]row_major or [ue8m0_]column_major"),
            ));
        }
    })
}

pub fn pass_kind(kind: Option<&str>) -> Result<PassKind> {
    match kind {
        None => Ok(PassKind::Untagged),
        Some("prefill") => Ok(PassKind::Prefill),
        Some("decode") => Ok(PassKind::Decode),
        Some(other) => Err(invalid("kind", format!("is {other:?}, not prefill or decode"))),
    }
}
