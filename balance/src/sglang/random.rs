//! The draws of Python's `random.Random(seed)`: MT19937, and Python's ways of using it.

const WORDS: usize = 624;

#[derive(Clone)]
pub(super) struct PythonRandom {
    state: [u32; WORDS],
    next: usize,
}

impl PythonRandom {
    pub fn new(seed: u32) -> Self {
        let scramble = |word: u32, factor: u32| (word ^ (word >> 30)).wrapping_mul(factor);
        let mut state = [19_650_218; WORDS];
        for at in 1..WORDS {
            state[at] = scramble(state[at - 1], 1_812_433_253).wrapping_add(at as u32);
        }
        for round in 0..2 * WORDS - 1 {
            let at = round % (WORDS - 1) + 1;
            let (factor, term) = match round < WORDS {
                true => (1_664_525, seed),
                false => (1_566_083_941, (at as u32).wrapping_neg()),
            };
            state[at] = (state[at] ^ scramble(state[at - 1], factor)).wrapping_add(term);
            if at == WORDS - 1 {
                state[0] = state[at];
            }
        }
        state[0] = 1 << 31;
        Self { state, next: 0 }
    }

    fn word(&mut self) -> u32 {
        let (at, wrap) = (self.next, |at: usize| if at < WORDS { at } else { at - WORDS });
        self.next = wrap(at + 1);
        let mixed = self.state[at] & (1 << 31) | self.state[self.next] & (u32::MAX >> 1);
        let mut word = self.state[wrap(at + 397)] ^ (mixed >> 1) ^ ((mixed & 1) * 0x9908_b0df);
        self.state[at] = word;
        word ^= word >> 11;
        word ^= (word << 7) & 0x9d2c_5680;
        word ^= (word << 15) & 0xefc6_0000;
        word ^ (word >> 18)
    }

    fn below(&mut self, limit: usize) -> usize {
        loop {
            let value = (self.word() >> (limit as u32).leading_zeros()) as usize;
            if value < limit {
                return value;
            }
        }
    }

    /// Appends `count` distinct `items` to `chosen`.
    pub fn sample(&mut self, items: &[usize], count: usize, chosen: &mut Vec<usize>) {
        // Python draws from a shrinking list if that would take less memory than a set.
        let table = (0..).map(|power| 4_usize.pow(power)).find(|&size| size >= 3 * count);
        if items.len() <= 21 + table.filter(|_| count > 5).unwrap_or(0) {
            let mut left = items.to_vec();
            chosen.extend((0..count).map(|_| {
                let at = self.below(left.len());
                left.swap_remove(at)
            }));
            return;
        }
        let start = chosen.len();
        while chosen.len() < start + count {
            let item = items[self.below(items.len())];
            if !chosen[start..].contains(&item) {
                chosen.push(item);
            }
        }
    }

    pub fn shuffle(&mut self, items: &mut [usize]) {
        (1..items.len()).rev().for_each(|last| items.swap(last, self.below(last + 1)));
    }
}
