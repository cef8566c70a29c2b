//! Loads, maps and quantizes a checkpoint for serving. The first two must accept the same files but for their checksums,
//! and look up the same rows. In what the third writes, any flipped bit must be refused.
#![no_main]

use fbgemm::Context;
use fbgemm::inference::{Batch, Checkpoint, Conversion, EmbeddingBags, RowType};
use fbgemm_fuzz::{MOST, assert_format, checkpoint_of, file_of, flip_a_bit, one_sample};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let context = Context::cpu();
    let file = checkpoint_of(bytes);
    // This takes other programs' files too.
    let Ok(checkpoint) = Checkpoint::open(&file).map_err(assert_format) else { return };
    let (indices, offsets) = one_sample(checkpoint.plan().feature_count());
    if checkpoint.plan().tables().iter().any(|table| table.dim * indices.len() > MOST) {
        return;
    }
    let converted = file_of(&[]);
    if Conversion::new(RowType::Int8).checkpoint(&checkpoint, &converted).is_ok() {
        EmbeddingBags::load(&context, &converted).unwrap();
        flip_a_bit(&converted, bytes);
        assert_format(EmbeddingBags::load(&context, &converted).unwrap_err());
    }

    // SAFETY: nothing changes the file.
    let mapped = unsafe { EmbeddingBags::map_with(&context, &file) };
    let modules = [EmbeddingBags::load_with(&context, &file), mapped].map(|module| module.map_err(assert_format));
    let [Ok((loaded, _)), Ok((mapped, _))] = &modules else {
        return assert!(modules[0].is_err() && (modules[1].is_err() || checkpoint.verify().is_err()));
    };
    let outputs = |module: &EmbeddingBags| {
        let of_one = module.table_names().iter().map(|name| module.lookup_table(name, &Batch::new(&[0, 1], &[0, 2])));
        let outputs = of_one.chain([module.lookup(&Batch::new(&indices, &offsets))]);
        outputs.map(|rows| Some(rows.ok()?.view().as_bytes().unwrap().to_vec())).collect::<Vec<_>>()
    };
    assert!(outputs(loaded) == outputs(mapped));
});
