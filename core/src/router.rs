use crate::limits::{MAX_GROUPS, at_most, positive};
use crate::{Error, Result};

/// How a token's logits become expert ids and weights. `docs/routing.md` has the contract.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct Router {
    /// The function from logits to scores.
    pub score: Score,
    /// Limits the choice to the best groups of experts.
    pub groups: Option<Groups>,
    /// Divides the weights by their sum.
    pub renormalize: Option<Renormalize>,
    /// Multiplies every routed weight.
    pub scale: f32,
    /// How many assignments of one sequence an expert keeps.
    pub expert_capacity: Option<usize>,
    /// Whether experts are chosen by logit plus selection bias, instead of score plus bias.
    pub bias_on_logits: bool,
}

/// The function from logits to scores.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Score {
    /// Softmax over all experts.
    Softmax,
    /// The logistic function of each logit.
    Sigmoid,
    /// The square root of softplus of each logit.
    SqrtSoftplus,
    /// Phi's: each choice's softmax share among the remaining logits that are close to it.
    SparseMixer {
        /// The model's `router_jitter_noise`.
        jitter: f32,
    },
}

/// Equal runs of experts, of which only the best are eligible.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Groups {
    /// How many groups there are.
    pub count: usize,
    /// How many of them stay eligible.
    pub keep: usize,
    /// How many of its best keys add up to a group's score: 1 or 2.
    pub best: usize,
}

/// The weights are divided by `max(sum + eps, floor)`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Renormalize {
    /// Added to the sum.
    pub eps: f32,
    /// The least divisor.
    pub floor: f32,
}

impl Router {
    /// A router that takes the best scores as they are.
    pub fn new(score: Score) -> Self {
        Self {
            score,
            groups: None,
            renormalize: None,
            scale: 1.0,
            expert_capacity: None,
            bias_on_logits: false,
        }
    }

    /// Scores by softmax over all experts.
    pub fn softmax() -> Self {
        Self::new(Score::Softmax)
    }

    /// Scores by the logistic function.
    pub fn sigmoid() -> Self {
        Self::new(Score::Sigmoid)
    }

    /// Scores by the square root of softplus, as DeepSeek-V4 does.
    pub fn sqrt_softplus() -> Self {
        Self::new(Score::SqrtSoftplus)
    }

    /// Routes as Phi-3.5-MoE does at inference.
    pub fn sparse_mixer(jitter: f32) -> Self {
        Self::new(Score::SparseMixer { jitter })
    }

    /// Keeps `keep` of `count` groups, by the sum of each one's two best keys (DeepSeek-V3).
    /// One group is the same as none.
    pub fn groups(self, count: usize, keep: usize) -> Self {
        Self { groups: Some(Groups { count, keep, best: 2 }), ..self }
    }

    /// Keeps `keep` of `count` groups, by each one's best key (DeepSeek-V2).
    pub fn groups_by_best(self, count: usize, keep: usize) -> Self {
        Self { groups: Some(Groups { count, keep, best: 1 }), ..self }
    }

    /// Divides a token's weights by their sum.
    pub fn renormalize(self) -> Self {
        self.renormalize_with(0.0, 0.0)
    }

    /// Divides a token's weights by `max(sum + eps, floor)`.
    pub fn renormalize_with(self, eps: f32, floor: f32) -> Self {
        Self { renormalize: Some(Renormalize { eps, floor }), ..self }
    }

    /// Multiplies every routed weight by `scale`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Drops what an expert gets beyond its first `capacity` assignments of a sequence (Switch).
    pub fn expert_capacity(self, capacity: usize) -> Self {
        Self { expert_capacity: Some(capacity), ..self }
    }

    /// Chooses experts and groups by logit plus selection bias (Kolibri). The weights are still
    /// the chosen scores.
    pub fn bias_on_logits(self) -> Self {
        Self { bias_on_logits: true, ..self }
    }

    /// Checks the router against its sizes, and returns it without groups if there is only one.
    pub(crate) fn validated(mut self, experts: usize, top_k: usize) -> Result<Self> {
        if !self.scale.is_finite() {
            return Err(Error::invalid("scale", format!("is {}, not finite", self.scale)));
        }
        if let Some(Renormalize { eps, floor }) = self.renormalize {
            finite_and_not_negative("eps", eps)?;
            finite_and_not_negative("floor", floor)?;
        }
        self.groups = self.groups.filter(|groups| (groups.count, groups.keep) != (1, 1));
        if let Some(groups) = self.groups {
            groups.validate(experts, top_k)?;
        }
        if let Score::SparseMixer { jitter } = self.score {
            finite_and_not_negative("jitter", jitter)?;
            if self.groups.is_some() || self.renormalize.is_some() {
                let reason = "is sparsemixer, which has no groups and does not renormalise";
                return Err(Error::invalid("router", reason));
            }
        }
        Ok(self)
    }
}

impl Groups {
    fn validate(self, experts: usize, top_k: usize) -> Result<()> {
        let Self { count, keep, best } = self;
        positive("groups", count)?;
        at_most("the number of groups", count, MAX_GROUPS)?;
        at_most("the number of groups kept", keep, count)?;
        if !experts.is_multiple_of(count) {
            let reason = format!("is {count}, which does not divide {experts} experts");
            return Err(Error::invalid("groups", reason));
        }
        let size = experts / count;
        if !(1..=size.min(2)).contains(&best) {
            let reason = format!("of {size} experts cannot be scored by their best {best} keys");
            return Err(Error::invalid("groups", reason));
        }
        if top_k > keep * size {
            let reason = format!("is {top_k}, but only {} experts are eligible", keep * size);
            return Err(Error::invalid("top_k", reason));
        }
        Ok(())
    }
}

fn finite_and_not_negative(argument: &'static str, value: f32) -> Result<()> {
    if value.is_finite() && value >= 0.0 {
        return Ok(());
    }
    Err(Error::invalid(argument, format!("is {value}, but must be finite and not negative")))
}
