//! Plans and replans each case in a folder, and prints a line of JSON for each.
//! `benchmark/balance/compare.py` runs it beside SGLang; `docs/rebalancing.md` describes a case.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs};

use moeity::Topology;
use moeity::balance::{DispatchPolicy, Load, Plan, Planner};
use serde::Deserialize;
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const REPEATS: usize = 15;

#[derive(Deserialize)]
struct Case {
    topology: Shape,
    logical_count: Vec<Vec<f64>>,
    logical_count_after_drift: Vec<Vec<f64>>,
}

#[derive(Deserialize)]
struct Shape {
    ranks: usize,
    slots: usize,
    nodes: usize,
    groups: Option<usize>,
}

fn main() -> Result<()> {
    let paths: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    if paths.is_empty() {
        return Err("usage: cases CASE.json...".into());
    }
    for path in paths {
        let report = measure(&path).map_err(|cause| format!("{}: {cause}", path.display()))?;
        println!("{report}");
    }
    Ok(())
}

fn measure(path: &Path) -> Result<Value> {
    let case: Case = serde_json::from_slice(&fs::read(path)?)?;
    let Shape { ranks, slots, nodes, groups } = case.topology;
    let load =
        |rows: &[Vec<f64>]| Load::new(rows.len(), rows.first().map_or(0, Vec::len), rows.concat());
    let (before, after) = (load(&case.logical_count)?, load(&case.logical_count_after_drift)?);
    let planner = Planner::new(Topology::new(ranks, slots)?.on_nodes(nodes)?);
    let planner = groups.into_iter().fold(planner, Planner::groups).dispatch(DispatchPolicy::Even);
    let (fresh, plan_ms) = best_time(|| planner.plan(&before))?;
    let (repaired, replan_ms) = best_time(|| planner.replan(&after, &fresh.placement))?;
    Ok(json!({
        "case": path.file_stem().map(|name| name.to_string_lossy()),
        "imbalance": fresh.imbalance,
        "lower_bound": fresh.lower_bound,
        "duplicates": duplicates(&fresh) + duplicates(&repaired),
        "plan_ms": plan_ms,
        "drifted": planner.imbalance(&after, &fresh.placement)?,
        "replanned": repaired.imbalance,
        "moved": repaired.moves as f64 / (slots * after.layers()) as f64,
        "replan_ms": replan_ms,
    }))
}

fn best_time(work: impl Fn() -> moeity::Result<Plan>) -> Result<(Plan, f64)> {
    let mut best = f64::INFINITY;
    for _ in 0..REPEATS {
        let start = Instant::now();
        work()?;
        best = best.min(start.elapsed().as_secs_f64() * 1e3);
    }
    Ok((work()?, best))
}

fn duplicates(plan: &Plan) -> usize {
    let width = plan.placement.topology().slots_per_rank();
    let ranks = plan.placement.rows().flat_map(|row| row.chunks(width));
    ranks.map(|rank| (0..width).filter(|&slot| rank[..slot].contains(&rank[slot])).count()).sum()
}
