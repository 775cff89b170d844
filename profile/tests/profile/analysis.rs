use moeity::profile::{Analysis, Cause, Report, Span, align};

use crate::planted::*;

fn causes(report: &Report) -> Vec<(usize, Cause)> {
    report.findings.iter().map(|finding| (finding.rank, finding.cause)).collect()
}

fn named(report: &Report) -> Vec<(usize, usize)> {
    report.findings.iter().flat_map(|it| &it.experts).map(|it| (it.layer, it.expert)).collect()
}

/// Clusters of several sizes under several draws of noise, and a rank of each.
fn clusters() -> impl Iterator<Item = (Cluster, usize)> {
    let sizes = [(2, 1), (2, 0), (3, 2), (8, 5), (64, 37)];
    let draws = |(ranks, rank)| {
        (0..4).map(move |seed| (Cluster { seed, ..Cluster::balanced(ranks, 2) }, rank))
    };
    sizes.into_iter().flat_map(draws)
}

#[test]
fn a_balanced_run_raises_no_finding() {
    for (cluster, _) in clusters() {
        let report = cluster.analysis().report();
        assert!(report.findings.is_empty() && report.notes.is_empty(), "{report}");
    }
}

#[test]
fn a_hot_expert_is_named_with_its_rank() {
    for (cluster, rank) in clusters() {
        let expert = rank * EXPERTS_A_RANK + 2;
        let cluster = cluster.with_rows(1, expert, 1500);
        let report = cluster.analysis().report();
        assert_eq!(causes(&report), [(rank, Cause::HotExperts)], "{report}");
        assert_eq!((report.slowest_rank, named(&report)), (Some(rank), vec![(1, expert)]));

        // The traces alone know the rank, and the recording alone the expert too.
        let (timed, mut counted) = (of_traces(&cluster.traces()).report(), Analysis::new());
        assert_eq!((causes(&timed), named(&timed)), (causes(&report), vec![]));
        counted.add_recording(&cluster.recording()).unwrap();
        let counted = counted.report();
        assert_eq!((causes(&counted), named(&counted)), (causes(&report), named(&report)));
        assert_eq!((counted.slowest_rank, counted.savings[0].saved_us), (None, None));
    }
}

#[test]
fn a_slow_device_is_not_taken_for_hot_experts() {
    for (mut cluster, rank) in clusters() {
        cluster.expert_pace[rank] = 1.8;
        let report = cluster.analysis().report();
        assert_eq!(causes(&report), [(rank, Cause::SlowDevice)], "{report}");
        assert_eq!(report.slowest_rank, Some(rank));
    }
}

#[test]
fn both_at_once_are_told_apart() {
    for (slow, expected) in [(2, [2, 5]), (5, [5, 5])] {
        let mut cluster = Cluster::balanced(8, 2).with_rows(0, 21, 700);
        cluster.expert_pace[slow] = 1.6;
        let mut found = causes(&cluster.analysis().report());
        found.sort_by_key(|&(_, cause)| cause != Cause::SlowDevice);
        assert_eq!(found, [(expected[0], Cause::SlowDevice), (expected[1], Cause::HotExperts)]);
    }
}

#[test]
fn reading_more_experts_weights_is_no_slow_device() {
    let mut cluster = Cluster { ns_an_expert: 300_000, ..Cluster::balanced(2, 1) };
    cluster.rows = vec![400, 0, 0, 0, 100, 100, 100, 100];
    let report = cluster.analysis().report();
    assert_eq!((report.slowest_rank, causes(&report)), (Some(1), vec![]));
}

#[test]
fn late_work_elsewhere_is_named() {
    let mut cluster = Cluster::balanced(4, 2);
    cluster.route_pace[3] = 10.0;
    let report = cluster.analysis().report();
    assert_eq!(causes(&report), [(3, Cause::OtherWork)]);
    assert!(report.findings[0].message.contains("moe_route"), "{report}");
}

#[test]
fn without_shapes_it_takes_a_recording_to_know_why() {
    let cluster = Cluster::balanced(4, 1).with_rows(0, 4, 900);
    let mut traces = cluster.traces();
    for span in traces.iter_mut().flat_map(|it| &mut it.steps).flat_map(|it| &mut it.spans) {
        (span.shape, span.rows, span.experts_used, span.bytes, span.flops) = Default::default();
    }
    let mut analysis = of_traces(&traces);
    assert_eq!(causes(&analysis.report()), [(1, Cause::Unknown)]);
    analysis.add_recording(&cluster.recording()).unwrap();
    assert_eq!(causes(&analysis.report()), [(1, Cause::HotExperts)]);
}

#[test]
fn an_expert_is_found_wherever_a_placement_has_put_it() {
    let mut recording =
        Cluster::balanced(4, 1).with_rows(0, 13, 900).with_rows(0, 6, 300).recording();
    recording.totals.logical.swap(13, 1);
    let mut analysis = Analysis::new();
    analysis.add_recording(&recording).unwrap();
    let report = analysis.report();
    assert_eq!((causes(&report), named(&report)), (vec![(3, Cause::HotExperts)], vec![(0, 1)]));
}

