// A team's keys in registers. Lane l holds key l + 32 j in `keys[j]`, and 0 marks one that is absent.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/math.h"
#include "common/threads.h"
#include "generated.h"

namespace mo {

// The lane in the team. Were it known not to change, all that follows from it would be worked out
// before the loop over tokens, on every path, and held in registers.
MO_INLINE u32 own_lane() { return opaque(team_lane()); }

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
    const u32 index = ~team_max(own == key ? ~(own_row * TEAM + own_lane()) : 0);
    const u32 taken_row = index % TEAM == own_lane() ? index / TEAM : NONE;
    MO_UNROLL for (u32 j = 0; j < N; ++j) keys[j] = taken_row == j ? 0 : keys[j];
    return {index, key};
}

// The most keys in a lane for which the short cuts below are worth their registers.
constexpr u32 FEW_KEYS = 16;

// Gives lane i the index of the i-th largest key, for i below `count`, which is below 32. With the
// index in place of a key's lowest bits that takes one team_max each, where take_best has two.
// Returns false in the rare case that those bits would have mattered.
template <u32 N>
MO_INLINE bool rank_by_tags(const u32 (&keys)[N], u32 count, u32& index) {
    constexpr u32 TAG = N * TEAM - 1;
    const u32 lane = own_lane();
    u32 tagged[N];
    MO_UNROLL for (u32 j = 0; j < N; ++j) tagged[j] = (keys[j] | TAG) ^ (j * TEAM + lane);
    u32 last = 0, own = 0;
    MO_NO_UNROLL for (u32 rank = 0; rank <= count; ++rank) {
        // What is below the last one wraps around to the top, in order.
        u32 next = 0;
        MO_UNROLL for (u32 j = 0; j < N; ++j) next = greater(next, tagged[j] - last);
        last += team_max(next);
        own = rank == lane ? last : own;
    }
    index = ~own & TAG;
    const u32 follower = team_shuffle(own, (lane + 1) % TEAM);
    if (!team_ballot(lane < count && (own ^ follower) <= TAG)) return true;

    // Values that came from a narrower type often tie, but have no such bits.
    u32 bits = 0;
    MO_UNROLL for (u32 j = 0; j < N; ++j) bits |= keys[j] ? as_u32(from_key(keys[j])) : 0;
    return !team_ballot((bits & TAG) != 0);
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
        visit(batch, first * TEAM + own_lane());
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

// The sum of the team's two largest keys, or else the largest, given each lane's two.
MO_INLINE u32 group_score(u32 first, u32 second, bool by_two) {
    const u32 best = team_max(first);
    if (!by_two) return best;
    const bool holds_best = lowest_bit(team_ballot(first == best)) == own_lane();
    return to_key(from_key(best) + from_key(team_max(holds_best ? second : first)));
}

// Like keep_best_groups, for groups of 32. Each is one register of the team, so none waits for another.
template <u32 N>
MO_INLINE void keep_best_registers(u32 (&keys)[N], u32 groups, u32 keep, bool by_two) {
    const u32 lane = own_lane();
    u32 scores[N], own = 0, better = 0;
    if (by_two) {
        MO_UNROLL for (u32 j = 0; j < N; ++j) scores[j] = group_score(keys[j], 0, true);
    } else {
        MO_UNROLL for (u32 j = 0; j < N; ++j) scores[j] = group_score(keys[j], 0, false);
    }
    MO_UNROLL for (u32 j = 0; j < N; ++j) own = j == lane ? scores[j] : own;
    // No score is 0, so the subtraction lets an earlier group win a tie.
    MO_UNROLL for (u32 j = 0; j < N; ++j) better += j < groups && scores[j] > own - (j < lane);
    const u32 kept = team_ballot(better < keep);
    MO_UNROLL for (u32 j = 0; j < N; ++j) keys[j] = kept >> j & 1 ? keys[j] : 0;
}

// Removes the keys outside the `keep` best of `groups` runs of `size`.
template <u32 N>
MO_INLINE void keep_best_groups(u32 (&keys)[N], u32 groups, u32 size, u32 keep, bool by_two) {
    if constexpr (N <= FEW_KEYS) {
        if (size == TEAM) return keep_best_registers(keys, groups, keep, by_two);
    }
    constexpr u32 G = N < MAX_GROUPS / TEAM ? N : MAX_GROUPS / TEAM;
    u32 scores[G] = {};
    MO_NO_UNROLL for (u32 group = 0; group < groups; ++group) {
        const u32 offset = own_lane() - group * size;
        u32 first = 0, second = 0;
        MO_UNROLL for (u32 j = 0; j < N; ++j) {
            const u32 key = offset + j * TEAM < size ? keys[j] : 0;
            second = greater(second, lesser(first, key));
            first = greater(first, key);
        }
        const u32 score = group_score(first, second, by_two);
        MO_UNROLL for (u32 j = 0; j < G; ++j) {
            scores[j] = group == j * TEAM + own_lane() ? score : scores[j];
        }
    }

    u64 kept = 0;
    MO_NO_UNROLL for (u32 round = 0; round < keep; ++round) {
        const u32 offset = own_lane() - take_best(scores).index * size;
        MO_UNROLL for (u32 j = 0; j < N; ++j) kept |= u64(offset + j * TEAM < size) << j;
    }
    MO_UNROLL for (u32 j = 0; j < N; ++j) keys[j] = kept >> j & 1 ? keys[j] : 0;
}

}  // namespace mo
