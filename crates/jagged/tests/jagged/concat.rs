//! Joining two jagged tensors, and cutting one in two.

use crate::inputs::{Batch, Data, list, read, read_list};
use fastrand::Rng;
use fbgemm_core::{Context, DType, ErrorKind, Tensor};
use fbgemm_jagged::{concat, split};
use fbgemm_testkit::{Suite, assert_error};

/// `dense_side` is the one that goes without offsets.
fn compare(context: &Context, dtype: DType, segments: usize, longest: usize, width: usize, dense_side: Option<usize>) {
    let rng = &mut Rng::with_seed((segments + width) as u64);
    let batches = [0, 1].map(|side| match dense_side == Some(side) {
        true => Batch { offsets: (0..=segments as i64).map(|at| 2 * at).collect(), rows: 2 * segments },
        false => Batch::new(rng, segments, longest),
    });
    let data = batches.each_ref().map(|batch| Data::whole(context, rng, dtype, &[batch.rows, width]));
    let lists = [0, 1].map(|side| (dense_side != Some(side)).then(|| list(context, rng, &batches[side].offsets)));
    let offsets = lists.each_ref().map(|list| list.as_ref().map(Tensor::view));
    let case = format!("{dtype} {segments} {longest} {width} {dense_side:?}");

    let sums: Vec<_> = batches[0].offsets.iter().zip(&batches[1].offsets).map(|(left, right)| left + right).collect();
    let mut expected = vec![0.0; sums[0] as usize * width];
    let mut inside = data.each_ref().map(|part| vec![0.0; part.values.len()]);
    for (segment, side) in (0..2 * segments).map(|at| (at / 2, at % 2)) {
        let rows = batches[side].range(segment, usize::MAX);
        let elements = rows.start * width..rows.end * width;
        expected.extend(&data[side].values[elements.clone()]);
        inside[side][elements.clone()].copy_from_slice(&data[side].values[elements]);
    }
    expected.resize((batches[0].rows + batches[1].rows) * width, 0.0);

    let joined = concat(context, data[0].view(), offsets[0], data[1].view(), offsets[1]).unwrap();
    assert!(read(context, &joined.values) == expected, "{case}");
    assert_eq!(read_list(context, &joined.offsets), sums, "{case}");
    let parts = split(context, &joined.values, offsets[0], offsets[1], batches[0].rows).unwrap();
    assert!([read(context, &parts.left), read(context, &parts.right)] == inside, "split of {case}");
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("concat_and_split_match_reference", |context| {
        compare(context, DType::BF16, 9, 20, 64, None);
        compare(context, DType::U8, 300, 3, 3, Some(0));
        compare(context, DType::I64, 5, 200, 1, Some(1));
        compare(context, DType::F32, 1, 2, 2051, None);
        compare(context, DType::F32, 0, 3, 4, None);
        compare(context, DType::F32, 4, 3, 0, Some(0));
    });
    suite.on_hardware("concat_and_split_match_reference_on_large_inputs", |context| {
        compare(context, DType::F16, 20, 200, 256, None);
        compare(context, DType::I32, 20_000, 9, 1, Some(0));
    });
    suite.on_devices("concat_and_split_refuse_bad_offsets", |context| {
        let values = Data::of(context, DType::F32, &[4, 2], vec![1.0; 8]);
        let values = values.view();
        let good = context.copy(&[0, 1, 1, 1]).unwrap();
        for (offsets, message) in [([0, 2, 2, 6], "[3]` must be at most "), ([0, 3, 1, 3], "[2]` must be at least 3")] {
            let bad = context.copy(&offsets).unwrap();
            let joined = concat(context, values, Some(good.view()), values, Some(bad.view()));
            assert_error(joined, ErrorKind::OutOfBounds, &[&format!("concat_2D_jagged: `offsets_right{message}")]);
            let parts = split(context, values, Some(bad.view()), Some(good.view()), 3);
            assert_error(parts, ErrorKind::OutOfBounds, &[&format!("split_2D_jagged: `offsets_left{message}")]);
        }
        let unequal = concat(context, values, None, values, Some(good.view()));
        assert_error(unequal, ErrorKind::InvalidArgument, &["3 segments cannot share 4 rows"]);
        assert_error(split(context, values, Some(good.view()), None, 5), ErrorKind::InvalidArgument, &["the 4 rows"]);
    });
}
