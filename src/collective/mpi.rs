//! MPI as a transport. It uses the raw bindings: the safe requests cannot be given up at a deadline.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use moeity_core::fork::Claim;
use moeity_core::host::flags::Backoff;
use moeity_core::ops::{Collective, Span, Transfer, Wait};
use moeity_core::{Communicator, Error, Result, Stream};
use mpi::environment::{
    Threading, Universe, initialize_with_threading, is_finalized, threading_support,
};
use mpi::ffi;

/// A message's length is an `int`.
const PIECE_BYTES: usize = 1 << 30;

/// The lock serialises our calls.
static LIBRARY: Mutex<Library> =
    Mutex::new(Library { started: Weak::new(), is_watched: false, is_ending: false });

struct Library {
    /// MPI as we started it, which ends with our last communicator.
    started: Weak<Universe>,
    /// Whether an engine's `MPI_Finalize` will call [`note_the_end`], and whether it has.
    is_watched: bool,
    is_ending: bool,
}

/// The right to call MPI, which cannot end meanwhile.
fn library() -> Result<MutexGuard<'static, Library>> {
    static OWNER: Claim = Claim::new();
    if !OWNER.take() {
        return Err(Error::invalid("MPI", "belongs to the process that this one was forked from"));
    }
    let library = LIBRARY.lock().unwrap_or_else(PoisonError::into_inner);
    if library.is_ending || is_finalized() {
        return Err(Error::invalid("MPI", "has ended, and cannot start again in this process"));
    }
    Ok(library)
}

macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        library().and_then(|_alone| check(stringify!($name), ffi::$name($($argument),*)))
    };
}

/// `MPI_Finalize` first of all deletes the attributes of `MPI_COMM_SELF`. So this holds it up until
/// our call in progress has returned, and no other follows.
extern "C" fn note_the_end(_: ffi::MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    if let Ok(mut library) = library() {
        library.is_ending = true;
    }
    ffi::MPI_SUCCESS as c_int
}

impl Library {
    /// # Safety
    ///
    /// The engine has started MPI, which takes calls from any thread.
    unsafe fn watch(&mut self) -> Result<()> {
        extern "C" fn never_copy(
            _: ffi::MPI_Comm,
            _: c_int,
            _: *mut c_void,
            _: *mut c_void,
            _: *mut c_void,
            is_copied: *mut c_int,
        ) -> c_int {
            // SAFETY: MPI passes the place for the answer.
            unsafe { is_copied.write(0) };
            ffi::MPI_SUCCESS as c_int
        }
        let mut key = 0;
        // SAFETY: the caller's promise, and the output is valid.
        unsafe {
            let made = ffi::MPI_Comm_create_keyval(
                Some(never_copy),
                Some(note_the_end),
                &mut key,
                null_mut(),
            );
            check("MPI_Comm_create_keyval", made)?;
            check(
                "MPI_Comm_set_attr",
                ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, null_mut()),
            )?;
        }
        self.is_watched = true;
        Ok(())
    }
}

