//! NCCL and RCCL, by `nccl.h`: sends and receives in groups, between one thread for each device.
//!
//! A transfer is a kernel that runs until its peers have run theirs, so a missing one hangs until
//! the communicator is aborted.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex};

use crate::memory::pointer;
use crate::queue::{Action, Work};
use crate::state::State;
use crate::{Driver, Handle, Result, Status};

/// An `ncclUniqueId`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct UniqueId([u8; 128]);

/// What the ranks of one communicator share.
#[derive(Default)]
pub(crate) struct Group {
    mail: Mutex<Mail>,
    changed: Condvar,
}

#[derive(Default)]
struct Mail {
    /// Each rank that has joined, with its device and the size that it named.
    members: HashMap<i32, (i32, i32)>,
    /// By source and destination.
    messages: HashMap<(i32, i32), VecDeque<Vec<u8>>>,
    aborted: Vec<i32>,
}

#[derive(Clone)]
pub(crate) struct Communicator {
    group: Arc<Group>,
    context: Handle,
    /// The rank, the number of ranks, and the device.
    numbers: [i32; 3],
}

#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    is_send: bool,
    address: usize,
    bytes: usize,
    peer: i32,
}

/// What one rank queued between `ncclGroupStart` and `ncclGroupEnd`.
#[derive(Clone)]
pub(crate) struct Grouped {
    communicator: Communicator,
    transfers: Vec<Transfer>,
}

/// A thread's open group: its transfers, each with its communicator and stream.
pub(crate) type Open = Vec<(Handle, Handle, Transfer)>;

impl Grouped {
    /// # Safety
    ///
    /// The transfers' memory is valid.
    pub unsafe fn perform(&self) -> Result {
        let (group, rank) = (&self.communicator.group, self.communicator.numbers[0]);
        let mut mail = group.mail.lock().unwrap();
        for send in self.transfers.iter().filter(|transfer| transfer.is_send) {
            // SAFETY: the caller's promise.
            let bytes = unsafe { std::slice::from_raw_parts(pointer(send.address), send.bytes) };
            mail.messages.entry((rank, send.peer)).or_default().push_back(bytes.into());
        }
        // Receives come first, since a send ends only when its peer has received.
        for is_send in [false, true] {
            for transfer in self.transfers.iter().filter(|transfer| transfer.is_send == is_send) {
                let route = if is_send { (rank, transfer.peer) } else { (transfer.peer, rank) };
                group.changed.notify_all();
                let must_wait = |mail: &mut Mail| {
                    !mail.aborted.contains(&rank)
                        && mail.messages.entry(route).or_default().is_empty() != is_send
                };
                mail = group.changed.wait_while(mail, must_wait).unwrap();
                if let Some(bytes) =
                    mail.messages.get_mut(&route).filter(|_| !is_send).and_then(VecDeque::pop_front)
                {
                    Status::LaunchFailed.unless(
                        bytes.len() == transfer.bytes,
                        "a send and its receive differ in size",
                    )?;
                    // SAFETY: the caller's promise.
                    unsafe { pointer(transfer.address).copy_from(bytes.as_ptr(), bytes.len()) };
                }
            }
        }
        group.changed.notify_all();
        Ok(())
    }
}

impl State {
    /// Starts a group.
    pub fn unique_id(&mut self) -> UniqueId {
        let mut id = UniqueId([0x5a; _]);
        id.0[120..].copy_from_slice(&(self.groups.len() as u64).to_ne_bytes());
        self.groups.insert(id, Arc::default());
        id
    }

    /// A communicator's rank, number of ranks and device.
    pub fn communicator(&mut self, handle: Handle) -> Result<[i32; 3]> {
        Ok(self.communicators.get(handle)?.numbers)
    }

    /// Opens this thread's group.
    pub fn start_group(&mut self) -> Result {
        Status::NotSupported
            .unless(self.thread().group.replace(Vec::new()).is_none(), "groups are nested")
    }

    /// Adds a send or a receive of bytes to this thread's group.
    pub fn transfer(
        &mut self,
        is_send: bool,
        (address, bytes): (usize, usize),
        dtype: i32,
        peer: i32,
        communicator: Handle,
        stream: Handle,
    ) -> Result {
        Status::NotSupported.unless(dtype == 1, "a type other than ncclUint8")?;
        let (stream, [_, ranks, _]) =
            (self.resolve_stream(stream)?, self.communicator(communicator)?);
        Status::InvalidValue.unless((0..ranks).contains(&peer), "no rank has this number")?;
        let outside = || {
            Status::IllegalState.because("outside a group, a send and a receive block each other")
        };
        let transfer = Transfer { is_send, address, bytes, peer };
        self.thread().group.as_mut().ok_or_else(outside)?.push((communicator, stream, transfer));
        Ok(())
    }

