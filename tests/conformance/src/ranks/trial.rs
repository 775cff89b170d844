//! One rank's part in one step. Its "experts" only copy: what arrived into a snapshot, and the
//! oracle's outputs into place. So a trial can be captured, and is checked afterwards.

use std::sync::Arc;

use moeity_core::{
    Buffer, CombineInto, Dispatch, Exchange, Graph, Result, Round, Shape, Shared, Status, Step,
    Stream, View,
};

use super::oracle::Expected;
use super::picture::{Picture, transposed};
use super::{Batch, Form, Layers, Setup};
use crate::calls::Optional;
use crate::context::{Checked, ensure, expect};
use crate::job::{UNWRITTEN, same};
use crate::tensor::Tensor;

/// A matrix in the backend's memory.
struct Held(Buffer, Shape);

impl Held {
    fn new(stream: &Stream, shape: Shape) -> Result<Self> {
        let mut buffer = Buffer::new(stream, shape.1 * shape.2 * shape.0.size())?;
        buffer.fill(UNWRITTEN)?;
        Ok(Self(buffer, shape))
    }

    fn view(&self) -> Result<View<'_>> {
        self.0.view(self.1.0, self.1.1, self.1.2)
    }

    fn view_mut(&mut self) -> Result<moeity_core::ViewMut<'_>> {
        self.0.view_mut(self.1.0, self.1.1, self.1.2)
    }

    fn write(&mut self, tensor: &Tensor) -> Result<()> {
        self.0.stream().clone().write(self.view_mut()?, &tensor.bytes)
    }

    fn read(&self) -> Result<Tensor> {
        Ok(Tensor { bytes: self.0.to_vec()?, ..Tensor::filled(self.1, 0) })
    }
}

/// The arguments of a dispatch.
pub struct Inputs {
    rows: Held,
    scales: Option<Held>,
    ids: Held,
    weights: Held,
    status: Status,
    may_wait: bool,
    /// The rank's tables, and the number of the step.
    pub layers: (Arc<Layers>, usize),
}

impl Inputs {
    pub fn dispatch(&self) -> Result<Dispatch<'_>> {
        let (rows, scales) = self.payload()?;
        let dispatch =
            Dispatch::new(rows, self.ids.view()?, self.weights.view()?).status(&self.status);
        let dispatch = self.layers.0.name(self.layers.1, dispatch);
        Ok(if self.may_wait { dispatch } else { dispatch.without_host_wait() }
            .with(scales, Dispatch::scales))
    }

    pub fn payload(&self) -> Result<(View<'_>, Option<View<'_>>)> {
        Ok((self.rows.view()?, self.scales.as_ref().map(Held::view).transpose()?))
    }
}

