//! Loads and maps a checkpoint for serving. Both must accept the same files, and look up the same rows.
#![no_main]

use fbgemm::Context;
use fbgemm::inference::{Batch, Conversion, EmbeddingBags, RowType};
use fbgemm_fuzz::{MOST, assert_format, checkpoint_of, one_sample};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let context = Context::cpu();
    let file = checkpoint_of(bytes);
    // SAFETY: nothing changes the file.
    let mapped = unsafe { EmbeddingBags::map_with(&context, &file) };
    let modules = [EmbeddingBags::load_with(&context, &file), mapped].map(|module| module.map_err(assert_format));
    let [Ok((loaded, _)), Ok((mapped, _))] = &modules else { return assert!(modules.iter().all(Result::is_err)) };
    let (indices, offsets) = one_sample(loaded.plan().feature_count());
    if loaded.plan().tables().iter().all(|table| table.dim * indices.len() <= MOST) {
        let output = |module: &EmbeddingBags| {
            module.lookup(&Batch::new(&indices, &offsets)).ok().map(|rows| rows.view().as_bytes().unwrap().to_vec())
        };
        assert!(output(loaded) == output(mapped));
        _ = Conversion::new(RowType::Int8).file(&file, tempfile::NamedTempFile::new().unwrap());
    }
});
