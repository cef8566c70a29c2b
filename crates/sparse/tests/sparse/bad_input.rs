//! Bad data gets the same error on every device, and no kernel leaves its tensors.

use crate::tensor;
use fbgemm_core::DType::{F32, I64};
use fbgemm_core::{Context, ErrorKind, Result};
use fbgemm_sparse::internal::{Origin, Take};
use fbgemm_sparse::{self as sparse, Bags, Bucketing, PackedTable, Requests, RowOrder, UnaryLookups};
use fbgemm_testkit::Suite;

pub fn add(suite: &mut Suite) {
    suite.on_devices("bad_sums_and_permutations_are_named", sums_and_permutations);
    suite.on_devices("bad_buckets_are_named", buckets);
    suite.on_devices("bad_lookups_and_requests_are_named", lookups_and_requests);
}

#[track_caller]
fn fails<T>(result: Result<T>, message: &str) {
    let Err(error) = result else { panic!("no error, where `{message}` was due") };
    assert!(matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::OutOfBounds), "{error}");
    assert!(error.to_string().contains(message), "`{message}` is not in: {error}");
}

fn sums_and_permutations(context: &Context) {
    let list = |values: &[i64]| tensor(context, I64, values);
    let zeros = |len| context.zeros(F32, &[len]).unwrap();
    let sum = |offsets: &[i64], scale| sparse::segment_sum(context, &zeros(4), &list(offsets), scale);
    fails(sum(&[0, 2, 1 << 28], 1), "segment_sum_csr: `csr_seg[2]` must be at most 4, but is 268435456");
    fails(sum(&[0, 3, 1, 4], 1), "`csr_seg[2]` must be at least 3, but is 1");
    fails(sum(&[0, 3], 2), "`csr_seg[1]` must be at most 2, but is 3");
    fails(sum(&[], 1), "`csr_seg` must be at least one element long");
    fails(sparse::offsets_range(context, &list(&[0, 6]), 5), "offsets_range: `offsets[1]` must be at most 5, but is 6");
    fails(sparse::offsets_range(context, &list(&[1, 2]), 5), "`offsets[0]` must be 0, but is 1");
    fails(
        sparse::lengths_range(context, &list(&[2, -1]), None),
        "lengths_range: `lengths[1]` must be at least 0, but is -1",
    );
    fails(sparse::lengths_range(context, &list(&[2, 1]), Some(8)), "`shape` must be 3");

    for run in [1, 2] {
        let permute = |order: &[i64], lengths: &[i64], values, weights, total| {
            let lengths = list(lengths);
            let values = zeros(values);
            let weights = zeros(weights);
            sparse::permute(
                context,
                Bags::new(&lengths, &values).with_weights(weights.view()),
                &list(order),
                run,
                total,
            )
        };
        fails(
            permute(&[1, 0], &[3, -1, 1, 1], 5, 5, None),
            "D_sparse_data: `lengths[1]` must be at least 0, but is -1",
        );
        fails(
            permute(&[1, 0], &[25_000; 4], 100_000, 100_000, Some(2)),
            "0000, the total length of the segments, but is 2",
        );
        fails(permute(&[1, 1 << 28], &[1; 4], 4, 4, None), "`permute[1]` must be at least 0 and below");
        fails(permute(&[1, 0], &[1; 4], 4, 1, None), "`weights` must be 4 rows long");
        fails(permute(&[1, 0], &[2; 4], 4, 4, None), "the sum of `lengths` must be at most 4, but is 8");
    }
    fails(
        sparse::invert_permutation(context, &list(&[3, 0, 1])),
        "invert_permute: `permute[0]` must be at least 0 and below 3, but is 3",
    );
    fails(
        sparse::invert_permutation(context, &list(&[1, 0, 1])),
        "must be distinct from every other element, but is 1",
    );
    let repeated: Vec<_> = (1..3000).chain([7]).collect();
    fails(sparse::invert_permutation(context, &list(&repeated)), "must be distinct from every other element, but is 7");
    let reversed = list(&(0..3000).rev().collect::<Vec<_>>());
    let inverse = sparse::invert_permutation(context, &reversed).expect("a bad call leaves nothing behind");
    assert_eq!(context.to_vec::<i64>(&inverse).unwrap(), context.to_vec::<i64>(&reversed).unwrap());
    fails(
        sparse::expand_permutation(context, &list(&[0]), &list(&[0, 2]), &list(&[0, 3]), 3),
        "`input_offset[1]` must be at least 3",
    );
}

