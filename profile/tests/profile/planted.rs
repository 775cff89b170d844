//! Traces with invented times, of ranks that wait for each other as real ones do.

use moeity::profile::{Activity, Analysis, Span, StepTrace, Trace};
use moeity::{DType, PassKind, Recording};

pub const EXPERTS_A_RANK: usize = 4;
pub const NS_A_ROW: u64 = 500;
pub const STEPS: u64 = 8;
const HIDDEN: usize = 1024;
const START: u64 = 1_800_000_000_000_000_000;

#[derive(Clone)]
pub struct Cluster {
    pub ranks: usize,
    pub layers: usize,
    /// `[layers, experts]`, in each step.
    pub rows: Vec<u64>,
    /// What each rank's experts and its routing take, against a sound device's.
    pub expert_pace: Vec<f64>,
    pub route_pace: Vec<f64>,
    /// The time to read one expert's weights.
    pub ns_an_expert: u64,
    /// Times are up to this share longer, and one in twenty is several times as long.
    pub noise: f64,
    pub seed: u64,
}

impl Cluster {
    pub fn balanced(ranks: usize, layers: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        Self {
            ranks,
            layers,
            rows: (0..layers * ranks * EXPERTS_A_RANK).map(|_| random.u64(95..=105)).collect(),
            expert_pace: vec![1.0; ranks],
            route_pace: vec![1.0; ranks],
            ns_an_expert: 10_000,
            noise: 0.1,
            seed: 0,
        }
    }

    pub fn with_rows(mut self, layer: usize, expert: usize, rows: u64) -> Self {
        self.rows[layer * self.ranks * EXPERTS_A_RANK + expert] = rows;
        self
    }

    fn own_rows(&self, layer: usize, rank: usize) -> &[u64] {
        &self.rows[(layer * self.ranks + rank) * EXPERTS_A_RANK..][..EXPERTS_A_RANK]
    }

    pub fn recording(&self) -> Recording {
        let (ranks, experts) = (self.ranks, self.ranks * EXPERTS_A_RANK);
        let mut recording = Recording::new(self.layers, experts, experts, ranks).unwrap();
        let totals = &mut recording.totals;
        totals.logical = self.rows.iter().map(|rows| rows * STEPS).collect();
        totals.physical = totals.logical.clone();
        totals.by_rank = totals.logical.chunks(EXPERTS_A_RANK).map(|it| it.iter().sum()).collect();
        for (cell, rows) in recording.traffic.iter_mut().enumerate() {
            *rows =
                totals.by_rank[cell % ranks..].iter().step_by(ranks).sum::<u64>() / ranks as u64;
        }
        recording
    }

    pub fn traces(&self) -> Vec<Trace> {
        let mut random = fastrand::Rng::with_seed(self.seed);
        let mut noisy = |ns: u64, pace: f64| {
            let pause = if random.u32(..20) == 0 { 30.0 } else { 1.0 };
            (ns as f64 * pace * (1.0 + self.noise * pause * random.f64())) as u64
        };
        let (mut traces, mut now) = (vec![Trace::default(); self.ranks], START);
        for number in 0..STEPS {
            let (start, mut steps) = (now, vec![StepTrace::default(); self.ranks]);
            for layer in 0..self.layers {
                let routed: Vec<_> =
                    self.route_pace.iter().map(|&it| now + noisy(20_000, it)).collect();
                let arrived = routed.iter().max().unwrap() + 15_000;
                let work = |rank| {
                    let rows = self.own_rows(layer, rank);
                    (rows.iter().sum::<u64>(), rows.iter().filter(|&&it| it > 0).count() as u64)
                };
                let computed = (0..self.ranks).map(|rank| {
                    let ns = work(rank).0 * NS_A_ROW + work(rank).1 * self.ns_an_expert;
                    arrived + noisy(ns, self.expert_pace[rank])
                });
                let computed: Vec<_> = computed.collect();
                let end = computed.iter().max().unwrap() + 15_000;
                for (rank, step) in steps.iter_mut().enumerate() {
                    let edges = [now, routed[rank], arrived, computed[rank], end];
                    step.spans.extend(spans(layer, edges, work(rank)));
                }
                now = end;
            }
            for (trace, mut step) in traces.iter_mut().zip(steps) {
                (step.number, step.kind) = (number, PassKind::Decode);
                (step.time, step.queued) = (start..now, start..now);
                trace.steps.push(step);
            }
        }
        for (rank, trace) in traces.iter_mut().enumerate() {
            (trace.rank, trace.ranks) = (rank, self.ranks);
            (trace.backend, trace.device) = ("a model".into(), "invented times".into());
        }
        traces
    }

    pub fn analysis(&self) -> Analysis {
        let mut analysis = of_traces(&self.traces());
        analysis.add_recording(&self.recording()).unwrap();
        analysis
    }
}

pub fn of_traces(traces: &[Trace]) -> Analysis {
    let mut analysis = Analysis::new();
    traces.iter().for_each(|trace| analysis.add_trace(trace).unwrap());
    analysis
}

fn spans(layer: usize, edges: [u64; 5], (rows, used): (u64, u64)) -> impl Iterator<Item = Span> {
    let stages = [
        ("moe_route", Activity::Work),
        ("moe_dispatch", Activity::Dispatch),
        ("moe_experts", Activity::Experts),
        ("moe_combine", Activity::Combine),
    ];
    stages.into_iter().enumerate().map(move |(index, (tag, activity))| {
        let (mut span, time) = (Span::default(), edges[index]..edges[index + 1]);
        (span.tag, span.activity, span.layer) = (tag.into(), activity, Some(layer));
        (span.queued, span.time, span.shape) =
            (Some(time.clone()), time, Some((DType::BF16, 400, HIDDEN)));
        if activity == Activity::Experts {
            let weights = (3 * HIDDEN * HIDDEN) as u64;
            (span.rows, span.experts_used) = (Some(rows), Some(used));
            (span.bytes, span.flops) =
                (2 * used * weights + 4 * rows * HIDDEN as u64, 2 * rows * weights);
        }
        span
    })
}
