use crate::{QUICK, RATING, assert_fails, fbgemm, figures, ratings, score, stdout, train};
use fbgemm_testkit::Suite;
use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType, DoubleType, Int64Type};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use std::io::Write;
use std::process::{Output, Stdio};
use std::sync::Arc;

pub fn add(suite: &mut Suite) {
    suite.once("gzip_parquet_and_pipes_give_one_result", containers);
    suite.once("files_without_a_header_go_by_position", positions);
    suite.once("an_open_quote_is_an_error_with_its_line", quotes);
    suite.once("score_prints_a_line_for_each_row", line_for_row);
    suite.once("doubtful_numbers_get_a_warning", doubtful_numbers);
    suite.once("fit_needs_no_label", fit);
    suite.once("criteos_layout_is_known_by_the_first_row_alone", criteo);
    suite.once("no_row_of_data_is_taken_for_the_header", data_is_no_header);
    suite.once("whole_decimals_in_parquet_are_plain_ids", whole_decimals);
}

/// The input must fit in a pipe.
fn piped(arguments: &[&str], input: impl AsRef<[u8]>) -> Output {
    let mut command = fbgemm(arguments);
    let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    process.stdin.take().unwrap().write_all(input.as_ref()).unwrap();
    process.wait_with_output().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// The ratings in two row groups, with their tags as lists.
fn parquet(compression: Compression) -> Vec<u8> {
    let schema = "message log {
        required binary user (STRING);
        required group tags (LIST) { repeated group list { required binary element (STRING); } }
        required double rating;
    }";
    let schema = Arc::new(parquet::schema::parser::parse_message_type(schema).unwrap());
    let properties = Arc::new(WriterProperties::builder().set_compression(compression).build());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, properties).unwrap();
    let text = ratings();
    let rows: Vec<Vec<_>> = text.lines().skip(1).map(|line| line.split(',').collect()).collect();
    for rows in rows.chunks(400) {
        let users: Vec<ByteArray> = rows.iter().map(|row| row[0].into()).collect();
        let ratings: Vec<f64> = rows.iter().map(|row| row[2].parse().unwrap()).collect();
        // An empty list has one entry, which is not defined.
        let entries = rows.iter().flat_map(|row| row[1].split('|').enumerate());
        let repeats: Vec<_> = entries.clone().map(|(i, _)| i16::from(i > 0)).collect();
        let defined: Vec<_> = entries.clone().map(|(_, tag)| i16::from(!tag.is_empty())).collect();
        let tags: Vec<ByteArray> = entries.filter(|(_, tag)| !tag.is_empty()).map(|(_, tag)| tag.into()).collect();
        let mut group = writer.next_row_group().unwrap();
        for index in 0..3 {
            let mut column = group.next_column().unwrap().unwrap();
            let written = match index {
                0 => column.typed::<ByteArrayType>().write_batch(&users, None, None),
                1 => column.typed::<ByteArrayType>().write_batch(&tags, Some(&defined), Some(&repeats)),
                _ => column.typed::<DoubleType>().write_batch(&ratings, None, None),
            };
            written.unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    writer.into_inner().unwrap()
}

fn containers() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    let model = model.to_str().unwrap();
    let plain = ratings().into_bytes();
    let expected = figures(train(&plain, &[&QUICK[..], &["--save", model]].concat()));
    let scores = stdout(piped(&["score", model, "-"], &plain));
    assert_eq!(scores.lines().count(), 600);
    let members = [gzip(&plain[..1000]), gzip(&plain[1000..])].concat();
    let codecs = [Compression::SNAPPY, Compression::GZIP(Default::default()), Compression::ZSTD(Default::default())];
    for (i, contents) in [plain.clone(), members].into_iter().chain(codecs.map(parquet)).enumerate() {
        assert_eq!(figures(train(&contents, &QUICK)), expected, "form {i}");
        let arguments = [&["train", "-", "--json", "--device", "cpu"], &QUICK[..]].concat();
        assert_eq!(figures(piped(&arguments, &contents)), expected, "form {i}");
        assert_eq!(stdout(piped(&["score", model, "-"], &contents)), scores, "form {i}");
    }

    let whole = gzip(&plain);
    assert_fails(piped(&["score", model, "-"], &whole[..whole.len() / 2]), &["standard input"]);
    let whole = parquet(Compression::UNCOMPRESSED);
    assert_fails(train(&whole[..whole.len() - 9], &QUICK), &["Parquet"]);
    assert_fails(train(&whole, &RATING[..2]), &["row 1", "--positive-from"]);
    for at in (4..whole.len()).step_by(whole.len() / 40) {
        let mut damaged = whole.clone();
        damaged[at] ^= 0xFF;
        let output = piped(&["score", model, "-"], damaged);
        assert!(matches!(output.status.code(), Some(0 | 1)), "byte {at}: {output:?}");
    }
}

