//! What earlier releases have stored must open for ever, and hold the same values.
//!
//! Each folder in `tests/releases` has a release's files, and `values.json` with what its modules held when they were
//! saved. Never change one. With `FBGEMM_RS_RECORD` set, this version adds its own if that is missing.

use fbgemm::cache::{StoredBags, StoredBagsBuilder};
use fbgemm::inference::{self, RowType};
use fbgemm::tbe::*;
use fbgemm::{Context, DType, ErrorKind, Tensor, View};
use fbgemm_testkit::{Suite, assert_close, assert_error, floats, to_f64};
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Lists of numbers by name. Those that are computed and not just read have `after` in theirs.
type Values = BTreeMap<String, Vec<f64>>;

const SLOTS: [Slot; 5] = [Slot::Momentum1, Slot::Momentum2, Slot::PrevIter, Slot::RowCounter, Slot::MaxCounter];

pub fn add(suite: &mut Suite) {
    suite.once("every_releases_files_open", || {
        let own = releases().join(env!("CARGO_PKG_VERSION"));
        if std::env::var_os("FBGEMM_RS_RECORD").is_some() && fs::create_dir(&own).is_ok() {
            record(&own);
        }
        assert!(own.is_dir(), "this version has no files yet");
        fs::read_dir(releases()).unwrap().for_each(|folder| check(&folder.unwrap().path()));
    });
    suite.once("a_newer_quantized_checkpoint_is_refused", || {
        let file = tempfile::NamedTempFile::new().unwrap();
        let from = br#"version\":1"#;
        let mut bytes = fs::read(releases().join("0.1.0/quantized.safetensors")).unwrap();
        let at = bytes.windows(from.len()).position(|window| window == from).unwrap();
        bytes[at + from.len() - 1] = b'2';
        fs::write(&file, bytes).unwrap();
        let loaded = inference::EmbeddingBags::load(&Context::cpu(), &file);
        assert_error(loaded, ErrorKind::Format, &["format version 2", "upgrade"]);
    });
    suite.once("stored_names_keep_their_meaning", names);
}

pub fn releases() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/releases")
}

fn attachments() -> Attachments {
    [("empty".to_owned(), vec![]), ("words".to_owned(), b"a|\xFF|".to_vec())].into()
}

fn plan(dtype: DType) -> Plan {
    let plan = Plan::builder().table(5, 3).table(4, 8).features([1, 0, 1]).pooling(Pooling::Mean);
    plan.table_dtype(dtype).bounds_check(BoundsCheck::Fatal).build().unwrap()
}

fn batch() -> Batch<'static> {
    Batch::new(&[0i64, 3, 1, 4, 4, 2, 3], &[0i64, 2, 3, 5, 5, 6, 7])
}

/// Each file's name, with the type of its tables and its optimizer. Between them they set every option.
fn trainings() -> [(&'static str, DType, Optimizer); 4] {
    let [mut counter, mut cow_clip, mut decay] = [Optimizer::new(Algorithm::RowwiseAdagrad); 3];
    let mut adam = Optimizer::new(Algorithm::Adam);
    (adam.eps, adam.beta1, adam.beta2, adam.momentum, adam.eta) = (0.125, 0.5, 0.75, 0.25, 0.375);
    (adam.weight_decay, adam.max_gradient, adam.rowwise_bias_correction) = (0.0625, Some(0.5), true);

    let counts = counter.counter.insert(Counter::default());
    (counts.half_life, counts.adjustment_step, counts.adjustment_bound) = (7, 1, 1.5);
    (counts.rate_mode, counts.tail_threshold, counts.tail_is_ratio) = (RateMode::FavorRare, 0.25, true);
    counts.refresh_interval = 2;

    let clip = cow_clip.cow_clip.insert(CowClip::default());
    (clip.half_life, clip.coefficient, clip.lower_bound) = (3, 0.5, 0.125);
    let average = cow_clip.moving_average.insert(MovingAverage::default());
    (average.interval, average.start_step, average.coefficient) = (2, 1, 0.25);

    let global = decay.global_decay.insert(GlobalDecay::default());
    (global.start_step, global.lower_bound) = (1, 0.5);
    (decay.weight_decay_mode, decay.weight_decay) = (WeightDecayMode::Decoupled, 0.125);
    (decay.max_norm, decay.stochastic_rounding) = (Some(2.0), false);
    let [half, brain, single] = [DType::F16, DType::BF16, DType::F32];
    [("adam", half, adam), ("counter", brain, counter), ("cow_clip", single, cow_clip), ("decay", single, decay)]
}

fn train(bags: &mut EmbeddingBags) {
    let (output, saved) = bags.forward(&batch()).unwrap();
    bags.backward(&saved, &output).unwrap();
}

fn numbers<'a>(view: impl Into<View<'a>>) -> Vec<f64> {
    to_f64(&Context::cpu(), view)
}

