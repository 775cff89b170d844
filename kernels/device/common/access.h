// Loads and stores of every element type. A type is the same for a whole wave, so branches on it
// do not diverge.

#pragma once

#include "arch/target.h"
#include "common/math.h"
#include "generated.h"

namespace mo {

template <class T>
MO_INLINE T load(const u8* base, u64 index) { return reinterpret_cast<const T*>(base)[index]; }

template <class T>
MO_INLINE void store(u8* base, u64 index, T value) { reinterpret_cast<T*>(base)[index] = value; }

MO_INLINE u8* row_at(const Rows& rows, u32 row) { return rows.address + row * rows.stride; }

MO_INLINE u64 address_of(const u8* bytes) { return reinterpret_cast<u64>(bytes); }

MO_INLINE void report(u32* status, u32 fault) {
    if (status) atomic_or_global(status, fault);
}

// Integers

MO_INLINE i64 load_integer(const Values& values, u64 index) {
    return values.dtype == I64 ? load<i64>(values.address, index) : load<i32>(values.address, index);
}

MO_INLINE void store_integer(const Values& values, u64 index, i32 value) {
    if (values.dtype == I64) {
        store<i64>(values.address, index, value);
    } else {
        store<i32>(values.address, index, value);
    }
}

// An index below `count`, or NONE. Anything else but -1 is a fault.
MO_INLINE u32 in_range(i64 index, u32 count, u32* status, u32 fault) {
    if (u64(index) < count) return u32(index);
    if (index != -1) report(status, fault);
    return NONE;
}

// Single floats

MO_INLINE float widen(u16 bits, u32 type) {
    return type == BF16 ? as_f32(u32(bits) << 16) : f16_to_f32(bits);
}

MO_INLINE u16 narrow(float x, u32 type) {
    if (type == F16) return f32_to_f16(x);
    const u32 bits = as_u32(x);
    return u16(is_nan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

MO_INLINE float from_e4m3(u32 code, bool is_fnuz) {
    if (is_fnuz ? code == 0x80 : (code & 0x7f) == 0x7f) return not_a_number();
    return f16_to_f32(u16((code & 0x80) << 8 | (code & 0x7f) << 7)) * (is_fnuz ? 128.0f : 256.0f);
}

MO_INLINE float load_float(const u8* row, u32 column, u32 type) {
    return type == F32 ? load<float>(row, column) : widen(load<u16>(row, column), type);
}

MO_INLINE void store_float(u8* row, u32 column, u32 type, float x) {
    if (type == F32) {
        store(row, column, x);
    } else {
        store(row, column, narrow(x, type));
    }
}

// Eight floats. WIDE says that rows start on 16 bytes and hold whole eights; otherwise the same
// values move one by one, and those from `columns` on read as 0.

// Loading is apart from unpacking, so that several loads can be in flight.
struct Packed {
    Chunk low, high;
};

template <bool WIDE>
MO_INLINE Packed load_eight(const u8* row, u32 column, u32 columns, u32 type) {
    Packed packed = {};
    if (WIDE) {
        const u8* at = row + column * (type == F32 ? 4 : 2);
        packed.low = load<Chunk>(at, 0);
        if (type == F32) packed.high = load<Chunk>(at, 1);
    } else if (type == F32) {
        MO_UNROLL for (u32 i = 0; i < 4; ++i) {
            if (column + i < columns) packed.low.words[i] = load<u32>(row, column + i);
            if (column + i + 4 < columns) packed.high.words[i] = load<u32>(row, column + i + 4);
        }
    } else {
        MO_UNROLL for (u32 i = 0; i < 8; ++i) {
            const u32 bits = column + i < columns ? load<u16>(row, column + i) : 0;
            packed.low.words[i / 2] |= bits << i % 2 * 16;
        }
    }
    return packed;
}

struct Eight {
    float values[8];
};

template <u32 TYPE>
MO_INLINE Eight unpack_halves(const Chunk& chunk) {
    Eight x;
    MO_UNROLL for (u32 i = 0; i < 8; ++i) {
        x.values[i] = widen(u16(chunk.words[i / 2] >> i % 2 * 16), TYPE);
    }
    return x;
}

MO_INLINE Eight unpack(const Packed& packed, u32 type) {
    if (type == BF16) return unpack_halves<BF16>(packed.low);
    if (type == F16) return unpack_halves<F16>(packed.low);
    Eight x;
    MO_UNROLL for (u32 i = 0; i < 4; ++i) {
        x.values[i] = as_f32(packed.low.words[i]);
        x.values[i + 4] = as_f32(packed.high.words[i]);
    }
    return x;
}

template <u32 TYPE>
MO_INLINE Chunk pack_halves(const Eight& x) {
    Chunk chunk;
    MO_UNROLL for (u32 i = 0; i < 4; ++i) {
        chunk.words[i] = narrow(x.values[2 * i], TYPE) | u32(narrow(x.values[2 * i + 1], TYPE)) << 16;
    }
    return chunk;
}

template <bool WIDE>
MO_INLINE void store_eight(u8* row, u32 column, u32 columns, u32 type, const Eight& x) {
    if (!WIDE) {
        MO_UNROLL for (u32 i = 0; i < 8; ++i) {
            if (column + i < columns) store_float(row, column + i, type, x.values[i]);
        }
    } else if (type == F32) {
        Packed packed;
        MO_UNROLL for (u32 i = 0; i < 4; ++i) {
            packed.low.words[i] = as_u32(x.values[i]);
            packed.high.words[i] = as_u32(x.values[i + 4]);
        }
        store(row, column / 4, packed.low);
        store(row, column / 4 + 1, packed.high);
    } else {
        store(row, column / 8, type == BF16 ? pack_halves<BF16>(x) : pack_halves<F16>(x));
    }
}

}  // namespace mo
