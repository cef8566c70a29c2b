// Decode attention: one query token per sequence, in one launch. Memory bandwidth limits it for a BF16 cache, and
// instruction issue for a quantized one.
//
// The work is split as in stream-K. The 16-position tiles of all sequences form one line, which is cut into equal
// ranges on the device, so any mix of lengths keeps every block busy:
//
//     sequences  | 0         | 1 | 2                     |
//     ranges     | 0       | 1       | 2       | 3       |      sequence 2 has three splits, which `merge.cuh` reduces
//
// A block that starts a second sequence waits for memory again. So where few sequences have similar lengths, each gets
// the same number of ranges to itself instead.
//
// A block takes one range for one head group: some query heads that share a KV head. The blocks of a range are
// neighbours in the grid, so what they share of the cache comes from memory once. A block's warps take the tiles round
// robin, each through its own `cp.async` ring in shared memory, and meet only at the end of a sequence or of the range.
#include "pdl.cuh"
#include "scan.cuh"
#include "softmax.cuh"

STRUCT(AttendParams);

// In tiles: what starting a sequence costs, and the least that is worth a block.
constexpr u32 SEQUENCE_OVERHEAD = 12;
constexpr u32 MIN_RANGE = 16;
// Of keys, and of values, that a block prefetches while the previous kernel ends.
constexpr u32 PREFETCH_BYTES = 32 * 1024;

constexpr bool SPECIALISED =
    FORMAT != AT_RUN_TIME && HEAD_DIM != AT_RUN_TIME && GROUPS != AT_RUN_TIME && SEPARATE_SCALES != AT_RUN_TIME;
constexpr u32 DIM_TILES = ((HEAD_DIM == AT_RUN_TIME ? MAX_HEAD_DIM : HEAD_DIM) + 63) / 64;
constexpr u32 STAGES = SPECIALISED ? RowFormat{FORMAT, HEAD_DIM, GROUPS, SEPARATE_SCALES}.stages() : 1;

using Softmax = OnlineSoftmax<DIM_TILES>;

DEVICE RowFormat row_format_of(const DeviceLayout& layout) {
    return {chosen(FORMAT, layout.format), chosen(HEAD_DIM, layout.head_dim), chosen(GROUPS, layout.groups),
            chosen(SEPARATE_SCALES, layout.separate_scales)};
}
DEVICE bool is_paged(const DeviceLayout& layout) { return chosen(PAGED, (bool)layout.block_table); }

// A tile lies within one page.
struct Sequence {
    u32 index;
    u32 length;
    u32 tiles;

    DEVICE static Sequence load(const AttendParams& p, u32 index) {
        i64 last_position = p.checks.within(p.positions, index, p.positions[index], -1, (i64)p.layout.capacity - 1);
        return with_length(p, index, last_position + 1);
    }

    // While earlier kernels may still write the position. The result is only a guess.
    DEVICE static Sequence load_speculatively(const AttendParams& p, u32 index) {
        u32 last_position = load_past_l1((const u32*)p.positions.data + (index << p.positions.wide));
        return with_length(p, index, min(last_position + 1, p.layout.capacity));
    }

    DEVICE static Sequence with_length(const AttendParams& p, u32 index, u32 length) {
        u32 full_pages = is_paged(p.layout) ? length / p.layout.page_size : 0;
        return {index, length,
                full_pages * p.tiles_per_page + (length - full_pages * p.layout.page_size + TILE - 1) / TILE};
    }

    // An empty sequence has one split all the same.
    DEVICE u32 tiles_on_line() const { return max(tiles, 1u); }

    // The page is counted within the sequence.
    DEVICE TileCoord logical(const AttendParams& p, u32 tile) const {
        if (!is_paged(p.layout)) {
            return {0, tile * TILE, min(length - tile * TILE, TILE)};
        }
        u32 page = tile / p.tiles_per_page;
        u32 offset = (tile - page * p.tiles_per_page) * TILE;
        return {page, offset, min(min(length - page * p.layout.page_size, p.layout.page_size) - offset, TILE)};
    }

    // The page is one of the pool. A tile of a bad page is empty.
    DEVICE TileCoord physical(const AttendParams& p, u32 tile) const {
        TileCoord coord = logical(p, tile);
        coord.page = is_paged(p.layout) ? p.layout.page(p.checks, index, coord.page) : index;
        return is_paged(p.layout) && coord.page == NO_PAGE ? TileCoord{} : coord;
    }
};

