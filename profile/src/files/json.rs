//! Writes Chrome JSON as PyTorch's profiler does, so that the tools made for that read it.
//!
//! A span with none inside it is an operator, a launch and a kernel, joined by a flow. Any other is
//! an annotation on both tracks.

use std::fmt::Display;
use std::io::{Result, Write};
use std::ops::Range;

use moeity_core::DType;
use serde_json::{Map, Value, json};

use super::{Details, HOST, Header, Style, VERSION, VERSION_KEY, base_ns, is_leaf, own_times};
use crate::trace::length;
use crate::{Activity, Span, StepTrace, Trace};

const STREAM: usize = 7;

pub(super) fn write(out: &mut impl Write, traces: &[Trace], style: &Style) -> Result<()> {
    let base = base_ns(traces);
    write!(out, "{{\"schemaVersion\": 1, \"{VERSION_KEY}\": {VERSION}, ")?;
    if let [Trace { rank, ranks, .. }] = traces {
        // Holistic Trace Analysis looks for `"rank": 0`, with its space, in the text.
        write!(out, "\"distributedInfo\": {{\"rank\": {rank}, \"world_size\": {ranks}}},")?;
    }
    let headers = json!(traces.iter().map(Header::of).collect::<Vec<_>>());
    write!(out, "\n\"baseTimeNanoseconds\": {base}, \"moeity\": {headers},\n\"traceEvents\": [")?;
    let mut separator = "";
    for trace in traces {
        let mut rank = RankWriter { out, trace, style, base, separator, kernels: 0 };
        rank.names()?;
        trace.steps.iter().try_for_each(|step| rank.step(step))?;
        separator = ",";
    }
    writeln!(out, "\n]}}")
}

struct RankWriter<'a, W> {
    out: &'a mut W,
    trace: &'a Trace,
    style: &'a Style,
    base: u64,
    separator: &'static str,
    kernels: usize,
}

#[derive(Clone, Copy)]
enum Track {
    Host,
    Device,
}

