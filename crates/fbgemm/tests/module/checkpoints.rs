use fbgemm::tbe::{Algorithm, Attachments, Counter, EmbeddingBags, Optimizer, Plan};
use fbgemm::{Context, DType, ErrorKind};
use fbgemm_testkit::tbe::{Case, Spec};
use fbgemm_testkit::{Suite, assert_error, to_f64};
use std::fs;

fn train(bags: &mut EmbeddingBags, case: &mut Case) {
    for _ in 0..2 {
        case.draw_batch();
        let (output, saved) = bags.forward(&case.inputs(bags.context()).batch()).unwrap();
        bags.backward(&saved, &output).unwrap();
    }
}

fn small() -> EmbeddingBags {
    let plan = Plan::builder().table(5, 3).table(0, 2).build().unwrap();
    EmbeddingBags::builder(plan).optimizer(Algorithm::Adam).build(&Context::cpu()).unwrap()
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("training_resumes_bit_for_bit", resumes);
    suite.once("checkpoints_are_plain_safetensors", || {
        let bags = small();
        let file = tempfile::NamedTempFile::new().unwrap();
        bags.save(&file).unwrap();
        let bytes = fs::read(&file).unwrap();
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        let table = tensors.tensor("tables.0.weights").unwrap();
        assert_eq!((table.shape(), table.data()), (&[5, 3][..], bags.table(0).unwrap().as_bytes().unwrap()));
        assert_eq!(tensors.tensor("tables.1.momentum2").unwrap().shape(), [0, 2]);
    });
    suite.once("bad_files_are_explained", bad_files);
    suite.once("a_failed_save_leaves_nothing_behind", || {
        let folder = tempfile::tempdir().unwrap();
        let occupied = folder.path().join("folder");
        fs::create_dir(&occupied).unwrap();
        assert_error(small().save(&occupied), ErrorKind::Io, &["save", "cannot write", "folder"]);
        assert_error(small().save(folder.path().join("no/such")), ErrorKind::Io, &["no/such"]);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    });
    suite.once("readers_only_see_whole_checkpoints", || {
        let bags = small();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model");
        bags.save(&path).unwrap();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (0..30).for_each(|_| bags.save(&path).unwrap()));
            while !writer.is_finished() {
                EmbeddingBags::load(bags.context(), &path).unwrap();
            }
        });
    });
}

fn resumes(context: &Context) {
    let mut counting = Optimizer::new(Algorithm::RowwiseAdagrad);
    counting.counter = Some(Counter::default());
    for (table_dtype, optimizer) in [(DType::F16, Algorithm::Adam.into()), (DType::BF16, counting)] {
        let spec = Spec { table_dtype, ..Spec::default() };
        let mut case = Case::new(spec.clone());
        let mut same_case = Case::new(spec);
        let folder = tempfile::tempdir().unwrap();
        let [middle, straight, resumed] = ["middle", "straight", "resumed"].map(|name| folder.path().join(name));
        let build = || {
            EmbeddingBags::builder(case.plan.to_builder().build().unwrap())
                .optimizer(optimizer)
                .seed(5)
                .learning_rate(0.3)
                .build(context)
        };
        let mut first = build().unwrap();
        let mut second = build().unwrap();
        let attachments = Attachments::from([("words".to_owned(), b"abc".to_vec()), ("nothing".to_owned(), vec![])]);

        train(&mut first, &mut case);
        train(&mut first, &mut case);
        first.save(&straight).unwrap();

        train(&mut second, &mut same_case);
        second.save_with(&middle, &attachments).unwrap();
        let (mut second, loaded) = EmbeddingBags::load_with(context, &middle).unwrap();
        assert_eq!((loaded, second.optimizer()), (attachments, &optimizer));
        let table_at_save = to_f64(context, second.table(0).unwrap());
        train(&mut second, &mut same_case);
        second.save(&resumed).unwrap();

        assert!(table_at_save != to_f64(context, second.table(0).unwrap()), "nothing was trained");
        assert!(fs::read(&straight).unwrap() == fs::read(&resumed).unwrap());
        let on_cpu = EmbeddingBags::load(&Context::cpu(), &middle).unwrap();
        assert_eq!(to_f64(on_cpu.context(), on_cpu.table(0).unwrap()), table_at_save);
    }
}

fn bad_files() {
    let file = tempfile::NamedTempFile::new().unwrap();
    small().save(&file).unwrap();
    let good = fs::read(&file).unwrap();
    let load = |bytes: &[u8]| fs::write(&file, bytes).map(|()| EmbeddingBags::load(&Context::cpu(), &file)).unwrap();
    let replaced = |from: &str, to: &str| {
        let at = good.windows(from.len()).position(|window| window == from.as_bytes()).unwrap();
        [&good[..at], to.as_bytes(), &good[at + from.len()..]].concat()
    };
    let explained = |bytes: &[u8], why| assert_error(load(bytes), ErrorKind::Format, &["load", why]);

    (0..good.len()).for_each(|len| explained(&good[..len], "cut short"));
    explained(&[&good[..], b"x"].concat(), "is damaged");
    explained(b"userId,movieId,rating\n1,1,4.0\n", "not a safetensors file");
    explained(&replaced("fbgemm-rs", "somethin'"), "not a checkpoint of fbgemm-rs");
    explained(&replaced("embedding_bags", "something_else"), "something_else");
    explained(&replaced(r#"version\":1"#, r#"version\":2"#), "format version 2");
    explained(&replaced(r#"rows\":5"#, r#"rows\":9"#), "no tensor `tables.0.momentum1`");
    explained(&replaced(r#"dim\":3"#, r#"dim\":0"#), "damaged description");
    explained(&replaced(r#"beta1\":0.9"#, r#"beta1\":0.8"#), "header does not match its checksum");
    assert_error(EmbeddingBags::load(&Context::cpu(), "no-such-file"), ErrorKind::Io, &["no-such-file"]);
}
