// Finds the groups of rows. Each thread walks the sizes for itself: they are few, and all lanes read the same ones.
// The work is small, so the launch limits it.
#include "segments/checks.cuh"
#include "formats.cuh"

constexpr u64 NONE = ~0ull;

struct RowGroup {
    u64 index;
    u64 first;
    u64 size;
    u64 first_scale_row;
};

struct StackedRows {
    FIELDS(StackedRows);

    // The group that has this row or this index, or else that of the rows which are left.
    DEVICE RowGroup find(u64 row, u64 index) const {
        RowGroup group = {};
        for (; group.index < sizes.len; ++group.index) {
            group.size = checks.length(sizes, group.index, rows - group.first);
            if (group.index == index || row < group.first + group.size) {
                return group;
            }
            group.first += group.size;
            group.first_scale_row += (group.size + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS;
        }
        group.size = rows - group.first;
        return group;
    }
};

STRUCT(LocateParams);
STRUCT(GlobalScaleParams);
STRUCT(SwizzleParams);

// A thread for each row, and then one for each start.
KERNEL(locate_rows, 1) {
    const StackedRows& stack = p.stack;
    for (u64 item = grid_thread(THREADS); item <= stack.rows + stack.sizes.len; item += grid_size(THREADS)) {
        if (item < stack.rows) {
            RowGroup group = stack.find(item, NONE);
            store_key(p.groups, stack.sizes.wide, item, group.index);
            store_key(p.within, stack.sizes.wide, item, item - group.first);
        } else {
            RowGroup group = stack.find(NONE, item - stack.rows);
            store_key(p.starts, stack.sizes.wide, group.index, group.first_scale_row);
        }
    }
}

// A block for each group. Magnitudes are in the order of their bits.
KERNEL(find_global_scales, 1) {
    SHARED u32 largest;
    if (thread_id() == 0) {
        largest = 0;
    }
    sync_block();
    RowGroup group = p.stack.find(NONE, block_id());
    u32 own = 0;
    for (u64 row = thread_id(); row < group.size; row += THREADS) {
        own = max(own, as_bits(p.amax[group.first + row]) & 0x7FFFFFFF);
    }
    atomic_max(&largest, own);
    sync_block();
    if (thread_id() == 0) {
        p.scales[group.index] = min(p.range / as_float(largest), as_float(0x7F7FFFFF));
    }
}

// 32 lanes for each row. Those after the last row check the sizes that no row reaches.
KERNEL(swizzle_scales, 1) {
    for (u64 row = grid_thread(THREADS) / 32; row <= p.stack.rows; row += grid_size(THREADS) / 32) {
        RowGroup group = p.stack.find(row, NONE);
        u64 scale_row = group.first_scale_row + row - group.first;
        for (u64 column = thread_id() % 32; column < p.columns && row < p.stack.rows; column += 32) {
            p.tiles[micro_index(scale_row, column, p.columns)] = p.scales[row * p.columns + column];
        }
    }
}
