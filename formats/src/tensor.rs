use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use moeity_core::{DType, Element, View, bf16, f16};

pub(crate) type Storage = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// A contiguous tensor in host memory, mapped or owned, aligned for its type. Clones share it.
#[derive(Clone)]
pub struct Tensor {
    storage: Storage,
    range: Range<usize>,
    dtype: DType,
    shape: Vec<usize>,
}

struct Owned<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Owned<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Tensor {
    /// Takes `data`, in row-major order.
    ///
    /// # Panics
    ///
    /// If `shape` has another number of elements.
    pub fn new<T: Element>(data: Vec<T>, shape: &[usize]) -> Self {
        let bytes = size_of_val(&data[..]);
        Self::within(Arc::new(Owned(data)), 0..bytes, T::DTYPE, shape)
    }

    /// Takes `bytes` as elements of `dtype`.
    ///
    /// # Panics
    ///
    /// If `shape` has another number of bytes.
    pub fn from_bytes(bytes: Vec<u8>, dtype: DType, shape: &[usize]) -> Self {
        let range = 0..bytes.len();
        Self::within(Arc::new(bytes), range, dtype, shape)
    }

    /// Copies the bytes if they are misaligned, which the safetensors format allows.
    pub(crate) fn within(
        mut storage: Storage,
        mut range: Range<usize>,
        dtype: DType,
        shape: &[usize],
    ) -> Self {
        let bytes = &(*storage).as_ref()[range.clone()];
        assert_eq!(bytes.len(), product(shape) * dtype.size(), "{dtype} {shape:?}");
        if !bytes.as_ptr().addr().is_multiple_of(dtype.size()) {
            range = 0..bytes.len();
            storage = Arc::new(Owned::<i64>(bytemuck::pod_collect_to_vec(bytes)));
        }
        Self { storage, range, dtype, shape: shape.to_vec() }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The product of all dimensions but the last.
    pub fn rows(&self) -> usize {
        self.shape.split_last().map_or(1, |(_, leading)| product(leading))
    }

    /// The last dimension.
    pub fn cols(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The elements' bytes.
    pub fn bytes(&self) -> &[u8] {
        &(*self.storage).as_ref()[self.range.clone()]
    }

    /// The tensor as [`Self::rows`] × [`Self::cols`], for a CPU backend.
    pub fn view(&self) -> moeity_core::Result<View<'_>> {
        View::from_bytes(self.bytes(), self.dtype, self.rows(), self.cols())
    }

    /// Some of [`Self::rows`] as a matrix, without a copy.
    ///
    /// # Panics
    ///
    /// If the tensor has no such rows.
    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows(), "{rows:?} of {self:?}");
        let at = |row| self.range.start + row * self.cols() * self.dtype.size();
        let (range, shape) = (at(rows.start)..at(rows.end), [rows.len(), self.cols()]);
        Self::within(self.storage.clone(), range, self.dtype, &shape)
    }

    /// The same elements in another shape.
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Self {
        Self::within(self.storage.clone(), self.range.clone(), self.dtype, shape)
    }

    /// The elements of an f32, f16 or bf16 tensor.
    pub fn floats(&self) -> Option<Vec<f32>> {
        match self.dtype {
            DType::F32 => Some(self.widened::<f32, _>()),
            DType::F16 => Some(self.widened::<f16, _>()),
            DType::BF16 => Some(self.widened::<bf16, _>()),
            _ => None,
        }
    }

    /// The elements of an integer tensor.
    pub fn integers(&self) -> Option<Vec<i64>> {
        match self.dtype {
            DType::I32 => Some(self.widened::<i32, _>()),
            DType::U32 => Some(self.widened::<u32, _>()),
            DType::I64 => Some(self.widened::<i64, _>()),
            DType::U8 => Some(self.widened::<u8, _>()),
            _ => None,
        }
    }

    fn widened<T: Element + Into<Wide>, Wide>(&self) -> Vec<Wide> {
        bytemuck::cast_slice::<u8, T>(self.bytes()).iter().map(|&value| value.into()).collect()
    }
}

/// Saturating, since an empty tensor's other dimensions can be anything.
fn product(shape: &[usize]) -> usize {
    shape.iter().fold(1, |product, &size| product.saturating_mul(size))
}

impl PartialEq for Tensor {
    /// Compares bits, so NaN equals itself.
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape, self.bytes()) == (other.dtype, &other.shape, other.bytes())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}
