//! Recording, replanning and replicas, as an engine uses them.

mod common;

use common::*;
use moeity::backend::Cpu;
use moeity::balance::{Load, Planner};
use moeity::*;

fn cpu() -> Stream {
    Cpu::new().threads(1).backend().unwrap().stream().unwrap()
}

/// Runs all tokens on `layer`, whose experts are the slots of `replicas`.
fn pass(stream: &Stream, layer: &mut Layer, replicas: &Replicas, recorder: &Recorder) -> Vec<f32> {
    let (model, placement, mut output) =
        (Model::new(), replicas.placement(), vec![0.0; TOKENS * HIDDEN]);
    let own = placement
        .layer(0)
        .unwrap()
        .chunks(placement.topology().slots_per_rank())
        .nth(replicas.rank());
    let mut block =
        model.block(stream, own.unwrap().iter().map(|&id| id as usize), layer.max_rows().unwrap());
    let forward =
        Forward::new(block.input, &block.gate, ViewMut::new(&mut output, TOKENS, HIDDEN).unwrap());
    layer
        .forward(
            stream,
            forward.replicas(replicas, 0).record(recorder.layer(0)),
            &mut block.experts,
        )
        .unwrap();
    output
}

fn merged(recorders: &mut [Recorder]) -> Recording {
    let mut all = recorders[0].snapshot().unwrap();
    recorders[1..].iter_mut().for_each(|it| all.merge(&it.snapshot().unwrap()).unwrap());
    all
}

/// The output and the load of all tokens on one device.
fn alone() -> (Vec<f32>, Vec<u64>) {
    let (stream, model, mut output) = (&cpu(), Model::new(), vec![0.0; TOKENS * HIDDEN]);
    let mut layer =
        Layer::local(stream, &spec(), Layout::sorted(), (DType::F32, TOKENS, HIDDEN)).unwrap();
    let mut block = model.block(stream, 0..EXPERTS, 3 * TOKENS);
    let forward =
        Forward::new(block.input, &block.gate, ViewMut::new(&mut output, TOKENS, HIDDEN).unwrap());
    layer.forward(stream, forward, &mut block.experts).unwrap();
    let mut load = vec![0; EXPERTS];
    stream
        .read::<i32>(layer.routes().unwrap().0)
        .unwrap()
        .iter()
        .for_each(|&id| load[id as usize] += 1);
    (output, load)
}

#[test]
fn a_rebalance_keeps_the_bits_and_the_counts_and_delivers_its_plan() {
    let ((expected, load), topology) =
        (alone(), Topology::new(4, 12).unwrap().on_nodes(2).unwrap());
    let (streams, first) =
        ([(); 4].map(|()| cpu()), Placement::trivial(topology, 1, EXPERTS).unwrap());
    let exchange =
        ExchangeSpec::new(&spec(), 4, TOKENS, HIDDEN, DType::F32).expert_slots(12).capacity(200);
    let (mut layers, mut replicas, mut recorders) =
        (parallel(&streams, &exchange), Vec::new(), Vec::new());
    for (rank, layer) in layers.iter_mut().enumerate() {
        replicas.push(Replicas::new(&streams[rank], &first, rank).unwrap());
        let sizes = RecorderSpec::for_exchange(layer.exchange().unwrap(), 1);
        recorders.push(Recorder::new(&streams[rank], &sizes).unwrap());
        recorders[rank].start().unwrap();
    }
    let mut step = |replicas: &[Replicas], recorders: &[Recorder]| {
        std::thread::scope(|scope| {
            for (rank, layer) in layers.iter_mut().enumerate() {
                let (stream, expected) = (&streams[rank], &expected);
                scope.spawn(move || {
                    assert!(pass(stream, layer, &replicas[rank], &recorders[rank]) == *expected)
                });
            }
        });
    };

    step(&replicas, &recorders);
    let plan =
        Planner::new(topology).replan(&Load::of(&merged(&mut recorders)).unwrap(), &first).unwrap();
    replicas.iter_mut().for_each(|replicas| replicas.update(&plan.placement).unwrap());
    step(&replicas, &recorders);

    let all = merged(&mut recorders);
    assert_eq!(all.totals.logical, Vec::from_iter(load.iter().map(|rows| 8 * rows)));
    assert_eq!(
        Vec::from_iter(all.traffic.chunks(4).map(|row| row.iter().sum::<u64>())),
        [6 * TOKENS as u64; 4]
    );
    let imbalance =
        |pass: &Pass| f64::from(*pass.counts.by_rank.iter().max().unwrap()) / (3 * TOKENS) as f64;
    let [before, after] = [0, 1].map(|pass| imbalance(&all.passes[pass]));
    assert!(plan.moves > 0 && before > 1.1 * after, "{before}, {after}");
    assert!((after / plan.imbalance - 1.0).abs() < 0.01, "{after}, {}", plan.imbalance);
}

