//! Each engine's file, with a line for each row so that plans can be compared.

use std::fmt::Display;
use std::io::{self, Write};

use moeity_core::Placement;

use super::PlacementFormat;
use crate::{OutputFile, Result};

type Rows<'a> = [(usize, &'a [u32])];

impl OutputFile {
    /// Writes `placement` for an engine. The formats that list only layers with experts leave out
    /// `dense_layers`.
    pub fn write_placement(
        self,
        placement: &Placement,
        format: PlacementFormat,
        dense_layers: &[usize],
    ) -> Result<()> {
        let rows = placement.rows().enumerate().filter(|(layer, _)| !dense_layers.contains(layer));
        let (rows, topology) = (rows.collect::<Vec<_>>(), placement.topology());
        let width = topology.slots_per_rank();
        if format == PlacementFormat::Ascend
            && let Some((layer, rank, expert)) = duplicate(&rows, width)
        {
            let fault = format!("rank {rank} would hold expert {expert} of layer {layer} twice");
            return Err(self.error(format!("{fault}, which vllm-ascend does not allow")));
        }
        self.write(|file| match format {
            PlacementFormat::Sglang => {
                write_table(file, "physical_to_logical_map", placement.rows())
            }
            PlacementFormat::Ascend => write_ascend(file, &rows, width),
            PlacementFormat::Trtllm => write_trtllm(file, &rows, topology.slots()),
        })
    }
}

/// A JSON object with one key.
pub(crate) fn write_table<'a, T: Display + 'a>(
    file: &mut dyn Write,
    key: &str,
    rows: impl Iterator<Item = &'a [T]>,
) -> io::Result<()> {
    let rows = joined(rows.map(|row| format!("  {}", list(row))), ",\n");
    writeln!(file, "{{\"{key}\": [\n{rows}\n]}}")
}

fn write_ascend(file: &mut dyn Write, rows: &Rows, width: usize) -> io::Result<()> {
    let layers = rows.iter().enumerate().map(|(position, (_, row))| {
        let devices = row.chunks(width).enumerate().map(|(rank, experts)| {
            format!("    {{\"device_id\": {rank}, \"device_expert\": {}}}", list(experts))
        });
        let head = format!("\"layer_id\": {position}, \"device_count\": {}", row.len() / width);
        format!("  {{{head}, \"device_list\": [\n{}\n  ]}}", joined(devices, ",\n"))
    });
    let layers = joined(layers, ",\n");
    writeln!(file, "{{\"moe_layer_count\": {}, \"layer_list\": [\n{layers}\n]}}", rows.len())
}

fn write_trtllm(file: &mut dyn Write, rows: &Rows, slots: usize) -> io::Result<()> {
    writeln!(file, "num_slots: {slots}\nlayer_updates_per_iter: 0\ninitial_global_assignments:")?;
    rows.iter().try_for_each(|(layer, row)| writeln!(file, "  {layer}: {}", list(row)))
}

fn list(values: &[impl Display]) -> String {
    format!("[{}]", joined(values.iter().map(ToString::to_string), ", "))
}

fn joined(parts: impl Iterator<Item = String>, separator: &str) -> String {
    parts.collect::<Vec<_>>().join(separator)
}

/// A layer, a rank, and an expert that is there twice.
fn duplicate(rows: &Rows, width: usize) -> Option<(usize, usize, u32)> {
    rows.iter().find_map(|&(layer, row)| {
        row.chunks(width).enumerate().find_map(|(rank, experts)| {
            let mut sorted = experts.to_vec();
            sorted.sort_unstable();
            sorted.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| (layer, rank, pair[0]))
        })
    })
}
