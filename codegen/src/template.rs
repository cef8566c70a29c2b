//! A `.cu` file with its entries and constants, and the registry of them.

use crate::variant::MAX_CONSTANTS;
use crate::{Declarations, SourceFile, Target, Variant};

/// The kernel templates of every crate in the program.
#[linkme::distributed_slice]
pub static TEMPLATES: [KernelTemplate];

/// [`TEMPLATES`], in the order of their modules and names.
pub fn templates() -> Vec<&'static KernelTemplate> {
    let mut all: Vec<_> = TEMPLATES.iter().collect();
    all.sort_by_key(|template| (template.module(), template.name()));
    all
}

/// A macro that specialises a template.
pub struct TemplateConstant {
    pub name: &'static str,
    /// The values that tests compile. Launchers may use others.
    pub tested: fn() -> Vec<u32>,
    /// The value with which the kernel serves every other value, more slowly.
    pub general: fn() -> u32,
}

/// What `derive(Kernel)` makes of a `.cu` file.
pub struct KernelTemplate {
    pub file: SourceFile,
    /// The kernels in the file.
    pub entries: &'static [&'static str],
    pub constants: &'static [TemplateConstant],
    /// Whether the file uses instructions that only `sm_90a` has. Such a template needs a portable twin.
    pub hopper_only: bool,
    /// The specialised variants that most users need.
    pub common: fn() -> Vec<Variant>,
    /// Declares what the variant with these values takes from Rust.
    pub declare: fn(&[u32], &mut Declarations),
}

impl KernelTemplate {
    pub fn name(&self) -> &'static str {
        self.file.name().trim_end_matches(".cu")
    }

    pub fn module(&self) -> &'static str {
        self.file.module()
    }

    pub fn runs_on(&self, target: &Target) -> bool {
        !self.hopper_only || target.is_hopper()
    }

    /// The variant with these values, in the order of `constants`. Launchers name them through the derived struct.
    pub fn variant<const COUNT: usize>(&'static self, values: [u32; COUNT]) -> Variant {
        const { assert!(COUNT <= MAX_CONSTANTS, "the kernel has too many constants") };
        self.with_values(values)
    }

    fn with_values(&'static self, values: impl IntoIterator<Item = u32>) -> Variant {
        let mut variant = Variant { template: self, values: [0; MAX_CONSTANTS] };
        for (slot, value) in variant.values.iter_mut().zip(values) {
            *slot = value;
        }
        variant
    }

    /// The variant that takes every choice at run time.
    pub fn general(&'static self) -> Variant {
        self.with_values(self.constants.iter().map(|constant| (constant.general)()))
    }

    /// What an `aot` build or a warmed cache holds: the general variant and the common ones.
    pub fn ahead_of_time(&'static self, target: &Target) -> Vec<Variant> {
        if !self.runs_on(target) {
            return Vec::new();
        }
        let mut variants = (self.common)();
        variants.push(self.general());
        variants
    }

    /// The variants that `combine`, such as [`pairwise`](crate::pairwise), makes of the constants' tested values.
    pub fn tested(&'static self, combine: fn(&[usize]) -> Vec<Vec<usize>>) -> Vec<Variant> {
        let tested: Vec<_> = self.constants.iter().map(|constant| (constant.tested)()).collect();
        let counts: Vec<_> = tested.iter().map(Vec::len).collect();
        assert!(!counts.contains(&0), "each `u32` constant of {} must list its `tested` values", self.name());
        let variant = |choices: Vec<usize>| self.with_values(tested.iter().zip(choices).map(|(values, i)| values[i]));
        combine(&counts).into_iter().map(variant).collect()
    }
}