/// One more step shows the learning rate, the step number and the rounding counter.
fn trained_values(name: &str, mut bags: EmbeddingBags, values: &mut Values) {
    for when in ["saved", "after a step"] {
        values.extend((0..2).map(|t| (format!("{name}, {when}, table {t}"), numbers(bags.table(t).unwrap()))));
        let states = SLOTS.iter().enumerate().filter_map(|(i, &slot)| Some((i, bags.state(slot)?)));
        values.extend(states.map(|(i, state)| (format!("{name}, {when}, slot {i}"), numbers(state))));
        train(&mut bags);
    }
}

fn quantized_plan() -> inference::PlanBuilder {
    use RowType::*;
    let types = [F32, F16, BF16, FP8, Int8, Int4, Int2];
    let plan = types.into_iter().fold(inference::Plan::builder(), |plan, row_type| plan.table(3, 4, row_type));
    plan.features([6, 0, 3]).output_dtype(DType::F16).bounds_check(BoundsCheck::Ignore).row_alignment(8).fp8(5, 15)
}

fn quantized_values(bags: &inference::EmbeddingBags, values: &mut Values) {
    values.extend((0..7).map(|t| (format!("quantized, table {t}"), numbers(&bags.read(t, 0..3).unwrap()))));
    values.insert("quantized, after a lookup".into(), numbers(&bags.lookup(&batch()).unwrap()));
}

