//! `moeity plan`.

mod engine;
mod problem;

use std::fmt;
use std::path::{Path, PathBuf};

use moeity::balance::{Load, Planner};
use moeity::{Placement, Topology};
use moeity_formats::{FileId, ModelConfig, OutputFile, is_only_placement};
use serde::Serialize;

use crate::failure::{Failure, Result, warn};
use crate::files::Files;
use crate::output::Output;
use crate::text::counted;
use engine::{Dispatch, Engine, Format};
use problem::Problem;

const TRIVIAL: &str = "trivial";

#[derive(clap::Args)]
pub struct Args {
    /// Files of expert load, in any format that `moeity load` reads
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The number of ranks that the experts are spread over
    #[arg(long, value_name = "N")]
    ranks: usize,
    /// The number of expert slots in a layer, on all ranks together: one for each expert, plus any
    /// for replicas
    #[arg(long, value_name = "N")]
    slots: usize,
    /// Where to write the placement
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// The number of nodes (machines) that the ranks are spread over
    #[arg(long, value_name = "N", default_value_t = 1)]
    nodes: usize,
    /// Split the experts into N groups, and keep each group on one node
    #[arg(long, value_name = "N")]
    groups: Option<usize>,
    /// Let any expert go on any node, even if the config has groups
    #[arg(long, conflicts_with = "groups")]
    no_groups: bool,
    /// The model's config.json or GGUF file, which gives its groups of experts and the layers that
    /// have no experts
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Start from this placement file and move few experts; `trivial` means the placement that
    /// SGLang starts with
    #[arg(long, value_name = "MAP")]
    from: Option<PathBuf>,
    /// Copy at most this many experts between ranks, in all layers together
    #[arg(long, value_name = "N", requires = "from")]
    max_moves: Option<usize>,
    /// How the engine will choose among an expert's replicas
    #[arg(long, value_enum, default_value_t)]
    dispatch: Dispatch,
    /// The engine that will read the file
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Serialize)]
struct Report {
    layers: usize,
    loaded_layers: usize,
    experts: usize,
    slots: usize,
    ranks: usize,
    nodes: usize,
    groups: Option<usize>,
    imbalance: f64,
    lower_bound: f64,
    /// Of `--from`, or else of the trivial placement. `moves` counts from the same.
    imbalance_before: f64,
    moves: usize,
    #[serde(skip)]
    before: String,
    #[serde(flatten)]
    engine: Engine,
}

impl Args {
    pub fn files(&self) -> Result<Files> {
        // A placement may be updated in place.
        let is_updated =
            |from: &Path| from.is_file() && FileId::of(from) == FileId::of(&self.output);
        let start = match self.start_file() {
            Some(from) if is_updated(from) && is_only_placement(from, self.format.into()) => None,
            Some(from) if is_updated(from) => {
                return Err(Failure::usage(format!(
                    "{} is both read and written, by --output, and is not just a placement of this \
                     --format: give its own format, or another output",
                    from.display()
                )));
            }
            start => start,
        };
        let files = crate::load::inputs(&self.files, self.config.as_ref())?;
        Ok(files.reads(start).writes("--output", Some(&self.output)))
    }

    fn start_file(&self) -> Option<&Path> {
        self.from.as_deref().filter(|&from| from != TRIVIAL)
    }
}

