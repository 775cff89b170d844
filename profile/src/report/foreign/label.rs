//! What the names of files and of processes say about a rank.

use std::path::Path;

use moeity_core::limits::MAX_RANKS;

use crate::report::roster::{Owner, Seat};

/// A rank's place in each kind of parallelism.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Label {
    pub rank: Option<usize>,
    pub data: Option<usize>,
    pub pipeline: Option<usize>,
    pub expert: Option<usize>,
}

impl Label {
    /// SGLang writes `…-TP-1-DP-0-PP-0-EP-1…`, and vLLM `dp0_pp0_tp1_…_rank1…`.
    pub fn of_file(path: &Path) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let after = |words: &[&str]| words.iter().find_map(|word| number_after(&name, word));
        Self {
            rank: after(&["rank", "TP-"]),
            data: after(&["DP-"]).or_else(|| number_after(name.split_once("_pp")?.0, "dp")),
            pipeline: after(&["PP-", "_pp"]),
            expert: after(&["EP-"]),
        }
    }

    /// SGLang's merged trace starts each process's id with `[TP01-DP00] `.
    pub fn of_process(id: &str) -> Option<Self> {
        let (label, _) = id.strip_prefix('[')?.split_once("] ")?;
        let [rank, data, pipeline, expert] =
            ["TP", "DP", "PP", "EP"].map(|word| number_after(label, word));
        rank.map(|_| Self { rank, data, pipeline, expert })
    }

    pub fn owner(self, stated_rank: Option<usize>) -> Option<Owner> {
        let [replica, stage] = [self.data, self.pipeline].map(Option::unwrap_or_default);
        Some(Owner::Seat(Seat { replica, stage, rank: stated_rank.or(self.rank)? }))
    }
}

fn number_after(name: &str, word: &str) -> Option<usize> {
    let rest = name.rsplit_once(word)?.1.trim_start_matches(['-', '_']);
    let number = rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok();
    number.filter(|&number| number < MAX_RANKS)
}
