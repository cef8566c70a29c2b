use fbgemm::inference::{Attachments, Batch, Conversion, EmbeddingBags, Plan, RowType};
use fbgemm::{Context, DType, Device, ErrorKind, Tensor, View, tbe};
use fbgemm_testkit::tables::decode_tables;
use fbgemm_testkit::tbe::{BYTES, Case, Spec};
use fbgemm_testkit::{Suite, assert_close, assert_error, to_f64};
use std::sync::atomic::{AtomicBool, Ordering};

fn rows(context: &Context, values: &[f32], dim: usize) -> Tensor {
    context.copy(View::from(values).reshape(&[values.len() / dim, dim]).unwrap()).unwrap()
}

fn trained(context: &Context, case: &Case) -> tbe::EmbeddingBags {
    tbe::EmbeddingBags::builder(case.plan.to_builder().build().unwrap()).init_uniform(-1.0, 1.0).build(context).unwrap()
}

pub fn add(suite: &mut Suite) {
    suite.on_hardware("readers_never_see_half_of_an_update", whole_updates);
    suite.on_hardware("checkpoints_serve_as_they_are_and_quantized", checkpoints);
    suite.on_hardware("tables_of_bytes_serve_as_they_are_and_quantized", tables_of_bytes);
    suite.on_hardware("a_bad_update_changes_nothing", |context| {
        let bags = EmbeddingBags::zeros(context, Plan::builder().table(3, 2, RowType::Int8).build().unwrap()).unwrap();
        let good = rows(context, &[1.0; 4], 2);
        let invalid = ErrorKind::InvalidArgument;
        assert_error(bags.update(0, &[0, 3], &good), invalid, &["update", "`rows`", "below 3", "is 3"]);
        assert_error(bags.update(0, &[1, 1], &good), invalid, &["`rows`", "1 twice"]);
        assert_error(bags.update(1, &[0, 1], &good), invalid, &["`table`", "is 1"]);
        assert_error(bags.update(0, &[0], &good), invalid, &["`values`", "[1, 2]"]);
        assert_error(bags.update(0, &[0, 1], &rows(context, &[1.0, 2.0, -3e38, 3e38], 2)), invalid, &["3e38", "row 1"]);
        assert_error(bags.read(0, 2..4), invalid, &["`rows`", "2..4"]);
        assert_eq!(to_f64(context, &bags.read(0, 0..3).unwrap()), [0.0; 6]);
    });
    suite.once("a_table_larger_than_memory_opens_at_once", huge_file);
    suite.once("a_failed_conversion_changes_no_file", || {
        let folder = tempfile::tempdir().unwrap();
        let context = Context::cpu();
        let [input, output] = ["in", "out"].map(|name| folder.path().join(name));
        let mut bags = trained(&context, &Case::new(Spec { dims: vec![4, 2], ..Spec::default() }));
        context.copy_into(&[f32::NAN, 0.0, 0.0, 1e9, 1.0, 2.0], bags.table_mut(1).unwrap()).unwrap();
        bags.save(&input).unwrap();
        std::fs::write(&output, "old").unwrap();
        let convert = |row_type, output| Conversion::new(row_type).file(&input, output);
        assert_error(convert(RowType::Int8, &output), ErrorKind::InvalidArgument, &["table 1", "1e9 in row 1"]);
        assert_error(convert(RowType::Int2, &output), ErrorKind::InvalidArgument, &["`tables[1].dim`"]);
        assert_error(convert(RowType::Int8, &input), ErrorKind::InvalidArgument, &["`output`", "another file"]);
        assert_eq!((std::fs::read(&output).unwrap(), folder.path().read_dir().unwrap().count()), (b"old".to_vec(), 2));
        assert_eq!(convert(RowType::FP8, &output).unwrap()[1].non_finite_rows, 1);
        assert_error(tbe::EmbeddingBags::load(&context, &output), ErrorKind::Format, &["quantized_embedding_bags"]);
    });
}

fn whole_updates(context: &Context) {
    const DIM: usize = 2048;
    let bags = EmbeddingBags::zeros(context, Plan::builder().table(8, DIM, RowType::F32).build().unwrap()).unwrap();
    let indices = context.copy(&[0, 7]).unwrap();
    let offsets = context.copy(&[0, 1, 2]).unwrap();
    let seen_last = [(); 3].map(|()| AtomicBool::new(false));
    std::thread::scope(|scope| {
        for seen_last in &seen_last {
            scope.spawn(|| {
                while !seen_last.load(Ordering::Relaxed) {
                    let output = context.to_vec::<f32>(&bags.lookup(&Batch::new(&indices, &offsets)).unwrap()).unwrap();
                    assert!(output.iter().all(|&value| value == output[0]));
                    seen_last.store(output[0] == 300.0, Ordering::Relaxed);
                }
            });
        }
        (1..=300).for_each(|version| bags.update(0, &[0, 7], &rows(context, &[version as f32; 2 * DIM], DIM)).unwrap());
    });
}

