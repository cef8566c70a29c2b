// The gradient of per-sample weights: a dot product per lookup.
//
// Each lane finds the row and the gradient of one lookup. Then each group of eight lanes takes its lanes' lookups in
// turn, 128 bytes of F32 at a time. Memory bandwidth for the rows is the limit.
//
// TABLE, GRADIENT_TYPE: the element types. ADDRESSED: how rows are reached.
#include "bounds.cuh"
#include "gradient.cuh"
#include "vectors.cuh"

constexpr u32 THREADS = 256;
constexpr u32 LANES = 8;

struct Products {
    Batch batch;
    Rows rows;
    Gradient gradient;
    float* result;         // zeros
    const void* features;  // which are wanted; null for all
    u32 wide_features;
    u32 table_type;
    u32 gradient_type;
};

UNTYPED_KERNEL(tbe_sample_weights, THREADS, 1, Products) {
    SHARED u32 of_warp[THREADS / WARP];
    Batch batch = in_order<THREADS>(p.batch, take_findings(p.batch), of_warp);
    u32 table_type = chosen(TABLE, p.table_type);
    u32 gradient_type = chosen(GRADIENT_TYPE, p.gradient_type);
    Group group = Group::together(LANES);
    for_each_lookup<THREADS, 1, true>(batch, [&](const Lookup& lookup) {
        u64 own_row = 0;
        u64 own_start = 0;
        u32 own_dim = 0;
        if (lookup.row >= 0 && (!p.features || load_index(p.features, p.wide_features, lookup.feature))) {
            Table table = batch.features[lookup.feature].table;
            own_row = (u64)p.rows.row<ADDRESSED>((table.start + lookup.row * table.dim) * size_of(table_type),
                                                 lookup.position);
            own_start = batch.output_of(lookup.bag, lookup.position);
            if (p.gradient.locate(own_start, (u32)table.dim)) {
                own_dim = (u32)table.dim;
            }
        }
        float own_sum = 0;
        for (u32 turn = 0; turn < LANES; ++turn) {
            u32 owner = lane_id() - group.rank() + turn;
            u32 dim = shuffle(own_dim, owner);
            const u8* row = (const u8*)shuffle(own_row, owner);
            const u8* gradient = p.gradient.data + shuffle(own_start, owner) * size_of(gradient_type);
            float sum = 0;
#pragma unroll 4
            for (u32 column = 4 * group.rank(); column < dim; column += 4 * LANES) {
                Floats<4> a =
                    load_floats<4>(row + column * size_of(table_type), table_type, false, (i32)(dim - column));
                Floats<4> b = load_floats<4>(gradient + column * size_of(gradient_type), gradient_type, false,
                                             (i32)(dim - column));
#pragma unroll
                for (u32 i = 0; i < 4; ++i)
                    sum = fma(a[i], b[i], sum);
            }
            sum = group.sum(sum);
            if (turn == group.rank())
                own_sum = sum;
        }
        if (own_dim)
            p.result[lookup.position] = own_sum * batch.scale_of(lookup.bag);
    });
}
