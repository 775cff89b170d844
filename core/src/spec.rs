use crate::limits::{MAX_EXPERTS, MAX_SHARED_EXPERTS, MAX_TOP_K, at_most, positive};
use crate::{Error, Result, Router};

/// What a model fixes about its MoE layers. [`Moe::plan`](crate::Moe::plan) checks it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct Spec {
    /// Routed experts that have weights.
    pub experts: usize,
    /// Experts chosen for each token.
    pub top_k: usize,
    /// `None` if the ids come from another router.
    pub router: Option<Router>,
    /// Routed experts, with ids from `experts` up, that return their input.
    pub identity_experts: usize,
    /// Experts, with ids from `experts` up, that every token takes after its routed ones.
    pub fused_shared_experts: usize,
    /// The weight of each of those.
    pub shared_weight: f32,
    /// Whether the weight multiplies an expert's input instead of its output.
    pub weight_on_input: bool,
    /// How many experts this device holds, if calls come with an expert map.
    pub local_experts: Option<usize>,
}

impl Spec {
    /// `top_k` of `experts` for each token, with no router yet.
    pub fn new(experts: usize, top_k: usize) -> Self {
        Self {
            experts,
            top_k,
            router: None,
            identity_experts: 0,
            fused_shared_experts: 0,
            shared_weight: 1.0,
            weight_on_input: false,
            local_experts: None,
        }
    }

    /// Routes with `router`.
    pub fn router(self, router: Router) -> Self {
        Self { router: Some(router), ..self }
    }

    /// Adds `count` experts that return their input (LongCat). They have logits and no rows.
    pub fn identity_experts(self, count: usize) -> Self {
        Self { identity_experts: count, ..self }
    }

    /// Gives every token `count` more ids, for shared experts that run in the routed experts'
    /// GEMM. `weight` is theirs as it stands: it is neither renormalised nor scaled.
    pub fn fused_shared_experts(self, count: usize, weight: f32) -> Self {
        Self { fused_shared_experts: count, shared_weight: weight, ..self }
    }

    /// Applies the weights in permute instead of in combine (Llama 4).
    pub fn weight_on_input(self) -> Self {
        Self { weight_on_input: true, ..self }
    }

    /// For engines where every rank sees every token and all-reduces: this device holds `count`
    /// experts, which an expert map names in each sort and combine.
    pub fn local_experts(self, count: usize) -> Self {
        Self { local_experts: Some(count), ..self }
    }

    /// Logits of one token: routed and identity experts.
    pub fn logits(&self) -> usize {
        self.experts.saturating_add(self.identity_experts)
    }

    /// Ids and weights of one token: `top_k`, and one for each fused shared expert.
    pub fn ids_per_token(&self) -> usize {
        self.top_k.saturating_add(self.fused_shared_experts)
    }

    /// Experts that get rows, on all devices together: routed and fused shared ones.
    pub fn computed_experts(&self) -> usize {
        self.experts.saturating_add(self.fused_shared_experts)
    }

    /// Checks the spec as planning does, without a backend.
    pub fn validate(&self) -> Result<()> {
        self.validated().map(drop)
    }

    pub(crate) fn validated(mut self) -> Result<Self> {
        positive("experts", self.experts)?;
        positive("top_k", self.top_k)?;
        at_most("the number of experts", self.logits(), MAX_EXPERTS)?;
        at_most("top_k", self.top_k, MAX_TOP_K)?;
        at_most(
            "the number of fused shared experts",
            self.fused_shared_experts,
            MAX_SHARED_EXPERTS,
        )?;
        if self.top_k > self.logits() {
            let reason = format!("is {}, but there are only {} experts", self.top_k, self.logits());
            return Err(Error::invalid("top_k", reason));
        }
        if self.identity_experts > 0 && self.fused_shared_experts > 0 {
            let reason = "and fused shared experts would take the same ids; use one or the other";
            return Err(Error::invalid("identity_experts", reason));
        }
        if !self.shared_weight.is_finite() {
            let reason = format!("is {}, not finite", self.shared_weight);
            return Err(Error::invalid("shared_weight", reason));
        }
        if let Some(local) = self.local_experts {
            at_most("the number of local experts", local, self.computed_experts())?;
        }
        if let Some(router) = self.router {
            self.router = Some(router.validated(self.logits(), self.top_k)?);
        }
        Ok(self)
    }
}
