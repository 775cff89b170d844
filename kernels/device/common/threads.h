// Where a thread stands, and what teams, waves and blocks work out together.

#pragma once

#include "arch/target.h"
#include "generated.h"

namespace mo {

MO_INLINE u32 lesser(u32 a, u32 b) { return a < b ? a : b; }
MO_INLINE u32 greater(u32 a, u32 b) { return a > b ? a : b; }
MO_INLINE u32 divide_up(u32 a, u32 b) { return a / b + (a % b != 0); }

MO_INLINE u32 team_lane() { return thread_index() % TEAM; }
MO_INLINE u32 wave_lane() { return thread_index() % LANES; }
MO_INLINE u32 wave_in_block() { return thread_index() / LANES; }
MO_INLINE u32 thread_in_grid() { return block_index() * block_threads() + thread_index(); }
MO_INLINE u32 grid_threads() { return grid_blocks() * block_threads(); }
MO_INLINE u64 earlier_lanes() { return (u64(1) << wave_lane()) - 1; }

#ifndef MO_LEAVES_ARGUMENTS
template <class T>
MO_INLINE const T& argument(const T& by_value) { return by_value; }
template <class T>
MO_INLINE const T& afresh(const T& part_of_argument) { return part_of_argument; }
#endif

#ifndef MO_HAS_TEAM_MAX
MO_INLINE u32 team_max(u32 x) {
    x = greater(x, team_swap<16>(x));
    x = greater(x, team_swap<8>(x));
    x = greater(x, team_swap<4>(x));
    x = greater(x, team_swap<2>(x));
    return greater(x, team_swap<1>(x));
}
#endif

template <u32 MASK>
MO_INLINE float swap_float(float x) { return as_f32(team_swap<MASK>(as_u32(x))); }

// The reference's tree over 32 partial sums. Every lane gets the same bits.
MO_INLINE float team_sum(float x) {
    x += swap_float<16>(x);
    x += swap_float<8>(x);
    x += swap_float<4>(x);
    x += swap_float<2>(x);
    return x + swap_float<1>(x);
}

// The sum of this lane's value and the earlier lanes'.
MO_INLINE u32 team_scan(u32 x) {
    // Opaque, or AMD's compilers keep five masks in scalar registers across the caller's loop.
    const u32 lane = opaque(team_lane());
    MO_UNROLL for (u32 step = 1; step < TEAM; step *= 2) {
        const u32 before = team_shuffle(x, (lane - step) % TEAM);
        if (lane >= step) x += before;
    }
    return x;
}

// Gives each lane that has a key the next number of that key's counter, in lane order. Keys are
// below `keys`, and the counters are this wave's alone.
MO_INLINE u32 take_number(bool has_key, u32 key, u32 keys, u32* counters) {
    u64 equal = wave_ballot(has_key);
    for (u32 bit = 1; bit < keys; bit *= 2) {
        const u64 set = wave_ballot((key & bit) != 0);
        equal &= key & bit ? set : ~set;
    }
    const u32 earlier = popcount(equal & earlier_lanes());
    const u32 first = has_key ? counters[key] : 0;
    sync_wave();
    if (has_key && earlier == 0) counters[key] = first + popcount(equal);
    sync_wave();
    return first + earlier;
}

// Replaces each of `count` shared values by the sum of those before it, and stores the whole sum
// after them. `spare` holds a word for each team. It begins and ends with a barrier.
MO_INLINE void block_scan(u32* values, u32 count, u32* spare) {
    sync_block();
    const u32 each = divide_up(count + 1, block_threads());
    const u32 begin = thread_index() * each;
    u32 own = 0;
    for (u32 i = begin; i < lesser(begin + each, count); ++i) own += values[i];

    const u32 inclusive = team_scan(own);
    if (team_lane() == TEAM - 1) spare[thread_index() / TEAM] = inclusive;
    sync_block();

    u32 sum = inclusive - own;
    for (u32 team = 0; begin <= count && team < thread_index() / TEAM; ++team) sum += spare[team];
    for (u32 i = begin; i < lesser(begin + each, count + 1); ++i) {
        const u32 value = i < count ? values[i] : 0;
        values[i] = sum;
        sum += value;
    }
    sync_block();
}

}  // namespace mo