fn tables_of_bytes(context: &Context) {
    for table_dtype in BYTES {
        let mut case = Case::new(Spec { dims: vec![16, 6, 36], table_dtype, ..Spec::default() });
        let folder = tempfile::tempdir().unwrap();
        let [full, small] = ["full", "small"].map(|name| folder.path().join(name));
        let bags = trained(context, &case);
        bags.save(&full).unwrap();
        let of_table = |t: usize| {
            let shape = case.plan.tables()[t];
            let alone = tbe::Plan::builder().table(shape.rows, shape.dim).table_dtype(table_dtype).build().unwrap();
            decode_tables(context, &alone, bags.table(t).unwrap())
        };
        case.tables = (0..3).flat_map(of_table).collect();
        let moment = case.tables.iter().map(|value| value * value).sum::<f64>() / case.tables.len() as f64;
        assert_close("the first values' second moment", &[moment], &[1.0 / 3.0], 0.0, 0.02);

        let inputs = case.inputs(context);
        let output = |served: &EmbeddingBags| to_f64(context, &served.lookup(&inputs.batch()).unwrap());
        case.assert_output(&output(&EmbeddingBags::load(context, &full).unwrap()));
        let conversion = Conversion::new(RowType::Int4);
        let reports = conversion.file(&full, &small).unwrap();
        assert!(reports.iter().all(|report| report.max_error <= 1.0 / 15.0 + 1e-3));
        assert_eq!(output(&EmbeddingBags::load(context, &small).unwrap()), output(&conversion.module(&bags).unwrap()));
        // SAFETY: the file does not change.
        match (unsafe { EmbeddingBags::map(&Context::cpu(), &full) }, table_dtype) {
            (mapped, DType::U8) => assert_error(mapped, ErrorKind::Format, &["INT8", "quantize it"]),
            (mapped, _) => assert_eq!(mapped.unwrap().plan().tables()[0].row_type, RowType::FP8),
        }
    }
}

fn checkpoints(context: &Context) {
    let case = Case::new(Spec { dims: vec![16, 4, 36], table_dtype: DType::F16, weighted: true, ..Spec::default() });
    let folder = tempfile::tempdir().unwrap();
    let bags = trained(context, &case);
    let inputs = case.inputs(context);
    let [full, small, again] = ["full", "small", "again"].map(|name| folder.path().join(name));
    let attachments = Attachments::from([("a".into(), vec![1, 2, 3]), ("b".into(), vec![])]);
    bags.save_with(&full, &attachments).unwrap();
    let output = |served: &EmbeddingBags| to_f64(context, &served.lookup(&inputs.batch()).unwrap());
    assert_eq!(
        output(&EmbeddingBags::load(context, &full).unwrap()),
        to_f64(context, &bags.lookup(&inputs.batch()).unwrap())
    );

    for (row_type, alignment, steps) in [(RowType::Int8, 1, 255.0), (RowType::Int4, 16, 15.0), (RowType::Int2, 1, 3.0)]
    {
        let conversion = Conversion::new(row_type).row_alignment(alignment);
        let reports = conversion.file(&full, &small).unwrap();
        let direct = conversion.module(&bags).unwrap();
        for (t, report) in reports.iter().enumerate() {
            let [before, after] = [bags.table(t).unwrap(), direct.read(t, 0..report.rows).unwrap().view()]
                .map(|view| to_f64(context, view));
            let errors: Vec<_> = before.iter().zip(after).map(|(before, after)| (before - after).abs()).collect();
            let rms = |list: &[f64]| (list.iter().map(|value| value * value).sum::<f64>() / list.len() as f64).sqrt();
            let expected = [rms(&before), rms(&errors), errors.iter().copied().fold(0.0, f64::max)];
            assert_close("report", &[report.rms_value, report.rms_error, report.max_error], &expected, 1e-9, 0.0);
            assert!(report.max_error <= 1.0 / steps + 1e-3);
            assert_eq!(
                [report.bytes_before, report.bytes_after],
                [2 * before.len(), direct.plan().byte_range(t).unwrap().len()]
            );
        }
        let (loaded, found) = EmbeddingBags::load_with(context, &small).unwrap();
        assert!(output(&loaded) == output(&direct) && found == attachments);
        // SAFETY: the file is only ever replaced.
        let mapped = unsafe { EmbeddingBags::map(context, &small) };
        if context.device() != Device::Cpu {
            assert_error(mapped, ErrorKind::InvalidArgument, &["`context`"]);
            continue;
        }
        let mapped = mapped.unwrap();
        let bytes = std::fs::read(&small).unwrap();
        mapped.save_with(&again, &attachments).unwrap();
        assert!(output(&mapped) == output(&direct) && std::fs::read(&again).unwrap() == bytes);
        mapped.update(1, &[2], &rows(context, &[5.0; 4], 4)).unwrap();
        assert!(to_f64(context, &mapped.read(1, 2..3).unwrap()) == [5.0; 4] && std::fs::read(&small).unwrap() == bytes);
    }
}

/// The file is written by hand from the manual, and is one hole of 132 GB but for its last row.
fn huge_file() {
    use std::io::{Seek, SeekFrom, Write};
    const ROWS: usize = 1_000_000_000;
    let description = format!(
        r#"{{"kind":"quantized_embedding_bags","version":1,"plan":{{"tables":[{{"rows":{ROWS},"dim":128,"row_type":"int8"}}],
        "features":null,"output_dtype":"f32","pooling":"sum","bounds_check":"fatal","row_alignment":1,"fp8":[4,7]}}}}"#
    );
    let tensor = serde_json::json!({"dtype": "U8", "shape": [ROWS, 132], "data_offsets": [0, ROWS * 132]});
    let header = serde_json::json!({"__metadata__": {"fbgemm-rs": description}, "tables.0.rows": tensor}).to_string();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&[&header.len().to_le_bytes()[..], header.as_bytes()].concat()).unwrap();
    file.seek(SeekFrom::Current((ROWS as i64 - 1) * 132)).unwrap();
    // A scale of 2 and a bias of 1.
    file.write_all(&[&[0, 0x40, 0, 0x3C][..], &[3; 128]].concat()).unwrap();
    // SAFETY: nothing writes the file any more.
    let bags = unsafe { EmbeddingBags::map(&Context::cpu(), &file) }.unwrap();
    let output = bags.lookup(&Batch::new(&[5, ROWS as i64 - 1], &[0i64, 2])).unwrap();
    assert_eq!(output.view().as_slice::<f32>().unwrap(), [7.0; 128]);
}
