//! NVIDIA documents no layout of a cubin. This one agrees with `cuobjdump -elf`.

use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

use crate::{Entry, Image, Result, field, notes, section};

const EIATTR_MAX_THREADS: u8 = 0x05;
const EIATTR_FRAME_SIZE: u8 = 0x11;
const EIATTR_MIN_STACK_SIZE: u8 = 0x12;
const EIATTR_KPARAM_INFO: u8 = 0x17;
const EIATTR_REGCOUNT: u8 = 0x2f;
const EIATTR_KPARAM_INFO_V2: u8 = 0x45;

pub(crate) fn parse(bytes: &[u8], elf: &object::File<'_>) -> Result<Image> {
    // From ABI version 8 on, the architecture is the flags' second byte.
    let sm = field(bytes, if field(bytes, 8, 1)? >= 8 { 49 } else { 48 }, 1)?;
    let cuda_major = match notes(section(elf, ".note.nv.cuinfo").unwrap_or_default())?.first() {
        Some((_, note)) => Some(field(note, 4, 2)? as u32 / 10),
        None => None,
    };
    let entries = elf
        .symbols()
        .filter(|symbol| {
            symbol.kind() == SymbolKind::Text && symbol.is_global() && !symbol.is_weak()
        })
        .map(|symbol| entry(elf, symbol.name().unwrap_or_default(), symbol.index().0, sm))
        .collect::<Result<_>>()?;
    Ok(Image { target: format!("sm_{sm}"), cuda_major, entries })
}

fn entry(elf: &object::File<'_>, name: &str, symbol: usize, sm: usize) -> Result<Entry> {
    let mut entry = Entry { name: name.into(), max_threads: 1024, lanes: 32, ..Entry::default() };
    for (attribute, value) in attributes(section(elf, ".nv.info")?)? {
        if field(value, 0, 4) != Ok(symbol) {
            continue;
        }
        match attribute {
            EIATTR_REGCOUNT => entry.registers = field(value, 4, 4)? as u32,
            EIATTR_FRAME_SIZE | EIATTR_MIN_STACK_SIZE => {
                entry.local_bytes = entry.local_bytes.max(field(value, 4, 4)? as u32);
            }
            _ => {}
        }
    }
    for (attribute, value) in attributes(section(elf, &format!(".nv.info.{name}"))?)? {
        match attribute {
            EIATTR_MAX_THREADS => entry.max_threads = field(value, 0, 4)? as u32,
            // The last argument is listed first.
            EIATTR_KPARAM_INFO => entry.arguments.insert(0, field(value, 8, 4)? as u32 >> 18),
            EIATTR_KPARAM_INFO_V2 => entry.arguments.insert(0, field(value, 8, 2)? as u32),
            _ => {}
        }
    }
    // From sm_90 on, the section includes the KiB that the driver reserves in every block.
    let reserved = if sm >= 90 { 1024 } else { 0 };
    let shared = elf.section_by_name(&format!(".nv.shared.{name}"));
    entry.shared_bytes = shared.map_or(0, |shared| shared.size() as u32).saturating_sub(reserved);
    Ok(entry)
}

/// The records of an `.nv.info` section that carry a sized value.
fn attributes(mut bytes: &[u8]) -> Result<Vec<(u8, &[u8])>> {
    const EIFMT_SVAL: u8 = 4;
    let mut records = Vec::new();
    while let &[format, attribute, low, high, ref rest @ ..] = bytes {
        bytes = rest;
        if format == EIFMT_SVAL {
            let size = usize::from(u16::from_le_bytes([low, high]));
            let (value, rest) = rest.split_at_checked(size).ok_or("an attribute is cut short")?;
            records.push((attribute, value));
            bytes = rest;
        }
    }
    Ok(records)
}
