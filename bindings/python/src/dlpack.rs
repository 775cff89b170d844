//! Arrays in and out by DLPack 1, and by the capsules from before it had a version.

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::ptr::null_mut;

use moeity::{DType, View, ViewMut};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};
use pyo3::{ffi, intern};

use crate::device::{Device, arrays};
use crate::element::Element;
use crate::error::{Result, invalid, wrong_type};
use crate::storage::Storage;
use crate::torch;

const VERSIONED: &CStr = c"dltensor_versioned";
const UNVERSIONED: &CStr = c"dltensor";
const READ_ONLY: u64 = 1;

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: Device,
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

/// A caller's array as a matrix whose rows are all dimensions but the last.
pub struct Array {
    /// Never consumed, so it keeps the array until it is dropped.
    _capsule: Py<PyCapsule>,
    object: Py<PyAny>,
    /// Keeps NumPy's memory in place.
    _pin: Option<Py<PyAny>>,
    /// PyTorch's memory cannot be kept in place, so it is watched.
    pub storage: Option<Storage>,
    view: View<'static>,
    pub device: Device,
    pub dimensions: Vec<usize>,
    pub is_read_only: bool,
}

impl Array {
    pub fn new(argument: &'static str, object: &Bound<'_, PyAny>) -> Result<Self> {
        Self::borrow(argument, object, true, None)
    }

    /// For an exchange's rows or scales, which have the `expected` type if its spec names one.
    pub fn carried(
        argument: &'static str,
        object: &Bound<'_, PyAny>,
        expected: Option<Element>,
    ) -> Result<Self> {
        Self::borrow(argument, object, true, expected)
    }

    /// For an array that we have just made, and that nobody else can move.
    pub fn unshared(argument: &'static str, object: &Bound<'_, PyAny>) -> Result<Self> {
        Self::borrow(argument, object, false, None)
    }

    fn borrow(
        argument: &'static str,
        object: &Bound<'_, PyAny>,
        may_move: bool,
        expected: Option<Element>,
    ) -> Result<Self> {
        let py = object.py();
        let in_python = || -> PyResult<_> {
            let arguments = (argument, object, may_move);
            let lent = arrays(py)?.call_method1(intern!(py, "borrow"), arguments)?;
            match lent.cast_exact::<PyTuple>() {
                Ok(pair) => torch::learn(py).and_then(|()| pair.extract()),
                Err(_) => Ok((lent, None)),
            }
        };
        let (capsule, storage) = torch::lend(object, may_move).map_or_else(in_python, Ok)?;
        let capsule = capsule.cast_into::<PyCapsule>().map_err(PyErr::from)?;
        // SAFETY: a capsule's name says which struct it holds, and the version leads that in all.
        let (tensor, flags) = unsafe {
            if let Ok(pointer) = capsule.pointer_checked(Some(VERSIONED)) {
                if pointer.cast::<u32>().read() != 1 {
                    return Err(wrong_type(argument, "is of a later major version of DLPack"));
                }
                let managed = pointer.cast::<Versioned>().as_ref();
                (&managed.tensor, managed.flags)
            } else {
                (
                    &capsule
                        .pointer_checked(Some(UNVERSIONED))?
                        .cast::<Unversioned>()
                        .as_ref()
                        .tensor,
                    0,
                )
            }
        };
        let numbers = |at: *const i64| match tensor.dimensions {
            // SAFETY: both arrays have an entry for each dimension, unless they are null.
            count @ 1.. if !at.is_null() => unsafe {
                std::slice::from_raw_parts(at, count as usize)
            },
            _ => &[],
        };
        let found = (tensor.code, tensor.bits, tensor.lanes);
        let known = expected.or_else(|| Element::from_dlpack(found));
        let Some(Element { dtype, .. }) = known.filter(|it| it.dlpack == found) else {
            let fault = match expected {
                Some(expected) => format!("but the spec has {}", expected.name),
                None => "which moeity does not take".into(),
            };
            let found = object.getattr("dtype")?;
            return Err(wrong_type(argument, format!("has type {found}, {fault}")));
        };
        let dimensions: Vec<_> = numbers(tensor.shape).iter().map(|&size| size as usize).collect();
        let strides = numbers(tensor.strides);
        let [rows, cols, stride] = as_matrix(&dimensions, strides).ok_or_else(|| {
            invalid(
                argument,
                format!("has shape {dimensions:?} and strides {strides:?}; it must be contiguous"),
            )
        })?;
        let (address, storage) =
            (tensor.data as u64 + tensor.byte_offset, storage.map(Storage::new).transpose()?);
        if let Some(storage) = &storage {
            storage.check(argument, span_at(address, dtype, [rows, cols, stride]))?;
        }
        // SAFETY: the memory is there, and callers give the view only to its device.
        let view = unsafe { View::from_raw(address, dtype, rows, cols, stride) };
        Ok(Self {
            view: view.map_err(|error| invalid(argument, format!("cannot be used: {error}")))?,
            device: Device::new(argument, (tensor.device.kind, tensor.device.ordinal))?,
            dimensions,
            is_read_only: flags & READ_ONLY != 0,
            _capsule: capsule.unbind(),
            object: object.clone().unbind(),
            _pin: None,
            storage,
        })
    }

