//! A template with a value for each constant, which is what gets compiled.

use crate::{Declarations, KernelTemplate, Target, source};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

pub(crate) const MAX_CONSTANTS: usize = 12;

/// The images of an `aot` build.
#[linkme::distributed_slice]
pub static AOT_IMAGES: [AotImage];

/// A variant that was compiled ahead of time.
pub struct AotImage {
    /// The variant's `to_string()`.
    pub variant: &'static str,
    pub target: &'static str,
    pub image: &'static [u8],
}

/// One specialisation of a template.
#[derive(Clone, Copy)]
pub struct Variant {
    pub template: &'static KernelTemplate,
    pub(crate) values: [u32; MAX_CONSTANTS],
}

impl Variant {
    fn values(&self) -> &[u32] {
        &self.values[..self.template.constants.len()]
    }

    pub fn constants(&self) -> impl Iterator<Item = (&'static str, u32)> {
        self.template.constants.iter().map(|constant| constant.name).zip(self.values)
    }

    /// Ever more general variants that serve for this one: the last constant gives way first.
    pub fn fallbacks(mut self) -> impl Iterator<Item = Self> {
        self.template.constants.iter().enumerate().rev().map(move |(i, constant)| {
            self.values[i] = (constant.general)();
            self
        })
    }

    /// One translation unit that includes nothing.
    pub fn source(&self) -> String {
        let mut declarations = Declarations::default();
        (self.template.declare)(self.values(), &mut declarations);
        let body = source::expand(&self.template.file, &mut declarations);
        let Declarations { prologue, checks, .. } = declarations;
        let macros: String = self.constants().map(|(name, value)| format!("#define {name} {value}u\n")).collect();
        // The namespace lets the prelude's `min` and `fma` hide those of the vendors' compilers.
        format!("namespace fbgemm {{\n{prologue}{macros}{body}#line 1 \"layout checks\"\n{checks}}}\n")
    }

    /// A file name for the compiled variant that changes with its source, constants, target and compiler.
    pub fn cache_key(&self, target: &Target, compiler: &str) -> String {
        let everything = format!("{compiler}\n{target}\n{}", self.source());
        format!("{}-{target}-{:032x}", self.template.name(), xxhash_rust::xxh3::xxh3_128(everything.as_bytes()))
    }

    /// The image that was compiled ahead of time for `target`, if there is one.
    pub fn aot_image(&self, target: &Target) -> Option<&'static [u8]> {
        let name = self.to_string();
        let usable = AOT_IMAGES.iter().filter(|aot| aot.variant == name && target.runs(aot.target));
        usable.max_by_key(|aot| aot.target).map(|aot| aot.image)
    }
}

impl PartialEq for Variant {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.template, other.template) && self.values == other.values
    }
}

impl Eq for Variant {}

impl Hash for Variant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.template, state);
        u32::hash_slice(self.values(), state);
    }
}

/// The module, the template's name and the values, fit for a file name.
impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.template.module(), self.template.name())?;
        self.values().iter().try_for_each(|value| write!(f, "-{value}"))
    }
}

impl fmt::Debug for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.template.name())?;
        f.debug_map().entries(self.constants()).finish()
    }
}

/// One `KERNEL` of a variant, which takes a `P`.
pub struct Entry<P> {
    pub variant: Variant,
    /// In the template's `entries`.
    pub index: usize,
    /// The block size.
    pub threads: u32,
    params: PhantomData<fn(&P)>,
}

impl<P> Entry<P> {
    pub fn new(variant: Variant, index: usize, threads: u32) -> Self {
        Self { variant, index, threads, params: PhantomData }
    }

    pub fn name(&self) -> &'static str {
        self.variant.template.entries[self.index]
    }
}

impl<P> Clone for Entry<P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P> Copy for Entry<P> {}
