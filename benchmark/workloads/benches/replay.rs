//! Sends tokens through the real choice of replica, and compares the imbalance with the plan's.
//!
//! It takes a folder of JSON cases, each with `topology` and `logical_count`.

use std::error::Error;
use std::{fs, thread};

use moeity::backend::Cpu;
use moeity::balance::{Load, Planner};
use moeity::{
    DType, Dispatch, Endpoint, ExchangeSpec, Layout, Moe, Placement, Recorder, RecorderSpec,
    Recording, Replicas, Result, Sort, Spec, Stream, Topology, View, ViewMut,
};
use serde_json::Value;

/// A rank's rows in a step: those of 4,096 tokens at top-8, or fewer if there are many ranks.
fn rows_per_rank(topology: Topology) -> usize {
    if topology.ranks() <= 72 { 32_768 } else { 4096 }
}

/// For each layer, one id a token in proportion to the load, shuffled, and then padding.
fn tokens(load: &Load, count: usize) -> Vec<Vec<i32>> {
    let mut random = fastrand::Rng::with_seed(1);
    let layer = |row: &[f64]| {
        let (mut ids, mut sum, total) = (Vec::new(), 0.0, row.iter().sum::<f64>());
        for (expert, load) in row.iter().enumerate() {
            sum += load;
            ids.resize((sum / total * count as f64).round() as usize, expert as i32);
        }
        random.shuffle(&mut ids);
        ids.resize(count, -1);
        ids
    };
    load.rows().map(layer).collect()
}

fn stream() -> Result<Stream> {
    Cpu::new().threads(1).backend()?.stream()
}

fn through_an_exchange(
    placement: &Placement,
    ids: &[Vec<i32>],
    by_token: bool,
) -> Result<Vec<Recording>> {
    let (topology, model) = (placement.topology(), Spec::new(placement.experts(), 1));
    let rows = rows_per_rank(topology);
    let spec = ExchangeSpec::new(&model, topology.ranks(), rows, 1, DType::F32)
        .expert_slots(topology.slots())
        .capacity(4 * rows);
    let (spec, stream) = (if by_token { spec.by_token() } else { spec }, &stream()?);
    let endpoints = (0..topology.ranks()).map(|rank| Endpoint::new(stream, &spec, rank));
    let endpoints = endpoints.collect::<Result<Vec<_>>>()?;
    let addresses: Vec<_> = endpoints.iter().map(|endpoint| endpoint.address().to_vec()).collect();
    let serve = |mut exchange: moeity::Exchange| {
        let (rank, ones) = (exchange.rank(), vec![1.0_f32; rows]);
        let replicas = Replicas::new(stream, placement, rank)?;
        let mut recorder =
            Recorder::new(stream, &RecorderSpec::for_exchange(&exchange, ids.len()).passes(0))?;
        recorder.start()?;
        for (layer, ids) in ids.iter().enumerate() {
            let ids = View::new(&ids[rank * rows..][..rows], rows, 1)?;
            let column = View::new(&ones, rows, 1)?;
            let dispatch = Dispatch::new(column, ids, column).replicas(&replicas, layer);
            let mut step = exchange.dispatch(stream, dispatch.record(recorder.layer(layer)))?;
            while let Some(round) = step.next_round()? {
                round.send_back()?;
            }
            step.combine(ViewMut::new(&mut vec![0_f32; rows], rows, 1)?)?;
        }
        recorder.snapshot()
    };
    let exchanges =
        endpoints.into_iter().map(|it| it.connect(&addresses)).collect::<Result<Vec<_>>>()?;
    thread::scope(|scope| {
        let ranks: Vec<_> = exchanges.into_iter().map(|it| scope.spawn(|| serve(it))).collect();
        ranks.into_iter().map(|rank| rank.join().expect("a rank does not panic")).collect()
    })
}

/// Every rank sees the same tokens: 2¹⁷ of them.
fn through_a_sort(placement: &Placement, load: &Load) -> Result<Vec<Recording>> {
    let (topology, stream) = (placement.topology(), &stream()?);
    let ids = tokens(load, 1 << 17);
    let model = Spec::new(placement.experts(), 1).local_experts(topology.slots_per_rank());
    let moe = Moe::plan(stream.backend(), &model)?;
    let serve = |rank| {
        let replicas = Replicas::new(stream, placement, rank)?;
        let spec = RecorderSpec::new(&model, ids.len()).rank(rank, topology.ranks());
        let mut recorder = Recorder::new(stream, &spec.expert_slots(topology.slots()).passes(0))?;
        recorder.start()?;
        for (layer, ids) in ids.iter().enumerate() {
            let sort = Sort::new(Layout::sorted())
                .replicas(&replicas, layer)
                .record(recorder.layer(layer));
            moe.sort(stream, View::new(ids, ids.len(), 1)?, None, sort)?;
        }
        recorder.snapshot()
    };
    (0..topology.ranks()).map(serve).collect()
}

fn imbalance(mut ranks: Vec<Recording>) -> Result<f64> {
    let mut all = ranks.swap_remove(0);
    ranks.iter().try_for_each(|rank| all.merge(rank))?;
    let layer = |rows: &[u64]| {
        let (most, total) = (*rows.iter().max()?, rows.iter().sum::<u64>());
        (total > 0).then(|| most as f64 * rows.len() as f64 / total as f64)
    };
    let layers: Vec<_> = all.totals.by_rank.chunks(all.ranks).filter_map(layer).collect();
    Ok(layers.iter().sum::<f64>() / layers.len() as f64)
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = std::env::args().skip(1).find(|word| !word.starts_with("--"));
    let folder = folder.ok_or(
        "name a folder of cases: cargo bench -p moeity-workloads --bench replay -- FOLDER",
    )?;
    let mut paths = fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    paths.sort();
    println!("{:<44} planned  by expert  by token  all-reduced", "case");
    for path in paths {
        let case: Value = serde_json::from_slice(&fs::read(&path)?)?;
        let size = |key: &str| case["topology"][key].as_u64().map(|size| size as usize);
        let needed =
            |key: &str| size(key).ok_or_else(|| format!("{} has no {key}", path.display()));
        let topology =
            Topology::new(needed("ranks")?, needed("slots")?)?.on_nodes(needed("nodes")?)?;
        let rows: Vec<Vec<f64>> = serde_json::from_value(case["logical_count"].clone())?;
        let load = Load::new(rows.len(), rows.first().map_or(0, Vec::len), rows.concat())?;
        let plan =
            size("groups").into_iter().fold(Planner::new(topology), Planner::groups).plan(&load)?;
        let ids = tokens(&load, topology.ranks() * rows_per_rank(topology));
        let by_expert = imbalance(through_an_exchange(&plan.placement, &ids, false)?)?;
        let by_token = imbalance(through_an_exchange(&plan.placement, &ids, true)?)?;
        let sorted = imbalance(through_a_sort(&plan.placement, &load)?)?;
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        println!(
            "{name:<44} {:>7.4} {by_expert:>10.4} {by_token:>9.4} {sorted:>12.4}",
            plan.imbalance
        );
    }
    Ok(())
}
