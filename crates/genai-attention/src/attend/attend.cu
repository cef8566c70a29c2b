// Attention of one query token per sequence, in one launch. Reading a BF16 cache limits it, and issuing
// instructions a quantized one.
//
// The tiles of all sequences form one line, which is cut into equal ranges on the device, so any mix of lengths keeps
// every block busy. A block takes one range for one stream: some query heads that share a key head. The streams of a
// range are neighbours in the grid, so what they share of the cache comes from memory once. A block's teams take turns
// with the tiles, each through its own ring in shared memory, and meet only at the end of a sequence or of the range.
#include "pdl.cuh"
#include "scan.cuh"
#include "softmax.cuh"

struct Attend {
    Checks checks;
    Layout layout;
    Ints positions;
    Rows rows;
    Rows headers;
    const float* head_scales[2];
    const u16* queries;
    Results results;
    Board board;
    float scale;
    // Query heads for each key head, and for each stream.
    u32 sharing;
    u32 stream_heads;
    u32 streams;
    u32 ranges;
    u32 page_tiles;
};

// In tiles: what starting a sequence costs, and the least that is worth a block.
constexpr u32 OVERHEAD = 4;
constexpr u32 LEAST = 16;
// The bytes of keys, and of values, that a block fetches while the previous kernel ends.
constexpr u32 AHEAD = 32 * 1024;

constexpr bool SPECIALISED =
    FORMAT != AT_RUN_TIME && WIDTH != AT_RUN_TIME && GROUPS != AT_RUN_TIME && APART != AT_RUN_TIME;
constexpr u32 BLOCKS = ((WIDTH == AT_RUN_TIME ? MAX_WIDTH : WIDTH) + 63) / 64;
constexpr u32 STAGES = !SPECIALISED                                       ? 1
                       : Shape{FORMAT, WIDTH, GROUPS, APART}.stages() < 4 ? Shape{FORMAT, WIDTH, GROUPS, APART}.stages()
                                                                          : 4;

DEVICE Shape shape_of(const Layout& layout) {
    return {chosen(FORMAT, layout.format), chosen(WIDTH, layout.width), chosen(GROUPS, layout.groups),
            chosen(APART, layout.apart)};
}
DEVICE bool is_paged(const Layout& layout) { return chosen(PAGED, (bool)layout.table); }

// A tile lies within one page.
struct Sequence {
    u32 number;
    u32 length;
    u32 tiles;

    DEVICE static Sequence of(const Attend& p, u32 number) {
        return with_length(
            p, number, p.checks.within(p.positions, number, p.positions[number], -1, (i64)p.layout.capacity - 1) + 1);
    }

    DEVICE static Sequence with_length(const Attend& p, u32 number, u32 length) {
        u32 pages = is_paged(p.layout) ? length / p.layout.page_size : 0;
        return {number, length, pages * p.page_tiles + (length - pages * p.layout.page_size + TILE - 1) / TILE};
    }

    // The page is counted within the sequence.
    DEVICE Place logical(const Attend& p, u32 tile) const {
        if (!is_paged(p.layout)) {
            return {0, tile * TILE, min(length - tile * TILE, TILE)};
        }
        u32 page = tile / p.page_tiles;
        u32 offset = (tile - page * p.page_tiles) * TILE;
        return {page, offset, min(min(length - page * p.layout.page_size, p.layout.page_size) - offset, TILE)};
    }

    DEVICE Place place(const Attend& p, u32 tile) const {
        Place place = logical(p, tile);
        place.page = is_paged(p.layout) ? p.layout.page(p.checks, number, place.page) : number;
        return is_paged(p.layout) && place.page == NO_PAGE ? Place{} : place;
    }
};

