//! Rows that are quantised already. The library carries their bytes, and this remembers their types.

use moeity::View;

use crate::call::{Call, Object};
use crate::dlpack::Array;
use crate::element::Element;
use crate::error::Result;

/// The types that an exchange's spec names for what is dispatched.
#[derive(Clone, Copy, Default)]
pub struct Payload {
    pub rows: Option<Element>,
    pub scales: Option<Element>,
    /// A type in its batches that NumPy does not have.
    pub beyond_numpy: Option<Element>,
}

impl Payload {
    pub fn call<'py>(&self, hidden: &Object<'py>) -> Result<Call<'py>> {
        Call::beginning_with("hidden", hidden, Array::carried("hidden", hidden, self.rows)?)
    }

    pub fn scales<'c, 'py>(
        &self,
        call: &'c Call<'py>,
        scales: &Option<Object<'py>>,
    ) -> Result<Option<View<'c>>> {
        let read = |scales| call.read("scales", Array::carried("scales", scales, self.scales)?);
        scales.as_ref().map(read).transpose()
    }
}
