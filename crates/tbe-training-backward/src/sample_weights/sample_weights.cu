// The gradient of per-sample weights: a dot product per lookup.
//
// Each lane finds the row and the gradient of one lookup. Then each group of eight lanes takes its lanes' lookups one
// after another, 128 bytes of F32 at a time. Memory bandwidth for the rows is the limit.
#include "gradient.cuh"
#include "tbe-common/bounds.cuh"
#include "tbe-common/table_types.cuh"

constexpr u32 LANES = 8;

STRUCT(SampleWeightsParams);

KERNEL(tbe_sample_weights, 1) {
    SHARED u32 scan_storage[THREADS / WARP];
    BatchParams batch = repair_offsets<THREADS>(p.batch, take_flags(p.batch), scan_storage);
    u32 table_type = chosen(TABLE_TYPE, p.table_dtype);
    u32 gradient_type = chosen(GRADIENT_TYPE, p.gradient_dtype);
    Group group = Group::together(LANES);
    for_each_lookup<THREADS, 1, true>(batch, [&](const Lookup& lookup) {
        u64 own_row = 0;
        u64 own_start = 0;
        u32 own_dim = 0;
        if (lookup.row >= 0 &&
            (!p.requires_grad || load_index(p.requires_grad, p.wide_requires_grad, lookup.feature))) {
            TableLayout table = batch.features[lookup.feature].table;
            u64 start = bytes_of_rows(table_type, table.first_row + lookup.row, table.start + lookup.row * table.dim);
            own_row = (u64)p.rows.row<ADDRESSED>(start, lookup.position);
            own_start = batch.output_of(lookup.bag, lookup.position);
            if (p.gradient.locate(own_start, (u32)table.dim)) {
                own_dim = (u32)table.dim;
            }
        }
        float own_dot = 0;
        for (u32 rank = 0; rank < LANES; ++rank) {
            u32 owner = lane_id() - group.rank() + rank;
            u32 dim = shuffle(own_dim, owner);
            const u8* row = (const u8*)shuffle(own_row, owner);
            const u8* gradient = p.gradient.data + shuffle(own_start, owner) * size_of(gradient_type);
            Affine affine = Affine::load(row + dim, table_type, false, dim != 0);
            float dot = 0;
#pragma unroll 4
            for (u32 column = 4 * group.rank(); column < dim; column += 4 * LANES) {
                i32 count = (i32)(dim - column);
                Floats<4> weights =
                    load_values(row + column * element_size(table_type), table_type, affine, false, count);
                Floats<4> grad =
                    load_floats<4>(gradient + column * size_of(gradient_type), gradient_type, false, count);
#pragma unroll
                for (u32 i = 0; i < 4; ++i) {
                    dot = fma(weights[i], grad[i], dot);
                }
            }
            dot = group.sum(dot);
            if (rank == group.rank()) {
                own_dot = dot;
            }
        }
        if (own_dim) {
            p.result[lookup.position] = own_dot * batch.scale_of(lookup.bag);
        }
    });
}
