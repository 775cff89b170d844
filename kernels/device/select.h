// A team's keys in registers. Lane l holds key l + 32 j in `keys[j]`, and 0 marks one that is absent.

namespace mo {

struct Best {
    u32 index, key;
};

// Removes the largest key, the first among equals.
template <u32 N>
MO_INLINE Best take_best(u32 (&keys)[N]) {
    u32 own = keys[0], own_row = 0;
    MO_UNROLL for (u32 j = 1; j < N; ++j) {
        if (keys[j] > own) {
            own = keys[j];
            own_row = j;
        }
    }
    const u32 key = team_max(own);
    const u32 index = ~team_max(own == key ? ~(own_row * TEAM + team_lane()) : 0);
    const u32 taken_row = index % TEAM == team_lane() ? index / TEAM : NONE;
    MO_UNROLL for (u32 j = 0; j < N; ++j) keys[j] = taken_row == j ? 0 : keys[j];
    return {index, key};
}

template <u32 N>
constexpr u32 BATCH = N < 8 ? N : 8;

// Calls `visit(batch, index of its first key)` on the keys in order, a batch at a time. Registers
// cannot be indexed, and unrolling heavy code 64 times compiles slowly, so the keys rotate instead.
template <u32 N, class Visit>
MO_INLINE void in_batches(u32 (&keys)[N], Visit visit) {
    MO_NO_UNROLL for (u32 first = 0; first < N; first += BATCH<N>) {
        u32 batch[BATCH<N>];
        MO_UNROLL for (u32 j = 0; j < BATCH<N>; ++j) batch[j] = keys[j];
        visit(batch, first * TEAM + team_lane());
        MO_UNROLL for (u32 j = BATCH<N>; j < N; ++j) keys[j - BATCH<N>] = keys[j];
        MO_UNROLL for (u32 j = 0; j < BATCH<N>; ++j) keys[N - BATCH<N> + j] = batch[j];
    }
}

// The values at `first`, `first + 32` and so on. Those from `count` on repeat the last.
template <u32 N>
MO_INLINE void load_interleaved(const u8* row, u32 type, u32 first, u32 count, float (&values)[N]) {
    if (type == F32) {
        MO_UNROLL for (u32 j = 0; j < N; ++j) {
            values[j] = load<float>(row, lesser(first + j * TEAM, count - 1));
        }
    } else {
        MO_UNROLL for (u32 j = 0; j < N; ++j) {
            values[j] = widen(load<u16>(row, lesser(first + j * TEAM, count - 1)), type);
        }
    }
}

// Removes the keys outside the `keep` best of `groups` runs of `size`.
template <u32 N>
MO_INLINE void keep_best_groups(u32 (&keys)[N], u32 groups, u32 size, u32 keep, bool by_two) {
    constexpr u32 G = N < MAX_GROUPS / TEAM ? N : MAX_GROUPS / TEAM;
    u32 scores[G] = {};
    for (u32 group = 0; group < groups; ++group) {
        const u32 offset = team_lane() - group * size;
        u32 first = 0, second = 0;
        MO_UNROLL for (u32 j = 0; j < N; ++j) {
            const u32 key = offset + j * TEAM < size ? keys[j] : 0;
            second = greater(second, lesser(first, key));
            first = greater(first, key);
        }
        u32 score = team_max(first);
        if (by_two) {
            const bool holds_best = lowest_bit(team_ballot(first == score)) == team_lane();
            score = to_key(from_key(score) + from_key(team_max(holds_best ? second : first)));
        }
        MO_UNROLL for (u32 j = 0; j < G; ++j) {
            scores[j] = group == j * TEAM + team_lane() ? score : scores[j];
        }
    }

    u64 kept = 0;
    for (u32 round = 0; round < keep; ++round) {
        const u32 offset = team_lane() - take_best(scores).index * size;
        MO_UNROLL for (u32 j = 0; j < N; ++j) kept |= u64(offset + j * TEAM < size) << j;
    }
    MO_UNROLL for (u32 j = 0; j < N; ++j) keys[j] = kept >> j & 1 ? keys[j] : 0;
}

}  // namespace mo