#[test]
fn where_every_rank_sees_every_token_the_shares_add_up_and_a_token_counts_once() {
    let ((expected, load), stream) = (alone(), &cpu());
    let placement = Placement::new(
        Topology::new(3, 12).unwrap(),
        EXPERTS,
        vec![0, 1, 2, 3, 0, 4, 5, 1, 0, 6, 7, 7],
    )
    .unwrap();
    let (model, mut sum, mut recorders) =
        (spec().local_experts(4), vec![0.0; expected.len()], Vec::new());
    for rank in 0..3 {
        let mut layer =
            Layer::local(stream, &model, Layout::aligned(4), (DType::F32, TOKENS, HIDDEN)).unwrap();
        let sizes = RecorderSpec::new(&model, 1).rank(rank, 3).expert_slots(12);
        recorders.push(Recorder::new(stream, &sizes).unwrap());
        recorders[rank].start().unwrap();
        let share = pass(
            stream,
            &mut layer,
            &Replicas::new(stream, &placement, rank).unwrap(),
            &recorders[rank],
        );
        sum.iter_mut().zip(share).for_each(|(sum, share)| *sum += share);
    }
    assert!(sum.iter().zip(expected).all(|(sum, whole)| (sum - whole).abs() < 1e-5));
    assert_eq!(merged(&mut recorders).totals.logical, load);
}

#[test]
fn threads_that_share_a_recorder_lose_nothing() {
    let (stream, model) = (&cpu(), Spec::new(2, 1));
    let moe = Moe::plan(stream.backend(), &model).unwrap();
    let mut recorder =
        Recorder::new(stream, &RecorderSpec::new(&model, 1).passes(3).tokens(100)).unwrap();
    recorder.start().unwrap();
    let count = || {
        for _ in 0..5000 {
            let sort = Sort::new(Layout::sorted()).record(recorder.layer(0));
            moe.sort(stream, View::new(&[1, 0, 1], 3, 1).unwrap(), None, sort).unwrap();
        }
    };
    std::thread::scope(|scope| drop([scope.spawn(count), scope.spawn(count)]));
    let found = recorder.snapshot().unwrap();
    assert_eq!(
        (found.totals.logical, found.overwritten_passes, found.dropped_tokens),
        (vec![10_000, 20_000], 9997, 29_900)
    );
}

#[test]
fn merging_drops_a_pass_that_a_rank_has_overwritten_and_saturates_the_rest() {
    let recording = |first: u64, rows: u32| {
        let mut recording = Recording::new(1, 1, 1, 1).unwrap();
        (recording.overwritten_passes, recording.totals.logical[0]) = (first, rows.into());
        for number in first..3 {
            let mut pass = Pass::default();
            pass.number = number;
            [pass.counts.logical, pass.counts.physical, pass.counts.by_rank] =
                [vec![rows], vec![1], vec![1]];
            recording.passes.push(pass);
        }
        recording
    };
    let mut all = recording(0, 3 << 30);
    all.merge(&recording(2, 3 << 30)).unwrap();
    assert_eq!((all.passes.len(), all.overwritten_passes, all.saturated_counts()), (1, 2, 1));
    assert_eq!((all.totals.logical[0], all.passes[0].counts.by_rank[0]), (6 << 30, 2));
    let error = all.merge(&Recording::new(2, 1, 1, 1).unwrap()).unwrap_err();
    assert!(error.to_string().contains("[2, 1, 1, 1], not [1, 1, 1, 1]"), "{error}");
}

