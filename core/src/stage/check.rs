//! Turning views into matrices that a backend may trust.

use crate::ops::{Address, Matrix};
use crate::{Backend, DType, Error, Result, Stream, View, ViewMut};

const SCRATCH_ALIGNMENT: usize = 64;

/// What to ask of a caller, whose scratch may start anywhere.
pub(crate) fn scratch_bytes(needed: usize) -> usize {
    if needed == 0 { 0 } else { needed.saturating_add(SCRATCH_ALIGNMENT) }
}

impl Stream {
    #[inline]
    pub(crate) fn serves(&self, backend: &Backend) -> Result<()> {
        if self.backend.id == backend.id || (self.backend.info().is_host && backend.info().is_host)
        {
            return Ok(());
        }
        Err(Error::invalid("stream", "belongs to another backend than the plan"))
    }

    /// A matrix with any row stride.
    #[inline]
    pub(crate) fn matrix(
        &self,
        argument: &'static str,
        view: View<'_>,
        dtypes: &[DType],
        shape: [usize; 2],
    ) -> Result<Matrix> {
        self.admit(argument, view.place)?;
        view.check_dtype(argument, dtypes)?;
        if [view.rows(), view.cols()] != shape {
            return Err(view.wrong_shape(argument, format!("{shape:?}")));
        }
        Ok(view.matrix)
    }

    /// A contiguous matrix.
    #[inline]
    pub(crate) fn dense(
        &self,
        argument: &'static str,
        view: View<'_>,
        dtypes: &[DType],
        shape: [usize; 2],
    ) -> Result<Matrix> {
        self.matrix(argument, view, dtypes, shape)?;
        view.check_contiguous(argument)?;
        Ok(Matrix::dense(view.matrix.address, view.dtype(), shape[0], shape[1]))
    }

    /// Exactly `len` contiguous elements, as one row.
    #[inline]
    pub(crate) fn vector(
        &self,
        argument: &'static str,
        view: View<'_>,
        dtypes: &[DType],
        len: usize,
    ) -> Result<Matrix> {
        if view.matrix.elements() != len {
            return Err(view.wrong_shape(argument, format!("{len} elements")));
        }
        self.prefix(argument, view, dtypes, len)
    }

    /// The first `len` of at least that many contiguous elements, as one row.
    #[inline]
    pub(crate) fn prefix(
        &self,
        argument: &'static str,
        view: View<'_>,
        dtypes: &[DType],
        len: usize,
    ) -> Result<Matrix> {
        self.dense(argument, view, dtypes, [view.rows(), view.cols()])?;
        if view.matrix.elements() < len {
            return Err(view.wrong_shape(argument, format!("at least {len} elements")));
        }
        Ok(Matrix::dense(view.matrix.address, view.dtype(), 1, len))
    }

    /// `needed` aligned bytes within a caller's scratch.
    pub(crate) fn scratch(&self, view: Option<&ViewMut<'_>>, needed: usize) -> Result<Address> {
        let wanted = scratch_bytes(needed);
        let bytes = view.map_or(0, |view| view.view.rows() * view.view.matrix.row_bytes());
        if bytes < wanted {
            let reason = format!("has {bytes} bytes, but this batch needs {wanted}");
            return Err(Error::invalid("scratch", reason));
        }
        let Some(view) = view.filter(|_| needed > 0) else { return Ok(Address(0)) };
        self.prefix("scratch", view.view, &[view.view.dtype()], 0)?;
        Ok(Address(view.view.address().next_multiple_of(SCRATCH_ALIGNMENT as u64)))
    }
}
