// A linear layer for each group. A block takes 128 samples by 64 columns of one group, and each 32 lanes a square of
// that. It loads a slice of the sum while it multiplies the one before. These layers are narrow, so reading the input
// is the limit.
#include "mma.cuh"
#include "numbers.cuh"

constexpr u32 THREADS = 256;
constexpr u32 HEIGHT = 128;
constexpr u32 WIDTH = 64;
constexpr u32 SLICE_BYTES = 64;
// Padding spreads a column over the banks. The second size is that of F16, whose slices have the most rows.
constexpr u32 LEFT_PITCH = SLICE_BYTES + 16;
constexpr u32 RIGHT_BYTES = SLICE_BYTES / 2 * (2 * WIDTH + 16);

struct Linear {
    const u8* input;
    const u8* weights;
    const u8* bias;
    u8* result;
    u64 samples;
    u64 groups;
    u64 terms;
    u64 columns;
};

struct alignas(16) Slice {
    u8 left[HEIGHT * LEFT_PITCH];
    u8 right[RIGHT_BYTES];
};

// Starts to copy `ROWS` rows of `BYTES` bytes. Those beyond the matrix's `rows` and `bytes` are zeros.
template <u32 ROWS, u32 BYTES> DEVICE void stage(u8* to, const u8* from, u64 pitch, u64 rows, u64 bytes) {
    for (u32 piece = thread_id(); piece < ROWS * BYTES / 16; piece += THREADS) {
        u32 row = piece / (BYTES / 16);
        u32 byte = piece % (BYTES / 16) * 16;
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

template <u32 TYPE> DEVICE void multiply(const Linear& p, Slice (&slices)[2]) {
    constexpr u32 SIZE = TYPE == F32 ? 4 : 2;
    constexpr u32 DEPTH = SLICE_BYTES / SIZE;
    u64 across = (p.columns + WIDTH - 1) / WIDTH;
    u64 down = (p.samples + HEIGHT - 1) / HEIGHT;
    u32 own_row = thread_id() / 64 * 32;
    u32 own_column = thread_id() / 32 % 2 * 32;
    for (u64 tile = block_id(); tile < across * down * p.groups; tile += block_count()) {
        u64 left = tile % across * WIDTH;
        u64 group = tile / across % p.groups;
        u64 top = tile / across / p.groups * HEIGHT;
        auto load = [&](u64 k, u32 buffer) {
            stage<HEIGHT, SLICE_BYTES>(slices[buffer].left, p.input + ((top * p.groups + group) * p.terms + k) * SIZE,
                                       p.groups * p.terms * SIZE, p.samples - top, (p.terms - k) * SIZE);
            stage<DEPTH, WIDTH * SIZE>(slices[buffer].right,
                                       p.weights + ((group * p.terms + k) * p.columns + left) * SIZE, p.columns * SIZE,
                                       p.terms - k, (p.columns - left) * SIZE);
        };
        WarpTile sums = {};
        double_buffered_mainloop(p.terms, DEPTH, load, [&](u64, u32 buffer) {
            SharedTile a = {slices[buffer].left + own_row * LEFT_PITCH, LEFT_PITCH, false};
            SharedTile b = {slices[buffer].right + own_column * SIZE, WIDTH * SIZE + 16, true};
            if (top + own_row < p.samples) {
                sums.multiply_add(TYPE, a, b, DEPTH, 32);
            }
        });
#pragma unroll
        for (u32 cell = 0; cell < 32; ++cell) {
            u64 sample = top + own_row + WarpTile::row(cell / 8);
            u64 column = left + own_column + WarpTile::column(cell / 2 % 4) + cell % 2;
            if (sample >= p.samples || column >= p.columns) {
                continue;
            }
            float sum =
                sums.at[cell / 8][cell / 2 % 4][cell % 2] + Singles::load(p.bias, TYPE, group * p.columns + column);
            Singles::store(p.result, TYPE, (sample * p.groups + group) * p.columns + column, sum);
        }
    }
}

#define LINEAR(name, TYPE)                     \
    UNTYPED_KERNEL(name, THREADS, 2, Linear) { \
        SHARED Slice slices[2];                \
        multiply<TYPE>(p, slices);             \
    }

LINEAR(linear_f32, F32)
LINEAR(linear_f16, F16)
LINEAR(linear_bf16, BF16)
