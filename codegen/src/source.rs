//! Kernel source files and their includes.

use crate::Declarations;

/// The module whose headers every kernel may include by their bare names.
const PRELUDE_MODULE: &str = "gpu";

/// The headers of every crate in the program.
#[linkme::distributed_slice]
pub static HEADERS: [Header];

/// A `.cu` or `.cuh` file.
#[derive(Clone, Copy)]
pub struct SourceFile {
    pub package: &'static str,
    pub path: &'static str,
    pub text: &'static str,
}

impl SourceFile {
    pub fn name(&self) -> &'static str {
        self.path.rsplit_once('/').map_or(self.path, |(_, name)| name)
    }

    /// The crate's name without `fbgemm-`.
    pub fn module(&self) -> &'static str {
        self.package.trim_start_matches("fbgemm-")
    }
}

/// What [`header!`](crate::header) registers.
pub struct Header {
    pub file: SourceFile,
    /// Declares what the header takes from Rust.
    pub declare: fn(&mut Declarations),
}

/// The [`SourceFile`] at a path relative to the calling Rust file.
#[macro_export]
macro_rules! source_file {
    ($path:literal) => {
        $crate::SourceFile { package: env!("CARGO_PKG_NAME"), path: $path, text: include_str!($path) }
    };
}

/// Registers a `.cuh` file, with the types and constants that it takes from Rust:
/// `header!("rows.cuh", types(Resolver, Mode), constants(ROW_SLOTS, MAX_COUNT = Sort::MAX_COUNT))`.
///
/// The path is relative to the calling Rust file. Kernels of the same crate include it by its file name, and those of
/// other crates with the module in front: `#include "tbe-common/rows.cuh"`.
#[macro_export]
macro_rules! header {
    ($path:literal $(, types($($type:ty),* $(,)?))? $(, constants($($name:ident $(= $value:expr)?),* $(,)?))? $(,)?) => {
        const _: () = {
            #[$crate::linkme::distributed_slice($crate::HEADERS)]
            #[linkme(crate = $crate::linkme)]
            static HEADER: $crate::Header = $crate::Header {
                file: $crate::source_file!($path),
                declare: |_declarations| {
                    $($(_declarations.add::<$type>();)*)?
                    $($(_declarations.add_constant(stringify!($name), $crate::header!(@value $name $($value)?));)*)?
                },
            };
        };
    };
    (@value $name:ident) => { $name };
    (@value $name:ident $value:expr) => { $value };
}

/// The header that `#include "path"` means in `file`.
fn resolve(file: &SourceFile, path: &str) -> Result<&'static Header, String> {
    let (modules, name) = match path.split_once('/') {
        Some((module, name)) => (vec![module], name),
        None => (vec![file.module(), PRELUDE_MODULE], path),
    };
    for module in modules {
        let mut found = HEADERS.iter().filter(|header| header.file.module() == module && header.file.name() == name);
        match (found.next(), found.next()) {
            (Some(header), None) => return Ok(header),
            (Some(_), Some(_)) => return Err(format!("{module} has several headers named {name}")),
            (None, _) => {}
        }
    }
    Err(format!("no header!() has registered {path}"))
}

/// The file's text with each include expanded once, so that every compiler sees the same single file.
pub(crate) fn expand(file: &SourceFile, declarations: &mut Declarations) -> String {
    let mut expansion = Expansion { text: String::new(), included: Vec::new(), declarations };
    expansion.append(file);
    expansion.text
}

struct Expansion<'a> {
    text: String,
    included: Vec<&'static Header>,
    declarations: &'a mut Declarations,
}

impl Expansion<'_> {
    fn append(&mut self, file: &SourceFile) {
        self.resume_at(file, 1);
        for (line, number) in file.text.lines().zip(1..) {
            if let Some(path) = line.strip_prefix("#include \"").and_then(|rest| rest.strip_suffix('"')) {
                match resolve(file, path) {
                    Ok(header) => self.include(header),
                    Err(why) => self.text += &format!("#error \"{why}\"\n"),
                }
                self.resume_at(file, number + 1);
            } else if line == "#pragma once" {
                // Compilers warn of this line outside a header.
                self.text.push('\n');
            } else {
                self.text.extend([line, "\n"]);
            }
        }
    }

    fn include(&mut self, header: &'static Header) {
        if self.included.iter().any(|known| std::ptr::eq(*known, header)) {
            return;
        }
        self.included.push(header);
        (header.declare)(self.declarations);
        self.append(&header.file);
    }

    fn resume_at(&mut self, file: &SourceFile, line: usize) {
        self.text += &format!("#line {line} \"{}\"\n", file.name());
    }
}
