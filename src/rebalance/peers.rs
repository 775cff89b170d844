//! Rounds of messages in which one rank's error reaches all, so that none is left waiting.

use moeity_core::{Error, Result};

/// A message's last byte. What comes before `FAILED` is the error's text.
const FINE: u8 = 0;
const FAILED: u8 = 1;

/// One for each rank.
pub type Messages = Vec<Vec<u8>>;

pub struct Peers<'a, E> {
    pub rank: usize,
    pub ranks: usize,
    pub all_to_all: &'a mut dyn FnMut(Messages) -> Result<Messages, E>,
}

impl<E: From<Error>> Peers<'_, E> {
    /// Sends each rank its message, or else our error. It fails on all ranks if any brings an error.
    pub fn swap(&mut self, ours: Result<Messages>) -> Result<Messages, E> {
        let mut ours = ours.map_err(|error| self.fail(error))?;
        ours.iter_mut().for_each(|message| message.push(FINE));
        let mut theirs = (self.all_to_all)(ours)?;
        if theirs.len() != self.ranks {
            let reason = format!("gave {} messages for {} ranks", theirs.len(), self.ranks);
            return Err(Error::invalid("all_to_all", reason).into());
        }
        for (peer, message) in theirs.iter_mut().enumerate() {
            match message.pop() {
                Some(FINE) => {}
                Some(FAILED) => {
                    let reason = String::from_utf8_lossy(message).into_owned();
                    return Err(Error::PeerFailed { peer, reason }.into());
                }
                _ => return Err(garbled(peer).into()),
            }
        }
        Ok(theirs)
    }

    /// Returns `ours` if every rank has a value with the same hash.
    pub fn agree<T>(
        &mut self,
        field: &str,
        ours: Result<T>,
        hash: impl FnOnce(&T) -> u64,
    ) -> Result<T, E> {
        let value = ours.map_err(|error| self.fail(error))?;
        let ours = format!("{:016x}", hash(&value));
        // Each message names its sender, which shows tables that were made for another rank.
        let message = |rank: usize| format!("{rank} {ours}").into_bytes();
        for (peer, theirs) in
            self.swap(Ok(vec![message(self.rank); self.ranks]))?.iter().enumerate()
        {
            let theirs = String::from_utf8_lossy(theirs);
            let (sender, theirs) = theirs.split_once(' ').ok_or_else(|| garbled(peer))?;
            if sender != peer.to_string() {
                let reason = format!("of rank {peer} were made for rank {sender}");
                return Err(Error::invalid("replicas", reason).into());
            } else if theirs != ours {
                let (field, theirs) = (field.into(), theirs.into());
                return Err(Error::Mismatch { peer, field, ours, theirs }.into());
            }
        }
        Ok(value)
    }

    /// Adds up all ranks' values.
    pub fn sum(&mut self, ours: &[u64]) -> Result<Vec<u64>, E> {
        let bytes: Vec<_> = ours.iter().flat_map(|value| value.to_le_bytes()).collect();
        let mut sums = vec![0_u64; ours.len()];
        for (peer, theirs) in self.swap(Ok(vec![bytes; self.ranks]))?.iter().enumerate() {
            if theirs.len() != size_of_val(ours) {
                return Err(garbled(peer).into());
            }
            for (sum, &value) in sums.iter_mut().zip(theirs.as_chunks().0) {
                *sum = sum.saturating_add(u64::from_le_bytes(value));
            }
        }
        Ok(sums)
    }

    /// Takes part in a round with `error`, which matters more than a failure to deliver it.
    fn fail(&mut self, error: Error) -> E {
        let message = [error.to_string().as_bytes(), &[FAILED]].concat();
        let _ = (self.all_to_all)(vec![message; self.ranks]);
        error.into()
    }
}

pub fn garbled(peer: usize) -> Error {
    Error::invalid("all_to_all", format!("gave a message that rank {peer} cannot have sent"))
}

/// FNV-1a, which unlike the standard library's hash is the same in every build.
pub fn hash(numbers: impl IntoIterator<Item = usize>) -> u64 {
    let bytes = numbers.into_iter().flat_map(|number| (number as u64).to_le_bytes());
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}
