//! The one-call layer.

mod common;

use common::*;
use moeity::backend::{Cpu, InstructionSet, reference};
use moeity::{
    Buffer, DType, Error, Exchange, ExchangeSpec, ExpertBatch, Experts, Forward, GatedMlp, Layer,
    Layout, MlpSpec, MlpWeights, Precision, Projection, Router, ScaleLayout, Spec, Stage, Stream,
    View, ViewMut, Weight, bf16,
};
use moeity_core::fp8::{self, Format};
use moeity_sim::{Lanes, Simulator};

const LARGEST: moeity::Shape = (DType::F32, TOKENS, HIDDEN);

fn output_of(stream: &Stream, layout: Layout, tokens: usize) -> Vec<f32> {
    let (mut layer, mut output) =
        (Layer::local(stream, &spec(), layout, LARGEST).unwrap(), vec![0.0; tokens * HIDDEN]);
    let max_rows = layer.max_rows().unwrap();
    Model::new().block(stream, 0..EXPERTS, max_rows).pass(stream, &mut layer, &mut output).unwrap();
    output
}

fn cpu(threads: usize) -> Stream {
    Cpu::new().threads(threads).backend().unwrap().stream().unwrap()
}

#[test]
fn the_cpu_has_the_same_bits_with_any_instruction_set_threads_layout_and_batch() {
    let expected = output_of(&cpu(1), Layout::sorted(), TOKENS);
    assert!(expected.iter().all(|x| x.is_finite() && *x != 0.0));
    let layouts =
        [Layout::aligned(16), Layout::aiter(32), Layout::contiguous(5), Layout::masked(TOKENS)];
    for set in InstructionSet::available() {
        for (layout, (threads, tokens)) in
            layouts.into_iter().zip([(1, 1), (2, TOKENS), (3, 17), (7, TOKENS)])
        {
            let stream = Cpu::new()
                .instruction_set(set)
                .threads(threads)
                .backend()
                .unwrap()
                .stream()
                .unwrap();
            assert!(
                output_of(&stream, layout, tokens) == expected[..tokens * HIDDEN],
                "{set}, {layout:?}"
            );
        }
    }
}

#[test]
fn a_layer_on_matrix_cores_takes_five_launches_and_replays_as_a_graph() -> Result<(), Error> {
    let (experts, hidden, inner, tokens) = (32, 96, 40, 16);
    let stream = Simulator::new(Lanes::ThirtyTwo).backend().stream()?;
    let mut rng = fastrand::Rng::with_seed(1);
    let values = (0..3 * experts * inner * hidden).map(|_| bf16::from_f32(rng.f32() - 0.5));
    let memory = Buffer::from_slice(&stream, &Vec::from_iter(values))?;
    let matrix = |rows, cols| memory.view(DType::BF16, rows, cols);
    let gate_up = Weight::float(matrix(2 * experts * inner, hidden)?);
    let each = MlpWeights::concatenated(gate_up, Weight::float(matrix(experts * hidden, inner)?))
        .unstack(experts)?;

    let spec = Spec::new(experts, 4).router(Router::softmax());
    let mut layer = Layer::local(&stream, &spec, Layout::sorted(), (DType::BF16, tokens, hidden))?;
    let gate = Projection::new(stream.backend(), matrix(experts, hidden)?)?.on_matrix_cores()?;
    let mut mlp = GatedMlp::with_spec(
        &stream,
        &each,
        MlpSpec::new().precision(Precision::BF16),
        layer.max_rows()?,
    )?;
    let mut output = Buffer::new(&stream, tokens * hidden * 2)?;
    let mut pass = |output: &mut Buffer| {
        let forward = Forward::new(
            matrix(tokens, hidden)?,
            &gate,
            output.view_mut(DType::BF16, tokens, hidden)?,
        );
        layer.forward(&stream, forward, &mut mlp)
    };
    pass(&mut output)?;
    assert_eq!(stream.backend().launches(), Some(5));

    let expected = output.to_vec::<u8>()?;
    // SAFETY: all that the pass uses outlives the graph.
    let mut graph = unsafe { stream.capture(|| pass(&mut output)) }?;
    output.fill(0)?;
    graph.replay()?;
    assert!(output.to_vec::<u8>()? == expected && expected.iter().any(|&byte| byte != 0));
    Ok(())
}

