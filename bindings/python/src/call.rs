//! The arrays of one call: all on one device, and outputs apart from the rest.

use std::cell::RefCell;
use std::ops::Range;

use moeity::{DType, Shared, Status, Stream, View, ViewMut};
use pyo3::prelude::*;

use crate::device::{Device, arrays};
use crate::dlpack::Array;
use crate::element::name_of;
use crate::error::{Result, invalid};
use crate::storage::Storage;
use crate::torch;
use crate::wait::interruptible;

pub type Object<'py> = Bound<'py, PyAny>;

const USUAL_ARRAYS: usize = 6;

pub struct Call<'py> {
    /// The first argument, whose kind and device new arrays take.
    pub like: Object<'py>,
    pub device: Device,
    pub stream: Stream,
    /// The argument that chose the device.
    leader: &'static str,
    /// Whether the first array held is that of `like`.
    has_first: bool,
    /// Each argument's name and array, and whether it is written.
    held: RefCell<Vec<(&'static str, Array, bool)>>,
}

impl<'py> Call<'py> {
    pub fn new(argument: &'static str, first: &Object<'py>) -> Result<Self> {
        Self::beginning_with(argument, first, Array::new(argument, first)?)
    }

    /// `array` is that of `first`.
    pub fn beginning_with(
        argument: &'static str,
        first: &Object<'py>,
        array: Array,
    ) -> Result<Self> {
        let call = Self::continuing(argument, first, array.device)?;
        call.held.borrow_mut().push((argument, array, false));
        Ok(Self { has_first: true, ..call })
    }

    /// A call that has no first array, and takes its kind and device from an earlier one.
    pub fn continuing(leader: &'static str, like: &Object<'py>, device: Device) -> Result<Self> {
        let stream = device.stream(like.py())?;
        let held = RefCell::new(Vec::with_capacity(USUAL_ARRAYS));
        Ok(Self { like: like.clone(), device, stream, leader, has_first: false, held })
    }

