//! Rows chosen by index, unary embeddings, grouped linear layers, and lookups sorted by row.

use crate::{draw, offsets, read, spans, tensor};
use fbgemm_core::Context;
use fbgemm_core::DType::{BF16, F16, F32, F64, I32, I64};
use fbgemm_sparse::internal::Origin;
use fbgemm_sparse::{self as sparse, PackedTable, RowOrder, UnaryLookups};
use fbgemm_testkit::Suite;

pub fn add(suite: &mut Suite) {
    suite.on_devices("packed_rows_match_reference", packed_rows);
    suite.on_devices("groups_of_rows_match_reference", |context| {
        let tables = [(F32, &[1, 2, 3, 4][..], 2), (F16, &[5, 6, 7], 1)]
            .map(|(dtype, values, width)| (tensor(context, dtype, values), width));
        let indices = [tensor(context, I32, &[1, 1, 0]), tensor(context, I64, &[2, 2])];
        let views =
            tables.each_ref().map(|(table, width)| table.view().reshape(&[table.shape()[0] / width, *width]).unwrap());
        let chosen = sparse::select_rows(context, &[0, 1].map(|at| (views[at], indices[at].view()))).unwrap();
        assert_eq!([read(context, &chosen[0]), read(context, &chosen[1])], [vec![3, 4, 3, 4, 1, 2], vec![7, 7]]);
        let sums =
            sparse::select_rows_backward(context, &[0, 1].map(|at| (chosen[at].view(), indices[at].view(), 2 + at)))
                .unwrap();
        assert_eq!([read(context, &sums[0]), read(context, &sums[1])], [vec![1, 2, 6, 8], vec![0, 0, 14]]);
    });
    suite.on_devices("transposed_lookups_match_reference", transposed);
    suite.on_devices("grouped_layers_match_reference", layers);
    suite.on_devices("unary_embeddings_match_reference", unary);
}

fn packed_rows(context: &Context) {
    let mut random = fastrand::Rng::with_seed(7);
    for (order, dtype, count) in
        [(RowOrder::ByTable, F32, 34), (RowOrder::ByIndex, F16, 4), (RowOrder::ByTable, F32, 0)]
    {
        let indices_of = |table: usize| if order == RowOrder::ByIndex { 150 } else { table % 5 };
        let tables: Vec<_> = (0..count)
            .map(|table| PackedTable::new(1 + table % 3, [4, 1, 0, 8][table % 4], indices_of(table)))
            .collect();
        // Each chosen element's position among its table's indices, and its place in the values.
        let mut indices = Vec::new();
        let mut cells = Vec::new();
        let mut size = 0;
        for table in &tables {
            for (position, row) in draw(&mut random, table.indices, 0..table.rows as i64).into_iter().enumerate() {
                indices.push(row);
                cells.extend((0..table.width).map(|column| (position, size + row as usize * table.width + column)));
            }
            size += table.rows * table.width;
        }
        if order == RowOrder::ByIndex {
            cells.sort_by_key(|cell| cell.0);
        }
        let values = draw(&mut random, size, -9..10);
        let indices = tensor(context, I64, &indices);
        let chosen =
            sparse::select_packed_rows(context, &tensor(context, dtype, &values), &indices, &tables, order).unwrap();
        assert!(read(context, &chosen).into_iter().eq(cells.iter().map(|cell| values[cell.1])));
        let terms = draw(&mut random, cells.len(), -9..10);
        let mut expected = vec![0; size];
        cells.iter().zip(&terms).for_each(|(cell, term)| expected[cell.1] += term);
        let sums =
            sparse::select_packed_rows_backward(context, &tensor(context, dtype, &terms), &indices, &tables, order);
        assert_eq!(read(context, &sums.unwrap()), expected);
    }
}

fn unary(context: &Context) {
    let mut random = fastrand::Rng::with_seed(8);
    let sizes = [3, 1, 9];
    let tasks = 2;
    let rows = 13;
    for (dtype, samples) in [(F32, 100), (F64, 7), (F16, 0)] {
        let lengths = draw(&mut random, 3 * samples, 0..7);
        let starts = offsets(&sizes);
        let weights = draw(&mut random, tasks * rows, -9..10);
        let terms = draw(&mut random, tasks * samples * 3, -9..10);
        let mut indices = Vec::new();
        let mut sums = vec![0; terms.len()];
        let mut gradient = vec![0; weights.len()];
        for (bag, span) in spans(&lengths).into_iter().enumerate() {
            let table = bag / samples;
            let sample = bag % samples;
            for index in draw(&mut random, span.len(), 0..sizes[table]) {
                indices.push(index);
                for task in 0..tasks {
                    let sum = (task * samples + sample) * 3 + table;
                    let weight = task * rows + (starts[table] + index) as usize;
                    sums[sum] += weights[weight];
                    gradient[weight] += terms[sum];
                }
            }
        }
        let lists =
            [tensor(context, I32, &starts), tensor(context, I64, &offsets(&lengths)), tensor(context, I32, &indices)];
        let lookups = UnaryLookups::new(&lists[0], &lists[1], &lists[2]);
        let weights = tensor(context, dtype, &weights);
        let terms = tensor(context, dtype, &terms);
        let found =
            sparse::unary_embeddings(context, weights.view().reshape(&[tasks, rows, 1]).unwrap(), &lookups).unwrap();
        assert_eq!((found.shape(), read(context, &found)), (&[tasks, samples, 3][..], sums));
        let found =
            sparse::unary_embeddings_backward(context, terms.view().reshape(found.shape()).unwrap(), &lookups, rows);
        assert_eq!(read(context, &found.unwrap()), gradient);
    }
}