#[test]
fn ranks_with_uneven_batches_have_the_bits_of_one_device() {
    let (expected, model, streams) =
        (output_of(&cpu(2), Layout::sorted(), TOKENS), Model::new(), [1, 2, 1].map(cpu));
    let exchange = ExchangeSpec::new(&spec(), 3, TOKENS, HIDDEN, DType::F32)
        .capacity(50)
        .layout(Layout::contiguous(8));
    std::thread::scope(|scope| {
        for (rank, mut layer) in parallel(&streams, &exchange).into_iter().enumerate() {
            let (stream, model, expected) = (&streams[rank], &model, &expected);
            scope.spawn(move || {
                let mut output = vec![0.0; [TOKENS, 0, 5][rank] * HIDDEN];
                let mut block =
                    model.block(stream, exchange.experts_of(rank), layer.max_rows().unwrap());
                block.pass(stream, &mut layer, &mut output).unwrap();
                assert!(output == expected[..output.len()]);
            });
        }
    });
}

#[test]
fn a_layer_by_token_has_the_bits_of_one_that_is_pre_reduced() {
    let (model, streams) = (&Model::new(), [1, 2, 1].map(cpu));
    let outputs = |exchange: ExchangeSpec, gathers: bool| {
        let ranks = parallel(&streams, &exchange).into_iter().zip(&streams).enumerate();
        std::thread::scope(|scope| {
            let ranks = ranks.map(|(rank, (mut layer, stream))| {
                scope.spawn(move || {
                    let (tokens, experts) = ([TOKENS, 0, 5][rank], exchange.experts_of(rank));
                    let Block { input, gate, mut experts, .. } =
                        model.block(stream, experts, layer.max_rows()?);
                    let mut output = vec![0.0_f32; tokens * HIDDEN];
                    let pass = Forward::new(
                        input.slice_rows(0..tokens)?,
                        &gate,
                        ViewMut::new(&mut output, tokens, HIDDEN)?,
                    );
                    match gathers {
                        true => layer.forward(stream, pass, &mut experts),
                        false => layer.forward(
                            stream,
                            pass,
                            &mut |stream: &Stream, batch: ExpertBatch<'_>| {
                                experts.run(stream, batch)
                            },
                        ),
                    }
                    .map(|()| output)
                })
            });
            Vec::from_iter(Vec::from_iter(ranks).into_iter().map(|it| it.join().unwrap().unwrap()))
        })
    };
    for spec in [spec(), spec().weight_on_input()] {
        let exchange = ExchangeSpec::new(&spec, 3, TOKENS, HIDDEN, DType::F32);
        let (expected, by_token) = (outputs(exchange.pre_reduced(), true), exchange.by_token());
        assert!(expected[2].iter().all(|value| value.is_normal()));
        assert!(outputs(by_token, true) == expected);
        assert!(outputs(by_token.capacity(20), false) == expected);
        assert!(outputs(by_token.capacity(20).low_latency(), true) == expected);
    }
}