pub fn execute(args: &Args, output: Output) -> Result<()> {
    let topology = Topology::new(args.ranks, args.slots)?.on_nodes(args.nodes)?;
    if args.dispatch == Dispatch::SglangStatic && args.format != Format::Sglang {
        return Err(Failure::usage("--dispatch sglang-static needs --format sglang"));
    }
    let file = OutputFile::new(&args.output)?;
    let config = args.config.as_ref().map(ModelConfig::read).transpose()?;
    let Problem { load, before, omitted } = Problem::read(args, topology, config.as_ref())?;
    let groups = groups(args, config.as_ref());
    let planner = Planner::new(topology).dispatch(args.dispatch.into());
    let planner = groups.into_iter().fold(planner, Planner::groups);
    let planner = args.max_moves.into_iter().fold(planner, Planner::max_moves);

    let plan =
        if args.from.is_some() { planner.replan(&load, &before) } else { planner.plan(&load) }?;
    let imbalance_before = planner.imbalance(&load, &before)?;
    file.write_placement(&plan.placement, args.format.into(), &omitted)?;

    let loaded_layers = load.rows().filter(|row| row.iter().any(|&count| count > 0.0)).count();
    warn_of_surprises(args, loaded_layers, load.layers() - omitted.len());
    if args.from.is_some() && plan.imbalance > imbalance_before * (1.0 + 1e-9) {
        warn("gathering the groups on nodes has raised the imbalance; see --no-groups");
    }
    let split = groups.map_or(0, |groups| layers_with_split_groups(&plan.placement, &load, groups));
    if split > 0 {
        let layers = counted(split, "layer");
        warn(format!(
            "a group is still on several nodes in {layers}; --max-moves is too low to gather it"
        ));
    }
    output.print(&Report {
        layers: load.layers(),
        loaded_layers,
        experts: load.experts(),
        slots: args.slots,
        ranks: args.ranks,
        nodes: args.nodes,
        groups: groups.filter(|_| split == 0),
        imbalance: plan.imbalance,
        lower_bound: plan.lower_bound,
        imbalance_before,
        moves: plan.moves,
        before: args.start_file().unwrap_or(TRIVIAL.as_ref()).display().to_string(),
        engine: Engine::new(args, load.experts()),
    })
}

/// Counts only the layers that have load.
fn layers_with_split_groups(placement: &Placement, load: &Load, groups: usize) -> usize {
    let (topology, size) = (placement.topology(), placement.experts() / groups);
    let is_split = |row: &[u32]| {
        let mut homes = vec![None; groups];
        row.iter().enumerate().any(|(slot, &expert)| {
            let node = topology.node_of(topology.rank_of(slot));
            *homes[expert as usize / size].get_or_insert(node) != node
        })
    };
    let rows = placement.rows().zip(load.rows());
    rows.filter(|(row, load)| load.iter().any(|&count| count > 0.0) && is_split(row)).count()
}

fn warn_of_surprises(args: &Args, loaded_layers: usize, layers: usize) {
    if loaded_layers == 0 {
        warn("no layer has any load, so the placement is arbitrary");
    } else if loaded_layers < layers && args.config.is_none() && args.format == Format::Ascend {
        warn(
            "layers with no load were written too; if they are dense, vllm-ascend needs them left \
             out: give --config",
        );
    }
    if args.format == Format::Sglang && args.output.extension().is_none_or(|it| it != "json") {
        warn("SGLang reads this file only if its name ends in .json");
    }
}

/// A config's groups are kept only where the nodes can share them, as in the engines.
fn groups(args: &Args, config: Option<&ModelConfig>) -> Option<usize> {
    if args.groups.is_some() || args.no_groups || args.nodes == 1 {
        return args.groups;
    }
    let groups = config?.spec.router?.groups.map(|it| it.count).filter(|&count| count > 1)?;
    if !groups.is_multiple_of(args.nodes) {
        let nodes = args.nodes;
        warn(format!(
            "{nodes} nodes cannot share the config's {groups} groups, so none is kept on a node"
        ));
        return None;
    }
    Some(groups)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { layers, loaded_layers, experts, slots, ranks, nodes, moves, before, .. } = self;
        let (layers, experts) = (counted(layers, "layer"), counted(experts, "expert"));
        write!(f, "{layers} ({loaded_layers} with load) of {experts}, ")?;
        write!(f, "in {} on {}", counted(slots, "slot"), counted(ranks, "rank"))?;
        match self.groups.filter(|_| *nodes > 1) {
            Some(groups) => writeln!(f, ", with {} on {nodes} nodes", counted(groups, "group"))?,
            None => writeln!(f)?,
        }
        let Self { imbalance, lower_bound, imbalance_before, .. } = self;
        writeln!(f, "imbalance    {imbalance:.4} ({before}: {imbalance_before:.4})")?;
        writeln!(f, "lower bound  {lower_bound:.4}")?;
        let share = 100.0 * *moves as f64 / (slots * loaded_layers).max(1) as f64;
        writeln!(f, "moves        {moves} from {before} ({share:.1}% of the slots)")?;
        write!(f, "\n{}", self.engine)
    }
}
