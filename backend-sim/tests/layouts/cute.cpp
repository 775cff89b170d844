// Prints NVIDIA's layouts as CuTe has them, for generate.py.

#include <cstdio>
#include <cute/tensor.hpp>

using namespace cute;

// A layout takes a lane and an element to an index in a tile, whose columns have `rows` entries.
template <class Layout>
void print_operand(const char* name, int rows) {
    for (int element = 0; element < size<1>(Layout{}); ++element) {
        std::printf("cute sm_90 %s %d", name, element);
        for (int lane = 0; lane < 32; ++lane) {
            const int index = Layout{}(lane, element);
            std::printf(" %d,%d", index % rows, index / rows);
        }
        std::printf("\n");
    }
}

template <class Mma>
void print_mma() {
    print_operand<typename Mma::ALayout>("a", 16);
    print_operand<typename Mma::BLayout>("b", 8);
    print_operand<typename Mma::CLayout>("d", 16);
}

// Both layouts take a lane and one of its 128 bits to a bit of the four matrices.
void print_ldmatrix() {
    using Copy = Copy_Traits<SM75_U32x4_LDSM_N>;
    for (int target = 0; target < 4; ++target) {
        std::printf("cute sm_90 ldmatrix %d", target);
        for (int lane = 0; lane < 32; ++lane) {
            for (int word = 0; word < 32 * 4; ++word) {
                if (Copy::SrcLayout{}(word / 4, word % 4 * 32) == Copy::DstLayout{}(lane, target * 32)) {
                    std::printf(" %d,%d", word / 4, word % 4);
                }
            }
        }
        std::printf("\n");
    }
}

int main() {
    using Bf16 = MMA_Traits<SM80_16x8x16_F32BF16BF16F32_TN>;
    using F16 = MMA_Traits<SM80_16x8x16_F32F16F16F32_TN>;
    static_assert(is_same_v<Bf16::ALayout, F16::ALayout> && is_same_v<Bf16::BLayout, F16::BLayout> &&
                  is_same_v<Bf16::CLayout, F16::CLayout>);
    print_mma<Bf16>();
    print_ldmatrix();
}
