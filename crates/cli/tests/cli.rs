//! Runs the command as a user would.

mod bench;
mod files;
mod logs;

use fbgemm::Context;
use fbgemm::tbe::EmbeddingBags;
use fbgemm_testkit::Suite;
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

fn fbgemm(arguments: &[&str]) -> Command {
    // In a GPU bundle the command lies beside this program.
    let beside = std::env::current_exe().unwrap().with_file_name("fbgemm");
    let mut command = Command::new(if beside.is_file() { beside } else { env!("CARGO_BIN_EXE_fbgemm").into() });
    command.args(arguments);
    command
}

fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_fails(output: Output, parts: &[&str]) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{message}");
    parts.iter().for_each(|part| assert!(message.contains(part), "`{part}` is not in: {message}"));
}

fn train(contents: impl AsRef<[u8]>, arguments: &[&str]) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    fbgemm(&["train", "--json", "--device", "cpu"]).arg(file.path()).args(arguments).output().unwrap()
}

/// The figures that must not depend on how a file was saved.
fn figures(output: Output) -> [Value; 3] {
    let report: Value = serde_json::from_str(&stdout(output)).unwrap();
    ["auc", "log_loss", "rows"].map(|key| report[key].clone())
}

fn ratings() -> String {
    let mut rng = fastrand::Rng::with_seed(3);
    let row = |_| {
        let user = rng.usize(..20);
        let tags = ["", "a", "b|c", "a|c"][rng.usize(..4)];
        format!("u{user},{tags},{}.5\n", user / 8 + rng.usize(..3))
    };
    format!("user,tags,rating\n{}", (0..600).map(row).collect::<String>())
}

const RATING: [&str; 4] = ["--label", "rating", "--positive-from", "2.5"];
const QUICK: [&str; 6] = ["--label", "rating", "--positive-from", "2.5", "--epochs", "2"];

fn learns_the_generated_log(device: &str) {
    let model = tempfile::NamedTempFile::new().unwrap();
    let output = fbgemm(&["train", "--json", "--device", device, "--save"]).arg(model.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("generated click log"));
    let report: Value = serde_json::from_str(&stdout(output)).unwrap();
    // Linear weights alone reach 0.66, so this needs the factors.
    assert!(report["auc"].as_f64().unwrap() > 0.73 && report["log_loss"].as_f64().unwrap() < 0.55, "{report}");
    assert_eq!((&report["rows"], &report["device"]), (&200_000.into(), &device.into()));
    let (bags, attachments) = EmbeddingBags::load_with(&Context::cpu(), &model).unwrap();
    assert_eq!(attachments["vocabulary.2"].iter().filter(|&&byte| byte == b'|').count(), bags.plan().tables()[2].rows);
}

fn saved_forms() {
    let plain = ratings();
    let expected = figures(train(&plain, &QUICK));
    assert!(expected[0].as_f64().unwrap() > 0.7 && expected[2] == 600, "{expected:?}");
    let utf16: Vec<u8> =
        format!("\u{feff}{}", plain.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        format!("\u{feff}{plain}"),
        plain.replace('\n', "\r\n"),
        plain.replace('\n', "\r"),
        plain.replace(',', "\t"),
        plain.replace(',', " , "),
        format!("sep=;\n{}", plain.replace(',', ";").replace('.', ",")),
        format!("Ratings, by user\n\n,,\n{plain}\n,,\n"),
        plain.replace('\n', ",,\n\n"),
        plain.to_uppercase(),
        plain.lines().map(|line| line.rsplit(',').collect::<Vec<_>>().join(",") + "\n").collect(),
        plain.lines().map(|line| format!("\"{}\"\n", line.replace(',', "\",\""))).collect(),
        plain.trim_end().to_owned(),
    ];
    let latin1 = plain.replace("\nu", "\n~").bytes().map(|byte| if byte == b'~' { 0xFC } else { byte }).collect();
    for (i, contents) in texts.map(String::into_bytes).into_iter().chain([utf16, latin1]).enumerate() {
        assert_eq!(figures(train(contents, &QUICK)), expected, "form {i}");
    }
}

