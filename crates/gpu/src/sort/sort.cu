// A stable radix sort of keys with 32-bit values, least significant digit first, up to nine bits a pass.
//
// One kernel counts the digits of all passes. Each pass is then one kernel that reads and writes every pair once:
// a block ranks a tile in shared memory, and learns where its share of each digit goes by looking back over the
// counts that earlier tiles publish. Tiles are handed out in order of arrival, so a tile only waits for running ones.
// Lists of a few million stay in L2, where ranking and the look-back's latency are the limit. Nine bits sort the 27
// bits of 134 million rows in three passes, and a tile of 4096 still writes a whole sector per digit.
//
// WIDE_KEYS: whether keys may have 64 bits.
#include "scan.cuh"

constexpr u32 THREADS = 256, WARPS = THREADS / WARP, ITEMS = 16, TILE = THREADS * ITEMS;
constexpr u32 DIGIT_BITS = 9, DIGITS = 1 << DIGIT_BITS, MAX_PASSES = WIDE_KEYS ? 8 : 4;
// Tiles that one step of the look-back reads at once.
constexpr u32 WINDOW = 8;

#if WIDE_KEYS
typedef u64 Key;
#else
typedef u32 Key;
#endif

struct Sort {
    const void* keys;
    const u32* values;
    void* sorted_keys;
    u32* sorted_values;
    // These start as zeros.
    u32* totals;    // [pass][digit]
    u32* tickets;   // [pass]
    u64* statuses;  // [tile][thread], of this pass
    u32 count, passes, pass, bits, wide;
};

// A thread looks after two digits. Their status is one word: two counts of 31 bits, and these flags.
constexpr u64 PUBLISHED = 1ull << 31, INCLUSIVE = 1ull << 63, COUNTS = ~(PUBLISHED | INCLUSIVE);

DEVICE u32 digit_of(const Sort& p, Key key, u32 pass) { return (u32)(key >> pass * p.bits) & ((1 << p.bits) - 1); }
DEVICE Key key_at(const Sort& p, u32 at) { return at < p.count ? (Key)load_key(p.keys, WIDE_KEYS && p.wide, at) : ~(Key)0; }

KERNEL(sort_count, THREADS, 1, Sort) {
    SHARED u32 totals[MAX_PASSES * DIGITS];
    for (u32 i = thread_id(); i < p.passes * DIGITS; i += THREADS) totals[i] = 0;
    sync_block();
    for (u64 tile = (u64)block_id() * TILE; tile < p.count; tile += (u64)block_count() * TILE) {
        Key keys[ITEMS];
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) keys[i] = key_at(p, (u32)tile + i * THREADS + thread_id());
        for (u32 pass = 0; pass < p.passes; ++pass) {
#pragma unroll
            for (u32 i = 0; i < ITEMS; ++i)
                if ((u32)tile + i * THREADS + thread_id() < p.count) atomic_add(&totals[pass * DIGITS + digit_of(p, keys[i], pass)], 1);
        }
    }
    sync_block();
    for (u32 i = thread_id(); i < p.passes * DIGITS; i += THREADS)
        if (totals[i]) atomic_add(&p.totals[i], totals[i]);
}

// The lanes whose digit equals this lane's.
DEVICE Lanes lanes_with(u32 digit) {
    Lanes same = ALL_LANES;
#pragma unroll
    for (u32 bit = 0; bit < DIGIT_BITS; ++bit) {
        bool set = digit >> bit & 1;
        Lanes votes = warp_ballot(set);
        same &= set ? votes : ~votes;
    }
    return same;
}

// This thread's two counts over all earlier tiles.
DEVICE u64 look_back(const u64* statuses, u32 tile) {
    u64 earlier = 0;
    for (u32 next = tile;;) {
        u64 window[WINDOW];
#pragma unroll
        for (u32 i = 0; i < WINDOW; ++i)
            window[i] = i < next ? load_relaxed(statuses + (u64)(next - 1 - i) * THREADS) : PUBLISHED | INCLUSIVE;
#pragma unroll
        for (u32 i = 0; i < WINDOW; ++i) {
            if (!(window[i] & PUBLISHED)) break;
            earlier += window[i] & COUNTS;
            if (window[i] & INCLUSIVE) return earlier;
            --next;
        }
    }
}