/// A track, and a category on it.
type Place = (Track, &'static str);

const HOST_RANGE: Place = (Track::Host, "user_annotation");
const OPERATOR: Place = (Track::Host, "cpu_op");
const LAUNCH: Place = (Track::Host, "cuda_runtime");
const DEVICE_RANGE: Place = (Track::Device, "gpu_user_annotation");
const KERNEL: Place = (Track::Device, "kernel");

impl<W: Write> RankWriter<'_, W> {
    fn event(&mut self, phase: char, track: Track, fields: impl Display) -> Result<()> {
        let (rank, comma) = (self.trace.rank, std::mem::replace(&mut self.separator, ","));
        let (pid, tid) = match track {
            Track::Host => (HOST + rank, HOST + rank),
            Track::Device => (rank, STREAM),
        };
        write!(
            self.out,
            "{comma}\n{{\"ph\": \"{phase}\", \"pid\": {pid}, \"tid\": {tid}, {fields}}}"
        )
    }

    fn slice(&mut self, place: Place, name: &str, time: &Range<u64>, args: Value) -> Result<()> {
        let ((track, cat), name, ts) = (place, json!(name), self.since_base(time.start));
        let dur = match (cat, length(time)) {
            // Short by 0.4 ns, or a reader's `ts + dur` could round past the start of the next.
            ("cpu_op" | "kernel", ns @ 1..) => micros(ns - 1) + "6",
            (_, ns) => micros(ns),
        };
        let fields = format_args!(
            "\"cat\": \"{cat}\", \"name\": {name}, \"ts\": {ts}, \"dur\": {dur}, \"args\": {args}"
        );
        self.event('X', track, fields)
    }

    fn since_base(&self, time: u64) -> String {
        micros(time.saturating_sub(self.base))
    }

    fn queued(&self, time: &Range<u64>) -> [u64; 2] {
        [time.start, time.end].map(|time| time.saturating_sub(self.base))
    }

    fn names(&mut self) -> Result<()> {
        let Trace { rank, backend, device, .. } = self.trace;
        let tracks = [
            (Track::Host, format!("rank {rank}: host"), "serving thread"),
            (Track::Device, format!("rank {rank}: {backend}, {device}"), "stream"),
        ];
        for (order, (track, process, thread)) in tracks.into_iter().enumerate() {
            for (name, args) in [
                ("process_name", json!({ "name": process })),
                ("process_sort_index", json!({ "sort_index": 2 * rank + order })),
                ("thread_name", json!({ "name": thread })),
            ] {
                self.event('M', track, format_args!("\"name\": \"{name}\", \"args\": {args}"))?;
            }
        }
        Ok(())
    }

    fn step(&mut self, step: &StepTrace) -> Result<()> {
        let (rank, own) = (self.trace.rank, own_times(step));
        let name = format!("ProfilerStep#{}", step.number);
        let queued_ns = Some(self.queued(&step.queued));
        let details = Details { queued_ns, ..Details::of_step(rank, step, own[0]) };
        self.slice(HOST_RANGE, &name, &step.queued, json!({}))?;
        self.slice(DEVICE_RANGE, &name, &step.time, json!({ "moeity": details }))?;

        let mut latest = step.queued.start;
        for (index, span) in step.spans.iter().enumerate() {
            let mut details = Details::of_span(rank, step.number, span, own[index + 1]);
            details.queued_ns = span.queued.as_ref().map(|time| self.queued(time));
            // The host did nothing for a replayed span, but the tools want a launch for each kernel.
            let host = span.queued.clone().unwrap_or(latest + 2..latest + 10);
            if is_leaf(&step.spans, index) {
                latest = host.end;
                self.kernel(span, &host, details)?;
                continue;
            } else if span.queued.is_some() {
                latest = host.start;
                self.slice(HOST_RANGE, &span.tag, &host, json!({}))?;
            }
            self.slice(DEVICE_RANGE, &span.tag, &span.time, json!({ "moeity": details }))?;
        }
        Ok(())
    }

    fn kernel(&mut self, span: &Span, host: &Range<u64>, mut details: Details) -> Result<()> {
        let Trace { rank, ranks, .. } = *self.trace;
        // Unique over all ranks.
        let id = 1 + rank + self.kernels * ranks.max(rank + 1);
        self.kernels += 1;

        let mut operator = json!({ "External id": id });
        if let Some((dtype, rows, cols)) = span.shape {
            operator["Input Dims"] = json!([[rows, cols]]);
            operator["Input type"] = json!([torch_names(dtype).0]);
        }
        let name = match (&*span.tag, span.activity) {
            // TraceLens gives the bandwidth of operators with these names.
            ("moe_dispatch", Activity::Dispatch) => "MoEDispatch",
            ("moe_combine", Activity::Combine) => "MoECombine",
            (tag, _) => tag,
        };
        self.slice(OPERATOR, name, host, operator)?;
        let launch = host.start..host.start + (length(host) / 4).min(500);
        let ids = json!({ "External id": id, "correlation": id });
        self.slice(LAUNCH, "cudaLaunchKernel", &launch, ids)?;

        let name = self.style.kernel_name(span);
        details.renamed = name != *span.tag;
        let mut args = self.collective(span);
        let ids = [("External id", id), ("correlation", id), ("device", rank), ("stream", STREAM)];
        args.extend(ids.map(|(key, value)| (key.to_owned(), value.into())));
        args.insert("moeity".to_owned(), json!(details));
        self.slice(KERNEL, &name, &span.time, args.into())?;

        let flow = format!("\"cat\": \"ac2g\", \"name\": \"ac2g\", \"id\": {id}, \"ts\"");
        let (from, to) = (self.since_base(launch.start), self.since_base(span.time.start));
        self.event('s', Track::Host, format_args!("{flow}: {from}"))?;
        self.event('f', Track::Device, format_args!("{flow}: {to}, \"bp\": \"e\""))
    }

    /// The arguments that PyTorch gives a collective. Both ways, the shape is this rank's own rows.
    fn collective(&self, span: &Span) -> Map<String, Value> {
        if !matches!(span.activity, Activity::Dispatch | Activity::Combine) {
            return Map::new();
        }
        let (&Trace { rank, ranks, .. }, traffic) = (self.trace, &self.style.traffic);
        let (dtype, rows, cols) = span.shape.unwrap_or((DType::U8, 0, 0));
        let (mut sent, mut received) = (Vec::new(), Vec::new());
        if Some(traffic.len()) == ranks.checked_mul(ranks) && rank < ranks {
            let from_us = &traffic[rank * ranks..][..ranks];
            let scale = rows as f64 / from_us.iter().map(|&it| it as f64).sum::<f64>().max(1.0);
            let elements = |rows: &u64| ((*rows as f64 * scale).round() * cols as f64) as u64;
            sent = from_us.iter().map(elements).collect();
            received = traffic[rank..].iter().step_by(ranks).map(elements).collect();
        }
        if span.activity == Activity::Combine {
            std::mem::swap(&mut sent, &mut received);
        }
        let own = (rows as u64).saturating_mul(cols as u64);
        let total =
            |sizes: &[u64]| sizes.iter().copied().reduce(u64::saturating_add).unwrap_or(own);
        let fields = [
            ("Collective name", json!("all_to_allv")),
            ("Process Group Name", json!("ep")),
            ("Process Group Ranks", json!(format!("{:?}", Vec::from_iter(0..ranks)))),
            ("Group size", json!(ranks)),
            ("dtype", json!(torch_names(dtype).1)),
            ("In msg nelems", json!(total(&sent))),
            ("Out msg nelems", json!(total(&received))),
            ("In split size", json!(format!("{sent:?}"))),
            ("Out split size", json!(format!("{received:?}"))),
        ];
        fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
    }
}

fn micros(ns: u64) -> String {
    format!("{}.{:03}", ns / 1000, ns % 1000)
}

/// The type's names in an operator and in a collective. FP8 is bytes, since TraceLens fails on it.
fn torch_names(dtype: DType) -> (&'static str, &'static str) {
    match dtype {
        DType::F32 => ("float", "Float"),
        DType::F16 => ("c10::Half", "Half"),
        DType::BF16 => ("c10::BFloat16", "BFloat16"),
        DType::I32 | DType::U32 => ("int", "Int"),
        DType::I64 => ("long int", "Long"),
        _ => ("unsigned char", "Byte"),
    }
}
