//! `moeity run --trace`.

use std::path::PathBuf;
use std::time::Duration;

use moeity::profile::{Options, Profiler, Trace, TraceFile, Window, align};
use moeity::{Layer, Recording, Stream};
use moeity_formats::OutputFile;

use super::stopwatch::STAGES;
use super::workload::Workload;
use crate::failure::{Result, warn};
use crate::files::Files;

const RECORDING: &str = "load.safetensors";
/// Of one rank: about a gigabyte of JSON.
const MAX_SPANS: usize = (1 << 20) - 1;

#[derive(Clone, clap::Args)]
pub struct TraceArgs {
    /// Write each rank's trace and the expert load to this directory, for `moeity report`
    #[arg(long, value_name = "DIR")]
    pub trace: Option<PathBuf>,
    /// Compress the traces with gzip
    #[arg(long, requires = "trace")]
    gzip: bool,
    /// Prefix the names of communication events with `ncclKernel_`, so that other trace tools
    /// recognise them
    #[arg(long, requires = "trace")]
    nccl_names: bool,
}

/// Who wants a run's spans.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tracing {
    Nobody,
    /// The window in `MOEITY_PROFILE`, which has its own output.
    Environment,
    Command,
}

impl TraceArgs {
    pub fn tracing(&self) -> Tracing {
        match (&self.trace, std::env::var_os("MOEITY_PROFILE")) {
            (Some(_), _) => Tracing::Command,
            (None, Some(_)) => Tracing::Environment,
            (None, None) => Tracing::Nobody,
        }
    }

    /// Adds what [`Self::write`] writes for `ranks` ranks.
    pub fn add_to(&self, files: Files, ranks: usize) -> Files {
        let Some(directory) = &self.trace else { return files };
        let ending = if self.gzip { ".gz" } else { "" };
        let traces = (0..ranks).map(|rank| format!("rank{rank}_trace.json{ending}"));
        files.writes_in("--trace", directory, traces.chain([RECORDING.to_owned()]))
    }

    /// `encoded` has each rank's trace as [`Trace::to_json`] gave it.
    pub fn write(&self, encoded: &[&[u8]], recording: &Recording) -> Result<()> {
        let Some(directory) = &self.trace else { return Ok(()) };
        let traces = encoded.iter().map(|bytes| Trace::from_json(bytes));
        let mut traces = traces.collect::<Result<Vec<_>, _>>()?;
        align(&mut traces);
        if traces.iter().any(|trace| trace.lost > 0) {
            warn(format!("a trace holds {MAX_SPANS} spans, so the last steps are missing"));
        }
        for trace in traces {
            let file = TraceFile::for_rank(directory, trace.rank, self.gzip)?.traffic(recording);
            if self.nccl_names { file.nccl_names() } else { file }.write(&[trace])?;
        }
        Ok(OutputFile::new(directory.join(RECORDING))?.write_recording(recording)?)
    }
}

impl Tracing {
    pub fn profiler(
        self,
        stream: &Stream,
        workload: &Workload,
        layer: &mut Layer,
        steps: u64,
    ) -> Result<Option<Profiler>> {
        if self == Self::Nobody {
            return Ok(None);
        }
        let (mut options, mut rounds) = (Options::new(), 1);
        if let Some(exchange) = layer.exchange() {
            options = options.rank(exchange.rank(), exchange.spec().ranks());
            rounds = exchange.spec().size()?.worst_case_rounds;
        }
        // A trace can describe only three matrices of floats.
        if let [gate, up, down] = workload.formats()[..]
            && let Some(dtype) = gate.float_type().filter(|_| gate == up && up == down)
        {
            options = options.expert_size(
                dtype,
                workload.experts[0].intermediate_size(),
                workload.hidden.cols(),
            );
        }
        let spans = (steps as usize).saturating_mul(STAGES.len() + 2 * rounds);
        let options = options.capacity(spans.min(MAX_SPANS));
        if self == Self::Environment {
            return Ok(Some(Profiler::new(stream, options)?));
        }
        let profiler = Profiler::new(stream, options.ignore_environment())?;
        profiler.control().start(Window::new())?;
        Ok(Some(profiler))
    }
}

/// Each stage's mean time in a step. The first step counts only if it is the only one.
pub fn stage_us(trace: &Trace) -> [Option<f64>; STAGES.len()] {
    let steps = &trace.steps[usize::from(trace.steps.len() > 1)..];
    STAGES.map(|(_, name)| {
        let spans = steps.iter().flat_map(|step| &step.spans);
        let own = spans.filter(|span| span.tag.strip_prefix("moe_") == Some(name));
        let total = own.map(|span| span.duration()).reduce(Duration::saturating_add)?;
        Some(total.as_secs_f64() * 1e6 / steps.len() as f64)
    })
}
