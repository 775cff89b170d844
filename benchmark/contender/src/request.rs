//! A message from the driver: numbers, texts and its tensors, by name.

use std::ptr;

use serde_json::Value;

use crate::Result;

/// Named arguments.
pub struct Request(Value);

/// A contiguous matrix in the driver's memory, on the host.
#[derive(Clone)]
pub struct Tensor {
    address: usize,
    bytes: usize,
    /// PyTorch's name for the type, such as `bfloat16`.
    pub dtype: String,
    /// All dimensions but the last.
    pub rows: usize,
    /// The last dimension.
    pub cols: usize,
}

impl Request {
    /// Reads a JSON object.
    ///
    /// # Safety
    ///
    /// Its tensors are distinct, aligned allocations that outlive the work which is opened with it,
    /// and the driver leaves them alone during calls.
    pub unsafe fn parse(json: &[u8]) -> Result<Self> {
        Ok(Self(serde_json::from_slice(json)?))
    }

    /// Whether an argument was given.
    pub fn has(&self, name: &str) -> bool {
        !self.0[name].is_null()
    }

    /// A count or an address.
    pub fn number(&self, name: &str) -> Result<usize> {
        let number = self.0[name].as_u64().ok_or_else(|| format!("`{name}` is not a number"))?;
        Ok(number.try_into()?)
    }

    /// A string.
    pub fn text(&self, name: &str) -> Result<&str> {
        Ok(self.0[name].as_str().ok_or_else(|| format!("`{name}` is not a string"))?)
    }

    /// A tensor.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let fields = Self(self.0.get(name).ok_or_else(|| format!("`{name}` is missing"))?.clone());
        Ok(Tensor {
            address: fields.number("address")?,
            bytes: fields.number("bytes")?,
            dtype: fields.text("dtype")?.into(),
            rows: fields.number("rows")?,
            cols: fields.number("cols")?,
        })
    }
}

impl Tensor {
    /// Where the first element is.
    pub fn pointer(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// The elements' bytes.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the promise of `Request::parse`.
        unsafe { std::slice::from_raw_parts(self.pointer(), self.bytes) }
    }

    /// The elements' bytes, to write.
    ///
    /// # Safety
    ///
    /// Nothing else reads or writes them while the result lives, through a clone for instance.
    pub unsafe fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the caller's promise, and that of `Request::parse`.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(), self.bytes) }
    }

    /// The bytes of the `index`th run of `rows` rows, starting again after the last.
    pub fn batch(&self, index: usize, rows: usize) -> &[u8] {
        let len = self.bytes / self.rows * rows;
        &self.bytes()[index % (self.rows / rows) * len..][..len]
    }
}
