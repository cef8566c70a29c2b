// What a lookup needs if its tables are described by tensors. The first kernel takes a feature per thread, and its
// launch is all that it costs. The other two take a lookup per thread, and memory bandwidth is the limit.
// `cpu.rs` has the same checks.
#include "pdl.cuh"
#include "segments/checks.cuh"
#include "tbe-common/bounds.cuh"
#include "row_type.cuh"

STRUCT(FeatureRows);

struct DescribeParams {
    FIELDS(DescribeParams);

    DEVICE u32 feature_count() const { return (u32)starts.len; }
    DEVICE u32 buffer_of(u32 f) const { return placements[f] == MANAGED || placements[f] == MANAGED_CACHING; }

    // Whatever `columns` hold, this goes from 0 to the output's width.
    DEVICE u32 column(u32 f) const {
        if (common_dim) {
            return f * common_dim;
        }
        return f == 0 ? 0 : f == feature_count() ? total_dim : (u32)clamp<i64>(columns[f], 0, total_dim);
    }

    DEVICE bool is_multiple(u32 name, u32 f, u64 found, u32 factor) const {
        if (found % factor) {
            checks.report(Violation::Multiple, name, f, (i64)found, factor);
        }
        return found % factor == 0;
    }

    // Whether the feature has a type, and a dim that the host has allowed for.
    DEVICE bool has_shape(u32 f, i64 dim) const {
        if (types[f] >= SPARSE_TYPE_COUNT) {
            checks.report(Violation::Below, types_name, f, types[f], SPARSE_TYPE_COUNT);
            return false;
        }
        u32 max_dim = max_dims[types[f]];
        if (dim < 1 || dim > max_dim) {
            checks.report(dim < 1 ? Violation::AtLeast : Violation::AtMost, dims_name, f, dim, dim < 1 ? 1 : max_dim);
            return false;
        }
        return is_multiple(dims_name, f, dim, max(8 / bits_of(sparse_types[types[f]]), 1u));
    }

    // The bytes of the feature's table, which are none if its start is bad.
    DEVICE u64 table_bytes(u32 f) const {
        u32 buffer = buffer_of(f);
        u64 size = buffer ? buffer_sizes[1] : buffer_sizes[0];
        i64 start = starts[f];
        if (checks.within(starts, f, start, 0, (i64)size) != start ||
            !is_multiple(starts.name, f, start, start_alignment)) {
            return 0;
        }
        for (u32 next = f + 1; next < feature_count(); ++next) {
            if (buffer_of(next) == buffer && starts[next] > start) {
                return min(size, (u64)starts[next]) - start;
            }
        }
        return size - start;
    }

    // A feature that is badly described gets no rows and no columns.
    DEVICE void describe(u32 f) const {
        Feature feature = {};
        FeatureRows rows = {};
        feature.column = column(f);
        if (pooled) {
            checks.equals(columns, f, column(f));
            checks.equals(columns, f + 1, column(f + 1));
        }
        i64 dim = (i64)column(f + 1) - column(f);
        if (has_shape(f, dim)) {
            u32 type = sparse_types[types[f]];
            u32 value_bytes = (u32)dim * bits_of(type) / 8;
            rows.row_type = type;
            rows.row_bytes = (header_bytes(type) + value_bytes + row_alignment - 1) / row_alignment * row_alignment;
            feature.table.dim = dim;
            feature.table.rows = table_bytes(f) / rows.row_bytes;
        }
        if (feature.table.rows) {
            rows.start = (buffer_of(f) ? buffer_starts[1] : buffer_starts[0]) + starts[f];
        }
        features[f] = feature;
        feature_rows[f] = rows;
    }
};

KERNEL(describe_features, 1) {
    launch_dependents();
    grid_dependency_wait();
    for (u64 f = grid_thread(THREADS); f <= p.feature_count(); f += grid_size(THREADS)) {
        if (f < p.feature_count()) {
            p.describe((u32)f);
        }
        if (p.code_starts) {
            p.code_starts[f] = p.column((u32)f) + 8 * f;
        }
    }
}

struct LocateParams {
    FIELDS(LocateParams);

    // The lookup's row, in the cache if it is there. Without a row this is 0.
    DEVICE u64 address(const Lookup& lookup) const {
        if (lookup.row < 0) {
            return 0;
        }
        FeatureRows table = feature_rows[lookup.feature];
        i64 line = lines && placements[lookup.feature] == MANAGED_CACHING ? lines[lookup.position] : -1;
        u64 usable_lines = table.row_bytes <= line_bytes ? cache_lines : 0;
        if (line != -1 && checks.is_index(lines, lookup.position, line, usable_lines)) {
            return (u64)cache + line * line_bytes;
        }
        return (u64)base + table.start + lookup.row * table.row_bytes;
    }
};

// The lookup follows this, and reports bad indices and offsets.
KERNEL(locate_rows, 1) {
    SHARED u32 scan_storage[THREADS / WARP];
    BatchParams repaired = repair_offsets<THREADS>(p.batch, peek_flags(p.batch), scan_storage);
    for_each_lookup<THREADS, 1, false>(repaired, [&](const Lookup& lookup) {
        if (lookup.exists) {
            ((u64*)p.output)[lookup.position] = p.address(lookup);
        }
    });
}

// A warp copies the rows that its lanes have found as one list, so its stores are coalesced.
template <class Unit> DEVICE void copy_warps_rows(const LocateParams& p, u32 first, u64 own_row) {
    u32 per_row = p.width / (u32)sizeof(Unit);
    u32 total = min(WARP, p.batch.lookups - first) * per_row;
    Unit* output = (Unit*)p.output + (u64)first * per_row;
    for (u32 done = 0; done < total; done += WARP) {
        u32 index = done + lane_id();
        u32 owner = min(index / per_row, WARP - 1);
        u64 row = shuffle(own_row, owner);
        if (index < total) {
            output[index] = row ? ((const Unit*)row)[index - owner * per_row] : 0;
        }
    }
}

KERNEL(copy_stored_rows, 1) {
    SHARED u32 scan_storage[THREADS / WARP];
    BoundsFlags flags = take_flags(p.batch);
    BatchParams repaired = repair_offsets<THREADS>(p.batch, flags, scan_storage);
    if (flags.out_of_bounds) {
        p.report.record_offsets<THREADS>(p.batch, repaired);
    }
    for_each_lookup<THREADS, 1, false>(repaired, [&](const Lookup& lookup) {
        if (lookup.out_of_bounds) {
            p.report.record(lookup.feature, lookup.position, lookup.index,
                            repaired.features[lookup.feature].table.rows);
        }
        u32 first = lookup.position - lane_id();
        if (p.by_words) {
            copy_warps_rows<u32>(p, first, p.address(lookup));
        } else {
            copy_warps_rows<u8>(p, first, p.address(lookup));
        }
    });
}
