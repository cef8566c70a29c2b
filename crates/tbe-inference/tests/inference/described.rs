//! Lookups in tables that tensors describe.

use crate::tables::{FP8, Tables, bytes_of, matrix};
use fbgemm_core::{Context, DType, ErrorKind, Result, Tensor};
use fbgemm_tbe_inference::internal::{DescribedTables, Output, SPARSE_TYPES, lookup_described};
use fbgemm_tbe_inference::{Options, Pooling, RowType};
use fbgemm_testkit::tbe::Spec;
use fbgemm_testkit::{Suite, assert_error, integers};

const MIXED: [RowType; 6] = [RowType::Int4, RowType::F32, RowType::FP8, RowType::Int2, RowType::F16, RowType::Int8];

/// The lists of [`DescribedTables`], on the host.
#[derive(Clone)]
struct Description {
    buffers: [Vec<u8>; 2],
    placements: Vec<i64>,
    starts: Vec<i64>,
    types: Vec<u8>,
    columns: Vec<i64>,
    total_dim: usize,
    max_dims: [usize; 7],
    row_alignment: usize,
    /// The cache's rows, their size, and each lookup's line.
    cache: Option<(Vec<u8>, usize, Vec<i64>)>,
}

impl Description {
    /// Every other table is in the second buffer.
    fn new(tables: &Tables, row_alignment: usize) -> Self {
        let mut buffers = [Vec::new(), Vec::new()];
        let mut starts = Vec::new();
        for t in 0..tables.plan.tables().len() {
            starts.push(buffers[t % 2].len() as i64);
            buffers[t % 2].extend(&tables.bytes[tables.plan.byte_range(t).unwrap()]);
        }
        let features = &tables.case.features;
        let mut types = Vec::new();
        let mut columns = vec![0];
        let mut max_dims = [0; 7];
        for &t in features {
            let table = tables.plan.tables()[t];
            let number = SPARSE_TYPES.iter().position(|&own| own == table.row_type).unwrap();
            types.push(number as u8);
            columns.push(columns[columns.len() - 1] + table.dim as i64);
            max_dims[number] = max_dims[number].max(table.dim);
        }
        Self {
            buffers,
            placements: features.iter().map(|&t| [0, 2][t % 2]).collect(),
            starts: features.iter().map(|&t| starts[t]).collect(),
            total_dim: columns[features.len()] as usize,
            types,
            columns,
            max_dims,
            row_alignment,
            cache: None,
        }
    }

    fn look_up(&self, context: &Context, tables: &Tables, output: Output) -> Result<Tensor> {
        let buffers = [context.copy(&self.buffers[0])?, context.copy(&self.buffers[1])?];
        let placements = integers(context, DType::I32, &self.placements);
        let starts = integers(context, DType::I64, &self.starts);
        let types = context.copy(&self.types)?;
        let columns = integers(context, DType::I32, &self.columns);
        let cache = self.cache.as_ref();
        let cache =
            cache.map(|(rows, size, lines)| (matrix(context, rows, *size), integers(context, DType::I32, lines)));
        let described = DescribedTables {
            buffers: [buffers[0].view(), buffers[1].view()],
            placements: placements.view(),
            starts: starts.view(),
            types: types.view(),
            columns: columns.view(),
            total_dim: self.total_dim,
            max_dims: self.max_dims,
            row_alignment: self.row_alignment,
            fp8: FP8,
            cache: cache.as_ref().map(|(rows, lines)| (rows.view(), lines.view())),
        };
        lookup_described(context, described, &tables.case.inputs(context).batch(), tables.case.spec.pooling, output)
    }

    fn values(&self, context: &Context, tables: &Tables) -> Result<Tensor> {
        self.look_up(context, tables, Output::Values(tables.case.spec.output_dtype))
    }
}

fn described(spec: Spec, types: &[RowType], row_alignment: usize) -> (Tables, Description) {
    let tables = Tables::new(spec, types, row_alignment);
    let description = Description::new(&tables, row_alignment);
    (tables, description)
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("described_lookup_matches_reference", |context| {
        for (pooling, dims, types, row_alignment, bags) in [
            (Pooling::Sum, vec![132, 4, 20, 64, 8, 36], &MIXED[..], 1, 70),
            (Pooling::Mean, vec![16, 4, 260, 12, 48, 4], &MIXED[..], 16, 10),
            (Pooling::Sum, vec![48; 3], &[RowType::Int8][..], 16, 10),
            (Pooling::Sum, vec![48; 3], &[RowType::Int8][..], 16, 0),
            (Pooling::None, vec![12; 6], &MIXED[..], 1, 10),
        ] {
            let (tables, description) =
                described(Spec { pooling, dims, bags, ..Spec::default() }, types, row_alignment);
            tables.assert_output(context, &description.values(context, &tables).unwrap());
        }
    });
    suite.on_hardware("described_lookup_handles_many_features", |context| {
        let dims = (0..700).map(|t| 4 + t % 9 * 12).collect();
        let (tables, description) = described(Spec { dims, weighted: true, ..Spec::default() }, &MIXED, 16);
        tables.assert_output(context, &description.values(context, &tables).unwrap());
    });
    suite.on_devices_sparingly("described_lookup_leaves_out_indices_after_the_last_offset", |context| {
        let spec = Spec { pooling: Pooling::Mean, dims: vec![12, 20], ..Spec::default() };
        let (mut tables, description) = described(spec, &MIXED, 1);
        let count = tables.case.indices.len();
        tables.case.indices.extend([0, 1 << 30, -9]);
        let output = description.values(context, &tables).unwrap();
        tables.case.indices.truncate(count);
        tables.assert_output(context, &output);
    });
    suite.on_devices_sparingly("described_codes_equal_those_of_a_plan", |context| {
        for (pooling, dims) in [(Pooling::Sum, vec![12, 20]), (Pooling::None, vec![12, 12])] {
            let (mut tables, description) = described(Spec { pooling, dims, ..Spec::default() }, &MIXED, 1);
            tables.replan(|plan| plan.output_dtype(DType::U8));
            let expected = tables.look_up(context, Options::new()).unwrap();
            let output = description.look_up(context, &tables, Output::Values(DType::U8)).unwrap();
            assert_eq!((output.shape(), bytes_of(context, &output)), (expected.shape(), bytes_of(context, &expected)));
        }
    });
    suite.on_devices("described_rows_come_as_stored", stored_rows);
    suite.on_gpus("described_rows_come_from_the_cache", cached_rows);
    suite.on_devices_sparingly("bad_descriptions_are_named", bad_descriptions);
}

