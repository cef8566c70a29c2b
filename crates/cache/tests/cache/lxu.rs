//! FBGEMM's operators on its own layout.

use fbgemm_cache::internal::lxu::{self, Features, Replacement, Reset, Split, Tables};
use fbgemm_core::{Context, DType, ErrorKind, Tensor, View};
use fbgemm_segments::Operator;
use fbgemm_testkit::{Suite, assert_error, floats, integers, to_f64};

fn operator(context: &Context) -> Operator<'_> {
    Operator { context, name: "tested" }
}

fn shaped(context: &Context, tensor: Tensor, shape: &[usize]) -> Tensor {
    context.copy(tensor.view().reshape(shape).unwrap()).unwrap()
}

/// Tables of 5 rows of 2 and 4 rows of 3, behind two sets of two lines.
struct Fixture {
    lists: [Tensor; 4],
    weights: Tensor,
    tags: Tensor,
    lines: Tensor,
}

impl Fixture {
    fn new(context: &Context) -> Self {
        let lists = [
            integers(context, DType::I64, &[0, 5, 9]),
            integers(context, DType::I32, &[0, 0, 0, 0, 0, 1, 1, 1, 1]),
            integers(context, DType::I64, &[0, 10]),
            integers(context, DType::I32, &[0, 2, 5]),
        ];
        let weights = floats(context, DType::F32, &(0..22).map(f64::from).collect::<Vec<_>>());
        let tags = shaped(context, integers(context, DType::I64, &[-1; 4]), &[2, 2]);
        Self { lists, weights, tags, lines: context.zeros(DType::F32, &[4, 3]).unwrap() }
    }

    fn tables(&mut self) -> Tables<'_> {
        let [first_keys, feature_of_key, starts, columns] = self.lists.each_ref().map(Tensor::view);
        let [weights, tags, lines] = [&mut self.weights, &mut self.tags, &mut self.lines].map(Tensor::view_mut);
        Tables { weights, first_keys, feature_of_key, starts, columns, quantized: None, tags, lines }
    }
}

