// The integer types, since no header of the standard library is at hand, and the widest access.

#pragma once

namespace mo {
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

struct alignas(16) Chunk {
    u32 words[4];
};
}  // namespace mo