/// For one round: each array as it must arrive and as it did, the live rows, and the outputs.
type Snapshot = (Vec<(&'static str, Tensor, Held)>, Vec<usize>, Held);

/// Everything after the dispatch.
pub struct Rest {
    stream: Stream,
    setup: Setup,
    snapshots: Vec<Snapshot>,
    rounds_run: usize,
    identity: Held,
    shared: Held,
    output: Held,
}

pub struct Trial {
    /// First, so that it is dropped before what it uses.
    graph: Option<Graph>,
    pub inputs: Inputs,
    pub rest: Rest,
    batch: Batch,
    expected: Expected,
}

impl Trial {
    pub(super) fn new(
        stream: &Stream,
        setup: &Setup,
        batch: &Batch,
        expected: &Expected,
        may_wait: bool,
    ) -> Result<Self> {
        let like = |tensor: &Tensor| Held::new(stream, tensor.shape());
        let mut snapshots = Vec::new();
        for round in 0..expected.rounds.len().max(setup.max_rounds.unwrap_or(0)) {
            let rows = expected.rounds.get(round).map_or(&[][..], Vec::as_slice);
            let Picture { arrays, live, outputs } = Picture::of(setup, expected.rank, rows)?;
            let mut answers = like(&outputs)?;
            answers.write(&outputs)?;
            let arrays = arrays
                .into_iter()
                .map(|(name, tensor)| like(&tensor).map(|held| (name, tensor, held)));
            snapshots.push((arrays.collect::<Result<_>>()?, live, answers));
        }
        Ok(Self {
            graph: None,
            inputs: Inputs {
                rows: like(&batch.rows)?,
                scales: batch.scales.as_ref().map(like).transpose()?,
                ids: like(&batch.ids)?,
                weights: like(&batch.weights)?,
                status: Status::new(stream)?,
                may_wait,
                layers: Default::default(),
            },
            rest: Rest {
                stream: stream.clone(),
                setup: *setup,
                snapshots,
                rounds_run: 0,
                identity: like(&batch.identity)?,
                shared: like(&batch.shared)?,
                output: like(&batch.shared)?,
            },
            batch: batch.clone(),
            expected: expected.clone(),
        })
    }

    pub(super) fn upload(&mut self) -> Result<()> {
        let Self { inputs, rest, batch, .. } = self;
        inputs
            .scales
            .iter_mut()
            .zip(&batch.scales)
            .try_for_each(|(held, scales)| held.write(scales))?;
        inputs.rows.write(&batch.rows)?;
        inputs.ids.write(&batch.ids)?;
        inputs.weights.write(&batch.weights)?;
        rest.identity.write(&batch.identity)?;
        rest.shared.write(&batch.shared)
    }

    /// # Safety
    ///
    /// The exchange outlives the run, and nothing else uses it meanwhile.
    pub(super) unsafe fn capture(&mut self, exchange: &mut Exchange) -> Result<()> {
        let stream = self.rest.stream.clone();
        // SAFETY: the caller's promise, and the rest is the trial's own.
        self.graph = Some(unsafe { stream.capture(|| self.run(exchange, &mut || ())) }?);
        Ok(())
    }

    pub fn never_wait(&mut self) {
        self.inputs.may_wait = false;
    }

    /// `dawdle` is called before each move.
    pub fn run(&mut self, exchange: &mut Exchange, dawdle: &mut dyn FnMut()) -> Result<()> {
        dawdle();
        if let Some(graph) = &mut self.graph {
            return graph.replay();
        }
        let stream = self.rest.stream.clone();
        let mut step = exchange.dispatch(&stream, self.inputs.dispatch()?)?;
        self.rest.serve(&mut step, dawdle)?;
        dawdle();
        step.combine(self.rest.sum()?).map(drop)
    }

    pub fn output(&self) -> Result<Tensor> {
        self.rest.output.read()
    }

    pub fn verify(&mut self) -> Checked {
        let (rounds, needed) = (self.rest.rounds_run, self.expected.rounds.len());
        ensure!(
            rounds == needed || rounds > needed && !self.inputs.may_wait,
            "{rounds} rounds, not {needed}"
        );
        for (round, (arrays, live, _)) in self.rest.snapshots[..rounds].iter().enumerate() {
            for (name, expected, held) in arrays {
                let (mut found, mut expected) = (held.read()?, expected.clone());
                if let "rows" | "scales" = *name {
                    // Padding holds anything.
                    let is_transposed =
                        *name == "scales" && self.rest.setup.has_column_major_scales();
                    [found, expected] = [found, expected].map(|all| {
                        if is_transposed { transposed(&all) } else { all }
                            .select(live.iter().copied())
                    });
                }
                same(&format!("{name} of round {round}"), &found, &expected, "the contract")?;
            }
        }
        same("output", &self.output()?, &self.expected.output, "one device")?;
        expect("faults", self.inputs.status.take()?, self.expected.faults)
    }
}

impl Rest {
    /// Takes and answers every round.
    pub fn serve(&mut self, step: &mut Step<'_>, dawdle: &mut dyn FnMut()) -> Result<()> {
        self.rounds_run = 0;
        while let Some(mut round) = step.next_round()? {
            self.answer(&mut round)?;
            dawdle();
            round.send_back()?;
            self.rounds_run += 1;
        }
        Ok(())
    }

    pub fn sum(&mut self) -> Result<CombineInto<'_>> {
        let into = CombineInto::new(self.output.view_mut()?).identity_input(self.identity.view()?);
        Ok(into.shared(Shared::new(self.shared.view()?)))
    }

    fn answer(&mut self, round: &mut Round<'_, '_>) -> Result<()> {
        let extra =
            || moeity_core::Error::Experts("there are more rounds than the contract's".into());
        let ((arrays, _, answers), stream) =
            (self.snapshots.get_mut(self.rounds_run).ok_or_else(extra)?, &self.stream);
        let mut keep = |views: &[Option<View<'_>>]| {
            let mut pairs = views.iter().flatten().zip(&mut *arrays);
            pairs.try_for_each(|(view, (_, _, held))| stream.copy(*view, held.view_mut()?))
        };
        if self.setup.form == Form::ByToken {
            let mut batch = round.tokens()?;
            keep(&[
                Some(batch.input()),
                batch.scales(),
                Some(batch.count()),
                Some(batch.ids()),
                Some(batch.weights()),
            ])?;
            return stream.copy(answers.view()?, batch.output());
        }
        let mut batch = round.batch()?;
        let index = batch.index();
        keep(&[
            Some(batch.input()),
            batch.scales(),
            Some(index.counts),
            index.row_experts,
            index.row_weights,
            Some(index.offsets),
            index.indices,
            index.total,
            index.block_experts,
        ])?;
        stream.copy(answers.view()?, batch.output())
    }
}
