//! Which rank each trace is of, and whether it repeats another.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hasher};

use moeity_core::limits::MAX_RANKS;

use super::digest::Digest;

/// Data-parallel replicas and pipeline stages may each number their ranks from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Seat {
    pub replica: usize,
    pub stage: usize,
    pub rank: usize,
}

/// Whose a digest is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Seat(Seat),
    /// The file does not say, so it gets the first free rank from this one on.
    Guess(usize),
    /// rocprofv3 numbers CPUs and GPUs together, so its numbers give only the ranks' order.
    Agent(u64),
}

impl Owner {
    pub fn rank(rank: usize) -> Self {
        Self::Seat(Seat { rank, ..Seat::default() })
    }
}

/// Tells a copy of a rank's kernels in another file, whatever its format and their order.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Fingerprint {
    pub durations: u64,
    /// The starts of the first kernel and the last.
    pub starts: Option<[f64; 2]>,
    pub is_merged: bool,
}

impl Fingerprint {
    pub fn add(&mut self, start: f64, us: f64) {
        let mut hasher = DefaultHasher::new();
        hasher.write_u64((us * 1e3).round() as u64);
        self.durations = self.durations.wrapping_add(hasher.finish());
        let [first, last] = self.starts.unwrap_or([start; 2]);
        self.starts = Some([first.min(start), last.max(start)]);
    }
}

pub(super) struct Entry {
    pub owner: Owner,
    pub digest: Digest,
    /// Our own traces have none, since they number their steps.
    pub fingerprint: Option<Fingerprint>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Roster {
    seated: BTreeMap<Seat, Digest>,
    unseated: Vec<(Owner, Digest)>,
    seen: Vec<(Owner, Fingerprint)>,
    has_copies: bool,
}

impl Roster {
    /// Adds all of a file's entries or, if they are at odds with the earlier ones, none.
    pub fn add(&mut self, entries: Vec<Entry>) -> Result<(), String> {
        entries.iter().try_for_each(|entry| self.check(entry))?;
        let earlier = self.seen.len();
        for Entry { owner, digest, fingerprint } in entries {
            if let Some(new) = fingerprint.map(|it| (owner, it)) {
                if self.seen[..earlier].iter().any(|&old| is_copy(old, new)) {
                    self.has_copies = true;
                    continue;
                }
                self.seen.push(new);
            }
            match owner {
                Owner::Seat(seat) => match self.seated.get_mut(&seat) {
                    Some(known) => known.absorb(digest),
                    None => drop(self.seated.insert(seat, digest)),
                },
                _ => self.unseated.push((owner, digest)),
            }
        }
        Ok(())
    }

    fn check(&self, Entry { owner, digest, .. }: &Entry) -> Result<(), String> {
        let size = |digest: &Digest| Some(digest.header.as_ref()?.ranks);
        if let Some((ours, theirs)) = self.seated.values().find_map(size).zip(size(digest))
            && ours != theirs
        {
            let theirs = super::text::counted(theirs as u64, "rank");
            return Err(format!("is of {theirs}, but an earlier trace is of {ours}"));
        }
        if let Owner::Seat(seat) = owner
            && let Some(step) = self.seated.get(seat).and_then(|it| it.shared_step(digest))
        {
            return Err(format!("has step {step} of rank {}, as an earlier trace has", seat.rank));
        }
        Ok(())
    }

    pub fn ranks(&self, notes: &mut Vec<String>) -> BTreeMap<usize, &Digest> {
        let mut all = self.seated.values().chain(self.unseated.iter().map(|(_, digest)| digest));
        let has_kernels = all.any(|digest| !digest.is_host_only);
        // Where some traces have kernels, one without is a front end's, and no rank.
        let counts = |digest: &Digest| digest.is_host_only != has_kernels;
        let seated = || self.seated.iter().filter(|(_, digest)| counts(digest));
        let mut ranks: BTreeMap<_, _> = seated().map(|(seat, it)| (seat.rank, it)).collect();
        if ranks.len() < seated().count() {
            ranks = seated().map(|(_, digest)| digest).enumerate().collect();
            notes.push(
                "Files share rank numbers, so the ranks are numbered in the order of DP, PP and TP."
                    .to_owned(),
            );
        }
        let mut unseated = Vec::from_iter(self.unseated.iter().filter(|(_, it)| counts(it)));
        unseated.sort_by_key(|(owner, _)| if let Owner::Agent(id) = owner { *id } else { 0 });
        for (owner, digest) in unseated {
            let wish = if let Owner::Guess(rank) = *owner { rank } else { 0 };
            let free = (wish..).find(|rank| !ranks.contains_key(rank));
            ranks.extend(free.map(|rank| (rank, digest)));
        }
        if self.has_copies {
            notes.push(
                "Kernels that are in two files, as with a merged trace, count once.".to_owned(),
            );
        }
        ranks
    }

    /// How many ranks share each layer's experts, as far as the traces tell.
    pub fn expert_ranks(&self) -> usize {
        let ranks = self.ranks(&mut Vec::new());
        let labels: Option<BTreeSet<_>> = ranks.values().map(|it| it.expert_rank).collect();
        if let Some(labels) = labels.filter(|labels| labels.len() < ranks.len()) {
            return labels.len();
        }
        // A GPU's number says nothing of how many there are.
        let highest = ranks.last_key_value().filter(|_| !self.seated.is_empty());
        let stated = ranks.values().filter_map(|it| it.job_ranks).filter(|&it| it <= MAX_RANKS);
        stated.chain(highest.map(|(rank, _)| rank + 1)).fold(ranks.len(), usize::max)
    }
}

fn is_copy(old: (Owner, Fingerprint), new: (Owner, Fingerprint)) -> bool {
    let is_one_seat = match (old.0, new.0) {
        (Owner::Seat(old), Owner::Seat(new)) => old == new,
        _ => true,
    };
    let (old, new) = (old.1, new.1);
    let is_alike = old.durations == new.durations;
    if old.is_merged == new.is_merged {
        return is_one_seat && is_alike && old.starts == new.starts;
    }
    // A merge may have moved the times, or may hold several files of the rank.
    let overlaps = old.starts.zip(new.starts).is_some_and(|(a, b)| a[0] <= b[1] && b[0] <= a[1]);
    is_one_seat && (is_alike || overlaps)
}
