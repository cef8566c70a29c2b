//! A checkpoint is whole or refused.

use fbgemm::inference::{self, Attachments, Batch, Checkpoint, Conversion, RowType};
use fbgemm::{Context, ErrorKind, tbe};
use fbgemm_testkit::{Suite, assert_error, to_f64};
use std::fs;
use std::path::Path;

pub fn add(suite: &mut Suite) {
    suite.once("every_flipped_bit_is_refused", flipped_bits);
    suite.once("tensors_of_several_chunks_are_verified", several_chunks);
    suite.once("a_private_copy_outlasts_its_file", private_copy);
    suite.once("a_file_that_changes_while_it_is_read_is_refused", || {
        let folder = tempfile::tempdir().unwrap();
        let [path, output] = ["old", "out"].map(|name| folder.path().join(name));
        let bytes = fs::read(crate::releases::releases().join("0.1.0/quantized.safetensors")).unwrap();
        for len in [bytes.len(), bytes.len() - 40] {
            fs::write(&path, &bytes).unwrap();
            fs::File::open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
            let checkpoint = Checkpoint::open(&path).unwrap();
            assert!(!checkpoint.has_checksums());
            fs::write(&path, &bytes[..len]).unwrap();
            let converted = Conversion::new(RowType::Int8).checkpoint(&checkpoint, &output);
            assert_error(converted, ErrorKind::Format, &["changed while it was read"]);
            assert!(!output.exists());
        }
    });
}

fn save_trained(path: &Path, rows: usize) {
    let plan = tbe::Plan::builder().table(rows, 4).table(0, 4).build().unwrap();
    let builder = tbe::EmbeddingBags::builder(plan).optimizer(tbe::Algorithm::RowwiseAdagrad);
    let attachments = Attachments::from([("a".into(), vec![1, 2]), ("none".into(), vec![])]);
    builder.build(&Context::cpu()).unwrap().save_with(path, &attachments).unwrap();
}

fn flipped_bits() {
    use std::os::unix::fs::FileExt;
    let context = Context::cpu();
    let folder = tempfile::tempdir().unwrap();
    let [trained, quantized, output] = ["trained", "quantized", "output"].map(|name| folder.path().join(name));
    save_trained(&trained, 2);
    Conversion::new(RowType::Int4).file(&trained, &quantized).unwrap();
    for path in [&trained, &quantized] {
        let good = fs::read(path).unwrap();
        let data_start = 8 + usize::from_le_bytes(good[..8].try_into().unwrap());
        let file = fs::File::options().write(true).open(path).unwrap();
        for (at, bit) in (0..good.len()).flat_map(|at| (0..8).map(move |bit| (at, bit))) {
            file.write_at(&[good[at] ^ (1 << bit)], at as u64).unwrap();
            let mut errors = vec![Checkpoint::open(path).and_then(|checkpoint| checkpoint.verify()).err()];
            // The other readers take a bit of each byte.
            if bit == at % 8 {
                errors.push(tbe::EmbeddingBags::load(&context, path).err());
                errors.push(inference::EmbeddingBags::load(&context, path).err());
                errors.push(Conversion::new(RowType::Int8).file(path, &output).err());
                if at < data_start {
                    // SAFETY: no module outlasts this statement.
                    errors.push(unsafe { inference::EmbeddingBags::map(&context, path) }.err());
                }
            }
            let kinds: Vec<_> = errors.iter().map(|error| error.as_ref().map(fbgemm::Error::kind)).collect();
            assert!(kinds.iter().all(|&kind| kind == Some(ErrorKind::Format)), "bit {bit} of byte {at}: {errors:?}");
            file.write_at(&good[at..=at], at as u64).unwrap();
        }
        inference::EmbeddingBags::load(&context, path).unwrap();
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
}

fn several_chunks() {
    let context = Context::cpu();
    let file = tempfile::NamedTempFile::new().unwrap();
    save_trained(file.path(), 300_000);
    inference::EmbeddingBags::load(&context, &file).unwrap();
    let mut bytes = fs::read(&file).unwrap();
    let at = bytes.len() - 1000;
    bytes[at] ^= 1;
    fs::write(&file, bytes).unwrap();
    let parts = ["is damaged", "`tables.0.weights`", "checksum"];
    assert_error(inference::EmbeddingBags::load(&context, &file), ErrorKind::Format, &parts);
    assert_error(inference::EmbeddingBags::map_copy_with(&context, &file), ErrorKind::Format, &parts);
    // SAFETY: nothing writes the file any more.
    unsafe { inference::EmbeddingBags::map(&context, &file) }.expect("mapping reads no row");
}

fn private_copy() {
    let context = Context::cpu();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model");
    save_trained(&path, 5000);
    let (loaded, attachments) = inference::EmbeddingBags::load_with(&context, &path).unwrap();
    let (mapped, found) = inference::EmbeddingBags::map_copy_with(&context, &path).unwrap();
    fs::write(&path, "").unwrap();
    let batch = Batch::new(&[0, 4999], &[0, 2, 2]);
    let [expected, output] = [loaded, mapped].map(|bags| to_f64(&context, &bags.lookup(&batch).unwrap()));
    assert!(output == expected && output[0] != 0.0 && found == attachments);
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}
