//! Tables with names, and those of other programs' files.

use fbgemm::inference::{Batch, Checkpoint, Conversion, EmbeddingBags, Plan, Pooling, RowType};
use fbgemm::internal::TableWriter;
use fbgemm::{Context, ErrorKind, bf16, f16};
use fbgemm_testkit::{Suite, assert_error, to_f64};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use std::path::Path;

const INVALID: ErrorKind = ErrorKind::InvalidArgument;

pub fn add(suite: &mut Suite) {
    suite.on_hardware("each_named_table_pools_in_its_own_way", by_name);
    suite.once("any_safetensors_file_of_float_matrices_is_quantized", foreign);
    suite.once("bad_names_are_refused", || {
        let plan = || Plan::builder().table(1, 2, RowType::F32).table(1, 2, RowType::F32).build().unwrap();
        let bags = || EmbeddingBags::zeros(&Context::cpu(), plan()).unwrap();
        assert_error(bags().with_table_names(["a"]), INVALID, &["`names`", "2 long"]);
        assert_error(bags().with_table_names(["a", "a"]), INVALID, &["`a` twice"]);
        assert_error(bags().table_index("a"), INVALID, &["`a`", "no names"]);
        assert_error(bags().with_table_names(["a", "b"]).unwrap().table_index("c"), INVALID, &["`c`", "`a`, `b`"]);
    });
    suite.once("a_writer_takes_exactly_the_rows_of_its_tables", || {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = three_tables(&folder.path().join("model"));
        assert_error(writer.write(1, &[0; 8]), INVALID, &["`table`", "is 1"]);
        assert_error(writer.write(0, &[0; 7]), INVALID, &["`rows`", "7 bytes"]);
        assert_error(writer.write(0, &[0; 24]), INVALID, &["at most 2 rows"]);
        writer.write(0, &[0; 16]).unwrap();
        assert_error(writer.finish(), ErrorKind::Io, &["fewer rows"]);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    });
}

fn three_tables(path: &Path) -> TableWriter {
    let plan = (0..3).fold(Plan::builder(), |plan, _| plan.table(2, 2, RowType::F32)).row_alignment(16);
    let mut plan = json!(plan);
    plan["pooling"] = json!(["sum", "mean", "none"]);
    let description = json!({"plan": plan, "table_names": ["s", "m", "n"], "feature_names": ["x", "y", "x"]});
    TableWriter::create(path, description).unwrap()
}

fn by_name(context: &Context) {
    let folder = tempfile::tempdir().unwrap();
    let [full, small, again] = ["full", "small", "again"].map(|name| folder.path().join(name));
    let mut writer = three_tables(&full);
    for table in 0..3 {
        // Eight bits hold these exactly.
        let rows = [0.0, 255.0, 2.0, 512.0].map(|value| f32::to_le_bytes(value + table as f32));
        writer.write(table, rows.as_flattened()).unwrap();
    }
    writer.finish().unwrap();
    Conversion::new(RowType::Int8).file(&full, &small).unwrap();
    EmbeddingBags::load(context, &small).unwrap().save(&again).unwrap();

    let indices = context.copy(&[1, 0]).unwrap();
    let offsets = context.copy(&[0, 2]).unwrap();
    let batch = Batch::new(&indices, &offsets);
    for path in [full, small, again] {
        let bags = EmbeddingBags::load(context, path).unwrap();
        let output = |name| to_f64(context, &bags.lookup_table(name, &batch).unwrap());
        assert_eq!(output("s"), [2.0, 767.0]);
        assert_eq!(output("m"), [2.0, 384.5]);
        assert_eq!(output("n"), [4.0, 514.0, 2.0, 257.0]);
        assert!(bags.feature_names() == ["x", "y", "x"] && bags.pooling(1) == Some(Pooling::Mean));
        assert_error(bags.lookup(&batch), INVALID, &["pool differently", "`lookup_table`"]);
    }
}

