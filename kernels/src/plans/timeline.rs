use moeity_core::Result;
use moeity_core::ops::RawStream;
use moeity_core::ops::timeline::MarkCall;

use super::{Grid, Launcher};
use crate::Family;
use crate::arguments::MarkArgs;
use crate::twin::Pointer;

impl Launcher {
    /// # Safety
    ///
    /// As for [`moeity_core::ops::Operations::mark`].
    pub(super) unsafe fn launch_mark(&self, stream: RawStream, call: &MarkCall) -> Result<()> {
        let [payload0, payload1, payload2, payload3] = call.payload;
        let (counts, experts) = call.counts.unzip();
        let experts = experts.unwrap_or(0);
        let argument = MarkArgs {
            ring: call.ring.into(),
            state: call.state.into(),
            counts: Pointer::to(counts, experts),
            capacity: call.capacity as u64,
            payload0,
            payload1,
            payload2,
            payload3,
            kind: call.kind as u32,
            experts: experts as u32,
        };
        let grid = Grid { blocks: 1, threads: 64, shared_bytes: 0 };
        // SAFETY: the kernel stays within the call's memory, for which the caller vouches.
        unsafe { self.launch(stream, Family::Mark.kernel(), grid, &argument) }
    }
}