// One warp's share of the tiles from `begin` to `end`. Keys and values are commit groups of their own, so the scores
// need not wait for the values.
DEVICE void mainloop(const AttendParams& p, Softmax& softmax, u8* ring, Sequence sequence, u32 kv_head, u32 begin,
                     u32 end, const u16* queries, u32 heads, float scale) {
    RowFormat row_format = softmax.row_format;
    Group warp = Group::apart(MMA_WARP);
    u32 step = row_format.warps();
    u32 stage = 0;
    bool paged = is_paged(p.layout);
    u32 page = paged ? 0 : sequence.index;
    TileLoader rows = TileLoader::of(row_format.rows(), p.rows, kv_head, page, chosen(FLAT, p.is_flat));
    TileLoader headers = TileLoader::of(row_format.headers(), p.headers, kv_head, page, false);
    auto staged = [&](u32 stage, u32 kv) {
        return StagedTile{row_format, ring + (2 * stage + kv) * row_format.tile_bytes(), rows, headers};
    };
    auto fill_stage = [&](u32 stage) {
        u32 tile = begin + stage * step;
        TileCoord coord = tile < end ? sequence.physical(p, tile) : TileCoord{};
        TileSource sources[2] = {rows.locate(coord, paged), headers.locate(coord, paged)};
#pragma unroll
        for (u32 kv = KEYS; kv <= VALUES; ++kv) {
            if (tile < end) {
                staged(stage, kv).load_async(kv, sources);
            }
            cp_async_commit_group();
        }
    };
    // The queries are asked for first, or they would arrive behind the whole ring.
    Softmax::RawQueries raw_queries = softmax.load_queries(queries, heads);
#pragma unroll 1
    for (u32 i = 0; i < STAGES; ++i) {
        fill_stage(i);
    }
    softmax.begin(raw_queries, scale);
    for (u32 tile = begin; tile < end; tile += step) {
        bool has_next = tile + STAGES * step < end;
        TileCoord next = sequence.physical(p, has_next || !paged ? tile + STAGES * step : tile);
        TileSource sources[2] = {rows.locate(next, paged), headers.locate(next, paged)};
#pragma unroll
        for (u32 kv = KEYS; kv <= VALUES; ++kv) {
            cp_async_wait_group<2 * STAGES - 1>();
            warp.sync();
            if (kv == KEYS) {
                softmax.score_keys(staged(stage, kv), sequence.logical(p, tile).count);
            } else {
                softmax.accumulate_values(staged(stage, kv));
            }
            warp.sync();
            if (has_next) {
                staged(stage, kv).load_async(kv, sources);
            }
            cp_async_commit_group();
        }
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
}

// One split of a sequence: its tiles from `begin` to `end`. The whole block calls this.
DEVICE void attend_split(const AttendParams& p, u8* shared, u32& is_last, Sequence sequence, u32 head_group, u32 begin,
                         u32 end, u32 own_split, u32 splits) {
    const DeviceLayout& layout = p.layout;
    Softmax softmax;
    RowFormat row_format = row_format_of(layout);
    softmax.row_format = row_format;
    u32 groups_per_kv = p.head_groups / layout.kv_heads;
    u32 kv_head = head_group / groups_per_kv;
    u32 head_offset = head_group % groups_per_kv * p.heads_per_group;
    u32 heads = min(p.heads_per_kv - head_offset, p.heads_per_group);
    u32 first_head = kv_head * p.heads_per_kv + head_offset;
    auto head_scale = [&](u32 kv) {
        return row_format.format == FormatKind::Fp8PerHead
                   ? p.head_scales[kv][sequence.index * layout.kv_heads + kv_head]
                   : 1.0f;
    };
    // The shuffle tells the compiler that a warp's lanes agree.
    u32 warp = WARP == MMA_WARP ? shuffle(thread_id() / MMA_WARP, 0) : thread_id() / MMA_WARP;
    u32 warp_floats = heads * softmax.pitch();
    if (warp < row_format.warps()) {
        const u16* queries = p.queries + mul_wide(sequence.index * p.results.heads + first_head, row_format.head_dim);
        u8* ring = shared + warp * 2 * STAGES * row_format.tile_bytes();
        mainloop(p, softmax, ring, sequence, kv_head, begin + warp, end, queries, heads, p.scale * head_scale(KEYS));
    }

    // The epilogue merges the warps' results, in the shared memory of their rings.
    sync_block();
    float* warp_results = (float*)shared;
    if (warp < row_format.warps()) {
        softmax.store(warp_results + warp * warp_floats, heads);
    }
    sync_block();
    SplitSequence split;
    split.sequence = sequence.index;
    split.first_head = first_head;
    split.heads = heads;
    split.head_dim = row_format.head_dim;
    split.first_block = block_id() - own_split * p.head_groups;
    split.block_stride = p.head_groups;
    split.splits = splits;
    split.own_split = own_split;
    split.finish(p.results, p.workspace, is_last, [&](u32 head, u32 column) {
        Partial merged = Partial::merge<THREADS / MMA_WARP>(row_format.warps(), [&](u32 i) {
            const float* from = warp_results + i * warp_floats + head * softmax.pitch();
            return Partial{*(const SoftmaxStats*)(from + row_format.head_dim),
                           load_floats<8>(from + column, F32, true, 8)};
        });
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            merged.acc[i] *= head_scale(VALUES);
        }
        return merged;
    });
    sync_block();
}

// This block's range of the line of tiles.
struct Range {
    u32 size;
    u32 begin;
    // The gap on the line before each sequence.
    u32 overhead;
    // The sequences that may reach into the range, and where the first of them starts.
    u32 sequence;
    u32 end_sequence;
    u32 sequence_start;
};

