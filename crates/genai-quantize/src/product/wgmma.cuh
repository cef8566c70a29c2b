// Hopper's warpgroup product: 64 lines of `w` by up to 256 of `x`, over 32 bytes of the sum.
//
// A thread holds `sums[4 * j + 2 * h + e]` for line `16 * warp + 8 * h + lane / 4` of `w` and line
// `8 * j + 2 * (lane % 4) + e` of `x`, as a float, or as an integer for I8.
#pragma once
#include "formats.cuh"
#include "hopper.cuh"

// A tile in shared memory whose rows have 128 bytes and are swizzled. Adding one moves it by 16 bytes. If its rows run
// across its lines, each 64 lines have 64 rows.
DEVICE u64 describe_tile(u32 address) { return 1ull << 62 | 64ull << 32 | 512 << 16 | (address & 0x3FFFF) >> 4; }

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <u32 PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of these registers across the calls above.
template <u32 COUNT> DEVICE void pin(u32 (&words)[COUNT]) {
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
        asm volatile("" : "+r"(words[i])::"memory");
    }
}

// An instruction names each register, so each width has its own lists.
#define NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_16 NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_64                                                                \
    NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
             ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_96                                                                \
    NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
             ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_128                                                                           \
    NAMES_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
             ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define FOUR(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define SUMS_8 FOUR(0), FOUR(4)
#define SUMS_16 SIXTEEN(0)
#define SUMS_32 SUMS_16, SIXTEEN(16)
#define SUMS_64 SUMS_32, SIXTEEN(32), SIXTEEN(48)
#define SUMS_96 SUMS_64, SIXTEEN(64), SIXTEEN(80)
#define SUMS_128 SUMS_96, SIXTEEN(96), SIXTEEN(112)

#define WGMMA(N, COUNT, TYPES, OPERANDS, ...)                                                                \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #COUNT ", 0; wgmma.mma_async.sync.aligned.m64n" #N TYPES \
                 " {" NAMES_##COUNT "}, " OPERANDS "; }"                                                     \
                 : SUMS_##COUNT                                                                              \
                 : "r"((u32)keep), "l"(x), __VA_ARGS__)

// `TYPE` is that of `x`. `w` is a tile or else this thread's part of one. Unless `keep`, the sums start from zero.
// The last five arguments number the operands that follow the sums.
#define WIDTH(N, COUNT, X, A, B, C, D)                                                                                \
    template <u32 TYPE, bool W_ACROSS, bool X_ACROSS>                                                                 \
    DEVICE void add_product(u32(&sums)[COUNT], u64 w, u64 x, bool keep) {                                             \
        if constexpr (TYPE == E4M3)                                                                                   \
            WGMMA(N, COUNT, "k32.f32.e4m3.e4m3", "%" #A ", %" #X ", p, 1, 1", "l"(w));                                \
        if constexpr (TYPE == E5M2)                                                                                   \
            WGMMA(N, COUNT, "k32.f32.e4m3.e5m2", "%" #A ", %" #X ", p, 1, 1", "l"(w));                                \
        if constexpr (TYPE == I8)                                                                                     \
            WGMMA(N, COUNT, "k32.s32.s8.s8", "%" #A ", %" #X ", p", "l"(w));                                          \
        if constexpr (TYPE == F16)                                                                                    \
            WGMMA(N, COUNT, "k16.f32.f16.f16", "%" #A ", %" #X ", p, 1, 1, %" #B ", %" #C, "l"(w), "n"(+W_ACROSS),    \
                  "n"(+X_ACROSS));                                                                                    \
        if constexpr (TYPE == BF16)                                                                                   \
            WGMMA(N, COUNT, "k16.f32.bf16.bf16", "%" #A ", %" #X ", p, 1, 1, %" #B ", %" #C, "l"(w), "n"(+W_ACROSS),  \
                  "n"(+X_ACROSS));                                                                                    \
    }                                                                                                                 \
    template <u32 TYPE> DEVICE void add_product(u32(&sums)[COUNT], const u32* w, u64 x, bool keep) {                  \
        if constexpr (TYPE == E4M3)                                                                                   \
            WGMMA(N, COUNT, "k32.f32.e4m3.e4m3", "{%" #A ", %" #B ", %" #C ", %" #D "}, %" #X ", p, 1, 1", "r"(w[0]), \
                  "r"(w[1]), "r"(w[2]), "r"(w[3]));                                                                   \
        if constexpr (TYPE == BF16)                                                                                   \
            WGMMA(N, COUNT, "k16.f32.bf16.bf16", "{%" #A ", %" #B ", %" #C ", %" #D "}, %" #X ", p, 1, 1, 0",         \
                  "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));                                                        \
    }

WIDTH(16, 8, 9, 10, 11, 12, 13)
WIDTH(32, 16, 17, 18, 19, 20, 21)
WIDTH(64, 32, 33, 34, 35, 36, 37)
WIDTH(128, 64, 65, 66, 67, 68, 69)
WIDTH(192, 96, 97, 98, 99, 100, 101)
WIDTH(256, 128, 129, 130, 131, 132, 133)
