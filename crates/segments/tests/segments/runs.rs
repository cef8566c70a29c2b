//! The CPU's sort, and the runs of sorted keys on either kind of device.

use crate::{list, operator, read};
use fbgemm_core::Context;
use fbgemm_core::DType::{I32, I64};
use fbgemm_core::internal::sort::sort_keys;
use fbgemm_gpu::Stream;
use fbgemm_segments::{SortedKeys, rank_runs};
use fbgemm_testkit::Suite;

pub fn add(suite: &mut Suite) {
    suite.once("cpu_sort_is_stable", sort_is_stable);
    // One tile, a few, and enough for the look-back.
    suite.on_gpus("run_ranks_match_reference", |context| ranks_match(context, &[0, 1, 2049, 8200]));
}

fn sort_is_stable() {
    let context = Context::cpu();
    let mut random = fastrand::Rng::with_seed(2);
    for (count, largest) in [(0, 0), (5, 0), (300, 255), (300, 256), (40_000, 1 << 20), (999, 1 << 32), (999, u64::MAX)]
    {
        let choices: Vec<_> = (0..count / 3).map(|_| random.u64(0..=largest)).chain([largest]).collect();
        let keys: Vec<_> = (0..count).map(|_| choices[random.usize(..choices.len())]).collect();
        let mut expected: Vec<_> = keys.iter().copied().zip(0u32..).collect();
        expected.sort_unstable();
        let sorted = sort_keys(&context, "keys", &keys).unwrap();
        let lengths = expected.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len);
        assert!(sorted.runs(0..count).map(|run| run.len()).eq(lengths), "{count} keys up to {largest}");
        assert!(sorted.keys.into_iter().zip(sorted.positions).eq(expected), "{count} keys up to {largest}");
    }
}

fn ranks_match(context: &Context, counts: &[usize]) {
    let op = &operator(context);
    let mut random = fastrand::Rng::with_seed(3);
    for &count in counts {
        // Wide keys differ only in their upper half.
        for (dtype, shift, limit) in [(I32, 0, None), (I32, 0, Some(0)), (I64, 32, Some(600 << 32))] {
            let mut values: Vec<_> = (0..count).map(|_| random.i64(0..1000) << shift).collect();
            values.sort_unstable();
            let mut expected = vec![0];
            for (at, &key) in values.iter().enumerate() {
                let starts = limit.is_none_or(|limit| key < limit) && (at == 0 || values[at - 1] != key);
                expected.push(expected[at] + i64::from(starts));
            }
            let values = list(op, "keys", dtype, &values);
            let keys = SortedKeys::new(values.view().as_ptr(), count, dtype == I64);
            let keys = limit.map_or(keys, |limit| keys.below(limit as u64));
            // SAFETY: the keys are those of a live list on the context's device.
            let ranks = Stream::run(op, |stream| unsafe { rank_runs(op, stream, keys) }).unwrap();
            assert_eq!(read(op, &ranks), expected, "{count} keys of {dtype} below {limit:?}");
        }
    }
}
