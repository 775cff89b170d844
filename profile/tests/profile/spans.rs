use std::time::Duration;

use moeity::profile::{Activity, Capability, Scope, Span, StepTrace};
use moeity::{Buffer, DType, Error};

use super::*;

fn outline(step: &StepTrace) -> Vec<(&str, usize, Option<usize>)> {
    step.spans.iter().map(|span| (&*span.tag, span.depth, span.layer)).collect()
}

fn nothing() -> Result<()> {
    Ok(())
}

#[test]
fn spans_nest_and_last_as_long_as_their_work() {
    const NAP: Duration = Duration::from_millis(20);
    for stream in &streams() {
        let profiler = recording(stream, Options::new());
        let outer = std::time::Instant::now();
        let trace = step(&profiler, stream, || {
            profiler.span(stream, Scope::new("block").layer(3), || {
                profiler.begin(stream, "attention")?;
                std::thread::sleep(NAP);
                profiler.next(stream, "mlp")?;
                profiler.end(stream)
            })?;
            profiler.begin(stream, "left open")
        });
        let [step] = &trace.steps[..] else { panic!("{trace:?}") };
        let expected = [
            ("block", 0, Some(3)),
            ("attention", 1, Some(3)),
            ("mlp", 1, Some(3)),
            ("left open", 0, None),
        ];
        assert_eq!(outline(step), expected);
        let [block, attention, mlp, _] = &step.spans[..] else { unreachable!() };
        assert!((NAP..=outer.elapsed()).contains(&attention.duration()), "{attention:?}");
        let edges = [step.time.start, block.time.start, attention.time.start, attention.time.end];
        assert!(edges.is_sorted() && [mlp.time.end, block.time.end, step.time.end].is_sorted());
        assert_eq!(attention.time.end, mlp.time.start);
        // The device's time is on the host's clock, to within what the trace says.
        let queued = attention.queued.clone().unwrap();
        assert!(attention.time.start + trace.clock_error_ns >= queued.start, "{trace:?}");
        assert!(attention.time.start <= queued.end + trace.clock_error_ns, "{trace:?}");
        assert_eq!((trace.lost, profiler.collect(stream).unwrap().steps.len()), (0, 0));
    }
}

#[test]
fn the_device_counts_rows_and_experts() {
    let counts: Vec<i32> = (0..100).map(|expert| expert % 7 - 1).collect();
    let (rows, used) = (14 * 15, 14 * 5);
    for stream in &streams() {
        let profiler = recording(stream, Options::new().expert_size(DType::BF16, 8, 16));
        let counts = Buffer::from_slice(stream, &counts).unwrap();
        let scope = Scope::new("experts").experts(counts.view(DType::I32, 1, 100).unwrap());
        let trace = step(&profiler, stream, || {
            profiler.span(stream, scope.shape((DType::F32, 999, 16)), || {
                profiler.span(stream, "gemm", nothing)
            })
        });
        let [experts, gemm] = &trace.steps[0].spans[..] else { panic!("{trace:?}") };
        assert_eq!((experts.rows, experts.experts_used), (Some(rows), Some(used)));
        assert_eq!(experts.shape, Some((DType::F32, rows as usize, 16)));
        assert_eq!(experts.bytes, used * 3 * 8 * 16 * 2 + 2 * rows * 16 * 4);
        assert_eq!(experts.flops, rows * 6 * 8 * 16);
        assert_eq!((gemm.activity, gemm.rows), (Activity::Experts, None));
    }
}