fn stored_rows(context: &Context) {
    for (dim, row_alignment) in [(6, 1), (72, 16)] {
        let spec = Spec { pooling: Pooling::None, dims: vec![dim; 3], ..Spec::default() };
        let (tables, description) = described(spec, &[RowType::Int4], row_alignment);
        let width = 4 + dim / 2;
        let mut expected = vec![0; tables.case.indices.len() * width];
        for used in tables.case.uses() {
            let row = &tables.bytes[used.key * width.next_multiple_of(row_alignment)..][..width];
            expected[used.position * width..][..width].copy_from_slice(row);
        }
        let output = description.look_up(context, &tables, Output::Stored(RowType::Int4)).unwrap();
        assert_eq!((output.shape()[1], bytes_of(context, &output)), (width, expected));
    }
}

/// The cache has the even rows, which are spoilt in the cached table. Other tables ignore their lines.
fn cached_rows(context: &Context) {
    let (tables, mut description) = described(Spec { dims: vec![32; 2], ..Spec::default() }, &[RowType::Int8], 16);
    let first_key = tables.plan.tables()[0].rows;
    let cache = description.buffers[1].chunks(48).step_by(2).flat_map(|row| [row, &[0xFF; 16]].concat()).collect();
    description.buffers[1].chunks_mut(48).step_by(2).for_each(|row| row.fill(0xFF));
    let mut lines = vec![0; tables.case.indices.len()];
    for used in tables.case.uses() {
        if let Some(row) = used.key.checked_sub(first_key) {
            lines[used.position] = if row % 2 == 0 { row as i64 / 2 } else { -1 };
        }
    }
    description.cache = Some((cache, 64, lines));
    tables.assert_output(context, &description.values(context, &tables).unwrap());

    description.cache.as_mut().unwrap().2.fill(1 << 20);
    assert_error(description.values(context, &tables), ErrorKind::OutOfBounds, &["`lxu_cache_locations[", "1048576"]);
}

fn bad_descriptions(context: &Context) {
    let (mut tables, good) = described(Spec { dims: vec![12, 20, 8], ..Spec::default() }, &[RowType::Int4], 1);
    // Without lookups, a GPU has nothing else to report first.
    let indices = std::mem::take(&mut tables.case.indices);
    let bags = tables.case.offsets.len();
    let offsets = std::mem::replace(&mut tables.case.offsets, vec![0; bags]);
    type Change = fn(&mut Description);
    let changes: [(Change, &[&str]); 7] = [
        (|own| own.types[1] = 9, &["`weights_tys[1]`", "is 9"]),
        (|own| own.starts[0] = -4, &["`weights_offsets[0]`", "is -4"]),
        (|own| own.starts[1] = 1 << 40, &["`weights_offsets[1]`", "is 1099511627776"]),
        (|own| own.columns[0] = 2, &["`D_offsets[0]`", "is 2"]),
        (|own| own.columns[1] = 13, &["D_offsets", "multiple of 2"]),
        (|own| own.total_dim += 2, &["D_offsets"]),
        (|own| own.row_alignment = 0, &["`row_alignment`", "is 0"]),
    ];
    for (change, words) in changes {
        let mut bad = good.clone();
        change(&mut bad);
        let message = bad.values(context, &tables).map(drop).unwrap_err().to_string();
        assert!(words.iter().all(|word| message.contains(word)), "{message}");
    }
    let pooled = good.look_up(context, &tables, Output::Stored(RowType::Int4));
    assert_error(pooled, ErrorKind::InvalidArgument, &["`output_dtype`", "no pooling"]);

    tables.case.indices = indices;
    tables.case.offsets = offsets;
    tables.assert_output(context, &good.values(context, &tables).unwrap());
    tables.case.indices[0] = tables.plan.tables()[tables.case.features[0]].rows as i64 + (1 << 20);
    assert_error(good.values(context, &tables), ErrorKind::OutOfBounds, &["int_nbit_split_embedding", "`indices[0]`"]);
}
