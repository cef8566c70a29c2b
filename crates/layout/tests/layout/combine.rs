//! Joining batches.

use fastrand::Rng;
use fbgemm_core::{Context, DType, ErrorKind, Tensor, View};
use fbgemm_layout::{combine_by_lengths, combine_by_offsets};
use fbgemm_testkit::{Suite, assert_error, floats, integers, to_f64};

fn views(tensors: &[Tensor]) -> Vec<View<'_>> {
    tensors.iter().map(Tensor::view).collect()
}

fn offsets_of(lengths: &[i64]) -> Vec<i64> {
    [0].iter().chain(lengths).scan(0, |sum, length| Some(std::mem::replace(sum, *sum + length) + length)).collect()
}

fn joins(context: &Context, batches: usize, most_bags: usize, weighted: bool, padded: bool) {
    let rng = &mut Rng::with_seed(batches as u64);
    let [mut indices, mut offsets, mut lengths, mut weights] = [(); 4].map(|()| Vec::new());
    let mut closed = Vec::new();
    let mut all_ids = Vec::new();
    let mut all_lengths = Vec::new();
    let mut all_weights = Vec::new();
    for batch in 0..batches {
        let own: Vec<_> = (0..if batch == 1 { 0 } else { rng.usize(1..=most_bags) }).map(|_| rng.i64(0..4)).collect();
        let ids: Vec<_> = (0..own.iter().sum()).map(|_| rng.i32(..)).collect();
        let given: Vec<_> = ids.iter().filter(|_| weighted && batch % 2 == 0).map(|_| f64::from(rng.f32())).collect();
        closed.push(rng.bool());
        let mut list = |values: &[i64]| integers(context, if rng.bool() { DType::I32 } else { DType::I64 }, values);
        indices.push(list(&ids.iter().map(|&id| id.into()).collect::<Vec<_>>()));
        offsets.push(list(&offsets_of(&own)[..own.len() + usize::from(closed[batch])]));
        lengths.push(list(&own));
        weights.push(floats(context, DType::F32, &given));
        all_weights.extend((0..ids.len()).filter(|_| weighted).map(|at| given.get(at).copied().unwrap_or(1.0)));
        all_lengths.extend((0..if padded { most_bags } else { own.len() }).map(|at| own.get(at).copied().unwrap_or(0)));
        all_ids.extend(ids);
    }
    let indices = views(&indices);
    let weights = views(&weights);
    let size = padded.then_some(most_bags);
    let results = [
        (combine_by_offsets(context, &indices, &views(&offsets), &weights, &closed, size), offsets_of(&all_lengths)),
        (combine_by_lengths(context, &indices, &views(&lengths), &weights, size), all_lengths),
    ];
    for (found, bags) in results {
        let found = found.unwrap();
        assert_eq!(context.to_vec::<i32>(&found.indices).unwrap(), all_ids);
        assert!(context.to_vec::<i32>(&found.bags).unwrap().into_iter().map(i64::from).eq(bags));
        assert_eq!(to_f64(context, &found.weights), all_weights);
    }
}

fn refuses_bad_batches(context: &Context) {
    let upload = |values: &[i64]| [context.copy(&[0i64; 0]).unwrap(), context.copy(values).unwrap()];
    let ids = upload(&[7, 8, 9]);
    let none = upload(&[]);
    let beyond = ErrorKind::OutOfBounds;
    let with_offsets = |ids: &[Tensor], offsets: &[i64], size| {
        combine_by_offsets(context, &views(ids), &views(&upload(offsets)), &views(&none), &[false, true], size)
    };
    let faults: [(&[i64], &str); 4] = [
        (&[1, 2, 3], "tbe_input_combine: `offsets_list[1][0]` must be at most 0, but is 1"),
        (&[0, 2, 1, 3], "`offsets_list[1][2]` must be at least 2, but is 1"),
        (&[0, 1 << 40, 3], "`offsets_list[1][1]` must be at most 3"),
        (&[0, 1, 4], "`offsets_list[1][2]` must be at most 3, but is 4"),
    ];
    for (offsets, message) in faults {
        assert_error(with_offsets(&ids, offsets, None), beyond, &[message]);
    }
    let message = "`indices_list[1][0]` must be at most 2147483647, but is 2147483648";
    assert_error(with_offsets(&upload(&[1 << 31]), &[0, 1], None), beyond, &[message]);
    assert_error(
        with_offsets(&ids, &[0, 1, 3], Some(1)),
        ErrorKind::InvalidArgument,
        &["`batch_size` must be at least 2"],
    );

    let with_lengths =
        |lengths: &[i64]| combine_by_lengths(context, &views(&ids), &views(&upload(lengths)), &views(&none), None);
    assert_error(with_lengths(&[3, -1]), beyond, &["with_length: `lengths_list[1][1]` must be at least 0, but is -1"]);
    for gap in [0, 5000] {
        assert_error(
            with_lengths(&[&[2], &vec![0; gap][..], &[2]].concat()),
            ErrorKind::InvalidArgument,
            &["`lengths_list[1]` adds up to 4, but its batch has 3 indices"],
        );
    }
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("joined_batches_match_reference", |context| {
        for (batches, weighted, padded) in [(1, false, false), (5, true, false), (20, true, true), (170, true, false)] {
            joins(context, batches, 30, weighted, padded);
        }
    });
    suite
        .on_hardware("joined_batches_match_reference_on_large_inputs", |context| joins(context, 60, 3000, true, false));
    suite.on_devices("bad_batches_are_errors", refuses_bad_batches);
}
