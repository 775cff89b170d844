//! `moeity bench --experts`: the bundled experts of Qwen3-30B-A3B's shape, by format and batch.

mod oracle;
mod passes;
mod row;
mod weights;

use std::fmt;

use clap::ValueEnum;
use moeity::DType::BF16;
use moeity::{Buffer, GatedMlp, MlpSpec, Precision};
use moeity_workloads::models;
use serde::Serialize;

use self::passes::Passes;
use self::row::{Figures, Row};
use self::weights::Expert;
pub use self::weights::Format;
use super::timing::{Limit, Repeats};
use super::{Bench, limits};
use crate::backend::Device;
use crate::failure::{Failure, Result};
use crate::output::Output;
use crate::text::counted;

const TOP_K: usize = 8;
const BATCHES: &[usize] = &[1, 4, 16, 64, 512, 2048, 8192];
const SMALL_BATCHES: &[usize] = &[1, 20];
/// Passes take turns among layers of so many bytes in all. Even one token's passes then read
/// 128 MiB before they can meet an expert again, so no weight comes from a card's L2 cache.
const WEIGHT_BYTES: usize = 2 << 30;
/// A few roundings to bf16 stay well below it.
const TOLERANCE: f64 = 2e-2;

#[derive(Clone, Copy, Serialize)]
struct Model {
    experts: usize,
    top_k: usize,
    hidden: usize,
    intermediate: usize,
}

#[derive(Serialize)]
struct Report {
    device: Device,
    simulated: bool,
    model: Model,
    rows: Vec<Row>,
}

/// The rows have been printed by then.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\nThe rates are of the weights of the experts that are hit.")
    }
}

/// Empty lists stand for every format and the usual batches.
pub fn execute(
    bench: Bench<'_>,
    formats: &[Format],
    batches: &[usize],
    output: Output,
) -> Result<()> {
    let formats = if formats.is_empty() { Format::value_variants() } else { formats };
    let usual = if bench.is_small { SMALL_BATCHES } else { BATCHES };
    let batches = if batches.is_empty() { usual } else { batches };
    let (experts, hidden, intermediate) =
        (bench.size(128, 16), bench.size(2048, 512), bench.size(768, 256));
    let model = Model { experts, top_k: TOP_K, hidden, intermediate };
    let device = Device::of(bench.stream.backend());
    output.progress(format_args!(
        "{device:#}{}\n{experts} experts of {hidden} x {intermediate}, top-{TOP_K}, in bf16 \
         precision\n\n{}",
        device.caveat(),
        row::HEADING
    ))?;

    let copy_bytes = bench.size(512 << 20, 1 << 16);
    let copy = limits::copy(bench, "a copy", copy_bytes)?;
    let mut timer = Timer { bench, model, copy, copy_bytes };
    let mut rows = Vec::new();
    for &format in formats {
        let expert = Expert::random(format, hidden, intermediate);
        let count = bench.size(WEIGHT_BYTES.div_ceil(experts * expert.bytes()), 2) * experts;
        let memory = expert.copies(bench.stream, count);
        let memory = memory.as_ref().map_err(Failure::other);
        let mut layers = memory.and_then(|memory| timer.layers(&expert, memory));
        for &tokens in batches {
            let layers = layers.as_mut().map_err(Failure::other);
            let measured = layers.and_then(|layers| timer.measure(&expert, layers, tokens));
            let failure = match &measured {
                Ok(figures) if figures.error <= TOLERANCE => None,
                Ok(_) => Some("the output is not the CPU's".to_owned()),
                Err(failure) => Some(failure.to_string()),
            };
            let row = Row { format, tokens, figures: measured.ok(), failure };
            output.progress(&row)?;
            rows.push(row);
        }
    }
    let (failed, all) = (rows.iter().filter(|row| row.failure.is_some()).count(), rows.len());
    output.print(&Report { simulated: device.is_simulated(), device, model, rows })?;
    match failed {
        0 => Ok(()),
        _ => Err(Failure::other(format!("{failed} of {} failed", counted(all, "row")))),
    }
}

struct Timer<'a> {
    bench: Bench<'a>,
    model: Model,
    copy: Limit<'a>,
    copy_bytes: usize,
}

impl Timer<'_> {
    /// Each layer's experts, over one scratch.
    fn layers<'w>(&self, expert: &Expert, memory: &'w Buffer) -> Result<Vec<GatedMlp<'w>>> {
        let spec = MlpSpec::new().precision(Precision::BF16);
        let empty = GatedMlp::with_spec(self.bench.stream, &[], spec, 0)?;
        let weights = expert.weights(memory)?;
        weights.chunks(self.model.experts).map(|layer| Ok(empty.sibling(layer)?)).collect()
    }

    fn measure(
        &mut self,
        expert: &Expert,
        layers: &mut [GatedMlp<'_>],
        tokens: usize,
    ) -> Result<Figures> {
        let (bench, Model { experts, hidden, intermediate, .. }) = (self.bench, self.model);
        let (stream, rows) = (bench.stream, tokens.saturating_mul(TOP_K));
        layers[0].reserve(rows)?;
        let count = bench.size((128 / tokens).clamp(2, 32), 2);
        let gate = bench.random(2, experts * hidden, (3.0 / hidden as f32).sqrt())?;
        let pool = bench.random(3, count * tokens * hidden, 1.7)?;
        let (gate, pool) =
            (gate.view(BF16, experts, hidden)?, pool.view(BF16, count * tokens, hidden)?);
        let mut passes =
            Passes::new(stream, models::like_qwen3(experts, TOP_K), gate, pool, tokens)?;
        let (input, token_of_row) = passes.last()?;
        let mut output = Buffer::new(stream, 2 * rows * hidden)?;
        let once = Repeats { host: 1, device: 1 };

        // NaN, so that a row which is not written fails its check.
        output.fill(0xff)?;
        let work = || passes.experts(layers, output.view_mut(BF16, rows, hidden)?);
        // SAFETY: the closure borrows the passes, with their tokens, the experts and the output.
        let sampler = unsafe { bench.sampler(once, work) }?;
        let alone = bench.measure(String::new(), sampler, Some(&mut self.copy))?;
        let found = output.view(BF16, rows, hidden)?;
        let error = oracle::error(stream, expert, input, found, |row| token_of_row[row])?;

        output.fill(0xff)?;
        let work = || passes.layers(layers, output.view_mut(BF16, tokens, hidden)?);
        // SAFETY: as above.
        let whole = bench.measure(String::new(), unsafe { bench.sampler(once, work) }?, None)?;
        let found = output.view(BF16, tokens, hidden)?;
        let error = error.max(oracle::error(stream, expert, input, found, |row| row)?);

        let (experts_us, experts_hit) = (alone.median_us / count as f64, passes.experts_hit()?);
        let gb_per_s = experts_hit * expert.bytes() as f64 / experts_us / 1e3;
        let copy_gb_per_s =
            alone.limit_us.map_or(0.0, |us| 2.0 * self.copy_bytes as f64 / us / 1e3);
        Ok(Figures {
            experts_us,
            layer_us: whole.median_us / count as f64,
            experts_hit,
            gb_per_s,
            tflops: (6 * rows * hidden * intermediate) as f64 / experts_us / 1e6,
            copy_gb_per_s,
            share_of_copy: gb_per_s / copy_gb_per_s,
            error,
        })
    }
}
