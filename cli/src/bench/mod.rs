//! `moeity bench`: each stage beside what the machine allows, measured in turns within one run.

mod exchange;
mod experts;
mod layer;
mod limits;
mod stages;
mod timing;

use std::fmt;

use moeity::{Buffer, Stream, bf16};
use serde::Serialize;

use self::timing::Timing;
use crate::backend::{BackendArgs, Device};
use crate::failure::{Failure, Result};
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    backend: BackendArgs,
    /// Run only the benchmarks whose names contain this text
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    /// Use small problem sizes, as the reference and simulator backends always do
    #[arg(long)]
    small: bool,
    /// Time moeity's own expert MLPs instead of the stages, with weights in these formats [default:
    /// all]
    #[arg(long, value_name = "FORMAT,...", value_delimiter = ',', num_args = 0..=1)]
    #[arg(conflicts_with = "only")]
    experts: Option<Vec<experts::Format>>,
    /// The batch sizes that --experts times, in tokens [default: 1,4,16,64,512,2048,8192]
    #[arg(long, value_name = "N,...", value_delimiter = ',', requires = "experts")]
    #[arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..))]
    tokens: Vec<usize>,
}

#[derive(Serialize)]
struct Report {
    device: Device,
    /// Whether the kernels ran on the CPU, so that the times say nothing of a GPU.
    simulated: bool,
    results: Vec<Timing>,
}

/// Where the benchmarks run, and which.
#[derive(Clone, Copy)]
struct Bench<'a> {
    stream: &'a Stream,
    only: &'a str,
    is_small: bool,
}

impl Bench<'_> {
    /// The real size, or one that any backend gets through at once.
    fn size(&self, real: usize, small: usize) -> usize {
        if self.is_small { small } else { real }
    }

    fn is_host(&self) -> bool {
        self.stream.backend().info().is_host
    }

    fn wants(&self, name: &str) -> bool {
        name.contains(self.only)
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
    let device = Device::of(&backend);
    let simulated = device.is_simulated();
    let is_small = args.small || simulated || backend.info().backend == "reference";
    let bench = Bench { stream: &backend.stream()?, only: &args.only, is_small };
    if let Some(formats) = &args.experts {
        return experts::execute(bench, formats, &args.tokens, output);
    }
    let mut results = stages::routing(bench)?;
    results.extend(stages::rows(bench)?);
    results.extend(layer::layers(bench)?);
    results.extend(exchange::exchanges(bench, args.backend.like(&backend))?);
    if results.is_empty() {
        return Err(Failure::usage(format!("no benchmark has `{}` in its name", args.only)));
    }
    output.print(&Report { device, simulated, results })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.results.iter().map(|timing| timing.name.len()).max().unwrap_or(0);
        writeln!(f, "{:#}{}\n", self.device, self.device.caveat())?;
        writeln!(f, "{:<width$} {:>11} {:>11} {:>6}", "", "median (us)", "limit (us)", "ratio")?;
        for Timing { name, median_us, limit_us, limit, .. } in &self.results {
            write!(f, "{name:<width$} {median_us:>11.1}")?;
            if let Some((limit_us, limit)) = limit_us.zip(*limit) {
                write!(f, " {limit_us:>11.1} {:>6.2}  {limit}", median_us / limit_us)?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
