//! `fbgemm bench`. Each run checks its own results against a reference, so that success means they are right.

use crate::{assert_fails, fbgemm, stdout};
use fbgemm_testkit::Suite;
use serde_json::{Value, json};
use std::process::Output;

const SMALL: &str = "--tbe-num-tables 3 --tbe-num-embeddings 500 --tbe-embedding-dim 16 --tbe-batch-size 40";

pub fn add(suite: &mut Suite) {
    for device in ["cpu", "cuda"] {
        let present = move || device == "cpu" || fbgemm::open(fbgemm::Device::Cuda(0)).is_ok();
        suite.given(device, present, "bench_runs_a_production_list", move || production_list(device));
        suite.given(device, present, "bench_runs_each_kind_of_training", move || training(device));
        suite.given(device, present, "bench_runs_tables_that_live_elsewhere", move || tiers(device));
        suite.given(device, present, "bench_runs_inference_and_operators", move || others(device));
    }
    suite.once("bench_counts_bytes_and_writes_files", bytes_and_files);
    suite.once("bench_takes_the_flags_and_the_file_of_a_fit", fit);
    suite.once("bench_names_bad_flags", bad_flags);
}

fn bench(line: &str) -> Output {
    fbgemm(&["bench"]).args(line.split_whitespace()).output().unwrap()
}

fn report(device: &str, line: &str) -> Value {
    let iterations = if line.contains("--bench-iterations") { "" } else { "--bench-iterations 2" };
    let report: Value =
        serde_json::from_str(&stdout(bench(&format!("{line} --json --device {device} {iterations}")))).unwrap();
    for phase in report["phases"].as_array().unwrap() {
        let times =
            ["min_us", "p10_us", "median_us", "p90_us", "p99_us", "max_us"].map(|key| phase[key].as_f64().unwrap());
        assert!(times[0] > 0.0 && times.is_sorted() && phase["share_of_floor"].as_f64().unwrap() > 0.0, "{phase}");
    }
    report
}

fn of_phases(report: &Value, key: &str) -> Value {
    report["phases"].as_array().unwrap().iter().map(|phase| phase[key].clone()).collect()
}

fn production_list(device: &str) {
    let found = report(
        device,
        "device-with-speclist --tbe-num-tables 5 --tbe-num-embeddings-list 169694,66932,371705,335,101083 \
         --tbe-embedding-dim-list 128,128,128,128,128 --tbe-batch-sizes-list 512,512,256,512,128 \
         --pooling-list 4.45,8.08,1.55,9.1,37.09 --tbe-indices-zipf 2.75 0.89 --tbe-indices-hitters 0.0032,0.0023,0.0022 \
         --tbe-indices-dtype 64 --tbe-offsets-dtype 64 --tbe-pooling-size 21 --tbe-pooling-vl-sigma 35 \
         --tbe-pooling-vl-dist normal --emb-pooling-mode sum --row-wise --emb-weights-dtype fp16 --emb-cache-dtype fp16 \
         --emb-stochastic-rounding --bench-warmup-iterations 2 --bench-iterations 10",
    );
    assert_eq!((&found["workload"]["vbe"], &found["workload"]["bags"]), (&json!(true), &json!(1920)));
    assert_eq!(
        (of_phases(&found, "name"), of_phases(&found, "iterations")),
        (json!(["lookup", "forward", "backward"]), json!([10, 10, 10]))
    );
}

fn training(device: &str) {
    for (flags, optimizer) in [
        ("--no-row-wise --tbe-mixed-dim --emb-pooling-mode mean --weighted-num-requires-grad 2", json!("adagrad")),
        (
            "--optimizer lamb --tbe-batch-vbe-sigma 9 --tbe-batch-vbe-ranks 3 --tbe-feature-table-map 2,0,1,0",
            json!("lamb"),
        ),
        (
            "--optimizer partial-rowwise-adam --emb-pooling-mode none --tbe-indices-dtype 32 --tbe-pooling-vl-sigma 3",
            json!("partial-rowwise-adam"),
        ),
        (
            "--optimizer lars-sgd --emb-bounds-check 0 --emb-output-dtype bf16 --bench-flush-gpu-cache-size 1",
            json!("lars-sgd"),
        ),
        ("--emb-op-type dense --tbe-weighted --tbe-embedding-specs [(9,4),(70,12),(5,1)]", Value::Null),
    ] {
        assert_eq!(report(device, &format!("device {SMALL} {flags}"))["workload"]["optimizer"], optimizer);
    }
}

fn tiers(device: &str) {
    let folder = tempfile::tempdir().unwrap();
    let files =
        format!("--emb-op-type ssd --ssd-prefix {}/tables --weighted-num-requires-grad 1", folder.path().display());
    for flags in [&files, "--emb-location managed_caching --cache-load-factor 0.1", "--emb-location managed"] {
        assert_eq!(of_phases(&report(device, &format!("device {SMALL} {flags}")), "iterations"), json!([2, 2, 2]));
    }
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0, "files were left behind");
}

