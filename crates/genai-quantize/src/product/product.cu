// The product for any GPU, layout and format. A block takes tiles of 64 rows by 64 features, in turn with the others.
//
// Both operands are decoded to 16-bit floats in shared memory, which loses nothing except under the scales of 4-bit
// integers, and each group of 32 lanes multiplies a quarter of the tile. Decoding is what limits it.
#include "mma.cuh"
#include "product.cuh"

constexpr u32 THREADS = 128;
constexpr u32 SIDE = 64;
constexpr u32 STEP = 64;
constexpr u32 PITCH = 2 * STEP + 16;
// Unrolled, the general variant would take ten seconds to compile.
constexpr int UNROLLED = W_TYPE == AT_RUN_TIME ? 1 : 8;

DEVICE u32 code_at(const Operand& of, u32 type, u64 group, u64 line, u64 place) {
    const Numbers& codes = of.codes;
    if (type == F16 || type == BF16) {
        return ((const u16*)codes.data)[codes.index(group, line, place)];
    }
    if (type < E2M1) {
        return codes.data[codes.index(group, line, place)];
    }
    if (type <= INT4) {
        return codes.data[codes.index(group, line, place / 2)] >> place % 2 * 4 & 15;
    }
    u64 at = shuffled_index(type, of.lines, line, place);
    return codes.data[group * codes.group + at / 2] >> at % 2 * 4 & 15;
}

DEVICE float micro_scale(const Job& job, const Operand& of, const Part& part, bool is_x, u64 line, u32 place) {
    u64 size = of.block_places;
    u64 blocks = (part.places + size - 1) / size;
    u64 first = part.group * of.scales.group;
    if (job.product.grouping == DEEP) {
        first = part.padded * ((of.lines + 127) / 128 * 128);
    }
    if (job.product.grouping == STACKED && is_x) {
        u64 row = job.scale_rows ? job.checks.length(job.scale_rows, part.group, of.scale_count) : part.padded;
        first = row * ((blocks + 3) / 4 * 4);
        line -= part.row;
    }
    u64 at = first + micro_index(line, (place - (u32)part.place) / (u32)size, blocks);
    if (at < of.scale_count) {
        return from_code(of.scales.type, of.scales.data[at]);
    }
    job.checks.report(Violation::Rows, of.name, 0, at + 1, of.scale_count);
    return 0;
}

// Up to eight elements of a line, as 16-bit floats.
DEVICE FourWords decode_run(const Job& job, const Operand& of, u32 type, const Part& part, bool is_x, u64 line,
                            u32 place, u32 count) {
    u32 bits = type <= BF16 ? 16 : type < E2M1 ? 8 : 4;
    u64 codes = 0;
    u64 later = 0;
    const u8* run =
        of.codes.data + of.codes.index(part.group, line, bits == 4 ? place / 2 : place) * (bits == 16 ? 2 : 1);
    if (type <= INT4 && count == 8 && of.codes.place == 1 && ((u64)run & (bits - 1)) == 0 &&
        (bits > 4 || place % 2 == 0)) {
        if (bits == 16) {
            return *(const FourWords*)run;
        }
        codes = bits == 8 ? *(const u64*)run : *(const u32*)run;
    } else {
#pragma unroll UNROLLED
        for (u32 i = 0; i < 8; ++i) {
            u64 code = i < count ? code_at(of, type, part.group, line, place + i) : 0;
            if (i * bits < 64) {
                codes |= code << i * bits;
            } else {
                later |= code << i * bits % 64;
            }
        }
        if (bits == 16) {
            return {(u32)codes, (u32)(codes >> 32), (u32)later, (u32)(later >> 32)};
        }
    }
    // These kinds of blocks are multiples of eight long.
    float scale = 1;
    float zero = 0;
    float values[8];
    u64 table = 0;
    if (type >= INT4) {
        u32 block = place / (u32)of.block_places;
        if (type == INT4_FOR_FP8) {
            table = ((const u64*)of.scales.data)[of.scales.index(part.group, line, block)];
        } else {
            scale = of.scales.get(part.group, line, block, 1);
            zero = of.zeros.get(part.group, line, block, 0);
        }
    } else if (of.scaling == MICRO) {
        scale = micro_scale(job, of, part, is_x, line, place);
    }
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        u32 code = (u32)(codes >> i * bits % 64) & ((1 << bits) - 1);
        values[i] = type == INT4_FOR_FP8 ? from_table(table, code) : fma(from_code(type, code), scale, zero);
        if (i >= count) {
            values[i] = 0;
        }
    }
    return {to_bf16_pair(values[0], values[1]), to_bf16_pair(values[2], values[3]), to_bf16_pair(values[4], values[5]),
            to_bf16_pair(values[6], values[7])};
}

