//! Recording expert load. `docs/rebalancing.md` is the manual.

mod recording;
mod snapshot;
mod spec;

pub use recording::{Counts, Pass, PassKind, Recording, TokenRoutes};
pub use spec::RecorderSpec;

use crate::limits::at_most;
use crate::ops::record::{RecordCall, TOKEN_HEADER, state};
use crate::{Buffer, DType, Error, Result, Spec, Stream, ViewMut};

/// One rank's expert load, kept in the backend's memory by the kernels that count anyway.
///
/// Its switch and its cursors are there too, so a captured graph follows [`Self::start`],
/// [`Self::stop`] and [`Self::reset`]. It starts stopped.
#[derive(Debug)]
pub struct Recorder {
    spec: RecorderSpec,
    state: Buffer,
    totals: Buffer,
    ring: Buffer,
    labels: Buffer,
    tokens: Buffer,
    /// The totals that a rebalance has planned for already.
    used: Counts<u64>,
}

/// Where a call's rows are counted. [`Recorder::layer`] makes it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Record<'a> {
    recorder: &'a Recorder,
    layer: usize,
    kind: PassKind,
    continues: bool,
}

impl Recorder {
    /// Allocates [`RecorderSpec::bytes`] bytes, tied to `stream`.
    pub fn new(stream: &Stream, spec: &RecorderSpec) -> Result<Self> {
        let [state, totals, ring, labels, tokens] = spec.parts()?;
        let buffer = |bytes| Buffer::new(stream, bytes);
        let mut recorder = Self {
            spec: *spec,
            state: buffer(state)?,
            totals: buffer(totals)?,
            ring: buffer(ring)?,
            labels: buffer(labels)?,
            tokens: buffer(tokens)?,
            used: Counts::default(),
        };
        recorder.stop()?;
        recorder.reset()?;
        // The first use may be on an engine's stream, which does not wait for this one.
        stream.synchronize().map(|()| recorder)
    }

    /// Counts a call under `layer`.
    ///
    /// The call begins a new pass unless its layer is above the one that began the current pass.
    pub fn layer(&self, layer: usize) -> Record<'_> {
        Record { recorder: self, layer, kind: PassKind::Untagged, continues: false }
    }

    /// Queues turning it on. It adds to what it has, and the next call begins a pass.
    pub fn start(&mut self) -> Result<()> {
        self.set_words(state::FIRST_LAYER..state::FIRST_LAYER + 1, 0)?;
        self.set_words(state::IS_ON..state::IS_ON + 1, 1)
    }

    /// Queues turning it off. It keeps what it has.
    pub fn stop(&mut self) -> Result<()> {
        self.set_words(state::IS_ON..state::IS_ON + 1, 0)
    }

    /// Queues forgetting everything. It stays on or off.
    pub fn reset(&mut self) -> Result<()> {
        self.set_words(state::IS_ON + 1..state::WORDS, 0)?;
        self.used = Counts::default();
        self.totals.fill(0)?;
        self.labels.fill(0)
    }

    /// Waits for the stream, and copies all that has been recorded.
    pub fn snapshot(&mut self) -> Result<Recording> {
        let mut recording = self.snapshot_latest(usize::MAX)?;
        self.read_tokens(&mut recording).map(|()| recording)
    }

    /// The totals where they are, for an engine to reduce, scale or restore them: i64
    /// `[layers, experts]`, with a further column for each of the spec's expert slots. Since they
    /// may change, the next rebalance plans for all of them.
    pub fn totals(&mut self) -> Result<ViewMut<'_>> {
        self.used = Counts::default();
        self.totals.view_mut(DType::I64, self.spec.layers, self.spec.columns())
    }

    /// For `rebalance`: the totals at the last one, which are empty if there has been none.
    #[doc(hidden)]
    pub fn used_totals(&mut self) -> &mut Counts<u64> {
        &mut self.used
    }

    fn set_words(&mut self, words: std::ops::Range<usize>, byte: u8) -> Result<()> {
        let (stream, start) = (self.state.stream(), self.state.address.offset(8 * words.start));
        // SAFETY: the words are the state's, and the work is on its own stream.
        unsafe { stream.runtime().fill(stream.raw, start, byte, 8 * words.len()) }
    }
}

impl Record<'_> {
    /// Tags the pass, if this call begins one.
    pub fn kind(self, kind: PassKind) -> Self {
        Self { kind, ..self }
    }

    /// Adds to the current pass whatever the layer: for a further micro-batch or draft token.
    pub fn same_pass(self) -> Self {
        Self { continues: true, ..self }
    }

    /// Checks the recorder against a call of `model` that places experts in `slots`, if any.
    pub(crate) fn call(
        &self,
        stream: &Stream,
        model: &Spec,
        slots: Option<usize>,
    ) -> Result<RecordCall> {
        let (Self { recorder, layer, .. }, spec) = (*self, &self.recorder.spec);
        stream.admit("recorder", recorder.state.stream().place())?;
        at_most("the recorded layer", layer, spec.layers - 1)?;
        let shape =
            |it: &Spec| (it.computed_experts(), it.ids_per_token(), it.local_experts.is_some());
        if shape(&spec.model) != shape(model) {
            return Err(Error::invalid("recorder", "was made for another spec"));
        } else if spec.expert_slots != slots {
            let (ours, theirs) = (spec.expert_slots, slots);
            let reason =
                format!("has expert_slots {ours:?}, but the call's replicas have {theirs:?}");
            return Err(Error::invalid("recorder", reason));
        }
        let row = |table: &Buffer| table.address.offset(table.bytes() / spec.layers * layer);
        Ok(RecordCall {
            state: recorder.state.address,
            totals: row(&recorder.totals),
            ring: row(&recorder.ring),
            labels: row(&recorder.labels),
            tokens: recorder.tokens.address,
            passes: spec.passes,
            token_capacity: spec.tokens,
            experts: model.computed_experts(),
            columns: spec.columns(),
            layer,
            kind: self.kind as u32,
            continues: self.continues,
        })
    }

    /// Refuses a recorder that would put the rows down to other ranks.
    pub(crate) fn check_rank(&self, rank: usize, ranks: usize) -> Result<()> {
        match (self.recorder.spec.rank, self.recorder.spec.ranks) {
            found if found == (rank, ranks) => Ok(()),
            (found, all) => {
                let reason = format!("is for rank {found} of {all}, not {rank} of {ranks}");
                Err(Error::invalid("recorder", reason))
            }
        }
    }
}

/// The u32 words of one token in the buffer.
fn token_words(model: &Spec) -> usize {
    TOKEN_HEADER + model.ids_per_token()
}
