//! Kernels wait here until the whole file is read, since their launches and ranges may come later.
//! Beyond a few hundred they go to a temporary file, so that memory does not follow their number.

use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::ops::Range;

use tempfile::SpooledTempFile;

use crate::report::part::Part;
use crate::report::rules::{RuleSet, Verdict};

const IN_MEMORY_BYTES: usize = 32 << 10;
const WORDS: usize = 7;

#[derive(Clone, Copy)]
pub(super) struct Record {
    pub device: u16,
    pub name: u16,
    pub stream: u16,
    pub is_copy: bool,
    pub is_collective: bool,
    pub verdict: Verdict,
    pub inside: RuleSet,
    pub correlation: u64,
    pub start: f64,
    pub us: f64,
}

impl Record {
    pub fn time(&self) -> Range<f64> {
        self.start..self.start + self.us
    }

    fn to_words(self) -> [u64; WORDS] {
        let Self { device, name, stream, verdict, inside, correlation, .. } = self;
        let ids = u64::from(device) | u64::from(name) << 16 | u64::from(stream) << 32;
        let flags = u64::from(self.is_copy) | u64::from(self.is_collective) << 1;
        let [start, us] = [self.start, self.us].map(f64::to_bits);
        let kind = verdict.part as u64 | flags << 8;
        [ids, kind, verdict.unless_inside, inside, correlation, start, us]
    }

    fn from_words(
        [ids, kind, unless_inside, inside, correlation, start, us]: [u64; WORDS],
    ) -> Self {
        Self {
            device: ids as u16,
            name: (ids >> 16) as u16,
            stream: (ids >> 32) as u16,
            is_copy: kind >> 8 & 1 == 1,
            is_collective: kind >> 9 & 1 == 1,
            verdict: Verdict { part: Part::ALL[usize::from(kind as u8)], unless_inside },
            inside,
            correlation,
            start: f64::from_bits(start),
            us: f64::from_bits(us),
        }
    }
}

pub(super) struct Spool {
    file: BufWriter<SpooledTempFile>,
    count: u64,
}

impl Spool {
    pub fn new() -> Self {
        Self { file: BufWriter::new(SpooledTempFile::new(IN_MEMORY_BYTES)), count: 0 }
    }

    pub fn push(&mut self, record: Record) -> io::Result<()> {
        self.count += 1;
        self.file.write_all(record.to_words().map(u64::to_le_bytes).as_flattened())
    }

    pub fn for_each(&mut self, mut visit: impl FnMut(Record)) -> io::Result<()> {
        self.file.rewind()?;
        let (mut file, mut bytes) = (BufReader::new(self.file.get_mut()), [[0; 8]; WORDS]);
        for _ in 0..self.count {
            file.read_exact(bytes.as_flattened_mut())?;
            visit(Record::from_words(bytes.map(u64::from_le_bytes)));
        }
        Ok(())
    }
}
