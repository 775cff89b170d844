//! A model's MoE blocks, as modules.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::quantized::QTensor;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::VarBuilder;
use moeity::{
    Endpoint, ExchangeSpec, Forward, GatedMlp, Layer, Layout, MlpSpec, MlpWeights, Projection,
    Recorder, RecorderSpec, Recording, Shape, Spec, View,
};

use crate::context::Context;
use crate::views::BlockViews;
use crate::weights::Weights;
use crate::{OrCandle, gguf, invalid};

/// The buffers that a model's blocks share, on one device or one rank. Clones are the same one.
#[derive(Clone)]
pub struct Workspace(Arc<Shared>);

struct Shared {
    /// First, so that the device outlives all that is on its stream.
    state: Mutex<State>,
    spec: Spec,
    experts: Range<usize>,
    context: Context,
}

struct State {
    layer: Option<Layer>,
    /// What a layer on one device has room for.
    largest: Option<Shape>,
    /// No experts: it holds the scratch that every block's share.
    scratch: GatedMlp<'static>,
    recorder: Option<Recorder>,
    last_thread: ThreadId,
}

impl Workspace {
    /// For blocks with all their experts on `device`. It grows with the batches.
    pub fn new(spec: &Spec, device: &Device) -> Result<Self> {
        spec.validate().or_candle()?;
        Self::with_layer(Context::new(device)?, *spec, 0..spec.experts, None)
    }

    /// For `rank` of an exchange over peer memory. `gather` gets this rank's address, and returns all
    /// ranks' in order. Every rank then runs the same blocks in the same order, on tokens of its own.
    pub fn parallel(
        spec: &ExchangeSpec,
        rank: usize,
        device: &Device,
        gather: impl FnOnce(&[u8]) -> Result<Vec<Vec<u8>>>,
    ) -> Result<Self> {
        if spec.has_expert_slots() {
            return Err(invalid("spec", "has expert_slots, but a block takes a run of experts"));
        }
        let context = Context::new(device)?;
        let endpoint = Endpoint::new(&context.stream, spec, rank).or_candle()?;
        let addresses = gather(endpoint.address())?;
        let layer = endpoint
            .connect(&addresses)
            .and_then(|exchange| Layer::parallel(&context.stream, exchange));
        Self::with_layer(context, *spec.model(), spec.experts_of(rank), Some(layer.or_candle()?))
    }

    fn with_layer(
        context: Context,
        spec: Spec,
        experts: Range<usize>,
        layer: Option<Layer>,
    ) -> Result<Self> {
        let scratch = GatedMlp::new(&context.stream, &[], 0).or_candle()?;
        let state = State {
            layer,
            largest: None,
            scratch,
            recorder: None,
            last_thread: thread::current().id(),
        };
        Ok(Self(Arc::new(Shared { state: Mutex::new(state), spec, experts, context })))
    }

    /// Loads the block of `layer`, with this rank's experts. `vb` is at the block's own prefix, such
    /// as `model.layers.3.mlp`; its type is the weights', and need not be the activations'.
    ///
    /// The experts are gated, with SiLU, which no tensor can confirm. A tensor of a known name that
    /// would change the result and go unused, such as an expert's bias or scale, is an error.
    pub fn block(&self, layer: usize, vb: VarBuilder<'_>) -> Result<MoeBlock> {
        let Shared { spec, experts, context, .. } = &*self.0;
        let weights = Weights::load(&vb, spec.experts, experts.clone())?;
        self.assemble(layer, weights.into_views(context)?, MlpSpec::new())
    }

    /// The block of `layer` over the tensors of a GGUF file, which it shares and never copies.
    ///
    /// `tensors` has llama.cpp's names, such as `blk.3.ffn_up_exps.weight`, and may hold the whole
    /// model. A stack of experts has all of them, or only this rank's. `mlp` is the activation and
    /// the precision of the routed experts and the shared one.
    pub fn gguf_block(
        &self,
        layer: usize,
        tensors: &HashMap<String, Arc<QTensor>>,
        mlp: MlpSpec,
    ) -> Result<MoeBlock> {
        let Shared { spec, experts, context, .. } = &*self.0;
        let reader = gguf::Reader::new(context, tensors, layer);
        self.assemble(layer, reader.block(spec, experts.clone(), mlp.activation)?, mlp)
    }

    fn assemble(&self, layer: usize, views: BlockViews, spec: MlpSpec) -> Result<MoeBlock> {
        let project = |weight| Projection::new(self.0.context.stream.backend(), weight).or_candle();
        let state = self.0.lock()?;
        let mlp = |experts: &[MlpWeights<'static>]| {
            state.scratch.sibling_with_spec(experts, spec).or_candle()
        };
        Ok(MoeBlock {
            experts: Mutex::new((
                mlp(&views.experts)?,
                views.shared.map(|expert| mlp(&[expert])).transpose()?,
            )),
            gate: views.gate_bias.into_iter().fold(project(views.gate)?, Projection::bias),
            shared_gate: views.shared_gate.map(project).transpose()?,
            bias: views.bias,
            _weights: views.owner,
            layer,
            workspace: self.clone(),
        })
    }

