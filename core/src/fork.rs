//! What a forked child must not use of its parent's. For our own crates; it may change in any release.
//!
//! A child has a copy of all memory, but only the thread that forked. So it finds threads that it
//! cannot join, locks that nobody will release, and mappings that its parent still uses.
#![doc(hidden)]

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};
use std::sync::{Mutex, MutexGuard};

use crate::{Error, Result};

/// One more in a child than in its parent. Unlike the process id, it takes no system call to read.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// This process, or one that it was forked from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    /// This process.
    #[inline]
    pub fn current() -> Self {
        match GENERATION.load(Acquire) {
            0 => count_forks(),
            generation => Self(generation),
        }
    }

    /// Whether this is not a copy from before a fork.
    #[inline]
    pub fn is_current(self) -> bool {
        self == Self::current()
    }

    /// Refuses `argument`, which this process made, in a child.
    #[inline]
    pub fn check(self, argument: &'static str) -> Result<()> {
        let reason = "belongs to the process that this one was forked from; make a new one here";
        if self.is_current() { Ok(()) } else { Err(Error::invalid(argument, reason)) }
    }

    /// Never 0, and none of its ancestors has the same.
    pub fn number(self) -> u32 {
        self.0
    }
}

/// Threads may race here, since a `Once` could itself be caught by a fork. Counting twice is harmless.
#[cold]
fn count_forks() -> Process {
    #[cfg(unix)]
    {
        type Handler = Option<extern "C" fn()>;
        unsafe extern "C" {
            fn pthread_atfork(prepare: Handler, parent: Handler, child: Handler) -> i32;
        }
        extern "C" fn count() {
            GENERATION.fetch_add(1, Relaxed);
        }
        // SAFETY: the declaration is POSIX's, and the handler is async-signal-safe.
        unsafe { pthread_atfork(None, None, Some(count)) };
    }
    Process(GENERATION.fetch_max(1, AcqRel).max(1))
}

/// Gives a library that does not survive a fork to the first process that uses it.
#[derive(Debug, Default)]
pub struct Claim(AtomicU32);

impl Claim {
    /// For a static.
    pub const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    /// Claims the library, unless a process that this one was forked from has.
    #[inline]
    pub fn take(&self) -> bool {
        let (owner, here) = (self.0.load(Relaxed), Process::current().0);
        if owner == 0 {
            self.0.store(here, Relaxed);
        }
        owner == 0 || owner == here
    }
}

/// A global under a lock. A child starts with the default, and never touches its parent's.
#[derive(Debug, Default)]
pub struct PerProcess<T>(AtomicPtr<(Process, Mutex<T>)>, PhantomData<Mutex<T>>);

impl<T: Default> PerProcess<T> {
    /// For a static.
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    /// Locks this process's value.
    pub fn lock(&'static self) -> MutexGuard<'static, T> {
        loop {
            let seen = self.0.load(Acquire);
            // SAFETY: a pointer that has been stored is never freed.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|it| it.0.is_current()) {
                return crate::lock(value);
            }
            let fresh = Box::into_raw(Box::new((Process::current(), Mutex::default())));
            if self.0.compare_exchange(seen, fresh, Release, Relaxed).is_err() {
                // SAFETY: it was boxed above, and no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

/// Counts the threads that hold a lock or wait for it, so that a child knows if one was left inside.
#[derive(Debug, Default)]
pub struct Users(AtomicU64);

/// One thread's stay among [`Users`]. It must outlast the lock's guard.
#[derive(Debug)]
pub struct Stay<'a>(&'a Users);

impl Users {
    /// Comes before taking the lock of `argument`. It fails if that could wait for ever.
    pub fn enter(&self, argument: &'static str) -> Result<Stay<'_>> {
        let here = u64::from(Process::current().0);
        let join = |word: u64| match (word >> 32, word as u32) {
            (process, count) if process == here || count == 0 => {
                Some(here << 32 | u64::from(count + 1))
            }
            _ => None,
        };
        let reason = "was in use when this process was forked; make a new one here";
        let joined = self.0.fetch_update(AcqRel, Acquire, join);
        joined.map(|_| Stay(self)).map_err(|_| Error::invalid(argument, reason))
    }
}

impl Drop for Stay<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Release);
    }
}