fn bad_files() {
    let with_line = |line: &str| format!("title\r\n\r\nuser,tags,rating\r\na,b,1\r\n\r\n{line}\r\nc,d,4\r\n");
    assert_fails(train(with_line("a,b"), &RATING), &["line 6 has 2 columns", "header has 3"]);
    assert_fails(train(with_line("a,b,1,2"), &RATING), &["line 6 has 4 columns"]);
    assert_fails(train(with_line("a,\"b,1"), &RATING), &["quote"]);
    assert_fails(train(with_line("a,b,good"), &RATING), &["line 6", "`rating`", "`good`"]);
    assert_fails(train(with_line("a,b,"), &RATING), &["line 6", "empty"]);
    assert_fails(train(ratings(), &["--label", "rating"]), &["line 2", "--positive-from"]);
    assert_fails(train(ratings(), &[]), &["--label", "user, tags, rating"]);
    assert_fails(
        train(ratings(), &[&RATING[..], &["--features", "user,item"]].concat()),
        &["`item`", "user, tags, rating"],
    );
    assert_fails(train(ratings(), &[&RATING[..], &["--features", "RATING"]].concat()), &["is the label"]);
    assert_fails(train(ratings(), &["--label", "rating", "--positive-from", "9"]), &["0 of the 600 rows"]);
    assert_fails(train(ratings() + "Total,,1500\n", &RATING), &["line 602", "totals"]);
    assert_fails(train("", &[]), &["empty"]);
    assert_fails(train("label,a\n", &[]), &["no rows"]);
    assert_fails(train(b"PK\x03\x04\x00\x00", &[]), &["not a text file"]);
    assert_fails(fbgemm(&["train", "no-such.csv"]).output().unwrap(), &["no-such.csv"]);
}

/// The probabilities for a file, and the warnings.
fn score(model: &Path, contents: &str) -> (Vec<f64>, String) {
    let file = model.with_extension("csv");
    std::fs::write(&file, contents).unwrap();
    let output = fbgemm(&["score"]).args([model, &file]).output().unwrap();
    let warnings = String::from_utf8_lossy(&output.stderr).into_owned();
    (stdout(output).lines().map(|line| line.parse().unwrap()).collect(), warnings)
}

fn quantizes_and_scores() {
    let folder = tempfile::tempdir().unwrap();
    let log = ratings();
    let [full, small] = ["full", "small"].map(|name| folder.path().join(name));
    stdout(train(&log, &[&RATING[..], &["--save", full.to_str().unwrap()]].concat()));
    let (scores, warnings) = score(&full, &log);
    let mean = |positive: bool| {
        let own =
            log.lines().skip(1).zip(&scores).filter(|(line, _)| (line.rsplit(',').next() >= Some("2.5")) == positive);
        own.clone().map(|(_, score)| score).sum::<f64>() / own.count() as f64
    };
    assert!(
        scores.len() == 600 && warnings.is_empty() && mean(true) > mean(false) + 0.15,
        "{} {}",
        mean(true),
        mean(false)
    );

    for (bits, row_bytes, tolerance) in [("8", 20, 0.005), ("4", 12, 0.08)] {
        let report = stdout(fbgemm(&["quantize", "--json", "--bits", bits]).args([&full, &small]).output().unwrap());
        let users = &serde_json::from_str::<Value>(&report).unwrap()["tables"][1];
        assert!(
            users["bytes_before"] == 20 * 64 && users["bytes_after"] == 20 * row_bytes && users["rms_error"] != 0.0,
            "{report}"
        );
        fbgemm_testkit::assert_close(bits, &score(&small, &log).0, &scores, 0.0, tolerance);
    }
    assert!(stdout(fbgemm(&["quantize", "--bits", "2"]).args([&full, &small]).output().unwrap()).contains("160 B"));

    // More rows than a batch, without labels and in another order.
    let swapped =
        |line: &str| line.split(',').take(2).fold(String::new(), |rest, cell| format!("{cell};{rest}")) + "\n";
    let rows: String = log.lines().skip(1).map(swapped).collect();
    assert_eq!(score(&full, &format!("Tags;User;\n{}", rows.repeat(8))).0, scores.repeat(8));
    let (found, warnings) = score(&full, "user,tags\nu1,a\nu1,a|new\n\nnew,\n,\n");
    assert!(
        found.len() == 4
            && found[0] == found[1]
            && found[2] == found[3]
            && warnings.contains("1 of the 3 values of `user`")
    );
    assert!(warnings.contains("2 rows, from line 5, have no value"), "{warnings}");

    let file = full.with_extension("csv");
    std::fs::write(&file, "tags,item\na,b\n").unwrap();
    assert_fails(fbgemm(&["score"]).args([&full, &file]).output().unwrap(), &["full.csv", "`user`", "tags, item"]);
    assert_fails(fbgemm(&["score"]).args([&file, &file]).output().unwrap(), &["not a checkpoint"]);
    assert_fails(fbgemm(&["quantize"]).args([&full, &full]).output().unwrap(), &["another file"]);
    stdout(fbgemm(&["quantize", "--pooling", "sum"]).args([&full, &small]).output().unwrap());
    assert_fails(fbgemm(&["score"]).args([&small, &file]).output().unwrap(), &["without --pooling"]);
    EmbeddingBags::load(&Context::cpu(), &full).unwrap().save(&small).unwrap();
    assert_fails(fbgemm(&["score"]).args([&small, &file]).output().unwrap(), &["not a model of `fbgemm train`"]);
}