// One team's share of the tiles from `begin` to `end`.
DEVICE void walk(const Attend& p, Softmax<BLOCKS, HEAD_BANDS>& softmax, u8* ring, Sequence sequence, u32 key_head,
                 u32 begin, u32 end, const u16* queries, u32 heads, float scale) {
    Shape shape = softmax.shape;
    Group team = Group::apart(TEAM);
    u32 step = shape.teams();
    u32 stage = 0;
    u32 page = is_paged(p.layout) ? 0 : sequence.number;
    Source rows = Source::of(shape.rows(), p.rows, key_head, page);
    Source headers = Source::of(shape.headers(), p.headers, key_head, page);
    auto slot = [&](u32 stage, u32 which) {
        return Slot{shape, ring + (2 * stage + which) * shape.slot_bytes(), rows, headers};
    };
#pragma unroll 1
    for (u32 i = 0, tile = begin; i < 2 * STAGES; tile += i % 2 * step, ++i) {
        if (tile < end) {
            slot(i / 2, i % 2).fetch(i % 2, sequence.place(p, tile));
        }
        cp_async_commit_group();
    }
    softmax.begin(queries, heads, scale);
    for (u32 tile = begin; tile < end; tile += step, stage = stage + 1 == STAGES ? 0 : stage + 1) {
        bool more = tile + STAGES * step < end;
        Place next = sequence.place(p, more || !is_paged(p.layout) ? tile + STAGES * step : tile);
#pragma unroll
        for (u32 which = 0; which < 2; ++which) {
            cp_async_wait_group<2 * STAGES - 1>();
            team.sync();
            if (which == 0) {
                softmax.weigh(slot(stage, which), sequence.logical(p, tile).count);
            } else {
                softmax.add(slot(stage, which));
            }
            team.sync();
            if (more) {
                slot(stage, which).fetch(which, next);
            }
            cp_async_commit_group();
        }
    }
}

// The whole block calls this.
DEVICE void attend_part(const Attend& p, u8* shared, u32& flag, Sequence sequence, u32 stream, u32 begin, u32 end,
                        u32 own, u32 parts) {
    const Layout& layout = p.layout;
    Softmax<BLOCKS, HEAD_BANDS> softmax;
    Shape shape = softmax.shape = shape_of(layout);
    u32 of_head = p.streams / layout.heads;
    u32 key_head = stream / of_head;
    u32 skipped = stream % of_head * p.stream_heads;
    u32 heads = min(p.sharing - skipped, p.stream_heads);
    u32 first = key_head * p.sharing + skipped;
    auto head_scale = [&](u32 which) {
        return shape.format == CACHE_FP8_PER_HEAD ? p.head_scales[which][sequence.number * layout.heads + key_head]
                                                  : 1.0f;
    };
    // The shuffle tells the compiler that a warp's lanes agree.
    u32 team = WARP == TEAM ? shuffle(thread_id() / TEAM, 0) : thread_id() / TEAM;
    u32 room = heads * softmax.pitch();
    if (team < shape.teams()) {
        const u16* queries = p.queries + mul_wide(sequence.number * p.results.heads + first, shape.width);
        walk(p, softmax, shared + team * 2 * STAGES * shape.slot_bytes(), sequence, key_head, begin + team, end,
             queries, heads, p.scale * head_scale(0));
    }
    sync_block();
    float* stored = (float*)shared;
    if (team < shape.teams()) {
        softmax.store(stored + team * room, heads);
    }
    sync_block();
    Share share = {sequence.number, first, heads, shape.width, block_id() - own * p.streams, p.streams, parts, own};
    share.finish(p.results, p.board, flag, [&](u32 head, u32 column) {
        Joined joined = Joined::of<THREADS / TEAM>(shape.teams(), [&](u32 i) {
            const float* from = stored + i * room + head * softmax.pitch();
            Joined one = {{from[shape.width], from[shape.width + 1]}};
#pragma unroll
            for (u32 j = 0; j < 8; ++j)
                one.sums[j] = from[column + j];
            return one;
        });
        joined.tally.total *= 1 / WEIGHT_UNIT;
#pragma unroll
        for (u32 i = 0; i < 8; ++i)
            joined.sums[i] *= head_scale(1) * (1 / WEIGHT_UNIT);
        return joined;
    });
    sync_block();
}

