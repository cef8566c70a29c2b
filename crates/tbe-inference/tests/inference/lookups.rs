use crate::tables::{TYPES, Tables, bytes_of};
use fbgemm_core::{Context, DType, ErrorKind, f16};
use fbgemm_tbe_inference::{Batch, BoundsCheck, Options, Plan, Pooling, RowType, Rows, lookup};
use fbgemm_testkit::tbe::{Case, FLOATS, INDICES, POOLINGS, Spec};
use fbgemm_testkit::{Suite, assert_close, assert_error, combinations, integers, spread, to_f64};

/// Whole runs of eight, with and without a word after the last piece; whole words; and any width.
const WIDTHS: [&[usize]; 3] =
    [&[128, 8, 64, 48, 1040, 16, 24], &[4, 92, 12, 36, 20, 28, 260], &[1, 7, 130, 33, 2, 15, 17]];

/// Options by number: the type, where the last is a mixture, the alignment, the widths, and those of a `Spec`.
const CHOICES: [usize; 9] = [8, 3, 3, 3, 3, 2, 2, 2, 2];

fn picked(seed: usize, picks: &[usize]) -> Tables {
    let widths = WIDTHS[picks[2]];
    let pooling = POOLINGS[picks[3]];
    let spec = Spec {
        seed: seed as u64,
        dims: if pooling == Pooling::None { vec![widths[seed % 7]; 7] } else { widths.to_vec() },
        pooling,
        output_dtype: FLOATS[picks[4]],
        weighted: picks[5] == 1,
        variable: picks[6] == 1,
        index_dtypes: [INDICES[picks[7]], INDICES[picks[8]]],
        bags: 10,
        ..Spec::default()
    };
    Tables::new(spec, TYPES.get(picks[0]..=picks[0]).unwrap_or(&TYPES), [16, 1, 6][picks[1]])
}