#[test]
fn a_full_ring_counts_what_it_loses_and_recovers() {
    let lost_by_backend = streams().map(|stream| {
        let (stream, profiler) = (&stream, recording(&stream, Options::new().capacity(7)));
        let mut lost = Vec::new();
        // Several laps of the ring, filling at a different place in each.
        for (steps, spans) in [(1, 20), (5, 1), (1, 3), (3, 2), (2, 0), (9, 4)] {
            for _ in 0..steps {
                profiler.begin_step(stream, PassKind::Decode).unwrap();
                let inner = || (0..spans).try_for_each(|_| profiler.span(stream, "inner", nothing));
                profiler.span(stream, "outer", inner).unwrap();
            }
            profiler.end_step(stream).unwrap();
            let trace = profiler.collect(stream).unwrap();
            let kept = trace.steps.iter().map(|step| step.spans.len() as u64).sum::<u64>();
            assert_eq!(kept + trace.lost, steps * (spans + 1), "{trace:?}");
            assert!(trace.steps.iter().flat_map(|step| step.spans.first()).all(|it| it.depth == 0));
            lost.push(trace.lost);
        }
        lost
    });
    assert_eq!(lost_by_backend[0], [15, 6, 0, 3, 0, 40]);
    assert!(lost_by_backend.iter().all(|lost| *lost == lost_by_backend[0]), "{lost_by_backend:?}");
}

#[test]
fn a_graph_records_each_replay_in_the_window_and_no_other() {
    for lanes in [Lanes::ThirtyTwo, Lanes::SixtyFour] {
        let stream = &simulated(lanes);
        let profiler = idle(stream, Options::new());
        let (mut counts, mut ballast) =
            (Buffer::new(stream, 8).unwrap(), Buffer::new(stream, 1 << 20).unwrap());
        profiler.set_capturing(true);
        let work = || {
            let scope = Scope::new("experts").layer(1).experts(counts.view(DType::I32, 1, 2)?);
            profiler.span(stream, "forward", || profiler.span(stream, scope, || ballast.fill(1)))
        };
        // SAFETY: the buffers and the profiler outlive the graph.
        let mut graph = unsafe { stream.capture(work) }.unwrap();
        profiler.set_capturing(false);

        profiler.control().start(Window::new().first_step(2).steps(3)).unwrap();
        for number in 0..7 {
            stream.write(counts.view_mut(DType::I32, 1, 2).unwrap(), &[number, 10]).unwrap();
            profiler.begin_step(stream, PassKind::Decode).unwrap();
            profiler.span(stream, "replay", || graph.replay()).unwrap();
            profiler.end_step(stream).unwrap();
        }
        let trace = profiler.collect(stream).unwrap();
        assert_eq!(Vec::from_iter(trace.steps.iter().map(|step| step.number)), [2, 3, 4]);
        for step in &trace.steps {
            assert_eq!(
                outline(step),
                [("replay", 0, None), ("forward", 1, None), ("experts", 2, Some(1))]
            );
            let experts = &step.spans[2];
            assert_eq!((experts.rows, &experts.queued), (Some(step.number + 10), &None));
            assert!(step.time.start < experts.time.start && !experts.time.is_empty(), "{step:?}");
        }
        assert_eq!(trace.lost, 0);
        assert_eq!(Trace::from_json(&trace.to_json()).unwrap(), trace);
    }
}

#[test]
fn a_step_cannot_be_captured() {
    let stream = &simulated(Lanes::ThirtyTwo);
    let profiler = recording(stream, Options::new());
    // SAFETY: no graph is made.
    let refused = unsafe { stream.capture(|| profiler.begin_step(stream, PassKind::Decode)) };
    assert!(refused.unwrap_err().to_string().contains("goes around the replay"));
}

#[test]
fn off_or_on_the_hosts_clock_it_launches_nothing() {
    let stream = &simulated(Lanes::ThirtyTwo);
    let off = idle(stream, Options::new());
    let on_host = recording(stream, Options::new().without(Capability::DeviceTiming));
    let before = stream.backend().launches();
    let [none, some] =
        [&off, &on_host].map(|it| step(it, stream, || it.span(stream, "work", nothing)));
    assert_eq!(stream.backend().launches(), before);
    assert_eq!((none.steps.len(), some.steps[0].spans.len()), (0, 1));
}

