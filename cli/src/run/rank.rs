//! One rank's share of a run.

use std::ops::Range;
use std::time::{Duration, Instant};

use moeity::{
    Backend, Buffer, ExchangeSpec, Forward, Layer, Layout, PassKind, Precision, Projection,
    RecorderSpec, RouteInput, Status, Stream,
};
use moeity_core::ops::Split;
use moeity_formats::Tensor;
use twox_hash::XxHash3_128;

use super::Answer;
use super::balance::{BalanceArgs, Balancer};
use super::outcome::{Figures, Outcome};
use super::slots::{self, Slot};
use super::stopwatch::{STAGES, Stopwatch};
use super::trace::{self, Tracing};
use super::workload::{Gate, Workload};
use crate::backend::Device;
use crate::failure::Result;
use crate::ranks::Rank;
use crate::transfer::{Resident, download};

/// How the layer is run.
pub struct Schedule {
    pub steps: u64,
    pub pre_reduced: bool,
    pub balance: BalanceArgs,
    pub tracing: Tracing,
}

/// The whole layer on one device, once.
pub fn alone(backend: &Backend, workload: &Workload) -> Result<Answer> {
    let once = Schedule {
        steps: 1,
        pre_reduced: false,
        balance: BalanceArgs::default(),
        tracing: Tracing::Nobody,
    };
    Ok(on_one_device(&backend.stream()?, workload, &once)?.answer)
}

fn on_one_device(stream: &Stream, workload: &Workload, schedule: &Schedule) -> Result<Outcome> {
    let (hidden, spec) = (&workload.hidden, &workload.spec);
    let layer = Layer::local(
        stream,
        spec,
        Layout::sorted(),
        (hidden.dtype(), hidden.rows(), hidden.cols()),
    )?;
    let balancer = Balancer::new(stream, RecorderSpec::new(spec, 1), schedule.steps, None)?;
    let share = Share {
        stream,
        workload,
        schedule,
        tokens: 0..hidden.rows(),
        experts: (0..spec.experts).collect(),
    };
    share.run(layer, balancer, None)
}

pub fn run(mut rank: Rank<'_>, workload: &Workload, schedule: &Schedule) -> Result<Outcome> {
    let stream = &rank.backend.stream()?;
    let placement = schedule.balance.placement(workload, rank.count)?;
    if rank.is_alone() && !schedule.pre_reduced && placement.is_none() {
        return on_one_device(stream, workload, schedule);
    }
    let (hidden, tokens) = (&workload.hidden, Split::new(workload.tokens(), rank.count));
    let spec = ExchangeSpec::new(
        &workload.spec,
        rank.count,
        tokens.of(0).len().max(1),
        hidden.cols(),
        hidden.dtype(),
    );
    let row = placement.as_ref().and_then(|placement| placement.layer(0));
    let spec = row.map(<[_]>::len).into_iter().fold(spec, ExchangeSpec::expert_slots);
    let exchange =
        rank.connect(stream, if schedule.pre_reduced { spec.pre_reduced() } else { spec })?;
    let experts = spec
        .experts_of(rank.index)
        .map(|slot| row.map_or(slot, |row| row[slot] as usize))
        .collect();
    let placed = placement.map(|placement| (placement, rank.index));
    let balancer =
        Balancer::new(stream, RecorderSpec::for_exchange(&exchange, 1), schedule.steps, placed)?;
    let share = Share { stream, workload, schedule, tokens: tokens.of(rank.index), experts };
    share.run(Layer::parallel(stream, exchange)?, balancer, Some(&mut rank))
}

struct Share<'a> {
    stream: &'a Stream,
    workload: &'a Workload,
    schedule: &'a Schedule,
    tokens: Range<usize>,
    /// The expert that each slot starts with.
    experts: Vec<usize>,
}

