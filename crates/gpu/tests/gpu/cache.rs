use fbgemm_codegen::{Target, Variant};
use fbgemm_core::{ErrorKind, Result};
use fbgemm_gpu::cache;
use fbgemm_gpu::compiler::Compiler;
use fbgemm_testkit::{Suite, assert_error};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

#[derive(Default)]
struct Counting(AtomicUsize);

impl Compiler for Counting {
    fn identity(&self) -> &str {
        "counting"
    }

    fn compile(&self, variant: &Variant, _: &Target) -> Result<Vec<u8>> {
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(variant.source().into_bytes())
    }
}

fn any_variant() -> Variant {
    fbgemm_codegen::templates()[0].general()
}

/// Fetches an image, checks it, and returns how often that compiled.
fn fetch(folder: &Path) -> usize {
    let compiler = Counting::default();
    let image = cache::image(Some(folder), &compiler, &any_variant(), &Target::Cuda(80)).unwrap();
    assert!(image == any_variant().source().into_bytes());
    compiler.0.into_inner()
}

pub fn add(suite: &mut Suite) {
    suite.once("damaged_cache_entries_cost_one_compilation", || {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!([fetch(folder.path()), fetch(folder.path())], [1, 0]);
        let entry = std::fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
        let good = std::fs::read(&entry).unwrap();
        let flipped = [&good[..100], &[!good[100]], &good[101..]].concat();
        for damaged in [&[][..], &good[..7], &good[..good.len() - 1], &flipped] {
            std::fs::write(&entry, damaged).unwrap();
            assert_eq!([fetch(folder.path()), fetch(folder.path())], [1, 0]);
        }
    });
    suite.once("an_unwritable_cache_only_costs_compilations", || {
        // Not even root can make a folder inside a file.
        let file = tempfile::NamedTempFile::new().unwrap();
        let folder = file.path().join("cache");
        assert_eq!([fetch(&folder), fetch(&folder)], [1, 1]);
        let warmed = cache::warm(&folder, &Counting::default(), &any_variant(), &Target::Cuda(80));
        assert_error(warmed, ErrorKind::Io, &["cannot write to"]);
    });
    suite.once("writers_at_once_leave_one_whole_entry", || {
        for _ in 0..20 {
            let folder = tempfile::tempdir().unwrap();
            std::thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(|| fetch(folder.path()))));
            assert_eq!((fetch(folder.path()), std::fs::read_dir(&folder).unwrap().count()), (0, 1));
        }
    });
}
