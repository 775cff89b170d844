use serde_json::value::{RawValue, to_raw_value};

use crate::error::Reason;

/// Values in a file, with aliases expanded: four times 128 layers of 4,096 slots.
const MAX_VALUES: usize = 1 << 21;

pub(super) fn to_json(text: &str) -> Result<Box<RawValue>, Reason> {
    let mut budget = serde_saphyr::Budget::default();
    (budget.max_nodes, budget.max_events) = (MAX_VALUES, 2 * MAX_VALUES);
    // PyYAML writes one anchor and many aliases if every layer has the same list.
    budget.enforce_alias_anchor_ratio = false;
    let mut options = serde_saphyr::Options::default();
    (options.budget, options.with_snippet) = (Some(budget), false);
    let invalid = |cause: &dyn std::fmt::Display| format!("is not valid YAML: {cause}");
    let value: serde_json::Value =
        serde_saphyr::from_str_with_options(text, options).map_err(|cause| invalid(&cause))?;
    to_raw_value(&value).map_err(|cause| invalid(&cause))
}
