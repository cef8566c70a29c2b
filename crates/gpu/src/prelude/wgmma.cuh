// Hopper's warpgroup MMA: `acc (+)= A * B` with M = 64, N from 16 to 256, and 32 bytes of K.
//
// N is twice the length of `acc`. A thread holds `acc[4 * j + 2 * h + e]` for row `wgmma_row() + 8 * h` and column
// `8 * j + 2 * (lane % 4) + e`, as the bits of a float, or as an integer for `S8`. The whole warpgroup calls:
//
//     wgmma_fence(); wgmma_ss or wgmma_rs, once or more; wgmma_commit_group(); wgmma_wait_group<0>();
//     pin_registers(acc);
#pragma once
#include "hopper.cuh"

// The types of A and B.
enum class WgmmaTypes { F16, BF16, E4M3, E4M3_BY_E5M2, S8 };

// The high word of every descriptor.
constexpr u64 WGMMA_LAYOUT = 1ull << 62 | 64ull << 32;

// The descriptor of a tile in shared memory whose rows have 128 bytes, with TMA's 128-byte swizzle. A K-major tile has
// a row for each index along M or N. An MN-major tile has 64 rows, one for each `k`, for each 64 such indices.
DEVICE u64 wgmma_descriptor(u32 address) { return WGMMA_LAYOUT | 512 << 16 | (address & 0x3FFFF) >> 4; }

// What to add to a descriptor to get to the next 32 bytes of K. It counts units of 16 bytes.
CONSTEXPR u32 wgmma_k_step(bool mn_major) { return mn_major ? 128 : 2; }

// The first of this thread's two rows of the accumulators.
DEVICE u32 wgmma_row() { return thread_id() % WARPGROUP / 32 * 16 + lane_id() / 4; }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <u32 PENDING> DEVICE void wgmma_wait_group() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of these registers across the calls above.
template <u32 COUNT> DEVICE void pin_registers(u32 (&words)[COUNT]) {
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
        asm volatile("" : "+r"(words[i])::"memory");
    }
}

// An instruction names each register, so each N has its own lists.
#define WGMMA_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define WGMMA_NAMES_16 WGMMA_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define WGMMA_NAMES_32 WGMMA_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define WGMMA_NAMES_64                                                                \
    WGMMA_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                   ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA_NAMES_96                                                                \
    WGMMA_NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
                   ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define WGMMA_NAMES_128                                                                           \
    WGMMA_NAMES_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
                   ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define WGMMA_ACC4(i) "+r"(acc[i]), "+r"(acc[i + 1]), "+r"(acc[i + 2]), "+r"(acc[i + 3])
#define WGMMA_ACC16(i) WGMMA_ACC4(i), WGMMA_ACC4(i + 4), WGMMA_ACC4(i + 8), WGMMA_ACC4(i + 12)
#define WGMMA_ACC_8 WGMMA_ACC4(0), WGMMA_ACC4(4)
#define WGMMA_ACC_16 WGMMA_ACC16(0)
#define WGMMA_ACC_32 WGMMA_ACC_16, WGMMA_ACC16(16)
#define WGMMA_ACC_64 WGMMA_ACC_32, WGMMA_ACC16(32), WGMMA_ACC16(48)
#define WGMMA_ACC_96 WGMMA_ACC_64, WGMMA_ACC16(64), WGMMA_ACC16(80)
#define WGMMA_ACC_128 WGMMA_ACC_96, WGMMA_ACC16(96), WGMMA_ACC16(112)

#define WGMMA(N, COUNT, K_AND_TYPES, OPERANDS, ...)                                                                \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #COUNT ", 0; wgmma.mma_async.sync.aligned.m64n" #N K_AND_TYPES \
                 " {" WGMMA_NAMES_##COUNT "}, " OPERANDS "; }"                                                     \
                 : WGMMA_ACC_##COUNT                                                                               \
                 : "r"((u32)accumulate), "l"(b), __VA_ARGS__)

