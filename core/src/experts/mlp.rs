use std::marker::PhantomData;
use std::sync::{Arc, Mutex, MutexGuard};

use super::scales::{RowScales, input_scales};
use super::{ExpertBatch, Experts, MlpSpec, MlpWeights, matrices};
use crate::fork::{Stay, Users};
use crate::limits::{MAX_ROWS, at_most};
use crate::ops::{GatherCall, KernelSet, MlpCall, MlpShape, Segments};
use crate::stage::check::scratch_bytes;
use crate::{Buffer, DType, Error, Result, Stream, View, ViewMut, lock};

const INPUT_TYPES: &[DType] =
    &[DType::F32, DType::F16, DType::BF16, DType::F8E4M3Fn, DType::F8E4M3Fnuz];

/// The bundled experts: `down · activation(gate · x, up · x)`, over weights in any
/// [format](crate::WeightFormat). `docs/experts.md` says what each backend runs.
///
/// A batch's rows are floats, or FP8 [with scales](ExpertBatch::with_scales). A row's output does
/// not depend on its batch.
#[derive(Debug)]
pub struct GatedMlp<'w> {
    /// `None` if there is no expert.
    shape: Option<MlpShape>,
    spec: MlpSpec,
    table: Buffer,
    /// Locked for a call, which on the CPU is when it is used. A device's stream orders the uses.
    scratch: Arc<SharedScratch>,
    weights: PhantomData<View<'w>>,
}

#[derive(Debug)]
struct SharedScratch(Mutex<Scratch>, Users);

impl SharedScratch {
    fn lock(&self) -> Result<(MutexGuard<'_, Scratch>, Stay<'_>)> {
        self.1.enter("experts").map(|stay| (lock(&self.0), stay))
    }
}

#[derive(Debug)]
struct Scratch {
    buffer: Buffer,
    is_captured: bool,
    /// Outgrown, but a graph may still use them.
    retired: Vec<Buffer>,
}

