// A batched GEMM with a bias, one per group: M is the samples, K the terms and N the columns. A block takes a 128 x 64
// tile of one group's result, and each 32 lanes a 32 x 32 part of that. K-tiles are double-buffered. These layers are
// narrow, so reading the input is the limit.
#include "mma.cuh"
#include "numbers.cuh"

constexpr u32 TILE_K_BYTES = 64;
// Padding spreads a column over the banks. The second size is that of F16, whose K-tiles have the most rows.
constexpr u32 A_PITCH = TILE_K_BYTES + 16;
constexpr u32 B_BYTES = TILE_K_BYTES / 2 * (2 * TILE_N + 16);

STRUCT(LinearParams);

struct alignas(16) Stage {
    u8 a[TILE_M * A_PITCH];
    u8 b[B_BYTES];
};

// Starts to copy `ROWS` rows of `BYTES` bytes. Those beyond the matrix's `rows` and `bytes` are zeros.
template <u32 ROWS, u32 BYTES> DEVICE void load_tile(u8* to, const u8* from, u64 pitch, u64 rows, u64 bytes) {
    for (u32 vector = thread_id(); vector < ROWS * BYTES / 16; vector += THREADS) {
        u32 row = vector / (BYTES / 16);
        u32 byte = vector % (BYTES / 16) * 16;
        u32 size = row < rows && byte < bytes ? (u32)min(bytes - byte, 16ull) : 0;
        const u8* source = from + row * pitch + byte;
        u8* target = to + row * (BYTES + 16) + byte;
        // A shorter copy would do, but compute-sanitizer takes it for a read of 16 bytes.
        if (size == 16 && (u64)source % 16 == 0) {
            cp_async(target, source, size);
        } else {
            for (u32 i = 0; i < 8; ++i) {
                ((u16*)target)[i] = 2 * i < size ? ((const u16*)source)[i] : 0;
            }
        }
    }
}

template <u32 TYPE> DEVICE void multiply(const LinearParams& p, Stage (&stages)[2]) {
    constexpr u32 SIZE = TYPE == F32 ? 4 : 2;
    constexpr u32 TILE_K = TILE_K_BYTES / SIZE;
    u64 n_tiles = (p.columns + TILE_N - 1) / TILE_N;
    u64 m_tiles = (p.samples + TILE_M - 1) / TILE_M;
    u32 warp_m = thread_id() / 64 * 32;
    u32 warp_n = thread_id() / 32 % 2 * 32;
    for (u64 tile = block_id(); tile < n_tiles * m_tiles * p.groups; tile += block_count()) {
        u64 first_n = tile % n_tiles * TILE_N;
        u64 group = tile / n_tiles % p.groups;
        u64 first_m = tile / n_tiles / p.groups * TILE_M;
        auto load = [&](u64 k, u32 buffer) {
            load_tile<TILE_M, TILE_K_BYTES>(stages[buffer].a,
                                            p.input + ((first_m * p.groups + group) * p.terms + k) * SIZE,
                                            p.groups * p.terms * SIZE, p.samples - first_m, (p.terms - k) * SIZE);
            load_tile<TILE_K, TILE_N * SIZE>(stages[buffer].b,
                                             p.weights + ((group * p.terms + k) * p.columns + first_n) * SIZE,
                                             p.columns * SIZE, p.terms - k, (p.columns - first_n) * SIZE);
        };
        WarpTile accumulators = {};
        double_buffered_mainloop(p.terms, TILE_K, load, [&](u64, u32 buffer) {
            SharedTile a = {stages[buffer].a + warp_m * A_PITCH, A_PITCH, false};
            SharedTile b = {stages[buffer].b + warp_n * SIZE, TILE_N * SIZE + 16, true};
            if (first_m + warp_m < p.samples) {
                accumulators.multiply_add(TYPE, a, b, TILE_K, 32);
            }
        });
#pragma unroll
        for (u32 cell = 0; cell < 32; ++cell) {
            u64 sample = first_m + warp_m + WarpTile::row(cell / 8);
            u64 column = first_n + warp_n + WarpTile::column(cell / 2 % 4) + cell % 2;
            if (sample >= p.samples || column >= p.columns) {
                continue;
            }
            float sum = accumulators.at[cell / 8][cell / 2 % 4][cell % 2] +
                        Singles::load(p.bias, TYPE, group * p.columns + column);
            Singles::store(p.result, TYPE, (sample * p.groups + group) * p.columns + column, sum);
        }
    }
}

KERNEL(linear_f32, 2) {
    SHARED Stage stages[2];
    multiply<F32>(p, stages);
}

KERNEL(linear_f16, 2) {
    SHARED Stage stages[2];
    multiply<F16>(p, stages);
}

KERNEL(linear_bf16, 2) {
    SHARED Stage stages[2];
    multiply<BF16>(p, stages);
}