// Brings this head group's share of the range's first rows into L2, if the heads of a position lie together.
DEVICE void prefetch_range(const AttendParams& p, Range range, u32 head_group) {
    if (is_paged(p.layout) || p.rows.stride != p.layout.kv_heads * p.layout.row_bytes) {
        return;
    }
    Sequence sequence = Sequence::load_speculatively(p, range.sequence);
    u32 tile = max(range.begin - range.sequence_start, range.overhead) - range.overhead;
    if (tile >= sequence.tiles) {
        return;
    }
    u32 rows = min(min(range.size * TILE, sequence.length - tile * TILE), PREFETCH_BYTES / p.layout.row_bytes);
    u32 bytes = rows * p.layout.row_bytes / (p.head_groups / p.layout.kv_heads) / 16 * 16;
    u64 first =
        (sequence.index * p.rows.page_stride + tile * TILE * p.rows.stride) / 16 * 16 + mul_wide(head_group, bytes);
    if (bytes && thread_id() == 0) {
        prefetch_once(p.rows.data[KEYS] + first, bytes);
        prefetch_once(p.rows.data[VALUES] + first, bytes);
    }
}

// Finds this block's range, by a prefix sum of the sequences' tiles. The whole block calls this.
DEVICE Range find_range(const AttendParams& p, bool speculative, u64 (&warp_totals)[THREADS / WARP], u32 (&found)[2]) {
    u32 sequences = p.layout.sequences;
    u32 per_thread = (sequences + THREADS - 1) / THREADS;
    u32 index = block_id() / p.head_groups;
    u32 own_tiles = 0;
    u32 own_longest = 0;
#pragma unroll 1
    for (u32 b = thread_id() * per_thread; b < min((thread_id() + 1) * per_thread, sequences); ++b) {
        u32 tiles = (speculative ? Sequence::load_speculatively(p, b) : Sequence::load(p, b)).tiles_on_line();
        own_tiles += SEQUENCE_OVERHEAD + tiles;
        own_longest = max(own_longest, tiles);
    }
    // The sum is in the low word, and the maximum in the high one.
    BlockScan<u64> scan = scan_block<THREADS>((u64)own_longest << 32 | own_tiles, warp_totals, [](u64 a, u64 b) {
        return (u64)max((u32)(a >> 32), (u32)(b >> 32)) << 32 | ((u32)a + (u32)b);
    });
    u32 total = (u32)scan.total;
    u32 size = max((total + p.ranges - 1) / p.ranges, MIN_RANGE);
    u32 each = p.ranges / sequences;
    if (each > 0) {
        u32 own_size = max(((u32)(scan.total >> 32) + each - 1) / each, MIN_RANGE);
        if (own_size <= size + SEQUENCE_OVERHEAD / 2) {
            u32 sequence = index / each;
            return {own_size, index * own_size, 0, sequence, min(sequence + 1, sequences), sequence * each * own_size};
        }
    }
    u32 begin = index * size;
    if (begin - (u32)scan.exclusive < own_tiles) {
        found[0] = thread_id() * per_thread;
        found[1] = (u32)scan.exclusive;
    }
    sync_block();
    return begin < total ? Range{size, begin, SEQUENCE_OVERHEAD, found[0], sequences, found[1]} : Range{};
}

KERNEL(attend, SPECIALISED&& FLAT&& HEAD_TILES == 1 ? MAX_BLOCKS_PER_SM : 2) {
    SHARED FourWords shared[RING_BYTES / 16];
    SHARED u64 warp_totals[THREADS / WARP];
    // `sequence` and `sequence_start` of the range, from the thread that finds them.
    SHARED u32 found[2];
    SHARED u32 is_last;
    u32 head_group = block_id() % p.head_groups;
    Range range;
    // With programmatic dependent launch a block finds its range twice: first speculatively, while the stream's
    // previous kernel ends, in order to prefetch.
#pragma unroll 1
    for (bool speculative = HAS_PDL;; speculative = false) {
        range = find_range(p, speculative, warp_totals, found);
        if (!speculative) {
            break;
        }
        if (range.sequence < range.end_sequence) {
            prefetch_range(p, range, head_group);
        }
        grid_dependency_wait();
        launch_dependents();
    }
    u32 range_end = range.begin + range.size;
    for (u32 b = range.sequence, start = range.sequence_start; b < range.end_sequence && start < range_end; ++b) {
        Sequence sequence = Sequence::load(p, b);
        // Its first and last tile on the line.
        u32 first = start + range.overhead;
        u32 last = first + sequence.tiles_on_line() - 1;
        if (first < range_end && last >= range.begin) {
            u32 begin = max(first, range.begin) - first;
            u32 end = min(range_end - first, sequence.tiles);
            u32 first_range = first / range.size;
            u32 own_split = block_id() / p.head_groups - first_range;
            u32 splits = last / range.size - first_range + 1;
            attend_split(p, (u8*)shared, is_last, sequence, head_group, begin, end, own_split, splits);
        }
        start = last + 1;
    }
    p.results.clear_later_splits(p.layout.sequences, row_format_of(p.layout).head_dim);
}
