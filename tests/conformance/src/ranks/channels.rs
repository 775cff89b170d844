//! A collective through the host's memory, for any backend. It insists that sizes match.

use std::sync::mpsc::{Receiver, Sender, channel};

use moeity_core::ops::{Collective, Span, Transfer, Wait};
use moeity_core::{Communicator, DType, Error, Result, Stream, ViewMut};

struct Channels {
    to: Vec<Sender<Vec<u8>>>,
    from: Vec<Receiver<Vec<u8>>>,
}

/// A communicator for each of `ranks` threads.
pub fn group(ranks: usize) -> Vec<Communicator> {
    let mut all: Vec<_> =
        (0..ranks).map(|_| Channels { to: Vec::new(), from: Vec::new() }).collect();
    for source in 0..ranks {
        for destination in 0..ranks {
            let (sender, receiver) = channel();
            all[source].to.push(sender);
            all[destination].from.push(receiver);
        }
    }
    all.into_iter()
        .enumerate()
        .map(|(rank, channels)| Communicator::new(channels, rank, ranks))
        .collect()
}

impl Collective for Channels {
    unsafe fn all_to_all(
        &mut self,
        stream: &Stream,
        transfers: &[Transfer],
        wait: Wait,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the spans, and each copy waits for the stream.
        let view = |span: Span| unsafe {
            ViewMut::from_raw(span.address.0, DType::U8, 1, span.bytes, span.bytes)
        };
        for transfer in transfers {
            let _ = self.to[transfer.peer].send(stream.read(view(transfer.send)?.into_view())?);
        }
        transfers.iter().try_for_each(|&Transfer { peer, receive, .. }| {
            let lost = |_| Error::PeerLost { peer, phase: wait.phase };
            stream
                .write(view(receive)?, &self.from[peer].recv_timeout(wait.deadline).map_err(lost)?)
        })
    }

    fn wait(&mut self, stream: &Stream, _: Wait) -> Result<()> {
        stream.synchronize()
    }
}