    /// Queues this thread's group.
    pub fn end_group(&mut self) -> Result {
        let open = self
            .thread()
            .group
            .take()
            .ok_or_else(|| Status::IllegalState.because("no group is open"))?;
        let Some(&(handle, stream, _)) = open.first() else { return Ok(()) };
        let is_simple = open.iter().all(|it| (it.0, it.1) == (handle, stream));
        Status::NotSupported.unless(is_simple, "several communicators or streams in a group")?;
        let (communicator, transfers) =
            (self.communicators.get(handle)?.clone(), Vec::from_iter(open.iter().map(|it| it.2)));
        let memory = transfers
            .iter()
            .map(|it| self.span(it.address, it.bytes))
            .collect::<Result<Vec<_>>>()?;
        let mut owners = memory
            .iter()
            .map(|allocation| allocation.context)
            .chain([self.streams.get(stream)?.context]);
        Status::InvalidValue.unless(
            owners.all(|owner| owner == communicator.context),
            "a buffer or the stream is another device's",
        )?;
        self.submit(
            stream,
            Work { action: Action::Collective(Grouped { communicator, transfers }), memory },
        )
    }
}

impl Driver {
    /// Joins a group on the current device, and waits for all its ranks.
    pub fn join(&mut self, id: UniqueId, rank: i32, ranks: i32) -> Result<Handle> {
        let (context, device) = (self.current()?, self.current_device()?);
        self.refuse_during_capture()?;
        let group = self
            .groups
            .get(&id)
            .cloned()
            .ok_or_else(|| Status::InvalidValue.because("an id that was never made"))?;
        let members = self.unlocked(|| {
            let mut mail = group.mail.lock().unwrap();
            mail.members.insert(rank, (device, ranks));
            group.changed.notify_all();
            group
                .changed
                .wait_while(mail, |mail| mail.members.len() < ranks as usize)
                .unwrap()
                .members
                .clone()
        });
        let agree = (0..ranks).all(|peer| {
            members.get(&peer).is_some_and(|&(theirs, size)| {
                size == ranks && (theirs == device) == (peer == rank)
            })
        });
        Status::InvalidValue.unless(agree, "ranks share a device, or disagree on their number")?;
        Ok(self.communicators.add(Communicator { group, context, numbers: [rank, ranks, device] }))
    }

    /// Ends a communicator once no graph holds it and its device is idle. If it `aborts`, its
    /// kernels give up first.
    pub fn leave(&mut self, handle: Handle, aborts: bool) -> Result {
        let Communicator { group, context, numbers } = self.communicators.get(handle)?.clone();
        if aborts {
            group.mail.lock().unwrap().aborted.push(numbers[0]);
            group.changed.notify_all();
        }
        let is_ours = |work: &Work| matches!(&work.action, Action::Collective(it) if it.communicator.numbers == numbers && Arc::ptr_eq(&it.communicator.group, &group));
        while self
            .graphs
            .values()
            .chain(self.executables.values())
            .any(|graph| graph.work.iter().any(is_ours))
        {
            self.unlocked(|| std::thread::sleep(std::time::Duration::from_millis(1)));
        }
        self.drain_device(context)?;
        self.communicators.remove(handle)
    }
}

/// Exports the collective library's functions from a driver's double. A failure has the driver's code.
#[macro_export]
macro_rules! collective_points {
    ($vendor:ident) => {
        $crate::entry_points! { $vendor, driver:
            Starts fn ncclGetVersion(out: Out<c_int>) { out.set(22_105) }
            Starts fn ncclGetUniqueId(out: Out<$crate::UniqueId>) { out.set(driver.unique_id()) }
            Starts fn ncclCommInitRank(out: Out<Handle>, ranks: c_int, id: $crate::UniqueId, rank: c_int) {
                out.set(driver.join(id, rank, ranks)?)
            }
            Ends fn ncclCommDestroy(handle: Handle) { driver.leave(handle, false) }
            Ends fn ncclCommAbort(handle: Handle) { driver.leave(handle, true) }
            Starts fn ncclCommUserRank(handle: Handle, out: Out<c_int>) { out.set(driver.communicator(handle)?[0]) }
            Starts fn ncclCommCount(handle: Handle, out: Out<c_int>) { out.set(driver.communicator(handle)?[1]) }
            Starts fn ncclCommCuDevice(handle: Handle, out: Out<c_int>) { out.set(driver.communicator(handle)?[2]) }
            Starts fn ncclCommGetAsyncError(handle: Handle, out: Out<c_int>) {
                driver.communicator(handle)?;
                out.set(0)
            }
            Starts fn ncclGroupStart() { driver.start_group() }
            Ends fn ncclGroupEnd() { driver.end_group() }
            Starts fn ncclSend(from: usize, count: usize, dtype: c_int, peer: c_int, handle: Handle, stream: Handle) {
                driver.transfer(true, (from, count), dtype, peer, handle, stream)
            }
            Starts fn ncclRecv(to: usize, count: usize, dtype: c_int, peer: c_int, handle: Handle, stream: Handle) {
                driver.transfer(false, (to, count), dtype, peer, handle, stream)
            }
        }

        #[unsafe(no_mangle)]
        extern "C" fn ncclGetErrorString(_code: c_int) -> *const c_char {
            c"refused by the double".as_ptr()
        }
    };
}
