//! Generates text with IBM's Granite MoE: attention in candle, and the MoE blocks in moeity.

mod gguf;
mod model;
mod safetensors;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use candle_core::Device;
use clap::{Parser, ValueEnum};
use model::{Config, Granite};
use moeity::{ExchangeSpec, Precision, Spec};
use moeity_candle::Workspace;
use tokenizers::Tokenizer;

/// A model in either kind of file.
struct Source {
    spec: Spec,
    config: Config,
    tokenizer: Tokenizer,
    load: Box<Load>,
}

/// Reads one rank's weights, with the experts in the range.
type Load = dyn Fn(Config, &Workspace, Range<usize>, Device) -> Result<Granite> + Sync;

#[derive(Clone, Copy, ValueEnum)]
enum Rounding {
    F32,
    Bf16,
    Int8,
}

#[derive(Parser)]
struct Args {
    /// What to continue, greedily. Ranks take the prompts in turn
    #[arg(default_value = "The three primary colors of light are")]
    prompts: Vec<String>,
    /// A checkpoint's directory, its id on the Hugging Face hub, or a GGUF file
    #[arg(long, default_value = "ibm-granite/granite-3.1-1b-a400m-instruct")]
    model: PathBuf,
    /// What the experts of a GGUF file round their rows to [default: int8, or bf16 on a GPU]
    #[arg(long)]
    precision: Option<Rounding>,
    /// Tokens to add to each prompt
    #[arg(long, default_value_t = 24)]
    tokens: usize,
    /// Threads that share the experts, each with a GPU of its own if there are GPUs
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    ranks: u16,
    /// Print each continuation's token ids instead of its text
    #[arg(long)]
    ids: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let precision = args.precision.map(|rounding| match rounding {
        Rounding::F32 => Precision::F32,
        Rounding::Bf16 => Precision::BF16,
        Rounding::Int8 => Precision::Int8,
    });
    let is_gguf = args.model.is_file() || args.model.extension().is_some_and(|it| it == "gguf");
    ensure!(is_gguf || precision.is_none(), "--precision is only for a GGUF file");
    let Source { spec, config, tokenizer, load } = match is_gguf {
        true => gguf::open(args.model.clone(), precision)?,
        false => safetensors::open(&args.model)?,
    };
    let encode = |text: &String| {
        Ok(tokenizer.encode(&**text, false).map_err(|why| anyhow!(why))?.get_ids().to_vec())
    };
    let prompts = args.prompts.iter().map(encode).collect::<Result<Vec<_>>>()?;
    ensure!(prompts.iter().all(|ids| !ids.is_empty()), "a prompt is empty");

    let ranks = usize::from(args.ranks);
    ensure!(!is_gguf || ranks <= spec.experts, "there are more ranks than experts to read");
    let longest = prompts.iter().map(Vec::len).max().unwrap_or(1);
    let exchange = ExchangeSpec::new(&spec, ranks, longest, config.hidden_size, moeity::DType::F32);
    // Each rank's address goes to every rank. One that fails drops its senders, so none waits for it.
    let (senders, inboxes): (Vec<_>, Vec<_>) =
        (0..ranks).map(|_| channel::<(usize, Vec<u8>)>()).unzip();
    let serve = |rank: usize,
                 senders: Vec<std::sync::mpsc::Sender<_>>,
                 inbox: std::sync::mpsc::Receiver<_>| {
        let device = Device::cuda_if_available(rank)?;
        let gather = |ours: &[u8]| {
            senders.into_iter().for_each(|sender| _ = sender.send((rank, ours.to_vec())));
            let mut all: Vec<_> = inbox.into_iter().collect();
            all.sort();
            Ok(all.into_iter().map(|(_, address)| address).collect())
        };
        let workspace = match ranks {
            1 => Workspace::new(&spec, &device)?,
            _ => Workspace::parallel(&exchange, rank, &device, gather)?,
        };
        let model = load(config.clone(), &workspace, exchange.experts_of(rank), device)?;
        let start = Instant::now();
        // All ranks make the same number of steps, so some may repeat a prompt.
        let turns = (rank..prompts.len().next_multiple_of(ranks)).step_by(ranks);
        let texts = turns
            .map(|turn| Ok((turn, model.generate(&prompts[turn % prompts.len()], args.tokens)?)));
        let texts = texts.collect::<Result<Vec<_>>>()?;
        workspace.synchronize()?;
        eprintln!(
            "rank {rank}: {:.1} tokens/s",
            (texts.len() * args.tokens) as f64 / start.elapsed().as_secs_f64()
        );
        anyhow::Ok(texts)
    };
    let results: Vec<_> = thread::scope(|scope| {
        let start = |(rank, inbox)| {
            let (senders, serve) = (senders.clone(), &serve);
            scope.spawn(move || serve(rank, senders, inbox))
        };
        let threads: Vec<_> = inboxes.into_iter().enumerate().map(start).collect();
        drop(senders);
        threads
            .into_iter()
            .map(|rank| rank.join().map_err(|_| anyhow!("a rank panicked"))?)
            .collect()
    });

    let mut texts = results.into_iter().collect::<Result<Vec<_>>>()?.concat();
    texts.sort();
    for (prompt, (_, ids)) in args.prompts.iter().zip(texts) {
        match args.ids {
            true => println!("{ids:?}"),
            false => {
                println!("{prompt}{}", tokenizer.decode(&ids, true).map_err(|why| anyhow!(why))?)
            }
        }
    }
    Ok(())
}
