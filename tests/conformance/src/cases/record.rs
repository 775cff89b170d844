//! Recording and choosing replicas in the sort, where every rank sees every token.

use fastrand::Rng;
use moeity_core::{
    Arrangement, Buffer, DType, Layout, Moe, PassKind, Placement, Recorder, RecorderSpec, Replicas,
    Result, RouteInput, Router, Sort, Spec, Stream, Topology,
};
use proptest::option::weighted;
use proptest::prelude::*;

use crate::calls::Optional;
use crate::context::{Checked, Context, Stop, each, ensure, expect};
use crate::strategies::{self, chance, fields, layout, one_of, seed, size, within};
use crate::tally::{Call, Tally, random_placement, slots_of};
use crate::tensor::Tensor;
use crate::values::{Holes, IDS, Skew, Values, pick, shuffled};

#[derive(Clone, Copy, Debug)]
struct Recorded {
    spec: Spec,
    tokens: usize,
    layout: Layout,
    /// Ranks that all see the tokens, and their spare slots if there are replicas instead of a map.
    ranks: Option<(usize, Option<usize>)>,
    keeps_remote: bool,
    passes: usize,
    kept_tokens: usize,
    seed: u64,
}

/// Returns each id's position, and each bucket's count and offset.
fn sorted(
    context: &Context,
    moe: &Moe,
    layout: Layout,
    ids: &Tensor,
    (map, replicas, record): (Option<&Buffer>, Option<(&Replicas, usize)>, moeity_core::Record<'_>),
) -> Result<[Vec<i32>; 3]> {
    let (stream, buckets) = (&context.device.stream, layout.experts(moe.spec()));
    let held = Buffer::from_slice(stream, &ids.bytes)?;
    let words = |len| (DType::I32, 1, len);
    let scratch = (DType::U8, 1, moe.sort_scratch_bytes(ids.rows));
    let shapes = [words(ids.len()), words(buckets), words(buckets + 1), scratch];
    let mut memory = Buffer::new(stream, Buffer::bytes_for(&shapes))?;
    let [mut positions, mut counts, mut offsets, scratch] = memory.split(shapes)?;
    let map = map.map(|map| map.view(DType::I32, 1, map.bytes() / 4)).transpose()?;
    let sort = Sort::new(layout)
        .positions(positions.reborrow())
        .counts(counts.reborrow())
        .offsets(offsets.reborrow())
        .scratch(scratch)
        .record(record)
        .with(map, Sort::expert_map)
        .with(replicas, |sort, (all, layer)| sort.replicas(all, layer));
    context
        .device
        .submit(|stream| moe.sort(stream, held.view(ids.dtype, ids.rows, ids.cols)?, None, sort))?;
    Ok([
        stream.read(positions.as_view())?,
        stream.read(counts.as_view())?,
        stream.read(offsets.as_view())?,
    ])
}

fn check(context: &Context, case: &Recorded) -> Checked {
    let (stream, rng) = (&context.device.stream, &mut Rng::with_seed(case.seed));
    let (experts, (ranks, spare)) = (case.spec.computed_experts(), case.ranks.unwrap_or((1, None)));
    let rank = rng.usize(..ranks);
    let spare = spare.map(|spare| spare.min(experts - experts.div_ceil(ranks)));
    let placement = spare.map(|spare| random_placement(rng, experts, ranks, spare)).transpose()?;
    let slots = placement.as_ref().map_or(experts, |it| it.topology().slots());
    let own = slots.div_ceil(ranks);
    let order = if placement.is_some() { (0..slots).collect() } else { shuffled(rng, experts) };
    let local = |slot: usize| order[slot].checked_sub(rank * own).filter(|&local| local < own);
    let has_map = case.ranks.is_some() && placement.is_none();
    let map: Vec<_> = (0..experts).map(|expert| local(expert).map_or(-1, |id| id as i32)).collect();
    let map = has_map.then(|| Buffer::from_slice(stream, &map)).transpose()?;
    let keeps_remote =
        has_map && case.keeps_remote && matches!(case.layout.arrangement, Arrangement::Blocks(_));
    let layout = if keeps_remote { case.layout.keep_remote() } else { case.layout };

    let spec = case.spec.with(case.ranks.map(|_| own), Spec::local_experts);
    let moe = Moe::plan(stream.backend(), &spec)?;
    let replicas = placement.as_ref().map(|it| Replicas::new(stream, it, rank)).transpose()?;
    let (passes, tokens) = (case.passes, case.kept_tokens);
    let sizes = RecorderSpec::new(&spec, 2).rank(rank, ranks).passes(passes).tokens(tokens);
    let mut recorder =
        Recorder::new(stream, &sizes.with(spare.map(|_| slots), RecorderSpec::expert_slots))?;
    recorder.start()?;

    // Layer, whether it asks for the same pass, and the pass that it is then in.
    let script =
        [(0, false, 0), (1, false, 0), (1, false, 0), (0, true, 0), (0, false, 1), (0, false, 2)];
    let (mut calls, mut turns) = (Vec::new(), [0; 2]);
    for (layer, same_pass, pass) in script {
        let shape =
            (pick(rng, IDS), pick(rng, &[case.tokens, case.tokens, 1, 0]), spec.ids_per_token());
        let (skew, holes) = (pick(rng, Skew::ALL), pick(rng, Holes::ALL));
        let ids = skew.ids(rng, shape, experts + spec.identity_experts, holes);
        let mut seen = vec![turns[layer]; experts];
        turns[layer] += 1;
        let slot_of = |&id: &i64| {
            let expert = usize::try_from(id).ok().filter(|&id| id < experts)?;
            let Some(row) = placement.as_ref().and_then(|it| it.layer(layer)) else {
                return Some(expert);
            };
            let all = slots_of(row, expert);
            seen[expert] += 1;
            Some(all[(seen[expert] - 1) % all.len()])
        };
        let slots: Vec<_> = ids.integers().iter().map(slot_of).collect();

        let kind = pick(rng, &[PassKind::Untagged, PassKind::Prefill, PassKind::Decode]);
        let record = recorder.layer(layer).kind(kind);
        let tables = (
            map.as_ref(),
            replicas.as_ref().map(|it| (it, layer)),
            if same_pass { record.same_pass() } else { record },
        );
        let [positions, counts, offsets] = sorted(context, &moe, layout, &ids, tables)?;
        if placement.is_some() {
            let room = if let Arrangement::Masked(rows) = layout.arrangement {
                rows as i32
            } else {
                i32::MAX
            };
            let mut taken = vec![0; own];
            let place = |slot: &Option<usize>| {
                let local = slot.and_then(local).filter(|&local| taken[local] < room)?;
                taken[local] += 1;
                Some(offsets[local] + taken[local] - 1)
            };
            expect(
                "positions",
                positions,
                slots.iter().map(place).map(|row| row.unwrap_or(-1)).collect(),
            )?;
            expect("counts", counts, taken)?;
        }
        let ranks = slots.iter().map(|slot| slot.and_then(local).map(|_| rank)).collect();
        calls.push(Call { layer, pass, kind, ids: ids.integers(), slots, ranks });
    }
    let tally = Tally { spec, layers: 2, slots, rank, ranks, passes, tokens };
    expect("the recording", recorder.snapshot()?, tally.of(&calls)?)
}

pub fn random(context: &Context) -> Checked {
    let cases = fields!(Recorded {
        spec: strategies::spec(300, 16),
        tokens: size(1, 1500),
        layout: layout(16),
        ranks: weighted(0.75, (1..=8_usize, weighted(0.65, 0..=3_usize))),
        keeps_remote: chance(0.3),
        passes: one_of(&[0, 1, 2, 5]),
        kept_tokens: size(0, 2000),
        seed: seed(),
    });
    context.random_share(4, cases, |case| {
        check(
            context,
            &Recorded { tokens: within(case.tokens, case.spec.ids_per_token(), 5000), ..*case },
        )
    })
}

/// The most experts and slots, in one block and in several.
pub fn limits(context: &Context) -> Checked {
    each([3, 1100], |&tokens| {
        let (spec, layout) = (Spec::new(2048, 2), Layout::sorted());
        let ranks = Some((2, Some(1024)));
        let seed = context.seed;
        check(
            context,
            &Recorded {
                spec,
                tokens,
                layout,
                ranks,
                keeps_remote: false,
                passes: 2,
                kept_tokens: 9,
                seed,
            },
        )
    })
}

/// Routing and sorting, on the first of two ranks, of tokens that all choose both of two experts.
struct Decode {
    moe: Moe,
    tokens: usize,
    logits: Buffer,
    real_tokens: Buffer,
    memory: Buffer,
}

impl Decode {
    fn new(context: &Context, spec: Spec, tokens: usize, real_tokens: usize) -> Result<Self> {
        let stream = &context.device.stream;
        let logits = Values::Normal.tensor(&mut context.rng(), (DType::F32, tokens, spec.logits()));
        Ok(Self {
            moe: Moe::plan(stream.backend(), &spec.router(Router::softmax()))?,
            tokens,
            logits: Buffer::from_slice(stream, &logits.bytes)?,
            real_tokens: Buffer::from_slice(stream, &[real_tokens as i32])?,
            memory: Buffer::new(stream, 1 << 16)?,
        })
    }

    fn run(
        &mut self,
        stream: &Stream,
        recorder: Option<&Recorder>,
        replicas: Option<&Replicas>,
    ) -> Result<()> {
        let (spec, tokens) = (self.moe.spec(), self.tokens);
        let scratch = (DType::U8, 1, self.moe.sort_scratch_bytes(tokens));
        let [ids, weights, scratch] = self.memory.split([
            (DType::I32, tokens, spec.ids_per_token()),
            (DType::F32, tokens, spec.ids_per_token()),
            scratch,
        ])?;
        let input = RouteInput::new(self.logits.view(DType::F32, tokens, spec.logits())?)
            .token_count(self.real_tokens.view(DType::I32, 1, 1)?);
        let sort = Sort::new(Layout::sorted())
            .scratch(scratch)
            .with(recorder, |sort, it| sort.record(it.layer(1)))
            .with(replicas, |sort, all| sort.replicas(all, 1));
        self.moe.route_and_sort(stream, &input, ids, weights, sort)
    }
}

fn two_ranks(row: [u32; 4]) -> Result<Placement> {
    Placement::new(Topology::new(2, 4)?, 2, row.repeat(2))
}

/// The switch, the cursors and the placement change between replays of one graph, which calls a
/// layer three times.
pub fn under_a_graph(context: &Context) -> Checked {
    let (stream, spec) = (&context.device.stream, Spec::new(2, 2).local_experts(2));
    let mut decode = Decode::new(context, spec, 8, 6)?;
    let mut replicas = Replicas::new(stream, &two_ranks([0, 1, 0, 1])?, 0)?;
    let mut recorder =
        Recorder::new(stream, &RecorderSpec::new(&spec, 2).rank(0, 2).expert_slots(4).passes(4))?;
    let mut thrice = |recorder: &Recorder, replicas: &Replicas| {
        (0..3).try_for_each(|_| decode.run(stream, Some(recorder), Some(replicas)))
    };
    // SAFETY: the graph is dropped before what it uses, and each replay runs alone.
    let graph = (!stream.backend().info().is_host)
        .then(|| unsafe { stream.capture(|| thrice(&recorder, &replicas)) });
    let mut graph = graph.transpose()?;
    let mut step = |recorder: &Recorder, replicas: &Replicas| match &mut graph {
        Some(graph) => graph.replay(),
        None => thrice(recorder, replicas),
    };

    step(&recorder, &replicas)?;
    recorder.start()?;
    step(&recorder, &replicas)?;
    recorder.stop()?;
    step(&recorder, &replicas)?;
    replicas.update(&two_ranks([1, 0, 1, 1])?)?;
    recorder.start()?;
    step(&recorder, &replicas)?;
    let found = recorder.snapshot()?;
    // A call has six rows for each expert: halves before the update, and thirds of expert 1 after.
    expect("the experts' rows", found.totals.logical, vec![0, 0, 9 + 18, 9 + 6])?;
    expect("the slots' rows", &found.totals.physical[4..], &[9 + 6, 9 + 18, 0, 0][..])?;
    expect("the passes", (found.overwritten_passes, found.passes.len()), (2, 4))?;
    expect("the latest passes", recorder.snapshot_latest(1)?.passes, found.passes[3..].to_vec())?;

    recorder.reset()?;
    step(&recorder, &replicas)?;
    let found = recorder.snapshot()?;
    expect("the rows since the reset", found.totals.logical, vec![0, 0, 18, 6])?;
    expect("the passes since the reset", (found.overwritten_passes, found.passes.len()), (0, 3))
}

pub fn no_extra_launch(context: &Context) -> Checked {
    let (stream, plain) = (&context.device.stream, Spec::new(2, 2));
    each([1, 16, 17, 1500], |&tokens| {
        let launches = |spec: Spec, is_placed: bool| {
            let mut decode = Decode::new(context, spec, tokens, tokens)?;
            let sizes = RecorderSpec::new(&spec, 2).rank(0, 2).expert_slots(4).tokens(9);
            let (mut recorder, replicas) = (
                Recorder::new(stream, &sizes)?,
                Replicas::new(stream, &two_ranks([0, 1, 0, 1])?, 0)?,
            );
            recorder.start()?;
            let before = stream.backend().launches();
            decode.run(stream, is_placed.then_some(&recorder), is_placed.then_some(&replicas))?;
            Ok::<_, Stop>(
                stream.backend().launches().zip(before).map(|(after, before)| after - before),
            )
        };
        expect("launches", launches(plain.local_experts(2), true)?, launches(plain, false)?)
    })
}

pub fn past_four_billion(context: &Context) -> Checked {
    let (stream, spec) = (&context.device.stream, Spec::new(2, 2));
    let mut recorder = Recorder::new(stream, &RecorderSpec::new(&spec, 2))?;
    let before = [0, 0, (1_i64 << 32) - 2, (1 << 53) + 1];
    stream.write(recorder.totals()?, &before)?;
    recorder.start()?;
    Decode::new(context, spec, 8, 5)?.run(stream, Some(&recorder), None)?;
    let totals = recorder.snapshot()?.totals.logical;
    ensure!(
        totals == [0, 0, (1 << 32) + 3, (1 << 53) + 6],
        "five more than {before:?} are not {totals:?}"
    );
    Ok(())
}
