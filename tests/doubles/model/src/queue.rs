//! Hardware queues, which run their work in order and as late as a correct caller must allow.
//!
//! Work runs when a thread waits for it, on that thread. A signalling kernel may spin on the work
//! of any other queue, so while one runs, a helper thread drives each of the others.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Condvar, OnceLock};
use std::time::Instant;
use std::{ptr, thread};

use crate::collective::Grouped;
use crate::launch::Accepted;
use crate::memory::{Allocation, pointer};
use crate::state::State;
use crate::{Driver, Handle, Result, Status};

static FINISHED: Condvar = Condvar::new();
static HELP_WANTED: Condvar = Condvar::new();

#[derive(Clone)]
pub(crate) struct Work {
    pub action: Action,
    pub memory: Vec<Arc<Allocation>>,
}

#[derive(Clone)]
pub(crate) enum Action {
    Launch(Accepted),
    Collective(Grouped),
    Copy { to: usize, from: usize, bytes: usize },
    Fill { to: usize, byte: u8, bytes: usize },
    Record(Arc<OnceLock<Instant>>),
    Wait(Mark),
}

/// A point in a queue: after its first `position` pieces of work.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    pub queue: usize,
    pub position: u64,
}

#[derive(Default)]
pub(crate) struct Queue {
    /// Each piece of work with its context. The first stays here while it runs.
    work: VecDeque<(Handle, Arc<Work>)>,
    finished: u64,
    is_running: bool,
    has_helper: bool,
    /// Someone polls for the work up to here, so it must run without a wait.
    polled_until: u64,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.work.len()
    }

    fn can_start(&self) -> bool {
        !self.is_running && !self.work.is_empty()
    }

    fn may_be_spinning(&self) -> bool {
        let signals = |(_, work): &(Handle, Arc<Work>)| match &work.action {
            Action::Launch(launch) => launch.kernel.role().meets_peers(),
            Action::Collective(_) => true,
            _ => false,
        };
        self.is_running && self.work.front().is_some_and(signals)
    }
}

impl State {
    /// Adds work to a stream, or to its capture.
    pub(crate) fn submit(&mut self, stream: Handle, work: Work) -> Result {
        let context = self.streams.get(stream)?.context;
        self.check_fault(context)?;
        self.streams.get(stream)?.branch.iter_mut().for_each(|branch| branch.is_joined = false);
        if let Some(capture) = self.capture_of(stream)? {
            return capture.add(work);
        }
        let stream = self.streams.get(stream)?;
        let queue = &mut self.queues[stream.end.queue];
        queue.work.push_back((context, Arc::new(work)));
        stream.end.position = queue.finished + queue.len() as u64;
        self.call_helpers();
        Ok(())
    }

    pub(crate) fn end_of(&self, queue: usize) -> Mark {
        Mark { queue, position: self.queues[queue].finished + self.queues[queue].len() as u64 }
    }

    pub(crate) fn check_fault(&mut self, context: Handle) -> Result {
        self.context(context)?.fault.clone().map_or(Ok(()), Err)
    }

    /// Whether the queue has passed the mark. If not, it will in time.
    pub(crate) fn poll(&mut self, mark: Mark) -> bool {
        let queue = &mut self.queues[mark.queue];
        queue.polled_until = queue.polled_until.max(mark.position);
        self.call_helpers();
        self.queues[mark.queue].finished >= mark.position
    }

    fn wants_help(&self, queue: usize) -> bool {
        let own = &self.queues[queue];
        own.can_start()
            && (own.finished < own.polled_until || self.queues.iter().any(Queue::may_be_spinning))
    }

    fn call_helpers(&mut self) {
        for queue in 0..self.queues.len() {
            if !self.wants_help(queue) {
                continue;
            }
            HELP_WANTED.notify_all();
            if !std::mem::replace(&mut self.queues[queue].has_helper, true) {
                thread::spawn(move || Driver::lock().help(queue));
            }
        }
    }

    /// Whether all that the work uses is still there.
    fn check_alive(&mut self, work: &Work) -> Result {
        let is_live = |used: &Arc<Allocation>| self.allocations.contains_key(&used.address);
        Status::IllegalAddress.unless(work.memory.iter().all(is_live), "its memory was freed")?;
        match &work.action {
            Action::Launch(launch) => Status::LaunchFailed
                .unless(self.modules.get(launch.module).is_ok(), "its module was unloaded"),
            _ => Ok(()),
        }
    }
}

impl Driver {
    /// Returns when the queue has passed the mark.
    pub(crate) fn drain(&mut self, mark: Mark) {
        while self.queues[mark.queue].finished < mark.position {
            if self.queues[mark.queue].can_start() {
                self.run_next(mark.queue);
            } else {
                self.sleep(&FINISHED);
            }
        }
    }

    /// Returns when a context's device has done all that is queued now.
    pub(crate) fn drain_device(&mut self, context: Handle) -> Result {
        let queues = self.device_of(context)?.queues.clone();
        let marks: Vec<_> = queues.map(|queue| self.end_of(queue)).collect();
        marks.into_iter().for_each(|mark| self.drain(mark));
        Ok(())
    }

    fn help(&mut self, queue: usize) {
        loop {
            if self.wants_help(queue) {
                self.run_next(queue);
            } else {
                self.sleep(&HELP_WANTED);
            }
        }
    }

    fn run_next(&mut self, index: usize) {
        let queue = &mut self.queues[index];
        queue.is_running = true;
        let (context, work) = queue.work[0].clone();
        self.call_helpers();
        if self.check_fault(context).is_ok()
            && let Err(fault) = self.run(context, &work)
        {
            self.misuse(&format!("queued work: {:?}: {}", fault.status, fault.reason));
            if let Ok(context) = self.context(context) {
                context.fault = Some(fault);
            }
        }
        let queue = &mut self.queues[index];
        queue.work.pop_front();
        queue.finished += 1;
        queue.is_running = false;
        FINISHED.notify_all();
        self.call_helpers();
    }

    fn run(&mut self, context: Handle, work: &Work) -> Result {
        self.check_alive(work)?;
        if let Action::Wait(mark) = work.action {
            self.drain(mark);
        }
        self.kernels_run += u64::from(matches!(work.action, Action::Launch(_)));
        let is_ptx = matches!(&work.action, Action::Launch(launch) if launch.ptx.is_some());
        self.kernels_run_as_ptx += u64::from(is_ptx);
        let global = if is_ptx { self.global_memory(context) } else { Vec::new() };
        let seed = self.kernels_run;
        // SAFETY: `work` holds the device memory, and its submitter vouched for the host's.
        self.unlocked(|| unsafe { work.action.perform(seed, &global) })
    }
}

impl Action {
    unsafe fn perform(&self, seed: u64, global: &[Range<usize>]) -> Result {
        // SAFETY: the caller's promise that the memory is valid.
        unsafe {
            match *self {
                Self::Copy { to, from, bytes } => ptr::copy(pointer(from), pointer(to), bytes),
                Self::Fill { to, byte, bytes } => pointer(to).write_bytes(byte, bytes),
                Self::Record(ref time) => _ = time.set(Instant::now()),
                Self::Wait(_) => {}
                Self::Collective(ref grouped) => grouped.perform()?,
                Self::Launch(ref accepted) => accepted.run(seed, global)?,
            }
        }
        Ok(())
    }
}