#[test]
fn a_request_for_too_much_runs_and_says_what_is_missing() {
    use Capability::*;
    let [_, cpu, sim, _] = &streams();
    assert!(Capability::of(sim.backend()).contains(&GraphTiming));
    for (stream, options, missing) in [
        (cpu, Options::new().with(GraphTiming).with(Shapes), vec![GraphTiming]),
        (sim, Options::new().with(GraphTiming).with(Shapes), vec![]),
        (
            sim,
            Options::new().with(GraphTiming).without(DeviceTiming).without(Shapes),
            vec![GraphTiming],
        ),
    ] {
        let profiler = recording(stream, options);
        let scope = Scope::new("work").shape((DType::F16, 2, 3));
        let trace = step(&profiler, stream, || profiler.span(stream, scope, nothing));
        assert_eq!(trace.missing, missing);
        assert_eq!(
            trace.steps[0].spans[0].shape.is_some(),
            profiler.capabilities().contains(&Shapes)
        );
    }
}

#[test]
fn limits_and_strangers_are_errors() {
    let [_, cpu, sim, other] = &streams();
    let profiler = recording(sim, Options::new());
    let trace = step(&profiler, sim, || {
        let refusal =
            |stream, scope: Scope<'_>| profiler.begin(stream, scope).unwrap_err().to_string();
        assert!(refusal(sim, Scope::new(&"x".repeat(256))).contains("limit of 255"));
        assert!(refusal(sim, Scope::new("a").layer(1024)).contains("limit of 1023"));
        assert!(
            refusal(sim, Scope::new("a").experts(moeity::View::vector(&[1])))
                .contains("host memory")
        );
        assert!([cpu, other].iter().all(|it| refusal(it, "a".into()).contains("another backend")));
        assert!(refusal(&sim.backend().stream()?, "a".into()).contains("another stream"));
        let failed = profiler.span(sim, "fails", || Err::<(), _>(Error::Experts("no".into())));
        assert_eq!(failed, Err(Error::Experts("no".into())));
        profiler.span(sim, "after", nothing)
    });
    assert_eq!(outline(&trace.steps[0]), [("fails", 0, None), ("after", 0, None)]);

    let profiler = recording(cpu, Options::new());
    let trace = step(&profiler, cpu, || {
        (0..1024).try_for_each(|tag| profiler.next(cpu, &*tag.to_string()))?;
        assert!(matches!(profiler.next(cpu, "one more"), Err(Error::Limit { limit: 1024, .. })));
        profiler.next(cpu, "17")
    });
    let tags = trace.steps[0].spans.iter().map(|span| span.tag.parse::<usize>().unwrap());
    assert!(tags.eq((0..1024).chain([17])));
    assert!(Profiler::new(cpu, Options::new().rank(2, 2)).is_err());
}

#[test]
fn repeated_tags_add_up_and_statistics_are_by_layer() {
    let span = |tag: &str, layer, us: u64| {
        let mut span = Span::default();
        (span.tag, span.layer, span.time) = (tag.into(), layer, 5..5 + us * 1000);
        span
    };
    let (mut trace, mut step) = (Trace::default(), StepTrace::default());
    step.kind = PassKind::Decode;
    step.spans = vec![span("post process", None, 14_170), span("forward", Some(1), 100)];
    step.spans.extend((1..=200).rev().map(|us| span("forward", Some(0), us)));
    step.spans.push(span("two\nlines", None, 0));
    assert_eq!(
        step.to_string(),
        r"Profile execute duration [Decode]: [post process]:14.17ms [forward]:20.20ms [two\nlines]:0.00ms"
    );
    trace.steps.push(step);
    let all = trace.statistics();
    let times = [all[0].mean, all[0].median, all[0].p99, all[0].max].map(|time| time.as_nanos());
    assert_eq!((&*all[0].tag, all[0].layer, all[0].count), ("forward", Some(0), 200));
    assert_eq!(times, [100_500, 100_000, 198_000, 200_000]);
    assert_eq!((all.len(), all[1].layer, all[1].count), (4, Some(1), 1));
}