impl<'w> GatedMlp<'w> {
    /// Borrows `experts`, all of one shape and type, and allocates scratch for batches of up to
    /// `max_rows` rows, padding included. A rank may have no expert at all. They use SiLU, in f32.
    pub fn new(stream: &Stream, experts: &[MlpWeights<'w>], max_rows: usize) -> Result<Self> {
        Self::with_spec(stream, experts, MlpSpec::new(), max_rows)
    }

    /// Like [`Self::new`], with another activation or precision.
    pub fn with_spec(
        stream: &Stream,
        experts: &[MlpWeights<'w>],
        spec: MlpSpec,
        max_rows: usize,
    ) -> Result<Self> {
        let scratch =
            Scratch { buffer: Buffer::new(stream, 0)?, is_captured: false, retired: Vec::new() };
        let scratch = SharedScratch(Mutex::new(scratch), Users::default());
        let mut mlp = Self::with_scratch(stream, experts, spec, Arc::new(scratch))?;
        mlp.reserve(max_rows).map(|()| mlp)
    }

    /// Borrows other `experts`, such as another layer's, that take turns with these in one scratch.
    /// They have the same [`MlpSpec`]. If they are larger or stored in another way,
    /// [`reserve`](Self::reserve) for them.
    pub fn sibling<'v>(&self, experts: &[MlpWeights<'v>]) -> Result<GatedMlp<'v>> {
        self.sibling_with_spec(experts, self.spec)
    }

    /// Like [`Self::sibling`], with another activation or precision.
    pub fn sibling_with_spec<'v>(
        &self,
        experts: &[MlpWeights<'v>],
        spec: MlpSpec,
    ) -> Result<GatedMlp<'v>> {
        GatedMlp::with_scratch(self.table.stream(), experts, spec, self.scratch.clone())
    }

    /// Makes room for batches of `max_rows` rows. If there is too little, it waits for the stream and
    /// allocates anew, but keeps the old scratch too if a graph has captured it.
    pub fn reserve(&mut self, max_rows: usize) -> Result<()> {
        at_most("the number of rows", max_rows, MAX_ROWS)?;
        let (stream, (scratch, _)) = (self.table.stream(), &mut self.scratch.lock()?);
        let needed = |shape| scratch_bytes(stream.backend.ops.mlp_scratch_bytes(shape, max_rows));
        let needed = self.shape.as_ref().map_or(0, needed);
        if needed > scratch.buffer.bytes() {
            let old = std::mem::replace(&mut scratch.buffer, Buffer::new(stream, needed)?);
            if std::mem::take(&mut scratch.is_captured) {
                scratch.retired.push(old);
            }
        }
        Ok(())
    }

    fn with_scratch(
        stream: &Stream,
        experts: &[MlpWeights<'w>],
        spec: MlpSpec,
        scratch: Arc<SharedScratch>,
    ) -> Result<Self> {
        let (shape, entries) = matrices::table(stream, experts, spec)?;
        if let Some(shape) = &shape {
            stream.backend.ops.prepare(KernelSet::GatedMlp(shape))?;
        }
        Ok(Self {
            shape,
            spec,
            table: Buffer::from_slice::<u8>(stream, bytemuck::cast_slice(&entries))?,
            scratch,
            weights: PhantomData,
        })
    }

    /// Runs every row through the one expert: a shared expert.
    pub fn run_dense(
        &mut self,
        stream: &Stream,
        input: View<'_>,
        output: ViewMut<'_>,
    ) -> Result<()> {
        match self.shape {
            Some(shape) if shape.experts == 1 => {
                self.launch(stream, shape, (input, None), output.view, None, None)
            }
            _ => {
                let reason = format!("must be one for a dense run, not {}", self.experts());
                Err(Error::invalid("experts", reason))
            }
        }
    }

    fn experts(&self) -> usize {
        self.shape.map_or(0, |shape| shape.experts)
    }

    /// The caller has the only access to `output`, which may be `input` if there is no `gather`.
    fn launch(
        &mut self,
        stream: &Stream,
        shape: MlpShape,
        (input, scales): (View<'_>, Option<RowScales<'_>>),
        output: View<'_>,
        segments: Option<Segments>,
        gather: Option<GatherCall>,
    ) -> Result<()> {
        let backend = self.table.stream().backend();
        stream.serves(backend)?;
        // The weights were admitted to the table's stream, so they go wherever the table does.
        stream.admit("experts", self.table.stream().place())?;
        let rows = if gather.is_some() { output.rows() } else { input.rows() };
        at_most("the number of rows", rows.max(input.rows()), MAX_ROWS)?;
        let input = stream.matrix("input", input, INPUT_TYPES, [input.rows(), shape.hidden])?;
        let scales = input_scales(stream, &input, scales, gather.is_some())?;
        let output = stream.matrix("output", output, DType::FLOATS, [rows, shape.hidden])?;
        if rows.min(input.rows) == 0 {
            return Ok(());
        }
        let needed = backend.ops.mlp_scratch_bytes(&shape, rows);
        let Scratch { buffer: scratch, is_captured, .. } = &mut *self.scratch.lock()?.0;
        *is_captured = *is_captured || stream.is_capturing()?;
        if scratch_bytes(needed) > scratch.bytes() {
            let reason = format!("has {rows} rows, more than the experts' max_rows");
            return Err(Error::invalid("input", reason));
        }
        let scratch = scratch.view_mut(DType::U8, 1, scratch_bytes(needed))?;
        let scratch = stream.scratch(Some(&scratch), needed)?;
        let table = self.table.address;
        let call = MlpCall { shape, table, segments, gather, input, scales, output, scratch };
        // SAFETY: the call was checked against this stream, and 'w keeps the table's weights.
        unsafe { backend.ops.gated_mlp(stream.raw, &call) }
    }
}

impl Experts for GatedMlp<'_> {
    fn run(&mut self, stream: &Stream, batch: ExpertBatch<'_>) -> Result<()> {
        let (index, experts) = (batch.index(), self.experts());
        if index.layout.keeps_remote {
            let reason = "keeps remote rows, but the bundled experts index by local id";
            return Err(Error::invalid("layout", reason));
        }
        if index.layout.packed_indices && batch.gather().is_some() {
            let reason = "is aiter's, whose packed indices cannot gather; permute the rows instead";
            return Err(Error::invalid("layout", reason));
        }
        if index.counts.rows() * index.counts.cols() != experts {
            let expected = format!("{experts} elements, one for each of the `experts`");
            return Err(index.counts.wrong_shape("counts", expected));
        }
        let segments = Segments {
            counts: stream.vector("counts", index.counts, DType::WORDS, experts)?.address,
            offsets: stream.prefix("offsets", index.offsets, DType::WORDS, experts)?.address,
        };
        let Some(shape) = self.shape else { return Ok(()) };
        let output = batch.output.view;
        let gather = batch.gather().map(|gather| gather.call(stream, output.rows())).transpose()?;
        if gather.is_some() && !self.can_gather() {
            return Err(Error::invalid(
                "batch",
                "is to be gathered, which these experts cannot do",
            ));
        }
        self.launch(stream, shape, (batch.input(), batch.scales), output, Some(segments), gather)
    }

    fn can_gather(&self) -> bool {
        let ops = &self.table.stream().backend.ops;
        self.shape.as_ref().is_none_or(|shape| ops.mlp_can_gather(shape))
    }
}
