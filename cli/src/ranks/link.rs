//! Messages between the ranks and the command that started them.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use crate::failure::{Failure, Result};

/// How long to listen for the failure that a rank has only heard of.
const PATIENCE: Duration = Duration::from_secs(1);
/// Ranks load weights and compile kernels at their own pace, for which they get this much longer.
pub const START_UP: Duration = Duration::from_secs(10);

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
    deadline: Duration,
    inbox: &Receiver<(usize, Message)>,
    mut reply: impl FnMut(Gathered),
) -> Result<Vec<Vec<u8>>> {
    let mut parts = vec![None; count];
    loop {
        let missing = parts.iter().position(Option::is_none).unwrap_or(0);
        // Only once a rank has got this far can another be late.
        let patience = if parts.iter().any(Option::is_some) { deadline } else { Duration::MAX };
        let late = |_| Failure::other(format!("rank {missing} is lost: it missed the deadline"));
        let (rank, bytes, is_result) = match inbox.recv_timeout(patience).map_err(late)? {
            (rank, Message::Part(bytes)) => (rank, bytes, false),
            (rank, Message::Done(Ok(bytes))) => (rank, bytes, true),
            (_, Message::Done(Err(failure))) => return Err(cause_of(failure, inbox)),
        };
        parts[rank] = Some(bytes);
        if parts.iter().all(Option::is_some) {
            let all: Vec<_> = parts.iter_mut().filter_map(Option::take).collect();
            if is_result {
                return Ok(all);
            }
            reply(all.into());
        }
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_that_never_reports_is_named() {
        let (events, inbox) = channel();
        for rank in [0, 2] {
            events.send((rank, Message::Part(vec![]))).unwrap();
        }
        let failure =
            coordinate(3, Duration::from_millis(10), &inbox, |_| unreachable!()).unwrap_err();
        assert!(format!("{failure:?}").contains("rank 1 is lost"), "{failure:?}");
    }
}
