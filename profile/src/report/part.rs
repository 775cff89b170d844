//! The parts into which a breakdown divides time.

use std::ops::{AddAssign, Index, IndexMut};

use crate::Activity;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Part {
    Router,
    Sort,
    AllToAll,
    Experts,
    Combine,
    Collectives,
    Rest,
    /// No rule placed it. It is shown within the rest.
    #[default]
    Unplaced,
}

impl Part {
    pub const ALL: [Self; 8] = [
        Self::Router,
        Self::Sort,
        Self::AllToAll,
        Self::Experts,
        Self::Combine,
        Self::Collectives,
        Self::Rest,
        Self::Unplaced,
    ];

    pub fn shown() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|&part| part != Self::Unplaced)
    }

    /// Its name in rules and in JSON.
    pub fn key(self) -> &'static str {
        self.names()[0]
    }

    pub fn title(self) -> &'static str {
        self.names()[1]
    }

    fn names(self) -> [&'static str; 2] {
        match self {
            Self::Router => ["router", "router"],
            Self::Sort => ["sort", "sort and permute"],
            Self::AllToAll => ["all_to_all", "all-to-all"],
            Self::Experts => ["experts", "expert GEMMs"],
            Self::Combine => ["combine", "combine"],
            Self::Collectives => ["collectives", "other collectives"],
            Self::Rest | Self::Unplaced => ["rest", "the rest"],
        }
    }

    pub fn activity(self) -> Activity {
        match self {
            Self::AllToAll => Activity::Dispatch,
            Self::Collectives => Activity::Communication,
            Self::Experts => Activity::Experts,
            _ => Activity::Work,
        }
    }
}

impl serde::Serialize for Part {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.key())
    }
}

/// Microseconds in each part.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Times([f64; Part::ALL.len()]);

impl Times {
    pub fn total(&self) -> f64 {
        self.0.iter().sum()
    }

    pub fn of(&self, activity: Activity) -> f64 {
        let parts = Part::ALL.into_iter().filter(|part| part.activity() == activity);
        parts.fold(0.0, |sum, part| sum + self[part])
    }

    /// The time of one of [`Part::shown`].
    pub fn shown(&self, part: Part) -> f64 {
        self[part] + if part == Part::Rest { self[Part::Unplaced] } else { 0.0 }
    }
}

impl Index<Part> for Times {
    type Output = f64;

    fn index(&self, part: Part) -> &f64 {
        &self.0[part as usize]
    }
}

impl IndexMut<Part> for Times {
    fn index_mut(&mut self, part: Part) -> &mut f64 {
        &mut self.0[part as usize]
    }
}

impl AddAssign for Times {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(ours, theirs)| *ours += theirs);
    }
}

impl std::iter::Sum for Times {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let mut sum = Self::default();
        all.for_each(|times| sum += times);
        sum
    }
}