// In these, the arguments after `COUNT` number the operands of the `asm` statement from `b` on.
#define WGMMA_SS_8(N, COUNT, K_AND_TYPES, SCALES, B, A) \
    WGMMA(N, COUNT, K_AND_TYPES, "%" #A ", %" #B ", p" SCALES, "l"(a))
#define WGMMA_SS_16(N, COUNT, K_AND_TYPES, B, A, TA, TB)                                                 \
    WGMMA(N, COUNT, K_AND_TYPES, "%" #A ", %" #B ", p, 1, 1, %" #TA ", %" #TB, "l"(a), "n"(+A_MN_MAJOR), \
          "n"(+B_MN_MAJOR))
#define WGMMA_RS(N, COUNT, K_AND_TYPES, TRANSPOSE, B, A0, A1, A2, A3)                                               \
    WGMMA(N, COUNT, K_AND_TYPES, "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", p, 1, 1" TRANSPOSE, "r"(a[0]), \
          "r"(a[1]), "r"(a[2]), "r"(a[3]), "n"(+B_MN_MAJOR))

// `wgmma_ss` takes the descriptors of both tiles. `wgmma_rs` takes this thread's four words of A instead, laid out as
// for `mma_m16n8k16`. Only 16-bit tiles can be MN-major. Unless `accumulate`, the accumulators start from zero.
#define WGMMA_FUNCTIONS(N, COUNT, I1, I2, I3, I4, I5, I6)                           \
    template <WgmmaTypes TYPES, bool A_MN_MAJOR, bool B_MN_MAJOR>                   \
    DEVICE void wgmma_ss(u32(&acc)[COUNT], u64 a, u64 b, bool accumulate) {         \
        static_assert(TYPES <= WgmmaTypes::BF16 || !(A_MN_MAJOR || B_MN_MAJOR));    \
        if constexpr (TYPES == WgmmaTypes::F16) {                                   \
            WGMMA_SS_16(N, COUNT, "k16.f32.f16.f16", I1, I2, I3, I4);               \
        } else if constexpr (TYPES == WgmmaTypes::BF16) {                           \
            WGMMA_SS_16(N, COUNT, "k16.f32.bf16.bf16", I1, I2, I3, I4);             \
        } else if constexpr (TYPES == WgmmaTypes::E4M3) {                           \
            WGMMA_SS_8(N, COUNT, "k32.f32.e4m3.e4m3", ", 1, 1", I1, I2);            \
        } else if constexpr (TYPES == WgmmaTypes::E4M3_BY_E5M2) {                   \
            WGMMA_SS_8(N, COUNT, "k32.f32.e4m3.e5m2", ", 1, 1", I1, I2);            \
        } else {                                                                    \
            WGMMA_SS_8(N, COUNT, "k32.s32.s8.s8", "", I1, I2);                      \
        }                                                                           \
    }                                                                               \
    template <WgmmaTypes TYPES, bool B_MN_MAJOR>                                    \
    DEVICE void wgmma_rs(u32(&acc)[COUNT], const u32* a, u64 b, bool accumulate) {  \
        if constexpr (TYPES == WgmmaTypes::F16) {                                   \
            WGMMA_RS(N, COUNT, "k16.f32.f16.f16", ", %" #I6, I1, I2, I3, I4, I5);   \
        } else if constexpr (TYPES == WgmmaTypes::BF16) {                           \
            WGMMA_RS(N, COUNT, "k16.f32.bf16.bf16", ", %" #I6, I1, I2, I3, I4, I5); \
        } else {                                                                    \
            static_assert(TYPES == WgmmaTypes::E4M3 && !B_MN_MAJOR);                \
            WGMMA_RS(N, COUNT, "k32.f32.e4m3.e4m3", "", I1, I2, I3, I4, I5);        \
        }                                                                           \
    }

WGMMA_FUNCTIONS(16, 8, 9, 10, 11, 12, 13, 14)
WGMMA_FUNCTIONS(32, 16, 17, 18, 19, 20, 21, 22)
WGMMA_FUNCTIONS(64, 32, 33, 34, 35, 36, 37, 38)
WGMMA_FUNCTIONS(128, 64, 65, 66, 67, 68, 69, 70)
WGMMA_FUNCTIONS(192, 96, 97, 98, 99, 100, 101, 102)
WGMMA_FUNCTIONS(256, 128, 129, 130, 131, 132, 133, 134)
