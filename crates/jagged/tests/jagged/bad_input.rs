//! Bad values give an error that names the operator, the argument and the value, and no kernel leaves its tensors.

use crate::inputs::Data;
use fbgemm_core::{Context, DType, ErrorKind, Result, Tensor, View};
use fbgemm_jagged::internal::{select_by_ends, table_bounds};
use fbgemm_jagged::*;
use fbgemm_testkit::{Suite, assert_error};

type Operator<'a> = (&'a str, &'a dyn Fn(View<'_>) -> Result<Tensor>);

fn ones(context: &Context, shape: &[usize]) -> Data {
    Data::of(context, DType::F16, shape, vec![1.0; shape.iter().product()])
}

fn offsets(context: &Context) {
    let [x, y, v, w] = [&[4, 8][..], &[3, 2, 8], &[3, 2], &[3, 8, 8]].map(|shape| ones(context, shape));
    let x = x.view();
    let y = y.view();
    let v = v.view();
    let w = w.view();
    let outer = context.copy(&[0, 3]).unwrap();
    let operators: [Operator<'_>; 10] = [
        ("jagged_to_padded_dense: `offsets", &|o| to_padded(context, x, &[o], &[2], Padding::ZERO)),
        ("jagged_to_padded_dense: `offsets", &|o| to_padded(context, x, &[outer.view(), o], &[3, 2], Padding::ZERO)),
        ("jagged_dense_elementwise_add: `x_offsets", &|o| add_to_padded(context, x, &[o], y)),
        ("add_jagged_output: `x_offsets", &|o| add_padded(context, x, &[o], &[y])),
        ("jagged_dense_elementwise_mul: `x_offsets", &|o| multiply_padded(context, x, &[o], y)),
        ("jagged_softmax: `x_offsets", &|o| softmax(context, x.reinterpret(DType::BF16)?, o, 9)),
        ("jagged_dense_bmm: `x_offsets", &|o| product(context, x, o, w, 9)),
        ("jagged_jagged_bmm: `x_offsets", &|o| transposed_product(context, x, x, o, 9)),
        ("batched_dense_vec_jagged_2d_mul: `a_offsets", &|o| vector_product(context, v, x, o)),
        ("mul_backward: `a_offsets", &|o| Ok(vector_product_backward(context, x.narrow(0, 0, 3)?, v, x, o)?.0)),
    ];
    let faults = [
        ([0, 2, 2, 6], "[3]` must be at most 4, but is 6"),
        ([0, 3, 1, 4], "[2]` must be at least 3, but is 1"),
        ([i64::MIN, 1, 2, 4], "[0]` must be at least 0, but is -9223372036854775808"),
        ([0, i64::MAX, 2, 4], "[1]` must be at most 4, but is 9223372036854775807"),
    ];
    for (values, message) in faults {
        let bad = context.copy(&values).unwrap();
        for (name, operator) in operators {
            assert_error(operator(bad.view()), ErrorKind::OutOfBounds, &[&format!("{name}{message}")]);
        }
    }
    for (name, operator) in operators {
        assert_error(
            operator(ones(context, &[4]).view()),
            ErrorKind::InvalidArgument,
            &[name, "i32 or i64, but is f16"],
        );
    }

    let falling = context.copy(&[0, 3, 1, 4]).unwrap();
    for hint in [None, Some(4), Some(2)] {
        let unpadded = from_padded(context, y, &[falling.view()], hint);
        assert_error(
            unpadded,
            ErrorKind::OutOfBounds,
            &["dense_to_jagged: `x_offsets[2]` must be at least 3, but is 1"],
        );
    }
}

