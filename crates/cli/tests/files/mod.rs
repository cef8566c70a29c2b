//! A model is whole or refused, and no command writes over what it reads.

use crate::{assert_fails, fbgemm, stdout};
use fbgemm_testkit::Suite;
use serde_json::{Value, json};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use tempfile::TempDir;

pub fn add(suite: &mut Suite) {
    suite.once("no_command_overwrites_its_input", inputs_stay);
    suite.once("every_command_refuses_a_damaged_model", damaged);
    suite.once("copying_over_a_model_in_use_changes_no_score", copied_over);
    suite.once("inspect_shows_what_a_checkpoint_holds", inspects);
    suite.once("inspect_shows_and_verifies_a_store", inspects_a_store);
    suite.once("quantize_takes_another_programs_file", foreign);
}

fn within(folder: &TempDir, line: &str) -> Command {
    let mut command = fbgemm(&line.split(' ').collect::<Vec<_>>());
    command.current_dir(folder);
    command
}

fn report(folder: &TempDir, line: &str) -> Value {
    serde_json::from_str(&stdout(within(folder, line).arg("--json").output().unwrap())).unwrap()
}

/// A folder with `log.csv`, and `model` trained on it.
fn trained() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let rows: String = (0..200).map(|i| format!("{},u{},q{}\n", i % 2, i % 10, i % 7)).collect();
    fs::write(folder.path().join("log.csv"), format!("label,user,query\n{rows}")).unwrap();
    report(&folder, "train log.csv --device cpu --epochs 2 --save model");
    folder
}

fn inputs_stay() {
    let folder = trained();
    let path = |name: &str| folder.path().join(name);
    fs::write(path("forward.json"), "{}").unwrap();
    for name in ["log.csv", "model"] {
        std::os::unix::fs::symlink(name, path(&format!("soft-{name}"))).unwrap();
        fs::hard_link(path(name), path(&format!("hard-{name}"))).unwrap();
    }
    std::os::unix::fs::symlink(".", path("here")).unwrap();
    let contents = || ["log.csv", "model", "forward.json"].map(|name| fs::read(path(name)).unwrap());
    let before = contents();
    for line in [
        "train log.csv --save log.csv",
        "train log.csv --save ./here/log.csv",
        "train soft-log.csv --save log.csv",
        "train log.csv --save hard-log.csv",
        "train - --save log.csv",
        "train /dev/stdin --save soft-log.csv",
        "quantize soft-model model",
        "quantize model hard-model",
        "bench device --tbe-config forward.json --plot here/forward.json",
        "bench inference --tbe-config /dev/stdin --plot log.csv",
    ] {
        let output = within(&folder, line).stdin(File::open(path("log.csv")).unwrap()).output().unwrap();
        assert_fails(output, &["is the input", "another file"]);
    }
    for (line, name) in
        [("score model log.csv", "log.csv"), ("score model log.csv", "model"), ("inspect model", "model")]
    {
        let appended = File::options().append(true).open(path(name)).unwrap();
        assert_fails(within(&folder, line).stdout(appended).output().unwrap(), &["standard output is the input"]);
    }
    let piped = within(&folder, "train /dev/stdin --save log.csv").stdin(Stdio::piped()).output().unwrap();
    assert_fails(piped, &["--save log.csv is no checkpoint", "piped"]);
    assert!(contents() == before);

    // A trace's name is known only once the phases are.
    let config = r#"{"T": 1, "E": 9, "D": 4, "mixed_dim": false, "weighted": false, "batch_params": {"B": 2},
        "pooling_params": {"L": 1}, "indices_params": {"heavy_hitters": [], "zipf_q": 0.5, "zipf_s": 1.1}}"#;
    fs::write(path("forward.json"), config).unwrap();
    let flags = "--device cpu --bench-iterations 1 --bench-export-trace --bench-trace-url {phase}.json";
    let output = within(&folder, &format!("bench device --tbe-config forward.json {flags}")).output().unwrap();
    assert_fails(output, &["--bench-trace-url forward.json is the input"]);
    assert_eq!(fs::read_to_string(path("forward.json")).unwrap(), config);
}

