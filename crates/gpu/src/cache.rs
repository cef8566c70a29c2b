//! Compiled kernels on disk.
//!
//! An entry is the image followed by its 16-byte XXH3 hash. It is written under a temporary name and published by a
//! rename, so a damaged, read-only or contended cache costs a compilation and nothing else.

use crate::compiler::Compiler;
use fbgemm_codegen::{Target, Variant};
use fbgemm_core::{Error, ErrorKind, Result};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::xxh3_128;

/// The variable that names the cache folder.
pub const VARIABLE: &str = "FBGEMM_RS_CACHE";

/// The cache folder, unless the environment names neither it nor a home.
pub fn default_folder() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable(VARIABLE).or_else(|| Some(caches()?.join("fbgemm-rs").join("kernels")))
}

/// The kernel's image, from `folder` if it is there. A new one is stored if it can be.
pub fn image(folder: Option<&Path>, compiler: &dyn Compiler, variant: &Variant, target: &Target) -> Result<Vec<u8>> {
    let path = folder.map(|folder| folder.join(variant.cache_key(target, compiler.identity())));
    if let Some(image) = path.as_deref().and_then(read) {
        return Ok(image);
    }
    let image = compiler.compile(variant, target)?;
    if let Some(Err(error)) = path.map(|path| write(&path, &image)) {
        log::debug!("{variant} was not cached: {error}");
    }
    Ok(image)
}

/// Makes sure that `folder` holds the kernel, and returns whether it had to be compiled.
pub fn warm(folder: &Path, compiler: &dyn Compiler, variant: &Variant, target: &Target) -> Result<bool> {
    let path = folder.join(variant.cache_key(target, compiler.identity()));
    if read(&path).is_some() {
        return Ok(false);
    }
    write(&path, &compiler.compile(variant, target)?)
        .map_err(|error| Error::new(ErrorKind::Io, format_args!("cannot write to {}: {error}", folder.display())))?;
    Ok(true)
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let mut image = std::fs::read(path).ok()?;
    let hash = image.split_off(image.len().checked_sub(16)?);
    (hash == xxh3_128(&image).to_le_bytes()).then_some(image)
}

fn write(path: &Path, image: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    // A plainly created file follows the umask, so that a cache can be filled by one user and read by another.
    let mut file = tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))?;
    file.write_all(image)?;
    file.write_all(&xxh3_128(image).to_le_bytes())?;
    file.persist(path)?;
    Ok(())
}
