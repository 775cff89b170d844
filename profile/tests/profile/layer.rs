//! Real layers under the profiler.

use moeity::profile::{Activity, Cause};
use moeity::{
    Buffer, DType, Endpoint, Error, ExchangeSpec, ExpertBatch, Experts, Forward, Layer, Layout,
    RouteInput, Router, Spec,
};

use super::*;
use crate::planted::of_traces;

const EXPERTS: usize = 4;
const TOKENS: usize = 64;
const HIDDEN: usize = 16;
const STEPS: usize = 5;

fn spec() -> Spec {
    Spec::new(EXPERTS, 1).router(Router::softmax())
}

/// Logits, tokens and room for the output.
struct Batch([Buffer; 3]);

impl Batch {
    fn new(stream: &Stream, choice: impl Fn(usize) -> usize) -> Self {
        let logit = |cell: usize| f32::from(choice(cell / EXPERTS) == cell % EXPERTS);
        let (logits, rows) =
            (Vec::from_iter((0..TOKENS * EXPERTS).map(logit)), vec![1.0; TOKENS * HIDDEN]);
        Self([&logits, &rows, &rows].map(|values| Buffer::from_slice(stream, values).unwrap()))
    }

    fn forward(
        &mut self,
        layer: &mut Layer,
        profiler: &Profiler,
        experts: &mut dyn Experts,
    ) -> Result<()> {
        let [logits, input, output] = &mut self.0;
        let routing = RouteInput::new(logits.view(DType::F32, TOKENS, EXPERTS)?);
        let (rows, output) =
            (input.view(DType::F32, TOKENS, HIDDEN)?, output.view_mut(DType::F32, TOKENS, HIDDEN)?);
        layer.forward(
            input.stream(),
            Forward::with_logits(rows, routing, output).profile(profiler, 9),
            experts,
        )
    }
}

fn local(stream: &Stream) -> Layer {
    Layer::local(stream, &spec(), Layout::sorted(), (DType::F32, TOKENS, HIDDEN)).unwrap()
}

fn identity(_: &Stream, _: ExpertBatch<'_>) -> Result<()> {
    Ok(())
}

fn tags(trace: &Trace, step: usize) -> Vec<(&str, usize)> {
    trace.steps[step].spans.iter().map(|span| (&*span.tag, span.depth)).collect()
}

