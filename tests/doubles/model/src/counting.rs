//! Sums the counts of the launches that run as PTX, for a test.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Mutex;

use moeity_ptx::{Counts, Kernel, Launch};

use crate::control::say;

/// What some launches executed.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Counted {
    /// In all of their kernels.
    pub all: Counts,
    /// In the loops that multiply matrices.
    pub main_loop: Counts,
}

#[derive(Default)]
struct Counting {
    watched: Range<usize>,
    counted: Counted,
    conflicts: BTreeSet<String>,
}

static COUNTING: Mutex<Option<Counting>> = Mutex::new(None);

/// Counts the launches that run from now on. Of global memory, only loads from `watched` count.
pub fn begin_counting(watched: Range<usize>) {
    *COUNTING.lock().unwrap() = Some(Counting { watched, ..Counting::default() });
}

/// Stops counting, and prints each instruction of a main loop that had bank conflicts.
pub fn end_counting() -> Counted {
    let Counting { counted, conflicts, .. } = COUNTING.lock().unwrap().take().unwrap_or_default();
    conflicts.iter().for_each(|conflict| say(conflict));
    counted
}

/// # Safety
///
/// As for [`Kernel::run`].
pub(crate) unsafe fn run(kernel: &Kernel, launch: &Launch<'_>) -> moeity_ptx::Result {
    let watched = COUNTING.lock().unwrap().as_ref().map(|counting| counting.watched.clone());
    let Some(watched) = watched else {
        // SAFETY: the caller's promise.
        return unsafe { kernel.run(launch) };
    };
    // SAFETY: the caller's promise.
    let report = unsafe { kernel.count(launch, watched) }?;
    if let Some(Counting { counted, conflicts, .. }) = &mut *COUNTING.lock().unwrap() {
        counted.all += report.all;
        counted.main_loop += report.main_loop;
        conflicts.extend(report.conflicts);
    }
    Ok(())
}
