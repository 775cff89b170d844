//! The steps that an engine's annotations mark.

use std::ops::Range;

use moeity_core::PassKind;

#[derive(Clone, Debug)]
pub(super) struct Annotation {
    pub kind: PassKind,
    pub time: Range<f64>,
    /// Otherwise it is PyTorch's `ProfilerStep#N`.
    is_engines: bool,
    is_on_device: bool,
}

impl Annotation {
    /// `None` if `name` marks no step.
    pub fn new(name: &str, time: Range<f64>, is_on_device: bool) -> Option<Self> {
        let engines = of_vllm(name).or_else(|| of_sglang(name));
        let kind = engines.or(name.starts_with("ProfilerStep#").then_some(PassKind::Untagged))?;
        Some(Self { kind, time, is_engines: engines.is_some(), is_on_device })
    }
}

/// `execute_context_1(888)_generation_0(0)` counts the requests of each kind. A detailed one has
/// the step's tokens after `execute_`.
fn of_vllm(name: &str) -> Option<PassKind> {
    let rest = name.strip_prefix("execute_")?;
    let requests = |kind| rest.split_once(kind)?.1.split_once('(')?.0.parse::<u64>().ok();
    Some(match (requests("context_")?, requests("_generation_")?) {
        (0, 0) => PassKind::Untagged,
        (0, _) => PassKind::Decode,
        _ => PassKind::Prefill,
    })
}

/// `step[EXTEND bs=2 toks=64]` names the forward mode.
fn of_sglang(name: &str) -> Option<PassKind> {
    Some(match name.strip_prefix("step[")?.split_once(" bs=")?.0 {
        "EXTEND" | "MIXED" | "SPLIT_PREFILL" => PassKind::Prefill,
        "DECODE" | "VERIFY" | "TARGET_VERIFY" => PassKind::Decode,
        _ => PassKind::Untagged,
    })
}

/// One process's steps.
pub(super) struct Steps {
    /// In order.
    pub all: Vec<Annotation>,
    /// The host runs ahead, so its annotation holds a kernel's launch and not the kernel.
    goes_by_launch: bool,
}

impl Steps {
    pub fn new(mut all: Vec<Annotation>, has_launches: bool) -> Self {
        let has_engines = all.iter().any(|it| it.is_engines);
        all.retain(|it| it.is_engines == has_engines);
        let has = |side| all.iter().any(|it| it.is_on_device == side);
        let is_on_device = has(true) && !(has(false) && has_launches);
        all.retain(|it| it.is_on_device == is_on_device);
        all.sort_by(|a, b| a.time.start.total_cmp(&b.time.start));
        // A step is drawn again on each stream that it used.
        all.dedup_by(|later, earlier| {
            let is_same = later.time.start.midpoint(later.time.end) < earlier.time.end;
            if is_same {
                earlier.time.end = earlier.time.end.max(later.time.end);
            }
            is_same
        });
        Self { all, goes_by_launch: has_launches && !is_on_device }
    }

    /// The step of a kernel that was launched and started at these times.
    pub fn find(&self, launch: Option<f64>, start: f64) -> Option<usize> {
        let time = if self.goes_by_launch { launch? } else { start };
        let index = self.all.partition_point(|it| it.time.start <= time).checked_sub(1)?;
        Some(index).filter(|&index| time < self.all[index].time.end)
    }

    /// An engine also annotates rounds of its scheduler that launch nothing.
    pub fn count(&self, with_kernels: usize) -> u64 {
        let is_engines = self.all.first().is_some_and(|it| it.is_engines);
        (if is_engines && with_kernels > 0 { with_kernels } else { self.all.len() }) as u64
    }
}
