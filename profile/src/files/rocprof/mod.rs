//! rocprofv3's kernel dispatches, and its JSON. Numbers are floats, since a script may save them so.

#[cfg(feature = "rpd")]
pub(crate) mod csv;

use std::collections::HashMap;
use std::ops::Range;

use serde::Deserialize;

use super::events::Text;

/// One run of a kernel.
pub(crate) struct Dispatch<'a> {
    pub gpu: u64,
    pub name: &'a str,
    pub ns: Range<f64>,
}

/// Takes a dispatch, or refuses it with a reason.
pub(crate) type Sink<'a> = dyn FnMut(Dispatch<'_>) -> Result<(), String> + 'a;

/// An item of the list under `rocprofiler-sdk-tool`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Process {
    agents: Vec<Agent>,
    kernel_symbols: Vec<Symbol>,
    buffer_records: Records,
}

#[derive(Debug, Deserialize)]
struct Handle {
    handle: f64,
}

#[derive(Debug, Deserialize)]
struct Agent {
    id: Handle,
    node_id: f64,
}

#[derive(Debug, Deserialize)]
struct Symbol {
    kernel_id: f64,
    #[serde(default)]
    kernel_name: Text,
    #[serde(default)]
    formatted_kernel_name: Text,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Records {
    kernel_dispatch: Vec<Record>,
}

#[derive(Debug, Deserialize)]
struct Record {
    start_timestamp: f64,
    end_timestamp: f64,
    dispatch_info: Information,
}

#[derive(Debug, Deserialize)]
struct Information {
    agent_id: Handle,
    kernel_id: f64,
}

impl Process {
    pub fn for_each(&self, sink: &mut Sink<'_>) -> Result<(), String> {
        // A handle differs from process to process, and a node's number does not.
        let nodes: HashMap<_, _> =
            self.agents.iter().map(|it| (it.id.handle as u64, it.node_id as u64)).collect();
        let symbols: HashMap<_, _> =
            self.kernel_symbols.iter().map(|it| (it.kernel_id as u64, it)).collect();
        for record in &self.buffer_records.kernel_dispatch {
            let Information { agent_id, kernel_id } = &record.dispatch_info;
            let symbol = symbols.get(&(*kernel_id as u64));
            let symbol = symbol.ok_or_else(|| format!("kernel {kernel_id} has no symbol"))?;
            let Text(name) = match symbol.formatted_kernel_name.0.is_empty() {
                true => &symbol.kernel_name,
                false => &symbol.formatted_kernel_name,
            };
            let agent = agent_id.handle as u64;
            let gpu = nodes.get(&agent).copied().unwrap_or(agent);
            sink(Dispatch { gpu, name, ns: record.start_timestamp..record.end_timestamp })?;
        }
        Ok(())
    }
}
