//! `moeity run`.

mod agreement;
mod balance;
mod outcome;
mod rank;
mod report;
mod slots;
mod stopwatch;
mod trace;
mod workload;

use std::path::PathBuf;

use moeity::Precision;
use moeity_formats::{Checkpoint, Model, OutputFile, Tensor};

use self::agreement::Agreement;
use self::balance::BalanceArgs;
use self::outcome::{Figures, Outcome};
use self::rank::Schedule;
use self::report::Report;
use self::trace::TraceArgs;
use self::workload::Workload;
use crate::failure::{Failure, Result, warn};
use crate::files::Files;
use crate::output::Output;
use crate::ranks::RankArgs;

#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint's directory, its id on the Hugging Face hub, or a GGUF file [default: a built-in layer]
    #[arg(long, value_name = "DIR_OR_HUB_ID_OR_GGUF", requires_all = ["layer", "input"])]
    model: Option<PathBuf>,
    /// The branch, tag or commit of a model on the hub [default: main]
    #[arg(long, value_name = "NAME", requires = "model")]
    revision: Option<String>,
    /// The model's layer, counted from 0
    #[arg(long, value_name = "N", requires = "model")]
    layer: Option<usize>,
    /// A safetensors file with the layer's input: a tensor `hidden` of shape [tokens, hidden size]
    #[arg(long, value_name = "FILE", requires = "model")]
    input: Option<PathBuf>,
    /// The safetensors file to write, with `output`, `ids` and `weights`
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The precision of the inputs to the experts' matrix multiplications [default: f32, or bf16
    /// for quantised weights on a GPU]
    #[arg(long, value_enum)]
    precision: Option<Rounding>,
    /// Run the layer N times [default: 1, or twice the value of --rebalance-every]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// Sum a token's expert outputs on each rank before sending them back: less traffic, but the
    /// rounding then depends on the number of ranks
    #[arg(long)]
    pre_reduced: bool,
    #[command(flatten)]
    balance: BalanceArgs,
    #[command(flatten)]
    trace: TraceArgs,
    #[command(flatten)]
    ranks: RankArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Rounding {
    /// 32-bit floats, so no input is rounded
    F32,
    /// 16-bit floats: bf16, or f16 for a model in f16; a GPU then uses its tensor cores
    Bf16,
    /// 8-bit integers, only on a CPU; experts with float or FP8 weights use bf16 instead
    Int8,
}

impl Args {
    pub fn files(&self) -> Result<Files> {
        if self.ranks.is_child() {
            return Ok(Files::default());
        }
        let files = Files::default()
            .reads(self.model()?.iter().flat_map(|model| Checkpoint::local_files(model)))
            .reads(self.model.iter().flat_map(|model| Model::gguf_files(model)))
            .reads(self.input.iter().chain(&self.balance.placement))
            .writes("--output", self.output.as_ref())
            .writes("--record", self.balance.record.as_ref());
        Ok(self.trace.add_to(files, self.ranks.most(self.default_ranks())))
    }

    /// `--model`, with `--revision` as a hub id spells it.
    fn model(&self) -> Result<Option<PathBuf>> {
        match (&self.model, &self.revision) {
            (Some(model), Some(_)) if model.exists() || model.to_string_lossy().contains('@') => {
                Err(Failure::usage("--revision needs a hub id that names no revision itself"))
            }
            (Some(id), Some(revision)) => Ok(Some(format!("{}@{revision}", id.display()).into())),
            (model, _) => Ok(model.clone()),
        }
    }

    fn default_ranks(&self) -> usize {
        if self.model.is_some() { 1 } else { 2 }
    }

    fn schedule(&self) -> Schedule {
        let mut balance = self.balance.clone();
        let names_a_file = [&self.model, &balance.placement, &balance.record, &self.trace.trace]
            .iter()
            .any(|it| it.is_some());
        let is_bare = !names_a_file && self.steps.or(balance.rebalance_every).is_none();
        if is_bare && !self.ranks.is_one_rank() {
            (balance.rebalance_every, balance.has_no_spare) = (Some(2), true);
        }
        let steps =
            self.steps.or(balance.rebalance_every.map(|it| it.saturating_mul(2))).unwrap_or(1);
        if balance.rebalance_every >= Some(steps) && !self.ranks.is_child() {
            warn("the steps end before the first rebalance");
        }
        Schedule { steps, pre_reduced: self.pre_reduced, balance, tracing: self.trace.tracing() }
    }
}

/// What a layer gives for some tokens.
struct Answer {
    ids: Tensor,
    weights: Tensor,
    output: Tensor,
}

pub fn execute(args: &Args, output: Output) -> Result<()> {
    let create = |path: &Option<PathBuf>| {
        path.as_ref().filter(|_| !args.ranks.is_child()).map(OutputFile::new).transpose()
    };
    let (file, record, schedule) =
        (create(&args.output)?, create(&args.balance.record)?, args.schedule());
    let workload = match (args.model()?, args.layer, &args.input) {
        (Some(model), Some(layer), Some(input)) => Workload::load(&model, layer, input)?,
        _ => Workload::built_in()?,
    };
    let precision = match args.precision {
        None if workload.is_quantised() && !args.ranks.run_on_host()? => Precision::BF16,
        None | Some(Rounding::F32) => Precision::F32,
        Some(Rounding::Bf16) => Precision::BF16,
        Some(Rounding::Int8) => Precision::Int8,
    };
    let workload = workload.in_precision(precision);
    if workload.ignores_int8() && !args.ranks.is_child() {
        warn("int8 is for integer and 4-bit weights, so these experts run in 16 bits");
    }
    let work = |rank: crate::ranks::Rank<'_>| rank::run(rank, &workload, &schedule)?.encode();
    let Some(results) = args.ranks.launch(args.default_ranks(), &work)? else { return Ok(()) };
    let (answer, figures): (Answer, Vec<Figures>) = Outcome::join(&results, &workload)?;

    let sample = agreement::sample(&workload);
    let exact = workload.with_tokens(&sample).in_precision(Precision::F32);
    let reference = rank::alone(&moeity::backend::reference(), &exact)?;
    let agreement = Agreement::new(&answer, &reference, &sample);
    if !agreement.is_close(workload.precision) {
        warn(format!("the result is far from the reference's: {agreement}"));
    }
    let recording = balance::merged(figures.iter().map(|rank| &rank.recorded))?;
    let report = Report::new(&workload, &recording, figures, schedule.steps, agreement)
        .ok_or_else(|| Failure::other("no rank ran"))?;
    if !args.pre_reduced && !report.kept_its_bits() {
        return Err(Failure::other("the output changed from one step to another"));
    }
    if record.is_some() || args.trace.trace.is_some() {
        let recording = balance::numbered(recording, &workload)?;
        args.trace.write(&Outcome::traces(&results), &recording)?;
        record.map(|record| record.write_recording(&recording)).transpose()?;
    }
    if let Some(file) = file {
        file.write_tensors(&[
            ("output", &answer.output),
            ("ids", &answer.ids),
            ("weights", &answer.weights),
        ])?;
    }
    output.print(&report)
}