// Fills a tile from `lines` lines and `places` places, and the rest with zeros.
DEVICE SharedTile fill(u8* tile, const Job& job, const Operand& of, u32 type, const Part& part, bool is_x, u64 line,
                       u32 lines, u32 place, u32 places) {
    bool across = type <= BF16 && of.codes.line == 1 && of.codes.place != 1;
#pragma unroll 1
    for (u32 run = thread_id(); run < SIDE * STEP / 8; run += THREADS) {
        u32 slow = run / 8;
        u32 fast = run % 8 * 8;
        FourWords words = {};
        if (across && slow < places) {
            Raw<8> raw = load_vector<8>(of.codes.data + 2 * of.codes.index(part.group, line + fast, place + slow), BF16,
                                        false, (i32)(lines - fast));
            words = {raw.words[0], raw.words[1], raw.words[2], raw.words[3]};
        } else if (!across && slow < lines && fast < places) {
            words = decode_run(job, of, type, part, is_x, line + slow, place + fast, min(places - fast, 8u));
        }
        *(FourWords*)(tile + slow * PITCH + 2 * fast) = words;
    }
    return {tile, PITCH, across};
}

DEVICE float block_scale(const Operand& of, const Part& part, u64 line, u32 place) {
    if (!of.has_blocks()) {
        return 1;
    }
    BlockScales scales = BlockScales::of(of, part, line);
    return load_float(of.scales.data, of.scales.type, scales.first + place / (u32)of.block_places * scales.step);
}

DEVICE u32 places_in_block(const Operand& of, u32 place) {
    return of.has_blocks() ? (u32)of.block_places - place % (u32)of.block_places : STEP;
}

UNTYPED_KERNEL(multiply, THREADS, 2, Job) {
    SHARED FourWords tiles[2][SIDE * PITCH / 16];
    SHARED float scales[2][SIDE];
    const Product& product = p.product;
    const Operand& x = product.x;
    const Operand& w = product.w;
    u32 x_type = chosen(X_TYPE, x.codes.type);
    u32 w_type = chosen(W_TYPE, w.codes.type);
    u32 type = x_type == F16 ? F16 : BF16;
    u32 top = thread_id() / 64 * 32;
    u32 left = thread_id() / 32 % 2 * 32;
    u64 tile = block_id();
    u64 across = (w.lines + SIDE - 1) / SIDE;
    Part part;
    while (part.advance(p)) {
        u64 down = (part.rows + SIDE - 1) / SIDE;
        for (; tile < down * across; tile += block_count()) {
            u64 row = part.row + tile % down * SIDE;
            u64 feature = tile / down * SIDE;
            u32 rows = (u32)min<u64>(part.row + part.rows - row, SIDE);
            u32 features = (u32)min<u64>(w.lines - feature, SIDE);
            WarpTile total = {};
            for (u32 place = (u32)part.place, end = place + (u32)part.places, places; place < end; place += places) {
                places = min(min(end - place, STEP), min(places_in_block(x, place), places_in_block(w, place)));
                SharedTile a = fill((u8*)tiles[0], p, x, x_type, part, true, row, rows, place, places);
                SharedTile b = fill((u8*)tiles[1], p, w, w_type, part, false, feature, features, place, places);
                u32 line = thread_id() % SIDE;
                if (thread_id() < SIDE) {
                    scales[0][line] = line < rows ? block_scale(x, part, row + line, place) : 0;
                } else {
                    scales[1][line] = line < features ? block_scale(w, part, feature + line, place) : 0;
                }
                sync_block();
                a.data = a.at(type, top, 0);
                b.data = b.at(type, left, 0);
                WarpTile sums = {};
                for (u32 k = 0; k < places && top < rows; k += 16) {
                    sums.multiply_add_k16(type, a, b, k, (i32)(rows - top));
                }
#pragma unroll
                for (u32 i = 0; i < 32; ++i) {
                    float scale =
                        scales[0][top + WarpTile::row(i / 8)] * scales[1][left + WarpTile::column(i / 2 % 4) + i % 2];
                    total.at[i / 8][i / 2 % 4][i % 2] += sums.at[i / 8][i / 2 % 4][i % 2] * scale;
                }
                sync_block();
            }
            // The sums pass through shared memory, so that neighbouring threads write neighbouring features.
            float* sums = (float*)tiles;
#pragma unroll
            for (u32 i = 0; i < 32; ++i) {
                sums[(top + WarpTile::row(i / 8)) * (SIDE + 1) + left + WarpTile::column(i / 2 % 4) + i % 2] =
                    total.at[i / 8][i / 2 % 4][i % 2];
            }
            sync_block();
            if (u32 column = thread_id() % SIDE; column < features) {
                float scale = w.outer.get(part.group, feature + column, 0, 1) *
                              product.overall.get(part.group, 0, 0, 1) * product.factor;
                float bias = product.bias.get(part.group, feature + column, 0, 0);
                for (u32 line = thread_id() / SIDE; line < rows; line += THREADS / SIDE) {
                    u64 at = (part.matrix(product) * x.lines + row + line) * w.lines + feature + column;
                    float value =
                        fma(sums[line * (SIDE + 1) + column] * x.outer.get(part.group, row + line, 0, 1), scale, bias);
                    store_float(product.out, product.out_type, at,
                                product.adds ? value + load_float(product.out, product.out_type, at) : value);
                }
            }
            sync_block();
        }
        tile -= down * across;
    }
    clear_unused_rows(p, part, grid_thread(THREADS), grid_size(THREADS));
}
