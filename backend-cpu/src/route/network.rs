//! Sorting networks. A *list* is `N` vectors, where `N` is 1, 2 or 8, and each lane falls along it.

use crate::simd::{Keys, one_at_a_time};

/// Puts the larger of each pair first.
macro_rules! order {
    ($keys:ident: $($a:literal $b:literal),*) => {{
        $(($keys[$a], $keys[$b]) = ($keys[$a].max($keys[$b]), $keys[$a].min($keys[$b]));)*
    }};
}

/// Batcher's odd-even network.
#[inline(always)]
pub fn sorted<K: Keys>(mut keys: [K; 8]) -> [K; 8] {
    order!(keys: 0 1, 2 3, 0 2, 1 3, 1 2, 4 5, 6 7, 4 6, 5 7, 5 6);
    order!(keys: 0 4, 1 5, 2 6, 3 7, 2 4, 3 5, 1 2, 3 4, 5 6);
    keys
}

/// The better half of two lists: a bitonic merge.
#[inline(always)]
pub fn merged<K: Keys, const N: usize>(mut list: [K; N], other: [K; N]) -> [K; N] {
    const { assert!(matches!(N, 1 | 2 | 8)) };
    for i in 0..N {
        list[i] = list[i].max(other[N - 1 - i]);
    }
    let keys = list.as_mut_slice();
    match N {
        8 => order!(keys: 0 4, 1 5, 2 6, 3 7, 0 2, 1 3, 4 6, 5 7, 0 1, 2 3, 4 5, 6 7),
        2 => order!(keys: 0 1),
        _ => {}
    }
    list
}

/// Two lists as one, with half as many lanes for each.
#[inline(always)]
fn halved<K: Keys, const N: usize>(mut a: [K; N], mut b: [K; N], is_last: bool) -> [K; N] {
    for i in 0..N {
        [a[i], b[i]] = if is_last { a[i].halves(b[i]) } else { a[i].unzip(b[i]) };
    }
    merged(a, b)
}

/// A list whose lane i has the best of all the lanes of list i, for the first `count`.
#[inline(always)]
pub fn across<K: Keys, const N: usize>(lists: &mut [[K; N]; 8], count: usize) -> [K; N] {
    for level in 0..2 {
        for pair in 0..(4 >> level).min(count.div_ceil(2 << level)) {
            one_at_a_time();
            lists[pair] = halved(lists[2 * pair], lists[2 * pair + 1], false);
        }
    }
    halved(lists[0], lists[1], true)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A network that orders all inputs of zeros and ones orders any.
    #[test]
    fn the_networks_order_every_input() {
        let bits = |word: i32| std::array::from_fn(|i| [word >> i & 1; 8]);
        let ones = |count: u32| bits((1 << count) - 1);
        for word in 0..256 {
            assert_eq!(sorted(bits(word)), ones(word.count_ones()));
        }
        for (a, b) in (0..=8).flat_map(|a| (0..=8).map(move |b| (a, b))) {
            assert_eq!(merged(ones(a), ones(b)), ones(a + b));
        }
    }
}
