//! `moeity soak`: many steps between ranks that drift apart, each held to one device's bits.

use std::fmt;
use std::time::{Duration, Instant};

use fastrand::Rng;
use moeity::{
    Buffer, DType, ExchangeSpec, Forward, GatedMlp, Layer, Layout, MlpWeights, RouteInput, Router,
    Spec,
};
use serde::{Deserialize, Serialize};

use crate::backend::Device;
use crate::failure::{Failure, Result};
use crate::output::Output;
use crate::ranks::{Rank, RankArgs, TransportName, settle};
use crate::text::counted;

const EXPERTS: usize = 16;
const TOP_K: usize = 3;
const TOKENS: usize = 6;
const HIDDEN: usize = 32;
const INTERMEDIATE: usize = 8;
/// The warm-up, in which a rank first touches its buffers, is a tenth of the steps or this many.
const MIN_WARM_UP: u64 = 100;
/// What an allocator may settle by after the warm-up.
const SLACK_BYTES: u64 = 1 << 20;
/// The same for each rank, where many share a process and so its resident memory.
const SLACK_BYTES_PER_THREAD: u64 = 16 << 10;

#[derive(clap::Args)]
pub struct Args {
    /// The number of steps to run
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = clap::value_parser!(u64).range(1..))]
    steps: u64,
    /// The seed from which the batches and the delays are generated
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    ranks: RankArgs,
}

#[derive(Serialize, Deserialize)]
struct Report {
    device: Device,
    ranks: usize,
    steps: u64,
    rounds: u64,
    seconds: f64,
    /// Of the resident memory after the warm-up, if the run is longer and the system tells it.
    growth_bytes: Option<u64>,
}

pub fn execute(args: &Args, output: Output) -> Result<()> {
    let work = |rank: Rank<'_>| serde_json::to_vec(&soak(rank, args)?).map_err(Failure::other);
    let Some(results) = args.ranks.launch(4, &work)? else { return Ok(()) };
    let reports =
        results.iter().map(|bytes| serde_json::from_slice::<Report>(bytes).map_err(Failure::other));
    let worst =
        reports.collect::<Result<Vec<_>>>()?.into_iter().max_by_key(|report| report.growth_bytes);
    let threads = if args.ranks.transport == TransportName::Threads { results.len() } else { 1 };
    let slack = SLACK_BYTES.max(threads as u64 * SLACK_BYTES_PER_THREAD);
    match worst.ok_or_else(|| Failure::other("no rank ran"))? {
        Report { growth_bytes: Some(bytes), .. } if bytes > slack => {
            Err(Failure::other(format!("memory grew by {bytes} bytes")))
        }
        report => output.print(&report),
    }
}

