//! AMD's code objects describe themselves in a MessagePack note.

use object::{Object, ObjectSection, ObjectSymbol};
use rmpv::Value;

use crate::{Entry, Image, Result, field, notes, section};

const NT_AMDGPU_METADATA: usize = 32;
const ENABLE_SGPR_DISPATCH_PTR: usize = 1 << 1;

pub(crate) fn parse(elf: &object::File<'_>) -> Result<Image> {
    let notes = notes(section(elf, ".note")?)?;
    let (_, mut note) =
        *notes.iter().find(|note| note.0 == NT_AMDGPU_METADATA).ok_or("no metadata")?;
    let metadata = rmpv::decode::read_value(&mut note).map_err(|error| error.to_string())?;
    let target = metadata["amdhsa.target"].as_str().and_then(|triple| triple.split_once("--"));
    Ok(Image {
        target: target.ok_or("the metadata names no target")?.1.into(),
        cuda_major: None,
        entries: list(&metadata["amdhsa.kernels"])
            .map(|it| entry(elf, it))
            .collect::<Result<_>>()?,
    })
}

fn entry(elf: &object::File<'_>, kernel: &Value) -> Result<Entry> {
    let is_hidden = |kind: &str| kind.starts_with("hidden_");
    Ok(Entry {
        name: kernel[".name"].as_str().ok_or("a kernel has no name")?.into(),
        arguments: list(&kernel[".args"])
            .filter(|argument| !argument[".value_kind"].as_str().is_some_and(is_hidden))
            .map(|argument| number(argument, ".size"))
            .collect::<Result<_>>()?,
        max_threads: number(kernel, ".max_flat_workgroup_size")?,
        lanes: number(kernel, ".wavefront_size")?,
        registers: number(kernel, ".vgpr_count")?,
        spilled_registers: number(kernel, ".vgpr_spill_count")?
            + number(kernel, ".sgpr_spill_count")?,
        local_bytes: number(kernel, ".private_segment_fixed_size")?,
        shared_bytes: number(kernel, ".group_segment_fixed_size")?,
        reads_dispatch_packet: code_properties(elf, kernel)? & ENABLE_SGPR_DISPATCH_PTR != 0,
    })
}

/// The field of that name in the kernel's descriptor.
fn code_properties(elf: &object::File<'_>, kernel: &Value) -> Result<usize> {
    let symbol = kernel[".symbol"].as_str().and_then(|name| elf.symbol_by_name(name));
    let start = symbol.ok_or("a kernel has no descriptor")?.address();
    let descriptor = elf.sections().find_map(|section| section.data_range(start, 64).ok()?);
    field(descriptor.ok_or("a descriptor is in no section")?, 56, 2)
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn number(map: &Value, key: &str) -> Result<u32> {
    map[key].as_u64().map(|value| value as u32).ok_or_else(|| format!("the metadata lacks {key}"))
}
