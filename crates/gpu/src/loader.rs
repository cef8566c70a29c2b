//! Finds or makes the image of a kernel variant, once per device.

use crate::compiler::{Compiler, CompilerSource};
use crate::driver::{Driver, Function, outside_capture};
use crate::{cache, lock};
use fbgemm_codegen::{Target, Variant};
use fbgemm_core::{Error, ErrorKind, Result};
use std::borrow::Cow;
use std::collections::HashMap;
use std::collections::hash_map::Entry as MapEntry;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

/// What a process's main thread usually has.
const COMPILER_STACK_BYTES: usize = 8 << 20;

pub(crate) struct Loader {
    find_compiler: CompilerSource,
    compiler: OnceLock<Result<Arc<dyn Compiler>>>,
    cache: Option<PathBuf>,
    loaded: Mutex<HashMap<Variant, Vec<Function>>>,
    /// A variant's own lock is held while it compiles, so that other threads launch or compile theirs meanwhile.
    /// It guards the image of a variant that has been compiled and not yet loaded.
    loading: Mutex<HashMap<Variant, Arc<Mutex<Option<Image>>>>>,
}

type Image = Cow<'static, [u8]>;

impl Loader {
    pub(crate) fn new(find_compiler: CompilerSource, cache: Option<PathBuf>) -> Self {
        Self { find_compiler, compiler: OnceLock::new(), cache, loaded: Mutex::default(), loading: Mutex::default() }
    }

    pub(crate) fn function(&self, driver: &dyn Driver, variant: Variant, entry: usize) -> Result<Function> {
        let known = || lock(&self.loaded).get(&variant).map(|functions| functions[entry]);
        if let Some(function) = known() {
            return Ok(function);
        }
        let variant_lock = lock(&self.loading).entry(variant).or_default().clone();
        let mut compiled = lock(&variant_lock);
        if let Some(function) = known() {
            return Ok(function);
        }
        let image = compiled.take().map_or_else(|| self.image(variant, &driver.info().target), Ok)?;
        let functions = outside_capture(driver, || driver.load(&image, variant.template.entries))?;
        Ok(lock(&self.loaded).entry(variant).or_insert(functions)[entry])
    }

    /// Runs `body` while a thread each compiles the variants that nobody has asked for yet, and waits for those.
    pub(crate) fn compile_beside<T>(
        &self,
        target: &Target,
        variants: impl Iterator<Item = Variant>,
        body: impl FnOnce() -> T,
    ) -> T {
        let mut loading = lock(&self.loading);
        let mut new = Vec::new();
        for variant in variants {
            if let MapEntry::Vacant(entry) = loading.entry(variant) {
                new.push((variant, entry.insert(Arc::default()).clone()));
            }
        }
        drop(loading);
        if new.is_empty() {
            return body();
        }
        std::thread::scope(|scope| {
            for (variant, variant_lock) in &new {
                let compile = move || {
                    let mut compiled = lock(variant_lock);
                    if !lock(&self.loaded).contains_key(variant) {
                        *compiled = self.image(*variant, target).ok();
                    }
                };
                // If the thread or the compiler fails, the launch compiles the variant itself and reports any error.
                _ = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
            }
            body()
        })
    }

    /// Whether this very variant can be had, and not only a fallback.
    pub(crate) fn has(&self, variant: Variant, target: &Target) -> bool {
        lock(&self.loaded).contains_key(&variant)
            || variant.aot_image(target).is_some()
            || self.compiler.get_or_init(&self.find_compiler).is_ok()
    }

    /// Images of an `aot` build come first. Without a compiler, a more general one is the fallback.
    fn image(&self, variant: Variant, target: &Target) -> Result<Image> {
        if !variant.template.runs_on(target) {
            return Err(Error::new(ErrorKind::Unavailable, format_args!("{variant} does not run on {target}")));
        }
        if let Some(image) = variant.aot_image(target) {
            return Ok(image.into());
        }
        match self.compiler.get_or_init(&self.find_compiler) {
            Ok(compiler) => cache::image(self.cache.as_deref(), &**compiler, &variant, target).map(Cow::Owned),
            Err(missing) => variant
                .fallbacks()
                .find_map(|other| other.aot_image(target))
                .map(Cow::Borrowed)
                .ok_or_else(|| missing.clone()),
        }
    }
}
