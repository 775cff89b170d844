//! Tables of numbers, which every reader of load and placement gives.

use crate::error::Reason;

/// Numbers in one table: twice the largest placement.
pub(crate) const MAX_TABLE: usize = 1 << 23;

/// Rows of numbers, all of one length.
#[derive(Clone, Default)]
pub(crate) struct Table {
    pub rows: usize,
    pub cols: usize,
    pub values: Vec<f64>,
}

/// Gets each table of a stack in turn.
pub(crate) type TableVisitor<'a> = &'a mut dyn FnMut(&Table) -> Result<(), Reason>;
