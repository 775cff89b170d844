use std::marker::PhantomData;
use std::ops::Range;

use crate::ops::{Address, Matrix};
use crate::{DType, Element, Error, Result};

/// Who vouches that a view's memory outlives the work queued on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// The borrow does, so only synchronous backends take it.
    Host,
    /// A buffer, which waits for this stream before it is read or freed.
    Device { backend: u64, stream: u64 },
    /// The caller of an unsafe constructor.
    Foreign,
}

/// A borrowed matrix: address, element type, shape and row stride.
///
/// A vector is any contiguous view with the right number of elements, and `[T, K, H]` is
/// `[T·K, H]`.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub(crate) matrix: Matrix,
    pub(crate) place: Place,
    borrow: PhantomData<&'a [u8]>,
}

/// A [`View`] that a stage may write.
#[derive(Debug)]
pub struct ViewMut<'a> {
    pub(crate) view: View<'a>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> View<'a> {
    /// The caller ties `'a` to a borrow of the memory.
    pub(crate) fn at(matrix: Matrix, place: Place) -> Self {
        Self { matrix, place, borrow: PhantomData }
    }

    /// Host memory as `rows` × `cols`. Only the CPU backends take it.
    pub fn new<T: Element>(data: &'a [T], rows: usize, cols: usize) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(data), T::DTYPE, rows, cols)
    }

    /// Host memory as one row.
    pub fn vector<T: Element>(data: &'a [T]) -> Self {
        let address = Address::of(data.as_ptr());
        Self::at(Matrix::dense(address, T::DTYPE, 1, data.len()), Place::Host)
    }

    /// Host bytes, aligned to one element, as `rows` × `cols` of `dtype`.
    #[inline]
    pub fn from_bytes(data: &'a [u8], dtype: DType, rows: usize, cols: usize) -> Result<Self> {
        let matrix = filling(Address::of(data.as_ptr()), data.len(), dtype, rows, cols)?;
        Ok(Self::at(matrix, Place::Host))
    }

    /// An engine's own memory, on the host or on a device. `row_stride` counts elements.
    ///
    /// # Safety
    ///
    /// The rows must be memory of the backend that the view is used with. They must stay valid,
    /// and nothing may write them, until all work that takes the view has finished: on a device
    /// that is after the call returns, and for a captured graph after its last replay.
    pub unsafe fn from_raw(
        address: u64,
        dtype: DType,
        rows: usize,
        cols: usize,
        row_stride: usize,
    ) -> Result<Self> {
        let matrix = Matrix { address: Address(address), dtype, rows, cols, stride: row_stride };
        check_matrix(&matrix)?;
        Ok(Self::at(matrix, Place::Foreign))
    }

    /// The address of the first element, for an engine's own kernels.
    pub fn address(&self) -> u64 {
        self.matrix.address.0
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.matrix.dtype
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.matrix.rows
    }

    /// The number of elements in a row.
    pub fn cols(&self) -> usize {
        self.matrix.cols
    }

    /// Elements from the start of one row to the start of the next.
    pub fn row_stride(&self) -> usize {
        self.matrix.stride
    }

    /// The rows in `range`.
    pub fn slice_rows(mut self, range: Range<usize>) -> Result<Self> {
        self.check_range(&range, self.rows(), "rows")?;
        self.matrix.address = self.matrix.row(range.start);
        self.matrix.rows = range.len();
        Ok(self)
    }

    /// The columns in `range`, with the same row stride.
    pub fn slice_cols(mut self, range: Range<usize>) -> Result<Self> {
        self.check_range(&range, self.cols(), "columns")?;
        self.matrix.address = self.matrix.address.offset(range.start * self.dtype().size());
        self.matrix.cols = range.len();
        Ok(self)
    }

    /// The same contiguous bytes with another type or shape.
    #[inline]
    pub fn reshape(mut self, dtype: DType, rows: usize, cols: usize) -> Result<Self> {
        self.check_contiguous("view")?;
        let bytes = self.rows() * self.matrix.row_bytes();
        self.matrix = filling(self.matrix.address, bytes, dtype, rows, cols)?;
        Ok(self)
    }

    /// One row of a view of host memory.
    pub fn host_row<T: Element>(&self, row: usize) -> Result<&'a [T]> {
        self.check_host_row::<T>(row)?;
        // SAFETY: the row is aligned host memory that is borrowed for 'a.
        Ok(unsafe { self.matrix.row(row).slice(self.cols()) })
    }

    fn check_host_row<T: Element>(&self, row: usize) -> Result<()> {
        if self.place != Place::Host {
            return Err(Error::invalid("view", "is not known to be host memory"));
        }
        self.check_dtype("view", &[T::DTYPE])?;
        self.check_range(&(row..row.saturating_add(1)), self.rows(), "rows")
    }

    fn check_range(&self, range: &Range<usize>, len: usize, unit: &str) -> Result<()> {
        if range.start <= range.end && range.end <= len {
            return Ok(());
        }
        Err(self.wrong_shape("view", format!("one that holds {unit} {range:?}")))
    }

    #[inline]
    pub(crate) fn check_contiguous(&self, argument: &'static str) -> Result<()> {
        if self.matrix.is_contiguous() {
            return Ok(());
        }
        let (cols, stride) = (self.cols(), self.row_stride());
        let reason = format!("must be contiguous, but has {cols} columns and row stride {stride}");
        Err(Error::invalid(argument, reason))
    }

    pub(crate) fn check_dtype(&self, argument: &'static str, allowed: &[DType]) -> Result<()> {
        if allowed.contains(&self.dtype()) {
            return Ok(());
        }
        let names: Vec<String> = allowed.iter().map(DType::to_string).collect();
        Err(Error::DType { argument, found: self.dtype(), expected: names.join(" or ") })
    }

    pub(crate) fn wrong_shape(&self, argument: &'static str, expected: String) -> Error {
        Error::Shape { argument, found: [self.rows(), self.cols()], expected }
    }
}

