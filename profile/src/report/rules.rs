//! The table that places kernels in parts, by their names and by the ranges that launched them.

use std::io::Read;
use std::path::Path;

use super::part::Part;
use super::text::list;
use crate::{Activity, FileError, files};

const MAX_FILE_BYTES: u64 = 64 << 10;

/// A set of the rules that have `inside`: bit n is the nth of them.
pub(super) type RuleSet = u64;

#[derive(Clone, Debug)]
pub(super) struct Rules(Vec<Rule>);

#[derive(Clone, Debug)]
struct Rule {
    part: Part,
    names: Vec<Pattern>,
    inside: Vec<Pattern>,
}

/// What a kernel's name alone says.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Verdict {
    pub part: Part,
    /// Earlier rules, which take the kernel if it is inside their range.
    pub unless_inside: RuleSet,
}

impl Default for Rules {
    fn default() -> Self {
        Self(parse(include_str!("rules.txt")).expect("the built-in table is valid"))
    }
}

impl Rules {
    /// Puts a file's rules before those that there are.
    pub fn add_file(&mut self, path: &Path) -> Result<(), FileError> {
        let (mut bytes, refuse) = (Vec::new(), |reason: String| FileError::input(path, reason));
        let read = files::unpacked(path)?.0.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes);
        if read.map_err(|cause| files::unreadable(path, &cause))? as u64 > MAX_FILE_BYTES {
            return Err(refuse("is over 64 KiB, too large for a table of rules".into()));
        }
        let text = str::from_utf8(&bytes).map_err(|_| refuse("is not UTF-8 text".into()))?;
        let mut rules = parse(text.trim_start_matches('\u{feff}')).map_err(refuse)?;
        rules.extend(self.0.iter().cloned());
        if rules.iter().filter(|rule| !rule.inside.is_empty()).count() > RuleSet::BITS as usize {
            return Err(refuse(format!("makes more than {} rules with `inside`", RuleSet::BITS)));
        }
        self.0 = rules;
        Ok(())
    }

    pub fn of_kernel(&self, name: &str) -> Verdict {
        let (name, mut verdict, mut bit) = (Words::of(name), Verdict::default(), 0);
        for rule in &self.0 {
            let is_match = name.match_any(&rule.names);
            if !rule.inside.is_empty() {
                verdict.unless_inside |= RuleSet::from(is_match) << bit;
                bit += 1;
            } else if is_match {
                verdict.part = rule.part;
                break;
            }
        }
        verdict
    }

    /// The rules whose `inside` names this operator or annotation.
    pub fn of_range(&self, name: &str) -> RuleSet {
        let name = Words::of(name);
        let bit = |(bit, rule): (usize, &Rule)| RuleSet::from(name.match_any(&rule.inside)) << bit;
        self.conditional().enumerate().map(bit).sum()
    }

    pub fn decide(&self, verdict: Verdict, inside: RuleSet) -> Part {
        match verdict.unless_inside & inside {
            0 => verdict.part,
            met => {
                let first = self.conditional().nth(met.trailing_zeros() as usize);
                first.map_or(verdict.part, |rule| rule.part)
            }
        }
    }

    /// One of our own spans states its activity, so the rules only divide its plain work.
    pub fn of_span(&self, tag: &str, activity: Activity) -> Part {
        match activity {
            Activity::Experts => Part::Experts,
            Activity::Dispatch | Activity::Combine => Part::AllToAll,
            Activity::Communication => Part::Collectives,
            Activity::Work => {
                let tag = Words::of(tag);
                let is_work = |it: &&Rule| it.inside.is_empty() && it.part.activity() == activity;
                let first = self.0.iter().filter(is_work).find(|it| tag.match_any(&it.names));
                first.map_or(Part::Rest, |rule| rule.part)
            }
        }
    }

    fn conditional(&self) -> impl Iterator<Item = &Rule> {
        self.0.iter().filter(|rule| !rule.inside.is_empty())
    }
}

fn parse(text: &str) -> Result<Vec<Rule>, String> {
    let mut rules = Vec::new();
    for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
        let words = Vec::from_iter(line.split_whitespace().take_while(|it| !it.starts_with('#')));
        if let [part, patterns @ ..] = &words[..] {
            rules.push(rule(part, patterns).map_err(|why| format!("has in line {number} {why}"))?);
        }
    }
    Ok(rules)
}

fn rule(part: &str, words: &[&str]) -> Result<Rule, String> {
    let part = Part::shown().find(|it| it.key().eq_ignore_ascii_case(part)).ok_or_else(|| {
        let parts = list(Part::shown().map(|it| it.key().to_owned()));
        format!("the part `{part:.40}`, which is none of {parts}")
    })?;
    let mut lists = words.split(|word| word.eq_ignore_ascii_case("inside")).map(|words| {
        let patterns = words.iter().map(|word| Pattern::new(word));
        patterns.collect::<Option<Vec<_>>>().filter(|all| !all.is_empty())
    });
    match (lists.next(), lists.next().unwrap_or(Some(Vec::new())), lists.next()) {
        (Some(Some(names)), Some(inside), None) => Ok(Rule { part, names, inside }),
        _ => Err("a rule that is not `PART PATTERN... [inside PATTERN...]`".to_owned()),
    }
}

/// The pieces between its stars, in lower case and without underscores.
#[derive(Clone, Debug)]
struct Pattern(Vec<String>);

impl Pattern {
    fn new(word: &str) -> Option<Self> {
        let letters = Some(Words::of(word).letters).filter(|it| !it.is_empty())?;
        Some(Self(letters.split('*').filter(|it| !it.is_empty()).map(str::to_owned).collect()))
    }
}

/// A name in lower case and without underscores, so that `all_to_all` is also `allToAll`.
struct Words {
    letters: String,
    /// For each byte of the letters.
    starts_word: Vec<bool>,
}

impl Words {
    fn of(name: &str) -> Self {
        let (mut letters, mut starts_word, mut last) = (String::new(), Vec::new(), '_');
        for letter in name.chars() {
            if letter != '_' {
                letters.push(letter.to_ascii_lowercase());
                let is_hump = last.is_lowercase() && letter.is_uppercase();
                starts_word.resize(letters.len(), is_hump || !last.is_alphabetic());
            }
            last = letter;
        }
        Self { letters, starts_word }
    }

    fn match_any(&self, patterns: &[Pattern]) -> bool {
        let end = |it: &Pattern| it.0.iter().try_fold(0, |from, piece| self.end_of(piece, from));
        patterns.iter().any(|pattern| end(pattern).is_some())
    }

    fn end_of(&self, piece: &str, from: usize) -> Option<usize> {
        let rest = Some(&self.letters[from..]).filter(|rest| rest.contains(piece))?;
        let mut places = rest.match_indices(piece).map(|(at, _)| from + at);
        // `small_reduce` is no all-reduce: a piece that spans words starts where one does.
        let is_meant = |&at: &usize| {
            self.starts_word[at] || !self.starts_word[at..at + piece.len()].contains(&true)
        };
        places.find(is_meant).map(|at| at + piece.len())
    }
}
