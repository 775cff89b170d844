use half::{bf16, f16};

use crate::DType;
use crate::ops::{Address, Matrix};

/// Bounds-checked access to the elements of a host matrix, whatever their type.
#[derive(Clone, Copy)]
pub(crate) struct Cells {
    matrix: Matrix,
}

impl Cells {
    /// # Safety
    ///
    /// The matrix is host memory that no other thread writes while the result is used. The result
    /// is written only if the matrix is an output that no other thread reads.
    pub unsafe fn of(matrix: Matrix) -> Self {
        Self { matrix }
    }

    /// # Safety
    ///
    /// As for [`Self::of`].
    pub unsafe fn dense(address: Address, dtype: DType, rows: usize, cols: usize) -> Self {
        Self { matrix: Matrix::dense(address, dtype, rows, cols) }
    }

    pub fn rows(&self) -> usize {
        self.matrix.rows
    }

    pub fn cols(&self) -> usize {
        self.matrix.cols
    }

    #[inline]
    pub fn float(&self, row: usize, col: usize) -> f32 {
        match self.matrix.dtype {
            DType::F16 => self.get::<f16>(row, col).to_f32(),
            DType::BF16 => self.get::<bf16>(row, col).to_f32(),
            _ => self.get(row, col),
        }
    }

    pub fn set_float(&self, row: usize, col: usize, value: f32) {
        match self.matrix.dtype {
            DType::F16 => self.set(row, col, f16::from_f32(value)),
            DType::BF16 => self.set(row, col, bf16::from_f32(value)),
            _ => self.set(row, col, value),
        }
    }

    /// A u32 reads as the i32 of the same bits, so that its maximum is −1.
    pub fn integer(&self, row: usize, col: usize) -> i64 {
        match self.matrix.dtype.size() {
            1 => self.get::<u8>(row, col).into(),
            2 => self.get::<i16>(row, col).into(),
            4 => self.get::<i32>(row, col).into(),
            _ => self.get(row, col),
        }
    }

    /// Stores the low bytes, so with [`Self::integer`] it copies an element of any type.
    pub fn set_integer(&self, row: usize, col: usize, value: i64) {
        match self.matrix.dtype.size() {
            1 => self.set(row, col, value as u8),
            2 => self.set(row, col, value as i16),
            4 => self.set(row, col, value as i32),
            _ => self.set(row, col, value),
        }
    }

    #[inline]
    fn get<T: Copy>(&self, row: usize, col: usize) -> T {
        // SAFETY: the element is in bounds, and `of` was promised that it can be read.
        unsafe { self.element::<T>(row, col).read() }
    }

    fn set<T: Copy>(&self, row: usize, col: usize, value: T) {
        // SAFETY: the element is in bounds, and `of` was promised that only outputs are written.
        unsafe { self.element::<T>(row, col).write(value) }
    }

    #[inline]
    fn element<T>(&self, row: usize, col: usize) -> *mut T {
        let Matrix { address, dtype, rows, cols, stride } = self.matrix;
        assert!(row < rows && col < cols && size_of::<T>() == dtype.size());
        address.pointer::<T>().wrapping_add(row * stride + col)
    }
}
