//! The rules of `docs/routing.md` on inputs whose results are worked out by hand. The conformance
//! suite carries them from the reference to every other backend.

use moeity_core::{
    Combine, Faults, Moe, Permute, Result, RouteInput, Router, Shared, Spec, Status, Stream, View,
    ViewMut, bf16, reference,
};

fn plan(spec: Spec) -> Result<(Moe, Stream)> {
    let backend = reference::backend();
    Ok((Moe::plan(&backend, &spec)?, backend.stream()?))
}

fn input(logits: &[f32], tokens: usize) -> RouteInput<'_> {
    RouteInput::new(View::new(logits, tokens, logits.len() / tokens).unwrap())
}

/// Logits whose softmax is proportional to `shares`.
fn logarithms<const N: usize>(shares: [f32; N]) -> [f32; N] {
    shares.map(f32::ln)
}

/// Logits whose sigmoids are `scores`.
fn log_odds<const N: usize>(scores: [f32; N]) -> [f32; N] {
    scores.map(|score| (score / (1.0 - score)).ln())
}

/// Checks each slot's id and weight, and returns the faults.
#[track_caller]
fn routes(spec: Spec, input: RouteInput<'_>, expected: &[(i64, f32)]) -> Faults {
    let (moe, stream) = plan(spec).unwrap();
    let (tokens, slots, mut status) =
        (input.tokens(), spec.ids_per_token(), Status::new(&stream).unwrap());
    let (mut ids, mut weights) = (vec![7_i64; expected.len()], vec![7_f32; expected.len()]);
    let id_view = ViewMut::new(&mut ids, tokens, slots).unwrap();
    let weight_view = ViewMut::new(&mut weights, tokens, slots).unwrap();
    moe.route(&stream, &input.status(&status), id_view, weight_view).unwrap();
    let found = Vec::from_iter(ids.into_iter().zip(weights));
    let agree = |(a, b): (&(i64, f32), &(i64, f32))| a.0 == b.0 && (a.1 - b.1).abs() <= 1e-6 * b.1;
    assert!(found.iter().zip(expected).all(agree), "found {found:?}, expected {expected:?}");
    status.take().unwrap()
}

fn top_two(router: Router) -> Spec {
    Spec::new(4, 2).router(router)
}

#[test]
fn weights_are_scores_renormalised_and_then_scaled() {
    let (logits, softmax) = (logarithms([1.0, 3.0, 2.0, 4.0]), Router::softmax());
    let routers = [
        (softmax, 1.0),
        (softmax.renormalize(), 0.7),
        (softmax.renormalize_with(0.1, 0.0), 0.8),
        (softmax.renormalize_with(0.1, 2.0), 2.0),
        (softmax.renormalize().scale(2.5), 0.7 / 2.5),
    ];
    for (router, divisor) in routers {
        routes(top_two(router), input(&logits, 1), &[(3, 0.4 / divisor), (1, 0.3 / divisor)]);
    }
    let scaled = input(&logits, 1).expert_scales(View::vector(&[9_f32, 10.0, 9.0, 0.5]));
    routes(top_two(softmax.renormalize()), scaled, &[(3, 2.0 / 7.0), (1, 30.0 / 7.0)]);
    let weights = [(2, 5.0), (0, std::f32::consts::LN_2.sqrt())];
    routes(top_two(Router::sqrt_softplus()), input(&[0.0, -1.0, 25.0, -2.0], 1), &weights);
}

#[test]
fn the_bias_chooses_but_does_not_weigh() {
    let logits = log_odds([0.2, 0.6, 0.5, 0.8]);
    let biased = input(&logits, 1).bias(View::vector(&[0.7_f32, 0.0, 0.0, 0.0]));
    routes(top_two(Router::sigmoid()), biased, &[(0, 0.2), (3, 0.8)]);
}

#[test]
fn saturated_scores_keep_the_order_of_their_logits() {
    routes(top_two(Router::sigmoid()), input(&[50.0, 60.0, 80.0, 70.0], 1), &[(2, 1.0), (3, 1.0)]);
}

#[test]
fn a_nan_logit_loses_and_an_infinite_one_wins() {
    let logits = [f32::NAN, -1e30, f32::INFINITY, f32::NAN];
    routes(top_two(Router::softmax()), input(&logits, 1), &[(2, 1.0), (1, 0.0)]);
}

#[test]
fn a_group_scores_by_its_best_one_or_two() {
    let (logits, sigmoid) = (log_odds([0.9, 0.1, 0.6, 0.7]), Router::sigmoid());
    routes(top_two(sigmoid.groups(2, 1)), input(&logits, 1), &[(3, 0.7), (2, 0.6)]);
    routes(top_two(sigmoid.groups_by_best(2, 1)), input(&logits, 1), &[(0, 0.9), (1, 0.1)]);
}

#[test]
fn hashed_ids_keep_their_order_and_are_checked() -> Result<()> {
    let logits = [logarithms([1.0, 3.0, 2.0, 4.0]); 3].concat();
    let (table, spec) = (View::new(&[0, 2, 3, 4], 2, 2)?, top_two(Router::softmax()));
    let hashed = |input_ids| input(&logits, 3).hashed(table, View::vector(input_ids));
    let (first, skipped) = ([(0, 0.1), (2, 0.2)], [(-1, 0.0); 2]);
    assert_eq!(routes(spec, hashed(&[0, -1, 0]), &[first, skipped, first].concat()), Faults::NONE);
    assert_eq!(routes(spec, hashed(&[0, 2, 0]), &[first, skipped, first].concat()), Faults::BAD_ID);
    let bad_expert = [first, [(3, 0.4), (-1, 0.0)], first].concat();
    assert_eq!(routes(spec, hashed(&[0, 1, 0]), &bad_expert), Faults::BAD_ID);
    Ok(())
}

