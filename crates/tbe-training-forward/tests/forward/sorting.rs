//! The sorted lookups that a forward call saves, in batches that are large enough for a GPU to sort them by table.

use Kind::{BadOffsets, OnlyPadding, Padded, Plain, VariableBatch, WeightedMean};
use fastrand::Rng;
use fbgemm_core::{Context, DType};
use fbgemm_gpu::Stream;
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan, Pooling};
use fbgemm_tbe_training_forward::{Options, forward};
use fbgemm_testkit::{Suite, floats, integers};

/// Sizes that take no bits, one pass, two and three. The last table has no feature.
const ROWS: [usize; 7] = [3, 0, 2048, 2049, 5_000_000, 1, 9];
const FEATURES: [usize; 8] = [3, 0, 4, 2, 1, 3, 5, 0];
/// The longest bag of each feature.
const LONGEST: [usize; 8] = [50, 2, 8, 1, 2, 0, 1, 4];
const HEADER_WORDS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Plain,
    WeightedMean,
    VariableBatch,
    BadOffsets,
    Padded,
    /// Every lookup is after the last bag.
    OnlyPadding,
}

pub fn add(suite: &mut Suite) {
    suite.on_gpus("large_batches_are_sorted_as_on_the_cpu", |context| {
        let num_sms = Stream::run(context, |stream| Ok(stream.info().num_sms)).unwrap();
        for kind in [Plain, WeightedMean, VariableBatch, BadOffsets, Padded, OnlyPadding] {
            // The passes are one launch for the first, and several for the second.
            check(context, kind, 400 * num_sms);
            check(context, kind, 600 * num_sms);
        }
    });
    // The counts of a table's tiles are scanned in groups of 16. This table has two groups and part of a third.
    suite.on_gpus("a_table_of_many_tiles_is_sorted_as_on_the_cpu", |context| check(context, Plain, 11_000));
    // The groups are scanned eight at a time.
    suite.on_real_gpus("a_table_of_many_groups_is_sorted_as_on_the_cpu", |context| check(context, Plain, 150_000));
}

fn check(context: &Context, kind: Kind, bags: usize) {
    let [found, expected] = [context, &Context::cpu()].map(|context| saved(context, kind, bags));
    assert!(found == expected, "{kind:?}");
}

/// Each sorted lookup's key and, if it means a row, the start and the factor of its gradient row.
fn saved(context: &Context, kind: Kind, bags: usize) -> Vec<(i32, Option<[i32; 3]>)> {
    let mut rng = Rng::with_seed(kind as u64);
    let pooling = if kind == WeightedMean { Pooling::Mean } else { Pooling::Sum };
    let plan = ROWS.iter().fold(Plan::builder(), |plan, &rows| plan.table(rows, 1));
    let mode = if matches!(kind, Padded | OnlyPadding) { BoundsCheck::None } else { BoundsCheck::Ignore };
    let plan = plan.features(FEATURES).pooling(pooling).bounds_check(mode).build().unwrap();
    let mut indices = Vec::new();
    let mut offsets = vec![0];
    for (table, longest) in FEATURES.into_iter().zip(LONGEST) {
        for bag in 0..bags {
            let length = if bag == 7 { 20 * longest } else { rng.usize(..=longest) };
            let rows = ROWS[table] as i64;
            indices.extend((0..length).map(|_| [-1, rows, rows - 1, rng.i64(0..=rows)][rng.usize(..9).min(3)]));
            offsets.push(indices.len() as i64);
        }
    }
    if kind == BadOffsets {
        offsets[0] = 5;
        offsets[bags] = 0;
        offsets[3 * bags - 9] += 99;
    }
    if kind == Padded {
        indices.extend([1; 999]);
    }
    if kind == OnlyPadding {
        offsets.fill(0);
    }
    let lookups = indices.len();
    let weights: Vec<_> = (0..lookups).map(|_| rng.f64()).collect();
    let weights = floats(context, DType::F32, &weights);
    let dtype = if kind == VariableBatch { DType::I32 } else { DType::I64 };
    let indices = integers(context, dtype, &indices);
    let offsets = integers(context, dtype, &offsets);
    let sizes: Vec<_> = (0..FEATURES.len()).flat_map(|feature| [9 * feature, bags - 9 * feature]).collect();
    let batch = match kind {
        WeightedMean | Padded => Batch::new(&indices, &offsets).with_weights(&weights),
        VariableBatch => Batch::new(&indices, &offsets).with_batch_sizes(&sizes),
        _ => Batch::new(&indices, &offsets),
    };
    let tables = context.zeros(DType::F32, &[plan.elements()]).unwrap();
    let (_, saved) = forward(context, &plan, &tables, &batch, Options::new()).unwrap();

    let words = context.to_vec::<i32>(&saved.into_tensor(context).unwrap()).unwrap();
    let (gradient_rows, pairs) = words[HEADER_WORDS..].split_at(words.len() - HEADER_WORDS - 2 * lookups);
    let (keys, positions) = pairs.split_at(lookups);
    let gradient_row = |position: i32| gradient_rows[4 * position as usize..][..3].try_into().unwrap();
    let lookup = |(&key, &position)| (key, (key != plan.rows() as i32).then(|| gradient_row(position)));
    keys.iter().zip(positions).map(lookup).collect()
}
