//! Turns a GPU kernel variant into source, constants and a cache key. Internal to the fbgemm-rs crates.
//!
//! Kernels are real `.cu` files, specialised by named constants. A module describes each file as a [`Template`] and
//! lists the families in its [`Catalog`]; nothing here knows any particular kernel.
#![doc(hidden)]

mod source;
mod target;
mod variants;

pub use source::Source;
pub use target::Target;
pub use variants::{every_combination, pairwise};

use std::fmt;
use std::hash::{Hash, Hasher};

/// The value of a constant that tells a kernel to read the choice from its parameters instead.
pub const AT_RUN_TIME: u32 = 255;

/// The numbers of the floating-point `DType`s.
pub const FLOAT_TYPES: &[u32] = &[0, 1, 2];

/// The values of a constant that is true or false.
pub const OFF_AND_ON: &[u32] = &[0, 1];

const MAX_CONSTANTS: usize = 8;

/// One named constant of a family.
pub struct Constant {
    pub name: &'static str,
    /// The values that tests compile. Launchers may use others.
    pub values: &'static [u32],
    /// The value with which the kernel serves every other value, more slowly.
    pub general: u32,
}

impl Constant {
    /// A constant whose general value is [`AT_RUN_TIME`].
    pub const fn new(name: &'static str, values: &'static [u32]) -> Self {
        Self { name, values, general: AT_RUN_TIME }
    }
}

/// One `.cu` file and the constants that specialise it.
pub struct Template {
    pub source: Source,
    /// The kernels in the file.
    pub entries: &'static [&'static str],
    pub constants: &'static [Constant],
    /// Whether the file uses instructions that only `sm_90a` has. Such a family needs a portable twin.
    pub hopper_only: bool,
    /// The variants that were compiled ahead of time: `pack!()`.
    pub pack: &'static [Packed],
}

/// A variant that was compiled ahead of time.
pub struct Packed {
    /// The variant's `to_string()`.
    pub kernel: &'static str,
    pub target: &'static str,
    pub image: &'static [u8],
}

/// A module's kernels.
pub struct Catalog {
    pub module: &'static str,
    pub families: &'static [&'static Template],
    /// The specialised variants that most users need.
    pub common: fn() -> Vec<Kernel>,
}

impl Catalog {
    /// What a pack or a warmed cache holds: the common variants, and the general one of each family.
    pub fn ahead_of_time(&self, target: &Target) -> Vec<Kernel> {
        let mut kernels: Vec<_> = self.families.iter().map(|family| family.general()).collect();
        kernels.extend((self.common)());
        kernels.retain(|kernel| kernel.family.runs_on(target));
        kernels
    }
}

/// Declares `PACK`, the variants that the calling crate's build script has compiled, if it has.
#[macro_export]
macro_rules! pack {
    () => {
        #[cfg(fbgemm_pack)]
        const PACK: &[$crate::Packed] = include!(concat!(env!("OUT_DIR"), "/pack.rs"));
        #[cfg(not(fbgemm_pack))]
        const PACK: &[$crate::Packed] = &[];
    };
}

impl Template {
    /// A portable file without constants. `pack` is the crate's [`PACK`](pack!).
    pub const fn new(pack: &'static [Packed], source: Source, entries: &'static [&'static str]) -> Self {
        Self { source, entries, constants: &[], hopper_only: false, pack }
    }

    pub fn name(&self) -> &'static str {
        self.source.name.trim_end_matches(".cu")
    }

    pub fn runs_on(&self, target: &Target) -> bool {
        !self.hopper_only || target.is_hopper()
    }

    /// The variant with these values, in the order of `constants`.
    pub fn with(&'static self, values: &[u32]) -> Kernel {
        assert_eq!(values.len(), self.constants.len(), "{} takes one value per constant", self.name());
        let mut kernel = Kernel { family: self, values: [0; MAX_CONSTANTS] };
        kernel.values[..values.len()].copy_from_slice(values);
        kernel
    }

    /// The variant that takes every choice, its width included, at run time.
    pub fn general(&'static self) -> Kernel {
        self.with(&self.constants.iter().map(|constant| constant.general).collect::<Vec<_>>())
    }
}

/// One variant of a family.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub family: &'static Template,
    values: [u32; MAX_CONSTANTS],
}

impl Kernel {
    pub fn constants(&self) -> impl Iterator<Item = (&'static str, u32)> {
        self.family.constants.iter().map(|constant| constant.name).zip(self.values)
    }

    /// Ever more general variants that serve for this one: the last constant gives way first.
    pub fn fallbacks(mut self) -> impl Iterator<Item = Self> {
        self.family.constants.iter().enumerate().rev().map(move |(i, constant)| {
            self.values[i] = constant.general;
            self
        })
    }

    /// One translation unit that includes nothing.
    pub fn source(&self) -> String {
        let mut text: String = self.constants().map(|(name, value)| format!("#define {name} {value}u\n")).collect();
        // The namespace lets the prelude's `min` and `fma` hide those of the vendors' compilers.
        text.push_str("namespace fbgemm {\n");
        self.family.source.flatten(&mut text, &mut Vec::new());
        text + "}\n"
    }

    /// A file name for the compiled kernel that changes with its source, constants, target and compiler.
    pub fn cache_key(&self, target: &Target, compiler: &str) -> String {
        let everything = format!("{compiler}\n{target}\n{}", self.source());
        format!("{}-{target}-{:032x}", self.family.name(), xxhash_rust::xxh3::xxh3_128(everything.as_bytes()))
    }

    /// The image that was compiled ahead of time for `target`, if there is one.
    pub fn packed(&self, target: &Target) -> Option<&'static [u8]> {
        let name = self.to_string();
        let usable = self.family.pack.iter().filter(|packed| packed.kernel == name && target.runs(packed.target));
        usable.max_by_key(|packed| packed.target).map(|packed| packed.image)
    }
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.family, other.family) && self.values == other.values
    }
}

impl Eq for Kernel {}

impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (std::ptr::from_ref(self.family), self.values).hash(state);
    }
}

/// The family's name and the values, fit for a file name.
impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.family.name())?;
        self.constants().try_for_each(|(_, value)| write!(f, "-{value}"))
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.family.name())?;
        f.debug_map().entries(self.constants()).finish()
    }
}

#[cfg(test)]
mod tests;
