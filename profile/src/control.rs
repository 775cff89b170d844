//! Turning a profiler on and off from any thread, and the thread that writes a window's output.

use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use moeity_core::fork::Process;
use moeity_core::{Error, PassKind, Result};

use crate::collector::Collector;
use crate::tags::Tags;
use crate::{Trace, Window, lock};

/// How often the writer looks at the ring.
const POLL: Duration = Duration::from_millis(20);

/// Starts and stops a [`Profiler`](crate::Profiler)'s windows. Clones are equal, and any thread may
/// use one.
#[derive(Clone, Debug)]
pub struct Control(pub(crate) Arc<Shared>);

#[derive(Debug)]
pub(crate) struct Shared {
    /// Whether `schedule` has a window. It is all that a step reads while the profiler is off.
    pub is_armed: AtomicBool,
    pub schedule: Mutex<Schedule>,
    pub tags: Mutex<Tags>,
    pub collector: Mutex<Collector>,
    pub writer: Mutex<Option<JoinHandle<Result<()>>>>,
    /// The number of the process that has the writer, or 0 once that is joined.
    pub writer_process: AtomicU32,
    pub rank: usize,
    pub ranks: usize,
    pub capacity: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Schedule {
    first_step: u64,
    steps_left: u64,
    phase: Option<PassKind>,
    /// Steps admitted in all windows, which the device will finish.
    pub admitted: u64,
    /// Whether a writer takes the marks.
    pub has_writer: bool,
    /// Whether the profiler has been dropped, so that no further step will finish.
    pub is_abandoned: bool,
}

impl Control {
    /// Opens a window from the next step on. It is an error while another is open or being written.
    pub fn start(&self, window: Window) -> Result<()> {
        let shared = &self.0;
        shared.refuse_inherited()?;
        if window.steps == Some(0) {
            return Err(Error::invalid("window", "has no steps"));
        } else if let Some(rank) = window.ranks.iter().flatten().find(|&&it| it >= shared.ranks) {
            let reason = format!("has rank {rank}, but there are {} ranks", shared.ranks);
            return Err(Error::invalid("window", reason));
        } else if window.ranks.as_ref().is_some_and(|ranks| !ranks.contains(&shared.rank)) {
            return Ok(());
        }
        // This lock keeps other callers out, and no step ever waits for it.
        let mut writer = lock(&shared.writer);
        if self.is_busy() {
            return Err(Error::invalid(
                "window",
                "cannot start while another is open or unwritten",
            ));
        } else if lock(&shared.schedule).is_abandoned {
            return Err(Error::invalid("window", "cannot start, since the profiler is gone"));
        }
        let (first_step, steps, phase) = (window.first_step, window.steps, window.phase);
        let has_writer = window.logs || window.directory.is_some();
        let (go, may_go) = std::sync::mpsc::channel::<()>();
        if has_writer {
            let (save, shared) = (saver(&window, shared.rank)?, shared.clone());
            shared.writer_process.store(Process::current().number(), Ordering::SeqCst);
            let work = move || {
                // Until the window is armed, it would look as if it were over.
                let _ = may_go.recv();
                let written = shared.gather(&window).and_then(save);
                shared.is_armed.store(false, Ordering::Relaxed);
                lock(&shared.schedule).has_writer = false;
                written.inspect_err(|error| tell(format_args!("moeity: no trace: {error}")))
            };
            let started = thread::Builder::new().name("moeity-profile".into()).spawn(work);
            let cannot = |error| Error::invalid("window", format!("cannot have a thread: {error}"));
            *writer = Some(started.map_err(cannot)?);
        }
        let mut schedule = lock(&shared.schedule);
        let steps_left = steps.unwrap_or(u64::MAX);
        *schedule = Schedule { first_step, steps_left, phase, has_writer, ..*schedule };
        shared.is_armed.store(true, Ordering::Relaxed);
        drop(go);
        Ok(())
    }

    /// Ends the window, if there is one. A step under way is still recorded.
    pub fn stop(&self) {
        let _schedule = (!self.0.is_inherited()).then(|| lock(&self.0.schedule));
        self.0.is_armed.store(false, Ordering::Relaxed);
    }

    /// Whether a window is open, or its output is not yet written.
    pub fn is_busy(&self) -> bool {
        if self.0.is_inherited() {
            return false;
        }
        let schedule = lock(&self.0.schedule);
        schedule.has_writer || self.0.is_armed.load(Ordering::Relaxed)
    }

