use std::marker::PhantomData;
use std::sync::{Arc, Mutex, MutexGuard};

use super::{ExpertBatch, Experts};
use crate::fork::{Stay, Users};
use crate::limits::{
    MAX_EXPERTS, MAX_HIDDEN, MAX_ROWS, MAX_SHARED_EXPERTS, at_most, hidden_size, positive,
};
use crate::ops::{KernelSet, MlpCall, MlpEntry, MlpShape, Segments};
use crate::stage::check::scratch_bytes;
use crate::{Buffer, DType, Error, Result, Stream, View, ViewMut, lock};

/// One expert's matrices, as checkpoints store them: f32, f16 or bf16.
#[derive(Clone, Copy, Debug)]
pub struct MlpWeights<'w> {
    gate: View<'w>,
    up: View<'w>,
    down: View<'w>,
}

impl<'w> MlpWeights<'w> {
    /// `gate` and `up` are `[intermediate, hidden]`, and `down` is `[hidden, intermediate]`.
    pub fn new(gate: View<'w>, up: View<'w>, down: View<'w>) -> Self {
        Self { gate, up, down }
    }

    fn entry(&self, stream: &Stream, shape: &MlpShape) -> Result<MlpEntry> {
        let &MlpShape { hidden, intermediate, dtype, .. } = shape;
        let matrices = [
            stream.matrix("gate", self.gate, &[dtype], [intermediate, hidden])?,
            stream.matrix("up", self.up, &[dtype], [intermediate, hidden])?,
            stream.matrix("down", self.down, &[dtype], [hidden, intermediate])?,
        ];
        Ok(MlpEntry {
            addresses: matrices.map(|matrix| matrix.address.0),
            strides: matrices.map(|matrix| matrix.stride as u64),
        })
    }
}

/// The bundled experts: `down · (silu(gate · x) ∘ (up · x))`, accumulated in f32.
///
/// A row's output does not depend on its batch. The GPU kernel is aimed at decoding and uses no
/// matrix cores; large batches want the engine's own GEMM, through [`Experts`].
#[derive(Debug)]
pub struct GatedMlp<'w> {
    shape: MlpShape,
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
    /// `max_rows` rows, padding included. A rank may have no expert at all.
    pub fn new(stream: &Stream, experts: &[MlpWeights<'w>], max_rows: usize) -> Result<Self> {
        let scratch =
            Scratch { buffer: Buffer::new(stream, 0)?, is_captured: false, retired: Vec::new() };
        let scratch = SharedScratch(Mutex::new(scratch), Users::default());
        let mut mlp = Self::with_scratch(stream, experts, Arc::new(scratch))?;
        mlp.reserve(max_rows).map(|()| mlp)
    }

    /// Borrows other `experts`, such as another layer's, that take turns with these in one scratch.
    /// If they are larger, [`reserve`](Self::reserve) for them.
    pub fn sibling<'v>(&self, experts: &[MlpWeights<'v>]) -> Result<GatedMlp<'v>> {
        GatedMlp::with_scratch(self.table.stream(), experts, self.scratch.clone())
    }

    /// Makes room for batches of `max_rows` rows. If there is too little, it waits for the stream and
    /// allocates anew, but keeps the old scratch too if a graph has captured it.
    pub fn reserve(&mut self, max_rows: usize) -> Result<()> {
        at_most("the number of rows", max_rows, MAX_ROWS)?;
        let (stream, (scratch, _)) = (self.table.stream(), &mut self.scratch.lock()?);
        let needed = match self.shape.experts {
            0 => 0,
            _ => scratch_bytes(stream.backend.ops.mlp_scratch_bytes(&self.shape, max_rows)),
        };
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
        scratch: Arc<SharedScratch>,
    ) -> Result<Self> {
        at_most("the number of experts", experts.len(), MAX_EXPERTS + MAX_SHARED_EXPERTS)?;
        let mut shape = MlpShape { experts: 0, hidden: 0, intermediate: 0, dtype: DType::F32 };
        if let Some(MlpWeights { gate, .. }) = experts.first() {
            gate.check_dtype("gate", DType::FLOATS)?;
            hidden_size(gate.cols())?;
            positive("intermediate size", gate.rows())?;
            at_most("the intermediate size", gate.rows(), MAX_HIDDEN)?;
            let (hidden, intermediate, dtype) = (gate.cols(), gate.rows(), gate.dtype());
            shape = MlpShape { experts: experts.len(), hidden, intermediate, dtype };
        }
        let entries = experts.iter().map(|expert| expert.entry(stream, &shape));
        let entries = entries.collect::<Result<Vec<_>>>()?;
        stream.backend.ops.prepare(KernelSet::GatedMlp)?;
        Ok(Self {
            shape,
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
        if self.shape.experts != 1 {
            let reason = format!("must be one for a dense run, not {}", self.shape.experts);
            return Err(Error::invalid("experts", reason));
        }
        self.launch(stream, input, output.view, None)
    }

    /// The caller has the only access to `output`, which may be `input`.
    fn launch(
        &mut self,
        stream: &Stream,
        input: View<'_>,
        output: View<'_>,
        segments: Option<Segments>,
    ) -> Result<()> {
        let backend = self.table.stream().backend();
        stream.serves(backend)?;
        // The weights were admitted to the table's stream, so they go wherever the table does.
        stream.admit("experts", self.table.stream().place())?;
        let shape = [input.rows(), self.shape.hidden];
        at_most("the number of rows", input.rows(), MAX_ROWS)?;
        let input = stream.matrix("input", input, DType::FLOATS, shape)?;
        let output = stream.matrix("output", output, DType::FLOATS, shape)?;
        if input.rows == 0 {
            return Ok(());
        }
        let needed = backend.ops.mlp_scratch_bytes(&self.shape, input.rows);
        let Scratch { buffer: scratch, is_captured, .. } = &mut *self.scratch.lock()?.0;
        *is_captured = *is_captured || stream.is_capturing()?;
        if scratch_bytes(needed) > scratch.bytes() {
            let reason = format!("has {} rows, more than the experts' max_rows", input.rows);
            return Err(Error::invalid("input", reason));
        }
        let scratch = scratch.view_mut(DType::U8, 1, scratch_bytes(needed))?;
        let scratch = stream.scratch(Some(&scratch), needed)?;
        let table = self.table.address;
        let call = MlpCall { shape: self.shape, table, segments, input, output, scratch };
        // SAFETY: the call was checked against this stream, and 'w keeps the table's weights.
        unsafe { backend.ops.gated_mlp(stream.raw, &call) }
    }
}

impl Experts for GatedMlp<'_> {
    fn run(&mut self, stream: &Stream, batch: ExpertBatch<'_>) -> Result<()> {
        let (index, experts) = (batch.index(), self.shape.experts);
        if index.layout.keeps_remote {
            let reason = "keeps remote rows, but the bundled experts index by local id";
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
        if experts == 0 {
            return Ok(());
        }
        self.launch(stream, batch.input(), batch.output.view, Some(segments))
    }
}
