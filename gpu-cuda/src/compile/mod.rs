//! CUDA C++ to machine code, through NVRTC and a cache on disk.

mod cache;
pub(crate) mod nvrtc;

use cache::DiskCache;
use gpu_core::Result;

/// A kernel that the driver can load.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Compiled {
    /// A cubin, or PTX if the architecture is newer than NVRTC.
    pub image: Vec<u8>,
    /// The entry's name in the image, mangled if need be.
    pub symbol: String,
    /// Whether it came from the cache on disk.
    pub cached: bool,
}

/// Compiles the `__global__` function `entry` for an architecture, such as 90 for compute
/// capability 9.0. This needs NVRTC but no GPU, so CI can check every kernel with it.
///
/// # Errors
///
/// `Compile` with NVRTC's messages, or `Unavailable` if there is no NVRTC.
pub fn compile(
    source: &str,
    entry: &str,
    options: &[String],
    architecture: u32,
) -> Result<Compiled> {
    let nvrtc = nvrtc::get()?;
    let source = source.trim_start_matches('\u{feff}');
    // The key cannot cover the user's own header files, so a kernel that may have some is not kept.
    let has_own_headers = options
        .iter()
        .any(|option| option.starts_with("-I") || option.contains("-include"))
        || source.lines().any(|line| {
            line.trim_start().starts_with('#') && line.contains("include") && line.contains('"')
        });
    let cache = DiskCache::from_settings().filter(|_| !has_own_headers);
    let key = format!(
        "{:?}\n{source}",
        (&nvrtc.found.version, architecture, entry, options)
    );
    if let Some(compiled) = cache.as_ref().and_then(|cache| cache.get(&key)) {
        return Ok(compiled);
    }
    let compiled = nvrtc.compile(source, entry, options, architecture)?;
    if let Some(cache) = cache {
        // A cache that cannot be written only costs time.
        let _ = cache.put(&key, &compiled);
    }
    Ok(compiled)
}