#[test]
fn a_layer_by_token_replays_on_a_gpu_and_refuses_quantised_rows() -> Result<(), Error> {
    let stream = &Simulator::new(Lanes::SixtyFour).backend().stream()?;
    let exchange = ExchangeSpec::new(&spec(), 1, 4, 8, DType::F32).by_token().low_latency();
    let connect =
        |spec| Exchange::connect(stream, &spec, 0, |ours| Ok::<_, Error>(vec![ours.to_vec()]));
    let mut layer = Layer::parallel(stream, connect(exchange)?)?;
    let (input, ids) = (
        Buffer::from_slice(stream, &[1.0_f32; 16])?,
        Buffer::from_slice(stream, &[7, 0, -1, 2, 2, 5])?,
    );
    let weights = Buffer::from_slice(stream, &[1.0_f32, 2.0, 4.0, 8.0, 16.0, 32.0])?;
    let mut output = Buffer::new(stream, 64)?;
    let (ids, weights) = (ids.view(DType::I32, 2, 3)?, weights.view(DType::F32, 2, 3)?);
    let pass = Forward::with_routes(
        input.view(DType::F32, 2, 8)?,
        ids,
        weights,
        output.view_mut(DType::F32, 2, 8)?,
    );
    let mut unchanged = |_: &Stream, _: ExpertBatch<'_>| Ok(());
    // SAFETY: all that the pass uses outlives the one replay.
    unsafe { stream.capture(|| layer.forward(stream, pass, &mut unchanged)) }?.replay()?;
    assert_eq!(output.to_vec::<f32>()?, [[3.0; 8], [56.0; 8]].concat());

    let quantized = connect(exchange.quantize(DType::F8E4M3Fn, ScaleLayout::RowMajor))?;
    assert!(
        Layer::parallel(stream, quantized)
            .unwrap_err()
            .to_string()
            .contains("quantised rows by token")
    );
    Ok(())
}

#[test]
fn any_experts_can_be_the_shared_one() -> Result<(), Error> {
    let (stream, model, tokens) = (&cpu(1), Model::new(), 7);
    let mut layer = Layer::local(stream, &spec(), Layout::sorted(), LARGEST)?;
    let Block { input, gate, mut experts, mut shared, .. } =
        model.block(stream, 0..EXPERTS, layer.max_rows()?);
    let mut own = |stream: &Stream, mut batch: ExpertBatch<'_>| {
        assert_eq!(stream.read::<i32>(batch.index().counts)?, [7]);
        assert_eq!(stream.read::<i32>(batch.index().offsets)?, [0, 7]);
        let (input, output) = batch.input_and_output();
        shared.run_dense(stream, input.expect("the tokens are not overwritten"), output)
    };
    let mut output = vec![0.0; tokens * HIDDEN];
    let pass = Forward::new(
        input.slice_rows(0..tokens)?,
        &gate,
        ViewMut::new(&mut output, tokens, HIDDEN)?,
    );
    layer.forward(stream, pass.shared_by(&mut own), &mut experts)?;
    assert!(output == output_of(stream, Layout::sorted(), tokens));
    Ok(())
}

#[test]
fn an_engines_own_experts_get_a_whole_index_and_the_stages_are_told_in_order() {
    let (stream, model) = (&reference().stream().unwrap(), Model::new());
    let (block, mut output) = (model.block(stream, 0..0, 0), vec![0.0_f32; 2 * HIDDEN]);
    let mut layer = Layer::local(stream, &spec(), Layout::aligned(4), LARGEST).unwrap();
    let mut each_gives_its_id = |stream: &Stream, mut batch: ExpertBatch<'_>| {
        let index = batch.index();
        assert!(
            [index.indices, index.block_experts, index.row_weights, index.total]
                .iter()
                .all(Option::is_some)
        );
        for (row, id) in stream.read::<i32>(index.row_experts.unwrap())?.into_iter().enumerate() {
            batch.output().host_row_mut(row)?.fill(id as f32);
        }
        Ok(())
    };
    let mut stages = Vec::new();
    let mut observer = |stage| {
        stages.push(stage);
        Ok(())
    };
    let forward = Forward::new(
        block.input.slice_rows(0..2).unwrap(),
        &block.gate,
        ViewMut::new(&mut output, 2, HIDDEN).unwrap(),
    );
    layer.forward(stream, forward.observe(&mut observer), &mut each_gives_its_id).unwrap();
    assert_eq!(
        stages,
        [Stage::Gate, Stage::Route, Stage::Dispatch, Stage::Experts, Stage::Combine]
    );

    let (ids, weights) = layer.routes().unwrap();
    for token in 0..2 {
        let slots =
            ids.host_row::<i32>(token).unwrap().iter().zip(weights.host_row::<f32>(token).unwrap());
        let sum = slots.fold(0.0, |sum, (&id, weight)| weight.mul_add(id as f32, sum));
        assert_eq!(output[token * HIDDEN..][..HIDDEN], [sum; HIDDEN]);
    }
}

