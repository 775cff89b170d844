//! Messages between the ranks and the command that started them.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use crate::failure::{Failure, Result};

/// How long to listen for the failure that a rank has only heard of.
const PATIENCE: Duration = Duration::from_secs(1);

pub enum Message {
    /// One rank's part of an all-gather.
    Part(Vec<u8>),
    Done(Result<Vec<u8>>),
}

/// Every rank's bytes, in order.
pub type Gathered = Arc<[Vec<u8>]>;

pub trait Link {
    fn all_gather(&mut self, ours: Vec<u8>) -> Result<Gathered>;
}

pub fn stopped() -> Failure {
    Failure::echo("another rank has failed")
}

/// A rank that is a thread.
pub struct Local {
    index: usize,
    events: Sender<(usize, Message)>,
    replies: Receiver<Gathered>,
}

pub fn local(index: usize, events: Sender<(usize, Message)>) -> (Sender<Gathered>, Local) {
    let (reply, replies) = channel();
    (reply, Local { index, events, replies })
}

impl Local {
    pub fn send(&self, message: Message) {
        let _ = self.events.send((self.index, message));
    }
}

impl Link for Local {
    fn all_gather(&mut self, ours: Vec<u8>) -> Result<Gathered> {
        self.send(Message::Part(ours));
        self.replies.recv().map_err(|_| stopped())
    }
}

/// Serves all-gathers until every rank is done, or one has failed. Dropping `reply` stops the rest.
pub fn coordinate(
    count: usize,
    inbox: &Receiver<(usize, Message)>,
    mut reply: impl FnMut(Gathered),
) -> Result<Vec<Vec<u8>>> {
    let (mut parts, mut results) = (vec![Vec::new(); count], vec![Vec::new(); count]);
    let (mut gathered, mut done) = (0, 0);
    while done < count {
        match inbox.recv().map_err(|_| Failure::other("a rank ended without a result"))? {
            (rank, Message::Part(bytes)) => {
                (parts[rank], gathered) = (bytes, (gathered + 1) % count);
                if gathered == 0 {
                    reply(parts.clone().into());
                }
            }
            (rank, Message::Done(Ok(bytes))) => (results[rank], done) = (bytes, done + 1),
            (_, Message::Done(Err(failure))) => return Err(cause_of(failure, inbox)),
        }
    }
    Ok(results)
}

fn cause_of(first: Failure, inbox: &Receiver<(usize, Message)>) -> Failure {
    let end = Instant::now() + PATIENCE;
    let next = || {
        first
            .is_echo()
            .then(|| inbox.recv_timeout(end.saturating_duration_since(Instant::now())).ok())?
    };
    let cause = std::iter::from_fn(next).find_map(|event| match event {
        (_, Message::Done(Err(failure))) if !failure.is_echo() => Some(failure),
        _ => None,
    });
    cause.unwrap_or(first)
}

/// Several byte strings as one.
pub fn pack<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for part in parts {
        bytes.extend((part.len() as u64).to_le_bytes());
        bytes.extend(part);
    }
    bytes
}

pub fn unpack(mut bytes: &[u8]) -> Vec<&[u8]> {
    let next = || {
        let (len, rest) = bytes.split_first_chunk()?;
        let part;
        (part, bytes) = rest.split_at_checked(u64::from_le_bytes(*len) as usize)?;
        Some(part)
    };
    std::iter::from_fn(next).collect()
}
