// The parameters that the forward kernels share.
//
// TABLE, OUTPUT: the element types. ALIGNED: every run of a row and of the output allows a wide access.
// ADDRESSED: how rows are reached. WEIGHTED: each lookup has a weight.
#pragma once
#include "saved.cuh"
#include "stream.cuh"
#include "vectors.cuh"

// How one feature's rows are spread over lanes: see `pool.cuh`.
struct Split {
    u32 first_slot;
    u32 lanes_log2;
    u32 tiles;
    u32 run_length;
};

struct Forward {
    Batch batch;
    Rows rows;
    Audit audit;
    Opening opening;
    u8* output;
    const Split* splits;
    const u32* slot_features;
    Spread spread;
    u32 table_type;
    u32 output_type;
    u32 is_aligned;

    DEVICE u32 table() const { return chosen(TABLE, table_type); }
    DEVICE u32 output_as() const { return chosen(OUTPUT, output_type); }
    DEVICE bool aligned() const { return chosen(ALIGNED, is_aligned); }
    DEVICE bool weighted() const { return chosen(WEIGHTED, batch.weights != nullptr); }

    // The first kernel on a batch starts with this.
    template <u32 THREADS> DEVICE Findings begin() const {
        if (grid_thread(THREADS) == 0) {
            opening.write();
        }
        return audit.open<THREADS>(batch);
    }
};