    /// Waits for the last window's writer, whose steps the device must be about to finish.
    pub(crate) fn join(&self) -> Result<()> {
        let Some(writer) = lock(&self.0.writer).take() else { return Ok(()) };
        writer.thread().unpark();
        let written = writer.join();
        // Another thread may have started the next window since.
        let next = lock(&self.0.writer);
        if next.is_none() {
            self.0.writer_process.store(0, Ordering::SeqCst);
        }
        written.unwrap_or_else(|_| Err(Error::invalid("window", "lost its writer")))
    }
}

impl Shared {
    /// Whether the writer was left behind by a fork, perhaps with a lock. The window and its file
    /// are then the parent's, and the child records nothing.
    pub fn is_inherited(&self) -> bool {
        ![0, Process::current().number()].contains(&self.writer_process.load(Ordering::SeqCst))
    }

    pub fn refuse_inherited(&self) -> Result<()> {
        let reason = "had a window open when this process was forked; make a new one here";
        if self.is_inherited() { Err(Error::invalid("profiler", reason)) } else { Ok(()) }
    }

    /// Whether a step is in the window. If it is, it must be opened and closed on the device.
    pub fn admits(&self, number: u64, kind: PassKind) -> bool {
        let mut schedule = lock(&self.schedule);
        let is_in = self.is_armed.load(Ordering::Relaxed)
            && number >= schedule.first_step
            && schedule.phase.is_none_or(|phase| phase == kind);
        if is_in {
            schedule.admitted += 1;
            schedule.steps_left -= 1;
            self.is_armed.store(schedule.steps_left > 0, Ordering::Relaxed);
        }
        is_in
    }

    /// Takes a window's steps as the device finishes them, until it is over.
    fn gather(&self, window: &Window) -> Result<Trace> {
        let (mut all, ring) = {
            let collector = lock(&self.collector);
            (collector.blank.clone(), collector.ring.clone())
        };
        let (mut room, mut is_empty) = (self.capacity, true);
        loop {
            let is_over = {
                let schedule = lock(&self.schedule);
                let has_ended = !self.is_armed.load(Ordering::Relaxed);
                schedule.is_abandoned || (has_ended && ring.steps() >= schedule.admitted)
            };
            let part = lock(&self.collector).take(&self.tags)?;
            all.lost += part.lost;
            all.clock_error_ns = all.clock_error_ns.max(part.clock_error_ns);
            all.resolution_ns = all.resolution_ns.max(part.resolution_ns);
            if window.logs && part.lost > 0 {
                tell(format_args!("moeity: {} spans found no room", part.lost));
            }
            is_empty &= part.steps.is_empty() && part.lost == 0;
            for step in part.steps {
                if window.logs {
                    tell(format_args!("{step}"));
                }
                match room.checked_sub(step.spans.len() + 1) {
                    _ if window.directory.is_none() => {}
                    Some(left) => (room, ()) = (left, all.steps.push(step)),
                    None => (room, all.lost) = (0, all.lost + step.spans.len() as u64),
                }
            }
            if is_over {
                if is_empty {
                    let (rank, awaited) = (self.rank, window.awaited());
                    tell(format_args!("moeity: rank {rank} profiled nothing: it ran no {awaited}"));
                }
                return Ok(all);
            }
            thread::park_timeout(POLL);
        }
    }
}

/// Checks now that the window's file can be written, and returns what writes it.
#[cfg(feature = "traces")]
fn saver(window: &Window, rank: usize) -> Result<impl FnOnce(Trace) -> Result<()> + use<>> {
    let failed = |error| Error::invalid("window", format!("has no place for its file: {error}"));
    let open = |directory| crate::TraceFile::for_rank(directory, rank, window.gzip);
    let file = window.directory.as_ref().map(open).transpose().map_err(failed)?;
    let file = file.map(|file| if window.nccl_names { file.nccl_names() } else { file });
    Ok(move |trace| file.map_or(Ok(()), |file| file.write(&[trace]).map_err(failed)))
}

#[cfg(not(feature = "traces"))]
fn saver(window: &Window, _: usize) -> Result<impl FnOnce(Trace) -> Result<()> + use<>> {
    match window.directory {
        Some(_) => {
            Err(Error::invalid("window", "has a directory, which needs the feature `traces`"))
        }
        None => Ok(|_| Ok(())),
    }
}

fn tell(line: std::fmt::Arguments<'_>) {
    // One write, so that ranks' lines do not mix. `eprintln!` would panic on a closed pipe.
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}