fn warm_cache() {
    let folder = tempfile::tempdir().unwrap();
    let warm = || {
        fbgemm(&["kernels", "warm", "--arch", "sm_90a", "--module", "gpu,tbe-common"])
            .env("FBGEMM_RS_CACHE", folder.path())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    };
    assert_fails(
        fbgemm(&["kernels", "warm", "--arch", "sm_90a", "--module", "x"]).output().unwrap(),
        &["jagged", "`x`"],
    );
    assert!(stdout(warm().wait_with_output().unwrap()).starts_with("sm_90a: "));
    let entries: Vec<_> = std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    // Two processes fill the same gaps at once.
    entries[..4].iter().for_each(|entry| std::fs::remove_file(entry).unwrap());
    for process in [warm(), warm()] {
        stdout(process.wait_with_output().unwrap());
    }
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), entries.len());
    std::fs::write(&entries[0], b"damaged").unwrap();
    let report = stdout(warm().wait_with_output().unwrap());
    assert!(report.contains(&format!(" {} kernels", entries.len())) && report.contains(" 1 of them new"), "{report}");
}

/// Lays the toolkit out as pip does, as the user's own packages.
fn finds_pips_nvrtc(toolkit: PathBuf) {
    let base = tempfile::tempdir().unwrap();
    let mut ask = Command::new("python3");
    ask.args(["-c", "import site; print(site.getusersitepackages(), end='')"]).env("PYTHONUSERBASE", base.path());
    let vendor = PathBuf::from(stdout(ask.output().unwrap())).join("nvidia");
    std::fs::create_dir_all(&vendor).unwrap();
    std::os::unix::fs::symlink(toolkit, vendor.join("cu13")).unwrap();
    let mut doctor = fbgemm(&["doctor"]);
    let report = stdout(doctor.env_remove("CUDA_HOME").env("PYTHONUSERBASE", base.path()).output().unwrap());
    assert!(report.contains("NVRTC 13."), "{report}");
}

