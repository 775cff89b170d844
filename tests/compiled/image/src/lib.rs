//! What a cubin or an AMD code object says about itself, and what each target allows.

mod code_object;
mod cubin;
mod limits;

pub use limits::Limits;

/// The error says what is wrong with the image.
pub type Result<T> = std::result::Result<T, String>;

const HEADER_BYTES: usize = 64;
const MAGIC: &[u8] = b"\x7fELF";
const EM_CUDA: usize = 190;
const EM_AMDGPU: usize = 224;

/// Compiled device code.
#[derive(Clone, Debug)]
pub struct Image {
    /// Such as `sm_90`, `gfx942` or `gfx942:xnack-`.
    pub target: String,
    /// The major version of CUDA that made a cubin, if it says.
    pub cuda_major: Option<u32>,
    /// Its kernels.
    pub entries: Vec<Entry>,
}

/// One kernel of an image.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    /// The symbol.
    pub name: String,
    /// The size of each declared argument.
    pub arguments: Vec<u32>,
    /// The launch bound, or 1,024.
    pub max_threads: u32,
    /// Threads in a wave.
    pub lanes: u32,
    /// Vector registers of a thread.
    pub registers: u32,
    /// AMD's scalar and vector registers that did not fit. NVIDIA's show as `local_bytes`.
    pub spilled_registers: u32,
    /// Stack and spill memory of a thread.
    pub local_bytes: u32,
    /// Static shared memory of a block.
    pub shared_bytes: u32,
    /// On AMD, whether it asks for the address of its dispatch packet, which is in the host's memory.
    pub reads_dispatch_packet: bool,
}

impl Image {
    /// Reads an ELF image of either vendor.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let elf = object::File::parse(bytes).map_err(|error| error.to_string())?;
        match field(bytes, 18, 2)? {
            EM_CUDA => cubin::parse(bytes, &elf),
            EM_AMDGPU => code_object::parse(&elf),
            machine => Err(format!("ELF machine {machine} is not a GPU")),
        }
    }

    /// Reads an image as a driver does, which is told no length.
    ///
    /// # Safety
    ///
    /// `start` points to a whole ELF file, or to bytes that depart from ELF's magic before they end.
    pub unsafe fn parse_at(start: *const u8) -> Result<Self> {
        // SAFETY: each length is vouched for by the caller or by what has been read before it.
        let first = |bytes| unsafe { std::slice::from_raw_parts(start, bytes) };
        if !(1..=MAGIC.len()).all(|bytes| first(bytes) == &MAGIC[..bytes]) {
            return Err("not an ELF file".into());
        }
        // Both vendors' linkers put one of the two header tables last.
        let header = first(HEADER_BYTES);
        let table_end = |offset, size, count| -> Result<usize> {
            Ok(field(header, offset, 8)? + field(header, size, 2)? * field(header, count, 2)?)
        };
        Self::parse(first(table_end(32, 54, 56)?.max(table_end(40, 58, 60)?)))
    }

    /// The kernel of that name.
    pub fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.name == name)
    }
}

/// A little-endian integer of `size` bytes.
fn field(bytes: &[u8], offset: usize, size: usize) -> Result<usize> {
    let bytes = bytes.get(offset..offset + size).ok_or("a record is cut short")?;
    Ok(bytes.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
}

fn section<'a>(elf: &object::File<'a>, name: &str) -> Result<&'a [u8]> {
    use object::{Object, ObjectSection};
    let section = elf.section_by_name(name).ok_or_else(|| format!("no section {name}"))?;
    section.data().map_err(|error| error.to_string())
}

/// The type and the content of each ELF note.
fn notes(mut bytes: &[u8]) -> Result<Vec<(usize, &[u8])>> {
    let mut notes = Vec::new();
    while !bytes.is_empty() {
        let start = 12 + field(bytes, 0, 4)?.next_multiple_of(4);
        let end = start + field(bytes, 4, 4)?;
        notes.push((field(bytes, 8, 4)?, bytes.get(start..end).ok_or("a note is cut short")?));
        bytes = bytes.get(end.next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(notes)
}
