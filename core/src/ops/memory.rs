use crate::DType;

/// Every allocation starts on a multiple of this.
pub const ALIGNMENT: usize = 256;

/// A byte in a backend's memory. Only that backend knows how to reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Address(pub u64);

impl Address {
    /// The address of host memory.
    #[inline]
    pub fn of<T>(pointer: *const T) -> Self {
        Self(pointer.expose_provenance() as u64)
    }

    /// The address `bytes` further on.
    #[inline]
    pub fn offset(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u64))
    }

    /// The address as a host pointer.
    #[inline]
    pub fn pointer<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0 as usize)
    }

    /// `len` elements of aligned host memory that nothing writes during `'a`. An empty slice may
    /// have any address.
    #[inline]
    pub unsafe fn slice<'a, T>(self, len: usize) -> &'a [T] {
        // SAFETY: the caller's promise.
        if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.pointer(), len) } }
    }

    /// Like [`Self::slice`], for memory that nothing else reads either.
    #[inline]
    pub unsafe fn slice_mut<'a, T>(self, len: usize) -> &'a mut [T] {
        if len == 0 {
            return &mut [];
        }
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(), len) }
    }
}

/// A view that has passed validation, without its borrow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    /// The first element.
    pub address: Address,
    /// The element type.
    pub dtype: DType,
    /// Rows.
    pub rows: usize,
    /// Elements in a row.
    pub cols: usize,
    /// Elements from one row to the next.
    pub stride: usize,
}

impl Matrix {
    /// A matrix with no gaps between its rows.
    #[inline]
    pub fn dense(address: Address, dtype: DType, rows: usize, cols: usize) -> Self {
        Self { address, dtype, rows, cols, stride: cols }
    }

    /// The start of a row.
    #[inline]
    pub fn row(&self, row: usize) -> Address {
        self.address.offset(row * self.stride * self.dtype.size())
    }

    /// Bytes in a row, without its gap.
    #[inline]
    pub fn row_bytes(&self) -> usize {
        self.cols * self.dtype.size()
    }

    /// Rows times columns.
    #[inline]
    pub fn elements(&self) -> usize {
        self.rows * self.cols
    }

    /// Whether the elements follow one another without gaps.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.rows <= 1 || self.cols == 0 || self.stride == self.cols
    }
}