impl Share<'_> {
    fn run(
        self,
        mut layer: Layer,
        mut balancer: Balancer,
        mut rank: Option<&mut Rank<'_>>,
    ) -> Result<Outcome> {
        let (steps, patience) =
            (self.schedule.steps, rank.as_ref().and_then(|rank| rank.patience()));
        let (Self { stream, workload, .. }, backend) = (&self, self.stream.backend());
        let resident = |tensor: &Tensor| Resident::new(stream, tensor);
        let [routed_spec, shared_spec] = workload.mlp_specs();
        let input = resident(&workload.hidden.slice_rows(self.tokens.clone()))?;
        let source = match &workload.gate {
            Gate::Weights(weights) => resident(weights)?,
            Gate::Logits(logits) => resident(&logits.slice_rows(self.tokens.clone()))?,
        };
        let gate_bias = Resident::optional(stream, workload.gate_bias.as_ref())?;
        let bias = Resident::optional(stream, workload.selection_bias.as_ref())?;
        let shared_gate = Resident::optional(stream, workload.shared_gate.as_ref())?;
        let shared = workload.shared.as_ref().map(|it| Slot::new(stream, it)).transpose()?;
        let routed = self.experts.iter().map(|&id| Slot::new(stream, &workload.experts[id]));
        let mut slots = routed.collect::<Result<Vec<_>, _>>()?;

        let (input, source) = (input.view()?, source.view()?);
        let project = |weight| match routed_spec.precision {
            Precision::F32 => Projection::new(backend, weight),
            _ => Projection::new(backend, weight)?.on_matrix_cores(),
        };
        let gate =
            matches!(workload.gate, Gate::Weights(_)).then(|| project(source)).transpose()?;
        let gate_bias = gate_bias.as_ref().map(Resident::view).transpose()?;
        let gate = gate.map(|gate| gate_bias.into_iter().fold(gate, Projection::bias));
        let shared_gate = shared_gate.as_ref().map(|gate| project(gate.view()?)).transpose()?;
        let mut shared = shared
            .as_ref()
            .map(|slot| slots::mlp(stream, std::slice::from_ref(slot), shared_spec, input.rows()))
            .transpose()?;
        let mut routed = slots::mlp(stream, &slots, routed_spec, layer.max_rows()?)?;
        let shape = (input.dtype(), input.rows(), input.cols());
        let (mut memory, mut status) =
            (Buffer::new(stream, Buffer::bytes_for(&[shape]))?, Status::new(stream)?);
        let [mut output] = memory.split([shape])?;
        let tracing = self.schedule.tracing;
        let profiler = tracing.profiler(stream, workload, &mut layer, steps)?;
        rank.as_mut().map(|rank| rank.start_together()).transpose()?;

        let (mut times, mut hashes) = ([None::<Duration>; STAGES.len()], Vec::new());
        for step in 0..steps {
            let is_due = self
                .schedule
                .balance
                .rebalance_every
                .is_some_and(|every| step.is_multiple_of(every));
            if let Some(rank) = rank.as_mut().filter(|_| is_due && step > 0) {
                hashes.push(hash(&download(stream, output.as_view())?, self.tokens.start));
                drop(routed);
                balancer.rebalance(rank, stream, step, &workload.experts, &mut slots)?;
                routed = slots::mlp(stream, &slots, routed_spec, layer.max_rows()?)?;
                rank.start_together()?;
            }
            // The first step pages the weights in, so it counts only if it is the only one.
            if step == 1 {
                times = Default::default();
            }
            let mut clock = Stopwatch { stream, patience, last: Instant::now(), times: &mut times };
            let mut observer = |stage| clock.lap(stage);
            let forward = match &gate {
                Some(gate) => Forward::new(input, gate, output.reborrow()),
                None => Forward::with_logits(input, RouteInput::new(source), output.reborrow()),
            };
            let forward = bias
                .as_ref()
                .map(Resident::view)
                .transpose()?
                .into_iter()
                .fold(forward, Forward::bias);
            let forward = shared_gate
                .iter()
                .fold(shared.iter_mut().fold(forward, Forward::shared), Forward::shared_gate);
            let mut forward = balancer.name(forward).status(&status);
            // The stopwatch waits after each stage, which a trace would show.
            if tracing != Tracing::Command {
                forward = forward.observe(&mut observer);
            }
            if let Some(profiler) = &profiler {
                profiler.begin_step(stream, PassKind::Untagged)?;
                forward = forward.profile(profiler, workload.layer);
            }
            let done = layer.forward(stream, forward, &mut routed);
            let done = done.and(profiler.iter().try_for_each(|it| it.end_step(stream)));
            crate::ranks::settle(stream, &mut layer, done)?;
        }
        status.check()?;
        profiler.iter().try_for_each(|profiler| profiler.finish(stream))?;
        let ours = profiler.filter(|_| tracing == Tracing::Command);
        let trace = ours.map(|profiler| profiler.collect(stream)).transpose()?;

        let (ids, weights) = layer.routes()?;
        let answer = Answer {
            ids: download(stream, ids)?,
            weights: download(stream, weights)?,
            output: download(stream, output.as_view())?,
        };
        hashes.push(hash(&answer.output, self.tokens.start));
        let (exchange, micros) = (layer.exchange().map(|it| &*it), |time: Duration, steps| {
            time.as_secs_f64() * 1e6 / steps as f64
        });
        let size = exchange.map(|exchange| exchange.spec().size()).transpose()?;
        let waits = |exchange: &moeity::Exchange| {
            (0..exchange.spec().ranks())
                .map(|peer| micros(exchange.waited_for(peer), steps))
                .collect()
        };
        let stopped_us = times.map(|time| time.map(|time| micros(time, (steps - 1).max(1))));
        let figures = Figures {
            device: Device::of(backend),
            tokens: self.tokens.len(),
            experts: self.experts.len(),
            stage_us: trace.as_ref().map_or(stopped_us, trace::stage_us),
            waited_us: exchange.map_or(vec![0.0], waits),
            rounds: exchange.map_or(1, |exchange| exchange.rounds()),
            capacity: size.map(|size| size.capacity),
            high_water: exchange.map(|exchange| exchange.high_water()),
            recorded: balancer.recorded()?,
            rebalances: balancer.rebalances,
            hashes,
        };
        Ok(Outcome { answer, figures, trace })
    }
}

/// A sum over tokens, so that it does not depend on how ranks share them.
fn hash(output: &Tensor, first_token: usize) -> u64 {
    let of_row = |row: usize| {
        XxHash3_128::oneshot_with_seed(
            (first_token + row) as u64,
            output.slice_rows(row..row + 1).bytes(),
        ) as u64
    };
    (0..output.rows()).map(of_row).fold(0, u64::wrapping_add)
}
