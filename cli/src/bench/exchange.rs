//! Dispatch and combine in DeepSeek-V3's shape, with experts that return their rows as they are.

use std::sync::{Mutex, PoisonError};

use moeity::DType::{BF16, F32, I32};
use moeity::{Buffer, Dispatch, Error, Exchange, ExchangeSpec, Moe, RouteInput, ViewMut};
use moeity_workloads::exchange_step;
use moeity_workloads::models::deepseek_v3;

use super::timing::{Limit, Repeats, Timing};
use super::{Bench, limits};
use crate::backend::BackendArgs;
use crate::failure::{Failure, Result, warn};
use crate::ranks::{Rank, RankArgs};
use crate::text::counted;

#[derive(Clone, Copy)]
struct Case {
    ranks: usize,
    /// Of each rank.
    tokens: usize,
    hidden: usize,
    is_pre_reduced: bool,
    is_low_latency: bool,
    rounds: usize,
}

impl Case {
    fn name(&self) -> String {
        let Self { ranks, tokens, hidden, is_pre_reduced, is_low_latency, rounds } = *self;
        let form = if is_pre_reduced { "pre-reduced" } else { "exact" };
        let (ranks, rounds) = (counted(ranks, "rank"), counted(rounds, "round"));
        let protocol = if is_low_latency { ", low latency" } else { "" };
        format!("exchange {tokens} x {hidden} bf16, {ranks}, {form}, {rounds}{protocol}")
    }

    /// An exchange that takes its rounds to deliver `rows` rows to a rank.
    fn spec(&self, rows: usize) -> ExchangeSpec {
        let spec = ExchangeSpec::new(&deepseek_v3(), self.ranks, self.tokens, self.hidden, BF16);
        let spec = spec.capacity(rows.div_ceil(self.rounds)).max_rounds(self.rounds);
        let spec = if self.is_low_latency { spec.low_latency() } else { spec };
        if self.is_pre_reduced { spec.pre_reduced() } else { spec }
    }
}

/// A rank for each card, or else two ranks with a thread each. The slowest rank's times count.
pub fn exchanges(bench: Bench<'_>, backend: BackendArgs) -> Result<Vec<Timing>> {
    let cards = backend.gpus()?;
    let (ranks, hidden, mut cases) = (cards.unwrap_or(2), bench.size(7168, 64), Vec::new());
    for tokens in [bench.size(128, 2), bench.size(2048, 5)] {
        for (rounds, is_pre_reduced) in [(1, false), (1, true), (4, false), (4, true)] {
            cases.push(Case {
                ranks,
                tokens,
                hidden,
                is_pre_reduced,
                is_low_latency: false,
                rounds,
            });
        }
    }
    // Both protocols at the sizes of decoding. The first list has the other one's largest.
    let (least, most) = (bench.size(16, 1), bench.size(128, 2));
    for (tokens, is_low_latency) in [(least, false), (least, true), (most, true)] {
        for is_pre_reduced in [false, true] {
            cases.push(Case { ranks, tokens, hidden, is_pre_reduced, is_low_latency, rounds: 1 });
        }
    }
    cases.retain(|case| bench.wants(&case.name()));
    if cases.is_empty() || !are_peers(backend, cards.unwrap_or(0))? {
        return Ok(Vec::new());
    }

    let (Bench { only, is_small, .. }, slowest) = (bench, Mutex::new(vec![None; cases.len()]));
    let work = |mut rank: Rank<'_>| {
        let bench = Bench { stream: &rank.backend.stream()?, only, is_small };
        for (index, &case) in cases.iter().enumerate() {
            let ours = on_rank(bench, &mut rank, case)?;
            let known = &mut slowest.lock().unwrap_or_else(PoisonError::into_inner)[index];
            if known.as_ref().is_none_or(|known: &Timing| known.median_us < ours.median_us) {
                *known = Some(ours);
            }
        }
        Ok(Vec::new())
    };
    RankArgs::threads(BackendArgs { threads: Some(1), ..backend }).launch(ranks, &work)?;
    Ok(slowest.into_inner().unwrap_or_else(PoisonError::into_inner).into_iter().flatten().collect())
}

