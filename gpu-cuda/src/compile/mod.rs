//! CUDA C++ to machine code, through NVRTC and a cache on disk.

mod architecture;
mod cache;
pub(crate) mod nvrtc;

use architecture::Architecture;
use cache::DiskCache;
use gpu_core::Result;

/// A kernel that the driver can load.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Compiled {
    /// A cubin, or the text of PTX with a zero byte after it.
    pub image: Vec<u8>,
    /// The entry's name in the image, mangled if need be.
    pub symbol: String,
    /// Whether it came from the cache on disk.
    pub cached: bool,
}

/// Compiles the `__global__` function `entry`, with NVRTC's `options`. This needs NVRTC but no GPU,
/// so CI can check every kernel with it.
///
/// `architecture` is spelt as for NVRTC. `sm_90` and `sm_90a` give a cubin, and `compute_75` gives
/// PTX. One that is newer than NVRTC gives PTX that its devices can run. An `-arch` among the
/// options takes its place.
///
/// ```no_run
/// let source = "__global__ void clear(float* x) { x[threadIdx.x] = VALUE; }";
/// let compiled = gpu_cuda::compile(source, "clear", &["-DVALUE=0"], "sm_90a")?;
/// println!("{}: {} bytes", compiled.symbol, compiled.image.len());
/// # Ok::<(), gpu_core::Error>(())
/// ```
///
/// # Errors
///
/// `Compile` with NVRTC's messages, or `Unavailable` if there is no NVRTC. `InvalidArgument` if
/// `architecture` is not the name of one, and `Unsupported` if NVRTC cannot compile for it.
pub fn compile(
    source: &str,
    entry: &str,
    options: &[&str],
    architecture: &str,
) -> Result<Compiled> {
    let (architecture, nvrtc) = (Architecture::parse(architecture)?, nvrtc::get()?);
    let source = source.trim_start_matches('\u{feff}');
    let cache = DiskCache::from_settings().filter(|_| !may_have_own_headers(source, options));
    let key = format!(
        "{:?}\n{source}",
        (&nvrtc.found.version, architecture.name, entry, options)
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

/// The cache's key cannot cover the user's own header files, so a kernel that may have some is not
/// kept. With no folder of the user's to search, only a plain name in `<>` is surely the toolkit's.
fn may_have_own_headers(source: &str, options: &[&str]) -> bool {
    let included = source.lines().filter_map(|line| {
        let directive = line.trim_start().strip_prefix('#')?;
        directive.trim_start().strip_prefix("include")
    });
    let is_toolkits = |file: &str| {
        let name = file.strip_prefix('<').and_then(|it| it.split_once('>'));
        name.is_some_and(|(name, _)| {
            !name.starts_with(['/', '\\', '.']) && !name.contains(':') && !name.contains("..")
        })
    };
    let adds_files = |option: &&str| option.starts_with("-I") || option.contains("-include");
    options.iter().any(adds_files) || !included.map(str::trim_start).all(is_toolkits)
}

#[cfg(test)]
mod tests {
    use super::may_have_own_headers;

    #[test]
    fn only_a_kernel_whose_headers_are_all_the_toolkits_is_cached() {
        let toolkits = "#include <cuda_fp16.h> // \"half\"\n  # include<cuda/std/array>\n";
        assert!(!may_have_own_headers(toolkits, &["-DTILE=16"]));
        for file in ["\"mine.h\"", "</home/mine.h>", "<C:/mine.h>", "MINE"] {
            let source = format!("{toolkits} # include {file}");
            assert!(may_have_own_headers(&source, &[]), "{file}");
        }
        for option in ["-Imine", "--include-path=mine", "--pre-include=mine.h"] {
            assert!(may_have_own_headers(toolkits, &[option]), "{option}");
        }
    }
}
