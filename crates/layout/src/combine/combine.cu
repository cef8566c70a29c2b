// Lays the lists of batches end to end as 32-bit words. A block takes a tile of each of one batch's lists. Lists are
// short, so the launch is most of the cost.
#include "scan.cuh"
#include "segments/checks.cuh"

constexpr u32 ITEMS = TILE / THREADS;

struct Batch {
    FIELDS(Batch);

    DEVICE Ints index_list() const { return {indices, index_count, flags & WIDE_INDICES}; }
    DEVICE Ints bag_list() const { return {bags, bag_count + (flags & CLOSED ? 1u : 0u), flags & WIDE_BAGS}; }
};

STRUCT(Job);
STRUCT(CombineParams);

KERNEL(count_used, 1) {
    const Batch& batch = p.batches[block_id()];
    if (thread_id() == 0) {
        i64 closing = batch.flags & CLOSED ? batch.bag_list()[batch.bag_count] : batch.index_count;
        p.used[p.first_batch + block_id()] = (i32)clamp<i64>(closing, 0, batch.index_count);
    }
}

// The elements from `first` on of a batch's lists. Its first `used` indices go to `start`, and the others to
// `padding_start`.
struct Tile {
    const Batch& batch;
    u64 number;
    u32 first;
    u32 used;
    u32 start;
    u32 padding_start;

    DEVICE u32 at(u32 item) const { return first + item * THREADS + thread_id(); }
    DEVICE u32 target(u32 at) const { return at < used ? start + at : padding_start + (at - used); }
    DEVICE void load(i64 (&values)[ITEMS], const Ints& list) const {
        list.load_strided<THREADS>(values, at(0), (i32)min<i64>((i64)list.len - at(0), TILE), 0);
    }
};

DEVICE void report(const CombineParams& p, const Tile& tile, u32 kind, u32 fault, u32 at, i64 found, i64 bound) {
    p.faults.report((i64)tile.number << 8 | kind << 4 | fault, at, found, bound);
}

DEVICE i32 checked(const CombineParams& p, const Tile& tile, u32 kind, u32 at, i64 found, i64 low, i64 high) {
    if (found < low || found > high) {
        report(p, tile, kind, found < low ? ListFault::TooLow : ListFault::TooHigh, at, found,
               found < low ? low : high);
    }
    return (i32)clamp(found, low, high);
}

DEVICE void copy_indices(const CombineParams& p, const Tile& tile) {
    i64 indices[ITEMS];
    float weights[ITEMS];
    tile.load(indices, tile.batch.index_list());
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        weights[i] = tile.batch.weights && tile.at(i) < tile.used ? tile.batch.weights[tile.at(i)] : 1.0f;
    }
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u32 at = tile.at(i);
        if (at >= tile.batch.index_count) {
            break;
        }
        p.job.indices[tile.target(at)] =
            checked(p, tile, ListKind::Indices, at, indices[i], -(1ll << 31), (1ll << 31) - 1);
        if (p.job.weights) {
            p.job.weights[tile.target(at)] = weights[i];
        }
    }
}

// Returns the sum of this thread's elements. The rules are those of `copy_bags` in cpu.rs. The result has `slots` words
// for the batch.
DEVICE u64 copy_bags(const CombineParams& p, const Tile& tile, u32 slots) {
    const Batch& batch = tile.batch;
    Ints list = batch.bag_list();
    bool is_offsets = p.job.kind == ListKind::Offsets;
    i64 found[ITEMS];
    tile.load(found, list);
    u64 sum = 0;
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u32 at = tile.at(i);
        i32 word = 0;
        if (at < list.len) {
            i64 low = is_offsets && at > 0 ? clamp<i64>(list[at - 1], 0, batch.index_count) : 0;
            word = checked(p, tile, p.job.kind, at, found[i], low, is_offsets && at == 0 ? 0 : batch.index_count);
        }
        sum += word;
        if (is_offsets) {
            word = tile.start + (at < batch.bag_count ? word : tile.used);
        }
        if (at < slots) {
            p.job.bags[batch.first_bag + at] = word;
        }
    }
    return sum;
}

// One thread calls this with the sum of a tile that has lengths.
DEVICE void check_sum(const CombineParams& p, const Tile& tile, u64 sum) {
    u32 tiles = (tile.batch.bag_count + TILE - 1) / TILE;
    if (tiles > 1) {
        u64* shared_sum = p.sums + 2 * tile.number;
        atomic_add(shared_sum, sum);
        threadfence();
        if (atomic_add(shared_sum + 1, 1ull) + 1 < tiles) {
            return;
        }
        threadfence();
        sum = load_relaxed(shared_sum);
    }
    if (sum > tile.batch.index_count) {
        report(p, tile, ListKind::Lengths, ListFault::SumTooHigh, 0, (i64)sum, tile.batch.index_count);
    }
}

KERNEL(combine_lists, 4) {
    SHARED u64 warp_sums[THREADS / WARP];
    u32 slot = last_where(0, p.count - 1, [&](u32 i) { return p.batches[i].first_block <= block_id(); });
    const Batch& batch = p.batches[slot];
    Tile tile = {batch};
    tile.number = p.first_batch + slot;
    tile.first = (block_id() - batch.first_block) * TILE;
    tile.start = p.used ? p.used[tile.number] : batch.first_index;
    tile.used = p.used ? p.used[tile.number + 1] - tile.start : batch.index_count;
    tile.padding_start = p.used ? p.used[p.all_batches] + (batch.first_index - tile.start) : 0;

    copy_indices(p, tile);
    u32 end_bag = slot + 1 < p.count ? p.batches[slot + 1].first_bag : p.end_bag;
    u64 sum = copy_bags(p, tile, end_bag - batch.first_bag);
    if (p.job.kind == ListKind::Lengths && tile.first < batch.bag_count) {
        sum = sum_block<THREADS>(sum, warp_sums).total;
        if (thread_id() == 0) {
            check_sum(p, tile, sum);
        }
    }
}
