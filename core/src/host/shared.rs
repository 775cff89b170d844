//! Host memory that other processes can map.
//!
//! It is an anonymous file, opened through `/proc/PID/fd`. So it has no name to leave behind after
//! a crash, and the kernel lets only its owner's processes open it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::MmapRaw;

use crate::fork::{PerProcess, Process};
use crate::ops::Address;
use crate::{Error, Result};

/// By address. The file stays open for peers that have yet to map it.
static MAPPINGS: PerProcess<BTreeMap<u64, (MmapRaw, File)>> = PerProcess::new();

fn failed(call: &'static str, error: &io::Error) -> Error {
    Error::Driver { call, code: error.raw_os_error().unwrap_or(0), message: error.to_string() }
}

fn map(file: File) -> Result<Address> {
    let mapping = MmapRaw::map_raw(&file).map_err(|error| failed("mmap", &error))?;
    let address = Address::of(mapping.as_mut_ptr());
    MAPPINGS.lock().insert(address.0, (mapping, file));
    Ok(address)
}

/// Allocates zeroed memory, and returns the handle that [`open`] takes.
pub fn allocate(bytes: usize) -> Result<(Address, Vec<u8>)> {
    let (file, handle) = system::create(bytes).map_err(|error| failed("memfd_create", &error))?;
    Ok((map(file)?, bytemuck::bytes_of(&handle).to_vec()))
}

/// Maps another process's memory.
pub fn open(handle: &[u8], bytes: usize) -> Result<Address> {
    let handle = bytemuck::try_pod_read_unaligned(handle)
        .map_err(|_| Error::invalid("addresses", "hold a handle that is not of host memory"))?;
    map(system::open(handle, bytes).map_err(|error| failed("opening a peer's memory", &error))?)
}

/// Unmaps what [`allocate`] or [`open`] gave.
///
/// # Safety
///
/// This process does not use the memory again.
pub unsafe fn release(address: Address) -> Result<()> {
    let mapping = MAPPINGS.lock().remove(&address.0);
    mapping.map(drop).ok_or_else(|| Error::invalid("address", "is not of shared memory"))
}

/// Where a rank in another process shows that it is still there. The default is never gone.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Presence {
    /// The address of the word in which the rank writes its process id when it connects. That may be
    /// a forked child of the one that made its memory.
    process: u64,
    /// The descriptor and the inode of its lease.
    lease: [u64; 2],
}

impl Presence {
    /// That of the owner who began `handle` with a lease.
    pub(crate) fn new(process: Address, handle: &[u8]) -> Result<Self> {
        let ([_, lease @ ..], _) = split_lease(handle)?;
        Ok(Self { process: process.0, lease })
    }

    /// Whether the process has ended, or has dropped the memory. A lock would not tell, since a
    /// forked child keeps its parent's.
    ///
    /// # Safety
    ///
    /// The word is still mapped.
    pub(crate) unsafe fn is_gone(self) -> bool {
        if self.process == 0 {
            return false;
        }
        // SAFETY: the caller's promise, and the word is only accessed atomically.
        let word = unsafe { AtomicU64::from_ptr(Address(self.process).pointer()) };
        let process = word.load(Ordering::Relaxed);
        process != 0 && system::is_closed([process, self.lease[0], self.lease[1]])
    }
}

fn split_lease(handle: &[u8]) -> Result<([u64; 3], &[u8])> {
    let (words, rest) = handle
        .split_first_chunk::<24>()
        .ok_or_else(|| Error::invalid("addresses", "hold a handle that is cut short"))?;
    Ok((bytemuck::cast(*words), rest))
}

/// Tells a process whether others still use what it shared. They hold a lock on an empty file,
/// which the kernel releases if they exit.
#[derive(Debug)]
pub(crate) struct Lease(File, Process);

impl Lease {
    /// The owner's end. Appends to `handle` what [`Self::take`] needs.
    pub fn offer(handle: &mut Vec<u8>) -> Result<Self> {
        let (file, words) = system::create(0).map_err(|error| failed("memfd_create", &error))?;
        handle.extend(bytemuck::bytes_of(&words));
        Ok(Self(file, Process::current()))
    }

    /// A user's end, and the rest of the handle.
    pub fn take(handle: &[u8]) -> Result<(Self, &[u8])> {
        let (words, rest) = split_lease(handle)?;
        let open = || system::open(words, 0);
        let locked = open().and_then(|file| {
            file.try_lock_shared()?;
            // The owner may have ended the lease and gone in between.
            open().map(|_| file)
        });
        let file = locked.map_err(|error| failed("opening a peer's memory", &error))?;
        Ok((Self(file, Process::current()), rest))
    }

    /// Whether this is a forked child's copy, which shares the lock with the parent's.
    pub fn is_inherited(&self) -> bool {
        !self.1.is_current()
    }

    /// Ends a user's lease. Closing the file would not, while a forked child has it too.
    pub fn give_back(&self) {
        if !self.is_inherited() {
            let _ = self.0.unlock();
        }
    }

    /// Whether no user is left. If so, none can come.
    pub fn try_end(&self) -> bool {
        self.0.try_lock().is_ok()
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::fs::{File, Permissions};
    use std::io;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::{MetadataExt, PermissionsExt};

    use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};

    /// The process, its descriptor, and the inode, since both numbers can be reused.
    type Handle = [u64; 3];

    pub fn create(bytes: usize) -> io::Result<(File, Handle)> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(memfd_create("moeity", flags)?);
        file.set_permissions(Permissions::from_mode(0o600))?;
        file.set_len(bytes as u64)?;
        // A file that shrank would fault its readers.
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let handle = [std::process::id().into(), file.as_raw_fd() as u64, file.metadata()?.ino()];
        Ok((file, handle))
    }

    pub fn open([process, descriptor, inode]: Handle, bytes: usize) -> io::Result<File> {
        let path = format!("/proc/{process}/fd/{descriptor}");
        let expected = |found: std::fs::Metadata| {
            let is_same = found.is_file() && found.ino() == inode && found.len() == bytes as u64;
            is_same.then_some(()).ok_or_else(|| io::Error::other("the peer has let go of it"))
        };
        // Look first, since merely opening some files has effects.
        expected(std::fs::metadata(&path)?)?;
        let file = File::options().read(true).write(true).open(path)?;
        expected(file.metadata()?)?;
        if !fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("it is not an exchange's memory"));
        }
        Ok(file)
    }

    pub fn is_closed([process, descriptor, inode]: Handle) -> bool {
        match std::fs::metadata(format!("/proc/{process}/fd/{descriptor}")) {
            Ok(found) => found.ino() != inode,
            // Only root may look into a process that has exited and awaits its parent. It has no pages.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                std::fs::read(format!("/proc/{process}/statm"))
                    .is_ok_and(|it| it.starts_with(b"0 "))
            }
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::fs::File;
    use std::io;

    fn unsupported() -> io::Error {
        io::Error::new(io::ErrorKind::Unsupported, "ranks as processes need Linux")
    }

    pub fn create(_: usize) -> io::Result<(File, [u64; 3])> {
        Err(unsupported())
    }

    pub fn open(_: [u64; 3], _: usize) -> io::Result<File> {
        Err(unsupported())
    }

    pub fn is_closed(_: [u64; 3]) -> bool {
        false
    }
}
