//! The bytes that ranks swap at set-up: lines of `field=value`, padded with zeros.

use std::fmt::Write;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::LazyLock;

use super::geometry::Geometry;
use crate::{Error, Result};

/// The length of every [`Endpoint::address`](crate::Endpoint::address).
pub const ADDRESS_BYTES: usize = 1024;

const FIRST_FIELD: &str = "moeity version";

/// Where a rank's arena is.
#[derive(Clone, Debug, Hash)]
pub(super) struct Location {
    pub process: u64,
    /// Finds it within its process.
    pub key: u64,
    /// Opens it from another.
    pub handle: Vec<u8>,
}

/// A hash whose keys no other process has, unless it is a fork of this one.
pub(super) fn fingerprint(value: impl Hash) -> u64 {
    static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEYS.hash_one(value)
}

/// Tells this process from all others.
pub(super) fn this_process() -> u64 {
    fingerprint(std::process::id())
}

/// All that ranks must agree on.
pub(super) struct Agreement(Vec<(&'static str, String)>);

impl Agreement {
    pub fn new(geometry: &Geometry, backend: &str) -> Self {
        let (exchange, spec, payload) = (&geometry.spec, geometry.spec.spec, geometry.spec.payload);
        let scales = payload.scales.map(|(dtype, columns)| format!("{columns} of {dtype}"));
        let limit = exchange.max_rounds.map(|rounds| rounds.to_string());
        // Sources come before what follows from them, so that the first difference is the cause.
        Self(vec![
            (FIRST_FIELD, env!("CARGO_PKG_VERSION").into()),
            ("backend", backend.into()),
            ("transport", format!("{:?}", exchange.transport)),
            ("low_latency", exchange.low_latency.to_string()),
            ("ranks", exchange.ranks.to_string()),
            ("experts", spec.experts.to_string()),
            ("top_k", spec.top_k.to_string()),
            ("identity_experts", spec.identity_experts.to_string()),
            ("fused_shared_experts", spec.fused_shared_experts.to_string()),
            (
                "expert_slots",
                exchange.expert_slots.map_or("none".into(), |slots| slots.to_string()),
            ),
            ("weight_on_input", spec.weight_on_input.to_string()),
            ("max_tokens", exchange.max_tokens.to_string()),
            ("hidden", exchange.hidden.to_string()),
            ("dtype", exchange.dtype.to_string()),
            ("payload", format!("{} of {}", payload.columns, payload.dtype)),
            ("scales", scales.unwrap_or("none".into())),
            ("by_token", exchange.by_token.to_string()),
            ("pre_reduced", geometry.reduces.to_string()),
            ("weights_applied", exchange.weights_applied.to_string()),
            ("layout", format!("{:?}", exchange.layout.arrangement)),
            ("capacity", geometry.capacity.to_string()),
            ("max_rounds", limit.unwrap_or("unlimited".into())),
        ])
    }

    pub fn address(&self, rank: usize, location: &Location) -> Vec<u8> {
        let mut text = String::new();
        for (field, value) in &self.0 {
            let _ = writeln!(text, "{field}={value}");
        }
        let Location { process, key, handle } = location;
        let _ = write!(text, "rank={rank}\nprocess={process}\nkey={key}\nhandle=");
        handle.iter().for_each(|byte| _ = write!(text, "{byte:02x}"));
        let mut bytes = (text + "\n").into_bytes();
        bytes.resize(ADDRESS_BYTES, 0);
        bytes
    }

    /// Checks that `address` is of rank `peer` of the same exchange.
    pub fn read(&self, peer: usize, address: &[u8]) -> Result<Location> {
        let damaged = || Error::invalid("addresses", format!("hold no address at index {peer}"));
        let text = str::from_utf8(address).ok();
        let text = text.filter(|text| text.len() == ADDRESS_BYTES && text.starts_with(FIRST_FIELD));
        let mut lines = text.ok_or_else(damaged)?.split('\n');
        // The version comes first, so the order of the rest is known.
        let mut value = |field: &str| {
            let value = lines.next().and_then(|line| line.strip_prefix(field)?.strip_prefix('='));
            value.ok_or_else(damaged)
        };
        for (field, ours) in &self.0 {
            let theirs = value(field)?;
            if theirs != ours {
                return Err(Error::Mismatch {
                    peer,
                    field: (*field).into(),
                    ours: ours.clone(),
                    theirs: theirs.into(),
                });
            }
        }
        let mut number = |field| value(field)?.parse::<u64>().map_err(|_| damaged());
        let (rank, process, key) = (number("rank")?, number("process")?, number("key")?);
        if rank != peer as u64 {
            let reason = format!("must be in rank order, but index {peer} holds rank {rank}'s");
            return Err(Error::invalid("addresses", reason));
        }
        let digits = value("handle")?;
        let byte = |at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
        let handle = (0..digits.len()).step_by(2).map(byte).collect::<Option<_>>();
        Ok(Location { process, key, handle: handle.ok_or_else(damaged)? })
    }
}