impl<'a> ViewMut<'a> {
    /// The caller holds the only access to the view's memory for `'a`.
    pub(crate) fn exclusive(view: View<'a>) -> Self {
        Self { view, borrow: PhantomData }
    }

    /// Host memory as `rows` × `cols`. Only the CPU backends take it.
    pub fn new<T: Element>(data: &'a mut [T], rows: usize, cols: usize) -> Result<Self> {
        Self::vector(data).reshape(T::DTYPE, rows, cols)
    }

    /// Host memory as one row.
    pub fn vector<T: Element>(data: &'a mut [T]) -> Self {
        let matrix = Matrix::dense(Address::of(data.as_mut_ptr()), T::DTYPE, 1, data.len());
        Self::exclusive(View::at(matrix, Place::Host))
    }

    /// Host bytes, aligned to one element, as `rows` × `cols` of `dtype`.
    #[inline]
    pub fn from_bytes(data: &'a mut [u8], dtype: DType, rows: usize, cols: usize) -> Result<Self> {
        Self::vector(data).reshape(dtype, rows, cols)
    }

    /// An engine's own memory, on the host or on a device. `row_stride` counts elements.
    ///
    /// # Safety
    ///
    /// As for [`View::from_raw`], and nothing else may read the rows in that time either.
    pub unsafe fn from_raw(
        address: u64,
        dtype: DType,
        rows: usize,
        cols: usize,
        row_stride: usize,
    ) -> Result<Self> {
        // SAFETY: the caller's promise includes that of `View::from_raw`.
        unsafe { View::from_raw(address, dtype, rows, cols, row_stride) }.map(Self::exclusive)
    }

    /// The same memory, to read or to ask for its shape.
    pub fn as_view(&self) -> View<'_> {
        self.view
    }

    /// Gives up writing, and keeps the whole borrow.
    pub fn into_view(self) -> View<'a> {
        self.view
    }

    /// Lends the view to one call.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut::exclusive(self.view)
    }

    /// The rows in `range`.
    pub fn slice_rows(self, range: Range<usize>) -> Result<Self> {
        self.view.slice_rows(range).map(Self::exclusive)
    }

    /// The columns in `range`, with the same row stride.
    pub fn slice_cols(self, range: Range<usize>) -> Result<Self> {
        self.view.slice_cols(range).map(Self::exclusive)
    }

    /// The same contiguous bytes with another type or shape.
    #[inline]
    pub fn reshape(self, dtype: DType, rows: usize, cols: usize) -> Result<Self> {
        self.view.reshape(dtype, rows, cols).map(Self::exclusive)
    }

    /// One row of a view of host memory.
    pub fn host_row_mut<T: Element>(&mut self, row: usize) -> Result<&mut [T]> {
        self.view.check_host_row::<T>(row)?;
        // SAFETY: the row is aligned host memory, and `self` is the only way to it.
        Ok(unsafe { self.view.matrix.row(row).slice_mut(self.view.cols()) })
    }
}

/// A contiguous matrix of exactly `bytes` bytes.
#[inline]
fn filling(at: Address, bytes: usize, dtype: DType, rows: usize, cols: usize) -> Result<Matrix> {
    let matrix = Matrix::dense(at, dtype, rows, cols);
    if check_matrix(&matrix)? != bytes {
        let reason = format!("has {bytes} bytes, which are not [{rows}, {cols}] of {dtype}");
        return Err(Error::invalid("data", reason));
    }
    Ok(matrix)
}

/// Returns the bytes that the matrix spans. Once they fit, no offset into it can overflow.
#[inline]
pub(crate) fn check_matrix(matrix: &Matrix) -> Result<usize> {
    let &Matrix { address, dtype, rows, cols, stride } = matrix;
    if rows > 1 && stride < cols {
        let reason = format!("is {stride}, less than the {cols} columns of a row");
        return Err(Error::invalid("row_stride", reason));
    }
    let bound = rows.max(1).saturating_mul(stride.max(cols)).saturating_mul(dtype.size());
    crate::limits::at_most("the size of a view in bytes", bound, isize::MAX as usize)?;
    if rows == 0 || cols == 0 {
        return Ok(0);
    }
    if address.0 == 0 || !address.0.is_multiple_of(dtype.size() as u64) {
        let reason = format!("{:#x} is null or not aligned for {dtype}", address.0);
        return Err(Error::invalid("address", reason));
    }
    Ok(((rows - 1) * stride + cols) * dtype.size())
}
