//! Stored numbers of any common type.

use moeity_core::{bf16, f16};
use safetensors::Dtype;

/// Appends the little-endian elements in `bytes`, and says whether `dtype` is a real number's.
pub(crate) fn widen(dtype: Dtype, bytes: &[u8], values: &mut Vec<f64>) -> bool {
    fn each<const N: usize>(bytes: &[u8], values: &mut Vec<f64>, read: impl Fn([u8; N]) -> f64) {
        values.extend(bytes.as_chunks().0.iter().map(|&element| read(element)));
    }
    match dtype {
        Dtype::U8 => each(bytes, values, |it| u8::from_le_bytes(it).into()),
        Dtype::I8 => each(bytes, values, |it| i8::from_le_bytes(it).into()),
        Dtype::U16 => each(bytes, values, |it| u16::from_le_bytes(it).into()),
        Dtype::I16 => each(bytes, values, |it| i16::from_le_bytes(it).into()),
        Dtype::U32 => each(bytes, values, |it| u32::from_le_bytes(it).into()),
        Dtype::I32 => each(bytes, values, |it| i32::from_le_bytes(it).into()),
        Dtype::U64 => each(bytes, values, |it| u64::from_le_bytes(it) as f64),
        Dtype::I64 => each(bytes, values, |it| i64::from_le_bytes(it) as f64),
        Dtype::F16 => each(bytes, values, |it| f16::from_le_bytes(it).into()),
        Dtype::BF16 => each(bytes, values, |it| bf16::from_le_bytes(it).into()),
        Dtype::F32 => each(bytes, values, |it| f32::from_le_bytes(it).into()),
        Dtype::F64 => each(bytes, values, f64::from_le_bytes),
        _ => return false,
    }
    true
}

/// `value` as an index below `limit`. Tools that hold every number as a float write 8 as 8.0.
pub(crate) fn index(value: f64, limit: usize) -> Option<usize> {
    Some(value as usize).filter(|&index| index < limit && index as f64 == value)
}
