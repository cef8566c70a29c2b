// Products of tiles in shared memory, and the copies that fill such tiles.
//
// NVIDIA GPUs multiply F16 and BF16 on their tensor cores. F32, and every type elsewhere, takes the portable twin,
// which keeps the same sums in the same lanes.
#pragma once
#include "vectors.cuh"

#if !defined(FBGEMM_EMULATOR) && !defined(__HIP__)
#define TENSOR_CORES
#endif

// Starts to copy up to 16 bytes to shared memory, and fills up with zeros. Both addresses are multiples of 16.
DEVICE void cp_async(u8* to, const u8* from, u32 bytes) {
#ifdef TENSOR_CORES
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"((u32)__cvta_generic_to_shared(to)), "l"(from),
                 "r"(bytes)
                 : "memory");
#else
    FourWords words = {};
    if (bytes == 16) {
        words = *(const FourWords*)from;
    }
    *(FourWords*)to = words;
    for (u32 i = 0; i < bytes % 16; ++i) {
        to[i] = from[i];
    }
#endif
}

// The same for 16 bytes that are read once, as are their neighbours. `zero` is one that the compiler cannot see
// through: ptxas 13.0 makes an illegal instruction of this one if it finds a term in `to` that all lanes share.
DEVICE void cp_async_streaming(u8* to, const u8* from, u32 zero) {
#ifdef TENSOR_CORES
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(
                     (u32)__cvta_generic_to_shared(to) ^ zero),
                 "l"(from), "l"(policy)
                 : "memory");
#else
    cp_async(to + zero, from, 16);
#endif
}

// The same for one word, which is zero unless it is `wanted`.
DEVICE void cp_async_word(u8* to, const u8* from, bool wanted) {
#ifdef TENSOR_CORES
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"((u32)__cvta_generic_to_shared(to)), "l"(from),
                 "r"(wanted ? 4 : 0)
                 : "memory");
#else
    *(u32*)to = wanted ? *(const u32*)from : 0;
#endif
}

// Makes one batch of the copies that this thread has started since the last batch.
DEVICE void cp_async_commit_group() {
#ifdef TENSOR_CORES
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for this thread's batches, except for the last `PENDING`.
template <u32 PENDING> DEVICE void cp_async_wait_group() {
#ifdef TENSOR_CORES
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

#ifdef TENSOR_CORES
// Adds a warp's product of 16 by 16 and 16 by 8, in F16 or BF16, to the four sums of each lane.
DEVICE void mma_m16n8k16(u32 type, float& s0, float& s1, float& s2, float& s3, FourWords left, TwoWords right) {
#define MULTIPLY(TYPE)                                               \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE       \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(s0), "+f"(s1), "+f"(s2), "+f"(s3)                     \
        : "r"(left.a), "r"(left.b), "r"(left.c), "r"(left.d), "r"(right.a), "r"(right.b))
    if (type == F16) {
        MULTIPLY("f16");
    } else {
        MULTIPLY("bf16");
    }
#undef MULTIPLY
}
#endif

// A factor in shared memory. Its elements have a place along the sum, and a line: a row of the left factor, or a
// column of the right one. The address and the pitch are multiples of 16.
struct Tile {
    const u8* data;
    u32 pitch;
    // Whether neighbours in memory are in neighbouring lines, and not neighbours along the sum.
    bool across;

    DEVICE const u8* at(u32 type, u32 line, u32 place) const {
        return data + (across ? place * pitch + line * size_of(type) : line * pitch + place * size_of(type));
    }

    DEVICE float get(u32 type, u32 line, u32 place) const {
        const u8* from = at(type, line, place);
        return type == F32   ? *(const float*)from
               : type == F16 ? from_f16(*(const u16*)from)
                             : as_float((u32) * (const u16*)from << 16);
    }

#ifdef TENSOR_CORES
    // Four squares of 8 by 8. Each eighth lane names the corner of one, as do the seven after it.
    DEVICE FourWords squares(u32 type, u32 line, u32 place) const {
        u32 address = (u32)__cvta_generic_to_shared(at(type, line, place) + thread_id() % 8 * pitch);
        FourWords w;
        if (across) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                         : "=r"(w.a), "=r"(w.b), "=r"(w.c), "=r"(w.d)
                         : "r"(address)
                         : "memory");
        } else {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                         : "=r"(w.a), "=r"(w.b), "=r"(w.c), "=r"(w.d)
                         : "r"(address)
                         : "memory");
        }
        return w;
    }
#endif
};

// A product of 32 by 32 that an aligned group of 32 lanes holds: `at[i][j][e]` is in `row(i)` and `column(j) + e`.
struct Sums {
    float at[4][4][2];

    DEVICE static u32 row(u32 i) { return 8 * i + thread_id() % 32 / 4; }
    DEVICE static u32 column(u32 j) { return 8 * j + thread_id() % 4 * 2; }

    // Adds the product of the 16 places from `place`. Only the first `rows` rows matter. The whole group calls this.
    DEVICE void add_product(u32 type, const Tile& left, const Tile& right, u32 place, i32 rows) {
#ifdef TENSOR_CORES
        if (type != F32) {
            return add_on_tensor_cores(type, left, right, place, rows);
        }
#endif
        if (rows <= 8) {
            add_plainly<1>(type, left, right, place);
        } else {
            add_plainly<4>(type, left, right, place);
        }
    }

    template <u32 BANDS> DEVICE void add_plainly(u32 type, const Tile& left, const Tile& right, u32 place) {
#pragma unroll 4
        for (u32 k = 0; k < 16; ++k) {
            float of_row[BANDS];
#pragma unroll
            for (u32 i = 0; i < BANDS; ++i) {
                of_row[i] = left.get(type, row(i), place + k);
            }
#pragma unroll
            for (u32 j = 0; j < 8; ++j) {
                float of_column = right.get(type, column(j / 2) + j % 2, place + k);
#pragma unroll
                for (u32 i = 0; i < BANDS; ++i) {
                    at[i][j / 2][j % 2] = fma(of_row[i], of_column, at[i][j / 2][j % 2]);
                }
            }
        }
    }

#ifdef TENSOR_CORES
    DEVICE void add_on_tensor_cores(u32 type, const Tile& left, const Tile& right, u32 place, i32 rows) {
        u32 odd = thread_id() / 8 % 2 * 8;
        u32 upper = thread_id() / 16 % 2 * 8;
        FourWords b[2] = {right.squares(type, upper, place + odd), right.squares(type, 16 + upper, place + odd)};
#pragma unroll
        for (u32 i = 0; i < 4; i += 2) {
            if ((i32)(8 * i) >= rows) {
                break;
            }
            FourWords a = left.squares(type, 8 * i + odd, place + upper);
#pragma unroll
            for (u32 j = 0; j < 4; ++j) {
                TwoWords right = j % 2 ? TwoWords{b[j / 2].c, b[j / 2].d} : TwoWords{b[j / 2].a, b[j / 2].b};
                mma_m16n8k16(type, at[i][j][0], at[i][j][1], at[i + 1][j][0], at[i + 1][j][1], a, right);
            }
        }
    }
#endif
};
