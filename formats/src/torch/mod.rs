//! Files of `torch.save`: a zip archive with one pickle, and an entry for each tensor's storage.

mod pickle;
mod tensor;

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{BufReader, Cursor, Read, Seek};
use std::path::Path;

use zip::ZipArchive;

use crate::error::Reason;
use crate::table::{MAX_TABLE, Table, TableVisitor};
pub(crate) use pickle::Value;
use pickle::{Object, Pickle};
use tensor::View;

/// One storage is in memory at a time. SGLang's ring of 1,000 passes is 62 MB.
const MAX_STORAGE: u64 = 1 << 30;

trait Source: Read + Seek {}

impl<T: Read + Seek> Source for T {}

type Zip = ZipArchive<Box<dyn Source>>;

pub(crate) struct Archive {
    zip: RefCell<Zip>,
    /// The folder that holds every entry, with its slash.
    folder: String,
    pickle: Pickle,
    /// The name and the bytes of the storage last read, which other tensors may view too.
    storage: RefCell<(Option<String>, Vec<u8>)>,
    /// Values that may still be read. Shared objects and zero strides let a small file stand for
    /// any number of them.
    allowance: Cell<u64>,
}

impl Archive {
    /// `unpacked` is what the file holds, if it is gzipped.
    pub fn open(path: &Path, unpacked: Option<Vec<u8>>) -> Result<Self, Reason> {
        let unreadable = |cause| format!("cannot be read: {cause}");
        let (size, source): (u64, Box<dyn Source>) = match unpacked {
            Some(bytes) => (bytes.len() as u64, Box::new(Cursor::new(bytes))),
            None => {
                let file = File::open(path).map_err(unreadable)?;
                (file.metadata().map_err(unreadable)?.len(), Box::new(BufReader::new(file)))
            }
        };
        let mut zip = ZipArchive::new(source)
            .map_err(|cause| format!("is a truncated or damaged zip archive: {cause}"))?;
        let folder = zip.file_names().flatten().find_map(|name| {
            name.strip_suffix("data.pkl")
                .filter(|it| it.matches('/').count() <= 1)
                .map(str::to_owned)
        });
        let folder =
            folder.ok_or("is a zip archive, but not one of torch.save: it has no data.pkl")?;
        let (mut bytes, order) = (Vec::new(), format!("{folder}byteorder"));
        if zip.index_for_name(&order).is_some() {
            read_entry(&mut zip, &order, &mut bytes)?;
            if bytes == b"big" {
                return Err("was saved on a big-endian machine, which is not supported".to_owned());
            }
        }
        read_entry(&mut zip, &format!("{folder}data.pkl"), &mut bytes)?;
        Ok(Self {
            zip: RefCell::new(zip),
            folder,
            pickle: Pickle::parse(&bytes[..])?,
            storage: RefCell::default(),
            allowance: Cell::new(size.saturating_mul(16).saturating_add(MAX_TABLE as u64 * 4)),
        })
    }

    pub fn root(&self) -> Value {
        self.pickle.root
    }

    pub fn entries(&self, value: Value) -> Result<Vec<(String, Value)>, Reason> {
        let Some(Object::Dict(items)) = self.pickle.object(value) else { return Ok(Vec::new()) };
        self.spend(items.len().saturating_mul(16))?;
        let entry = |&[key, value]: &[Value; 2]| Some((self.pickle.text(key)?.to_owned(), value));
        Ok(items.as_chunks().0.iter().filter_map(entry).collect())
    }

    pub fn is_list(&self, value: Value) -> bool {
        self.pickle.list(value).is_some()
    }

    pub fn items(&self, list: Value) -> Result<&[Value], Reason> {
        let items = self.pickle.list(list).unwrap_or_default();
        self.spend(items.len()).map(|()| items)
    }

    /// Visits a tensor of two dimensions, or each table of one of three. `visit` reads no tensor.
    pub fn tables(&self, value: Value, name: &str, visit: TableVisitor) -> Result<(), Reason> {
        let view = View::of(&self.pickle, value).map_err(|why| format!("`{name}` {why}"))?;
        let [tables, rows, cols] = view.shape;
        if rows.saturating_mul(cols) > MAX_TABLE {
            return Err(format!(
                "`{name}` has {rows} × {cols} numbers in one table, over {MAX_TABLE}"
            ));
        }
        self.spend(tables.saturating_mul(rows * cols + 16))?;
        let (held, bytes) = &mut *self.storage.borrow_mut();
        if held.take().is_none_or(|held| held != view.storage) {
            let entry = format!("{}data/{}", self.folder, view.storage);
            read_entry(&mut self.zip.borrow_mut(), &entry, bytes)?;
            self.spend(bytes.len() / 4)?;
        }
        *held = Some(view.storage.to_owned());
        if view.extent() > bytes.len() {
            let (needed, size) = (view.extent(), bytes.len());
            return Err(format!("`{name}` needs {needed} bytes, but its storage has {size}"));
        }
        let mut table = Table { rows, cols, values: Vec::new() };
        (0..tables).try_for_each(|at| {
            table.values.clear();
            view.read(bytes, at, &mut table.values);
            visit(&table)
        })
    }

    fn spend(&self, values: usize) -> Result<(), Reason> {
        let left = self.allowance.get().checked_sub(values as u64);
        self.allowance.set(left.ok_or("expands to far more numbers than it holds")?);
        Ok(())
    }
}

fn read_entry(zip: &mut Zip, name: &str, bytes: &mut Vec<u8>) -> Result<(), Reason> {
    let fault = |why: &dyn std::fmt::Display| format!("has an unreadable entry {name:?}: {why}");
    let entry = zip.by_name(name).map_err(|cause| fault(&cause))?;
    let size = entry.size();
    if size > MAX_STORAGE {
        return Err(fault(&format!("its {size} bytes are above the limit of 1 GiB")));
    }
    // Reading on to the end compares the checksum, which torch.save can be told to leave at 0.
    let beyond = u64::from(entry.crc32() != 0);
    bytes.clear();
    entry.take(size + beyond).read_to_end(bytes).map(drop).map_err(|cause| fault(&cause))
}