/// Whether all cards reach one another's memory. If not, the other benchmarks still stand.
fn are_peers(backend: BackendArgs, cards: usize) -> Result<bool> {
    let all = (0..cards).map(|card| backend.open_rank(card, cards)).collect::<Result<Vec<_>>>()?;
    let mut pairs = all.iter().flat_map(|ours| all.iter().map(move |theirs| (ours, theirs)));
    match pairs.try_for_each(|(ours, theirs)| ours.runtime().enable_peer(theirs.info())) {
        Err(error @ Error::Invalid { .. }) => {
            warn(format!("the exchange is not timed: {error}"));
            Ok(false)
        }
        enabled => Ok(enabled.map(|()| true)?),
    }
}

fn on_rank(bench: Bench<'_>, rank: &mut Rank<'_>, case: Case) -> Result<Timing> {
    let (stream, model, Case { tokens, hidden, .. }) = (bench.stream, deepseek_v3(), case);
    let (slots, experts) = (model.ids_per_token(), model.experts);
    let output = (BF16, tokens, hidden);
    let shapes = [(I32, tokens, slots), (F32, tokens, slots), output, output];
    let mut memory = Buffer::new(stream, Buffer::bytes_for(&shapes))?;
    let [mut ids, mut weights, mut output, mut other_output] = memory.split(shapes)?;
    let logits = bench.random(rank.index as u64, tokens * experts, 4.0)?;
    let logits = RouteInput::new(logits.view(BF16, tokens, experts)?);
    let moe = Moe::plan(stream.backend(), &model)?;
    moe.route(stream, &logits, ids.reborrow(), weights.reborrow())?;
    let rows = bench.random(1, tokens * hidden, 1.0)?;
    let dispatch =
        Dispatch::new(rows.view(BF16, tokens, hidden)?, ids.as_view(), weights.as_view());

    let (chosen, split) = (stream.read::<i32>(ids.as_view())?, case.spec(1));
    let sent_to = |peer| {
        let theirs = split.experts_of(peer);
        chosen.iter().filter(|&&id| theirs.contains(&(id as usize))).count() as u64
    };
    let received = rank.sum(stream, &Vec::from_iter((0..case.ranks).map(sent_to)))?;
    let most = received.into_iter().max().unwrap_or(0) as usize;

    let mut exchange = rank.connect(stream, case.spec(most))?;
    let one_round = Case { rounds: 1, ..case }.spec(most);
    let mut one_round = (case.rounds > 1).then(|| rank.connect(stream, one_round)).transpose()?;
    let repeats = Repeats { host: 1, device: (4096 / tokens).max(4) };
    let step = |exchange: &mut Exchange, output: ViewMut<'_>| {
        exchange_step(stream, exchange, dispatch, output, |_| Ok(()))
    };
    // SAFETY: each closure borrows its exchange and every buffer, and a captured step never waits.
    let (ours, mut limit) = unsafe {
        let ours = || step(&mut exchange, output.reborrow());
        let limit = match &mut one_round {
            Some(exchange) => {
                let work = || step(exchange, other_output.reborrow());
                Limit { name: "one round", sample: bench.sampler(repeats, work)? }
            }
            None => {
                let name = "two copies of a rank's expanded rows";
                limits::copy(bench, name, slots * rows.bytes())?.times(2.0)
            }
        };
        (bench.sampler(repeats, ours)?, limit)
    };
    let timing =
        bench.measure_together(case.name(), ours, Some(&mut limit), || rank.start_together())?;
    drop(limit);

    // A step that has failed is quick.
    one_round.iter_mut().chain([&mut exchange]).try_for_each(|it| it.synchronize(stream))?;
    match exchange.rounds() {
        rounds if rounds == case.rounds => Ok(timing),
        rounds => {
            Err(Failure::other(format!("`{}` took {}", timing.name, counted(rounds, "round"))))
        }
    }
}