fn damaged() {
    let folder = trained();
    let model = folder.path().join("model");
    let mut bytes = fs::read(&model).unwrap();
    let (length, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    bytes[8 + length + header.info("tables.0.weights").unwrap().data_offsets.0 + 3] ^= 0x40;
    fs::write(&model, bytes).unwrap();
    for line in ["score model log.csv", "quantize model small", "inspect model"] {
        let output = within(&folder, line).output().unwrap();
        assert!(output.stdout.is_empty());
        assert_fails(output, &["model is damaged", "`tables.0.weights`"]);
    }
    assert!(!folder.path().join("small").exists());
}

fn copied_over() {
    const ROWS: usize = 100_000;
    let folder = trained();
    let mut command = within(&folder, "score model /dev/stdin");
    let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = process.stdin.take().unwrap();
    let output = BufReader::new(process.stdout.take().unwrap());
    let scores = std::thread::spawn(|| output.lines().map(Result::unwrap).collect::<Vec<_>>());
    // These are more than a pipe holds, so the model is open once they are written.
    let rows = "1,u1,q1\n".repeat(ROWS);
    write!(input, "label,user,query\n{rows}").unwrap();
    fs::write(folder.path().join("model"), "").unwrap();
    input.write_all(rows.as_bytes()).unwrap();
    drop(input);
    assert!(process.wait().unwrap().success());
    let scores = scores.join().unwrap();
    assert!(scores.len() == 2 * ROWS && scores.iter().all(|score| *score == scores[0]));
}

fn inspects() {
    let folder = trained();
    let full = report(&folder, "inspect model");
    assert!(full["kind"] == "training" && full["checksums"] == true && full["step"].as_i64() > Some(0), "{full}");
    assert!(full["tables"][1]["type"] == "f32" && full["attachments"]["model"].as_u64() > Some(0), "{full}");
    let after = &report(&folder, "quantize model small --bits 4")["tables"][1]["bytes_after"];
    let small = report(&folder, "inspect small");
    assert!(small["kind"] == "serving" && small["attachments"] == full["attachments"], "{small}");
    assert!(small["tables"][1]["type"] == "int4" && small["tables"][1]["bytes"] == *after, "{small}");

    let released = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/releases/0.1.0/trained.safetensors");
    let text = stdout(fbgemm(&["inspect"]).arg(released).output().unwrap());
    assert!(text.contains("rowwise_adagrad") && text.contains("cannot be verified"), "{text}");
    assert_fails(within(&folder, "inspect log.csv").output().unwrap(), &["log.csv is not a checkpoint"]);
}

fn inspects_a_store() {
    let folder = tempfile::tempdir().unwrap();
    let store = folder.path().join("store");
    let plan = fbgemm::tbe::Plan::builder().table(9, 2).build().unwrap();
    let mut bags = fbgemm::cache::StoredBags::builder(plan).growing().open(&fbgemm::Context::cpu(), &store).unwrap();
    let row = [1234.5f32, -6789.25];
    bags.write(0, None, &[1 << 40], &row).unwrap();
    bags.checkpoint(b"abc").unwrap();
    drop(bags);
    let found = report(&folder, "inspect store");
    assert_eq!(found["tables"], json!([{"name": null, "rows": null, "dim": 2, "type": "f32", "stored_rows": 1}]));
    assert!(found["kind"] == "store" && found["attachment_bytes"] == 3, "{found}");
    assert!(stdout(within(&folder, "inspect store").output().unwrap()).contains("growing"));

    for path in store.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let mut bytes = fs::read(&path).unwrap();
        if let Some(at) = bytes.windows(8).position(|window| window == row.map(f32::to_le_bytes).as_flattened()) {
            bytes[at] ^= 1;
            fs::write(path, bytes).unwrap();
        }
    }
    assert_fails(within(&folder, "inspect store").output().unwrap(), &["damaged"]);
}

fn foreign() {
    use safetensors::tensor::{Dtype, TensorView};
    let folder = tempfile::tempdir().unwrap();
    let bytes = [1.0f32, 2.0, 3.0, 4.0].map(f32::to_le_bytes);
    let tensors = [("users", vec![2, 2]), ("bias", vec![4]), ("items", vec![1, 4])];
    let views = tensors.map(|(name, shape)| (name, TensorView::new(Dtype::F32, shape, bytes.as_flattened()).unwrap()));
    fs::write(folder.path().join("theirs"), safetensors::serialize(views, None).unwrap()).unwrap();

    let output = within(&folder, "quantize theirs ours").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("left out: bias"));
    assert!(stdout(output).contains("users"));
    assert_eq!(report(&folder, "inspect theirs")["other_tensors"], json!(["bias"]));
    assert_fails(within(&folder, "quantize theirs ours --bits 2").output().unwrap(), &["table `users`"]);
    assert_fails(
        within(&folder, "quantize theirs ours --tables x").output().unwrap(),
        &["--tables", "`items`, `users`"],
    );
    report(&folder, "quantize theirs ours --bits 2 --tables items --pooling mean");
    let table =
        json!({"name": "items", "rows": 1, "dim": 4, "type": "int2", "pooling": "mean", "bytes": 5, "features": [0]});
    assert_eq!(report(&folder, "inspect ours")["tables"], json!([table]));
}
