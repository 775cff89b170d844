//! The kernels' launches, barriers and bytes, on a grid for an H100 or an MI300X. Each test prints
//! its rows of the tables in `docs/gpu.md`.

use std::collections::BTreeSet;
use std::thread;

use half::bf16;
use moeity_core::DType::{BF16, F8E4M3Fn, F32, I32, U8};
use moeity_core::ops::Address;
use moeity_core::{
    Buffer, Combine, Dispatch, Endpoint, Exchange, ExchangeSpec, Layout, Moe, Permute, Result,
    RouteInput, Router, ScaleLayout, Sort, Spec, Stream,
};

use super::counter::{Counts, count};
use super::{LANES, Probe};
use crate::clock::Peers;
use crate::grid::Worker;
use crate::{Lanes, MatrixCores, Simulator};

const HIDDEN: usize = 7168;
const ROW: usize = 2 * HIDDEN;
const TOP_K: usize = 8;
/// So few that rows are cut as finely as they can be, which costs the most lookups.
const TOKENS: usize = 8;
const RANKS: usize = 8;
const SIGNALLING: [&str; 4] = ["send", "send_back", "post", "answer"];

fn stream(lanes: Lanes) -> Stream {
    let processors = if lanes == Lanes::ThirtyTwo { 132 } else { 304 };
    Simulator::new(lanes).processors(processors).backend().stream().unwrap()
}

fn deepseek() -> Spec {
    Spec::new(256, TOP_K).router(Router::sigmoid().groups(8, 4).renormalize().scale(2.5))
}

fn qwen() -> Spec {
    Spec::new(128, TOP_K).router(Router::softmax().renormalize())
}

/// Routed and sorted tokens.
struct Routes {
    moe: Moe,
    ids: Buffer,
    weights: Buffer,
    positions: Buffer,
    launches: Vec<Counts>,
}

fn routes(stream: &Stream, spec: Spec, tokens: usize, sorts: bool, seed: u64) -> Result<Routes> {
    let (moe, mut rng) = (Moe::plan(stream.backend(), &spec)?, fastrand::Rng::with_seed(seed));
    let mut random = |len, bound: f32| {
        let values: Vec<_> = (0..len).map(|_| bf16::from_f32((rng.f32() - 0.5) * bound)).collect();
        Buffer::from_slice(stream, &values)
    };
    let (logits, bias) = (random(tokens * spec.experts, 8.0)?, random(spec.experts, 0.1)?);
    let mut input = RouteInput::new(logits.view(BF16, tokens, spec.experts)?);
    if spec == deepseek() {
        input = input.bias(bias.view(BF16, 1, spec.experts)?);
    }
    let words = || Buffer::new(stream, 4 * tokens * TOP_K);
    let (mut ids, mut weights, mut positions) = (words()?, words()?, words()?);
    let bytes = moe.sort_scratch_bytes(tokens);
    let mut scratch = Buffer::new(stream, bytes)?;
    let sort = Sort::new(Layout::sorted())
        .positions(positions.view_mut(I32, tokens, TOP_K)?)
        .scratch(scratch.view_mut(U8, 1, bytes)?);
    let outputs = (ids.view_mut(I32, tokens, TOP_K)?, weights.view_mut(F32, tokens, TOP_K)?);
    let launches = count(|| match sorts {
        true => moe.route_and_sort(stream, &input, outputs.0, outputs.1, sort).unwrap(),
        false => moe.route(stream, &input, outputs.0, outputs.1).unwrap(),
    });
    Ok(Routes { moe, ids, weights, positions, launches })
}

/// The minimum is the rows alone, each read once and written once. Indices count against it.
#[track_caller]
fn check(work: &str, lanes: Lanes, launches: &[Counts], kernel: &str, least: [usize; 2]) {
    let named = |counts: &&Counts| {
        kernel.split(" and ").any(|it| counts.kernel.strip_prefix("moeity_") == Some(it))
    };
    let launches = launches.iter().filter(named);
    let total = |of: fn(&Counts) -> usize| launches.clone().map(of).sum::<usize>();
    let (read, written, wide) = (total(|it| it.read), total(|it| it.written), total(|it| it.wide));
    let (moved, minimum, lanes) = (read + written, least[0] + least[1], lanes as u32);
    let (ratio, wide) = (moved as f64 / minimum as f64, wide as f64 / moved as f64);
    println!(
        "| {kernel}{work} | {lanes} | {moved} | {minimum} | {ratio:.3} | {:.1}% |",
        100.0 * wide
    );
    assert!(read >= least[0] && written >= least[1], "the counter misses accesses of {kernel}");
    assert!(ratio <= 1.05, "{kernel}{work} moves {ratio:.3} of the minimum");
    assert!(wide >= 0.95, "{kernel}{work} moves {wide:.3} of its bytes 16 at a time");
    // Before a block's one fence, its waves meet. The one that counts at low latency has more to do.
    let barriers = |name| if name == "post" { 4 } else { usize::from(SIGNALLING.contains(&name)) };
    assert!(
        launches.clone().all(|it| it.barriers <= barriers(&it.kernel["moeity_".len()..])),
        "the waves of {kernel} wait for one another"
    );
}