    /// For an array that is kept while Python code runs: pins NumPy's memory, or finds its storage.
    pub fn anchor(&mut self, py: Python<'_>, argument: &'static str) -> Result<()> {
        if self.storage.is_none() {
            let (storage, pin): (Option<_>, _) =
                arrays(py)?.call_method1("anchor", (&self.object,))?.extract()?;
            (self.storage, self._pin) = (storage.map(Storage::new).transpose()?, pin);
        }
        self.storage.iter().try_for_each(|storage| storage.check(argument, self.span()))
    }

    /// Takes the array where its storage has gone.
    pub fn follow(&mut self, py: Python<'_>, argument: &'static str) -> Result<()> {
        let (Some(storage), view) = (&self.storage, self.view) else { return Ok(()) };
        let (storage, span) = storage.follow(py, self.span())?;
        storage.check(argument, span.clone())?;
        // SAFETY: as in `borrow`.
        self.view = unsafe {
            View::from_raw(span.start, view.dtype(), view.rows(), view.cols(), view.row_stride())
        }?;
        self.storage = Some(storage);
        Ok(())
    }

    /// # Safety
    ///
    /// The view goes only to the array's device, and not beyond the life of `self` or a change of
    /// its storage.
    pub unsafe fn view<'a>(&self) -> View<'a> {
        self.view
    }

    /// # Safety
    ///
    /// As for [`Self::view`]; and the array may be written, and overlaps no other of the call.
    pub unsafe fn view_mut<'a>(&self) -> moeity::Result<ViewMut<'a>> {
        let view = self.view;
        // SAFETY: the caller's promise.
        unsafe {
            ViewMut::from_raw(
                view.address(),
                view.dtype(),
                view.rows(),
                view.cols(),
                view.row_stride(),
            )
        }
    }

    pub fn span(&self) -> Range<u64> {
        span_of(self.view)
    }
}

/// From a view's first byte to its last.
pub fn span_of(view: View<'_>) -> Range<u64> {
    span_at(view.address(), view.dtype(), [view.rows(), view.cols(), view.row_stride()])
}

fn span_at(address: u64, dtype: DType, [rows, cols, stride]: [usize; 3]) -> Range<u64> {
    let elements = match rows.min(cols) {
        0 => 0,
        _ => (rows - 1).saturating_mul(stride).saturating_add(cols),
    };
    address..address.saturating_add(elements.saturating_mul(dtype.size()) as u64)
}

pub fn hull(a: Range<u64>, b: Range<u64>) -> Range<u64> {
    a.start.min(b.start)..a.end.max(b.end)
}

/// Rows, columns and the row stride, if rows are contiguous, evenly spaced and apart.
fn as_matrix(dimensions: &[usize], strides: &[i64]) -> Option<[usize; 3]> {
    let (&cols, leading) = dimensions.split_last().unwrap_or((&1, &[]));
    let rows = leading.iter().fold(1_usize, |rows, &size| rows.saturating_mul(size));
    if strides.is_empty() || rows == 0 || cols == 0 {
        return Some([rows, cols, cols]);
    } else if cols > 1 && strides[leading.len()] != 1 {
        return None;
    }
    let mut steps = leading.iter().zip(strides).rev().filter(|(size, _)| **size > 1).peekable();
    let stride = steps.peek().map_or(Some(cols), |(_, stride)| usize::try_from(**stride).ok())?;
    steps.try_fold(stride as i64, |expected, (&size, &found)| {
        (found == expected).then(|| found.saturating_mul(size as i64))
    })?;
    (stride >= cols).then_some([rows, cols, stride])
}

