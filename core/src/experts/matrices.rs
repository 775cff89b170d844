//! An expert's matrices, and the table that backends read of all experts'.

use super::weight::Outputs;
use super::{MlpSpec, Precision, Weight};
use crate::limits::{MAX_EXPERTS, MAX_HIDDEN, MAX_SHARED_EXPERTS, at_most, hidden_size, positive};
use crate::ops::{MlpEntry, MlpShape, WeightEntry, WeightKind};
use crate::{DType, Error, Result, Stream, View};

/// One expert's matrices, as checkpoints store them.
///
/// Each has its own [format](crate::WeightFormat), but those in floats have one type.
#[derive(Clone, Copy, Debug)]
pub struct MlpWeights<'w> {
    gate: Gate<'w>,
    /// It also holds the gate's rows, if those are not apart.
    up: Weight<'w>,
    down: Weight<'w>,
}

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "it is the usual one")]
enum Gate<'w> {
    Apart(Weight<'w>),
    FirstHalf,
    EvenRows,
    Absent,
}

impl<'w> MlpWeights<'w> {
    /// `gate` and `up` are `[intermediate, hidden]`, and `down` is `[hidden, intermediate]`, all of
    /// f32, f16 or bf16.
    pub fn new(gate: View<'w>, up: View<'w>, down: View<'w>) -> Self {
        Self::gated(Weight::float(gate), Weight::float(up), Weight::float(down))
    }

    /// Like [`Self::new`], in any formats.
    pub fn gated(gate: Weight<'w>, up: Weight<'w>, down: Weight<'w>) -> Self {
        Self { gate: Gate::Apart(gate), up, down }
    }

    /// An expert whose gate and up projections are one matrix. The first half of its outputs are the
    /// gate's, as in transformers' `gate_up_proj`.
    pub fn concatenated(gate_up: Weight<'w>, down: Weight<'w>) -> Self {
        Self { gate: Gate::FirstHalf, up: gate_up, down }
    }

    /// Like [`Self::concatenated`], but the even outputs are the gate's, as in gpt-oss.
    pub fn interleaved(gate_up: Weight<'w>, down: Weight<'w>) -> Self {
        Self { gate: Gate::EvenRows, up: gate_up, down }
    }

    /// An expert with no gate, as in Nemotron.
    pub fn ungated(up: Weight<'w>, down: Weight<'w>) -> Self {
        Self { gate: Gate::Absent, up, down }
    }

    /// Splits the stacked weights of E `experts` into each expert's own, without copying.
    ///
    /// Pass each `[E, N, K]` tensor of values or scales as a view of `[E·N, K]`, and the biases as `[E, N]`.
    pub fn unstack(&self, experts: usize) -> Result<Vec<Self>> {
        at_most("the number of experts", experts, MAX_EXPERTS + MAX_SHARED_EXPERTS)?;
        let expert = |index| {
            let gate = match self.gate {
                Gate::Apart(gate) => Gate::Apart(gate.part("gate", index, experts)?),
                other => other,
            };
            let up = self.up.part(self.up_name(), index, experts)?;
            Ok(Self { gate, up, down: self.down.part("down", index, experts)? })
        };
        (0..experts).map(expert).collect()
    }

    fn up_name(&self) -> &'static str {
        if matches!(self.gate, Gate::FirstHalf | Gate::EvenRows) { "gate_up" } else { "up" }
    }

    /// The gate if there is one, up and down.
    fn projections(&self) -> [Option<(&'static str, &Weight<'w>, Outputs)>; 3] {
        let of_up = |outputs| Some((self.up_name(), &self.up, outputs));
        let [gate, up] = match &self.gate {
            Gate::Apart(gate) => [Some(("gate", gate, Outputs::All)), of_up(Outputs::All)],
            Gate::FirstHalf => [0, 1].map(Outputs::Half).map(of_up),
            Gate::EvenRows => [0, 1].map(Outputs::Alternate).map(of_up),
            Gate::Absent => [None, of_up(Outputs::All)],
        };
        [gate, up, Some(("down", &self.down, Outputs::All))]
    }

    /// The intermediate size and the hidden size, by the first matrix.
    fn sizes(&self) -> Result<[usize; 2]> {
        let [gate, up, _] = self.projections();
        let (name, weight, outputs) = gate.or(up).expect("every expert has an up projection");
        let [rows, hidden] = weight.shape(name)?;
        let intermediate = if let Outputs::All = outputs { rows } else { rows.div_ceil(2) };
        hidden_size(hidden)?;
        positive("intermediate size", intermediate)?;
        at_most("the intermediate size", intermediate, MAX_HIDDEN)?;
        Ok([intermediate, hidden])
    }

    fn float_type(&self) -> Option<DType> {
        self.projections().into_iter().flatten().find_map(|it| it.1.format().float_type())
    }

    /// `like` is the first expert.
    fn locate(&self, stream: &Stream, like: &Self) -> Result<([Option<WeightKind>; 3], MlpEntry)> {
        let [intermediate, hidden] = like.sizes()?;
        let shapes = [[intermediate, hidden], [intermediate, hidden], [hidden, intermediate]];
        let (mut kinds, mut entry) = ([None; 3], [WeightEntry::default(); 3]);
        for (index, projection) in self.projections().into_iter().enumerate() {
            let Some((argument, weight, outputs)) = projection else { continue };
            let (kind, place) = weight.locate(stream, argument, outputs, shapes[index])?;
            if let (Some(found), Some(expected)) = (kind.format.float_type(), like.float_type())
                && found != expected
            {
                return Err(Error::DType { argument, found, expected: expected.to_string() });
            }
            (kinds[index], entry[index]) = (Some(kind), place);
        }
        Ok((kinds, entry))
    }
}

/// Checks `experts`, and describes them for a backend. There is no shape if there is no expert.
pub(super) fn table(
    stream: &Stream,
    experts: &[MlpWeights<'_>],
    spec: MlpSpec,
) -> Result<(Option<MlpShape>, Vec<MlpEntry>)> {
    at_most("the number of experts", experts.len(), MAX_EXPERTS + MAX_SHARED_EXPERTS)?;
    spec.activation.validate()?;
    let Some(first) = experts.first() else { return Ok((None, Vec::new())) };
    let (kinds, _) = first.locate(stream, first)?;
    let entry = |(index, expert): (usize, &MlpWeights<'_>)| match expert.locate(stream, first)? {
        (theirs, entry) if theirs == kinds => Ok(entry),
        _ => {
            let reason =
                format!("must all be stored alike, but number {index} is not as the first");
            Err(Error::invalid("experts", reason))
        }
    };
    let entries = experts.iter().enumerate().map(entry).collect::<Result<_>>()?;

    let ([gate, Some(up), Some(down)], [intermediate, hidden]) = (kinds, first.sizes()?) else {
        unreachable!("every expert has an up and a down projection")
    };
    let sixteen_bits = match (first.float_type(), spec.precision) {
        (Some(DType::F16), _) | (None | Some(DType::F32), Precision::F16) => Precision::F16,
        _ => Precision::BF16,
    };
    let precision = |kind: WeightKind| match spec.precision {
        Precision::F32 => Precision::F32,
        Precision::Int8 if kind.format.takes_int8() => Precision::Int8,
        _ => sixteen_bits,
    };
    let shape = MlpShape {
        experts: experts.len(),
        hidden,
        intermediate,
        activation: spec.activation,
        gate: gate.map(|gate| (gate, precision(gate))),
        up: (up, precision(up)),
        down: (down, precision(down)),
    };
    Ok((Some(shape), entries))
}
