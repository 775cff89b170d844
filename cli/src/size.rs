//! `moeity size`.

use std::fmt;
use std::path::PathBuf;

use moeity::{DType, ExchangeSpec};
use moeity_formats::ModelConfig;
use serde::Serialize;

use crate::failure::Result;
use crate::files::Files;
use crate::output::Output;
use crate::text::counted;

#[derive(clap::Args)]
pub struct Args {
    /// The model's config.json or GGUF file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// The number of ranks that the experts are spread over
    #[arg(long, value_name = "N")]
    ranks: usize,
    /// The most tokens that a rank sends in a step
    #[arg(long, value_name = "N")]
    tokens: usize,
    /// The most rows (copies of tokens) that a rank can receive at once; a larger batch takes
    /// several rounds
    #[arg(long, value_name = "ROWS")]
    capacity: Option<usize>,
    /// Receive one row for each token, instead of one for each of its experts
    #[arg(long)]
    by_token: bool,
    /// Use the low-latency protocol, meant for decoding, in which each rank keeps room for the
    /// tokens of all ranks
    #[arg(long)]
    low_latency: bool,
}

#[derive(Serialize)]
struct Report {
    total_bytes: usize,
    peer_bytes: usize,
    workspace_bytes: usize,
    expert_row_bytes: usize,
    uncached_only_bytes: usize,
    capacity: usize,
    worst_case_rounds: usize,
}

impl Args {
    pub fn files(&self) -> Files {
        Files::default().reads_config(Some(&self.config))
    }
}

pub fn execute(args: &Args, output: Output) -> Result<()> {
    let config = ModelConfig::read(&args.config)?;
    let spec =
        ExchangeSpec::new(&config.spec, args.ranks, args.tokens, config.row_width()?, DType::BF16);
    let spec = args.capacity.into_iter().fold(spec, ExchangeSpec::capacity);
    let spec = if args.low_latency { spec.low_latency() } else { spec };
    let size = if args.by_token { spec.by_token() } else { spec }.size()?;
    output.print(&Report {
        total_bytes: size.total_bytes,
        peer_bytes: size.peer_bytes,
        workspace_bytes: size.workspace_bytes,
        expert_row_bytes: size.expert_row_bytes,
        uncached_only_bytes: size.uncached_only_bytes,
        capacity: size.capacity,
        worst_case_rounds: size.worst_case_rounds,
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, bytes) in [
            ("peer-visible buffers", self.peer_bytes),
            ("workspace", self.workspace_bytes),
            ("experts' rows", self.expert_row_bytes),
            ("total for one rank", self.total_bytes),
        ] {
            writeln!(f, "{name:<20} {:>10.1} MiB", bytes as f64 / f64::from(1 << 20))?;
        }
        if self.uncached_only_bytes > 0 {
            let spared = self.uncached_only_bytes as f64 / f64::from(1 << 20);
            writeln!(f, "NVIDIA GPUs and CPUs need {spared:.1} MiB less")?;
        }
        let capacity = counted(self.capacity, "row");
        writeln!(f, "capacity: {capacity}; rounds at worst: {}", self.worst_case_rounds)
    }
}
