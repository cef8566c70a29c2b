use crate::tables::{TYPES, Tables, bytes_of, decode, matrix};
use fbgemm_core::{Context, DType, Device, ErrorKind};
use fbgemm_tbe_inference::internal::{Described, update_described};
use fbgemm_tbe_inference::{RowType, dequantize_rows, quantize_rows, update_rows};
use fbgemm_testkit::tbe::Spec;
use fbgemm_testkit::{Suite, assert_close, assert_error, floats, integers, to_f64};

fn tables(row_alignment: usize) -> Tables {
    Tables::new(Spec { dims: vec![20; 7], ..Spec::default() }, &TYPES, row_alignment)
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("rows_hold_their_values", |context| {
        for (mut tables, t) in [1, 16].into_iter().flat_map(|alignment| (0..7).map(move |t| (tables(alignment), t))) {
            let row_type = TYPES[t];
            let row_bytes = tables.plan.row_bytes(t).unwrap();
            let dtype = row_type.dtype().unwrap_or(DType::F32);
            let values = tables.case.random(60, dtype);
            let given = floats(context, dtype, &values);
            let rows = quantize_rows(context, &tables.plan, t, given.view().reshape(&[3, 20]).unwrap()).unwrap();
            let bytes = bytes_of(context, &rows);
            let decoded: Vec<_> = bytes.chunks(row_bytes).flat_map(|row| decode(row_type, row, 20)).collect();
            let step =
                if row_type == RowType::FP8 { 1.0 / 32.0 } else { 2.0 / (2f64.powi(row_type.bits() as i32) - 1.0) };
            assert_close(
                "values",
                &decoded,
                &values,
                0.0,
                if row_type.dtype().is_some() { 0.0 } else { step / 2.0 + 1e-3 },
            );
            let back = dequantize_rows(context, &tables.plan, t, &rows).unwrap();
            assert_close("decoded", &to_f64(context, &back), &decoded, 2f64.powi(-24), 0.0);
            assert!(
                bytes.chunks(row_bytes).all(|row| row[[80, 40, 40, 20, 24, 14, 9][t]..].iter().all(|&byte| byte == 0))
            );
        }
    });
    suite.on_devices("updates_replace_their_rows_alone", |context| {
        let Tables { plan, mut bytes, .. } = tables(1);
        let mut buffer = context.copy(&bytes).unwrap();
        for t in 0..7 {
            let size = plan.row_bytes(t).unwrap();
            let start = plan.byte_range(t).unwrap().start;
            let rows: Vec<_> = (0..3 * size).map(|i| (i + t) as u8).collect();
            update_rows(
                context,
                &plan,
                &mut buffer,
                t,
                &integers(context, DType::I32, &[2, -1, 0]),
                &matrix(context, &rows, size),
            )
            .unwrap();
            bytes[start + 2 * size..][..size].copy_from_slice(&rows[..size]);
            bytes[start..][..size].copy_from_slice(&rows[2 * size..]);
        }
        assert!(bytes_of(context, &buffer) == bytes);
        let indices = integers(context, DType::I64, &[1, 3]);
        let rows = matrix(context, &[7u8; 80], 40);
        assert_error(
            update_rows(context, &plan, &mut buffer, 1, &indices, &rows),
            ErrorKind::OutOfBounds,
            &["update_rows", "`indices[1]`", "is 3"],
        );
        assert_error(
            update_rows(context, &plan, &mut buffer, 0, &indices, &rows),
            ErrorKind::InvalidArgument,
            &["`rows`", "[2, 80]"],
        );
        assert_error(
            update_rows(context, &plan, &mut buffer, 7, &indices, &rows),
            ErrorKind::InvalidArgument,
            &["`table`", "is 7"],
        );
        if context.device() != Device::Cpu {
            bytes[40 * 80 + 40..][..40].fill(7);
        }
        assert!(bytes_of(context, &buffer) == bytes);
    });
    suite.on_devices("described_updates_reach_both_buffers_and_the_cache", |context| {
        let [mut own, mut managed, mut cache] = [vec![0; 64], vec![0; 16], vec![0; 20]];
        own[44..56].copy_from_slice(&(1..=12).collect::<Vec<_>>());
        managed[8..].copy_from_slice(&(13..=20).collect::<Vec<_>>());
        cache[10..18].copy_from_slice(&managed[8..]);
        assert_eq!(described(context, None).unwrap(), [own, managed, cache]);
        for (list, value, name) in [
            (0, 3, "`update_table_indices[0]`"),
            (1, 2, "`update_row_indices[0]`"),
            (2, 9, "`update_offsets[0]`"),
            (3, 65, "`weights_offsets[2]`"),
            (4, 4, "`D_offsets[3]`"),
            (5, 9, "`weights_tys[2]`"),
            (6, 2, "`lxu_cache_locations[1]`"),
        ] {
            assert_error(
                described(context, Some((list, value))),
                ErrorKind::OutOfBounds,
                &["emb_inplace_update", name, &format!("is {value}")],
            );
        }
    });
}

/// Updates row 1 of an INT8 table of width 6, and of a cached FP16 table of width 4, perhaps with one bad value.
fn described(context: &Context, bad: Option<(usize, i64)>) -> fbgemm_core::Result<[Vec<u8>; 3]> {
    let mut lists = [
        vec![2, 1, 0],
        vec![1, 1, -1],
        vec![0, 12, 20],
        vec![0, 0, 32],
        vec![0, 8, 12, 18],
        vec![4, 1, 2],
        vec![-1, 1, -1],
    ];
    if let Some((list, value)) = bad {
        lists[list][[0, 0, 0, 2, 3, 2, 1][list]] = value;
    }
    let types = context.copy(&lists[5].iter().map(|&number| number as u8).collect::<Vec<_>>())?;
    let [tables, rows, offsets, starts, columns, _, lines] = lists.map(|list| integers(context, DType::I64, &list));
    let [mut own, mut managed, mut cache] =
        [&[64][..], &[16], &[2, 10]].map(|shape| context.zeros(DType::U8, shape).unwrap());
    let placements = context.copy(&[0, 2, 0])?;
    let bytes = context.copy(&(1..=20).collect::<Vec<u8>>())?;
    let given = Described {
        buffers: [own.view_mut(), managed.view_mut()],
        placements: placements.view(),
        starts: starts.view(),
        types: types.view(),
        columns: columns.view(),
        bytes: bytes.view(),
        tables: tables.view(),
        rows: rows.view(),
        offsets: offsets.view(),
        row_alignment: 4,
        cache: Some((cache.view_mut(), lines.view())),
    };
    update_described(context, given)?;
    Ok([own, managed, cache].map(|tensor| bytes_of(context, &tensor)))
}
