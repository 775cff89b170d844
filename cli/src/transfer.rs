//! Tensors to and from a backend's memory.

use moeity::{Buffer, Result, Stream, View, ViewMut};
use moeity_formats::Tensor;

/// A tensor where a stream's work can read it.
pub struct Resident {
    tensor: Tensor,
    /// `None` on a CPU backend, which reads a mapped tensor in place until it is to be written.
    copy: Option<Buffer>,
}

impl Resident {
    pub fn new(stream: &Stream, tensor: &Tensor) -> Result<Self> {
        let is_device = !stream.backend().info().is_host;
        let copy = is_device.then(|| Buffer::from_slice(stream, tensor.bytes())).transpose()?;
        Ok(Self { tensor: tensor.clone(), copy })
    }

    pub fn optional(stream: &Stream, tensor: Option<&Tensor>) -> Result<Option<Self>> {
        tensor.map(|tensor| Self::new(stream, tensor)).transpose()
    }

    pub fn view(&self) -> Result<View<'_>> {
        match &self.copy {
            None => self.tensor.view(),
            Some(copy) => copy.view(self.tensor.dtype(), self.tensor.rows(), self.tensor.cols()),
        }
    }

    pub fn view_mut(&mut self, stream: &Stream) -> Result<ViewMut<'_>> {
        let copy = match &mut self.copy {
            Some(copy) => copy,
            none => none.insert(Buffer::from_slice(stream, self.tensor.bytes())?),
        };
        copy.view_mut(self.tensor.dtype(), self.tensor.rows(), self.tensor.cols())
    }
}

/// Waits, and copies a matrix to the host.
pub fn download(stream: &Stream, view: View<'_>) -> Result<Tensor> {
    Ok(Tensor::from_bytes(stream.read(view)?, view.dtype(), &[view.rows(), view.cols()]))
}
