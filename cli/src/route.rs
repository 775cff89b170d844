//! `moeity route`.

use std::fmt;
use std::path::PathBuf;

use moeity::{Backend, Buffer, DType, Layout, Moe, RouteInput, Sort, Spec, Status};
use moeity_formats::{ModelConfig, OutputFile, Tensor, TensorFile};
use serde::Serialize;

use crate::backend::{BackendArgs, Device};
use crate::failure::{Result, warn};
use crate::files::Files;
use crate::output::Output;
use crate::text::counted;
use crate::transfer::{Resident, download};

#[derive(clap::Args)]
pub struct Args {
    /// The model's config.json or GGUF file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// A safetensors file with `logits` and, where the model has them, `bias`,
    /// `per_expert_scale`, or `tid2eid` and `input_ids`
    #[arg(long, value_name = "FILE")]
    input: PathBuf,
    /// The safetensors file to write, with `ids`, `weights` and `counts`
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    backend: BackendArgs,
}

impl Args {
    pub fn files(&self) -> Files {
        let files = Files::default().reads_config(Some(&self.config)).reads([&self.input]);
        files.writes("--output", Some(&self.output))
    }
}

pub fn execute(args: &Args, output: Output) -> Result<()> {
    let config = ModelConfig::read(&args.config)?;
    let inputs = Inputs::read(&TensorFile::open(&args.input)?, &config.spec)?;
    let file = OutputFile::new(&args.output)?;
    let backend = args.backend.open()?;
    let Routes { ids, weights, counts } = route(&backend, &config.spec, &inputs)?;
    inputs.warn_of_surprises(&config);
    let stored_counts = Tensor::new(counts.clone(), &[counts.len()]);
    file.write_tensors(&[("ids", &ids), ("weights", &weights), ("counts", &stored_counts)])?;
    let routed: usize = counts.iter().map(|&count| count as usize).sum();
    output.print(&Report {
        device: Device::of(&backend),
        model_type: config.model_type,
        tokens: ids.rows(),
        experts: counts.len(),
        top_k: ids.cols(),
        dropped: ids.rows() * ids.cols() - routed,
        counts,
    })
}

struct Inputs {
    logits: Tensor,
    bias: Option<Tensor>,
    expert_scales: Option<Tensor>,
    table: Option<Tensor>,
    /// Present if `table` is.
    input_ids: Option<Tensor>,
}

impl Inputs {
    fn read(file: &TensorFile, spec: &Spec) -> Result<Self> {
        let experts = Some(spec.logits());
        let logits = file.floats("logits", &[None, experts])?;
        let per_expert = |name| file.contains(name).then(|| file.floats(name, &[experts]));
        let (mut table, mut input_ids) = (None, None);
        if file.contains("tid2eid") {
            let table = table.insert(file.ids("tid2eid", &[None, Some(spec.top_k)])?);
            let input_ids = input_ids.insert(file.ids("input_ids", &[Some(logits.rows())])?);
            check_hashed(table, input_ids, spec.logits()).map_err(|why| file.error(why))?;
        }
        Ok(Self {
            logits,
            bias: per_expert("bias").transpose()?,
            expert_scales: per_expert("per_expert_scale").transpose()?,
            table,
            input_ids,
        })
    }

    /// The file decides what is used, but a misspelt name should not pass in silence.
    fn warn_of_surprises(&self, config: &ModelConfig) {
        let (model, is_hashed) = (config.model_type, self.table.is_some());
        for (name, is_present, is_expected) in [
            ("bias", self.bias.is_some(), config.has_bias && !is_hashed),
            ("per_expert_scale", self.expert_scales.is_some(), config.has_expert_scales),
            ("tid2eid", is_hashed, is_hashed && config.hash_layers > 0),
        ] {
            match (is_present, is_expected) {
                (false, true) => warn(format!("routed without `{name}`, which {model} has")),
                (true, false) => warn(format!("routed with `{name}`, which {model} lacks here")),
                _ => {}
            }
        }
    }
}