#[test]
#[cfg_attr(not(sanitizer = "traffic"), ignore = "needs MOEITY_SANITIZER=traffic")]
fn routing_takes_few_steps() -> Result<()> {
    println!(
        "\n| Work | Lanes | Launches | Barriers | Lane operations | Bytes |\n|---|---|---|---|---|---|"
    );
    // The most launches, barriers, and lane operations at 32 and at 64 lanes.
    for (work, spec, tokens, sorts, most) in [
        ("route 64 x 128, Qwen3", qwen(), 64, false, (1, 0, [18, 58])),
        ("route 64 x 256, DeepSeek-V3", deepseek(), 64, false, (1, 0, [58, 222])),
        ("route and sort 16 x 128, Qwen3", qwen(), 16, true, (1, 5, [31, 71])),
        ("route and sort 512 x 128, Qwen3", qwen(), 512, true, (3, 7, [55, 95])),
    ] {
        for (lanes, most_operations) in LANES.into_iter().zip(most.2) {
            let all = routes(&stream(lanes), spec, tokens, sorts, 1)?.launches;
            let total = |of: fn(&Counts) -> usize| all.iter().map(of).sum::<usize>();
            let (barriers, operations) = (total(|it| it.barriers), total(|it| it.lane_operations));
            let (launches, bytes, lanes) =
                (all.len(), total(|it| it.read + it.written), lanes as u32);
            println!("| {work} | {lanes} | {launches} | {barriers} | {operations} | {bytes} |");
            assert!(launches <= most.0 && barriers <= most.1, "{work}");
            assert!((TOP_K..=most_operations).contains(&operations), "{work}");
        }
    }
    Ok(())
}

#[test]
#[cfg_attr(not(sanitizer = "traffic"), ignore = "needs MOEITY_SANITIZER=traffic")]
fn padding_is_spread_over_the_grid() -> Result<()> {
    for (lanes, tokens) in LANES.into_iter().flat_map(|lanes| [(lanes, 16), (lanes, 64)]) {
        let (stream, spec, layout) = (&stream(lanes), deepseek(), Layout::aiter(128));
        let (moe, rows) = (Moe::plan(stream.backend(), &spec)?, layout.rows(&spec, tokens)?);
        let logits = Vec::from_iter((0..tokens * 256).map(|index| (index * 37 % 101) as f32));
        let logits = Buffer::from_slice(stream, &logits)?;
        let shapes = [(I32, tokens, TOP_K), (F32, tokens, TOP_K), (I32, 1, rows)];
        let mut memory = Buffer::new(stream, Buffer::bytes_for(&shapes))?;
        let [ids, weights, indices] = memory.split(shapes)?;
        let (input, sort) = (RouteInput::new(logits.view(F32, tokens, 256)?), Sort::new(layout));
        let launches = count(|| {
            moe.route_and_sort(stream, &input, ids, weights, sort.indices(indices)).unwrap()
        });
        let Counts { written, block_written, .. } = *launches.last().unwrap();
        assert!(rows > 32_000 && written >= 4 * rows);
        assert!(block_written <= written / 8, "a block writes {block_written} of {written} bytes");
    }
    Ok(())
}

#[test]
#[cfg_attr(not(sanitizer = "traffic"), ignore = "needs MOEITY_SANITIZER=traffic")]
fn row_movers_stay_near_the_minimum() -> Result<()> {
    println!(
        "\n| Kernel | Lanes | Bytes | Minimum | Ratio | In 16-byte accesses |\n|---|---|---|---|---|---|"
    );
    for lanes in LANES {
        on_one_device(lanes)?;
        for (is_pre_reduced, rounds) in [(false, 1), (true, 1), (false, 4)] {
            between_ranks(lanes, Case { is_pre_reduced, is_low_latency: false, rounds })?;
        }
        between_ranks(lanes, Case { is_pre_reduced: false, is_low_latency: true, rounds: 1 })?;
    }
    Ok(())
}

