use crate::tables::matrix;
use fbgemm_core::{Context, DType, ErrorKind, Tensor, ViewMut};
use fbgemm_tbe_inference::{Batch, BoundsCheck, Remapping, hash_map_insert, remap, remap_rows};
use fbgemm_testkit::tbe::{Case, INDICES, Spec};
use fbgemm_testkit::{Suite, assert_error, combinations, integers, to_f64};

/// The entries of a hash map with these slots, in which table `t` has `maps[t]`.
fn hashed(maps: &[Vec<i64>], slots: &[i64], index_dtype: DType) -> Vec<i64> {
    let cpu = Context::cpu();
    let mut entries = vec![-1i64; 2 * slots[maps.len()] as usize];
    let indices = integers(&cpu, index_dtype, &maps.iter().flat_map(|map| 0..map.len() as i64).collect::<Vec<_>>());
    let table = ViewMut::from(&mut entries).reshape(&[slots[maps.len()] as usize, 2]).unwrap();
    hash_map_insert(&cpu, table, slots, &Batch::new(&indices, &offsets_of(maps)), &maps.concat()).unwrap();
    entries
}

fn offsets_of(maps: &[Vec<i64>]) -> Vec<i64> {
    (0..=maps.len()).map(|t| maps[..t].iter().map(|map| map.len() as i64).sum()).collect()
}

fn as_i64(context: &Context, tensor: &Tensor) -> Vec<i64> {
    to_f64(context, tensor).into_iter().map(|value| value as i64).collect()
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("remapping_matches_reference", |context| {
        for (seed, picks) in combinations(&[2, 2, 2, 2, 3, 2]).into_iter().enumerate() {
            let spec = Spec { seed: seed as u64, dims: vec![1; 3], variable: picks[5] == 1, ..Spec::default() };
            let mut case = Case::new(Spec { index_dtypes: [INDICES[picks[1]], INDICES[picks[2]]], bags: 100, ..spec });
            if picks[4] > 0 {
                case.corrupt(picks[4] == 2);
            }
            // The second table is not pruned, and the first one's hash map is full.
            let maps = [40, 0, 200]
                .map(|rows| (0..rows).map(|row| if row % 4 == 1 { -1 } else { 1000 - row }).collect::<Vec<_>>());
            let slots = [0, 30, 30, 330];
            let long = |list: &[i64]| integers(context, DType::I64, list);
            let (entries, offsets) = match picks[0] {
                0 => (integers(context, INDICES[picks[3]], &maps.concat()), long(&offsets_of(&maps))),
                _ => (matrix(context, &hashed(&maps, &slots, INDICES[picks[3]]), 2), long(&slots)),
            };
            let plain = [Remapping::array, Remapping::hash_map][picks[0]](&entries, &offsets);
            let rows = long(&[40, 3, 200, 40]);
            let remapping =
                plain.with_features(&case.features).with_original_rows(&rows).with_bounds_check(BoundsCheck::Ignore);
            let found = remap(context, &remapping, &case.inputs(context).batch()).unwrap();

            let mut expected = vec![-1; case.indices.len()];
            let mut tables = Vec::new();
            let mut indices = Vec::new();
            for used in case.uses() {
                let table = usize::from(used.key >= 40) + usize::from(used.key >= 43);
                let index = used.key - [0, 40, 43][table];
                expected[used.position] = maps[table].get(index).copied().unwrap_or(index as i64);
                tables.push(table as i64);
                indices.push(index as i64);
            }
            assert_eq!((found.dtype(), as_i64(context, &found)), (case.spec.index_dtypes[0], expected.clone()));
            let found = remap_rows(context, &plain, &long(&tables), &long(&indices)).unwrap();
            assert_eq!(
                as_i64(context, &found),
                case.uses().iter().map(|used| expected[used.position]).collect::<Vec<_>>()
            );
        }
    });
    suite.on_devices("bad_remappings_are_named", |context| {
        let list = |list: &[i64]| integers(context, DType::I64, list);
        let bad = ErrorKind::OutOfBounds;
        let entries = list(&[2, -1, 1 << 40]);
        let starts = list(&[0, 3]);
        let offsets = list(&[0, 2]);
        let run = |starts: &Tensor, indices: &[i64], offsets: &Tensor| {
            remap(
                context,
                &Remapping::array(&entries, starts),
                &Batch::new(&integers(context, DType::I32, indices), offsets),
            )
        };
        assert_error(run(&starts, &[0, 3], &offsets), bad, &["remap", "`indices[1]`", "3 rows", "is 3"]);
        assert_error(run(&starts, &[0, 1], &starts), bad, &["`offsets[1]` must be 2", "is 3"]);
        assert_error(
            run(&list(&[0, 4]), &[0, 1], &offsets),
            bad,
            &["`index_remappings_offsets[1]`", "at most 3", "is 4"],
        );
        assert_error(run(&list(&[0]), &[0, 1], &offsets), ErrorKind::InvalidArgument, &["`index_remappings_offsets`"]);
        assert_eq!(as_i64(context, &run(&starts, &[0, 0, 0, 9], &offsets).unwrap()), [2, 2, -1, -1]);
        assert_eq!(as_i64(context, &run(&starts, &[0, 2], &offsets).unwrap()), [2, i32::MIN.into()]);
        let rows =
            |table, index| remap_rows(context, &Remapping::array(&entries, &starts), &list(&[table]), &list(&[index]));
        assert_error(rows(1, 0), bad, &["remap_rows", "`update_table_indices[0]`", "is 1"]);
        assert_error(rows(0, -2), bad, &["`update_row_indices[0]`", "below 3", "is -2"]);
        let of_another_table =
            remap_rows(context, &Remapping::array(&entries, &list(&[-1, 0, 3])), &list(&[1]), &list(&[0]));
        assert_error(of_another_table, bad, &["`index_remappings_offsets[0]`", "is -1"]);
    });
    suite.once("a_failed_insert_changes_nothing", || {
        let insert = |indices: &[i64], kind, parts: &[&str]| {
            let mut entries = vec![-1i32; 4];
            let offsets = [0, indices.len() as i64];
            let table = ViewMut::from(&mut entries).reshape(&[2, 2]).unwrap();
            let inserted = hash_map_insert(
                &Context::cpu(),
                table,
                &[0i64, 2],
                &Batch::new(indices, &offsets),
                &vec![5; indices.len()],
            );
            assert_error(inserted, kind, parts);
            assert_eq!(entries, [-1; 4]);
        };
        insert(&[1, 2, 3], ErrorKind::InvalidArgument, &["hash_map_insert", "`hash_table`", "full at 2 slots"]);
        insert(&[1, 1 << 31], ErrorKind::OutOfBounds, &["`indices[1]`", "2147483648"]);
        insert(&[1, -1], ErrorKind::OutOfBounds, &["`indices[1]`", "is -1"]);
    });
}
