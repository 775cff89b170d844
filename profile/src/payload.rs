//! The four words that travel with a mark. A graph replays them, so they are all that is known of it.

use moeity_core::timeline::MarkKind;
use moeity_core::{DType, PassKind, Shape};

use crate::Activity;

pub(crate) const DTYPES: [DType; 9] = {
    use DType::*;
    [F32, F16, BF16, I32, U32, I64, U8, F8E4M3Fn, F8E4M3Fnuz]
};

/// What happens at a mark.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Action {
    OpenStep(u64, PassKind),
    CloseStep,
    Begin(Label),
    /// Ends a span and begins another.
    Next(Label),
    End,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Label {
    pub tag: u16,
    /// Below `u16::MAX`.
    pub layer: Option<u16>,
    pub activity: Activity,
    pub has_counts: bool,
    /// Each side fits 32 bits.
    pub shape: Option<Shape>,
    pub bytes: f32,
    pub flops: f32,
}

impl Action {
    pub fn kind(self) -> MarkKind {
        match self {
            Self::OpenStep(..) => MarkKind::OpenStep,
            Self::CloseStep => MarkKind::CloseStep,
            Self::Begin(_) | Self::Next(_) => MarkKind::Begin,
            Self::End => MarkKind::End,
        }
    }

    /// `queued` is the host's clock, which a mark in a graph does not have.
    pub fn encode(self, queued: Option<u64>) -> [u64; 4] {
        let (code, [head, second, third]) = match self {
            Self::OpenStep(number, kind) => (0, [0, number, kind as u64]),
            Self::CloseStep => (1, [0; 3]),
            Self::Begin(label) => (2, label.encode()),
            Self::Next(label) => (3, label.encode()),
            Self::End => (4, [0; 3]),
        };
        [head | code, second, third, queued.unwrap_or(u64::MAX)]
    }

    pub fn decode([head, second, third, queued]: [u64; 4]) -> (Self, Option<u64>) {
        let action = match head as u8 {
            0 => Self::OpenStep(second, PassKind::from_code(third as u32).unwrap_or_default()),
            1 => Self::CloseStep,
            2 => Self::Begin(Label::decode([head, second, third])),
            3 => Self::Next(Label::decode([head, second, third])),
            _ => Self::End,
        };
        (action, (queued != u64::MAX).then_some(queued))
    }
}

impl Label {
    /// The lowest byte stays free for the action.
    fn encode(self) -> [u64; 3] {
        let dtype = self.shape.and_then(|shape| DTYPES.iter().position(|&it| it == shape.0));
        let dtype = dtype.map_or(u8::MAX, |code| code as u8);
        let (rows, cols) = self.shape.map_or((0, 0), |(_, rows, cols)| (rows as u32, cols as u32));
        let ([t0, t1], [l0, l1]) =
            (self.tag.to_le_bytes(), self.layer.unwrap_or(u16::MAX).to_le_bytes());
        let head = [0, self.activity as u8, self.has_counts as u8, dtype, t0, t1, l0, l1];
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        [
            u64::from_le_bytes(head),
            pair(rows, cols),
            pair(self.bytes.to_bits(), self.flops.to_bits()),
        ]
    }

    fn decode([head, shape, cost]: [u64; 3]) -> Self {
        let [_, activity, has_counts, dtype, t0, t1, l0, l1] = head.to_le_bytes();
        let (rows, cols) = (shape as u32 as usize, (shape >> 32) as usize);
        Self {
            tag: u16::from_le_bytes([t0, t1]),
            layer: Some(u16::from_le_bytes([l0, l1])).filter(|&layer| layer != u16::MAX),
            activity: Activity::ALL.get(activity as usize).copied().unwrap_or_default(),
            has_counts: has_counts != 0,
            shape: DTYPES.get(dtype as usize).map(|&dtype| (dtype, rows, cols)),
            bytes: f32::from_bits(cost as u32),
            flops: f32::from_bits((cost >> 32) as u32),
        }
    }
}
