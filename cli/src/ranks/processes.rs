//! Ranks as children that run this same command line. They talk to it through a socket pair on
//! their standard input, since drivers and collective libraries print to the other two.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};
use std::{env, thread};

use super::link::{self, Gathered, Link, Message, pack, unpack};
use crate::failure::{Failure, Result};

fn write_frame(mut socket: &UnixStream, kind: u8, bytes: &[u8]) -> io::Result<()> {
    socket.write_all(&[kind])?;
    socket.write_all(&(bytes.len() as u64).to_le_bytes())?;
    socket.write_all(bytes)
}

fn read_frame(mut socket: &UnixStream) -> io::Result<(u8, Vec<u8>)> {
    let (mut header, mut bytes) = ([0; 9], Vec::new());
    socket.read_exact(&mut header)?;
    let [kind, len @ ..] = header;
    let len = u64::from_le_bytes(len);
    let is_whole = socket.take(len).read_to_end(&mut bytes)? as u64 == len;
    if is_whole { Ok((kind, bytes)) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

const PART: u8 = 0;
const DONE: u8 = 1;
const FAILED: u8 = 2;

impl Link for UnixStream {
    fn all_gather(&mut self, ours: Vec<u8>) -> Result<Gathered> {
        let reply = write_frame(self, PART, &ours).and_then(|()| read_frame(self));
        Ok(unpack(&reply.map_err(|_| link::stopped())?.1).into_iter().map(Vec::from).collect())
    }
}

/// Is one rank. The parent reports for all.
pub fn serve(work: impl FnOnce(&mut dyn Link) -> Result<Vec<u8>>) -> Result<Option<Vec<Vec<u8>>>> {
    // If the parent has died already, the first all-gather fails.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))
        .map_err(Failure::other)?;
    let mut socket =
        UnixStream::from(io::stdin().as_fd().try_clone_to_owned().map_err(Failure::other)?);
    let sent = match work(&mut socket) {
        Ok(bytes) => write_frame(&socket, DONE, &bytes),
        Err(failure) => {
            write_frame(&socket, FAILED, &serde_json::to_vec(&failure).map_err(Failure::other)?)
        }
    };
    sent.map(|()| None)
        .map_err(|error| Failure::other(format!("the parent command is gone: {error}")))
}

/// Ends whatever way the command does.
struct Children(Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.kill());
        self.0.iter_mut().for_each(|child| _ = child.wait());
    }
}

/// Must be called on the main thread: a child dies with the thread that started it.
pub fn launch(count: usize, deadline: Duration) -> Result<Vec<Vec<u8>>> {
    let (mut children, mut sockets) = (Children(Vec::new()), Vec::new());
    let (events, inbox) = channel();
    for rank in 0..count {
        let mut start = || {
            let (ours, theirs) = UnixStream::pair()?;
            let mut command = Command::new(env::current_exe()?);
            command.args(env::args_os().skip(1)).arg(format!("--as-rank={rank}"));
            // The parent has downloaded all that is needed.
            command.env("HF_HUB_OFFLINE", "1").stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
            children.0.push(command.spawn()?);
            let (socket, events) = (std::sync::Arc::new(ours), events.clone());
            sockets.push(socket.clone());
            thread::Builder::new()
                .spawn(move || listen(rank, &socket, |message| _ = events.send((rank, message))))
        };
        start().map_err(|error: io::Error| {
            Failure::other(format!("cannot start rank {rank}: {error}"))
        })?;
    }
    drop(events);
    let results = link::coordinate(count, deadline, &inbox, |all| {
        let reply = pack(all.iter().map(Vec::as_slice));
        sockets.iter().for_each(|socket| _ = write_frame(socket, PART, &reply));
    })?;
    let start = Instant::now();
    while start.elapsed() < deadline
        && children.0.iter_mut().any(|child| matches!(child.try_wait(), Ok(None)))
    {
        thread::sleep(Duration::from_millis(1));
    }
    Ok(results)
}

fn listen(rank: usize, socket: &UnixStream, forward: impl Fn(Message)) {
    let result = loop {
        match read_frame(socket) {
            Ok((PART, bytes)) => forward(Message::Part(bytes)),
            Ok((DONE, bytes)) => break Ok(bytes),
            Ok((_, bytes)) => {
                break Err(serde_json::from_slice(&bytes).unwrap_or_else(Failure::other));
            }
            Err(_) => {
                break Err(Failure::other(format!("rank {rank} is lost: its process has ended")));
            }
        }
    };
    forward(Message::Done(result));
}