fn transposed(context: &Context) {
    let mut random = fastrand::Rng::with_seed(11);
    let map = tensor(context, I32, &(0..60).map(|bag| ((bag / 30) << 5) | (bag % 30)).collect::<Vec<_>>());
    let origins = [
        Origin::Bag { bits: 5 },
        Origin::MappedBag { bits: 5, map: map.view() },
        Origin::Position,
        Origin::PositionInBag,
    ];
    for (origin, (dtype, bits, longest)) in
        origins.into_iter().cycle().zip([(I64, 34, 9), (I32, 8, 9), (I64, 8, 9), (I32, 8, 9), (I32, 8, 0)])
    {
        let lengths = draw(&mut random, 60, 0..longest + 1);
        let first_rows = [1 << (bits - 1), 0, 0];
        let indices = draw(&mut random, lengths.iter().sum::<i64>() as usize, 0..99);
        let mut pairs = Vec::new();
        for (bag, span) in (0..).zip(spans(&lengths)) {
            pairs.extend(span.enumerate().map(|(position, at)| {
                let label = match origin {
                    Origin::Position => 2 * at as i64 + bag / 30,
                    Origin::PositionInBag => 2 * position as i64 + bag / 30,
                    _ => ((bag / 30) << 5) | (bag % 30),
                };
                (first_rows[bag as usize / 30] + indices[at], label)
            }));
        }
        let lists = [
            tensor(context, I64, &first_rows),
            tensor(context, dtype, &indices),
            tensor(context, I32, &offsets(&lengths)),
        ];
        let found =
            sparse::internal::transpose_lookups(context, &lists[0], bits, &lists[1], &lists[2], origin, None).unwrap();
        assert!(read(context, &found.rows).into_iter().eq(pairs.iter().map(|pair| pair.0)));
        pairs.sort_by_key(|pair| pair.0);
        assert!(
            read(context, &found.sorted_rows).into_iter().zip(read(context, &found.origins)).eq(pairs.iter().copied())
        );
        let mut runs: Vec<_> = pairs.chunk_by(|a, b| a.0 == b.0).map(|run| (run[0].0, run.len() as i64)).collect();
        assert_eq!(read(context, &found.runs), [runs.len() as i64]);
        runs.resize(pairs.len(), (0, 0));
        let (rows, counts): (Vec<_>, Vec<_>) = runs.into_iter().unzip();
        assert_eq!(
            [&found.run_offsets, &found.run_lengths, &found.distinct_rows].map(|list| read(context, list)),
            [offsets(&counts), counts, rows]
        );
    }
}

fn layers(context: &Context) {
    let mut random = fastrand::Rng::with_seed(12);
    for (dtype, samples, groups, terms, columns) in
        [(F32, 260, 1, 19, 3), (F16, 5, 2, 72, 72), (BF16, 33, 2, 7, 5), (F32, 2, 2, 0, 2), (F16, 0, 1, 1, 1)]
    {
        let shapes = [&[samples, groups, terms][..], &[groups, terms, columns], &[groups, columns]];
        let [input, weights, bias] = shapes.map(|shape| draw(&mut random, shape.iter().product(), -3..4));
        let expected = (0..samples * groups * columns).map(|at| {
            let row = at / columns;
            let group = at / columns % groups;
            let column = at % columns;
            let products =
                (0..terms).map(|term| input[row * terms + term] * weights[(group * terms + term) * columns + column]);
            bias[group * columns + column] + products.sum::<i64>()
        });
        let lists = [&input, &weights, &bias].map(|values| tensor(context, dtype, values));
        let [a, b, c] = [0, 1, 2].map(|at| lists[at].view().reshape(shapes[at]).unwrap());
        assert!(
            read(context, &sparse::grouped_linear(context, a, b, c).unwrap()).into_iter().eq(expected),
            "{dtype}, {samples}"
        );
    }
}
