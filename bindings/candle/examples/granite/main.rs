//! Generates text with IBM's Granite MoE: attention in candle, and the MoE blocks in moeity.

mod model;

use std::path::PathBuf;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use clap::Parser;
use model::{Config, Granite};
use moeity::ExchangeSpec;
use moeity_candle::Workspace;
use moeity_formats::Checkpoint;
use tokenizers::Tokenizer;

#[derive(Parser)]
struct Args {
    /// What to continue, greedily. Ranks take the prompts in turn
    #[arg(default_value = "The three primary colors of light are")]
    prompts: Vec<String>,
    /// A checkpoint's directory, or its id on the Hugging Face hub
    #[arg(long, default_value = "ibm-granite/granite-3.1-1b-a400m-instruct")]
    model: PathBuf,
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
    let checkpoint = Checkpoint::find(&args.model)?;
    ensure!(checkpoint.config().model_type == "granitemoe", "the model is not a granitemoe");
    let config: Config = serde_json::from_slice(&std::fs::read(checkpoint.file("config.json")?)?)?;
    let tokenizer =
        Tokenizer::from_file(checkpoint.file("tokenizer.json")?).map_err(|why| anyhow!(why))?;
    let encode = |text: &String| {
        Ok(tokenizer.encode(&**text, false).map_err(|why| anyhow!(why))?.get_ids().to_vec())
    };
    let prompts = args.prompts.iter().map(encode).collect::<Result<Vec<_>>>()?;
    ensure!(prompts.iter().all(|ids| !ids.is_empty()), "a prompt is empty");

    let (files, spec, ranks) =
        (checkpoint.weight_files()?, checkpoint.config().spec, usize::from(args.ranks));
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
        // SAFETY: nothing changes the files while they are mapped.
        let vb = unsafe { VarBuilder::from_mmaped_safetensors(&files, DType::F32, &device) }?;
        let (model, start) = (Granite::new(&config, &workspace, vb)?, Instant::now());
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
