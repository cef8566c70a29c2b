// The parameters that the forward kernels share. `gpu.rs` explains them and the constants.
#pragma once
#include "pdl.cuh"
#include "tbe-common/pooling.cuh"
#include "tbe-common/saved.cuh"
#include "tbe-common/table_types.cuh"

STRUCT(RowTiling);

struct ForwardParams {
    FIELDS(ForwardParams);

    DEVICE u32 table_type() const { return chosen(TABLE_TYPE, table_dtype); }
    DEVICE u32 output_type() const { return chosen(OUTPUT_TYPE, output_dtype); }
    DEVICE bool aligned() const { return chosen(ALIGNED, is_aligned); }
    DEVICE bool weighted() const { return chosen(WEIGHTED, batch.weights != nullptr); }

    // The first kernel on a batch starts with this.
    template <u32 THREADS> DEVICE BoundsFlags begin() const {
        if (grid_thread(THREADS) == 0) {
            header_init.write();
        }
        return report.begin<THREADS>(batch);
    }
};
