// Loads pieces of 16 bytes from a row of codes, whose blocks may start anywhere. No other byte is touched, and nothing
// waits for the loads until `piece_of`, so that they can be in flight for a whole step.

#pragma once

#include "arch/matrix.h"
#include "arch/target.h"
#include "common/access.h"

namespace mo {

struct Fetched {
    // Up to three pieces, then four single bytes or scales.
    Chunk chunks[4];
    // A piece that starts `skew` bytes into a word has a head, three whole words and a tail. Head and tail are each one
    // load, so if one has three bytes, its outer byte is at ODD. Only a single piece can have such a skew.
    u32 tails[3], skew;
};
constexpr u32 ODD = 1;

template <u32 INDEX>
MO_INLINE void fetch_words(const u8* at, u32 skew, Fetched& to) {
    u32(&words)[4] = to.chunks[INDEX].words;
    MO_UNROLL for (u32 i = 1; i < 4; ++i) words[i] = load_streaming(reinterpret_cast<const u32*>(at - skew) + i);
    if (skew == 0) {
        words[0] = load_streaming(reinterpret_cast<const u32*>(at));
    } else if (INDEX > 0 || skew == 2) {
        words[0] = load<u16>(at, 0), to.tails[INDEX] = load<u16>(at, 7);
    } else if (skew == 1) {
        to.tails[ODD] = at[0], words[0] = load<u16>(at + 1, 0), to.tails[0] = at[15];
    } else {
        words[0] = at[0], to.tails[0] = load<u16>(at + 13, 0), to.tails[ODD] = at[15];
    }
}

// The rare way, which waits for each byte. Those past the row's end read as 0.
MO_INLINE Chunk load_bytes(const u8* row, u32 offset, u32 row_bytes) {
    Chunk piece = {};
    MO_NO_UNROLL for (u32 at = offset; at < offset + 16; ++at) {
        MO_UNROLL for (u32 i = 0; i < 3; ++i) piece.words[i] = pick_bytes(piece.words[i], piece.words[i + 1], 0x4321);
        piece.words[3] = pick_bytes(piece.words[3], at < row_bytes ? row[at] : 0, 0x4321);
    }
    return piece;
}

// The pieces are multiples of 16 bytes apart. The first `count` are fetched, and the others stay as they are.
struct Pieces {
    u32 offsets[3], count;
    // Whether none passes the row's end, and whether there is never more than one.
    bool are_whole, is_single;
};

MO_INLINE void fetch_pieces(const u8* row, u32 row_bytes, const Pieces& pieces, Fetched& to) {
    const u32 misalignment = u32(address_of(row) + pieces.offsets[0]) % 16;
    to.skew = 0;
    if (pieces.are_whole && misalignment == 0) {
        MO_UNROLL for (u32 i = 0; i < 3; ++i) {
            if (i < pieces.count) to.chunks[i] = load_streaming(reinterpret_cast<const Chunk*>(row + pieces.offsets[i]));
        }
    } else if (pieces.are_whole && (misalignment % 2 == 0 || pieces.is_single)) {
        to.skew = misalignment % 4;
        if (pieces.count > 0) fetch_words<0>(row + pieces.offsets[0], to.skew, to);
        if (pieces.count > 1) fetch_words<1>(row + pieces.offsets[1], to.skew, to);
        if (pieces.count > 2) fetch_words<2>(row + pieces.offsets[2], to.skew, to);
    } else {
        MO_UNROLL for (u32 i = 0; i < 3; ++i) {
            if (i < pieces.count) to.chunks[i] = load_bytes(row, pieces.offsets[i], row_bytes);
        }
    }
}

template <u32 INDEX>
MO_INLINE Chunk piece_of(const Fetched& fetched) {
    const Chunk& loaded = fetched.chunks[INDEX];
    if (fetched.skew == 0) return loaded;
    const u32 skew = INDEX > 0 ? 2 : fetched.skew;
    const u32 head = pick_bytes(loaded.words[0], fetched.tails[ODD], skew == 3 ? 0x0000 : 0x1040);
    const u32 tail = pick_bytes(fetched.tails[INDEX], fetched.tails[ODD], 0x0410);
    const u32 words[5] = {head, loaded.words[1], loaded.words[2], loaded.words[3], tail};
    Chunk piece;
    MO_UNROLL for (u32 i = 0; i < 4; ++i) piece.words[i] = pick_bytes(words[i], words[i + 1], 0x3210 + 0x1111 * skew);
    return piece;
}

}  // namespace mo
