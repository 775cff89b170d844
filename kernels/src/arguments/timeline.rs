//! The argument of a mark, and the numbers of its ring.

use moeity_core::ops::timeline::{MARK_WORDS, MarkKind, STATE_WORDS, gate, header};

use crate::twin::{Pointer, Twin, twins};

twins! {
    struct MarkState {
        next: u64,
        limit: u64,
        gate: u64,
        lost: u64,
        steps: u64,
    }

    struct MarkArgs {
        ring: Pointer<u64>,
        state: Pointer<MarkState>,
        counts: Pointer<u32>,
        capacity: u64,
        payload0: u64,
        payload1: u64,
        payload2: u64,
        payload3: u64,
        kind: u32,
        experts: u32,
    }
}

const _: () = assert!(size_of::<MarkState>() == STATE_WORDS * size_of::<u64>());

pub(crate) fn constants() -> String {
    let numbers = [
        ("MARK_WORDS", MARK_WORDS as u64),
        ("MARK_OPEN_STEP", MarkKind::OpenStep as u64),
        ("MARK_CLOSE_STEP", MarkKind::CloseStep as u64),
        ("MARK_BEGIN", MarkKind::Begin as u64),
        ("GATE_CLOSED", gate::CLOSED),
        ("GATE_OPEN", gate::OPEN),
        ("GATE_FULL", gate::FULL),
        ("GATE_REFUSED", gate::REFUSED),
        ("RING_WRITTEN", header::WRITTEN as u64),
        ("RING_TAKEN", header::TAKEN as u64),
        ("RING_LOST", header::LOST as u64),
        ("RING_STEPS", header::STEPS as u64),
        ("RING_HEADER", header::WORDS as u64),
    ];
    numbers
        .map(|(name, value)| format!("[[maybe_unused]] constexpr u32 {name} = {value}u;\n"))
        .concat()
}
