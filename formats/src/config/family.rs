//! What a row of the table of families can say.

use moeity_core::{Activation, Score};

/// What a `model_type` implies. Its defaults, for absent keys, are those of transformers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Family {
    pub name: &'static str,
    pub routing: Routing,
    pub dense: Dense,
    /// The key of the routed experts' intermediate size.
    pub width: &'static str,
    pub inner: Inner,
    pub extra: Extra,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Routing {
    pub score: Scoring,
    /// The spellings of the key that may name the score.
    pub score_keys: &'static [&'static str],
    pub bias: Bias,
    pub norm: Norm,
    /// What is added to the sum when renormalising.
    pub eps: f32,
    pub groups: Grouping,
    /// The spellings of the scale's key, and its default.
    pub scale: (&'static [&'static str], f32),
    pub special: Special,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Scoring {
    /// A config that names another is refused.
    Fixed(Score),
    /// The config's, or else this.
    Written(Score),
    SparseMixer,
}

/// The selection bias.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Bias {
    None,
    OnScores,
    OnLogits,
    /// On the scores if this key, or else this default, says so.
    If(&'static str, bool),
}

/// Whether weights are renormalised.
#[derive(Clone, Copy, Debug)]
pub(super) enum Norm {
    Never,
    Always,
    /// If one of these keys, or else this default, says so.
    If(&'static [&'static str], bool),
    /// A softmax always, and a sigmoid unless `norm_topk_prob` is false.
    SoftmaxOrAsked,
    /// Always, with the floor `moe_norm_min`.
    Floored,
    /// By the p-norm of `moe_normalize_expert_weights`.
    ByPower,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Grouping {
    None,
    /// By their two best keys, with the default groups and groups kept.
    ByTwo(usize, usize),
    /// By their best key, if `topk_method` asks for groups.
    ByMethod,
    /// By their two best keys if there is a bias, and else by the best.
    ByBias,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Special {
    None,
    ExpertScales,
    HashLayers,
    IdentityExperts,
    WeightOnInput,
    /// One expert for each token, and a capacity.
    Capacity,
    /// Keys that change the router in ways that we lack, and must be 0 or false.
    Without(&'static [&'static str]),
}

/// Which layers have no experts.
#[derive(Clone, Copy, Debug)]
pub(super) enum Dense {
    None,
    /// As many of the first as this key, or else this default, says.
    First(&'static str, usize),
    /// Like `First`, unless `mlp_layer_types` or `moe_layer_freq` says otherwise.
    Listed(&'static str, usize),
    /// Those outside `moe_layers_enum`, or else like `Listed`.
    Enumerated(&'static str, usize),
    /// Those off `decoder_sparse_step`, and those of `mlp_only_layers` or else of this default.
    Stepped(&'static [usize]),
    /// Those off `moe_layer_interval`, or outside the start and end indices.
    Interval,
    /// Those outside `moe_layers`, or else off `interleave_moe_layer_step`.
    Interleaved,
    /// Those off `expert_layer_period` and `expert_layer_offset`.
    Periodic,
    /// Those of other kinds in a hybrid's list or pattern, which also gives the number of layers.
    Pattern,
    /// Those off the encoder's sparse step.
    Encoder,
    /// All, unless this key is true.
    Unless(&'static str),
}

/// Where an expert's activation comes from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Inner {
    /// It is named by this key, or else is this.
    Named(&'static str, Activation),
    /// The routed experts have this, and a shared one has `hidden_act`.
    Fixed(Activation),
    /// SiLU within `swiglu_limit`.
    Clamped { shared_too: bool },
    /// SiLU under each layer's limit, with another list for the shared expert.
    Capped,
    /// gpt-oss's, with `swiglu_alpha` and `swiglu_limit`.
    Oai,
    /// Bounded by `mlp_gate_softcap` and `mlp_up_softcap`.
    Softcapped,
}

/// What a block does besides routing, its experts and a shared expert.
#[derive(Clone, Copy, Debug)]
pub(super) enum Extra {
    None,
    /// It ends the sentence "its block …".
    Always(&'static str),
    /// It may halve the sum of the routed and shared experts.
    MayAverage,
}

pub(super) const RENORMALIZE: &[&str] = &["norm_topk_prob", "moe_renormalize"];

impl Routing {
    /// The best scores, as they are.
    pub const fn by(score: Scoring) -> Self {
        Self {
            score,
            score_keys: &["scoring_func", "moe_router_activation_func"],
            bias: Bias::None,
            norm: Norm::Never,
            eps: 0.0,
            groups: Grouping::None,
            scale: (&[], 1.0),
            special: Special::None,
        }
    }

    pub const fn named_by(self, score_keys: &'static [&'static str]) -> Self {
        Self { score_keys, ..self }
    }

    pub const fn bias(self, bias: Bias) -> Self {
        Self { bias, ..self }
    }

    pub const fn norm(self, norm: Norm) -> Self {
        Self { norm, ..self }
    }

    /// Renormalises if `norm_topk_prob`, or else `default`, says so.
    pub const fn asked(self, default: bool) -> Self {
        self.norm(Norm::If(RENORMALIZE, default))
    }

    pub const fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    pub const fn groups(self, groups: Grouping) -> Self {
        Self { groups, ..self }
    }

    pub const fn scale(self, default: f32) -> Self {
        self.scale_by(&["routed_scaling_factor"], default)
    }

    pub const fn scale_by(self, keys: &'static [&'static str], default: f32) -> Self {
        Self { scale: (keys, default), ..self }
    }

    pub const fn special(self, special: Special) -> Self {
        Self { special, ..self }
    }
}

impl Family {
    pub const fn width(self, width: &'static str) -> Self {
        Self { width, ..self }
    }

    /// Its experts have the size that other families give their dense layers.
    pub const fn full_width(self) -> Self {
        self.width("intermediate_size")
    }

    pub const fn inner(self, inner: Inner) -> Self {
        Self { inner, ..self }
    }

    pub const fn extra(self, extra: Extra) -> Self {
        Self { extra, ..self }
    }
}

pub(super) const HIDDEN_ACT: Inner = Inner::Named("hidden_act", Activation::Silu);

pub(super) const fn row(name: &'static str, routing: Routing, dense: Dense) -> Family {
    let width = "moe_intermediate_size";
    Family { name, routing, dense, width, inner: HIDDEN_ACT, extra: Extra::None }
}