fn soak(mut rank: Rank<'_>, args: &Args) -> Result<Report> {
    let (stream, spec) =
        (&rank.backend.stream()?, Spec::new(EXPERTS, TOP_K).router(Router::softmax()));
    // Small enough that a skewed step takes several rounds.
    let exchange =
        ExchangeSpec::new(&spec, rank.count, TOKENS, HIDDEN, DType::F32).capacity(TOKENS * TOP_K);
    let mut parallel = Layer::parallel(stream, rank.connect(stream, exchange)?)?;
    let mut local = Layer::local(stream, &spec, Layout::sorted(), exchange.largest_batch())?;

    // All ranks draw the same weights, and favour the same experts.
    let (mut common, mut own) =
        (Rng::with_seed(args.seed), Rng::with_seed(args.seed ^ (rank.index as u64 + 1) << 32));
    let values: Vec<_> =
        (0..3 * EXPERTS * HIDDEN * INTERMEDIATE).map(|_| common.f32() - 0.5).collect();
    let memory = Buffer::from_slice(stream, &values)?;
    let matrices = memory.view(DType::F32, 3 * EXPERTS, HIDDEN * INTERMEDIATE)?;
    let matrix =
        |index, rows, cols| matrices.slice_rows(index..index + 1)?.reshape(DType::F32, rows, cols);
    let expert = |id| {
        let [gate, up] = [0, 1].map(|part| matrix(3 * id + part, INTERMEDIATE, HIDDEN));
        Ok(MlpWeights::new(gate?, up?, matrix(3 * id + 2, HIDDEN, INTERMEDIATE)?))
    };
    let weights = (0..EXPERTS).map(expert).collect::<Result<Vec<_>>>()?;
    let mut ours =
        GatedMlp::new(stream, &weights[exchange.experts_of(rank.index)], parallel.max_rows()?)?;
    let mut all = GatedMlp::new(stream, &weights, local.max_rows()?)?;
    let shapes = |tokens| [HIDDEN, EXPERTS, HIDDEN, HIDDEN].map(|cols| (DType::F32, tokens, cols));
    let mut batch = Buffer::new(stream, Buffer::bytes_for(&shapes(TOKENS)))?;
    rank.start_together()?;

    let (start, mut rounds, mut resident) = (Instant::now(), 0, None);
    for step in 0..args.steps {
        let (tokens, hot, heat) =
            (own.usize(..=TOKENS), common.usize(..EXPERTS), common.f32().powi(4));
        let [mut input, mut logits, mut found, mut expected] = batch.split(shapes(tokens))?;
        stream.write(
            input.reborrow(),
            &Vec::from_iter((0..tokens * HIDDEN).map(|_| own.f32() - 0.5)),
        )?;
        let logit = |index: usize| {
            own.f32() + if (index % EXPERTS).abs_diff(hot) < TOP_K { heat } else { 0.0 }
        };
        stream.write(logits.reborrow(), &Vec::from_iter((0..tokens * EXPERTS).map(logit)))?;
        let (input, routing) = (input.into_view(), RouteInput::new(logits.into_view()));

        let mut dawdle = |_| {
            std::thread::sleep(Duration::from_micros(if own.u8(..64) == 0 {
                own.u64(..1000)
            } else {
                0
            }));
            Ok(())
        };
        let forward = Forward::with_logits(input, routing, found.reborrow()).observe(&mut dawdle);
        let done = parallel.forward(stream, forward, &mut ours);
        let done = done.and_then(|()| {
            local.forward(
                stream,
                Forward::with_logits(input, routing, expected.reborrow()),
                &mut all,
            )
        });
        settle(stream, &mut parallel, done)?;
        if stream.read::<u8>(found.as_view())? != stream.read::<u8>(expected.as_view())? {
            let _ = parallel.exchange().map(|exchange| exchange.abandon(stream));
            return Err(Failure::other(format!(
                "rank {} differs from one device at step {step}",
                rank.index
            )));
        }
        rounds += parallel.exchange().map_or(0, |exchange| exchange.rounds() as u64);
        if step == MIN_WARM_UP.max(args.steps / 10) {
            resident = resident_bytes();
        }
    }
    Ok(Report {
        device: Device::of(stream.backend()),
        ranks: rank.count,
        steps: args.steps,
        rounds,
        seconds: start.elapsed().as_secs_f64(),
        growth_bytes: resident_bytes().zip(resident).map(|(now, then)| now.saturating_sub(then)),
    })
}

fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, ranks, steps, rounds, seconds, growth_bytes } = self;
        let (rounds, ranks) = (counted(rounds, "round"), counted(ranks, "rank"));
        writeln!(
            f,
            "{} in {rounds} on {ranks} of {device}, in {seconds:.1} s",
            counted(steps, "step")
        )?;
        writeln!(f, "every output has the bits of one device")?;
        match growth_bytes {
            Some(bytes) => writeln!(f, "memory grew by {} KiB", bytes >> 10),
            None if *steps <= MIN_WARM_UP => writeln!(f, "too few steps to look for a leak"),
            None => Ok(()),
        }
    }
}
