//! `moeity bench`: each stage beside what the machine allows, measured in turns within one run.

mod layer;
mod limits;
mod stages;

use std::fmt;
use std::time::Duration;

use moeity::{Buffer, Stream, bf16};
use serde::Serialize;

use crate::backend::{BackendArgs, Device};
use crate::failure::{Failure, Result};
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    backend: BackendArgs,
    /// Run only the benchmarks whose names hold this text
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    /// Use small shapes, as the reference and the simulator always do
    #[arg(long)]
    small: bool,
}

#[derive(Serialize)]
struct Report {
    device: Device,
    results: Vec<Timing>,
}

#[derive(Serialize)]
struct Timing {
    name: String,
    backend: &'static str,
    median_us: f64,
    limit_us: Option<f64>,
    /// What the limit is.
    limit: Option<&'static str>,
}

type Work<'a> = &'a mut dyn FnMut() -> moeity::Result<()>;
/// A name, and how to measure it once.
type Limit<'a> = (&'static str, &'a mut dyn FnMut() -> Result<Duration>);

struct Bench<'a> {
    stream: &'a Stream,
    only: &'a str,
    is_small: bool,
    results: Vec<Timing>,
}

impl Bench<'_> {
    /// The real size, or one that any backend gets through at once.
    fn size(&self, real: usize, small: usize) -> usize {
        if self.is_small { small } else { real }
    }

    fn wants(&self, name: &str) -> bool {
        name.contains(self.only)
    }

    /// A sample is `repeats` runs of `work`, which should take a millisecond or more.
    fn measure(
        &mut self,
        name: String,
        repeats: usize,
        work: Work<'_>,
        mut limit: Option<Limit<'_>>,
    ) -> Result<()> {
        let (repeats, mut ours, mut limits) = (self.size(repeats, 1), Vec::new(), Vec::new());
        // The first sample warms up.
        for _ in 0..=self.size(15, 3) {
            ours.push(
                self.stream.time(|| (0..repeats).try_for_each(|_| work()))?.as_secs_f64()
                    / repeats as f64,
            );
            limits.extend(
                limit
                    .as_mut()
                    .map(|(_, measure)| measure())
                    .transpose()?
                    .map(|time| time.as_secs_f64()),
            );
        }
        let median = |samples: &mut [f64]| {
            let warm = samples.get_mut(1..)?;
            warm.sort_by(f64::total_cmp);
            Some(1e6 * warm[warm.len() / 2])
        };
        self.results.push(Timing {
            name,
            backend: self.stream.backend().info().backend,
            median_us: median(&mut ours).unwrap_or(0.0),
            limit_us: median(&mut limits),
            limit: limit.map(|(name, _)| name),
        });
        Ok(())
    }

    /// Seeded bf16 values within ±`bound`, on the backend.
    fn random(&self, seed: u64, len: usize, bound: f32) -> Result<Buffer> {
        let mut rng = fastrand::Rng::with_seed(seed);
        // A prime period, so that no two rows are alike.
        let period: Vec<_> = (0..len.min(1_000_003))
            .map(|_| bf16::from_f32((2.0 * rng.f32() - 1.0) * bound))
            .collect();
        let mut buffer = Buffer::new(self.stream, 2 * len)?;
        for start in (0..len).step_by(period.len()) {
            let end = len.min(start + period.len());
            self.stream.write(
                buffer.view_mut(moeity::DType::BF16, 1, len)?.slice_cols(start..end)?,
                &period[..end - start],
            )?;
        }
        Ok(buffer)
    }
}

pub fn execute(args: &Args, output: Output) -> Result<()> {
    let backend = args.backend.open()?;
    let is_small = args.small || matches!(backend.info().backend, "reference" | "sim32" | "sim64");
    let mut bench =
        Bench { stream: &backend.stream()?, only: &args.only, is_small, results: Vec::new() };
    stages::routing(&mut bench)?;
    stages::rows(&mut bench)?;
    layer::layers(&mut bench)?;
    if bench.results.is_empty() {
        return Err(Failure::usage(format!("no benchmark has `{}` in its name", args.only)));
    }
    output.print(&Report { device: Device::of(&backend), results: bench.results })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:#}{}\n", self.device, self.device.caveat())?;
        writeln!(f, "{:<46} {:>11} {:>11} {:>6}", "", "median (us)", "limit (us)", "ratio")?;
        for Timing { name, median_us, limit_us, limit, .. } in &self.results {
            write!(f, "{name:<46} {median_us:>11.1}")?;
            if let Some((limit_us, limit)) = limit_us.zip(*limit) {
                write!(f, " {limit_us:>11.1} {:>6.2}  {limit}", median_us / limit_us)?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
