//! What every rank must receive and end up with, straight from the contract.

use moeity_core::{
    Arrangement, Combine, DType, Faults, Moe, Permute, Result, ScaleLayout, Shared, Spec, View,
    ViewMut,
};

use super::{Batch, Form, Payload, Setup};
use crate::context::{Checked, Context};
use crate::tensor::Tensor;

pub struct Step {
    pub rounds: usize,
    pub peak: usize,
    pub ranks: Vec<Expected>,
}

#[derive(Clone)]
pub struct Expected {
    pub rank: usize,
    pub rounds: Vec<Vec<Row>>,
    pub output: Tensor,
    pub faults: Faults,
}

/// A row that a rank receives.
#[derive(Clone)]
pub struct Row {
    pub local_expert: usize,
    pub payload: Tensor,
    pub scales: Option<Tensor>,
    /// The row's weight; by token, each slot's local id and weight.
    pub slots: Vec<(i64, f32)>,
    pub output: Tensor,
}

/// Source rank, token and slot.
type Origin = (usize, usize, usize);

fn view(tensor: &Tensor) -> Result<View<'_>> {
    View::from_bytes(&tensor.bytes, tensor.dtype, tensor.rows, tensor.cols)
}

fn view_mut(tensor: &mut Tensor) -> Result<ViewMut<'_>> {
    ViewMut::from_bytes(&mut tensor.bytes, tensor.dtype, tensor.rows, tensor.cols)
}

pub fn expect(context: &Context, setup: &Setup, step: usize, batches: &[Batch]) -> Checked<Step> {
    let (slots, is_by_token) = (setup.spec.ids_per_token(), setup.form == Form::ByToken);
    let placed = setup.slots(step, batches)?;
    let id = |(source, token, slot): Origin| placed[source][token * slots + slot];
    let weight =
        |(source, token, slot): Origin| batches[source].weights.float(token * slots + slot);
    let capacity = setup.exchange().size()?.capacity;
    // Each assignment's rank and round.
    let mut trips: Vec<_> = batches.iter().map(|batch| vec![None; batch.ids.len()]).collect();
    let (mut received, mut peak) = (Vec::new(), 0);
    for rank in 0..setup.ranks {
        let experts = setup.experts_of(rank);
        let local =
            |origin| id(origin).filter(|id| experts.contains(id)).map(|id| id - experts.start);
        let all = (0..setup.ranks).flat_map(|source| {
            (0..batches[source].ids.len()).map(move |i| (source, i / slots, i % slots))
        });
        let mut origins: Vec<Origin> = all.filter(|&origin| local(origin).is_some()).collect();
        if is_by_token {
            origins.dedup_by_key(|origin| (origin.0, origin.1));
        } else {
            origins.sort_by_key(|&origin| id(origin));
        }

        let (mut rounds, mut taken) = (Vec::<Vec<Row>>::new(), vec![0; experts.len()]);
        for (index, &origin @ (source, token, slot)) in origins.iter().enumerate() {
            let local_expert = local(origin).filter(|_| !is_by_token).unwrap_or(0);
            let (number, room) = match setup.layout.arrangement {
                Arrangement::Masked(max_rows) => (taken[local_expert], max_rows),
                Arrangement::Blocks(_) => (index, capacity),
            };
            taken[local_expert] += 1;
            peak = peak.max(number + 1);
            trips[source][token * slots + slot] = Some((rank, number / room));
            let ours = |slot| {
                local((source, token, slot))
                    .map_or((-1, 0.0), |id| (id as i64, weight((source, token, slot))))
            };
            let factor = (setup.spec.weight_on_input && !is_by_token).then(|| weight(origin));
            let (payload, scales) = payload(context, setup, &batches[source], token, factor)?;
            rounds.resize_with(rounds.len().max(number / room + 1), Vec::new);
            rounds[number / room].push(Row {
                local_expert,
                payload,
                scales,
                slots: if is_by_token { (0..slots).map(ours).collect() } else { vec![ours(slot)] },
                output: batches[source].outputs.select([token * slots + slot]),
            });
        }
        received.push(rounds);
    }

    let rounds = received.iter().map(Vec::len).max().unwrap_or(0).max(1);
    let limit = (setup.spec.computed_experts() + setup.spec.identity_experts) as i64;
    let mut ranks = Vec::new();
    for ((batch, trips), mut theirs) in batches.iter().zip(trips).zip(received) {
        theirs.resize_with(rounds, Vec::new);
        let is_sound = batch.ids.integers().iter().all(|id| (-1..limit).contains(id));
        ranks.push(Expected {
            rank: ranks.len(),
            rounds: theirs,
            output: combined(context, setup, batch, &trips)?,
            faults: if is_sound { Faults::NONE } else { Faults::BAD_ID },
        });
    }
    Ok(Step { rounds, peak, ranks })
}

