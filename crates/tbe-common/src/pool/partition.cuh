// How a pooled lookup is partitioned over blocks and lanes. `partition.rs` is the host's side.
//
// Work is counted in lookups plus bags. Each segment gets blocks in proportion to its work, and each of those takes a
// run of consecutive bags, for one tile of their columns. A group has a lane for each vector of the tile. The block's
// groups take equal shares of the run's work, so a long bag is split among them, and uneven ones leave none idle:
//
//   bags      | 0 | 1       | 2 | 3                                 | 4 |
//   groups    | 0               | 1             | 2             | 3     |
//
// The cuts depend only on the offsets, the embedding dims and the GPU, and never on where rows are held.
//
// Where all features have one dim, and bags are short and probably of one length, none is cut. An even variant of the
// kernel then gives each group a few bags without looking at any, which lets it start sooner.
#pragma once
#include "bounds.cuh"

constexpr u32 MAX_RUN_BAGS = 4 * POOL_THREADS;
constexpr u32 MAX_LANES = 32;

STRUCT(EvenPartition);
STRUCT(BagPartition);

// How the rows of a feature are spread over lanes.
struct RowShape {
    u32 vectors;
    // Each vector is loaded as this many narrower ones, in tiles of their own. That moves no cut.
    u32 parts;
};

// Where a group's share of a run starts or ends.
struct Cut {
    u32 bag;  // counted from the run's first, or in an even variant from the batch's
    u32 position;
};

// Consecutive bags of one segment, and a tile of their columns.
struct Run {
    u64 output;  // where the segment's starts, in elements
    u32 feature;
    u32 first_bag;
    u32 first_sample;  // that bag, counted from the segment's first
    u32 bags;          // none if there is no such run
    u32 first_vector;  // of the tile, counted in parts
    u32 end_vector;    // of the row
    u32 lanes;         // of a group
    u32 groups;
    u32 group_rate;  // 2^16 / lanes, rounded up
    u32 is_last;     // of its block
};

// What a block keeps of its run in shared memory.
struct RunStorage {
    Run run;
    Cut cuts[POOL_THREADS + 1];
    u32 offsets[MAX_RUN_BAGS + 2];  // its end comes twice
};

// What one lane does for a run.
struct Share {
    u32 feature;
    u32 vector;
    u64 output;  // where the segment's starts, in elements
    u32 sample;  // the share's first bag, counted from the segment's
    bool is_idle;
    u32 group;
    Cut from;
    Cut to;
};

// The first of the blocks that work on the bags from `bag` on, which begins the segment with this index.
DEVICE u32 first_block(const BatchParams& batch, const BagPartition& partition, u32 index, u32 bag) {
    u32 work = batch.offset(bag) + bag;
    u32 late_work = max(work, partition.late_from) - partition.late_from;
    return (u32)((mul_wide(work, partition.block_rate) + mul_wide(late_work, partition.late_rate)) >> 32) + index;
}

// The index of the segment that a block works on. The whole warp calls this, and each lane tests another.
DEVICE u32 find_segment(const BatchParams& batch, const BagPartition& partition, u32 block) {
    u32 low = 0;
    u32 count = batch.feature_count * batch.ranks;
    while (count > 1) {
        u32 step = (count + WARP - 1) / WARP;
        u32 index = low + lane_id() * step;
        bool is_passed = false;
        if (index > low && index < low + count) {
            u32 bag = batch.segments ? batch.segments[index].first_bag : index * batch.batch_size;
            is_passed = first_block(batch, partition, index, bag) <= block;
        }
        u32 skipped = popc(warp_ballot(is_passed)) * step;
        low += skipped;
        count = min(step, count - skipped);
    }
    return low;
}

// The bags in a run of a segment that has this much work, and blocks for this many runs.
DEVICE u32 run_length(const BagPartition& partition, u32 bags, u32 work, u32 runs, u32 groups) {
    u32 length = (bags + runs - 1) / runs;
    // Narrow rows have many groups, which would get little work each.
    length = max(length, (u32)fast_div((float)(partition.min_share * groups) * (float)bags, (float)max(work, bags)));
    // Then bags of one length need no cuts.
    if (length > groups) {
        length = (length + groups - 1) / groups * groups;
    }
    return min(length, MAX_RUN_BAGS);
}

// The cut that is nearest to this much work into a run. It is inside the run even if the offsets are not sorted.
DEVICE Cut find_cut(const BagPartition& partition, const u32* offsets, u32 bags, u32 work) {
    u32 target = offsets[0] + work;
    u32 bag = last_where(0, bags, [&](u32 b) { return offsets[b] + b <= target; });
    u32 start = offsets[bag];
    u32 length = offsets[bag + 1] - start;
    u32 into = target - bag - start;
    u32 below = into & ~(partition.cut_step - 1);
    u32 above = min(below + partition.cut_step, length);
    u32 nearest = into - below <= above - into ? below : above;
    if (bag == bags || into == 0) {
        return {bag, start};
    }
    return {bag + (nearest == length), start + nearest};
}

