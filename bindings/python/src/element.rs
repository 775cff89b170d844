//! The types of elements, as the library, DLPack and PyTorch name them.

use moeity::DType;
use pyo3::prelude::*;

use crate::device::arrays;
use crate::error::{Result, wrong_type};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Element {
    pub dtype: DType,
    /// DLPack's code, bits and lanes.
    pub dlpack: (u8, u8, u16),
    pub name: &'static str,
}

const fn element(dtype: DType, code: u8, name: &'static str) -> Element {
    Element { dtype, dlpack: (code, 8 * dtype.size() as u8, 1), name }
}

const BYTE: Element = element(DType::U8, 1, "uint8");

const COMPUTED: [Element; 10] = [
    element(DType::F32, 2, "float32"),
    element(DType::F16, 2, "float16"),
    element(DType::BF16, 4, "bfloat16"),
    element(DType::I32, 0, "int32"),
    element(DType::U32, 1, "uint32"),
    element(DType::I64, 0, "int64"),
    BYTE,
    element(DType::U8, 6, "bool"),
    element(DType::F8E4M3Fn, 10, "float8_e4m3fn"),
    element(DType::F8E4M3Fnuz, 11, "float8_e4m3fnuz"),
];

/// Only an exchange takes these, as bytes. Anything else would read them as integers.
const CARRIED: [Element; 4] = [
    element(DType::U8, 12, "float8_e5m2"),
    element(DType::U8, 13, "float8_e5m2fnuz"),
    element(DType::U8, 14, "float8_e8m0fnu"),
    Element { dtype: DType::U8, dlpack: (17, 4, 2), name: "float4_e2m1fn_x2" },
];

impl Element {
    pub fn of(dtype: DType) -> Self {
        COMPUTED.into_iter().find(|known| known.dtype == dtype).unwrap_or(BYTE)
    }

    pub fn from_dlpack(dlpack: (u8, u8, u16)) -> Option<Self> {
        COMPUTED.into_iter().find(|known| known.dlpack == dlpack)
    }

    /// Any type that an exchange can carry, from PyTorch's or NumPy's, or its name.
    pub fn carried(argument: &'static str, dtype: &Bound<'_, PyAny>) -> Result<Self> {
        named(argument, dtype, COMPUTED.into_iter().chain(CARRIED))
    }

    pub fn is_in_numpy(self) -> bool {
        matches!(self.dlpack.0, 0..=2 | 6)
    }
}

fn named(
    argument: &'static str,
    dtype: &Bound<'_, PyAny>,
    among: impl IntoIterator<Item = Element>,
) -> Result<Element> {
    let name: String = arrays(dtype.py())?.call_method1("dtype_name", (dtype,))?.extract()?;
    let known = among.into_iter().find(|known| known.name == name);
    known.ok_or_else(|| wrong_type(argument, format!("is {name}, which moeity does not take")))
}

pub fn name_of(dtype: DType) -> &'static str {
    Element::of(dtype).name
}

/// From a PyTorch or NumPy type, or its name.
pub fn dtype_named(argument: &'static str, dtype: &Bound<'_, PyAny>) -> Result<DType> {
    Ok(named(argument, dtype, COMPUTED)?.dtype)
}
