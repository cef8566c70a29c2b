// Attention of one query token per sequence, in parts. Reading the cache limits it.
//
// The tiles of all sequences form one line, which is cut into equal ranges on the device, so any mix of lengths keeps
// every block busy. A block takes one range for one stream: some query heads that share a key head. The streams of a
// range are neighbours in the grid, so what they share of the cache comes from memory once. A block's teams take turns
// with the tiles, each through its own ring in shared memory, and meet only at the end of a sequence or of the range.
#include "scan.cuh"
#include "softmax.cuh"

struct Attend {
    Checks checks;
    Layout layout;
    Ints positions;
    // Of keys, and of values.
    Rows rows[2], headers[2];
    const float* head_scales[2];
    const u16* queries;
    Partials partials;
    float scale;
    // Query heads for each key head, and for each stream.
    u32 sharing, stream_heads;
    u32 streams, ranges, least;
};

// What starting a sequence costs, in tiles.
constexpr u32 OVERHEAD = 4;

constexpr bool SPECIALISED = FORMAT != AT_RUN_TIME && WIDTH != AT_RUN_TIME && GROUPS != AT_RUN_TIME && APART != AT_RUN_TIME;
constexpr u32 BLOCKS = ((WIDTH == AT_RUN_TIME ? MAX_WIDTH : WIDTH) + 63) / 64;
constexpr u32 STAGES = !SPECIALISED ? 1 : Shape{FORMAT, WIDTH, GROUPS, APART}.stages() < 4 ? Shape{FORMAT, WIDTH, GROUPS, APART}.stages() : 4;
// `gpu.rs` has the same.
constexpr u32 RESIDENT = BLOCKS * HEAD_BANDS <= 2 ? 4 : BLOCKS * HEAD_BANDS <= 4 ? 3 : 2;

// A tile lies within one page.
struct Sequence {
    u32 number, length, tiles;

    DEVICE static u32 page_tiles(const Layout& layout) { return (layout.page_size + TILE - 1) / TILE; }

    DEVICE static Sequence of(const Attend& p, u32 number) {
        const Layout& layout = p.layout;
        u32 length = p.checks.within(p.positions, number, p.positions[number], -1, (i64)layout.capacity - 1) + 1;
        u32 pages = layout.table ? length / layout.page_size : 0;
        return {number, length, pages * page_tiles(layout) + (length - pages * layout.page_size + TILE - 1) / TILE};
    }

    DEVICE Place place(const Attend& p, u32 tile) const {
        const Layout& layout = p.layout;
        if (!layout.table) return {number, tile * TILE, lesser(length - tile * TILE, TILE)};
        u32 pages = tile / page_tiles(layout), offset = (tile - pages * page_tiles(layout)) * TILE;
        u32 page = layout.page(p.checks, number, pages), left = lesser(length - pages * layout.page_size, layout.page_size) - offset;
        return page == NO_PAGE ? Place{0, 0, 0} : Place{page, offset, lesser(left, TILE)};
    }
};

// One team's share of the tiles from `begin` to `end`.
DEVICE void walk(const Attend& p, Softmax<BLOCKS, HEAD_BANDS>& softmax, u8* ring, Sequence sequence, u32 key_head, u32 begin, u32 end,
                 const u16* queries, u32 heads, float scale) {
    Shape shape = softmax.shape;
    Group team = Group::apart(TEAM);
    auto slot = [&](u32 stage, u32 which) { return Slot{shape, ring + (2 * stage + which) * shape.slot_bytes(), p.rows[which], p.headers[which]}; };
    // The first rounds only fetch.
    u32 step = shape.teams(), stage = 0;
#pragma unroll 1
    for (u32 i = 0, tile = begin; i < 2 * STAGES; tile += i % 2 * step, ++i) {
        if (tile < end) slot(i / 2, i % 2).fetch(key_head, sequence.place(p, tile));
        end_batch();
    }
    softmax.begin(queries, heads, scale);
    for (u32 tile = begin; tile < end; tile += step, stage = stage + 1 == STAGES ? 0 : stage + 1) {
        bool more = tile + STAGES * step < end;
        Place next = more ? sequence.place(p, tile + STAGES * step) : Place{};
#pragma unroll
        for (u32 which = 0; which < 2; ++which) {
            await_batches<2 * STAGES - 1>();
            team.sync();
            if (which == 0) softmax.weigh(slot(stage, which));
            else softmax.add(slot(stage, which));
            team.sync();
            if (more) slot(stage, which).fetch(key_head, next);
            end_batch();
        }
    }
}

