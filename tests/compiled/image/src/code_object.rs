//! AMD's code objects describe themselves in a MessagePack note.

use rmpv::Value;

use crate::{Entry, Image, Result, notes, section};

const NT_AMDGPU_METADATA: usize = 32;

pub(crate) fn parse(elf: &object::File<'_>) -> Result<Image> {
    let notes = notes(section(elf, ".note")?)?;
    let (_, mut note) =
        *notes.iter().find(|note| note.0 == NT_AMDGPU_METADATA).ok_or("no metadata")?;
    let metadata = rmpv::decode::read_value(&mut note).map_err(|error| error.to_string())?;
    let target = metadata["amdhsa.target"].as_str().and_then(|triple| triple.split_once("--"));
    Ok(Image {
        target: target.ok_or("the metadata names no target")?.1.into(),
        cuda_major: None,
        entries: list(&metadata["amdhsa.kernels"]).map(entry).collect::<Result<_>>()?,
    })
}

fn entry(kernel: &Value) -> Result<Entry> {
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
    })
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn number(map: &Value, key: &str) -> Result<u32> {
    map[key].as_u64().map(|value| value as u32).ok_or_else(|| format!("the metadata lacks {key}"))
}