fn on_one_device(lanes: Lanes) -> Result<()> {
    let (stream, rows) = (&stream(lanes), TOKENS * TOP_K);
    let Routes { moe, ids, weights, positions, .. } = routes(stream, deepseek(), TOKENS, true, 1)?;
    let (ids, weights) = (ids.view(I32, TOKENS, TOP_K)?, weights.view(F32, TOKENS, TOP_K)?);
    let positions = positions.view(I32, TOKENS, TOP_K)?;
    let shapes = [
        (BF16, TOKENS, HIDDEN),
        (BF16, rows, HIDDEN),
        (F8E4M3Fn, rows, HIDDEN),
        ScaleLayout::RowMajor.shape(rows, HIDDEN),
    ];
    let mut memory = Buffer::new(stream, Buffer::bytes_for(&shapes))?;
    let [batch, mut expanded, codes, scales] = memory.split(shapes)?;
    let fp8_bytes = rows * HIDDEN + 4 * scales.as_view().cols() * rows;

    let launches = count(|| {
        let quantize = Permute::new(batch.as_view(), positions, codes);
        moe.permute(stream, quantize.quantize(scales, ScaleLayout::RowMajor)).unwrap();
        moe.permute(stream, Permute::new(batch.as_view(), positions, expanded.reborrow())).unwrap();
        let combine = Combine::permuted(expanded.as_view(), positions, ids, weights, batch);
        moe.combine(stream, combine).unwrap();
    });
    assert_eq!(launches.len(), 3);
    check("", lanes, &launches, "permute", [TOKENS * ROW, rows * ROW]);
    check("", lanes, &launches, "quantize", [TOKENS * ROW, fp8_bytes]);
    check("", lanes, &launches, "combine", [rows * ROW, TOKENS * ROW]);
    Ok(())
}

#[derive(Clone, Copy)]
struct Case {
    is_pre_reduced: bool,
    is_low_latency: bool,
    rounds: usize,
}

/// The bytes are those of all ranks together. They share a device, so that each handshake is a launch
/// of its own and does not count as moving rows.
fn between_ranks(lanes: Lanes, case: Case) -> Result<()> {
    let (Case { is_pre_reduced, is_low_latency, rounds }, device) = (case, stream(lanes));
    let streams = [(); RANKS].map(|()| device.backend().stream().unwrap());
    let route = |(stream, seed)| routes(stream, deepseek(), TOKENS, false, seed);
    let routes = streams.iter().zip(1..).map(route).collect::<Result<Vec<_>>>()?;

    // Each rank numbers its rows by expert and then by token, and a round takes the next of them.
    let mut received = [(); RANKS].map(|()| Vec::new());
    for (source, routes) in routes.iter().enumerate() {
        for (index, expert) in routes.ids.to_vec::<i32>()?.into_iter().enumerate() {
            received[expert as usize * RANKS / 256].push((expert, source * TOKENS + index / TOP_K));
        }
    }
    let capacity = received.iter().map(Vec::len).max().unwrap().div_ceil(rounds);
    let mut records = BTreeSet::new();
    for (rank, rows) in received.iter_mut().enumerate() {
        rows.sort();
        records.extend(rows.iter().enumerate().map(|(row, it)| (it.1, row / capacity, rank)));
    }
    let reads = BTreeSet::from_iter(records.iter().map(|&(token, round, _)| (token, round)));
    let count_of = |&(token, round, rank): &(usize, usize, usize)| {
        received[rank]
            .iter()
            .enumerate()
            .filter(|(row, it)| (it.1, row / capacity) == (token, round))
            .count()
    };
    let spread = records.iter().filter(|record| count_of(record) > 1).count();
    let [reads, records, spread, rows] =
        [reads.len(), records.len(), spread, RANKS * TOKENS * TOP_K].map(|n| n * ROW);

    let launches = exchange(&streams, &routes, case, capacity)?.concat();
    if is_pre_reduced {
        check(", pre-reduced", lanes, &launches, "send_back", [rows, records]);
    } else if is_low_latency {
        check("", lanes, &launches, "post", [reads, records]);
        check("", lanes, &launches, "collect", [records, rows]);
        check("", lanes, &launches, "answer", [rows, rows]);
    } else {
        let work = if rounds == 1 { String::new() } else { format!(", {rounds} rounds") };
        check(&work, lanes, &launches, "send", [reads, records]);
        // On NVIDIA a token lands in its first row, and is read again only if it has more.
        match lanes {
            Lanes::ThirtyTwo => {
                check(&work, lanes, &launches, "send and receive", [reads + spread, rows])
            }
            _ => check(&work, lanes, &launches, "receive", [records, rows]),
        }
        check(&work, lanes, &launches, "send_back", [rows, rows]);
    }
    Ok(())
}

