//! A candle device as a backend and a stream, and its tensors as views.

use std::sync::OnceLock;

use candle_core::backend::BackendDevice;
use candle_core::cpu_backend::CpuDevice;
use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Result, Shape, Storage, StorageRef, Tensor};
use moeity::backend::Cpu;
use moeity::{Stream, View, ViewMut};

use crate::{OrCandle, invalid, storage};

#[derive(Clone, Debug)]
pub struct Context {
    pub device: Device,
    /// On CUDA it is candle's, whose handle by default means the calling thread's own.
    pub stream: Stream,
}

impl Context {
    pub fn new(device: &Device) -> Result<Self> {
        static CPU: OnceLock<moeity::Result<Stream>> = OnceLock::new();
        let stream = match device {
            Device::Cpu => {
                let open = || {
                    Cpu::new().threads(candle_core::utils::get_num_threads()).backend()?.stream()
                };
                CPU.get_or_init(open).clone().or_candle()?
            }
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) => {
                let theirs = gpu.cuda_stream();
                let backend = moeity::backend::cuda(theirs.context().ordinal()).or_candle()?;
                // SAFETY: both use the primary context. Whatever holds this stream also holds the
                // device, and drops it last. Work from another thread is waited for in `Workspace`.
                unsafe { backend.borrow_stream(theirs.cu_stream() as u64) }
            }
            _ => {
                return Err(invalid(
                    "device",
                    "is not the CPU, or CUDA in a build with the feature `cuda`",
                ));
            }
        };
        Ok(Self { device: device.clone(), stream })
    }

    /// Waits for the work of every thread on the device.
    pub fn synchronize(&self) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(gpu) = &self.device {
            gpu.cuda_stream().context().synchronize().map_err(candle_core::Error::wrap)?;
        }
        Ok(())
    }

    /// Borrows a tensor as a matrix whose rows are all dimensions but the last.
    pub fn input<'t>(&self, argument: &'static str, tensor: &'t Tensor) -> Result<Input<'t>> {
        if !tensor.device().same_device(&self.device) {
            let (theirs, ours) = (tensor.device().location(), self.device.location());
            return Err(invalid(
                argument,
                format!("is on {theirs:?}, not the plan's device {ours:?}"),
            ));
        } else if tensor.track_op() {
            return Err(invalid(
                argument,
                "needs gradients, but moeity is for inference: detach it",
            ));
        }
        let (storage, layout) = tensor.storage_and_layout();
        let Some((dtype, address)) = storage::dtype(tensor.dtype()).zip(storage::address(&storage))
        else {
            return Err(invalid(
                argument,
                format!("has type {:?}, which moeity does not take", tensor.dtype()),
            ));
        };
        let [rows, cols] = as_matrix(tensor.dims());
        let stride = match *layout.stride() {
            _ if layout.is_contiguous() => cols,
            [stride, 1] if stride >= cols => stride,
            _ => {
                return Err(invalid(
                    argument,
                    format!("has strides {:?}; it must be contiguous", layout.stride()),
                ));
            }
        };
        let address = address + (layout.start_offset() * dtype.size()) as u64;
        // SAFETY: the guard keeps the storage unwritten during the call. After it, candle writes and
        // frees it only in the order of the stream that our work is on.
        let view = unsafe { View::from_raw(address, dtype, rows, cols, stride) }.or_candle()?;
        Ok(Input { storage, view })
    }

    /// A tensor to be. Rows that no stage writes are zero on the CPU, and anything on a GPU.
    pub fn output(&self, dtype: DType, shape: impl Into<Shape>) -> Result<Output> {
        let shape = shape.into();
        let storage = match &self.device {
            // SAFETY: a GPU's memory is only ever read as bytes.
            Device::Cuda(gpu) => Storage::Cuda(unsafe { gpu.alloc_uninit(&shape, dtype) }?),
            _ => Storage::Cpu(CpuDevice.zeros_impl(&shape, dtype)?),
        };
        Ok(Output { storage, dtype, shape })
    }
}

fn as_matrix(dimensions: &[usize]) -> [usize; 2] {
    dimensions.split_last().map_or([1, 1], |(&cols, leading)| [leading.iter().product(), cols])
}

/// The dimensions of `tensor`, with `last` in place of its last.
pub fn with_last(tensor: &Tensor, last: usize) -> Vec<usize> {
    [&tensor.dims()[..tensor.rank().saturating_sub(1)], &[last]].concat()
}

pub struct Input<'t> {
    storage: StorageRef<'t>,
    view: View<'t>,
}

impl Input<'_> {
    pub fn view(&self) -> View<'_> {
        self.view
    }

    /// # Safety
    ///
    /// The tensor outlives the view, and nothing writes it.
    pub unsafe fn lasting(&self) -> moeity::Result<View<'static>> {
        let view = self.view;
        // SAFETY: the caller's promise.
        unsafe {
            View::from_raw(
                view.address(),
                view.dtype(),
                view.rows(),
                view.cols(),
                view.row_stride(),
            )
        }
    }
}

impl Drop for Input<'_> {
    fn drop(&mut self) {
        storage::address(&self.storage);
    }
}

pub struct Output {
    storage: Storage,
    dtype: DType,
    shape: Shape,
}

impl Output {
    pub fn view(&mut self) -> Result<ViewMut<'_>> {
        let known = storage::dtype(self.dtype).zip(storage::address_mut(&mut self.storage));
        let (dtype, address) =
            known.ok_or_else(|| invalid("output", "has a type that moeity does not take"))?;
        let [rows, cols] = as_matrix(self.shape.dims());
        // SAFETY: the storage is this large and ours alone, and is later used in stream order.
        unsafe { ViewMut::from_raw(address, dtype, rows, cols, cols) }.or_candle()
    }

    pub fn into_tensor(mut self) -> Tensor {
        storage::address_mut(&mut self.storage);
        Tensor::from_storage(self.storage, self.shape, BackpropOp::none(), false)
    }
}
