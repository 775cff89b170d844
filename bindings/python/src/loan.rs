//! Arrays that are kept between calls, while their owner may move them.

use std::collections::HashSet;
use std::ops::Range;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::call::Call;
use crate::device::Device;
use crate::dlpack::{Array, hull};
use crate::error::Result;
use crate::sharing;
use crate::storage::Storage;

/// The arrays of one argument.
pub struct Loan {
    pub argument: &'static str,
    pub arrays: Vec<Array>,
    /// One array for each storage, so that a stack of matrices is looked at once.
    watched: Vec<usize>,
    /// Around all the arrays, which spares most calls a look at each.
    hull: Range<u64>,
}

impl Loan {
    pub fn new(py: Python<'_>, argument: &'static str, mut arrays: Vec<Array>) -> Result<Self> {
        arrays.iter_mut().try_for_each(|array| array.anchor(py, argument))?;
        let mut seen = HashSet::new();
        let mut is_first =
            |array: &Array| array.storage.iter().any(|it| seen.insert(it.identity()));
        let watched: Vec<_> = (0..arrays.len()).filter(|&index| is_first(&arrays[index])).collect();
        let on_host =
            watched.iter().map(|&index| &arrays[index]).filter(|it| it.device == Device::HOST);
        on_host.flat_map(|it| &it.storage).try_for_each(|it| sharing::guard(it.object(py)))?;
        Ok(Self { argument, hull: hull_of(&arrays), arrays, watched })
    }

    fn any_storage(&self, test: impl Fn(&Storage) -> PyResult<bool>) -> PyResult<bool> {
        let storages = self.watched.iter().flat_map(|&index| &self.arrays[index].storage);
        storages.map(test).find(|found| !matches!(found, Ok(false))).unwrap_or(Ok(false))
    }

    pub fn has_changed(&self, py: Python<'_>) -> PyResult<bool> {
        self.any_storage(|storage| storage.has_changed(py))
    }

    /// Takes the arrays where they are now. After an error, some may be stale.
    pub fn follow(&mut self, py: Python<'_>) -> Result<()> {
        self.arrays.iter_mut().try_for_each(|array| array.follow(py, self.argument))?;
        self.hull = hull_of(&self.arrays);
        Ok(())
    }

    /// Refuses a call that writes these arrays.
    pub fn refuse_writes(&self, call: &Call<'_>) -> Result<()> {
        let check =
            |span| call.keep_outputs_from(span, || format!("the experts' `{}`", self.argument));
        check(self.hull.clone())
            .or_else(|_| self.arrays.iter().map(Array::span).try_for_each(check))
    }

    /// After a call that ran without the GIL: its result is worthless if the arrays moved meanwhile.
    pub fn confirm(&self, py: Python<'_>) -> PyResult<()> {
        if self.any_storage(|storage| storage.has_moved(py))? {
            let message = format!("the experts' `{}` was moved during the call", self.argument);
            return Err(PyRuntimeError::new_err(message));
        }
        Ok(())
    }
}

fn hull_of(arrays: &[Array]) -> Range<u64> {
    arrays.iter().map(Array::span).reduce(hull).unwrap_or_default()
}