/// Memory of ours, for PyTorch or NumPy to adopt.
#[pyclass(frozen, module = "moeity")]
pub struct Exported {
    owner: Py<PyAny>,
    address: u64,
    element: Element,
    device: Device,
    /// The shape and the strides. A vector has only the second of each.
    layout: [i64; 4],
    is_vector: bool,
}

impl Exported {
    /// `owner` keeps the view's memory, and `element` is of the view's type.
    pub fn new(
        owner: Py<PyAny>,
        device: Device,
        view: View<'_>,
        element: Element,
        is_vector: bool,
    ) -> Self {
        let layout = [view.rows(), view.cols(), view.row_stride(), 1].map(|number| number as i64);
        Self { owner, address: view.address(), element, device, layout, is_vector }
    }
}

/// What a capsule points to. `managed` is first, so the two have one address.
#[repr(C)]
struct Parcel<M> {
    managed: M,
    layout: [i64; 4],
    owner: Py<PyAny>,
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: `capsule` boxed it, and DLPack calls a deleter once.
    let parcel = unsafe { Box::from_raw(managed.cast::<Parcel<M>>()) };
    // Attached, the owner goes now instead of at our next call.
    Python::try_attach(|_| drop(parcel));
}

/// A consumer renames the capsule, and then calls the deleter itself.
unsafe extern "C" fn delete_unless_consumed(capsule: *mut ffi::PyObject) {
    // SAFETY: Python calls this with a live capsule of ours, whose name says what it holds.
    unsafe {
        let held = |name: &CStr| {
            (ffi::PyCapsule_IsValid(capsule, name.as_ptr()) == 1)
                .then(|| ffi::PyCapsule_GetPointer(capsule, name.as_ptr()))
        };
        held(VERSIONED).into_iter().for_each(|pointer| delete::<Versioned>(pointer.cast()));
        held(UNVERSIONED).into_iter().for_each(|pointer| delete::<Unversioned>(pointer.cast()));
    }
}

impl Exported {
    fn capsule<'py, M>(
        &self,
        py: Python<'py>,
        name: &'static CStr,
        manage: impl FnOnce(Tensor) -> M,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (code, bits, lanes) = self.element.dlpack;
        let parcel = Box::into_raw(Box::<Parcel<M>>::new_uninit()).cast::<Parcel<M>>();
        // SAFETY: the parcel is written whole, stays where it is, and is freed by the deleter.
        unsafe {
            let shape = (&raw const (*parcel).layout).cast::<i64>().add(self.is_vector.into());
            let tensor = Tensor {
                data: self.address as *mut c_void,
                device: self.device,
                dimensions: if self.is_vector { 1 } else { 2 },
                code,
                bits,
                lanes,
                shape,
                strides: shape.add(2),
                byte_offset: 0,
            };
            parcel.write(Parcel {
                managed: manage(tensor),
                layout: self.layout,
                owner: self.owner.clone_ref(py),
            });
            Bound::from_owned_ptr_or_err(
                py,
                ffi::PyCapsule_New(parcel.cast(), name.as_ptr(), Some(delete_unless_consumed)),
            )
        }
    }
}

#[pymethods]
impl Exported {
    /// The stream is ignored, since the memory is in use on the current one already.
    #[pyo3(signature = (*, max_version = None, **_others))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        max_version: Option<(u32, u32)>,
        _others: Option<Bound<'py, pyo3::types::PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match max_version {
            Some((1.., _)) => self.capsule(py, VERSIONED, |tensor| Versioned {
                version: [1, 0],
                context: null_mut(),
                deleter: delete,
                flags: 0,
                tensor,
            }),
            _ => self.capsule(py, UNVERSIONED, |tensor| Unversioned {
                tensor,
                context: null_mut(),
                deleter: delete,
            }),
        }
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (self.device.kind, self.device.ordinal)
    }
}