    pub fn first(&self) -> View<'_> {
        // SAFETY: the call holds the array, and its stream is of that device.
        unsafe { self.held.borrow()[0].1.view() }
    }

    /// The dimensions of the first argument, with `last` in place of its last.
    pub fn dimensions(&self, last: usize) -> Vec<usize> {
        let mut dimensions = self.held.borrow()[0].1.dimensions.clone();
        dimensions.pop();
        dimensions.push(last);
        dimensions
    }

    pub fn input(&self, argument: &'static str, object: &Object<'py>) -> Result<View<'_>> {
        self.read(argument, Array::new(argument, object)?)
    }

    pub fn read(&self, argument: &'static str, array: Array) -> Result<View<'_>> {
        // SAFETY: the call holds the array, and has checked its device.
        self.hold(argument, array, false, |array| Ok(unsafe { array.view() }))
    }

    pub fn optional(
        &self,
        argument: &'static str,
        object: &Option<Object<'py>>,
    ) -> Result<Option<View<'_>>> {
        object.as_ref().map(|object| self.input(argument, object)).transpose()
    }

    /// The caller's array, or else a new one.
    pub fn output(
        &self,
        argument: &'static str,
        given: Option<Object<'py>>,
        dtype: DType,
        dimensions: &[usize],
    ) -> Result<(Object<'py>, ViewMut<'_>)> {
        let empty = || {
            let (like, name) = (&self.like, name_of(dtype));
            torch::empty(like, dimensions, name, self.is_like_first(dtype, dimensions))
                .unwrap_or_else(|| {
                    arrays(like.py())?.call_method1("empty", (like, dimensions, name))
                })
        };
        let borrow = if given.is_some() { Array::new } else { Array::unshared };
        let object = given.map_or_else(empty, Ok)?;
        let array = borrow(argument, &object)?;
        // SAFETY: the call holds the array, and has checked its device and that it is apart.
        let view = self.hold(argument, array, true, |array| unsafe { array.view_mut() })?;
        Ok((object, view))
    }

    fn is_like_first(&self, dtype: DType, dimensions: &[usize]) -> bool {
        // Bytes may stand for other types.
        self.has_first
            && dtype != DType::U8
            && self.first().dtype() == dtype
            && self.held.borrow()[0].1.dimensions == dimensions
    }

    /// Runs `work` without the GIL.
    pub fn run<T: Send>(
        &self,
        work: impl FnOnce(&Stream) -> moeity::Result<T> + Send,
    ) -> Result<T> {
        let stream = &self.stream;
        interruptible(self.like.py(), || work(stream))
    }

    /// Refuses something whose memory is on another device.
    pub fn admit(&self, argument: &'static str, device: Device) -> Result<()> {
        if device == self.device {
            return Ok(());
        }
        let first = self.leader;
        Err(invalid(argument, format!("is on {device}, but `{first}` is on {}", self.device)))
    }

    /// Refuses an output in `span`, which the call reads. `name` says whose that is.
    pub fn keep_outputs_from(&self, span: Range<u64>, name: impl Fn() -> String) -> Result<()> {
        let refuse = |argument| Err(invalid(argument, format!("overlaps {}", name())));
        self.clash(span, false).map_or(Ok(()), refuse)
    }

    /// The first argument that cannot share `span` with another use of it.
    pub fn clash(&self, span: Range<u64>, is_written: bool) -> Option<&'static str> {
        let clashes = |(_, other, is_other_written): &&(_, Array, bool)| {
            (is_written || *is_other_written)
                && span.start.max(other.span().start) < span.end.min(other.span().end)
        };
        self.held.borrow().iter().find(clashes).map(|found| found.0)
    }

    /// For a call that runs Python code: pins the arguments, and returns the storages that may change.
    pub fn anchor(&self) -> Result<Vec<(&'static str, Storage)>> {
        let (py, mut storages) = (self.like.py(), Vec::new());
        for (argument, array, _) in &mut *self.held.borrow_mut() {
            array.anchor(py, argument)?;
            storages.extend(array.storage.iter().map(|it| (*argument, it.clone_ref(py))));
        }
        Ok(storages)
    }

    /// The arguments, for work that goes on after the call. They have been [anchored](Self::anchor).
    pub fn into_arrays(self) -> Vec<(&'static str, Array)> {
        self.held.into_inner().into_iter().map(|(argument, array, _)| (argument, array)).collect()
    }

    fn hold<T>(
        &self,
        argument: &'static str,
        array: Array,
        is_written: bool,
        view: impl FnOnce(&Array) -> moeity::Result<T>,
    ) -> Result<T> {
        self.admit(argument, array.device)?;
        if is_written && array.is_read_only {
            return Err(invalid(argument, "is read-only"));
        }
        if let Some(other) = self.clash(array.span(), is_written) {
            return Err(invalid(argument, format!("overlaps `{other}`")));
        }
        let view = view(&array)?;
        self.held.borrow_mut().push((argument, array, is_written));
        Ok(view)
    }
}

/// Runs `work` with a status. On the CPU, where the work is then done, its faults are raised now.
pub fn with_status<T>(
    stream: &Stream,
    lasting: &Status,
    work: impl FnOnce(&Status) -> moeity::Result<T>,
) -> moeity::Result<T> {
    if !stream.backend().info().is_host {
        return work(lasting);
    }
    let mut status = Status::new(stream)?;
    let done = work(&status)?;
    status.check().map(|()| done)
}

pub fn shared_rows<'c, 'py>(
    call: &'c Call<'py>,
    rows: &Option<Object<'py>>,
    gate: &Option<Object<'py>>,
) -> Result<Option<Shared<'c>>> {
    match (call.optional("shared", rows)?, call.optional("shared_gate", gate)?) {
        (None, Some(_)) => Err(invalid("shared_gate", "has no shared expert to weigh")),
        (rows, gate) => Ok(rows.map(|rows| Shared::new(rows).with(gate, Shared::gate))),
    }
}

/// Applies a builder's method if there is a value for it.
pub trait With: Sized {
    fn with<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }

    fn when(self, condition: bool, set: impl FnOnce(Self) -> Self) -> Self {
        if condition { set(self) } else { self }
    }
}

impl<T> With for T {}