    /// Records the expert load of `layers` layers from now on, forgetting any so far.
    pub fn start_recording(&self, layers: usize) -> Result<()> {
        let mut state = self.0.lock()?;
        let exchange = state.layer.as_mut().and_then(Layer::exchange);
        let sizes = exchange.map_or(RecorderSpec::new(&self.0.spec, layers), |it| {
            RecorderSpec::for_exchange(it, layers)
        });
        state
            .recorder
            .insert(Recorder::new(&self.0.context.stream, &sizes).or_candle()?)
            .start()
            .or_candle()
    }

    /// Waits, and returns the load since [`Self::start_recording`].
    pub fn recording(&self) -> Result<Recording> {
        let mut state = self.0.lock()?;
        state
            .recorder
            .as_mut()
            .ok_or_else(|| invalid("workspace", "is not recording"))?
            .snapshot()
            .or_candle()
    }

    /// Waits, and reports a lost rank or a refused step, which on a GPU leave NaN in the output.
    pub fn synchronize(&self) -> Result<()> {
        let (mut state, stream) = (self.0.lock()?, &self.0.context.stream);
        let exchange = state.layer.as_mut().and_then(Layer::exchange);
        exchange
            .map_or_else(|| stream.synchronize(), |exchange| exchange.synchronize(stream))
            .or_candle()
    }
}

impl fmt::Debug for Workspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shared { spec, experts, .. } = &*self.0;
        f.debug_struct("Workspace")
            .field("spec", spec)
            .field("experts", experts)
            .finish_non_exhaustive()
    }
}

impl Shared {
    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        let (mut state, thread) =
            (self.state.lock().unwrap_or_else(PoisonError::into_inner), thread::current().id());
        // Each thread has a stream of its own, which does not wait for the last one's.
        if state.last_thread != thread {
            self.context.synchronize()?;
            state.last_thread = thread;
        }
        Ok(state)
    }
}

/// A gate, routed experts and any shared ones, without the residual. A token is the last dimension.
pub struct MoeBlock {
    /// The routed experts, and the shared one.
    experts: Mutex<(GatedMlp<'static>, Option<GatedMlp<'static>>)>,
    gate: Projection<'static>,
    shared_gate: Option<Projection<'static>>,
    bias: Option<View<'static>>,
    /// After all that points into them.
    _weights: Box<dyn Send + Sync>,
    layer: usize,
    workspace: Workspace,
}

impl MoeBlock {
    /// A block with buffers of its own. A model's blocks take less memory from one [`Workspace`].
    pub fn new(spec: &Spec, vb: VarBuilder<'_>) -> Result<Self> {
        Workspace::new(spec, vb.device())?.block(0, vb)
    }

    fn run(
        &self,
        state: &mut State,
        input: View<'_>,
        output: moeity::ViewMut<'_>,
    ) -> moeity::Result<()> {
        let Shared { spec, context: Context { stream, .. }, .. } = &*self.workspace.0;
        let fits = |(dtype, tokens, hidden): Shape| {
            (dtype, hidden) == (input.dtype(), input.cols()) && input.rows() <= tokens
        };
        let layer = match &mut state.layer {
            Some(layer) if state.largest.is_none_or(fits) => layer,
            old => {
                let largest = (input.dtype(), input.rows().next_multiple_of(64), input.cols());
                let layer = Layer::local(stream, spec, Layout::sorted(), largest)?;
                state.largest = Some(largest);
                old.insert(layer)
            }
        };
        let (routed, shared) = &mut *self.experts.lock().unwrap_or_else(PoisonError::into_inner);
        routed.reserve(layer.max_rows()?)?;
        shared.iter_mut().try_for_each(|shared| shared.reserve(input.rows()))?;
        let pass =
            self.bias.into_iter().fold(Forward::new(input, &self.gate, output), Forward::bias);
        let pass = self
            .shared_gate
            .iter()
            .fold(shared.iter_mut().fold(pass, Forward::shared), Forward::shared_gate);
        let pass = state
            .recorder
            .iter()
            .fold(pass, |pass, recorder| pass.record(recorder.layer(self.layer)));
        layer.forward(stream, pass, routed)
    }
}

impl fmt::Debug for MoeBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { layer, workspace, .. } = self;
        f.debug_struct("MoeBlock")
            .field("layer", layer)
            .field("workspace", workspace)
            .finish_non_exhaustive()
    }
}

impl Module for MoeBlock {
    fn forward(&self, hidden: &Tensor) -> Result<Tensor> {
        let (shared, hidden) = (&*self.workspace.0, hidden.contiguous()?);
        let input = shared.context.input("hidden", &hidden)?;
        if !matches!(hidden.dtype(), DType::F32 | DType::F16 | DType::BF16) {
            return Err(invalid(
                "hidden",
                format!("has type {:?}, not F32, F16 or BF16", hidden.dtype()),
            ));
        }
        let mut output = shared.context.output(hidden.dtype(), hidden.shape())?;
        self.run(&mut *shared.lock()?, input.view(), output.view()?).or_candle()?;
        Ok(output.into_tensor())
    }
}

impl Drop for MoeBlock {
    fn drop(&mut self) {
        // Dropping the experts waits only for this thread's stream.
        drop(self.workspace.0.lock());
    }
}
