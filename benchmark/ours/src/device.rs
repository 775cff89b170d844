//! Where work runs: on the CPU in the driver's own tensors, or on a GPU in copies of them.

use std::collections::hash_map::{Entry, HashMap};
use std::ops::Range;
use std::time::Duration;

use benchmark_contender::{Request, Result, Tensor, Value, Work, clock, json};
use moeity::backend::{self, Cpu};
use moeity::{Buffer, DType, Graph, Stream, View, ViewMut};
use moeity_workloads::time_replay;

use crate::heap::Growth;

/// The views that it gives are valid while it lives, so they go only into work that owns it.
pub struct Device {
    pub stream: Stream,
    buffers: Vec<Buffer>,
    /// The outputs' buffers on a GPU, each with the tensor that it is read back into.
    outputs: Vec<(usize, Tensor)>,
    heap: Growth,
}

impl Device {
    pub fn open(request: &Request) -> Result<Self> {
        let heap = Growth::from_now();
        let backend = match request.text("device")? {
            "cpu" => Cpu::new().threads(request.number("threads")?).backend(),
            "cuda" => backend::cuda(0),
            "rocm" => backend::rocm(0),
            device => return Err(format!("there is no device called `{device}`").into()),
        };
        Ok(Self { stream: backend?.stream()?, buffers: Vec::new(), outputs: Vec::new(), heap })
    }

    pub fn input(&mut self, request: &Request, name: &str) -> Result<View<'static>> {
        let tensor = request.tensor(name)?;
        let (address, Tensor { rows, cols, .. }) = (self.place(&tensor)?, &tensor);
        // SAFETY: the driver's tensor or our copy of it, which outlive the work; nothing writes it.
        Ok(unsafe { View::from_raw(address, dtype(&tensor)?, *rows, *cols, *cols) }?)
    }

    /// A name must be taken only once.
    pub fn output(&mut self, request: &Request, name: &str) -> Result<ViewMut<'static>> {
        let tensor = request.tensor(name)?;
        let (address, dtype) = (self.place(&tensor)?, dtype(&tensor)?);
        let Tensor { rows, cols, .. } = tensor;
        if !self.is_host() {
            self.outputs.push((self.buffers.len() - 1, tensor));
        }
        // SAFETY: as for an input, and this is the only view of it.
        Ok(unsafe { ViewMut::from_raw(address, dtype, rows, cols, cols) }?)
    }

    pub fn scratch(&mut self, bytes: usize) -> Result<ViewMut<'static>> {
        let address = self.keep(Buffer::new(&self.stream, bytes)?)?;
        // SAFETY: the buffer outlives the work, and this is the only view of it.
        Ok(unsafe { ViewMut::from_raw(address, DType::U8, 1, bytes, bytes) }?)
    }

    pub fn facts(&self) -> Value {
        let info = self.stream.backend().info();
        json!({
            "name": info.name,
            "target": info.target,
            "software": info.software,
            "bytes": self.heap.bytes(),
        })
    }

    /// Makes work of a function that queues the pass with a given number.
    pub fn repeat(
        self,
        pass: impl FnMut(&Stream, usize) -> moeity::Result<()> + 'static,
    ) -> Result<Box<dyn Work>> {
        Ok(Box::new(Repeated { graphs: HashMap::new(), pass, device: self }))
    }

    fn is_host(&self) -> bool {
        self.stream.backend().info().is_host
    }

    fn place(&mut self, tensor: &Tensor) -> Result<u64> {
        if self.is_host() {
            return Ok(tensor.pointer().expose_provenance() as u64);
        }
        self.keep(Buffer::from_slice(&self.stream, tensor.bytes())?)
    }

    fn keep(&mut self, buffer: Buffer) -> Result<u64> {
        let address = buffer.view(DType::U8, 1, buffer.bytes())?.address();
        self.buffers.push(buffer);
        Ok(address)
    }
}

fn dtype(tensor: &Tensor) -> Result<DType> {
    match tensor.dtype.as_str() {
        "bfloat16" => Ok(DType::BF16),
        "float32" => Ok(DType::F32),
        "float8_e4m3fn" => Ok(DType::F8E4M3Fn),
        "uint8" => Ok(DType::U8),
        "int32" => Ok(DType::I32),
        other => Err(format!("moeity is not benchmarked on {other}").into()),
    }
}

/// Fields are dropped in this order, so a graph goes before what it captured.
struct Repeated<F> {
    /// By their number of passes. On a GPU the driver gives one batch, so all passes are alike.
    graphs: HashMap<usize, Graph>,
    pass: F,
    device: Device,
}

impl<F: FnMut(&Stream, usize) -> moeity::Result<()>> Work for Repeated<F> {
    fn time(&mut self, mut passes: Range<usize>) -> Result<Duration> {
        let (stream, pass) = (&self.device.stream, &mut self.pass);
        if self.device.is_host() {
            return clock(passes, |index| Ok(pass(stream, index)?));
        }
        let graph = match self.graphs.entry(passes.len()) {
            Entry::Occupied(graph) => graph.into_mut(),
            Entry::Vacant(place) => {
                let queue = || passes.try_for_each(|index| pass(stream, index));
                // SAFETY: `self` owns all that a pass uses, and drops it after the graph.
                place.insert(unsafe { stream.capture(queue) }?)
            }
        };
        Ok(time_replay(stream, graph)?)
    }

    fn publish(&mut self, pass: usize) -> Result<()> {
        self.time(pass..pass + 1)?;
        for (buffer, tensor) in &mut self.device.outputs {
            let found = self.device.buffers[*buffer].to_vec::<u8>()?;
            // SAFETY: on a GPU no view is of the driver's tensor.
            unsafe { tensor.bytes_mut() }.copy_from_slice(&found);
        }
        Ok(())
    }

    fn facts(&self) -> Value {
        self.device.facts()
    }
}
