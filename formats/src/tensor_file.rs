//! safetensors files.

use std::cmp::Reverse;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use moeity_core::DType;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::error::impostor;
use crate::tensor::Storage;
use crate::{Error, Result, Tensor};

const DTYPES: [(Dtype, DType); 9] = [
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::I32, DType::I32),
    (Dtype::U32, DType::U32),
    (Dtype::I64, DType::I64),
    (Dtype::U8, DType::U8),
    (Dtype::F8_E4M3, DType::F8E4M3Fn),
    (Dtype::F8_E4M3FNUZ, DType::F8E4M3Fnuz),
];
const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16];
const IDS: &[DType] = &[DType::I32, DType::U32, DType::I64];

/// A safetensors file. It is mapped, so only the tensors in use are ever read.
#[doc(hidden)]
pub struct TensorFile {
    path: PathBuf,
    storage: Storage,
    data_start: usize,
    header: Metadata,
}

impl TensorFile {
    /// Maps the file and checks its header. Nothing may change the file while its tensors live.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::from_bytes(path, map(path)?)
    }

    /// Like [`Self::open`], for a small file, which may be gzipped.
    pub(crate) fn open_or_unpack(path: &Path) -> Result<Self> {
        crate::gzip::contents(path)?
            .map_or_else(|| Self::open(path), |it| Self::from_bytes(path, it))
    }

    /// Reads a file that is in memory. Errors call it `name`.
    pub fn from_bytes(
        name: impl AsRef<Path>,
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Self> {
        let path = name.as_ref().to_owned();
        let (data_start, header) =
            header(bytes.as_ref()).map_err(|why| Error::input(&path, why))?;
        Ok(Self { path, storage: Arc::new(bytes), data_start, header })
    }

    /// Whether there is a tensor called `name`.
    pub fn contains(&self, name: &str) -> bool {
        self.header.info(name).is_some()
    }

    /// The tensors' names, in the order of their data.
    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    /// A tensor of any shape and any [`DType`].
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        self.typed(name, &DTYPES.map(|(_, dtype)| dtype))
    }

    /// An f32, f16 or bf16 tensor of `shape`, in which `None` stands for any size.
    pub fn floats(&self, name: &str, shape: &[Option<usize>]) -> Result<Tensor> {
        self.shaped(name, self.typed(name, FLOATS)?, shape)
    }

    /// An i32, u32 or i64 tensor of `shape`, in which `None` stands for any size.
    pub fn ids(&self, name: &str, shape: &[Option<usize>]) -> Result<Tensor> {
        self.shaped(name, self.typed(name, IDS)?, shape)
    }

    /// An error about this file.
    pub fn error(&self, reason: impl ToString) -> Error {
        Error::input(&self.path, reason)
    }

    /// A tensor of any type: its entry in the header, and its bytes.
    pub(crate) fn raw(&self, name: &str) -> Result<(&TensorInfo, &[u8])> {
        let info = self.header.info(name).ok_or_else(|| self.missing(name))?;
        let (start, end) = info.data_offsets;
        Ok((info, &(*self.storage).as_ref()[self.data_start..][start..end]))
    }

    /// Like [`Self::tensor`], but it gives the types that only hold codes as u8.
    pub(crate) fn stored(&self, name: &str) -> Result<Tensor> {
        let (info, _) = self.raw(name)?;
        let mut shape = info.shape.clone();
        match (info.dtype, shape.last_mut()) {
            (Dtype::I8 | Dtype::F8_E8M0, _) => {}
            (Dtype::F4, Some(cols)) if cols.is_multiple_of(2) => *cols /= 2,
            _ => return self.tensor(name),
        }
        let (start, end) = info.data_offsets;
        let range = self.data_start + start..self.data_start + end;
        Ok(Tensor::within(self.storage.clone(), range, DType::U8, &shape))
    }

    /// A value of the header's `__metadata__`.
    pub(crate) fn note(&self, key: &str) -> Option<&str> {
        self.header.metadata().as_ref()?.get(key).map(String::as_str)
    }

    fn typed(&self, name: &str, allowed: &[DType]) -> Result<Tensor> {
        let info = self.header.info(name).ok_or_else(|| self.missing(name))?;
        let known = DTYPES.iter().find(|(stored, _)| *stored == info.dtype).map(|pair| pair.1);
        let Some(dtype) = known.filter(|dtype| allowed.contains(dtype)) else {
            let found = info.dtype.to_string().to_lowercase();
            let expected: Vec<_> = allowed.iter().map(DType::to_string).collect();
            let expected = expected.join(" or ");
            return Err(self.error(format!("`{name}` has type {found}, expected {expected}")));
        };
        let (start, end) = info.data_offsets;
        let range = self.data_start + start..self.data_start + end;
        Ok(Tensor::within(self.storage.clone(), range, dtype, &info.shape))
    }

    fn shaped(&self, name: &str, tensor: Tensor, expected: &[Option<usize>]) -> Result<Tensor> {
        let found = tensor.shape();
        let fits = |(found, size): (&usize, &Option<usize>)| size.is_none_or(|size| size == *found);
        if found.len() == expected.len() && found.iter().zip(expected).all(fits) {
            return Ok(tensor);
        }
        let show = |size: &Option<usize>| size.map_or("any".to_owned(), |size| size.to_string());
        let expected = expected.iter().map(show).collect::<Vec<_>>().join(", ");
        Err(self.error(format!("`{name}` has shape {found:?}, expected [{expected}]")))
    }

    fn missing(&self, name: &str) -> Error {
        let names = self.names();
        self.error(match names.len() {
            1..=8 => format!("has no tensor `{name}`, only `{}`", names.join("`, `")),
            _ => format!("has no tensor `{name}`"),
        })
    }
}

