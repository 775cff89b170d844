//! Bad arguments get an error that names them, and nothing is written.

use std::cell::RefCell;
use std::fmt::Debug;

use moeity_core::DType::{self, BF16, F8E4M3Fn, F32, I32, I64, U8};
use moeity_core::{
    Combine, Error, ExpertBatch, Experts, GatedMlp, Layout, MlpWeights, Moe, Permute, Projection,
    Result, RouteInput, Router, RowIndex, ScaleLayout, Shape, Shared, Sort, Spec, Stream, View,
    ViewMut, reference,
};

const UNWRITTEN: u64 = 0x0101_0101_0101_0101;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Damage {
    WrongType,
    RowShort,
    ColumnShort,
    Strided,
}

/// Hands out a call's arguments, one of them damaged.
struct Arguments<'a> {
    memory: RefCell<std::slice::ChunksMut<'a, u64>>,
    damaged: Option<(usize, Damage)>,
    made: RefCell<Vec<(&'static str, Shape)>>,
}

impl<'a> Arguments<'a> {
    fn output(&self, name: &'static str, (mut dtype, mut rows, mut cols): Shape) -> ViewMut<'a> {
        let index = self.made.borrow().len();
        self.made.borrow_mut().push((name, (dtype, rows, cols)));
        let mut gap = 0;
        match self.damaged.filter(|damaged| damaged.0 == index).map(|damaged| damaged.1) {
            Some(Damage::WrongType) => dtype = if dtype == U8 { I64 } else { U8 },
            Some(Damage::RowShort) => rows -= 1,
            Some(Damage::ColumnShort) => cols -= 1,
            Some(Damage::Strided) => gap = 1,
            None => {}
        }
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(self.memory.borrow_mut().next().unwrap());
        let bytes = &mut bytes[..rows * (cols + gap) * dtype.size()];
        ViewMut::from_bytes(bytes, dtype, rows, cols + gap).unwrap().slice_cols(0..cols).unwrap()
    }

    fn input(&self, name: &'static str, shape: Shape) -> View<'a> {
        self.output(name, shape).into_view()
    }
}

/// Damages each argument of a valid call in each way. Only those in `strided` may have row gaps.
fn check_arguments(
    spec: Spec,
    strided: &[&str],
    call: impl Fn(&Moe, &Stream, &Arguments<'_>) -> Result<()>,
) {
    let moe = Moe::plan(&reference::backend(), &spec).unwrap();
    let stream = moe.backend().stream().unwrap();
    let run = |damaged| {
        let mut memory = vec![UNWRITTEN; 16 * 256];
        let chunks = RefCell::new(memory.chunks_mut(256));
        let arguments = Arguments { memory: chunks, damaged, made: RefCell::default() };
        let (result, made) = (call(&moe, &stream, &arguments), arguments.made.take());
        let is_untouched = memory.iter().all(|&word| word == UNWRITTEN);
        assert!(result.is_ok() || is_untouched, "{damaged:?} of {made:?} wrote memory");
        (result, made)
    };
    let (valid, made) = run(None);
    valid.unwrap();
    for (index, (name, (_, rows, _))) in made.into_iter().enumerate() {
        let error = |damage| run(Some((index, damage))).0.err();
        let refused = error(Damage::WrongType);
        assert!(
            matches!(refused, Some(Error::DType { argument, .. }) if argument == name),
            "a wrong type of {name} gives {refused:?}"
        );
        // Sizes are taken from the first argument that has them, so another may get the blame.
        for damage in [Damage::RowShort, Damage::ColumnShort] {
            let refused = error(damage);
            assert!(matches!(refused, Some(Error::Shape { .. })), "{damage:?} {name}: {refused:?}");
        }
        match error(Damage::Strided) {
            None => assert!(rows == 1 || strided.contains(&name), "{name} may have gaps"),
            Some(error) => {
                assert!(error.to_string().starts_with(&format!("`{name}` must be contiguous")));
                assert!(!strided.contains(&name), "{name} may not have gaps");
            }
        }
    }
}

/// 3 tokens of 5 values, and 2 of 4 experts.
fn spec() -> Spec {
    Spec::new(4, 2).router(Router::sigmoid())
}

#[test]
fn every_argument_of_route_is_checked() {
    check_arguments(spec(), &["logits"], |moe, stream, a| {
        let input = RouteInput::new(a.input("logits", (BF16, 3, 4)))
            .bias(a.input("bias", (F32, 1, 4)))
            .expert_scales(a.input("expert_scales", (F32, 4, 1)))
            .given_ids(a.input("given_ids", (I64, 3, 2)))
            .token_count(a.input("token_count", (I32, 1, 1)))
            .mask(a.input("mask", (U8, 3, 1)));
        moe.route(stream, &input, a.output("ids", (I32, 3, 2)), a.output("weights", (F32, 3, 2)))
    });
}

#[test]
fn every_argument_of_sort_is_checked() {
    let sort = |moe: &Moe, stream: &Stream, a: &Arguments<'_>, routes: bool| {
        let sort = Sort::new(Layout::aligned(2))
            .expert_map(a.input("expert_map", (I64, 4, 1)))
            .indices(a.output("indices", (I32, 5, 2)))
            .positions(a.output("positions", (I32, 3, 2)))
            .offsets(a.output("offsets", (I32, 4, 1)))
            .counts(a.output("counts", (I32, 3, 1)))
            .row_experts(a.output("row_experts", (I32, 5, 2)))
            .block_experts(a.output("block_experts", (I32, 5, 1)))
            .row_weights(a.output("row_weights", (F32, 5, 2)))
            .total(a.output("total", (I32, 1, 1)));
        let (ids, weights) = (a.output("ids", (I32, 3, 2)), a.output("weights", (F32, 3, 2)));
        if routes {
            let input = RouteInput::new(a.input("logits", (F32, 3, 4)));
            return moe.route_and_sort(stream, &input, ids, weights, sort);
        }
        moe.sort(stream, ids.as_view(), Some(weights.as_view()), sort)
    };
    for routes in [false, true] {
        check_arguments(spec().local_experts(3), &["logits"], |m, s, a| sort(m, s, a, routes));
    }
}

#[test]
fn every_argument_of_permute_is_checked() {
    let strided = ["input", "output", "output scales"];
    check_arguments(spec().weight_on_input(), &strided, |moe, stream, a| {
        let (input, positions) =
            (a.input("input", (BF16, 3, 5)), a.input("positions", (I32, 3, 2)));
        let permute = Permute::new(input, positions, a.output("output", (F8E4M3Fn, 6, 5)))
            .weights(a.input("weights", (F32, 3, 2)))
            .quantize(a.output("output scales", (F32, 6, 1)), ScaleLayout::RowMajor);
        moe.permute(stream, permute)
    });
}

#[test]
fn every_argument_of_combine_is_checked() {
    let strided = ["rows", "output", "identity_input", "shared"];
    check_arguments(spec().identity_experts(1).local_experts(2), &strided, |moe, stream, a| {
        let (ids, weights) = (a.input("ids", (I64, 3, 2)), a.input("weights", (F32, 3, 2)));
        let (rows, output) = (a.input("rows", (BF16, 6, 5)), a.output("output", (F32, 3, 5)));
        let shared = Shared::new(a.input("shared", (F32, 3, 5)));
        let combine = Combine::by_assignment(rows, ids, weights, output)
            .expert_map(a.input("expert_map", (I32, 4, 1)))
            .identity_input(a.input("identity_input", (BF16, 3, 5)))
            .shared(shared.gate(a.input("shared gate", (F32, 3, 1))));
        moe.combine(stream, combine)
    });
}

#[test]
fn every_argument_of_the_products_is_checked() {
    let strided = ["weight", "input", "output", "gate", "up", "down"];
    check_arguments(spec(), &strided, |moe, stream, a| {
        Projection::new(moe.backend(), a.input("weight", (BF16, 4, 5)))?
            .bias(a.input("bias", (F32, 4, 1)))
            .run(stream, a.input("input", (F32, 3, 5)), a.output("output", (F32, 3, 4)))
    });
    check_arguments(spec(), &strided, |_, stream, a| {
        let [gate, up] = ["gate", "up"].map(|name| a.input(name, (BF16, 7, 5)));
        let weights = MlpWeights::new(gate, up, a.input("down", (BF16, 5, 7)));
        let [counts, offsets] = ["counts", "offsets"].map(|name| a.input(name, (I32, 2, 1)));
        let (input, output) = (a.input("input", (F32, 3, 5)), a.output("output", (BF16, 3, 5)));
        let batch =
            ExpertBatch::new(input, output, RowIndex::new(Layout::sorted(), counts, offsets));
        GatedMlp::new(stream, &[weights; 2], 3)?.run(stream, batch)
    });
}

#[track_caller]
fn refuses<T: Debug>(result: Result<T>, words: &str) {
    let message = result.expect_err(words).to_string();
    assert!(message.contains(words), "`{words}` is not in: {message}");
}

#[test]
fn a_bad_spec_is_refused() {
    let routed = |router| Spec::new(16, 4).router(router);
    let sigmoid = Router::sigmoid();
    let specs = [
        (Spec::new(0, 1), "`experts` must be at least 1"),
        (Spec::new(8, 0), "`top_k` must be at least 1"),
        (Spec::new(8, 9), "`top_k` is 9, but there are only 8 experts"),
        (Spec::new(2049, 8), "experts is 2049, above the limit of 2048"),
        (Spec::new(2000, 8).identity_experts(49), "experts is 2049, above the limit of 2048"),
        (Spec::new(usize::MAX, 8).identity_experts(usize::MAX), "above the limit of 2048"),
        (Spec::new(256, 65), "top_k is 65, above the limit of 64"),
        (Spec::new(8, 2).fused_shared_experts(17, 1.0), "is 17, above the limit of 16"),
        (Spec::new(8, 2).fused_shared_experts(1, f32::NAN), "`shared_weight` is NaN"),
        (Spec::new(8, 2).fused_shared_experts(1, 1.0).identity_experts(1), "the same ids"),
        (Spec::new(8, 2).local_experts(9), "local experts is 9, above the limit of 8"),
        (routed(sigmoid.scale(f32::INFINITY)), "`scale` is inf"),
        (routed(sigmoid.renormalize_with(-1.0, 0.0)), "`eps` is -1"),
        (routed(sigmoid.renormalize_with(0.0, f32::NAN)), "`floor` is NaN"),
        (routed(sigmoid.groups(0, 0)), "`groups` must be at least 1"),
        (routed(sigmoid.groups(3, 1)), "`groups` is 3, which does not divide 16"),
        (routed(sigmoid.groups(4, 5)), "groups kept is 5, above the limit of 4"),
        (routed(sigmoid.groups(4, 0)), "only 0 experts are eligible"),
        (routed(sigmoid.groups(8, 1)), "`top_k` is 4, but only 2 experts are eligible"),
        (routed(sigmoid.groups(16, 8)), "cannot be scored by their best 2"),
        (Spec::new(2048, 4).router(sigmoid.groups(512, 8)), "is 512, above the limit of 256"),
        (routed(Router::sparse_mixer(-0.1)), "`jitter` is -0.1"),
        (routed(Router::sparse_mixer(0.1).renormalize()), "does not renormalise"),
    ];
    for (spec, words) in specs {
        refuses(Moe::plan(&reference::backend(), &spec), words);
    }
}

#[test]
fn a_layout_ends_at_its_limits() -> Result<()> {
    const MOST: usize = i32::MAX as usize;
    let (one, spec) = (Spec::new(1, 1), Spec::new(8, 2));
    assert_eq!(Layout::sorted().rows(&one, MOST)?, MOST);
    assert_eq!(Layout::masked(MOST).rows(&one, 1)?, MOST);
    assert_eq!(Layout::aiter(1).rows(&one, (1 << 24) - 1)?, (1 << 24) - 1);
    let past = "is 2147483648, above the limit of 2147483647";
    refuses(Layout::sorted().rows(&spec, 1 << 30), past);
    refuses(Layout::aligned(2).rows(&one, MOST), past);
    refuses(Layout::masked(1 << 28).rows(&spec, 1), past);
    refuses(Layout::aiter(1).rows(&one, 1 << 24), "above the limit of 16777215");
    for preset in [Layout::aligned, Layout::aiter, Layout::contiguous, Layout::masked] {
        refuses(preset(0).rows(&spec, 1), "must be at least 1");
        refuses(preset(usize::MAX).rows(&spec, 1), "above the limit of 2147483647");
        refuses(preset(4).rows(&spec, usize::MAX), "above the limit of 2147483647");
    }
    refuses(Layout::masked(4).keep_remote().rows(&spec, 1), "cannot keep remote rows");
    Ok(())
}

/// A matrix of a batch with no tokens.
fn empty(dtype: DType, cols: usize) -> ViewMut<'static> {
    ViewMut::from_bytes(&mut [], dtype, 0, cols).unwrap()
}

#[test]
fn arguments_that_do_not_go_together_are_refused() -> Result<()> {
    let backend = reference::backend();
    let (stream, plan) = (&backend.stream()?, |spec| Moe::plan(&backend, &spec));
    let [ids, weights, logits] =
        [(I32, 2), (F32, 2), (F32, 4)].map(|(t, n)| empty(t, n).into_view());

    let route = |spec, input| plan(spec)?.route(stream, &input, empty(I32, 2), empty(F32, 2));
    let input = RouteInput::new(logits);
    refuses(route(Spec::new(4, 2), input), "`spec` has no router");
    refuses(route(spec(), input.sequence_length(0)), "`sequence_length` must be at least 1");
    refuses(route(spec(), input.hashed(logits, ids)), "`table` has type f32");
    refuses(route(spec(), input.hashed(ids, weights)), "`input_ids` has type f32");
    let mixer = spec().router(Router::sparse_mixer(0.01));
    refuses(route(mixer, input.bias(View::vector(&[0_f32; 4]))), "takes no bias");

    let sort = |spec, sort| plan(spec)?.sort(stream, ids, None, sort);
    let sorted = || Sort::new(Layout::sorted());
    refuses(sort(spec().local_experts(2), sorted()), "`expert_map` must be given");
    refuses(sort(spec(), sorted().expert_map(View::vector(&[0; 4]))), "`expert_map` must be given");
    refuses(sort(spec(), sorted().row_weights(empty(F32, 1))), "`weights` are needed");
    let masked = Sort::new(Layout::masked(1)).block_experts(empty(I32, 1));
    refuses(sort(spec(), masked), "`block_experts` do not exist");

    let permute = |hidden| Permute::new(empty(F32, hidden).into_view(), ids, empty(F32, hidden));
    let combine =
        |n| Combine::by_assignment(empty(F32, n).into_view(), ids, weights, empty(F32, n));
    let (moe, on_input) = (plan(spec())?, plan(spec().weight_on_input())?);
    for (hidden, words) in [(0, "must be at least 1"), (65_537, "above the limit of 65536")] {
        refuses(moe.permute(stream, permute(hidden)), words);
        refuses(moe.combine(stream, combine(hidden)), words);
    }
    refuses(on_input.permute(stream, permute(8)), "`weights` are needed");
    let carrying = permute(8).weights(weights).carry_scales(logits, empty(F32, 4));
    refuses(on_input.permute(stream, carrying), "`scales` cannot be carried");
    let narrowing = Permute::new(logits, ids, empty(BF16, 4));
    refuses(moe.permute(stream, narrowing), "`output` has type bf16, expected f32");
    let identity = plan(spec().identity_experts(1))?;
    refuses(identity.combine(stream, combine(8)), "`identity_input` is needed");
    Ok(())
}

#[test]
fn a_view_stays_within_its_memory() -> Result<()> {
    let data = [0_f32; 6];
    let view = View::new(&data, 2, 3)?;
    refuses(View::new(&data, 2, 4), "has 24 bytes, which are not [2, 4] of f32");
    refuses(View::new(&data, usize::MAX, 2), "above the limit");
    refuses(View::from_bytes(&bytemuck::cast_slice(&data)[1..5], F32, 1, 1), "not aligned");
    refuses(view.slice_rows(1..3), "rows 1..3");
    refuses(view.slice_cols(0..4), "columns 0..4");
    refuses(view.slice_cols(0..2)?.reshape(F32, 1, 4), "must be contiguous");
    refuses(view.host_row::<i32>(0), "has type f32, expected i32");
    refuses(view.host_row::<f32>(usize::MAX), "has shape [2, 3]");
    // SAFETY: neither view comes to exist.
    let raw = |address, stride| unsafe { View::from_raw(address, F32, 2, 3, stride) };
    refuses(raw(view.address(), 2), "`row_stride` is 2, less than the 3 columns");
    refuses(raw(0, 3), "is null");
    Ok(())
}