pub fn add(suite: &mut Suite) {
    for own in 0..CHOICES[0] {
        let name = TYPES.get(own).map_or("mixed".into(), |own| format!("{own:?}").to_lowercase());
        suite.on_devices_sparingly(&format!("lookup_matches_reference_{name}"), move |context| {
            for (seed, picks) in combinations(&CHOICES).iter().enumerate().filter(|(_, picks)| picks[0] == own) {
                picked(seed, picks).check(context);
            }
        });
        // These take the wide loads, and share one variant for each kind of pooling.
        suite.on_gpus(&format!("aligned_lookup_matches_reference_{name}"), move |context| {
            for (seed, pooling) in [(0, 0), (1, 1), (3, 2)] {
                picked(seed, &[own, 0, 0, pooling, 1, 0, 0, 0, 0]).check(context);
            }
        });
    }
    suite.on_hardware("lookup_handles_many_bags", |context| {
        let bags = if context.device() == fbgemm_core::Device::Cpu { 1500 } else { 60_000 };
        for variable in [false, true] {
            Tables::new(Spec { bags, variable, dims: vec![128, 64, 48], ..Spec::default() }, &TYPES[4..], 16)
                .check(context);
        }
    });
    // On a GPU, such bags are split among groups of lanes.
    suite.on_devices("lookup_handles_long_uneven_bags", |context| {
        let spec = Spec { dims: vec![16, 64, 8, 128, 128, 32, 32], pooling: Pooling::Mean, bags: 6, ..Spec::default() };
        let mut tables = Tables::new(spec, &TYPES.map(|own| TYPES[6 - own as usize]), 1);
        let Case { indices, offsets, .. } = &mut tables.case;
        *indices = indices
            .iter()
            .flat_map(|&index| (0..11).map(move |i| if index < 0 { index } else { index * i % 3 }))
            .collect();
        offsets.iter_mut().for_each(|offset| *offset *= 11);
        tables.check(context);
    });
    // On a GPU these take a variant of their own.
    suite.on_devices_sparingly("lookup_handles_bags_of_one_length", |context| {
        let mut tables = Tables::new(Spec { dims: vec![32], ..Spec::default() }, &[RowType::Int8], 16);
        let Case { sizes, indices, offsets, rng, .. } = &mut tables.case;
        *sizes = vec![2001; 2];
        *indices = (0..4002 * 16).map(|_| rng.i64(-1..40)).collect();
        *offsets = (0..=4002).map(|bag| 16 * bag).collect();
        tables.check(context);
    });
    suite.on_devices("lookup_handles_every_width_and_any_address", |context| {
        for (types, row_alignment) in [(&TYPES[..5], 1), (&TYPES[5..], 16)] {
            let tables =
                Tables::new(Spec { dims: (1..=70).collect(), bags: 2, ..Spec::default() }, types, row_alignment);
            let shifted = context.copy(&[&[0], &tables.bytes[..]].concat()).unwrap();
            let output = lookup(
                context,
                &tables.plan,
                spread(&shifted, 1, 1),
                &tables.case.inputs(context).batch(),
                Options::new(),
            );
            tables.assert_output(context, &output.unwrap());
        }
    });
    suite.on_devices("lookup_of_nothing_is_well_shaped", |context| {
        for (pooling, bags) in POOLINGS.into_iter().flat_map(|pooling| [(pooling, 0), (pooling, 5)]) {
            let mut tables = Tables::new(Spec { pooling, bags, dims: vec![12, 12], ..Spec::default() }, &TYPES[4..], 1);
            tables.case.indices.clear();
            tables.case.offsets.fill(0);
            tables.check(context);
        }
    });
    suite.on_devices_sparingly("bad_values_are_read_as_repaired", repaired_values);
    suite.on_devices("lookup_reaches_rows_by_address", |context| {
        for pooling in [Pooling::Sum, Pooling::None] {
            let tables = Tables::new(Spec { pooling, dims: vec![32, 32], ..Spec::default() }, &[RowType::Int8], 16);
            let copy = context.copy(&tables.bytes).unwrap();
            let mut addresses = vec![0; tables.case.indices.len()];
            for used in tables.case.uses() {
                addresses[used.position] = (copy.data::<u8>().expose_provenance() + 48 * used.key) as i64;
            }
            let addresses = integers(context, DType::I64, &addresses);
            // SAFETY: each address is that of the lookup's row.
            let rows = unsafe { Rows::addressed(addresses.view(), true) };
            let output = lookup(context, &tables.plan, rows, &tables.case.inputs(context).batch(), Options::new());
            tables.assert_output(context, &output.unwrap());
        }
    });
    suite.on_devices("outputs_of_8_bits_are_within_half_a_step", codes_as_output);
    suite.on_devices("special_scales_stay_in_their_bags", special_scales);
    suite.on_devices("bad_arguments_are_named", |context| {
        let invalid = ErrorKind::InvalidArgument;
        let table = |dim| Plan::builder().table(3, dim, RowType::Int2);
        assert_error(table(6).build(), invalid, &["tbe_inference_plan", "`tables[0].dim`", "multiple of 4", "is 6"]);
        assert_error(table(0).build(), invalid, &["tbe_inference_plan", "`tables[0].dim`", "is 0"]);
        assert_error(table(4).row_alignment(0).build(), invalid, &["`row_alignment`", "is 0"]);
        assert_error(table(4).fp8(8, 7).build(), invalid, &["`exponent_bits`", "is 8"]);
        assert_error(table(4).output_dtype(DType::I32).build(), invalid, &["`output_dtype`", "i32"]);
        assert_error(
            table(4).table(1 << 50, 4, RowType::F32).row_alignment(1 << 16).build(),
            invalid,
            &["`tables[1].rows`"],
        );
        let index = integers(context, DType::I32, &[0]);
        let short = context.zeros(DType::U8, &[14]).unwrap();
        let output = lookup(context, &table(4).build().unwrap(), &short, &Batch::new(&index, &index), Options::new());
        assert_error(output, invalid, &["tbe_inference", "`weights`", "15 elements", "[14]"]);
    });
}

