// The list of tiles that `work.cu` makes for the attention kernels.
#pragma once
#include "mask.cuh"

STRUCT(WorkTile);

// One tile of queries, or of keys, of one head. It has at least one row inside the sequence.
struct WorkItem {
    Sequence sequence;
    i32 first_row;
    u32 head;
};

struct WorkList {
    FIELDS(WorkList);

    DEVICE u32 items() const { return *count * heads; }

    // The heads of a tile are neighbours.
    DEVICE WorkItem operator[](u32 item) const {
        WorkTile tile = tiles[item / heads];
        return {sequences[tile.sequence], tile.first_row, item % heads};
    }
};