/// The keys lie up to `spread` below the largest, which a fifth of them are.
fn check_unique(context: &Context, dtype: DType, count: usize, largest: i64, spread: i64) {
    let mut rng = fastrand::Rng::with_seed(0);
    let keys: Vec<_> = (0..count).map(|_| largest - rng.i64(-spread / 4..=spread).max(0)).collect();
    let mut order: Vec<_> = (0..count).collect();
    order.sort_by_key(|&at| keys[at]);
    let runs: Vec<_> = order.chunk_by(|&a, &b| keys[a] == keys[b]).collect();
    let padded = |of: &dyn Fn(&[usize]) -> f64| -> Vec<f64> {
        (0..count).map(|i| runs.get(i).map_or(0.0, |run| of(run))).collect()
    };
    let given = integers(context, dtype, &keys);
    let read = |list: Option<Tensor>| list.map(|list| to_f64(context, &list));
    for (counts, has_order) in [(true, true), (true, false), (false, false)] {
        let wanted = lxu::Wanted { counts, order: has_order };
        let found = lxu::unique(&operator(context), given.view(), largest as usize, wanted).unwrap();
        let case = format!("{count} keys up to {largest}, {counts}, {has_order}");
        assert_eq!(to_f64(context, &found.length), [runs.len() as f64], "{case}");
        assert!(to_f64(context, &found.keys) == padded(&|run| keys[run[0]] as f64), "{case}");
        assert!(read(found.counts) == counts.then(|| padded(&|run| run.len() as f64)), "{case}");
        assert!(read(found.order) == has_order.then(|| order.iter().map(|&at| at as f64).collect()), "{case}");
    }
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("unique_matches_a_sort", |context| {
        check_unique(context, DType::I32, 5000, 700, 700);
        check_unique(context, DType::I64, 2100, 9000, 9000);
        check_unique(context, DType::I32, 5000, 1 << 30, 700);
        check_unique(context, DType::I64, 300, 1 << 40, 700);
        check_unique(context, DType::I64, 2049, 1 << 40, 700);
        check_unique(context, DType::I32, 2048, 900, 900);
        check_unique(context, DType::I64, 1, 0, 0);
        check_unique(context, DType::I64, 0, 5, 5);
        for (count, order) in [(2, false), (3000, false), (3000, true)] {
            let keys =
                integers(context, DType::I64, &(0..count).map(|at| if at == 1 { 6 } else { 1 }).collect::<Vec<_>>());
            let beyond = lxu::unique(&operator(context), keys.view(), 5, lxu::Wanted { counts: true, order });
            assert_error(beyond, ErrorKind::OutOfBounds, &["`linear_indices[1]`", "is 6"]);
        }
    });
    // Only then does a block take several tiles.
    suite.on_real_gpus("unique_handles_millions", |context| {
        check_unique(context, DType::I64, 1_500_000, 3_000_000, 3_000_000);
        check_unique(context, DType::I64, 5_000_000, 1 << 27, 1 << 27);
    });

    suite.on_gpus("rows_are_cached_found_unlocked_and_flushed", |context| {
        let op = operator(context);
        let mut fixture = Fixture::new(context);
        let [indices, offsets] = [&[3, -1, 3, 2][..], &[0, 3, 4]].map(|list| integers(context, DType::I32, list));
        let features = Features::Bags { offsets: offsets.view(), first_bags: None, base: 0 };
        let keys = lxu::linearize(&op, fixture.lists[0].view(), indices.view(), features).unwrap();
        assert_eq!(to_f64(context, &keys), [3.0, 9.0, 3.0, 7.0]);

        let [mut times, mut pins, mut stats] = [(DType::I64, 4), (DType::I32, 4), (DType::I32, 6)]
            .map(|(dtype, len)| context.zeros(dtype, &[len]).unwrap());
        let lru = Replacement::Lru { times: times.view_mut(), now: 1, pins: Some(pins.view_mut()) };
        lxu::populate(&op, fixture.tables(), 9, keys.view(), lru, Some(stats.view_mut())).unwrap();
        assert_eq!(to_f64(context, &stats), [1.0, 4.0, 2.0, 2.0, 0.0, 0.0]);
        let mut found = context.zeros(DType::I32, &[4]).unwrap();
        lxu::lookup(&op, keys.view(), None, fixture.tags.view(), 9, None, found.view_mut()).unwrap();
        let lines = context.to_vec::<i32>(&found).unwrap();
        let rows = to_f64(context, &fixture.lines);
        assert_eq!((lines[1], lines[2]), (-1, lines[0]));
        assert_eq!(lines[3] as u64 / 2, lxu::set_of(7, 2.try_into().unwrap()));
        assert_eq!(rows[lines[0] as usize * 3..][..2], [6.0, 7.0]);
        assert_eq!(rows[lines[3] as usize * 3..][..3], [16.0, 17.0, 18.0]);
        assert_eq!(to_f64(context, &pins).iter().sum::<f64>(), 2.0);
        lxu::unlock(&op, pins.view_mut(), found.view()).unwrap();
        assert_eq!(to_f64(context, &pins), [0.0; 4]);

        let mut older = integers(context, DType::I32, &[-1, -1, 9, -1]);
        let used = integers(context, DType::I32, &[3]);
        lxu::merge_locations(&op, older.view_mut(), found.view(), Some(used.view())).unwrap();
        assert_eq!(context.to_vec::<i32>(&older).unwrap(), [lines[0], -1, 9, -1]);

        context.copy_into(&[-1.0f32; 12], &mut fixture.lines).unwrap();
        lxu::flush(&op, fixture.tables()).unwrap();
        let expected = (0..22).map(|at| if matches!(at, 6 | 7 | 16..19) { -1.0 } else { f64::from(at) });
        assert_eq!(to_f64(context, &fixture.weights), expected.collect::<Vec<_>>());
    });

    suite.on_gpus("a_description_that_lies_touches_nothing_else", |context| {
        let op = operator(context);
        let keys = integers(context, DType::I64, &[0, 4, 8, -7, 1 << 40]);
        for (list, values) in [(0, &[-9, 1 << 50, 9][..]), (1, &[7; 9]), (2, &[21, -4]), (3, &[0, 900, -5])] {
            let mut fixture = Fixture::new(context);
            let mut uses = context.zeros(DType::I64, &[9]).unwrap();
            fixture.lists[list] = integers(context, fixture.lists[list].dtype(), values);
            lxu::populate(&op, fixture.tables(), 9, keys.view(), Replacement::Lfu(uses.view_mut()), None).unwrap();
            lxu::flush(&op, fixture.tables()).unwrap();
            assert_eq!(to_f64(context, &fixture.weights), (0..22).map(f64::from).collect::<Vec<_>>());
        }
    });

    suite.on_devices("pruned_rows_become_zero", |context| {
        let run = |rows: &[i64]| {
            let mut buffers =
                [&[1.0; 10][..], &[1.0; 12], &[1.0; 9], &[]].map(|values| floats(context, DType::F32, values));
            let lists = [&[0, 1][..], &[0, 0], &[0, 5], &[0, 2, 5], rows, &[0, 1, 3], &[1, 0]];
            let lists = lists.map(|list| integers(context, DType::I64, list));
            let [mixed, zeros, starts, columns, rows, row_offsets, backwards]: [View<'_>; 7] =
                lists.each_ref().map(Tensor::view);
            let [device, host, momentum, none] = buffers.each_mut().map(Tensor::view_mut);
            let weights = Split { device, host, placements: mixed, starts: zeros };
            let momentum = Split { device: momentum, host: none, placements: zeros, starts };
            let reset = Reset {
                weights,
                momentum,
                columns,
                rows,
                row_offsets,
                features: backwards,
                buffers: mixed,
                cache: None,
            };
            let zeroed = |tensor| {
                (0..).zip(to_f64(context, tensor)).filter(|(_, value)| *value == 0.0).map(|(at, _)| at).collect()
            };
            lxu::reset_rows(&operator(context), reset).map(|()| buffers.iter().map(zeroed).collect::<Vec<Vec<i32>>>())
        };
        assert_eq!(run(&[3, 0, 4]).unwrap(), [&[0, 1, 8, 9][..], &[9, 10, 11], &[0, 4, 8], &[]]);
        assert_error(run(&[4, 0, 4]), ErrorKind::OutOfBounds, &["`pruned_indices[0]`", "is 4"]);
    });
}