#[test]
fn sparsemixer_shares_among_close_logits() {
    // 10 and 9.9 are within 2 % of each other, and 9 is of neither.
    let share = 1.0 / (1.0 + (9.9_f32 - 10.0).exp());
    let spec = top_two(Router::sparse_mixer(0.01));
    routes(spec, input(&[9.9, 0.0, 10.0, 9.0], 1), &[(2, share), (0, 1.0)]);
}

#[test]
fn capacity_starts_afresh_in_each_sequence() {
    let spec = Spec::new(2, 1).router(Router::softmax().expert_capacity(1));
    let logits = [logarithms([1.0, 3.0]); 4].concat();
    let (kept, dropped) = ((1, 0.75), (-1, 0.0));
    routes(spec, input(&logits, 4), &[kept, dropped, dropped, dropped]);
    routes(spec, input(&logits, 4).sequence_length(3), &[kept, dropped, dropped, kept]);
    let masked = input(&logits, 4).mask(View::vector(&[0_u8, 1, 1, 1]));
    routes(spec, masked, &[dropped, kept, dropped, dropped]);
}

#[test]
fn fused_shared_experts_are_outside_the_sum_and_padding_has_none() {
    let spec = top_two(Router::softmax().renormalize().scale(2.0)).fused_shared_experts(1, 0.4);
    let logits = [logarithms([1.0, 3.0, 0.5, 0.5]); 2].concat();
    let expected = [[(1, 1.5), (0, 0.5), (4, 0.4)], [(-1, 0.0); 3]].concat();
    routes(spec, input(&logits, 2).token_count(View::vector(&[1])), &expected);
    routes(spec, input(&logits, 2).mask(View::vector(&[1_u8, 0])), &expected);
}

/// Combines one token whose rows have one value each.
fn combined<'a>(
    spec: Spec,
    (ids, weights, rows): (&'a [i32], &'a [f32], &'a [f32]),
    options: impl FnOnce(Combine<'_>) -> Combine<'_>,
) -> Result<f32> {
    let ((moe, stream), mut sum) = (plan(spec)?, [f32::NAN]);
    let (rows, output) = (View::new(rows, rows.len(), 1)?, ViewMut::vector(&mut sum));
    let combine = Combine::by_assignment(rows, View::vector(ids), View::vector(weights), output);
    moe.combine(&stream, options(combine)).map(|()| sum[0])
}

#[test]
fn combine_fuses_in_slot_order_from_plus_zero() -> Result<()> {
    let sum = |weights, rows| combined(Spec::new(4, 3), (&[2, 1, 0], weights, rows), |c| c);
    assert_eq!(sum(&[1.0; 3], &[1e8, -1e8, 1.0])?, 1.0);
    assert_eq!(sum(&[1.0; 3], &[1.0, 1e8, -1e8])?, 0.0);
    assert_eq!(sum(&[1.0; 3], &[-0.0; 3])?.to_bits(), 0);
    // 4097² is odd and above 2²⁴, so a product that is rounded first loses the 1.
    assert_eq!(sum(&[1.0, 4097.0, 0.0], &[-16_785_408.0, 4097.0, 0.0])?, 1.0);
    Ok(())
}

#[test]
fn combine_rounds_once() -> Result<()> {
    let ((moe, stream), mut sum) = (plan(Spec::new(4, 3))?, [bf16::ZERO]);
    let rows = [256.0, 1.0, 1.0].map(bf16::from_f32);
    let (ids, weights) = (View::vector(&[0, 1, 2]), View::vector(&[1_f32; 3]));
    let combine =
        Combine::by_assignment(View::new(&rows, 3, 1)?, ids, weights, ViewMut::vector(&mut sum));
    moe.combine(&stream, combine)?;
    assert_eq!(sum[0].to_f32(), 258.0);
    Ok(())
}

#[test]
fn combine_takes_each_kind_of_term() -> Result<()> {
    let (spec, token) = (Spec::new(4, 2), (&[1, 3][..], &[0.5, 0.25][..], &[8.0, 4.0][..]));
    fn hundred() -> View<'static> {
        View::vector(&[100_f32])
    }
    assert_eq!(combined(spec, token, |c| c)?, 5.0);
    assert_eq!(combined(spec, token, |c| c.weights_applied())?, 12.0);
    assert_eq!(combined(spec.weight_on_input(), token, |c| c)?, 12.0);
    assert_eq!(combined(spec, token, |c| c.shared(Shared::new(hundred())))?, 105.0);
    let gated = Shared::new(hundred()).gate(View::vector(&[0_f32]));
    assert_eq!(combined(spec, token, |c| c.shared(gated))?, 55.0);
    let identity = Spec::new(3, 2).identity_experts(1);
    assert_eq!(combined(identity, token, |c| c.identity_input(hundred()))?, 29.0);
    let map = View::vector(&[-1, -1, 0, 1]);
    assert_eq!(combined(spec.local_experts(2), token, |c| c.expert_map(map))?, 1.0);
    Ok(())
}

#[test]
fn weights_reach_the_input_only_if_the_spec_says_so() -> Result<()> {
    let spec = Spec::new(4, 2);
    for (spec, expected) in [(spec, [8.0, 8.0]), (spec.weight_on_input(), [2.0, 4.0])] {
        let ((moe, stream), mut rows) = (plan(spec)?, [0_f32; 2]);
        let output = ViewMut::new(&mut rows, 2, 1)?;
        let permute = Permute::new(View::vector(&[8_f32]), View::vector(&[1, 0]), output);
        moe.permute(&stream, permute.weights(View::vector(&[0.5_f32, 0.25])))?;
        assert_eq!(rows, expected);
    }
    Ok(())
}