// The run that a block takes in this turn. Few blocks have more than one. The whole warp calls this.
template <class ShapeOf>
DEVICE Run find_run(const BatchParams& batch, const BagPartition& partition, u32 block, u32 turn, ShapeOf shape_of) {
    u32 index = find_segment(batch, partition, block);
    Segment segment = batch.segment(index);
    Run run = {};
    run.output = segment.output;
    run.feature = batch.ranks > 1 ? index / batch.ranks : index;
    RowShape shape = shape_of(run.feature);
    u32 first = first_block(batch, partition, index, segment.first_bag);
    u32 end = first_block(batch, partition, index + 1, segment.first_bag + segment.bags);
    u32 work = batch.lookups_of(segment) + segment.bags;
    if (block < first || block >= end || segment.bags == 0) {
        return run;
    }

    u32 blocks = end - first;
    u32 runs = blocks;
    u32 tiles = (shape.vectors + MAX_LANES - 1) / MAX_LANES;
    run.lanes = shape.vectors;
    if (tiles > 1) {
        run.lanes = (shape.vectors + tiles - 1) / tiles;
        runs = max(blocks / tiles, 1u);
    }
    tiles *= shape.parts;
    run.group_rate = (1 << 16) / run.lanes + 1;
    run.groups = POOL_THREADS * run.group_rate >> 16;
    u32 length = run_length(partition, segment.bags, work, runs, run.groups);

    // The segment's blocks take its tiles and runs in turns.
    u32 item = block - first + turn * blocks;
    u32 number = tiles > 1 ? item / tiles : item;
    u64 count = (u64)((segment.bags + length - 1) / length) * tiles;
    run.first_sample = number * length;
    run.first_bag = segment.first_bag + run.first_sample;
    run.bags = item < count ? min(length, segment.bags - run.first_sample) : 0;
    run.first_vector = (item - number * tiles) * run.lanes;
    run.end_vector = shape.vectors * shape.parts;
    run.is_last = (u64)item + blocks >= count;
    return run;
}

// Checks the offsets of the stored run, and cuts it. The whole block calls this.
template <u32 THREADS>
DEVICE Share find_share(const BatchParams& batch, const BagPartition& partition, RunStorage& storage,
                        BoundsFlags& flags) {
    const Run& run = storage.run;
    u32* offsets = storage.offsets;
    u32 bags = run.bags;
#pragma unroll 1
    for (u32 b = thread_id(); b <= bags + 1; b += THREADS) {
        u32 bag = run.first_bag + min(b, bags);
        u32 before = batch.offset(bag - (b > 0 && b <= bags));
        offsets[b] = flags.checked_offset(batch, bag, before, batch.lookups);
    }
    sync_block();
#pragma unroll 1
    for (u32 group = thread_id(); group <= run.groups; group += THREADS) {
        u32 work = max(offsets[bags], offsets[0]) - offsets[0] + bags;
        storage.cuts[group] = find_cut(partition, offsets, bags, group * ((work + run.groups - 1) / run.groups));
    }
    sync_block();
    Share share;
    share.group = thread_id() * run.group_rate >> 16;
    share.vector = run.first_vector + thread_id() - share.group * run.lanes;
    share.is_idle = share.group >= run.groups || share.vector >= run.end_vector;
    share.from = storage.cuts[min(share.group, run.groups)];
    share.to = storage.cuts[min(share.group + 1, run.groups)];
    share.feature = run.feature;
    share.output = run.output;
    share.sample = run.first_sample + share.from.bag;
    return share;
}

// Stores each of the block's runs, and calls `visit` with this lane's share of it. `shape_of` gives a feature's
// `RowShape`. The whole block calls this, and `visit`.
template <u32 THREADS, class ShapeOf, class Visit>
DEVICE void for_each_share(const BatchParams& batch, const BagPartition& partition, RunStorage& storage,
                           BoundsFlags& flags, ShapeOf shape_of, Visit visit) {
    u32 block = block_id();
    u32 turn = 0;
    while (block < partition.blocks) {
        // One warp spares the others a few hundred instructions. It is not always the same scheduler's.
        if (thread_id() / WARP == block % (THREADS / WARP)) {
            Run run = find_run(batch, partition, block, turn, shape_of);
            if (lane_id() == 0) {
                storage.run = run;
            }
        }
        // Only if the segments are in order does each get a block, which then checks its offsets.
        if (block < batch.feature_count * batch.ranks && thread_id() == (block + 1) % (THREADS / WARP) * WARP) {
            Segment own = batch.segment(block);
            flags.checked_offset(batch, own.first_bag + own.bags, batch.offset(own.first_bag), batch.lookups);
        }
        sync_block();
        if (storage.run.bags) {
            visit(find_share<THREADS>(batch, partition, storage, flags));
        }
        ++turn;
        if (storage.run.is_last || !storage.run.bags) {
            block += block_count();
            turn = 0;
        }
        if (block < partition.blocks) {
            sync_block();
        }
    }
}

// Calls `visit` with each of this lane's shares in an even variant.
template <u32 THREADS, class Visit>
DEVICE void for_each_even_share(const BatchParams& batch, const BagPartition& partition, BoundsFlags& flags,
                                Visit visit) {
    const EvenPartition& even = partition.even;
    for (u32 thread = (u32)grid_thread(THREADS); thread < even.threads; thread += (u32)grid_size(THREADS)) {
        u32 group = thread / even.lanes;
        Share share = {};
        share.feature = group / even.groups_per_feature;
        share.vector = thread - group * even.lanes;
        share.output = batch.features[share.feature].column;
        share.sample = (group - share.feature * even.groups_per_feature) * even.bags_per_group;
        share.from.bag = share.feature * batch.batch_size + share.sample;
        share.to.bag = share.from.bag + min(even.bags_per_group, batch.batch_size - share.sample);
        share.from.position = flags.checked_offset(batch, share.from.bag, 0, batch.lookups);
        share.to.position = flags.checked_offset(batch, share.to.bag, share.from.position, batch.lookups);
        visit(share);
    }
}