struct Workspace {
    Key staged[TILE];
    u16 places[WARPS][DIGITS];  // a warp's count of a digit, and later where those pairs start in the tile
    u32 shifts[DIGITS];         // from a place in the tile to the place in the result
    u64 of_warp[WARPS];
    u32 ticket;
};

// Moves the next tile's pairs to their places. False if no tile is left.
DEVICE bool scatter_tile(const Sort& p, Workspace& space) {
    auto& [staged, places, shifts, of_warp, ticket] = space;
    u32 lane = lane_id(), warp = thread_id() / WARP, own = 2 * thread_id();
    if (thread_id() == 0) ticket = atomic_add(&p.tickets[p.pass], 1);
#pragma unroll
    for (u32 w = 0; w < WARPS; ++w) places[w][own] = places[w][own + 1] = 0;
    sync_block();
    if ((u64)ticket * TILE >= p.count) return false;
    u32 tile = ticket, first = tile * TILE + warp * ITEMS * WARP + lane, size = lesser(TILE, p.count - tile * TILE);

    // Padding has the highest digit and comes last, so it ranks after every real pair.
    Key keys[ITEMS];
    u32 ranks[ITEMS];
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) keys[i] = key_at(p, first + i * WARP);
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u32 digit = digit_of(p, keys[i], p.pass);
        Lanes same = lanes_with(digit);
        u32 below = count_lanes(same & (((Lanes)1 << lane) - 1)), seen = places[warp][digit];
        sync_among(ALL_LANES);
        if (below == 0) places[warp][digit] = (u16)(seen + count_lanes(same));
        sync_among(ALL_LANES);
        ranks[i] = seen + below;
    }
    sync_block();

    u32 low = 0, high = 0;
#pragma unroll
    for (u32 w = 0; w < WARPS; ++w) low += places[w][own], high += places[w][own + 1];
    u64 counts = (u64)high << 32 | low;
    u64* statuses = p.statuses + thread_id();
    store_relaxed(statuses + (u64)tile * THREADS, counts | PUBLISHED);

    // One scan finds where each digit starts in the tile (low half) and in the result (high half).
    const u32* totals = p.totals + p.pass * DIGITS + own;
    u32 total = totals[0];
    u64 starts = sum_block<THREADS>((u64)(total + totals[1]) << 32 | (low + high), of_warp).before;
    u32 in_tile = (u32)starts, in_result = (u32)(starts >> 32), next_low = in_tile, next_high = in_tile + low;
#pragma unroll
    for (u32 w = 0; w < WARPS; ++w) {
        u32 of_low = places[w][own], of_high = places[w][own + 1];
        places[w][own] = (u16)next_low, places[w][own + 1] = (u16)next_high;
        next_low += of_low, next_high += of_high;
    }
    sync_block();

    u32 values[ITEMS];
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        ranks[i] += places[warp][digit_of(p, keys[i], p.pass)];
        staged[ranks[i]] = keys[i];
        values[i] = first + i * WARP < p.count ? p.values[first + i * WARP] : 0;
    }
    u64 earlier = look_back(statuses, tile);
    store_relaxed(statuses + (u64)tile * THREADS, (earlier + counts) | PUBLISHED | INCLUSIVE);
    shifts[own] = in_result + (u32)earlier - in_tile;
    shifts[own + 1] = in_result + total + (u32)(earlier >> 32) - (in_tile + low);
    sync_block();

    u32 targets[ITEMS];
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u32 at = i * THREADS + thread_id();
        Key key = staged[at];
        targets[i] = shifts[digit_of(p, key, p.pass)] + at;
        if (at < size) store_key(p.sorted_keys, WIDE_KEYS && p.wide, targets[i], key);
    }
    sync_block();
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) staged[ranks[i]] = values[i];
    sync_block();
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u32 at = i * THREADS + thread_id();
        if (at < size) p.sorted_values[targets[i]] = (u32)staged[at];
    }
    return true;
}

KERNEL(sort_scatter, THREADS, 3, Sort) {
    SHARED Workspace space;
    // With a block for each tile, none needs to ask for a second.
    while (scatter_tile(p, space) && (u64)block_count() * TILE < p.count) {}
}