fn positions() {
    // The first row has the label's position as a value, and a row that is lost changes the count.
    let rows: String =
        (0..300).map(|i| format!("{},{},{},{}\n", 1 + i % 7, 2 + i % 5, 3 + i % 7 / 3, 900 + i)).collect();
    let flags = ["--label", "3", "--positive-from", "4", "--features", "1,2", "--epochs", "2"];
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    let save = ["--save", model.to_str().unwrap()];
    let named = format!("user,item,rating,time\n{rows}");
    let expected = figures(train(&named, &flags));
    assert_eq!((&expected[0], &expected[2]), (&1.0.into(), &300.into()));
    for separator in ["\t", "::", ";", ","] {
        let rows = rows.replace(',', separator);
        assert_eq!(figures(train(&rows, &[&flags[..], &save].concat())), expected, "{separator}");
        assert_eq!(score(&model, &rows).0, score(&model, &named).0, "{separator}");
    }
    assert_eq!(score(&model, "1::2\n2::3\n").0, score(&model, &rows).0[..2]);
    assert_fails(train(format!("1,2\n{rows}"), &flags), &["line 1 has 2 columns"]);
    assert_fails(train(&rows, &[]), &["--label", "position"]);
    assert_fails(train(&rows, &["--label", "5"]), &["`5`"]);

    // A file without the label has the later columns one place earlier.
    stdout(train(&rows, &[&flags[..4], &save].concat()));
    assert_eq!(score(&model, "1,2,900\n2,3,901\n").0, score(&model, &rows).0[..2]);
}

fn quotes() {
    let log = |changes: &[(usize, &str)]| {
        let query = |line: usize| changes.iter().find(|(at, _)| *at == line).map_or("q", |(_, text)| text);
        let rows: String = (2..202).map(|line| format!("{}\tu{}\t{}\n", line % 2, line % 10, query(line))).collect();
        format!("label\tuser\tquery\n{rows}")
    };
    for line in [2, 21, 120, 201] {
        assert_fails(train(log(&[(line, "\"q")]), &[]), &[&format!("line {line} opens a quote")]);
    }
    assert_fails(train(log(&[(21, "\"q"), (90, "\"r")]), &[]), &["line 21 opens a quote"]);
    assert_fails(train(log(&[]).replace("user", "\"user"), &[]), &["line 1 opens a quote"]);
    let sound = log(&[(5, "27\" screen"), (9, "\"two\n\"\"lines\"\"\""), (12, "\"free\" shoes")]);
    assert_eq!(figures(train(sound, &["--epochs", "1"]))[2], 200);
}

fn line_for_row() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    let save = ["--save", model.to_str().unwrap()];
    stdout(train(ratings(), &[&QUICK[..], &save].concat()));
    assert_eq!(score(&model, "user,tags,rating\nu1,a,1\n,,\n\n\"u\n2\",b,\ntotal,,\n").0.len(), 4);

    // With one column, a blank line is a row. A data frame writes 7 as 7.0 once its column has such a gap.
    stdout(train(ratings().replace("\nu", "\n"), &[&QUICK[..], &save, &["--features", "user"]].concat()));
    let (scores, _) = score(&model, "\nuser\r\n1\r\n\r\n\"\"\r\n17\r\n17.0");
    assert!(
        scores.len() == 5 && scores[1] == scores[2] && scores[0] < scores[3] && scores[3] == scores[4],
        "{scores:?}"
    );
}

fn fit() {
    let rows: String = (0..400).map(|i| format!("{},{}\n", i % 9, i % 4)).collect();
    let fit = |flags: &[&str], contents: &str| stdout(piped(&[&["bench", "fit", "-"], flags].concat(), contents));
    let expected =
        fit(&[], &format!("label,a,b\n{}", rows.lines().map(|row| format!("x,{row}\n")).collect::<String>()));
    assert!(expected.contains("--tbe-num-embeddings-list 9,4 "), "{expected}");
    assert_eq!(fit(&[], &format!("a,b\n{rows}")), expected);
    assert_eq!(fit(&["--features", "a,b"], &format!("a,b\n{rows}")), expected);
    assert_eq!(fit(&["--features", "1,2"], &format!("a,b\n{rows}")), expected);
    assert_eq!(fit(&[], &rows.replace(',', "::")), expected);
}