fn foreign() {
    let context = Context::cpu();
    let folder = tempfile::tempdir().unwrap();
    let [input, output] = ["in", "out"].map(|name| folder.path().join(name));
    let values = [0.0f32, 255.0, 3.0, 7.0];
    let double = values.map(|value| f64::from(value).to_le_bytes());
    let half = values.map(|value| f16::from_f32(value).to_le_bytes());
    let brain = values.map(|value| bf16::from_f32(value).to_le_bytes());
    let single = values.map(f32::to_le_bytes);
    let write = |tensors: &[(&str, Dtype, &[usize], &[u8])]| {
        let views = tensors
            .iter()
            .map(|&(name, dtype, shape, bytes)| (name, TensorView::new(dtype, shape.to_vec(), bytes).unwrap()));
        std::fs::write(&input, safetensors::serialize(views, None).unwrap()).unwrap();
    };
    write(&[
        ("d", Dtype::F64, &[1, 4], double.as_flattened()),
        ("a", Dtype::F16, &[1, 4], half.as_flattened()),
        ("c", Dtype::BF16, &[1, 4], brain.as_flattened()),
        ("b", Dtype::F32, &[1, 4], single.as_flattened()),
        ("attachments.bias", Dtype::F32, &[4], single.as_flattened()),
        ("ids", Dtype::I32, &[2, 2], single.as_flattened()),
        ("odd", Dtype::F32, &[1, 1], &single[1]),
    ]);
    assert_eq!(Checkpoint::open(&input).unwrap().other_tensors(), ["attachments.bias", "ids"]);
    let reports = Conversion::new(RowType::Int8).file(&input, &output).unwrap();
    assert_eq!(reports.iter().map(|report| report.bytes_before).collect::<Vec<_>>(), [8, 16, 8, 32, 4]);
    let (bags, attachments) = EmbeddingBags::load_with(&context, &output).unwrap();
    assert!(bags.table_names() == ["a", "b", "c", "d", "odd"] && attachments.is_empty());
    for name in ["a", "b", "c", "d"] {
        let row = bags.lookup_table(name, &Batch::new(&[0], &[0, 1])).unwrap();
        assert_eq!(context.to_vec::<f32>(&row).unwrap(), values);
    }

    assert_error(Conversion::new(RowType::Int4).file(&input, &output), INVALID, &["table `odd`", "multiple of 2"]);
    let some = Checkpoint::open(&input).unwrap().select(["d", "a"]).unwrap().with_pooling(Pooling::Mean).unwrap();
    Conversion::new(RowType::Int4).checkpoint(&some, &output).unwrap();
    let bags = EmbeddingBags::load(&context, &output).unwrap();
    assert!(bags.table_names() == ["d", "a"] && bags.plan().pooling() == Pooling::Mean);
    assert_error(Checkpoint::open(&output).unwrap().select(["a"]), INVALID, &["stay together"]);
    assert_error(EmbeddingBags::load(&context, &input), ErrorKind::Format, &["fbgemm quantize"]);

    // Each has its smallest and its largest magnitude, 1.5 and NaN.
    write(&[
        ("e4m3", Dtype::F8_E4M3, &[4, 1], &[0x01, 0xFE, 0x3C, 0x7F]),
        ("e5m2", Dtype::F8_E5M2, &[4, 1], &[0x01, 0xFB, 0x3E, 0x7F]),
    ]);
    Conversion::new(RowType::F16).file(&input, &output).unwrap();
    let bags = EmbeddingBags::load(&context, &output).unwrap();
    for (table, expected) in [[0.5f64.powi(9), -448.0, 1.5], [0.5f64.powi(16), -57344.0, 1.5]].iter().enumerate() {
        let found = to_f64(&context, &bags.read(table, 0..4).unwrap());
        assert!(found[..3] == *expected && found[3].is_nan(), "{found:?}");
    }

    write(&[("huge", Dtype::F64, &[1, 1], &1e300f64.to_le_bytes())]);
    assert_error(Conversion::new(RowType::Int8).file(&input, &output), INVALID, &["1e300"]);
    write(&[("bias", Dtype::F32, &[4], single.as_flattened())]);
    assert_error(Checkpoint::open(&input), ErrorKind::Format, &["no matrix"]);
}