fn lengths(context: &Context) {
    let x = ones(context, &[4]);
    let zeros = context.copy(&[0, 0]).unwrap();
    let mask = context.copy(&[1u8; 4]).unwrap();
    let x = x.view();
    let zeros = zeros.view();
    let offsets = context.copy(&[0, 2, 4]).unwrap();
    let operators: [Operator<'_>; 6] = [
        ("pack_segments: `lengths", &|l| pack_segments(context, x, l, 3, Padding::ZERO)),
        ("jagged_index_select: `lengths", &|l| Ok(select(context, x, l, zeros, None)?.values)),
        ("jagged_slice: `x_lengths", &|l| Ok(slice(context, x, l, Some(zeros), 3)?.values)),
        ("jagged_1d_to_truncated_values: `lengths", &|l| Ok(slice(context, x, l, None, 3)?.values)),
        ("masked_select_jagged_1d: `lengths", &|l| Ok(select_masked(context, x, l, mask.view())?.values)),
        ("dim1: `lengths", &|l| {
            let selection = KeyedSelection::new(l, offsets.view(), zeros, 2);
            Ok(select_keyed(context, x, None, &selection, None)?.values)
        }),
    ];
    let long = context.copy(&[2, 4]).unwrap();
    let negative = context.copy(&[3, -1]).unwrap();
    for (name, operator) in operators {
        let too_long = name.replace(": ", ": the sum of ") + "` must be at most 4, but is 6";
        assert_error(operator(long.view()), ErrorKind::InvalidArgument, &[&too_long]);
        assert_error(operator(negative.view()), ErrorKind::OutOfBounds, &[name, "[1]` must be at least 0, but is -1"]);
    }
    assert_error(positions(context, negative.view()), ErrorKind::OutOfBounds, &["repeat_arange: `lengths[1]`"]);
    assert_error(source_mask(context, zeros, negative.view(), 9), ErrorKind::OutOfBounds, &["`num_targets[1]`"]);
    assert_error(source_mask(context, zeros, long.view(), 5), ErrorKind::InvalidArgument, &["`output_size` must be 6"]);
}

fn indices(context: &Context) {
    let lists = [&[2, 2][..], &[0, 2, 4], &[1, 1 << 28], &[1, 0], &[2, 4], &[2, 5], &[0, 3], &[0, 1, 2]];
    let lists = lists.map(|list: &[i32]| context.copy(list).unwrap());
    let [lengths, offsets, far, swap, ends, late, start, tables] = lists.each_ref().map(Tensor::view);
    let x = ones(context, &[4]);
    let x = x.view();
    let beyond = ErrorKind::OutOfBounds;
    let argument = ErrorKind::InvalidArgument;

    let message = "`indices[1]` must be at least 0 and below 2, but is 268435456";
    assert_error(select(context, x, lengths, far, Some(4)), beyond, &["jagged_index_select", message]);
    assert_error(select_by_ends(context, x, far, ends, ends, None), beyond, &[message]);
    let keyed = |indices, samples, hint| {
        select_keyed(context, x, None, &KeyedSelection::new(lengths, offsets, indices, samples), hint)
    };
    assert_error(keyed(far, 2, None), beyond, &[message]);
    assert_error(keyed(swap, 1, None), beyond, &["`indices[0]` must be at least 0 and below 1, but is 1"]);
    assert_error(keyed(swap, 0, None), argument, &["`batch_size`", "but is 0"]);
    assert_error(keyed(swap, 2, Some(1)), argument, &["`selected_lengths_sum` must be 4", "but is 1"]);
    assert_error(select(context, x, lengths, swap, Some(9)), argument, &["`num_dense_output_rows` must be 4"]);
    assert_error(select_by_ends(context, x, swap, late, ends, None), beyond, &["`input_offsets[1]` must be at most 4"]);
    assert_error(
        select_by_ends(context, x, swap, ends, late, None),
        beyond,
        &["`output_offsets[1]` must be at most 4"],
    );
    assert_error(slice(context, x, lengths, Some(start), 1), beyond, &["`start[1]` must be at most 2, but is 3"]);
    let weights = x.narrow(0, 0, 2).unwrap();
    assert_error(sum_and_count(context, weights, far, 2), beyond, &["`reverse_indices[1]`"]);

    assert_error(unique_indices(context, offsets, tables, offsets, swap), beyond, &["`offsets[2]`", "but is 4"]);
    assert_error(unique_indices(context, offsets, start, tables, swap), beyond, &["`hash_size_offsets[1]`"]);
    assert_error(table_bounds(context, offsets, swap, 1), beyond, &["`offsets[2]`", "but is 4"]);
    assert_error(table_bounds(context, tables, swap, 0), argument, &["`batch_size`", "but is 0"]);
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("bad_offsets_are_errors", offsets);
    suite.on_devices("bad_lengths_are_errors", lengths);
    suite.on_devices("bad_indices_and_hints_are_errors", indices);
}