/// Each folder has a release's model of `rows.csv`, its copy in 4 bits, and what they gave for those rows.
fn released_models() {
    let releases = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/releases");
    assert!(releases.join(env!("CARGO_PKG_VERSION")).is_dir(), "this version has no models yet");
    for folder in std::fs::read_dir(&releases).unwrap().map(|folder| folder.unwrap().path()) {
        let numbers = |text: String| text.lines().map(|line| line.parse().unwrap()).collect::<Vec<f64>>();
        for name in ["trained", "quantized"] {
            let expected = numbers(std::fs::read_to_string(folder.join(format!("{name}.txt"))).unwrap());
            let files = [format!("{name}.safetensors"), "rows.csv".into()].map(|file| folder.join(file));
            let scores = numbers(stdout(fbgemm(&["score"]).args(files).output().unwrap()));
            fbgemm_testkit::assert_close(name, &scores, &expected, 0.0, 1e-5);
        }
    }
    let newer = tempfile::NamedTempFile::new().unwrap();
    let from = br#""version":1"#;
    let mut bytes = std::fs::read(releases.join("0.1.0/trained.safetensors")).unwrap();
    let at = bytes.windows(from.len()).rposition(|window| window == from).unwrap();
    bytes[at + from.len() - 1] = b'9';
    std::fs::write(&newer, bytes).unwrap();
    let output = fbgemm(&["score"]).arg(newer.path()).arg(releases.join("0.1.0/rows.csv")).output().unwrap();
    assert_fails(output, &["the model has version 9", "upgrade"]);
}

fn main() {
    let mut suite = Suite::from_arguments();
    let has_gpu = || fbgemm::open(fbgemm::Device::Cuda(0)).is_ok();
    suite.once("learns_the_generated_log", || learns_the_generated_log("cpu"));
    suite.given("cuda", has_gpu, "learns_the_generated_log", || learns_the_generated_log("cuda"));
    suite.once("files_as_people_save_them_give_one_result", saved_forms);
    suite.once("bad_files_name_the_cause_and_line", bad_files);
    suite.once("quantizes_and_scores", quantizes_and_scores);
    suite.once("every_releases_models_score_alike", released_models);
    suite.once("reads_criteo_layout", || {
        let row = |i: usize| format!("{}\t{}{}\t{:x}\t\n", i % 2, i % 7, "\t".repeat(36), 0xabc + i % 2);
        let log: String = (0..200).map(row).collect();
        let [auc, _, rows] = figures(train(&log, &["--features", "c25,I1"]));
        assert_eq!((auc, rows), (1.0.into(), 200.into()));
        let folder = tempfile::tempdir().unwrap();
        let model = &folder.path().join("model");
        assert_eq!(figures(train(&log, &["--save", model.to_str().unwrap()]))[2], 200);
        let unlabelled: String = log.lines().map(|line| format!("{}\n", &line[2..])).collect();
        assert_eq!(score(model, &unlabelled).0, score(model, &log).0);
    });
    suite.once("a_missing_gpu_says_what_to_install", || {
        assert_fails(
            fbgemm(&["train", "--device", "cuda"]).env("CUDA_VISIBLE_DEVICES", "").output().unwrap(),
            &["NVIDIA driver"],
        );
    });
    suite.once("doctor_reports_the_machine", || {
        let report = stdout(
            fbgemm(&["doctor"])
                .env("FBGEMM_RS_COMPILER", "/no/such.so")
                .env("FBGEMM_RS_CACHE", "/some/cache")
                .output()
                .unwrap(),
        );
        for part in [
            &format!("SIMD level    {}", Context::cpu().simd()),
            "threads",
            "CUDA",
            "missing: FBGEMM_RS_COMPILER=/no/such.so",
            "/some/cache",
        ] {
            assert!(report.contains(part), "`{part}` is not in: {report}");
        }
    });
    suite.given(
        "sm_90a",
        || fbgemm_gpu::cuda::compiler(&fbgemm_codegen::Target::Cuda(90)).is_ok(),
        "warm_fills_and_mends_the_cache",
        warm_cache,
    );
    let toolkit =
        std::env::var_os("CUDA_HOME").map(PathBuf::from).filter(|home| home.join("lib/libnvrtc.so.13").exists());
    let found = toolkit.is_some();
    suite.given("pip-nvrtc", || found, "is_found_among_pythons_packages", || finds_pips_nvrtc(toolkit.unwrap()));
    files::add(&mut suite);
    logs::add(&mut suite);
    bench::add(&mut suite);
    suite.run()
}