// This block's range of the line, and a sequence that starts at or before it.
struct Range {
    u32 size;
    u32 begin;
    u32 sequence;
    u32 start;
};

// A sequence as it stands while earlier kernels may still write its position. It is only a guess.
DEVICE Sequence guess(const Attend& p, u32 number) {
    u32 position = load_past_l1((const u32*)p.positions.data + (number << p.positions.wide));
    return Sequence::with_length(p, number, min(position + 1, p.layout.capacity));
}

// Brings this stream's share of the range's first rows into L2, if the heads of a position lie together.
DEVICE void fetch_ahead(const Attend& p, Range range, u32 stream) {
    if (is_paged(p.layout) || p.rows.stride != p.layout.heads * p.layout.row_bytes) {
        return;
    }
    Sequence sequence = guess(p, range.sequence);
    u32 tile = max(range.begin - range.start, OVERHEAD) - OVERHEAD;
    if (tile >= sequence.tiles) {
        return;
    }
    u32 rows = min(min(range.size * TILE, sequence.length - tile * TILE), AHEAD / p.layout.row_bytes);
    u32 bytes = rows * p.layout.row_bytes / (p.streams / p.layout.heads) / 16 * 16;
    u64 first =
        (sequence.number * p.rows.page_stride + tile * TILE * p.rows.stride) / 16 * 16 + mul_wide(stream, bytes);
    if (bytes && thread_id() == 0) {
        prefetch_once(p.rows.data[0] + first, bytes);
        prefetch_once(p.rows.data[1] + first, bytes);
    }
}

UNTYPED_KERNEL(attend, THREADS, SPECIALISED ? 3 : 2, Attend) {
    SHARED FourWords shared[RING_BYTES / 16];
    SHARED u32 of_warp[THREADS / WARP];
    SHARED u32 found[2];
    SHARED u32 flag;
    u32 count = p.layout.sequences;
    u32 each = (count + THREADS - 1) / THREADS;
    u32 number = block_id() / p.streams;
    u32 stream = block_id() % p.streams;
    Range range;
    // On Hopper the launch may start while the stream's previous kernel ends, and uses that time for a rehearsal.
#pragma unroll 1
    for (bool rehearsal = HAS_PDL;; rehearsal = false) {
        u32 mine = 0;
#pragma unroll 1
        for (u32 b = thread_id() * each; b < min((thread_id() + 1) * each, count); ++b) {
            mine += OVERHEAD + (rehearsal ? guess(p, b) : Sequence::of(p, b)).tiles;
        }
        Scanned<u32> line = sum_block<THREADS>(mine, of_warp);
        u32 size = max((line.all + p.ranges - 1) / p.ranges, LEAST);
        u32 begin = number * size;
        if (begin - line.before < mine) {
            found[0] = thread_id() * each;
            found[1] = line.before;
        }
        sync_block();
        range = begin < line.all ? Range{size, begin, found[0], found[1]} : Range{size, begin, count, 0};
        if (!rehearsal) {
            break;
        }
        if (range.sequence < count) {
            fetch_ahead(p, range, stream);
        }
        grid_dependency_wait();
        launch_dependents();
    }
    p.results.clear_later_splits(count, shape_of(p.layout).width);
    for (u32 b = range.sequence, start = range.start, end = range.begin + range.size; b < count && start < end; ++b) {
        Sequence sequence = Sequence::of(p, b);
        // An empty sequence has one part all the same.
        u32 first = start + OVERHEAD - !sequence.tiles;
        u32 last = start + OVERHEAD + sequence.tiles - 1;
        if (first < end && last >= range.begin) {
            u32 low = max(first, range.begin) - first;
            u32 high = min(end - first, sequence.tiles);
            u32 skipped = first / range.size;
            attend_part(p, (u8*)shared, flag, sequence, stream, low, high, number - skipped,
                        last / range.size - skipped + 1);
        }
        start = last + 1;
    }
}
