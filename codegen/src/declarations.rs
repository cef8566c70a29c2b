//! The C++ text that a kernel takes from Rust. `STRUCT`, `FIELDS` and `KERNEL` in the prelude expand the macros.

use crate::{Declared, DeviceType, Entry, Literal};
use std::any::type_name;
use std::collections::HashMap;

/// The declarations of one translation unit.
#[derive(Default)]
pub struct Declarations {
    /// What goes before the kernel's source.
    pub(crate) prologue: String,
    /// What goes after it: every compiler, for every target, checks that the layouts are Rust's.
    pub(crate) checks: String,
    /// What each name stands for.
    meanings: HashMap<&'static str, String>,
}

impl Declarations {
    /// Whether `name` is yet to be declared. A second meaning for it fails the compilation.
    fn claim(&mut self, name: &'static str, meaning: &str) -> bool {
        let Some(known) = self.meanings.get(name) else {
            self.meanings.insert(name, meaning.to_owned());
            return true;
        };
        if known != meaning {
            self.prologue += &format!("#error \"{name} is both {known} and {meaning}\"\n");
        }
        false
    }

    pub fn add<T: Declared>(&mut self) {
        T::add_to(self);
    }

    pub fn add_constant(&mut self, name: &'static str, value: impl Literal) {
        let literal = value.literal();
        if self.claim(name, &literal) {
            self.prologue += &format!("[[maybe_unused]] constexpr auto {name} = {literal};\n");
        }
    }

    pub fn add_enum<T>(&mut self, name: &'static str, variants: &[(&str, u32)]) {
        if !self.claim(name, type_name::<T>()) {
            return;
        }
        self.prologue += &format!("namespace {name} {{\n");
        for (variant, number) in variants {
            self.prologue += &format!("[[maybe_unused]] constexpr unsigned {variant} = {number};\n");
        }
        self.prologue += "}\n";
    }

    /// Returns the struct's C++ type.
    pub fn add_struct<T>(&mut self, name: &'static str, fields: fn(&mut Self) -> Vec<String>) -> String {
        if self.claim(name, type_name::<T>()) {
            let fields = fields(self).join(" ");
            let size = size_of::<T>();
            let align = align_of::<T>();
            self.prologue += &format!("struct {name};\n#define ALIGNMENT_OF_{name} {align}\n");
            // A struct that lists its fields by hand lacks `RUST_SIZE`.
            self.prologue += &format!("#define FIELDS_OF_{name} {fields} static constexpr u64 RUST_SIZE = {size};\n");
            self.checks += &format!("static_assert(sizeof({name}) == {name}::RUST_SIZE, \"size of {name}\");\n");
            self.checks += &format!("static_assert(alignof({name}) == {align}, \"alignment of {name}\");\n");
        }
        name.to_owned()
    }

    /// The declaration of a struct's field.
    pub fn field<T: DeviceType>(&mut self, name: &str) -> String {
        format!("{} {name}{};", T::declare(self), T::extents())
    }

    /// The declaration of a field that kernels know by another type.
    pub fn field_as<T>(&mut self, name: &str, cpp_type: &str) -> String {
        let same_layout =
            format!("sizeof({cpp_type}) == {} && alignof({cpp_type}) == {}", size_of::<T>(), align_of::<T>());
        self.checks += &format!("static_assert({same_layout}, \"type of {name}\");\n");
        format!("{cpp_type} {name};")
    }

    pub fn add_entry<P: DeviceType>(&mut self, entry: Entry<P>) {
        let name = entry.name();
        let params = P::declare(self);
        const { assert!(size_of::<P>() <= 4096, "not every GPU takes a parameter of more than 4 KiB") };
        self.prologue += &format!("#define PARAMS_OF_{name} {params}\n#define THREADS_OF_{name} {}u\n", entry.threads);
    }
}