// The whole block calls this.
DEVICE void attend_part(const Attend& p, u8* shared, Sequence sequence, u32 stream, u32 begin, u32 end, u32 part) {
    const Layout& layout = p.layout;
    Softmax<BLOCKS, HEAD_BANDS> softmax;
    Shape shape = softmax.shape = {chosen(FORMAT, layout.format), chosen(WIDTH, layout.width), chosen(GROUPS, layout.groups), chosen(APART, layout.apart)};
    u32 of_head = p.streams / layout.heads, key_head = stream / of_head, skipped = stream % of_head * p.stream_heads;
    u32 heads = lesser(p.sharing - skipped, p.stream_heads), all_heads = layout.heads * p.sharing, first = key_head * p.sharing + skipped;
    auto head_scale = [&](u32 which) {
        return shape.format == CACHE_FP8_PER_HEAD ? p.head_scales[which][wide_product(sequence.number, layout.heads) + key_head] : 1.0f;
    };
    u32 team = thread_id() / TEAM, room = heads * softmax.pitch();
    if (team < shape.teams()) {
        const u16* queries = p.queries + (wide_product(sequence.number, all_heads) + first) * shape.width;
        walk(p, softmax, shared + team * 2 * STAGES * shape.slot_bytes(), sequence, key_head, begin + team, end, queries, heads, p.scale * head_scale(0));
    }
    sync_block();
    float* stored = (float*)shared;
    if (team < shape.teams()) softmax.store(stored + team * room, heads);
    sync_block();
    for (u32 head = team; head < heads; head += THREADS / TEAM) {
        const float* from = stored + head * softmax.pitch();
        Tally tally = {LOWEST, 0};
        for (u32 i = 0; i < shape.teams(); ++i) tally.highest = maximum(tally.highest, from[i * room + shape.width]);
        float sums[2 * BLOCKS] = {};
        for (u32 i = 0; i < shape.teams(); ++i, from += room) {
            float kept = quick_power_of_two(from[shape.width] - tally.highest) * (1 / WEIGHT_UNIT);
            tally.total = mul_add(kept, from[shape.width + 1], tally.total);
#pragma unroll
            for (u32 j = 0, at = thread_id() % TEAM; j < 2 * BLOCKS; ++j, at += TEAM)
                if (at < shape.width) sums[j] = mul_add(kept, from[at], sums[j]);
        }
        u64 row = wide_product(part, all_heads) + first + head;
        if (thread_id() % TEAM == 0) p.partials.tallies[row] = tally;
#pragma unroll
        for (u32 j = 0, at = thread_id() % TEAM; j < 2 * BLOCKS; ++j, at += TEAM)
            if (at < shape.width) p.partials.sums[row * shape.width + at] = sums[j] * head_scale(1);
    }
    sync_block();
}

KERNEL(attend, THREADS, RESIDENT, Attend) {
    SHARED FourWords shared[RING_BYTES / 16];
    SHARED u64 of_warp[THREADS / WARP], found[2];
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
    u32 count = p.layout.sequences, each = (count + THREADS - 1) / THREADS, range = block_id() / p.streams, stream = block_id() % p.streams;
    u64 mine = 0;
    for (u32 b = thread_id() * each; b < lesser((thread_id() + 1) * each, count); ++b) mine += OVERHEAD + Sequence::of(p, b).tiles;
    Scanned<u64> line = sum_block<THREADS>(mine, of_warp);
    u64 size = greater<u64>((line.all + p.ranges - 1) / p.ranges, p.least), begin = range * size, end = begin + size;
    if (begin >= line.all) return;
    if (begin - line.before < mine) found[0] = thread_id() * each, found[1] = line.before;
    sync_block();
    u64 start = found[1];
    for (u32 b = (u32)found[0]; b < count && start < end; ++b) {
        Sequence sequence = Sequence::of(p, b);
        u64 first = start + OVERHEAD, low = greater(first, begin), high = lesser(first + sequence.tiles, end);
        // Sequences and ranges both only rise along the line, so their sum numbers the parts.
        if (start >= begin && stream == 0 && thread_id() == 0) {
            u32 ranges = sequence.tiles ? (first + sequence.tiles - 1) / size - first / size + 1 : 0;
            p.partials.of_sequence[b] = {b + (u32)(first / size), ranges};
        }
        if (low < high) attend_part(p, (u8*)shared, sequence, stream, low - first, high - first, b + range);
        start = first + sequence.tiles;
    }
}