impl fmt::Debug for TensorFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TensorFile").field("path", &self.path).finish_non_exhaustive()
    }
}

pub(crate) fn map(path: &Path) -> Result<Mmap> {
    let unreadable = |cause| Error::unreadable(path, &cause);
    // Asked before opening, which would wait for the other end of a pipe.
    match fs::metadata(path).map_err(unreadable)? {
        found if found.is_file() => {}
        found if found.is_dir() => {
            return Err(Error::input(path, "is a directory, not a file"));
        }
        _ => return Err(Error::input(path, "is a pipe or a device, which cannot be mapped")),
    }
    let file = File::open(path).map_err(unreadable)?;
    // SAFETY: the map is read only, and as with any mapped checkpoint the user keeps the file
    // unchanged. Our own outputs replace a file by rename, which leaves a map as it was.
    unsafe { Mmap::map(&file) }.map_err(unreadable)
}

/// Returns where the data starts. The lengths are checked here because the library's errors do
/// not tell a truncated file from one of another kind.
fn header(bytes: &[u8]) -> Result<(usize, Metadata), String> {
    let size = bytes.len() as u64;
    let truncated = |needed: u64| format!("is truncated: it has {size} bytes and needs {needed}");
    let Some((length, rest @ [b'{', ..])) = bytes.split_first_chunk() else {
        return Err(match impostor(bytes) {
            Some(what) => format!("{what}; a safetensors file is needed"),
            None if size <= 8 => format!("is truncated: it has only {size} bytes"),
            None => "is not a safetensors file".to_owned(),
        });
    };
    let length = u64::from_le_bytes(*length);
    if length > u32::MAX.into() {
        return Err("is not a safetensors file".to_owned());
    }
    let text = rest.get(..length as usize).ok_or_else(|| truncated(8 + length))?;
    let header: Metadata = serde_json::from_slice(text)
        .map_err(|cause| format!("has a damaged safetensors header: {cause}"))?;
    match (8 + length).saturating_add(header.data_len() as u64) {
        needed if needed > size => {
            let room = bytes.len() - 8 - text.len();
            let is_cut =
                |name: &String| header.info(name).is_some_and(|it| it.data_offsets.1 > room);
            let first = header.offset_keys().into_iter().find(is_cut).unwrap_or_default();
            Err(format!("{}; `{first}` is the first tensor that is cut off", truncated(needed)))
        }
        needed if needed < size => {
            Err(format!("has {size} bytes, but its tensors end at {needed}"))
        }
        _ => Ok((8 + text.len(), header)),
    }
}

/// Streams the tensors, where the library would build the whole file in memory.
pub(crate) fn write(file: &mut dyn Write, tensors: &[(&str, &Tensor)]) -> io::Result<()> {
    let mut tensors = tensors.to_vec();
    // Wider types first keeps every tensor aligned.
    tensors.sort_by_key(|&(name, tensor)| (Reverse(tensor.dtype().size()), name));
    let (mut entries, mut end) = (Vec::new(), 0);
    for &(name, tensor) in &tensors {
        let stored = DTYPES.iter().find(|(_, dtype)| *dtype == tensor.dtype());
        let dtype = stored.ok_or(io::ErrorKind::Unsupported)?.0;
        let data_offsets = (end, end + tensor.bytes().len());
        end = data_offsets.1;
        let info = TensorInfo { dtype, shape: tensor.shape().to_vec(), data_offsets };
        entries.push((name.to_owned(), info));
    }
    write_header(file, None, entries)?;
    tensors.iter().try_for_each(|(_, tensor)| file.write_all(tensor.bytes()))
}

/// One note at most, since the library would write several in a random order.
pub(crate) fn write_header(
    file: &mut dyn Write,
    note: Option<(String, String)>,
    entries: Vec<(String, TensorInfo)>,
) -> io::Result<()> {
    let header = Metadata::new(note.map(|note| [note].into()), entries);
    let mut header = serde_json::to_vec(&header.map_err(io::Error::other)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)
}
