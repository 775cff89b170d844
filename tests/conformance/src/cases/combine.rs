//! Summing each token's rows.

use fastrand::Rng;
use moeity_core::limits::{MAX_EXPERTS, MAX_TOP_K};
use moeity_core::{DType, Spec};
use proptest::option::weighted;
use proptest::prelude::*;

use super::permute::WIDTHS;
use crate::calls::{Call, Optional};
use crate::context::{Checked, Context, each, expect};
use crate::job::{Job, Placement, Role};
use crate::strategies::{self as any, chance, fields, one_of};
use crate::tensor::Tensor;
use crate::values::{FLOATS, Holes, IDS, Skew, Values, WORDS, expert_map, pick};

#[derive(Clone, Debug)]
pub struct Combining {
    pub spec: Spec,
    pub tokens: usize,
    pub hidden: usize,
    pub rows: (DType, Values),
    pub weights: Values,
    pub indices: Indices,
    pub extras: Extras,
    pub output: DType,
    pub placement: Placement,
    pub status: bool,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Indices {
    ids: Holes,
    map: Holes,
    /// `None` if the rows are by slot.
    positions: Option<Holes>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Extras {
    weights_applied: bool,
    identity: Option<DType>,
    /// The types of the shared expert's rows and of its gate.
    shared: Option<(DType, Option<DType>)>,
}

impl Combining {
    pub fn new(top_k: usize, tokens: usize, hidden: usize, seed: u64) -> Self {
        Self {
            spec: Spec::new(MAX_TOP_K, top_k),
            tokens,
            hidden,
            rows: (DType::BF16, Values::Normal),
            weights: Values::Normal,
            indices: Indices { ids: Holes::None, map: Holes::None, positions: Some(Holes::None) },
            extras: Extras::default(),
            output: DType::BF16,
            placement: Placement::Dense,
            status: true,
            seed,
        }
    }

    /// Adds identity experts and a gated shared expert.
    pub fn with_every_term(self) -> Self {
        let shared = Some((DType::F16, Some(DType::F32)));
        let extras = Extras { shared, ..self.extras };
        Self { spec: self.spec.identity_experts(self.spec.experts), extras, ..self }
    }

    pub fn job(&self) -> Job {
        let rng = &mut Rng::with_seed(self.seed);
        let &Self { spec, tokens, hidden, rows: (dtype, values), indices, extras, .. } = self;
        let slots = |dtype| (dtype, tokens, spec.ids_per_token());
        // Positions may repeat here, so a layout may have fewer rows than there are slots.
        let rows = tokens * spec.ids_per_token();
        let rows = if indices.positions.is_some() { rng.usize(rows / 2..rows + 4) } else { rows };
        let (id_type, word) = (pick(rng, IDS), pick(rng, WORDS));
        let experts = spec.computed_experts();
        let ids =
            Skew::Uniform.ids(rng, slots(id_type), experts + spec.identity_experts, indices.ids);
        let positions = indices
            .positions
            .map(|holes| holes.tensor(rng, slots(word), rows, |rng| rng.usize(..rows)));
        let map = spec.local_experts.map(|local| expert_map(rng, experts, local, indices.map));
        let needs_identity = spec.identity_experts > 0 && spec.local_experts.is_none();
        let identity = extras.identity.or(needs_identity.then_some(dtype));
        let gate = extras.shared.and_then(|shared| shared.1);
        let gate = gate.map(|dtype| self.weights.tensor(rng, (dtype, 1, tokens)));
        let mut per_token = |dtype| values.tensor(rng, (dtype, tokens, hidden));
        let (identity, shared) =
            (identity.map(&mut per_token), extras.shared.map(|s| per_token(s.0)));
        Job::new(spec, Call::Combine { weights_applied: extras.weights_applied })
            .placed(self.placement)
            .with_status(self.status)
            .input_rows("rows", values.tensor(rng, (dtype, rows, hidden)))
            .input("ids", ids)
            .input("weights", self.weights.tensor(rng, slots(DType::F32)))
            .input_if("positions", positions)
            .input_if("expert_map", map)
            .with(identity, |job, rows| job.input_rows("identity_input", rows))
            .with(shared, |job, rows| job.input_rows("shared", rows))
            .input_if("shared_gate", gate)
            .output_rows("output", (self.output, tokens, hidden), Role::Computed)
    }

    fn check(&self, context: &Context) -> Checked {
        context.agree(&self.job()).map(drop)
    }
}

pub fn random(context: &Context) -> Checked {
    let specs = (any::mapped(any::spec(MAX_EXPERTS, MAX_TOP_K)), chance(0.15))
        .prop_map(|(spec, on_input)| if on_input { spec.weight_on_input() } else { spec });
    let holes = || prop_oneof![Just(Holes::None), one_of(Holes::ALL)];
    let values = || prop_oneof![Just(Values::Normal), one_of(Values::ALL)];
    let combinings = fields!(Combining {
        spec: specs,
        tokens: any::size(0, 300),
        hidden: any::hidden(),
        rows: (one_of(FLOATS), values()),
        weights: values(),
        indices: fields!(Indices {
            ids: holes(),
            map: holes(),
            positions: weighted(0.65, holes())
        }),
        extras: fields!(Extras {
            weights_applied: chance(0.2),
            identity: weighted(0.5, one_of(FLOATS)),
            shared: weighted(0.4, (one_of(FLOATS), weighted(0.5, one_of(FLOATS)))),
        }),
        output: one_of(FLOATS),
        placement: any::placement(),
        status: chance(0.9),
        seed: any::seed(),
    });
    let combinings = combinings.prop_map(|combining| {
        let slots = combining.spec.ids_per_token();
        let hidden = any::within(combining.hidden, slots, 300_000);
        let tokens = any::within(combining.tokens, slots * (hidden + 64), 100_000);
        Combining { tokens, hidden, ..combining }
    });
    context.random(combinings, |combining| combining.check(context))
}

pub fn widths(context: &Context) -> Checked {
    let combinings = WIDTHS.into_iter().enumerate().flat_map(|(i, hidden)| {
        [0, 1, 2].map(|input| Combining {
            rows: (FLOATS[input], Values::Normal),
            output: FLOATS[(input + i) % 3],
            extras: Extras { shared: Some((FLOATS[i / 3 % 3], None)), ..Extras::default() },
            placement: [Placement::Dense, Placement::Padded][i % 2],
            ..Combining::new(2, 2, hidden, context.seed)
        })
    });
    each(combinings, |combining| combining.check(context))
}

/// Enough for many blocks, or several threads.
pub fn many_rows(context: &Context) -> Checked {
    let indices =
        Indices { ids: Holes::Skipped, map: Holes::None, positions: Some(Holes::RareFault) };
    let shapes = [(8, 201, 2056, Placement::Dense), (2, 1500, 250, Placement::Odd)];
    let combinings = shapes.map(|(top_k, tokens, hidden, placement)| Combining {
        indices,
        placement,
        ..Combining::new(top_k, tokens, hidden, context.seed)
    });
    each(combinings, |combining| combining.check(context))
}

/// The one rounding at the end, on and around the midpoint after every 16-bit value.
pub fn rounding(context: &Context) -> Checked {
    each([DType::BF16, DType::F16], |&output| {
        let codes = Tensor::from_integers((output, 1, 1 << 16), |_, bits| bits as i64).floats();
        let rows = Tensor::from_floats((DType::F32, 3, codes.len()), |row, code| {
            let (value, before) = (codes[code], codes[code.saturating_sub(1)]);
            let middle = match codes.get(code + 1) {
                Some(&next) if next.is_finite() => value + (next - value) / 2.0,
                _ => value + (value - before) / 2.0,
            };
            [middle.next_down(), middle, middle.next_up()][row]
        });
        let mut combining = Combining { output, ..Combining::new(1, 3, codes.len(), context.seed) };
        (combining.indices.positions, combining.extras.weights_applied) = (None, true);
        let outcome = context.agree(&combining.job().input_rows("rows", rows))?;
        // Midway between the codes of 1 and of its two successors, the even code wins.
        let one = codes.iter().position(|&value| value == 1.0).unwrap_or(0);
        let rounded = |code| outcome.get("output").float(codes.len() + code);
        expect("two ties", [rounded(one), rounded(one + 1)], [1.0, codes[one + 2]])
    })
}