fn doubtful_numbers() {
    let run = |separator: &str, amount: fn(usize) -> String| {
        let rows: String = (0..300).map(|i| format!("{}{separator}{}\n", u8::from(i >= 150), amount(i))).collect();
        let output = train(format!("label{separator}price\n{rows}"), &["--epochs", "1"]);
        let warnings = String::from_utf8_lossy(&output.stderr).into_owned();
        (stdout(output).contains(r#""bucketed":["price"]"#), warnings)
    };
    assert_eq!(run(";", |i| format!("{i},125")), (true, String::new()));
    let (is_bucketed, warnings) = run(",", |i| if i == 7 { "#DIV/0!".into() } else { format!("{i}.5") });
    assert!(is_bucketed && warnings.contains("`#DIV/0!`") && warnings.contains("gaps"), "{warnings}");
    let (is_bucketed, warnings) = run("\t", |i| if i < 150 { i.to_string() } else { format!("1,{i}") });
    assert!(!is_bucketed && warnings.contains("`1,150`") && warnings.contains("categories"), "{warnings}");
    let (_, warnings) = run(";", |i| if i < 150 { i.to_string() } else { format!("1.{i}") });
    assert!(warnings.contains("`1.150`") && warnings.contains("thousands"), "{warnings}");
    let (_, warnings) = run(",", |i| if i < 150 { "50219034".into() } else { format!("a57bcd{:02x}", i % 20) });
    assert_eq!(warnings, "");
}

fn criteo() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    let flags = ["--epochs", "1", "--dim", "1", "--save", model.to_str().unwrap()];
    let features = |i: usize| format!("{}{}{}", i % 3, "\t".repeat(12), format!("\tab{}", i % 4).repeat(26));
    let log = |labels: [&str; 2]| -> String {
        (0..40).map(|i| format!("{}\t{}\n", labels[usize::from(i % 4 == 3)], features(i))).collect()
    };
    let rows = log(["0", "1"]);
    let expected = figures(train(&rows, &flags));
    assert_eq!(expected[2], 40);
    let numbered = (0..40).map(|i| i.to_string()).collect::<Vec<_>>().join("\t");
    for form in [log(["-1", "1"]), log(["0.0", "1.0"]), format!("{numbered}\n{rows}")] {
        assert_eq!(figures(train(form, &flags)), expected);
    }
    let scores = score(&model, &rows).0;
    let unlabelled: String = (0..40).map(|i| features(i) + "\n").collect();
    for form in [unlabelled.replacen('0', "0.0", 1), unlabelled.replace('\t', ","), unlabelled.clone()] {
        assert_eq!(score(&model, &form).0, scores);
    }

    // Other logs can be as wide.
    let names = |count: usize| (0..count).map(|i| format!("\tf{i}")).collect::<String>();
    assert_fails(train(format!("member{}\n{rows}", names(39)), &flags), &["--label", "member, f0"]);
    let indexed: String = (0..40).map(|i| format!("{i}\t{}{}\n", i % 2, "\ta".repeat(37))).collect();
    assert_eq!(figures(train(format!("\tlabel{}\n{indexed}", names(37)), &flags))[2], 40);
    let inputs = "1\t".repeat(38) + "1";
    let label_last: String = (0..40).map(|i| format!("{inputs}\t{}\n", i % 2)).collect();
    stdout(train(label_last, &[&flags[..], &["--label", "40"]].concat()));
    assert_eq!(score(&model, &inputs).0.len(), 1);
}

fn data_is_no_header() {
    let events: String = (0..60).map(|i| format!("{},{}\n", i % 9, ["view", "view", "click"][i % 3])).collect();
    let events = format!("user,event\n{events}");
    let fitted = stdout(piped(&["bench", "fit", "-"], &events));
    assert!(fitted.contains("--tbe-num-embeddings-list 2,9 "), "{fitted}");
    assert_fails(train(&events, &[]), &["--label", "user, event"]);

    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    let flags = ["--label", "3", "--epochs", "1", "--save", model.to_str().unwrap()];
    let rows: String = (0..60).map(|i| format!("u{}\ta,b,c,d\t{}\n", i % 4, i % 2)).collect();
    assert_eq!(figures(train(&rows, &flags))[2], 60);
    assert_eq!(score(&model, "u0\ta,b,c,d\t?\nu1\ta,b,c,d\t?\n").0, score(&model, &rows).0[..2]);
}

fn whole_decimals() {
    let schema = "message log { required int64 label; required int64 user (DECIMAL(18, 0)); }";
    let schema = Arc::new(parquet::schema::parser::parse_message_type(schema).unwrap());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, Arc::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    for values in [[0, 1], [10, 20]] {
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<Int64Type>().write_batch(&values.repeat(20), None, None).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    stdout(train(writer.into_inner().unwrap(), &["--epochs", "1", "--save", model.to_str().unwrap()]));
    let (scores, warnings) = score(&model, "user\n10\n20\n");
    assert!(scores[0] < scores[1] && warnings.is_empty(), "{scores:?} {warnings}");
}
