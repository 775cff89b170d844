//! The host's operators, which stand in for the kernels of a trace that has none.

use std::collections::HashMap;

use crate::report::digest::Operations;
use crate::report::part::Part;

/// Operators of further threads, or deeper in, count with those inside them.
const MAX_NESTING: usize = 1024;

#[derive(Default)]
pub(super) struct Operators {
    pub operations: Operations,
    /// Each thread's operators that the next may lie inside.
    open: HashMap<String, Vec<Operator>>,
}

pub(super) struct Operator {
    pub name: String,
    pub part: Part,
    pub start: f64,
    pub end: f64,
}

impl Operators {
    /// Takes an operator's `us` out of the one around it. PyTorch lists them as they began.
    pub fn nest(&mut self, thread: String, operator: Operator, us: f64) {
        /// Times are rounded to this.
        const SLACK_US: f64 = 0.002;
        if self.open.len() >= MAX_NESTING && !self.open.contains_key(&thread) {
            return;
        }
        let (open, Operator { start, end, .. }) = (self.open.entry(thread).or_default(), &operator);
        while open.pop_if(|outer| *start < outer.start || *end > outer.end + SLACK_US).is_some() {}
        if let Some(outer) = open.last() {
            self.operations.entry(&outer.name).subtract(outer.part, us);
        }
        if open.len() < MAX_NESTING {
            open.push(operator);
        }
    }
}
