//! A pickled tensor: which storage it views, and how.

use safetensors::Dtype;

use super::pickle::{Object, Pickle, Value};
use crate::number::{index, widen};

/// A storage's class, and the dtype's name, which newer types give instead.
const DTYPES: [(&str, &str, Dtype); 12] = [
    ("torch.ByteStorage", "torch.uint8", Dtype::U8),
    ("torch.CharStorage", "torch.int8", Dtype::I8),
    ("torch.ShortStorage", "torch.int16", Dtype::I16),
    ("torch.IntStorage", "torch.int32", Dtype::I32),
    ("torch.LongStorage", "torch.int64", Dtype::I64),
    ("torch.HalfStorage", "torch.float16", Dtype::F16),
    ("torch.BFloat16Storage", "torch.bfloat16", Dtype::BF16),
    ("torch.FloatStorage", "torch.float32", Dtype::F32),
    ("torch.DoubleStorage", "torch.float64", Dtype::F64),
    ("torch.uint16", "torch.uint16", Dtype::U16),
    ("torch.uint32", "torch.uint32", Dtype::U32),
    ("torch.uint64", "torch.uint64", Dtype::U64),
];

/// A stack of tables. Offsets and strides count elements.
pub(super) struct View<'a> {
    pub storage: &'a str,
    pub shape: [usize; 3],
    dtype: Dtype,
    offset: usize,
    strides: [usize; 3],
}

impl<'a> View<'a> {
    /// The error says what `value` is instead.
    pub fn of(pickle: &'a Pickle, value: Value) -> Result<Self, String> {
        let Some(&Object::Call { callee, arguments }) = pickle.object(value) else {
            return Err("is neither a tensor nor a list".to_owned());
        };
        let name = pickle.name(callee).unwrap_or("an unnamed function");
        if !["torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"].contains(&name) {
            let name = name.escape_debug();
            return Err(format!(
                "is not a plain tensor: it calls `{name}`, and pickles are never run"
            ));
        }
        let damaged = || "is a damaged tensor".to_owned();
        let Some(&[storage, offset, shape, strides, ref rest @ ..]) = pickle.list(arguments) else {
            return Err(damaged());
        };
        let Some(&Object::Persistent(id)) = pickle.object(storage) else { return Err(damaged()) };
        let Some(&[_, class, key, ..]) = pickle.list(id) else { return Err(damaged()) };
        let kind = rest.get(2).and_then(|&dtype| pickle.name(dtype)).or(pickle.name(class));
        let kind = kind.ok_or_else(damaged)?;
        let Some(&(.., dtype)) = DTYPES.iter().find(|it| it.0 == kind || it.1 == kind) else {
            return Err(format!("has type `{}`, expected integers or floats", kind.escape_debug()));
        };
        let dimensions = pickle.list(shape).ok_or_else(damaged)?.len();
        if !(2..=3).contains(&dimensions) {
            return Err(format!("has {dimensions} dimensions, expected 2 or 3"));
        }
        let padded = |list: Value| {
            let (list, mut sizes) =
                (pickle.list(list).filter(|it| it.len() == dimensions)?, [1; 3]);
            for (size, &value) in sizes[3 - dimensions..].iter_mut().zip(list) {
                *size = whole(value)?;
            }
            Some(sizes)
        };
        let view = || {
            let (shape, strides, offset) = (padded(shape)?, padded(strides)?, whole(offset)?);
            Some(Self { storage: pickle.text(key)?, shape, dtype, offset, strides })
        };
        view().ok_or_else(damaged)
    }

    /// The bytes that its storage must have.
    pub fn extent(&self) -> usize {
        if self.shape.contains(&0) {
            return 0;
        }
        let reaches =
            self.shape.iter().zip(self.strides).map(|(size, by)| (size - 1).saturating_mul(by));
        reaches
            .fold(self.offset + 1, usize::saturating_add)
            .saturating_mul(self.dtype.bitsize() / 8)
    }

    /// Appends one table, from a storage of at least [`Self::extent`] bytes.
    pub fn read(&self, storage: &[u8], table: usize, values: &mut Vec<f64>) {
        let ([_, rows, cols], size) = (self.shape, self.dtype.bitsize() / 8);
        let run = if self.strides[2] == 1 { cols } else { 1 };
        for row in (0..rows).take_while(|_| cols > 0) {
            let start = self.offset + table * self.strides[0] + row * self.strides[1];
            for col in (0..cols).step_by(run) {
                let bytes = &storage[(start + col * self.strides[2]) * size..][..run * size];
                widen(self.dtype, bytes, values);
            }
        }
    }
}

fn whole(value: Value) -> Option<usize> {
    if let Value::Number(number) = value { index(number, isize::MAX as usize) } else { None }
}