/// A token as its expert gets it: what a permute on one device makes of it.
fn payload(
    context: &Context,
    setup: &Setup,
    batch: &Batch,
    token: usize,
    weight: Option<f32>,
) -> Result<(Tensor, Option<Tensor>)> {
    let (input, stream) = (batch.rows.select([token]), &context.reference.stream);
    if weight.is_none() && !matches!(setup.payload, Payload::Quantized(..)) {
        return Ok((input, batch.scales.as_ref().map(|scales| scales.select([token]))));
    }
    let (dtype, layout) = match setup.payload {
        Payload::Quantized(dtype, scales) if scales.is_ue8m0() => {
            (dtype, Some(ScaleLayout::Ue8m0RowMajor))
        }
        Payload::Quantized(dtype, _) => (dtype, Some(ScaleLayout::RowMajor)),
        _ => (input.dtype, None),
    };
    let (mut output, weights) =
        (Tensor::filled((dtype, 1, input.cols), 0), [weight.unwrap_or(1.0)]);
    let mut scales = layout.map(|layout| Tensor::filled(layout.shape(1, input.cols), 0));
    let mut permute = Permute::new(view(&input)?, View::vector(&[0_i32]), view_mut(&mut output)?)
        .weights(View::vector(&weights));
    if let Some((scales, layout)) = scales.as_mut().zip(layout) {
        permute = permute.quantize(view_mut(scales)?, layout);
    }
    Moe::plan(stream.backend(), &Spec::new(1, 1).weight_on_input())?.permute(stream, permute)?;
    Ok((output, scales))
}

/// The reference's combine on one device, over the outputs or over their partial sums.
fn combined(
    context: &Context,
    setup: &Setup,
    batch: &Batch,
    trips: &[Option<(usize, usize)>],
) -> Result<Tensor> {
    let (stream, slots, hidden) =
        (&context.reference.stream, setup.spec.ids_per_token(), setup.hidden);
    let is_weighed = setup.weights_applied || setup.spec.weight_on_input;
    let mut rows = batch.outputs.clone();
    let mut positions: Vec<i64> = (0..trips.len() as i64).collect();
    if setup.form != Form::Exact {
        let is_routed =
            |&i: &usize| (0..setup.spec.computed_experts() as i64).contains(&batch.ids.integer(i));
        positions.fill(-1);
        for token in 0..batch.ids.rows {
            let indices = token * slots..(token + 1) * slots;
            let mut parts: Vec<_> = trips[indices.clone()].iter().flatten().collect();
            parts.sort();
            parts.dedup();
            for (&part, place) in parts.into_iter().zip(indices.clone().filter(is_routed)) {
                let members: Vec<_> = indices.clone().filter(|&i| trips[i] == Some(part)).collect();
                positions[place] = members[0] as i64;
                if setup.form == Form::PreReduced {
                    let sum = Tensor::from_floats((setup.dtype, 1, hidden), |_, col| {
                        members.iter().fold(0.0, |sum, &i| {
                            let weight = if is_weighed { 1.0 } else { batch.weights.float(i) };
                            weight.mul_add(batch.outputs.float(i * hidden + col), sum)
                        })
                    });
                    rows.bytes[members[0] * sum.bytes.len()..][..sum.bytes.len()]
                        .copy_from_slice(&sum.bytes);
                }
            }
        }
    }
    let positions =
        Tensor::from_integers((DType::I32, batch.ids.rows, slots), |t, s| positions[t * slots + s]);
    let mut output = Tensor::filled(batch.shared.shape(), 0);
    let combine = Combine::permuted(
        view(&rows)?,
        view(&positions)?,
        view(&batch.ids)?,
        view(&batch.weights)?,
        view_mut(&mut output)?,
    )
    .identity_input(view(&batch.identity)?)
    .shared(Shared::new(view(&batch.shared)?));
    let combine =
        if is_weighed || setup.form != Form::Exact { combine.weights_applied() } else { combine };
    Moe::plan(stream.backend(), &setup.spec)?.combine(stream, combine)?;
    Ok(output)
}