#[test]
fn the_shares_of_an_expert_map_add_up() {
    let (stream, model) = (&cpu(1), Model::new());
    let share = |experts: std::ops::Range<usize>| {
        let map: Vec<i32> = (0..EXPERTS)
            .map(|id| if experts.contains(&id) { (id - experts.start) as i32 } else { -1 })
            .collect();
        let mut layer =
            Layer::local(stream, &spec().local_experts(experts.len()), Layout::sorted(), LARGEST)
                .unwrap();
        let (mut block, mut output) =
            (model.block(stream, experts, 3 * TOKENS), vec![0.0_f32; TOKENS * HIDDEN]);
        let forward = Forward::new(
            block.input,
            &block.gate,
            ViewMut::new(&mut output, TOKENS, HIDDEN).unwrap(),
        );
        layer.forward(stream, forward.expert_map(View::vector(&map)), &mut block.experts).unwrap();
        output
    };
    let (low, high, whole) = (share(0..3), share(3..EXPERTS), share(0..EXPERTS));
    assert!(low != whole && high != whole);
    assert!((0..whole.len()).all(|i| (low[i] + high[i] - whole[i]).abs() < 1e-6));
}

#[test]
fn a_pass_that_does_not_fit_is_refused() {
    let (stream, model) = (&cpu(1), Model::new());
    let mut block = model.block(stream, 0..EXPERTS, 3 * TOKENS);
    let mut pass = |largest| {
        block.pass(
            stream,
            &mut Layer::local(stream, &spec(), Layout::sorted(), largest)?,
            &mut [0.0; 4 * HIDDEN],
        )
    };
    assert!(matches!(pass((DType::F32, 3, HIDDEN)), Err(Error::Limit { value: 4, limit: 3, .. })));
    assert!(matches!(pass((DType::BF16, 4, HIDDEN)), Err(Error::DType { argument: "input", .. })));
    assert!(matches!(pass((DType::F32, 4, 8)), Err(Error::Shape { argument: "input", .. })));
    assert!(matches!(pass((DType::I32, 4, HIDDEN)), Err(Error::DType { argument: "largest", .. })));
    assert!(matches!(pass((DType::F32, usize::MAX, HIDDEN)), Err(Error::Limit { .. })));
    let mut fewer = Layer::local(
        stream,
        &Spec::new(7, 2).router(moeity::Router::softmax()),
        Layout::sorted(),
        LARGEST,
    )
    .unwrap();
    assert!(matches!(
        block.pass(stream, &mut fewer, &mut [0.0; HIDDEN]),
        Err(Error::Shape { argument: "gate", .. })
    ));
    let error = Layer::local(stream, &Spec::new(8, 2), Layout::sorted(), LARGEST).unwrap_err();
    assert_eq!(error.to_string(), "`spec` has no router");
}

