use crate::{RATING, assert_fails, figures, ratings, score, stdout, train};
use fastrand::Rng;
use fbgemm::tbe::{Algorithm, EmbeddingBags};
use fbgemm_testkit::Suite;
use serde_json::{Value, json};

const ROWS: usize = 2000;
const TEST_ROWS: usize = 4000;

pub fn add(suite: &mut Suite) {
    suite.once("a_wide_weak_log_is_learnt_as_by_logistic_regression", || {
        let report = matches_logistic_regression(&draw(&[4, 12, 40, 150, 600, 3000].repeat(4), 0));
        assert_eq!(report["factors"], false);
    });
    suite.once("amounts_are_learnt_as_by_logistic_regression", || {
        let report = matches_logistic_regression(&draw(&[12, 150], 4));
        assert!(["x0", "x1", "x2", "x3"].iter().all(|name| report["bucketed"].to_string().contains(name)), "{report}");
    });
    suite.once("many_amounts_are_learnt_as_by_logistic_regression", || {
        matches_logistic_regression(&draw(&[], 12));
    });
    suite.once("words_among_numbers_stay_apart", words);
    suite.once("noise_is_not_learnt", noise);
    suite.once("training_options_take_effect", options);
    suite.once("rare_categories_make_room_for_frequent_ones", many_categories);
}

/// A row as its cells, as the indices and values of a regression's inputs, and its label.
struct Sample {
    cells: Vec<String>,
    inputs: Vec<(usize, f64)>,
    label: bool,
}

struct Log {
    names: Vec<String>,
    inputs: usize,
    samples: Vec<Sample>,
}