#[test]
fn tables_that_do_not_fit_the_call_are_refused_by_name() {
    fn says<T>(result: Result<T>, cause: &str) {
        let error = result.err().expect(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }
    let (stream, topology) = (&cpu(), Topology::new(2, 4).unwrap());
    says(Topology::new(3, 4), "3 ranks cannot share");
    says(topology.on_nodes(3), "cannot share 2 ranks");
    says(Topology::new(1, 4097), "above the limit of 4096");
    says(Placement::trivial(topology, 1, 5), "too few for 5 experts");
    says(Placement::new(topology, 3, vec![0, 1, 2, 0, 0, 1, 1, 0]), "lacks expert 2 in layer 1");
    says(Placement::new(topology, 3, vec![0, 1, 2, 3]), "expert 3 in slot 3");
    says(Placement::new(topology, 3, vec![0, 1, 2]), "not rows of 4 slots");
    says(RecorderSpec::new(&spec(), 1).passes(usize::MAX).bytes(), "recorded passes");
    says(RecorderSpec::new(&spec(), 1).rank(2, 2).bytes(), "the rank is 2");

    let mut replicas =
        Replicas::new(stream, &Placement::trivial(topology, 2, 3).unwrap(), 1).unwrap();
    says(replicas.update(&Placement::trivial(topology, 3, 3).unwrap()), "must keep the layers");
    let (model, ids) = (Spec::new(3, 1).local_experts(2), View::new(&[0], 1, 1).unwrap());
    let sort = |model: &Spec, sort: Sort<'_>| {
        Moe::plan(stream.backend(), model)?.sort(stream, ids, None, sort)
    };
    let placed = |layer| Sort::new(Layout::sorted()).replicas(&replicas, layer);
    sort(&model, placed(1)).unwrap();
    says(sort(&model, placed(2)), "layer of the replicas is 2");
    says(sort(&model.local_experts(3), placed(0)), "2 slots a rank");
    says(sort(&Spec::new(4, 1).local_experts(2), placed(0)), "place 3 experts, not 4");
    says(sort(&model, placed(0).expert_map(View::vector(&[0, 1, -1]))), "take the place");
    let recorded = |sizes: RecorderSpec, layer| {
        sort(&model, placed(0).record(Recorder::new(stream, &sizes)?.layer(layer)))
    };
    let sizes = RecorderSpec::new(&model, 2).rank(1, 2);
    recorded(sizes.expert_slots(4), 1).unwrap();
    says(recorded(sizes.expert_slots(4), 2), "recorded layer is 2");
    says(recorded(sizes, 0), "expert_slots");
    says(recorded(sizes.rank(0, 2).expert_slots(4), 0), "for rank 0 of 2");
    says(recorded(RecorderSpec::new(&Spec::new(3, 2), 2).rank(1, 2), 0), "another spec");

    let exchange = ExchangeSpec::new(&Spec::new(3, 1), 2, 1, 1, DType::F32);
    says(exchange.expert_slots(2).size(), "too few");
    let endpoints =
        [0, 1].map(|rank| Endpoint::new(stream, &exchange.expert_slots(4), rank).unwrap());
    let addresses = endpoints.each_ref().map(|endpoint| endpoint.address().to_vec());
    let [mut exchange, _other] = endpoints.map(|endpoint| endpoint.connect(&addresses).unwrap());
    let one = View::new(&[1.0_f32], 1, 1).unwrap();
    says(exchange.dispatch(stream, Dispatch::new(one, ids, one)), "if, and only if");
    says(
        exchange.dispatch(stream, Dispatch::new(one, ids, one).replicas(&replicas, 0)),
        "[1, 2, 4], not [0, 2, 4]",
    );
}