#[test]
fn a_graph_outlives_the_growth_of_its_experts_scratch() {
    use moeity::{Buffer, GatedMlp, MlpWeights};
    use moeity_sim::{Lanes, Simulator};

    let stream = &Simulator::new(Lanes::ThirtyTwo).backend().stream().unwrap();
    let (ones, mut output) =
        (Buffer::from_slice(stream, &[1.0_f32; 64]).unwrap(), Buffer::new(stream, 256).unwrap());
    let square = ones.view(DType::F32, 8, 8).unwrap();
    let mut first = GatedMlp::new(stream, &[MlpWeights::new(square, square, square)], 8).unwrap();
    // SAFETY: all that the graph uses is dropped after it.
    let mut graph = unsafe {
        stream.capture(|| first.run_dense(stream, square, output.view_mut(DType::F32, 8, 8)?))
    }
    .unwrap();
    first.sibling(&[MlpWeights::new(square, square, square)]).unwrap().reserve(4096).unwrap();
    graph.replay().unwrap();
    assert!(output.to_vec::<f32>().unwrap().iter().all(|x| (x - 511.83).abs() < 0.01));
}

/// The tokens as an FP8 exchange delivers them.
fn through_fp8(input: View<'_>, format: Format, layout: ScaleLayout) -> Vec<f32> {
    let rows = (0..input.rows()).map(|row| input.host_row::<f32>(row).unwrap());
    let group = |values: &'_ [f32]| {
        let scale = format.scale(values);
        let scale = if layout.is_ue8m0() { fp8::from_ue8m0(fp8::ue8m0(scale)) } else { scale };
        let value = |x: &f32| format.decode(format.encode(x * (1.0 / scale))) * scale;
        Vec::from_iter(values.iter().map(value))
    };
    rows.flat_map(|row| row.chunks(fp8::GROUP)).flat_map(group).collect()
}

#[test]
fn an_fp8_exchange_has_the_bits_of_one_device_on_the_values_that_travel() {
    use ScaleLayout::*;
    let (model, streams) = (&Model::new(), [1, 2].map(cpu));
    let types = [DType::F8E4M3Fn, DType::F8E4M3Fnuz].into_iter().cycle();
    for (layout, dtype) in
        [RowMajor, ColumnMajor, Ue8m0ColumnMajor, Ue8m0RowMajor].into_iter().zip(types)
    {
        // The routes are those of the tokens themselves, and the second pass is given them.
        let stream = &streams[0];
        let mut local = Layer::local(stream, &spec(), Layout::sorted(), LARGEST).unwrap();
        let mut block = model.block(stream, 0..EXPERTS, local.max_rows().unwrap());
        let mut expected = vec![0.0; TOKENS * HIDDEN];
        block.pass(stream, &mut local, &mut expected).unwrap();
        let (ids, weights) = local.routes().unwrap();
        let (ids, weights) =
            (stream.read::<i32>(ids).unwrap(), stream.read::<f32>(weights).unwrap());
        let values = through_fp8(block.input, Format::of(dtype).unwrap(), layout);
        let forward = Forward::with_routes(
            View::new(&values, TOKENS, HIDDEN).unwrap(),
            View::new(&ids, TOKENS, 3).unwrap(),
            View::new(&weights, TOKENS, 3).unwrap(),
            ViewMut::new(&mut expected, TOKENS, HIDDEN).unwrap(),
        );
        local.forward(stream, forward, &mut block.experts).unwrap();

        let exchange = ExchangeSpec::new(&spec(), 2, TOKENS, HIDDEN, DType::F32)
            .quantize(dtype, layout)
            .capacity(50);
        std::thread::scope(|scope| {
            for (rank, mut layer) in parallel(&streams, &exchange).into_iter().enumerate() {
                let (stream, expected, tokens) = (&streams[rank], &expected, [TOKENS, 5][rank]);
                scope.spawn(move || {
                    let mut block =
                        model.block(stream, exchange.experts_of(rank), layer.max_rows().unwrap());
                    let mut output = vec![0.0_f32; tokens * HIDDEN];
                    let forward = Forward::new(
                        block.input.slice_rows(0..tokens).unwrap(),
                        &block.gate,
                        ViewMut::new(&mut output, tokens, HIDDEN).unwrap(),
                    );
                    layer.forward(stream, forward, &mut block.experts).unwrap();
                    assert!(output == expected[..output.len()], "{layout:?}, rank {rank}");
                });
            }
        });
    }
}
