//! What to tell an engine, so that it uses the file as it was planned.

use std::fmt;

use moeity_formats::PlacementFormat;
use serde::Serialize;
use serde_json::json;

use super::Args;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// SGLang, and `moeity run --placement`
    #[default]
    Sglang,
    /// vllm-ascend
    Ascend,
    /// TensorRT-LLM
    Trtllm,
}

impl From<Format> for PlacementFormat {
    fn from(format: Format) -> Self {
        match format {
            Format::Sglang => Self::Sglang,
            Format::Ascend => Self::Ascend,
            Format::Trtllm => Self::Trtllm,
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Dispatch {
    /// An expert's tokens are shared equally among its replicas
    #[default]
    Even,
    /// Each rank always uses one replica, by SGLang's rule
    SglangStatic,
}

impl From<Dispatch> for moeity::balance::DispatchPolicy {
    fn from(dispatch: Dispatch) -> Self {
        match dispatch {
            Dispatch::Even => Self::Even,
            Dispatch::SglangStatic => Self::SglangStatic,
        }
    }
}

#[derive(Serialize)]
pub struct Engine {
    engine: &'static str,
    /// Quoted for a POSIX shell.
    flags: String,
    /// What else the engine needs.
    note: String,
}

impl Engine {
    pub fn new(args: &Args, experts: usize) -> Self {
        let (Args { ranks, nodes, .. }, redundant) = (args, args.slots - experts);
        let path = args.output.to_string_lossy();
        let (engine, flags, note) = match args.format {
            Format::Sglang => {
                let (algorithm, note) = match args.dispatch {
                    Dispatch::Even => (
                        "dynamic",
                        "With a --moe-a2a-backend, SGLang prefers near replicas and will not reach \
                         this balance: plan with --dispatch sglang-static instead.",
                    ),
                    Dispatch::SglangStatic => {
                        ("static", "It also needs a --moe-a2a-backend, such as deepep.")
                    }
                };
                let flags = format!(
                    "--ep-size {ranks} --nnodes {nodes} --ep-num-redundant-experts {redundant} \
                     --ep-dispatch-algorithm {algorithm} --init-expert-location {}",
                    quoted(&path)
                );
                ("SGLang", flags, note.to_owned())
            }
            Format::Ascend => {
                let eplb = json!({"expert_map_path": path, "num_redundant_experts": redundant});
                let config = quoted(&json!({"eplb_config": eplb}).to_string());
                let note = format!(
                    "Its tensor-parallel size times its data-parallel size must be {ranks}."
                );
                let flags = format!("--enable-expert-parallel --additional-config {config}");
                ("vllm-ascend", flags, note)
            }
            Format::Trtllm => {
                let flags = format!("--ep_size {ranks} --extra_llm_api_options options.yaml");
                let options = format!("moe_config:\n    load_balancer: {}", json!(path));
                ("TensorRT-LLM", flags, format!("with this in options.yaml:\n  {options}"))
            }
        };
        Self { engine, flags, note }
    }
}

fn quoted(word: &str) -> String {
    match word.chars().all(|it| it.is_ascii_alphanumeric() || "/._-+".contains(it)) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Start {} with:\n  {}\n{}", self.engine, self.flags, self.note)
    }
}
