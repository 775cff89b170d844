//! The C interface between the driver and a contender. Each contender is a library of its own, so
//! that each has its own compiler flags and rebuilding one leaves the others alone.

mod request;

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::ops::Range;
use std::time::{Duration, Instant};

pub use request::{Request, Tensor};
pub use serde_json::{Value, json};

/// An error is only ever shown.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// One row's work, set up and ready to repeat.
pub trait Work {
    /// Runs the passes and returns their time. A pass's number chooses its batch of tokens.
    fn time(&mut self, passes: Range<usize>) -> Result<Duration>;

    /// Runs one pass, and leaves its results in the driver's tensors.
    fn publish(&mut self, pass: usize) -> Result<()> {
        self.time(pass..pass + 1).map(drop)
    }

    /// What the driver may want to report or check, as an object.
    fn facts(&self) -> Value {
        json!({})
    }
}

/// Times passes on the host's clock.
pub fn clock(mut passes: Range<usize>, pass: impl FnMut(usize) -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    passes.try_for_each(pass)?;
    Ok(start.elapsed())
}

/// What the driver holds. It is null until `open` has succeeded.
pub type Handle = Option<Box<Box<dyn Work>>>;

/// Keeps `{"value": ..}` or `{"error": ..}` until this thread's next reply.
pub fn reply(result: Result<Value>) -> *const c_char {
    thread_local!(static REPLY: RefCell<CString> = RefCell::default());
    let reply = match result {
        Ok(value) => json!({ "value": value }),
        Err(error) => json!({ "error": error.to_string() }),
    };
    REPLY.set(CString::new(reply.to_string()).expect("JSON escapes NUL"));
    REPLY.with_borrow(|reply| reply.as_ptr())
}

/// Does what a message says: `open`, `time`, `publish`, `facts` or `close`.
///
/// # Safety
///
/// `message` is a C string, and meets the contract of [`Request::parse`].
pub unsafe fn serve(
    open: fn(&Request) -> Result<Box<dyn Work>>,
    handle: &mut Handle,
    message: *const c_char,
) -> Result<Value> {
    // SAFETY: the caller's promise.
    let request = unsafe { Request::parse(CStr::from_ptr(message).to_bytes()) }?;
    match (request.text("call")?, handle.as_deref_mut()) {
        ("open", None) => *handle = Some(Box::new(open(&request)?)),
        ("time", Some(work)) => {
            let first = request.number("first")?;
            return Ok(work.time(first..first + request.number("passes")?)?.as_secs_f64().into());
        }
        ("publish", Some(work)) => work.publish(request.number("first")?)?,
        ("facts", Some(work)) => return Ok(work.facts()),
        ("close", _) => *handle = None,
        (call, _) => return Err(format!("`{call}` is no call for a handle in this state").into()),
    }
    Ok(Value::Null)
}

/// Exports `contender`, the one function that the driver calls, over a function that opens work.
#[macro_export]
macro_rules! export {
    ($open:expr) => {
        /// Answers a JSON message with a JSON reply.
        ///
        /// # Safety
        ///
        /// As for `benchmark_contender::serve`.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn contender(
            handle: &mut $crate::Handle,
            message: *const std::ffi::c_char,
        ) -> *const std::ffi::c_char {
            // SAFETY: the caller's promise.
            $crate::reply(unsafe { $crate::serve($open, handle, message) })
        }
    };
}