fn others(device: &str) {
    for flags in [
        "--tbe-weighted --emb-bounds-check 3",
        "--emb-weights-dtype int2 --emb-pooling-mode mean",
        "--emb-weights-dtype fp8 --emb-pooling-mode none",
    ] {
        assert_eq!(of_phases(&report(device, &format!("inference {SMALL} {flags}")), "name"), json!(["forward"]));
    }
    let names = of_phases(&report(device, "ops --samples 8"), "name");
    let mut modules: Vec<_> =
        names.as_array().unwrap().iter().filter_map(|name| name.as_str()?.split('/').next()).collect();
    assert_eq!(modules.len(), if device == "cuda" { 39 } else { 37 });
    modules.dedup();
    let everywhere = "jagged sparse layout quantize metrics pruning genai-quantize genai-moe genai-attention";
    assert_eq!(modules.join(" "), everywhere.to_owned() + if device == "cuda" { " genai-comm" } else { "" });
    assert_eq!(
        of_phases(&report(device, "ops BMM --samples 1"), "name"),
        json!(["jagged/dense_bmm", "jagged/jagged_bmm"])
    );
}

fn bytes_and_files() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().display();
    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    let files =
        format!("--plot {path}/plot.svg --bench-export-trace --bench-trace-url {path}/{{emb_op_type}}-{{phase}}.json");
    // One row of each table gets all lookups.
    let found = report("cpu", &format!("device {SMALL} --tbe-indices-hitters 1 --emb-weights-dtype fp16 {files}"));
    let output = 120.0 * 16.0 * 4.0;
    let batch = (2400.0 + 121.0) * 8.0;
    let rows = 3.0 * 32.0;
    let counted = output + 2400.0 * 32.0;
    let least = output + batch + rows;
    assert_eq!(of_phases(&found, "counted_bytes"), json!([counted, counted, 2.0 * counted]));
    assert_eq!(of_phases(&found, "least_bytes"), json!([least, least, least + rows + 2.0 * 3.0 * 4.0]));
    let trace: Value = serde_json::from_str(&read("split-backward.json")).unwrap();
    let calls: Vec<_> = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X").collect();
    assert!(calls.len() == 2 && calls.iter().any(|call| call["dur"] == found["phases"][2]["max_us"]), "{trace}");
    assert!(["<svg", "backward", "of floor"].iter().all(|part| read("plot.svg").contains(part)));
}

fn fit() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let row = |at: usize| {
        format!("{},u{},{}\n", at % 5, if at.is_multiple_of(4) { 0 } else { at % 200 }, ["a|b", "a"][at % 2])
    };
    std::fs::write(&file, format!("label,user,tags\n{}", (0..4000).map(row).collect::<String>())).unwrap();
    let flags = stdout(bench(&format!("fit {}", file.path().display())));
    for part in ["--tbe-num-embeddings-list 2,151 --pooling-list 1.5,1 ", "--tbe-indices-hitters 0.25,0.005,"] {
        assert!(flags.contains(part), "{flags}");
    }
    std::fs::write(&file, format!("\u{feff}{}", stdout(bench(&format!("fit --json {}", file.path().display())))))
        .unwrap();
    for given in [flags, format!("--tbe-config {}", file.path().display())] {
        let workload = &report("cpu", &format!("device-with-speclist {given}"))["workload"];
        assert_eq!(workload["tables"], json!([[2, 128], [151, 128]]));
        assert!(workload["lookups"].as_u64().unwrap().abs_diff(512 * 5 / 2) < 50, "{workload}");
    }
}

fn bad_flags() {
    for (flags, parts) in [
        (
            "--tbe-num-tables 3 --tbe-num-embeddings-list 5,6",
            &["--tbe-num-embeddings-list has 2", "3 tables by --tbe-num-tables"][..],
        ),
        ("--tbe-num-embeddings-list 5,6 --tbe-embedding-dim-list 4", &["--tbe-embedding-dim-list has 1", "2 tables"]),
        ("--tbe-num-tables 2 --pooling-list 1,2,3", &["--pooling-list has 3", "2 features"]),
        ("--tbe-batch-sizes-list 1,2", &["--tbe-batch-sizes-list has 2", "32 features"]),
        (
            "--tbe-num-embeddings-list 4000000000000",
            &["2.0 PB  1 tables of up to 4000000000000 x 128, by --tbe-num-embeddings-list"],
        ),
        ("--tbe-num-embeddings 18446744073709551615 --tbe-embedding-dim 18446744073709551615", &["this needs about"]),
        ("--tbe-batch-size 100000 --bench-iterations 100000", &["100000 batches", "--bench-num-requests"]),
        ("--tbe-batch-size 100000000", &["--tbe-batch-size", "3200000000 bags"]),
        ("--tbe-embedding-dim 0", &["--tbe-embedding-dim must be above 0"]),
        ("--tbe-feature-table-map 0,32", &["--tbe-feature-table-map has 32"]),
        ("--tbe-indices-hitters 0.8,0.7", &["--tbe-indices-hitters", "1.5"]),
        ("--tbe-pooling-size nan", &["--tbe-pooling-size", "NaN"]),
        ("--weighted-num-requires-grad 33", &["--weighted-num-requires-grad is 33"]),
        ("--emb-weights-dtype int4", &["--emb-weights-dtype", "int4"]),
        ("--emb-op-type ssd --cache-load-factor 2", &["--cache-load-factor", "but is 2"]),
        ("--tbe-config /dev/null", &["--tbe-config /dev/null"]),
        ("--tbe-config tables.yaml", &["--tbe-config tables.yaml", "only JSON"]),
        ("--plot /dev/null/plot.svg", &["--plot is in /dev/null"]),
    ] {
        assert_fails(bench(&format!("device --device cpu {flags}")), parts);
    }
    assert_fails(bench("ops nothing"), &["`nothing`", "jagged/softmax"]);
}