/// Two ranks' traces.
fn on_two_ranks(open: fn() -> Stream, capacity: usize, choice: fn(usize) -> usize) -> Vec<Trace> {
    let spec = ExchangeSpec::new(&spec(), 2, TOKENS, HIDDEN, DType::F32).capacity(capacity);
    let streams = [open(), open()];
    let endpoints = [0, 1].map(|rank| Endpoint::new(&streams[rank], &spec, rank).unwrap());
    let addresses = endpoints.each_ref().map(|endpoint| endpoint.address().to_vec());
    let serve = |stream: &Stream, exchange: moeity::Exchange| {
        let rank = exchange.rank();
        let profiler = recording(stream, Options::new().rank(rank, 2));
        let (mut layer, mut batch) =
            (Layer::parallel(stream, exchange).unwrap(), Batch::new(stream, choice));
        for _ in 0..STEPS {
            profiler.begin_step(stream, PassKind::Decode).unwrap();
            batch.forward(&mut layer, &profiler, &mut identity).unwrap();
        }
        profiler.end_step(stream).unwrap();
        profiler.collect(stream).unwrap()
    };
    let exchanges = endpoints.map(|endpoint| endpoint.connect(&addresses).unwrap());
    std::thread::scope(|scope| {
        let ranks = streams
            .iter()
            .zip(exchanges)
            .map(|(stream, it)| scope.spawn(move || serve(stream, it)));
        Vec::from_iter(ranks).into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn on_cpu() -> Stream {
    backend::cpu().unwrap().stream().unwrap()
}

fn causes(traces: &[Trace]) -> Vec<(usize, Cause)> {
    of_traces(traces).report().findings.iter().map(|it| (it.rank, it.cause)).collect()
}

#[test]
fn stages_are_spans_with_the_engines_own_around_and_inside() {
    for stream in &streams() {
        let (profiler, mut layer) = (recording(stream, Options::new()), local(stream));
        let mut batch = Batch::new(stream, |token| token % 3);
        let mut experts =
            |stream: &Stream, _: ExpertBatch<'_>| profiler.span(stream, "gemm", || Ok(()));
        let trace = step(&profiler, stream, || {
            profiler.span(stream, "block", || batch.forward(&mut layer, &profiler, &mut experts))
        });
        let stages = [
            ("moe_route", 1),
            ("moe_dispatch", 1),
            ("moe_experts", 1),
            ("gemm", 2),
            ("moe_combine", 1),
        ];
        assert_eq!(tags(&trace, 0)[1..], stages);
        let spans = &trace.steps[0].spans;
        assert_eq!(
            (spans[3].rows, spans[3].experts_used, spans[4].layer),
            (Some(64), Some(3), Some(9))
        );
        assert!(spans.iter().all(|span| !span.activity.is_communication()));
    }
}

#[test]
fn a_pass_that_fails_leaves_no_span_open() {
    let stream = &on_cpu();
    let (profiler, mut batch) = (recording(stream, Options::new()), Batch::new(stream, |_| 0));
    let mut experts = |_: &Stream, _: ExpertBatch<'_>| Err(Error::Experts("no".into()));
    let trace = step(&profiler, stream, || {
        batch.forward(&mut local(stream), &profiler, &mut experts).unwrap_err();
        profiler.begin(stream, "after")
    });
    assert_eq!(tags(&trace, 0)[2..], [("moe_experts", 0), ("after", 0)]);
}

#[test]
fn a_layer_launches_no_mark_when_off_and_replays_its_marks() {
    let stream = &simulated(Lanes::SixtyFour);
    let (profiler, mut layer) = (idle(stream, Options::new()), local(stream));
    let mut batch = Batch::new(stream, |token| token % 2);
    let mut capture = |marks| {
        profiler.set_capturing(marks);
        let before = stream.backend().launches().unwrap();
        // SAFETY: the layer, the batch and the profiler outlive the graph.
        let graph =
            unsafe { stream.capture(|| batch.forward(&mut layer, &profiler, &mut identity)) };
        profiler.set_capturing(false);
        (stream.backend().launches().unwrap() - before, graph.unwrap())
    };
    let [(plain, _), (marked, mut graph)] = [false, true].map(&mut capture);
    assert_eq!(marked, plain + 5);

    profiler.control().start(Window::new()).unwrap();
    let trace = step(&profiler, stream, || graph.replay().and_then(|()| graph.replay()));
    let experts = trace.statistics().into_iter().find(|it| &*it.tag == "moe_experts").unwrap();
    assert_eq!(
        (experts.count, experts.layer, trace.steps[0].spans[6].experts_used),
        (2, Some(9), Some(2))
    );
}

#[test]
fn a_hot_expert_is_found_over_several_rounds() {
    for open in [on_cpu, || simulated(Lanes::ThirtyTwo)] {
        let traces = on_two_ranks(open, 80, |token| if token < 48 { 3 } else { token % 4 });
        let experts =
            traces[1].steps[0].spans.iter().filter(|span| span.activity == Activity::Experts);
        assert_eq!(Vec::from_iter(experts.map(|span| span.rows.unwrap())), [80, 32]);
        let mut found = causes(&traces);
        found.retain(|&(_, cause)| cause == Cause::HotExperts);
        assert_eq!(found, [(1, Cause::HotExperts)]);
    }
}

/// Makes one span of every step an hour longer, and all that follows it so much later.
fn lengthen(trace: &mut Trace, activity: Activity) {
    const HOUR: u64 = 3_600_000_000_000;
    let mut delay = 0;
    for step in &mut trace.steps {
        step.time.start += delay;
        for span in &mut step.spans {
            span.time.start += delay;
            delay += if span.activity == activity { HOUR } else { 0 };
            span.time.end += delay;
        }
        step.time.end += delay;
    }
}

/// The delay is written into real traces, since a busy machine could outdo any real one.
#[test]
fn a_slow_rank_is_found_and_the_other_waits_for_it() {
    let mut traces = on_two_ranks(on_cpu, 2 * TOKENS, |token| token % 4);
    let error = traces[0].clock_error_ns + traces[1].clock_error_ns;
    for (own, other) in [(0, 1), (1, 0)] {
        for (own, other) in traces[own].steps.iter().zip(&traces[other].steps) {
            let (combine, experts) = (&own.spans[3], &other.spans[2]);
            assert_eq!(
                [combine.activity, experts.activity],
                [Activity::Combine, Activity::Experts]
            );
            assert!(combine.time.end + error >= experts.time.end);
        }
    }
    lengthen(&mut traces[0], Activity::Combine);
    lengthen(&mut traces[1], Activity::Experts);
    assert_eq!(causes(&traces)[0], (1, Cause::SlowDevice));
    assert_eq!(of_traces(&traces).report().slowest_rank, Some(1));
}