fn stores() -> [(&'static str, StoredBagsBuilder); 2] {
    let builder = |dtype| StoredBags::builder(plan(dtype)).learning_rate(0.25);
    let growing = builder(DType::F32).optimizer(Algorithm::RowwiseAdagrad).growing();
    [("fixed", builder(DType::F16).optimizer(Algorithm::Adam)), ("growing", growing)]
}

fn train_stored(bags: &mut StoredBags) {
    let (output, pending) = bags.forward(&batch()).unwrap();
    bags.backward(pending, &output).unwrap();
}

/// Some of these rows have never been written, so that they show how the seed makes first values.
fn stored_values(name: &str, mut bags: StoredBags, values: &mut Values) {
    let ids: &[i64] = if name == "growing" { &[0, 1, 2, 3, 4, -1, i64::MAX] } else { &[0, 1, 2, 3] };
    for (when, table) in [("saved", 0), ("saved", 1), ("after a step", 0), ("after a step", 1)] {
        if (when, table) == ("after a step", 0) {
            train_stored(&mut bags);
        }
        let parts = [None, Some(Slot::Momentum1), Some(Slot::Momentum2)];
        let parts: Vec<Tensor> = parts.into_iter().filter_map(|slot| bags.read(table, slot, ids).ok()).collect();
        values.insert(format!("{name}, {when}, table {table}"), parts.iter().flat_map(numbers).collect());
        let rows = bags.rows(table).unwrap().into_iter();
        let usage = rows.flat_map(|(id, usage)| [id as f64, usage.time as f64, usage.count.into()]);
        values.insert(format!("{name}, {when}, usage {table}"), usage.collect());
    }
}

fn record(folder: &Path) {
    let context = Context::cpu();
    let mut values = Values::new();
    for (name, dtype, optimizer) in trainings() {
        let builder = EmbeddingBags::builder(plan(dtype)).optimizer(optimizer).learning_rate(0.25);
        let mut bags = builder.init_uniform(-1.0, 1.0).seed(3).build(&context).unwrap();
        (0..3).for_each(|_| train(&mut bags));
        bags.save_with(folder.join(format!("{name}.safetensors")), &attachments()).unwrap();
        trained_values(name, bags, &mut values);
    }

    let bags = inference::EmbeddingBags::zeros(&context, quantized_plan().build().unwrap()).unwrap();
    for table in 0..7 {
        let dtype = [DType::F32, DType::F16, DType::BF16].get(table).copied().unwrap_or(DType::F32);
        let rows: Vec<_> = (0..12).map(|at| ((12 * table + at) as f64).sin()).collect();
        bags.update(table, &[0, 1, 2], floats(&context, dtype, &rows).view().reshape(&[3, 4]).unwrap()).unwrap();
    }
    bags.save_with(folder.join("quantized.safetensors"), &attachments()).unwrap();
    quantized_values(&bags, &mut values);

    for (name, builder) in stores() {
        let mut bags = builder.seed(3).init_uniform(-0.5, 1.0).open(&context, folder.join(name)).unwrap();
        (0..3).for_each(|_| train_stored(&mut bags));
        if name == "growing" {
            bags.write(0, None, &[-1], &[1.0f32, 2.0, 3.0]).unwrap();
        }
        bags.checkpoint(b"position").unwrap();
        stored_values(name, bags, &mut values);
        fs::remove_file(folder.join(name).join("lock")).unwrap();
    }
    let lines: Vec<_> = values.iter().map(|(name, list)| format!("{name:?}: {list:?}")).collect();
    fs::write(folder.join("values.json"), format!("{{\n{}\n}}\n", lines.join(",\n"))).unwrap();
}

fn check(folder: &Path) {
    let context = Context::cpu();
    let mut values = Values::new();
    let expected: Values = serde_json::from_slice(&fs::read(folder.join("values.json")).unwrap()).unwrap();
    for (name, dtype, optimizer) in trainings() {
        let (bags, attached) = EmbeddingBags::load_with(&context, folder.join(format!("{name}.safetensors"))).unwrap();
        assert_eq!(bags.plan().to_builder(), plan(dtype).to_builder());
        assert_eq!((bags.optimizer(), attached), (&optimizer, attachments()));
        trained_values(name, bags, &mut values);
    }

    let (bags, attached) = inference::EmbeddingBags::load_with(&context, folder.join("quantized.safetensors")).unwrap();
    assert_eq!((bags.plan().to_builder(), attached), (quantized_plan(), attachments()));
    quantized_values(&bags, &mut values);

    for (name, builder) in stores() {
        // Opening a store writes to it.
        let copy = tempfile::tempdir().unwrap();
        for file in fs::read_dir(folder.join(name)).unwrap().map(Result::unwrap) {
            fs::write(copy.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
        }
        let bags = builder.open(&context, &copy).unwrap();
        assert_eq!(bags.attachment(), b"position");
        stored_values(name, bags, &mut values);
    }
    assert!(values.keys().eq(expected.keys()));
    for (name, expected) in &expected {
        let tolerance = if name.contains("after") { 1e-5 } else { 0.0 };
        assert_close(format_args!("{}: {name}", folder.display()), &values[name], expected, tolerance, tolerance);
    }
}

fn names() {
    fn mean<T: DeserializeOwned + PartialEq + std::fmt::Debug>(names: &str, meanings: &[T]) {
        let read: Vec<T> = names.split(' ').map(|name| serde_json::from_value(name.into()).unwrap()).collect();
        assert_eq!(read, meanings);
    }
    use {Algorithm::*, RateMode::*, WeightDecayMode::*};
    mean("sgd adagrad rowwise_adagrad adam", &[Sgd, Adagrad, RowwiseAdagrad, Adam]);
    mean("partial_rowwise_adam lamb partial_rowwise_lamb", &[PartialRowwiseAdam, Lamb, PartialRowwiseLamb]);
    mean("lars_sgd", &[LarsSgd]);
    mean("none l2 decoupled adagrad_w", &[WeightDecayMode::None, L2, Decoupled, AdagradW]);
    mean("equal favor_rare favor_frequent count_only", &[Equal, FavorRare, FavorFrequent, CountOnly]);
    mean("sum mean none", &[Pooling::Sum, Pooling::Mean, Pooling::None]);
    mean("fatal warning", &[BoundsCheck::Fatal, BoundsCheck::Warning]);
    mean("ignore none", &[BoundsCheck::Ignore, BoundsCheck::None]);
    mean("f32 f16 bf16 u8", &[DType::F32, DType::F16, DType::BF16, DType::U8]);
}