fn normal(rng: &mut Rng) -> f64 {
    (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0
}

fn sigmoid(logit: f64) -> f64 {
    1.0 / (1.0 + (-logit).exp())
}

/// Columns of ids with small effects, and of amounts whose logarithms count. Every other amount is a whole number.
fn draw(sizes: &[usize], amounts: usize) -> Log {
    let mut rng = Rng::with_seed(5);
    let categories: usize = sizes.iter().sum();
    let mut weights: Vec<_> = (0..categories).map(|_| 0.25 * normal(&mut rng)).collect();
    weights.extend((0..amounts).map(|i| [0.6, -0.5][i % 2]));
    let sample = |_| {
        let mut cells = Vec::new();
        let mut inputs = Vec::new();
        let mut first = 0;
        for &size in sizes {
            let id = (size as f64).powf(rng.f64()) as usize - 1;
            cells.push(id.to_string());
            inputs.push((first + id, 1.0));
            first += size;
        }
        for i in 0..amounts {
            let logarithm = normal(&mut rng);
            cells.push(format!("{:.*}", i % 2 * 4, (5.0 + logarithm).exp()));
            inputs.push((categories + i, logarithm));
        }
        let logit: f64 = inputs.iter().map(|&(i, value)| weights[i] * value).sum();
        Sample { cells, inputs, label: rng.f64() < sigmoid(logit - 1.0) }
    };
    let samples = (0..ROWS + TEST_ROWS).map(sample).collect();
    let names = (0..sizes.len()).map(|i| format!("c{i}")).chain((0..amounts).map(|i| format!("x{i}"))).collect();
    Log { names, inputs: weights.len(), samples }
}

/// The probabilities for `test` by a regression with this L2 penalty, fitted by Newton steps on one weight at a time.
fn regression(log: &Log, training: &[Sample], test: &[Sample], penalty: f64) -> Vec<f64> {
    let mut columns = vec![Vec::new(); log.inputs + 1];
    for (row, sample) in training.iter().enumerate() {
        sample.inputs.iter().chain([&(log.inputs, 1.0)]).for_each(|&(i, value)| columns[i].push((row, value)));
    }
    let mut weights = vec![0.0; columns.len()];
    let mut logits = vec![0.0; training.len()];
    for _ in 0..30 {
        for (i, column) in columns.iter().enumerate() {
            let penalty = if i == log.inputs { 0.0 } else { penalty };
            let mut slope = penalty * weights[i];
            let mut curvature = penalty;
            for &(row, value) in column {
                slope += (sigmoid(logits[row]) - f64::from(training[row].label)) * value;
                curvature += value * value / 4.0;
            }
            weights[i] -= slope / curvature;
            column.iter().for_each(|&(row, value)| logits[row] -= slope / curvature * value);
        }
    }
    let logit = |sample: &Sample| sample.inputs.iter().map(|&(i, value)| weights[i] * value).sum::<f64>();
    test.iter().map(|sample| sigmoid(weights[log.inputs] + logit(sample))).collect()
}

fn matches_logistic_regression(log: &Log) -> Value {
    let csv = |samples: &[Sample]| {
        let rows = samples.iter().map(|sample| format!("{},{}\n", u8::from(sample.label), sample.cells.join(",")));
        format!("label,{}\n{}", log.names.join(","), rows.collect::<String>())
    };
    let (training, test) = log.samples.split_at(ROWS);
    let loss = |probabilities: Vec<f64>| {
        let likelihoods = test.iter().zip(probabilities).map(|(sample, p)| if sample.label { p } else { 1.0 - p });
        -likelihoods.map(f64::ln).sum::<f64>() / test.len() as f64
    };
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    let report = stdout(train(csv(training), &["--save", model.to_str().unwrap()]));
    let ours = loss(score(&model, &csv(test)).0);
    // The command holds a fifth of its rows out.
    let losses = [3.0, 10.0, 30.0].map(|penalty| loss(regression(log, &training[..ROWS / 5 * 4], test, penalty)));
    let rate = training.iter().filter(|sample| sample.label).count() as f64 / ROWS as f64;
    let baseline = loss(vec![rate; TEST_ROWS]);
    assert!(ours < baseline && losses.iter().all(|theirs| ours < theirs + 0.01), "{ours} {losses:?} {baseline}");

    let report: Value = serde_json::from_str(&report).unwrap();
    // The rows that were held out may differ by chance, but they are few.
    let mean = score(&model, &csv(training)).0.iter().sum::<f64>() / ROWS as f64;
    assert!((mean - rate).abs() < 0.006, "{mean} {rate}");
    let entropy = -rate * rate.ln() - (1.0 - rate) * (1.0 - rate).ln();
    assert!((report["baseline_log_loss"].as_f64().unwrap() - entropy).abs() < 0.003, "{report}");
    report
}

fn noise() {
    let mut rng = Rng::with_seed(2);
    let row = |_| format!("{},a{},b{},{}\n", u8::from(rng.u8(..4) == 0), rng.u32(..500), rng.u32(..40), rng.f32());
    let log = format!("label,a,b,c\n{}", (0..1500).map(row).collect::<String>());
    let report: Value = serde_json::from_str(&stdout(train(log, &[]))).unwrap();
    assert!(report["log_loss"].as_f64().unwrap() < report["baseline_log_loss"].as_f64().unwrap() + 0.005, "{report}");
}

/// Most sizes are words, and only those tell the label.
fn words() {
    let size = |i: usize| if i % 10 == 9 { format!("{}.5", i / 10 % 12) } else { ["S", "M"][i % 2].to_owned() };
    let rows: String = (0..400).map(|i| format!("{},{}\n", i % 2, size(i))).collect();
    assert_eq!(figures(train(format!("label,size\n{rows}"), &["--epochs", "2"]))[0], json!(1.0));
}

fn options() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    let run = |flags: &str| {
        let flags: Vec<_> = flags.split_whitespace().collect();
        train(ratings(), &[&RATING[..], &["--save", model.to_str().unwrap()], &flags].concat())
    };
    let usual = figures(run("--epochs 2"));
    assert_eq!(figures(run("--epochs 2 --seed 0")), usual);
    for flags in ["--epochs 1", "--epochs 2 --seed 1", "--epochs 2 --learning-rate 0.01"] {
        assert_ne!(figures(run(flags)), usual, "{flags}");
    }
    let algorithms = [("adagrad", Algorithm::Adagrad), ("adam", Algorithm::Adam), ("sgd", Algorithm::Sgd)];
    for (name, algorithm) in algorithms {
        let report = stdout(run(&format!("--optimizer {name} --dim 5 --epochs 8")));
        let report: Value = serde_json::from_str(&report).unwrap();
        assert!(report["auc"].as_f64() > Some(0.7) && report["epochs"].as_u64() <= Some(8), "{name}: {report}");
        let bags = EmbeddingBags::load(&fbgemm::Context::cpu(), &model).unwrap();
        assert_eq!((bags.optimizer().algorithm, bags.plan().tables()[0].dim), (algorithm, 5));
        assert_eq!(score(&model, &ratings()).0.len(), 600);
    }
    for flags in ["--epochs 0", "--dim 0", "--learning-rate -1", "--learning-rate nan", "--optimizer x"] {
        assert_eq!(run(flags).status.code(), Some(2), "{flags}");
    }
    assert_fails(train("label,a,A,a\n1,x,y,z\n", &[]), &["columns 2 and 4"]);
}

/// The frequent users of the second half come when the vocabulary is full.
fn many_categories() {
    let row = |i: usize| format!("{},request{i},u{}\n", i % 2, i % 10 + i / 2000 * 10);
    let log = format!("label,request,user\n{}", (0..4000).map(row).collect::<String>());
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    let flags = ["--max-categories", "100", "--epochs", "2", "--save", model.to_str().unwrap()];
    assert_eq!(figures(train(log, &flags))[0], json!(1.0));
    let bags = EmbeddingBags::load(&fbgemm::Context::cpu(), &model).unwrap();
    assert_eq!(bags.plan().tables().iter().map(|table| table.rows).collect::<Vec<_>>(), [1, 20]);
}
