//! Sizes and options that several cases draw. Each shrinks toward the small and the plain.

use std::fmt::Debug;

use moeity_core::limits::{MAX_EXPERTS, MAX_GROUPS, MAX_HIDDEN, MAX_SHARED_EXPERTS, MAX_TOP_K};
use moeity_core::{Layout, Router, Score, Spec};
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::select;

use crate::calls::Optional;
use crate::job::Placement;

/// A strategy for a struct, from one for each field.
macro_rules! fields {
    ($name:ident { $($field:ident: $strategy:expr),* $(,)? }) => {
        ($($strategy,)*).prop_map(|($($field,)*)| $name { $($field,)* })
    };
}
pub(crate) use fields;

pub fn one_of<T: Clone + Debug + 'static>(choices: &[T]) -> impl Strategy<Value = T> + use<T> {
    select(choices.to_vec())
}

/// True with this probability.
pub fn chance(probability: f64) -> impl Strategy<Value = bool> {
    proptest::bool::weighted(probability)
}

/// The seed of an input's contents. A smaller one is no simpler.
pub fn seed() -> impl Strategy<Value = u64> {
    any::<u32>().prop_map(u64::from).no_shrink()
}

/// From `least` to `most`: often small, and often at or next to a power of two.
pub fn size(least: usize, most: usize) -> impl Strategy<Value = usize> {
    let edge = (0..=most.ilog2(), 0..3_usize).prop_map(|(power, step)| (1 << power) + step - 1);
    let spread =
        (0..=most.ilog2(), 0..=most).prop_map(|(power, n)| (1 << power) + n % (1 << power));
    prop_oneof![1 => 0..=20_usize, 2 => edge, 2 => spread].prop_map(move |n| n.clamp(least, most))
}

pub fn hidden() -> impl Strategy<Value = usize> {
    let whole_vectors = size(1, 512).prop_map(|vectors| 8 * vectors);
    prop_oneof![3 => size(1, 1024), 3 => whole_vectors, 1 => size(1, MAX_HIDDEN)]
}

/// No more tokens than keep `each` elements for every one of them within `budget`, but one.
pub fn within(tokens: usize, each: usize, budget: usize) -> usize {
    tokens.min((budget / each.max(1)).max(1))
}

pub fn placement() -> impl Strategy<Value = Placement> {
    let uniform = one_of(&[Placement::Dense, Placement::Padded, Placement::Odd]);
    prop_oneof![uniform, any::<u8>().prop_map(Placement::Mixed)]
}

/// A spec with no router and no expert map.
pub fn spec(most_experts: usize, most_top_k: usize) -> impl Strategy<Value = Spec> {
    let published = one_of(&[8, 60, 64, 128, 160, 256, 257, 384, 512, 896]);
    let experts = prop_oneof![3 => size(1, most_experts), 1 => published];
    let top_k = prop_oneof![1..=8_usize, size(1, MAX_TOP_K)];
    let identity = weighted(0.15, 1..=MAX_EXPERTS);
    let shared = weighted(0.2, (size(1, MAX_SHARED_EXPERTS), one_of(&[1.0, 0.4])));
    (experts, top_k, identity, shared).prop_map(move |(experts, top_k, identity, shared)| {
        let logits = experts.min(most_experts);
        let identity = identity.map_or(0, |count| count % logits);
        Spec::new(logits - identity, top_k.min(logits).min(most_top_k))
            .identity_experts(identity)
            .with(shared.filter(|_| identity == 0), |spec, (count, weight)| {
                spec.fused_shared_experts(count.min(most_top_k), weight)
            })
    })
}

/// Sometimes gives the spec an expert map.
pub fn mapped(specs: impl Strategy<Value = Spec>) -> impl Strategy<Value = Spec> {
    (specs, weighted(0.35, size(0, MAX_EXPERTS))).prop_map(|(spec, local)| {
        spec.with(local.map(|local| local.min(spec.computed_experts())), Spec::local_experts)
    })
}

/// Gives the spec a router.
pub fn routed(specs: impl Strategy<Value = Spec>) -> impl Strategy<Value = Spec> {
    let mixer = one_of(&[0.01, 0.0, 0.3, 5.0]).prop_map(|jitter| Score::SparseMixer { jitter });
    let plain = one_of(&[Score::Softmax, Score::Sigmoid, Score::SqrtSoftplus]);
    let score = prop_oneof![7 => plain, 1 => mixer];
    let groups = weighted(0.45, (size(2, MAX_GROUPS), 1..=MAX_GROUPS, any::<bool>()));
    let divisors = [(0.0, 0.0), (0.0, 0.0), (1e-20, 0.0), (1e-6, 0.0), (0.0, 1e-12), (0.5, 2.0)];
    let renormalize = weighted(0.6, one_of(&divisors));
    let scale = one_of(&[1.0, 1.0, 2.5, 0.3, -1.5, 1e-38]);
    let capacity = weighted(0.15, size(0, 64));
    let parts = (specs, score, groups, renormalize, scale, capacity, chance(0.25));
    parts.prop_map(|(spec, score, groups, renormalize, scale, capacity, on_logits)| {
        let router = Router::new(score).scale(scale).with(capacity, Router::expert_capacity);
        let router = if on_logits { router.bias_on_logits() } else { router };
        spec.router(match score {
            Score::SparseMixer { .. } => router,
            _ => router
                .with(renormalize, |router, (eps, floor)| router.renormalize_with(eps, floor))
                .with(groups, |router, groups| grouped(router, &spec, groups)),
        })
    })
}

/// The valid groups that are nearest to the ones drawn.
fn grouped(router: Router, spec: &Spec, (count, keep, by_two): (usize, usize, bool)) -> Router {
    let divisors = (1..=MAX_GROUPS).filter(|&count| spec.logits().is_multiple_of(count));
    let count = divisors.min_by_key(|&d| (d == 1, d.abs_diff(count))).unwrap_or(1);
    let size = spec.logits() / count;
    let keep = (1 + keep % count).max(spec.top_k.div_ceil(size));
    if by_two && size > 1 { router.groups(count, keep) } else { router.groups_by_best(count, keep) }
}

/// Any preset with blocks, or masked rows, of up to `most` rows.
pub fn layout(most: usize) -> impl Strategy<Value = Layout> {
    let presets: [fn(usize) -> Layout; 5] =
        [|_| Layout::sorted(), Layout::contiguous, Layout::aligned, Layout::aiter, Layout::masked];
    (0..presets.len(), size(1, most)).prop_map(move |(preset, rows)| presets[preset](rows))
}
