use crate::ops::{ALIGNMENT, Address, Matrix, MemoryKind};
use crate::view::check_matrix;
use crate::{DType, Element, Error, Result, Stream, View, ViewMut};

/// An element type, rows and columns.
pub type Shape = (DType, usize, usize);

/// Bytes of a backend's memory, tied to a stream.
///
/// Only that stream takes views of the buffer, and dropping the buffer waits for it. That is what
/// makes them safe on a device, where a borrow ends before a kernel does. Dropping it does not
/// disturb a graph capture that does not use it.
#[derive(Debug)]
pub struct Buffer {
    stream: Stream,
    pub(crate) address: Address,
    bytes: usize,
    /// `None` if there is nothing of ours to free.
    kind: Option<MemoryKind>,
}

impl Buffer {
    /// Allocates `bytes` bytes of unspecified content.
    pub fn new(stream: &Stream, bytes: usize) -> Result<Self> {
        Self::of_kind(stream, bytes, MemoryKind::Local)
    }

    /// Allocates a copy of `data`.
    pub fn from_slice<T: Element>(stream: &Stream, data: &[T]) -> Result<Self> {
        let mut buffer = Self::new(stream, size_of_val(data))?;
        stream.write(buffer.view_mut(T::DTYPE, 1, data.len())?, data)?;
        Ok(buffer)
    }

    /// Uses an engine's allocation, as a workspace for instance. It is never freed here.
    ///
    /// # Safety
    ///
    /// `bytes` bytes at `address` must be memory of the stream's backend that stays valid, and
    /// that nothing else uses, until the buffer has been dropped. If the stream is capturing then,
    /// the drop cannot wait, and the caller waits for the work from before the capture.
    pub unsafe fn from_raw(stream: &Stream, address: u64, bytes: usize) -> Result<Self> {
        check_matrix(&Matrix::dense(Address(address), DType::U8, 1, bytes))?;
        if !address.is_multiple_of(16) {
            return Err(Error::invalid("address", format!("{address:#x} is not a multiple of 16")));
        }
        Ok(Self { stream: stream.clone(), address: Address(address), bytes, kind: None })
    }

    pub(crate) fn of_kind(stream: &Stream, bytes: usize, kind: MemoryKind) -> Result<Self> {
        if bytes > isize::MAX as usize - ALIGNMENT {
            return Err(Error::OutOfMemory { bytes });
        }
        let (address, kind) = match bytes {
            0 => (Address(ALIGNMENT as u64), None),
            _ => (stream.runtime().allocate(bytes, kind)?, Some(kind)),
        };
        Ok(Self { stream: stream.clone(), address, bytes, kind })
    }

    /// The size in bytes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The stream that the buffer is tied to.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The start of the buffer as a contiguous matrix.
    pub fn view(&self, dtype: DType, rows: usize, cols: usize) -> Result<View<'_>> {
        self.view_at(0, (dtype, rows, cols))
    }

    /// The start of the buffer as a contiguous matrix to write.
    pub fn view_mut(&mut self, dtype: DType, rows: usize, cols: usize) -> Result<ViewMut<'_>> {
        self.view(dtype, rows, cols).map(ViewMut::exclusive)
    }

    /// The size of a buffer that [`Self::split`] can cut into `shapes`.
    pub fn bytes_for(shapes: &[Shape]) -> usize {
        shapes.iter().map(|&shape| aligned_bytes(shape)).fold(0, usize::saturating_add)
    }

    /// Cuts the buffer into one matrix for each shape, one after another.
    pub fn split<const N: usize>(&mut self, shapes: [Shape; N]) -> Result<[ViewMut<'_>; N]> {
        let mut views = [self.view(DType::U8, 0, 0)?; N];
        let mut offset = 0;
        for (view, shape) in views.iter_mut().zip(shapes) {
            *view = self.view_at(offset, shape)?;
            offset += aligned_bytes(shape);
        }
        Ok(views.map(ViewMut::exclusive))
    }

    /// Waits, and returns the whole buffer.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.stream.read(self.view(T::DTYPE, 1, self.bytes / size_of::<T>())?)
    }

    /// Queues setting every byte.
    pub fn fill(&mut self, byte: u8) -> Result<()> {
        self.fill_start(byte, self.bytes)
    }

    pub(crate) fn fill_start(&mut self, byte: u8, bytes: usize) -> Result<()> {
        match bytes.min(self.bytes) {
            0 => Ok(()),
            // SAFETY: the bytes are the buffer's, and the work is on its own stream.
            bytes => unsafe {
                self.stream.runtime().fill(self.stream.raw, self.address, byte, bytes)
            },
        }
    }

    /// Gives the memory up for good, without waiting for the stream.
    pub(crate) fn leak(&mut self) {
        (self.bytes, self.kind) = (0, None);
    }

    fn view_at(&self, offset: usize, (dtype, rows, cols): Shape) -> Result<View<'_>> {
        let matrix = Matrix::dense(self.address.offset(offset), dtype, rows, cols);
        let end = offset.saturating_add(check_matrix(&matrix)?);
        if end > self.bytes {
            let reason = format!("has {} bytes, but {end} are needed", self.bytes);
            return Err(Error::invalid("buffer", reason));
        }
        Ok(View::at(matrix, self.stream.place()))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.bytes == 0 {
            return;
        }
        // If the wait fails, a kernel may still use the memory, and a leak is the lesser harm.
        if let (Ok(()), Some(kind)) = (self.stream.wait_before_freeing(), self.kind) {
            // SAFETY: the allocation is ours, and the only stream that could use it gets no more work.
            let _ = unsafe { self.stream.runtime().free(self.address, self.bytes, kind) };
        }
    }
}

pub(crate) fn aligned_bytes((dtype, rows, cols): Shape) -> usize {
    let bytes = rows.saturating_mul(cols).saturating_mul(dtype.size());
    bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}