/// The kernels would skip these ids and set the status word, which cannot say where they were.
fn check_hashed(table: &Tensor, input_ids: &Tensor, experts: usize) -> Result<(), String> {
    let index = |id: i64, len: usize| usize::try_from(id).ok().filter(|&id| id < len);
    let (rows, entries) = (table.rows(), table.integers().unwrap_or_default());
    for (token, id) in input_ids.integers().into_iter().flatten().enumerate() {
        let row = index(id, rows).ok_or_else(|| {
            let rows = counted(rows, "row");
            format!("`input_ids`[{token}] is {id}, out of range: `tid2eid` has {rows}")
        })?;
        let chosen = &entries[row * table.cols()..][..table.cols()];
        if let Some(id) = chosen.iter().find(|&&id| index(id, experts).is_none()) {
            let experts = counted(experts, "expert");
            return Err(format!("`tid2eid`[{row}] holds {id}, out of range for {experts}"));
        }
    }
    Ok(())
}

struct Routes {
    ids: Tensor,
    weights: Tensor,
    counts: Vec<i32>,
}

fn route(backend: &Backend, spec: &Spec, inputs: &Inputs) -> Result<Routes> {
    let (tokens, experts, top_k) = (inputs.logits.rows(), spec.logits(), spec.top_k);
    Layout::sorted().rows(spec, tokens)?;
    let router = Moe::plan(backend, spec)?;
    // The model's own plan would leave identity experts out of the counts.
    let counter = Moe::plan(backend, &Spec::new(experts, top_k))?;
    let stream = backend.stream()?;

    let logits = Resident::new(&stream, &inputs.logits)?;
    let bias = Resident::optional(&stream, inputs.bias.as_ref())?;
    let expert_scales = Resident::optional(&stream, inputs.expert_scales.as_ref())?;
    let table = Resident::optional(&stream, inputs.table.as_ref())?;
    let input_ids = Resident::optional(&stream, inputs.input_ids.as_ref())?;
    let mut status = Status::new(&stream)?;
    let mut input = RouteInput::new(logits.view()?).status(&status);
    if let Some(bias) = &bias {
        input = input.bias(bias.view()?);
    }
    if let Some(scales) = &expert_scales {
        input = input.expert_scales(scales.view()?);
    }
    if let (Some(table), Some(input_ids)) = (&table, &input_ids) {
        input = input.hashed(table.view()?, input_ids.view()?);
    }

    let shapes = [
        (DType::I32, tokens, top_k),
        (DType::F32, tokens, top_k),
        (DType::I32, 1, experts),
        (DType::U8, 1, counter.sort_scratch_bytes(tokens)),
    ];
    let mut memory = Buffer::new(&stream, Buffer::bytes_for(&shapes))?;
    let [mut ids, mut weights, mut counts, scratch] = memory.split(shapes)?;
    router.route(&stream, &input, ids.reborrow(), weights.reborrow())?;
    let sort = Sort::new(Layout::sorted()).counts(counts.reborrow()).scratch(scratch);
    counter.sort(&stream, ids.as_view(), None, sort.status(&status))?;
    status.check()?;
    Ok(Routes {
        ids: download(&stream, ids.as_view())?,
        weights: download(&stream, weights.as_view())?,
        counts: stream.read(counts.as_view())?,
    })
}

#[derive(Serialize)]
struct Report {
    device: Device,
    model_type: &'static str,
    tokens: usize,
    experts: usize,
    top_k: usize,
    /// Assignments over an expert's capacity.
    dropped: usize,
    counts: Vec<i32>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, model_type, tokens, experts, top_k, dropped, counts } = self;
        let (tokens, experts) = (counted(tokens, "token"), counted(experts, "expert"));
        writeln!(f, "{model_type}: {tokens} to {top_k} of {experts}, on {device}")?;
        let (least, most) = (counts.iter().min().unwrap_or(&0), counts.iter().max().unwrap_or(&0));
        let idle = counts.iter().filter(|&&count| count == 0).count();
        writeln!(
            f,
            "tokens of an expert: {least} to {most}; none for {}",
            counted(idle, "expert")
        )?;
        if *dropped > 0 {
            writeln!(f, "over an expert's capacity, with id -1: {}", counted(dropped, "token"))?;
        }
        Ok(())
    }
}
