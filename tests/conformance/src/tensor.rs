//! Matrices on the host.

use moeity_core::fp8::Format;
use moeity_core::{DType, Shape, bf16, f16};

/// A contiguous matrix of any type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn filled((dtype, rows, cols): Shape, byte: u8) -> Self {
        Self { dtype, rows, cols, bytes: vec![byte; rows * cols * dtype.size()] }
    }

    /// Keeps the low bytes of the value of each row and column.
    pub fn from_integers(shape: Shape, mut value: impl FnMut(usize, usize) -> i64) -> Self {
        let (dtype, rows, cols) = shape;
        let mut bytes = Vec::with_capacity(rows * cols * dtype.size());
        for row in 0..rows {
            for col in 0..cols {
                let value = value(row, col);
                match dtype.size() {
                    1 => bytes.push(value as u8),
                    2 => bytes.extend_from_slice(&(value as i16).to_ne_bytes()),
                    4 => bytes.extend_from_slice(&(value as i32).to_ne_bytes()),
                    _ => bytes.extend_from_slice(&value.to_ne_bytes()),
                }
            }
        }
        Self { dtype, rows, cols, bytes }
    }

    /// Rounds the value of each row and column to the type.
    pub fn from_floats(shape: Shape, mut value: impl FnMut(usize, usize) -> f32) -> Self {
        Self::from_integers(shape, |row, col| match shape.0 {
            DType::F16 => f16::from_f32(value(row, col)).to_bits().into(),
            DType::BF16 => bf16::from_f32(value(row, col)).to_bits().into(),
            _ => value(row, col).to_bits().into(),
        })
    }

    pub fn shape(&self) -> Shape {
        (self.dtype, self.rows, self.cols)
    }

    pub fn len(&self) -> usize {
        self.rows * self.cols
    }

    pub fn row_bytes(&self) -> usize {
        self.cols * self.dtype.size()
    }

    pub fn row(&self, row: usize) -> &[u8] {
        &self.bytes[row * self.row_bytes()..][..self.row_bytes()]
    }

    /// The given rows, in that order.
    pub fn select(&self, rows: impl IntoIterator<Item = usize>) -> Self {
        let mut selected = Self::filled((self.dtype, 0, self.cols), 0);
        for row in rows {
            selected.bytes.extend_from_slice(self.row(row));
            selected.rows += 1;
        }
        selected
    }

    /// An element, counted row by row. `u32::MAX` reads as −1.
    pub fn integer(&self, index: usize) -> i64 {
        match self.bytes[index * self.dtype.size()..][..self.dtype.size()] {
            [a] => a.into(),
            [a, b] => i16::from_ne_bytes([a, b]).into(),
            [a, b, c, d] => i32::from_ne_bytes([a, b, c, d]).into(),
            ref bytes => i64::from_ne_bytes(std::array::from_fn(|i| bytes[i])),
        }
    }

    /// The value of an element, counted row by row.
    pub fn float(&self, index: usize) -> f32 {
        let bits = self.integer(index);
        match (self.dtype, Format::of(self.dtype)) {
            (_, Some(format)) => format.decode(bits as u8),
            (DType::F16, _) => f16::from_bits(bits as u16).to_f32(),
            (DType::BF16, _) => bf16::from_bits(bits as u16).to_f32(),
            (DType::F32, _) => f32::from_bits(bits as u32),
            _ => bits as f32,
        }
    }

    pub fn integers(&self) -> Vec<i64> {
        (0..self.len()).map(|index| self.integer(index)).collect()
    }

    pub fn floats(&self) -> Vec<f32> {
        (0..self.len()).map(|index| self.float(index)).collect()
    }

    /// Describes the first element that is not the one in `other`, which is `whose`. Any NaN
    /// equals any other, unless the bytes were only `moved`.
    pub fn difference(&self, other: &Self, whose: &str, moved: bool) -> Option<String> {
        if self.shape() != other.shape() {
            return Some(format!(" is {:?}, but {whose} has {:?}", self.shape(), other.shape()));
        }
        if self.bytes == other.bytes {
            return None;
        }
        let both_nan = |i| !moved && self.float(i).is_nan() && other.float(i).is_nan();
        let mut differing =
            (0..self.len()).filter(|&i| self.integer(i) != other.integer(i) && !both_nan(i));
        let first = differing.next()?;
        Some(format!(
            "[{}, {}] is {}, but {whose} has {} ({} of {} elements differ)",
            first / self.cols,
            first % self.cols,
            self.show(first),
            other.show(first),
            differing.count() + 1,
            self.len(),
        ))
    }

    fn show(&self, index: usize) -> String {
        let bits = self.integer(index);
        match self.dtype {
            DType::I32 | DType::U32 | DType::I64 | DType::U8 => bits.to_string(),
            dtype => {
                let bits = bits & ((1 << (8 * dtype.size())) - 1);
                format!("{:e} ({dtype} {bits:#x})", self.float(index))
            }
        }
    }
}
