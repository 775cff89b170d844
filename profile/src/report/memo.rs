//! Answers by name, since a trace repeats a few names millions of times.

use std::collections::HashMap;

use super::digest::{MAX_NAMES, shortened};

#[derive(Default)]
pub(super) struct Memo<T>(HashMap<Box<str>, T>);

impl<T: Copy> Memo<T> {
    pub fn get(&mut self, name: &str, answer: impl FnOnce(&str) -> T) -> T {
        let name = shortened(name);
        if let Some(&known) = self.0.get(name) {
            return known;
        }
        let answer = answer(name);
        if self.0.len() < MAX_NAMES {
            self.0.insert(name.into(), answer);
        }
        answer
    }
}