fn repaired_values(context: &Context) {
    for (seed, picks) in combinations(&[2, 3, 2]).into_iter().enumerate() {
        let bounds_check = [BoundsCheck::Fatal, BoundsCheck::Warning][picks[0]];
        let pooling = POOLINGS[picks[1]];
        let spec = Spec { seed: seed as u64, bounds_check, pooling, dims: vec![12, 12], bags: 100, ..Spec::default() };
        let mut tables = Tables::new(spec, &TYPES[4..], 1);
        let mut count = integers(context, DType::I64, &[-1]);
        tables.case.corrupt(picks[2] == 1);
        let output = tables.look_up(context, Options::new().with_warning(&mut count));
        if bounds_check == BoundsCheck::Fatal {
            assert_error(output, ErrorKind::OutOfBounds, &["tbe_inference", "must be"]);
            continue;
        }
        tables.assert_output(context, &output.unwrap());
        assert_eq!(to_f64(context, &count), [tables.case.repaired().2 as f64]);
    }
}

fn codes_as_output(context: &Context) {
    for (pooling, dims) in [(Pooling::Sum, vec![12, 20]), (Pooling::None, vec![12, 12])] {
        let mut tables = Tables::new(Spec { pooling, dims: dims.clone(), ..Spec::default() }, &TYPES[4..], 1);
        tables.replan(|plan| plan.output_dtype(DType::U8));
        let output = tables.look_up(context, Options::new()).unwrap();
        let expected = tables.case.output();
        let widths = if pooling == Pooling::None { vec![12] } else { vec![12, 20, 12] };
        assert_eq!(output.shape(), [tables.case.output_shape()[0], widths.iter().map(|dim| dim + 8).sum()]);
        let bytes = bytes_of(context, &output);
        let mut bytes = &bytes[..];
        let mut expected = &expected[..];
        for &dim in widths.iter().cycle().take(widths.len() * output.shape()[0]) {
            let record = bytes.split_off(..dim + 8).unwrap();
            let values = expected.split_off(..dim).unwrap();
            let [scale, bias] =
                [dim, dim + 4].map(|at| f64::from(f32::from_le_bytes(record[at..][..4].try_into().unwrap())));
            let range = values.iter().fold(f64::MIN, |a, &b| a.max(b)) - values.iter().fold(f64::MAX, |a, &b| a.min(b));
            let found: Vec<_> = record[..dim].iter().map(|&code| f64::from(code) * scale + bias).collect();
            assert_close("values", &found, values, 0.0, range / 510.0 + 1e-5);
        }
    }
}

fn special_scales(context: &Context) {
    let headers =
        [[f32::NAN, 0.0], [f32::INFINITY, 0.0], [1.0, f32::NEG_INFINITY], [65504.0, 65504.0], [6e-8, 0.0], [0.0, 2.5]];
    let row =
        |header: &[f32; 2]| [header.map(|value| f16::from_f32(value).to_le_bytes()).concat(), vec![0xFF; 4]].concat();
    let bytes = context.copy(&headers.iter().flat_map(row).collect::<Vec<_>>()).unwrap();
    let [indices, offsets] = [6, 7].map(|count| integers(context, DType::I64, &(0..count).collect::<Vec<_>>()));
    let expected = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 16.0 * 65504.0, 15.0 * 2f64.powi(-24), 2.5];
    for pooling in [Pooling::Sum, Pooling::None] {
        let plan = Plan::builder().table(6, 8, RowType::Int4).pooling(pooling).build().unwrap();
        let output = lookup(context, &plan, &bytes, &Batch::new(&indices, &offsets), Options::new()).unwrap();
        assert_eq!(
            format!("{:?}", to_f64(context, &output)),
            format!("{:?}", expected.map(|value| [value; 8]).concat())
        );
    }
}