#[test]
#[cfg_attr(not(sanitizer = "traffic"), ignore = "needs MOEITY_SANITIZER=traffic")]
fn an_exchange_takes_few_launches_and_fences() -> Result<()> {
    for (lanes, is_low_latency) in LANES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let streams = [(); 2].map(|()| stream(lanes));
        let routes = [
            routes(&streams[0], qwen(), TOKENS, false, 1)?,
            routes(&streams[1], qwen(), TOKENS, false, 2)?,
        ];
        let ids = [routes[0].ids.to_vec::<i32>()?, routes[1].ids.to_vec()?].concat();
        let first = ids.iter().filter(|&&id| id < 64).count();
        for rounds in [1, 3] {
            let case = Case { is_pre_reduced: false, is_low_latency, rounds };
            let capacity = first.max(ids.len() - first).div_ceil(rounds);
            for launches in exchange(&streams, &routes, case, capacity)? {
                assert_eq!(
                    launches.len(),
                    if is_low_latency { 2 + 2 * rounds } else { 3 + 3 * rounds }
                );
                for Counts { kernel, blocks, fences, .. } in launches {
                    // The last block fences again, to acquire what the others released.
                    let signals = SIGNALLING.contains(&&kernel["moeity_".len()..]);
                    let allowed = if signals { blocks..=blocks + 1 } else { 0..=0 };
                    assert!(
                        allowed.contains(&fences),
                        "{kernel}: {fences} fences in {blocks} blocks"
                    );
                }
            }
        }
    }
    Ok(())
}

/// Each rank's launches of one step.
fn exchange(
    streams: &[Stream],
    routes: &[Routes],
    case: Case,
    capacity: usize,
) -> Result<Vec<Vec<Counts>>> {
    let spec = ExchangeSpec::new(routes[0].moe.spec(), streams.len(), TOKENS, HIDDEN, BF16)
        .capacity(capacity);
    let spec = if case.is_pre_reduced { spec.pre_reduced() } else { spec };
    let spec = if case.is_low_latency { spec.low_latency() } else { spec };
    let endpoints = streams.iter().enumerate().map(|(rank, it)| Endpoint::new(it, &spec, rank));
    let endpoints = endpoints.collect::<Result<Vec<_>>>()?;
    let addresses: Vec<_> = endpoints.iter().map(|it| it.address().to_vec()).collect();
    let exchanges = endpoints.into_iter().map(|it| it.connect(&addresses));
    let mut exchanges = exchanges.collect::<Result<Vec<_>>>()?;
    let launches = thread::scope(|scope| {
        let ranks =
            exchanges.iter_mut().zip(streams).zip(routes).map(|((exchange, stream), routes)| {
                scope.spawn(move || count(|| step(exchange, stream, routes).unwrap()))
            });
        Vec::from_iter(ranks).into_iter().map(|rank| rank.join().unwrap()).collect()
    });
    assert_eq!(exchanges[0].rounds(), case.rounds);
    Ok(launches)
}

fn step(exchange: &mut Exchange, stream: &Stream, routes: &Routes) -> Result<()> {
    let (input, mut output) =
        (Buffer::new(stream, TOKENS * ROW)?, Buffer::new(stream, TOKENS * ROW)?);
    let (ids, weights) =
        (routes.ids.view(I32, TOKENS, TOP_K)?, routes.weights.view(F32, TOKENS, TOP_K)?);
    let mut step = exchange
        .dispatch(stream, Dispatch::new(input.view(BF16, TOKENS, HIDDEN)?, ids, weights))?;
    while let Some(round) = step.next_round()? {
        round.send_back()?;
    }
    step.combine(output.view_mut(BF16, TOKENS, HIDDEN)?).map(drop)
}

#[test]
#[cfg_attr(not(sanitizer = "traffic"), ignore = "needs MOEITY_SANITIZER=traffic")]
fn copies_and_streaming_loads_count_as_chunks() -> Result<()> {
    let buffer = Buffer::new(&stream(Lanes::ThirtyTwo), 6144)?;
    let data = Address(buffer.view(U8, 1, 1)?.address());
    for name in ["neighbours_copy", "product_bf16"] {
        let probe = Probe::on(name, MatrixCores::Nvidia);
        let run = || probe.run_among(&mut Worker::borrow(), &Peers::new(), data, data).unwrap();
        assert_eq!(count(run)[0].wide, 128 * 16, "{name}");
    }
    Ok(())
}