fn check(call: &'static str, code: c_int) -> Result<()> {
    if code == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let (mut text, mut len) = ([0_u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
    // SAFETY: the buffer has the size that MPI asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast::<c_char>(), &mut len) };
    Err(Error::Driver {
        call,
        code,
        message: String::from_utf8_lossy(&text[..len as usize]).into_owned(),
    })
}

/// All the processes that `mpirun` started. Every one of them calls this.
///
/// It starts MPI unless the engine has, and then ends it when the last communicator is dropped. An
/// engine's own MPI must allow calls from several threads at once; otherwise see [`mpi_borrowed`].
/// Once the engine has finalised it, every call on the communicator is an error.
pub fn mpi_world() -> Result<Communicator> {
    let mut library = library()?;
    let start =
        || initialize_with_threading(Threading::Serialized).map(|(universe, _)| Arc::new(universe));
    let universe = library.started.upgrade().or_else(start);
    if threading_support()
        < if universe.is_some() { Threading::Serialized } else { Threading::Multiple }
    {
        return Err(Error::invalid("MPI", "does not take calls from any thread"));
    } else if universe.is_none() && !library.is_watched {
        // SAFETY: it had started, and the level was just checked.
        unsafe { library.watch() }?;
    }
    library.started = universe.as_ref().map_or_else(Weak::new, Arc::downgrade);
    drop(library);
    // SAFETY: MPI has started, and takes our calls.
    unsafe { duplicate(ffi::RSMPI_COMM_WORLD, universe) }
}

/// The ranks of an engine's communicator, given as `MPI_Comm_c2f` or mpi4py's `py2f` gives it. Every
/// one of them calls this. Our messages travel in a duplicate, so they never meet the engine's.
///
/// # Safety
///
/// The handle is of a live intracommunicator, and MPI outlives the result and every exchange over
/// it. Their calls and drops are MPI calls, which the engine's threading level must allow.
pub unsafe fn mpi_borrowed(handle: i32) -> Result<Communicator> {
    // SAFETY: the caller's promise.
    unsafe { duplicate(ffi::RSMPI_Comm_f2c(handle), None) }
}

/// # Safety
///
/// The communicator is live, and this thread may call MPI.
unsafe fn duplicate(
    original: ffi::MPI_Comm,
    universe: Option<Arc<Universe>>,
) -> Result<Communicator> {
    let (mut handle, mut rank, mut ranks) = (MaybeUninit::uninit(), 0, 0);
    // SAFETY: the caller's promise, and the outputs are valid.
    unsafe {
        call!(MPI_Comm_dup(original, handle.as_mut_ptr()))?;
        let mut group = Group {
            handle: handle.assume_init(),
            universe,
            requests: vec![],
            peers: vec![],
            failure: None,
        };
        call!(MPI_Comm_set_errhandler(group.handle, ffi::RSMPI_ERRORS_RETURN))?;
        call!(MPI_Comm_rank(group.handle, &mut rank))?;
        call!(MPI_Comm_size(group.handle, &mut ranks))?;
        // Three arrays of a record, both ways.
        group.requests.reserve(6 * ranks as usize);
        group.peers.reserve(6 * ranks as usize);
        Ok(Communicator::new(group, rank as usize, ranks as usize))
    }
}

struct Group {
    handle: ffi::MPI_Comm,
    universe: Option<Arc<Universe>>,
    requests: Vec<ffi::MPI_Request>,
    /// The peer of each request.
    peers: Vec<usize>,
    failure: Option<Error>,
}

// SAFETY: MPI's handles belong to no thread, and both constructors see to its threading level.
unsafe impl Send for Group {}

impl Group {
    /// # Safety
    ///
    /// The span is host memory that stays valid until the request is done, or for ever.
    unsafe fn post(&mut self, peer: usize, span: Span, is_send: bool) -> Result<()> {
        for start in (0..span.bytes).step_by(PIECE_BYTES) {
            let (at, len) = (
                span.address.offset(start).pointer(),
                PIECE_BYTES.min(span.bytes - start) as c_int,
            );
            // SAFETY: the caller's promise, and the output is valid.
            unsafe {
                let (mut request, bytes, peer) =
                    (ffi::RSMPI_REQUEST_NULL, ffi::RSMPI_UINT8_T, peer as c_int);
                match is_send {
                    true => call!(MPI_Isend(at, len, bytes, peer, 0, self.handle, &mut request))?,
                    false => call!(MPI_Irecv(at, len, bytes, peer, 0, self.handle, &mut request))?,
                }
                self.requests.push(request);
            }
            self.peers.push(peer);
        }
        Ok(())
    }

    /// Testing any request moves them all along.
    fn finish(&mut self, wait: Wait) -> Result<()> {
        let mut backoff = Backoff::start();
        for (request, &peer) in self.requests.iter_mut().zip(&self.peers) {
            loop {
                let (is_late, mut is_done) = (backoff.waited() > wait.deadline, 0);
                // SAFETY: the request is live, and the output is valid.
                unsafe { call!(MPI_Test(request, &mut is_done, ffi::RSMPI_STATUS_IGNORE)) }?;
                if is_done != 0 {
                    break;
                } else if is_late {
                    return Err(Error::PeerLost { peer, phase: wait.phase });
                } else if backoff.is_interrupted() {
                    return Err(moeity_core::interrupt::error());
                }
                // Large messages move only while we test, so a sleep would slow them.
                backoff.pause_awake();
            }
        }
        Ok(())
    }
}

impl Collective for Group {
    unsafe fn all_to_all(
        &mut self,
        stream: &Stream,
        transfers: &[Transfer],
        wait: Wait,
    ) -> Result<()> {
        if !stream.backend().info().is_host {
            return Err(Error::invalid("stream", "is a device's, but MPI moves host memory"));
        }
        self.failure.clone().map_or(Ok(()), Err)?;
        self.requests.clear();
        self.peers.clear();
        // SAFETY: the caller vouches for the spans, and leaks them if we may be stuck.
        let posted = unsafe {
            let receives =
                transfers.iter().try_for_each(|it| self.post(it.peer, it.receive, false));
            receives.and_then(|()| {
                transfers.iter().try_for_each(|it| self.post(it.peer, it.send, true))
            })
        };
        posted
            .and_then(|()| self.finish(wait))
            .inspect_err(|error| self.failure = Some(error.clone()))
    }

    fn wait(&mut self, stream: &Stream, _: Wait) -> Result<()> {
        stream.synchronize()
    }

    fn may_be_stuck(&self) -> bool {
        self.failure.is_some()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let (None, Ok(_alone)) = (&self.failure, library()) else {
            // Ending MPI would wait for a lost rank, or end it for a forked child's parent too.
            return std::mem::forget(self.universe.take());
        };
        // SAFETY: the duplicate is ours, and has no request left.
        unsafe { ffi::MPI_Comm_free(&mut self.handle) };
        self.universe = None;
    }
}