#[test]
fn the_estimated_saving_is_what_the_better_placement_saves() {
    let cluster =
        |rows: [u64; 8]| Cluster { rows: rows.into(), noise: 0.0, ..Cluster::balanced(2, 1) };
    let step_us = |cluster: &Cluster| {
        let time = cluster.traces()[0].steps[0].time.clone();
        (time.end - time.start) as f64 / 1e3
    };
    let before = cluster([500, 500, 100, 100, 100, 100, 100, 100]);
    let after = cluster([500, 100, 100, 100, 500, 100, 100, 100]);
    let report = before.analysis().report();
    let [saving] = report.savings[..] else { panic!("{report}") };
    assert_eq!((saving.slots, saving.imbalance_now, saving.imbalance), (8, 1.5, 1.0));
    assert!(
        (saving.saved_us.unwrap() - (step_us(&before) - step_us(&after))).abs() < 1e-6,
        "{report}"
    );
}

#[test]
fn a_placement_promises_no_time_where_rows_cost_none() {
    let rows = vec![500, 500, 100, 100, 100, 100, 100, 100];
    let expert_pace = vec![0.36, 1.0];
    let report =
        Cluster { rows, expert_pace, noise: 0.0, ..Cluster::balanced(2, 1) }.analysis().report();
    assert_eq!(report.savings[0].saved_us, Some(0.0), "{report}");
    let text = report.to_string();
    assert!(text.contains("takes no more time") && text.contains("but save no time"), "{text}");
}

#[test]
fn a_mismatched_recording_or_a_repeated_step_is_not_mixed_in() {
    let traces = Cluster::balanced(2, 1).traces();
    let mut analysis = of_traces(&traces);
    assert!(analysis.add_trace(&traces[1]).unwrap_err().to_string().contains("step 0 of rank 1"));
    let stale = analysis.add_trace(&Cluster::balanced(4, 1).traces()[3]);
    assert!(stale.unwrap_err().to_string().contains("is of 4 ranks"));
    analysis.add_recording(&Cluster::balanced(4, 1).with_rows(0, 0, 900).recording()).unwrap();
    let report = analysis.report();
    assert!(report.findings.is_empty() && report.notes[0].contains("not joined"), "{report}");
}

#[test]
fn the_page_has_every_chart_and_stays_small() {
    for (ranks, layers, most_bytes) in [(1, 1, 20_000), (2, 1, 20_000), (64, 58, 1_200_000)] {
        let html = Cluster::balanced(ranks, layers).with_rows(0, 1, 900).analysis().report().html();
        assert_eq!(html.matches("<svg").count(), if ranks == 1 { 3 } else { 4 });
        assert!(html.len() < most_bytes, "{ranks} ranks: {} bytes", html.len());
        for unwanted in ["NaN", "inf\"", "http:", "https:", "<script", "src=", "href=", "url("] {
            assert!(!html.contains(unwanted), "{unwanted}");
        }
    }
    assert!(Analysis::new().report().html().contains("This needs a trace"));
}

#[test]
fn skewed_and_drifting_clocks_are_aligned_within_the_stated_error() {
    let truth = Cluster::balanced(4, 6).traces();
    let start = truth[0].steps[0].time.start;
    let mut traces = truth.clone();
    for (trace, (offset, drift)) in
        traces[1..].iter_mut().zip([(0, 0.0), (-700_000, 0.0), (400_000, 0.004)])
    {
        let skew =
            |time: u64| time.strict_add_signed(offset) + ((time - start) as f64 * drift) as u64;
        for span in trace.steps.iter_mut().flat_map(|step| &mut step.spans) {
            span.time = skew(span.time.start)..skew(span.time.end);
        }
    }
    align(&mut traces);
    let starts = |trace: &moeity::profile::Trace| -> Vec<u64> {
        trace.steps.iter().flat_map(|step| &step.spans).map(|span: &Span| span.time.start).collect()
    };
    assert_eq!(starts(&traces[1]), starts(&truth[1]));
    for (aligned, truth) in traces.iter().zip(&truth).skip(1) {
        let stated = aligned.alignment_error_ns.unwrap();
        let worst =
            starts(aligned).into_iter().zip(starts(truth)).map(|(a, b)| a.abs_diff(b)).max();
        assert!(worst <= Some(stated) && stated < 40_000, "{worst:?}, {stated}");
    }

    let mut strangers = [truth[0].clone(), truth[1].clone()];
    strangers[1].steps.iter_mut().for_each(|step| step.number += 100);
    align(&mut strangers);
    assert_eq!(strangers[1].alignment_error_ns, None);
}

#[test]
fn a_tag_that_is_both_work_and_waiting_counts_as_each() {
    let mut cluster = Cluster::balanced(2, 2);
    cluster.expert_pace[1] = 3.0;
    let mut traces = cluster.traces();
    let times = |traces: &[_]| {
        let report = serde_json::json!(of_traces(traces).report());
        let of = |rank: usize, key: &str| report["ranks"][rank][key].as_f64().unwrap();
        [0, 1].map(|rank| ["own_us", "experts_us", "communication_us"].map(|key| of(rank, key)))
    };
    let expected = times(&traces);
    let steps = traces.iter_mut().flat_map(|trace| &mut trace.steps);
    steps.flat_map(|step| &mut step.spans).for_each(|span| span.tag = "kernel".into());
    for (found, expected) in times(&traces).as_flattened().iter().zip(expected.as_flattened()) {
        assert!((found - expected).abs() < 1e-6, "{found}, not {expected}");
    }
}
