//! PyTorch's plain tensors, without running Python code. `_arrays.py` serves all else, and explains errors.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use crate::call::Object;
use crate::device::arrays;

struct Torch {
    /// A subclass may have no memory, or an export of its own.
    plain_types: [Py<PyAny>; 2],
    to_dlpack: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    empty_like: Py<PyAny>,
    /// Its names include those of the types.
    module: Py<PyAny>,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

/// Called when `_arrays.py` has met a tensor, since we never import PyTorch.
pub fn learn(py: Python<'_>) -> PyResult<()> {
    let read = || {
        let (tensor, parameter, to_dlpack, is_grad_enabled, empty_like, module) =
            arrays(py)?.call_method0("torch_entries")?.extract()?;
        let plain_types = [tensor, parameter];
        Ok(Torch { plain_types, to_dlpack, is_grad_enabled, empty_like, module })
    };
    TORCH.get_or_try_init(py, read).map(drop)
}

fn if_plain<'py>(object: &Object<'py>) -> Option<&'py Torch> {
    let kind = object.get_type_ptr().cast();
    TORCH.get(object.py()).filter(|torch| torch.plain_types.iter().any(|it| it.as_ptr() == kind))
}

/// A plain tensor's capsule, and its storage if it `may_move`.
pub fn lend<'py>(
    object: &Object<'py>,
    may_move: bool,
) -> Option<(Object<'py>, Option<Object<'py>>)> {
    let (py, torch) = (object.py(), if_plain(object)?);
    let is_true = |found: PyResult<Object<'py>>| found.and_then(|it| it.is_truthy()).ok();
    if may_move
        && is_true(object.getattr(intern!(py, "requires_grad")))?
        && is_true(torch.is_grad_enabled.bind(py).call0())?
    {
        return None;
    }
    let storage = may_move.then(|| object.call_method0(intern!(py, "untyped_storage")));
    let storage = storage.transpose().ok()?;
    Some((torch.to_dlpack.bind(py).call1((object,)).ok()?, storage))
}

/// A new tensor on the device of `like`, if that is a plain one. `is_twin` says that `like` has the
/// shape and the type.
pub fn empty<'py>(
    like: &Object<'py>,
    dimensions: &[usize],
    dtype: &str,
    is_twin: bool,
) -> Option<PyResult<Object<'py>>> {
    let (py, torch) = (like.py(), if_plain(like)?);
    if is_twin {
        // Our inputs' rows are contiguous and in order, so the twin is contiguous.
        return Some(torch.empty_like.bind(py).call1((like,)));
    }
    let make = || {
        let options = pyo3::types::PyDict::new(py);
        options.set_item(intern!(py, "dtype"), torch.module.bind(py).getattr(dtype)?)?;
        like.call_method(intern!(py, "new_empty"), (PyTuple::new(py, dimensions)?,), Some(&options))
    };
    Some(make())
}