fn buckets(context: &Context) {
    let list = |values: &[i64]| tensor(context, I64, values);
    let ids = list(&[5, 4, 17, 1]);
    let sizes = list(&[3, 4]);
    let odd = list(&[4, 3]);
    let negative = list(&[2, -2]);
    let how = Bucketing::in_blocks(2, &sizes);
    let short = list(&[1, 0]);
    let split = |lengths: &[i64], how: Bucketing<'_>| sparse::bucketize(context, Bags::new(&list(lengths), &ids), &how);
    fails(
        split(&[2, 2], Bucketing::in_blocks(0, &sizes)),
        "block_bucketize_sparse_features: `my_size` must be at least 1",
    );
    fails(split(&[2, -1], how), "`lengths[1]` must be at least 0, but is -1");
    fails(split(&[2, 3], how), "the sum of `lengths` must be at most 4, but is 5");
    fails(split(&[2, 1], how), "`len(indices)` must be 3");
    fails(split(&[2, 1, 1], how), "bags of `lengths` do not divide among the 2 features");
    fails(split(&[2, 2], Bucketing::in_blocks(2, &negative)), "`block_sizes[1]` must be at least 0, but is -2");
    let mut blocks = how;
    let mut batches = how;
    let mut borders = how;
    let falling = [sizes.view(), odd.view()];
    (blocks.blocks, batches.batch_sizes, borders.borders) = (Some(odd.view()), Some(short.view()), Some(&falling[..]));
    fails(split(&[2, 2], blocks), "`total_num_blocks[1]` must be a multiple of 2, but is 3");
    fails(split(&[2, 2], batches), "`len(lengths)` must be 1");
    fails(split(&[2, 2], borders), "`block_bucketize_pos[1]` must be at least 4, but is 3");
    let permutation =
        |split: &[i64], mapping: &[i64]| sparse::bucket_permutation(context, &list(&[2]), &list(split), &list(mapping));
    fails(permutation(&[1, 1], &[0, 2]), "`bucket_mapping[1]` must be at least 0 and below 2, but is 2");
    fails(permutation(&[1, 3], &[0, 1]), "`bucketized_lengths[1]` must be 1, but is 3");
}

fn lookups_and_requests(context: &Context) {
    let list = |values: &[i64]| tensor(context, I64, values);
    let values = context.zeros(F32, &[1, 6]).unwrap();
    let packed = |indices: &[i64], rows| {
        let tables = [PackedTable::new(2, 2, 1), PackedTable::new(rows, 1, 1)];
        sparse::select_packed_rows(context, &values, &list(indices), &tables, RowOrder::ByTable)
    };
    fails(packed(&[2, 0], 2), "batch_index_select_dim0: `indices[0]` must be at least 0 and below 2, but is 2");
    fails(packed(&[0, 0], 3), "`inputs` must be 7 elements long");
    fails(packed(&[0], 2), "`indices` must be 2 elements long");

    let gradient = context.zeros(F32, &[1, 1, 2]).unwrap();
    for (tables, offsets, indices, message) in [
        ([0, 2, 6], [0, 1, 2], [2, 0], "`indices[0]` must be at least 0 and below 2, but is 2"),
        ([0, 2, 7], [0, 1, 2], [0, 0], "`table_offsets[2]` must be at most 6, but is 7"),
        ([0, 2, 6], [0, -1, 2], [0, 0], "`offsets[1]` must be at least 0, but is -1"),
        ([0, 2, 6], [0, 1, 3], [0, 0], "`offsets[2]` must be at most 2, but is 3"),
        ([0, 2, 6], [1, 1, 2], [0, 0], "`offsets[0]` must be at most 0, but is 1"),
    ] {
        let lists = [list(&tables), list(&offsets), list(&indices)];
        let lookups = UnaryLookups::new(&lists[0], &lists[1], &lists[2]);
        fails(sparse::unary_embeddings(context, &values, &lookups), message);
        fails(sparse::unary_embeddings_backward(context, &gradient, &lookups, 6), message);
    }

    let lengths =
        |starts: &[i64], ads| sparse::reorder_ad_lengths(context, &values, &Requests::new(&list(starts), ads));
    fails(lengths(&[0, 1, 2], 3), "reorder_batched_ad_lengths: `batch_offsets[2]` must be 3, but is 2");
    fails(lengths(&[0, 4], 4), "`cat_ad_lengths` describes 6 bags, which is no multiple of 4 per feature");
    let starts = list(&[0, 1]);
    let ids = list(&[1, 2]);
    let bounds = list(&[0, 3]);
    let reordered =
        sparse::reorder_ad_values(context, &[ids.view()], &bounds, &bounds, &Requests::new(&starts, 1), Some(3));
    fails(reordered, "`cat_ad_indices` must be at least 3 rows long, but is 2 rows long");
    let two_ads = list(&[0, 2]);
    let reordered = |from: &[i64], to: &[i64]| {
        sparse::reorder_ad_values(context, &[ids.view()], &list(from), &list(to), &Requests::new(&two_ads, 2), Some(2))
    };
    fails(reordered(&[0, 1, 1], &[0, 1, 2]), "`cat_ad_offsets[2]` must be at least 2, but is 1");
    fails(reordered(&[0, 1, 2], &[0, 1, -2]), "`reordered_cat_ad_offsets[2]` must be at least 0, but is -2");

    let transpose = |indices: &[i64], offsets: &[i64], room| {
        sparse::internal::transpose_lookups(
            context,
            &list(&[2, 8]),
            3,
            &list(indices),
            &list(offsets),
            Origin::Position,
            room,
        )
    };
    fails(transpose(&[1, 6], &[0, 2], None), "transpose_embedding_input: `indices[1]` must be at most 5, but is 6");
    fails(transpose(&[1, 2], &[0, 3, 2], None), "`offsets[1]` must be at most 2, but is 3");
    fails(transpose(&[1, 2], &[0, 2], Some(1)), "must be at most 1, but is 2");

    let row = list(&[5, 1, 1, 1]);
    let first =
        |count| sparse::internal::first_of_rows(context, row.view().reshape(&[1, 4]).unwrap(), Take::Each(count), true);
    fails(first(3), "must be at least 3, but is 2");
    fails(first(5), "bottom_k_per_row: `k` must be at most the 4 of a row, but is 5");
    fails(sparse::zipf(context, 1.0, 3, 0), "`a` must be above 1, but is 1");
}
