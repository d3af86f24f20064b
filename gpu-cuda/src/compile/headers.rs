//! The headers that CUDA C++ can include: the toolkit's, and stand-ins for the standard ones, which
//! NVRTC lacks.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gpu_core::backend::Header;

use crate::loader::search;

/// Each text, with the names that include it.
const STANDARD: [(&[&str], &str); 9] = [
    (&["cstdint", "stdint.h"], include_str!("standard/stdint.h")),
    (&["cstddef", "stddef.h"], include_str!("standard/stddef.h")),
    (&["cmath", "math.h"], include_str!("standard/math.h")),
    (&["cfloat", "float.h"], include_str!("standard/float.h")),
    (&["climits", "limits.h"], "#include <cuda/std/climits>"),
    // NVRTC has what device code can use of these built in.
    (
        &[
            "cassert", "assert.h", "cstdio", "stdio.h", "cstdlib", "stdlib.h", "cstring",
            "string.h",
        ],
        include_str!("standard/stdlib.h"),
    ),
    (
        &["limits"],
        "#include <cuda/std/limits>\nnamespace std { using namespace ::cuda::std; }",
    ),
    (
        &["type_traits"],
        "#include <cuda/std/type_traits>\nnamespace std { using namespace ::cuda::std; }",
    ),
    (
        &["utility"],
        "#include <cuda/std/utility>\nnamespace std { using namespace ::cuda::std; }",
    ),
];

/// The text of each header by its name. The user's take the place of ours.
pub(super) fn with_standard(own: &[Header]) -> BTreeMap<&str, &str> {
    let standard = STANDARD.iter();
    let standard = standard.flat_map(|&(names, text)| names.iter().map(move |&name| (name, text)));
    let own = own.iter().map(|header| (&*header.name, &*header.text));
    standard.chain(own).collect()
}

/// One file of each of the toolkit's three packages of headers.
const LANDMARKS: [&str; 3] = ["cuda_fp16.h", "crt/mma.h", "cuda/std/version"];

/// Where the headers of one installation of CUDA are. Its `Debug` text changes when they do.
#[derive(Debug, Default)]
pub(super) struct Toolkit {
    pub folders: Vec<PathBuf>,
    /// When each landmark that it has was written.
    written: Vec<Option<SystemTime>>,
    #[expect(dead_code, reason = "it is part of the cache's key")]
    standard: u64,
}

impl Toolkit {
    /// The first complete installation of CUDA `major`, from the one beside `nvrtc` on. With none, the
    /// first that has most.
    pub fn find(nvrtc: &Path, major: i32) -> Self {
        let real = nvrtc.canonicalize().ok();
        let beside = [Some(nvrtc), real.as_deref()].map(|file| Some(file?.parent()?.to_owned()));
        Self::among(beside.into_iter().flatten().chain(search::folders()), major)
    }

    fn among(libraries: impl Iterator<Item = PathBuf>, major: i32) -> Self {
        let mut best = Self::default();
        for found in libraries.map(|folder| Self::near(&folder)) {
            if found.written.len() > best.written.len() && found.major() == Some(major) {
                best = found;
            }
            if best.written.len() == LANDMARKS.len() {
                break;
            }
        }
        let standard = super::cache::hash(format!("{STANDARD:?}").as_bytes());
        Self { standard, ..best }
    }

    /// The headers that go with a folder of libraries: in a toolkit, in conda, or in pip's one folder
    /// for CUDA 13 or its three for CUDA 12. Libraries lie one or two folders down.
    fn near(libraries: &Path) -> Self {
        const FOLDERS: [&str; 5] = [
            "include",
            "include/cccl",
            "cuda_runtime/include",
            "cuda_nvcc/include",
            "cuda_cccl/include",
        ];
        let roots = libraries.ancestors().skip(1).take(2);
        let folders: Vec<_> = roots
            .flat_map(|root| FOLDERS.map(|it| root.join(it)))
            .collect();
        let mut toolkit = Self::default();
        for landmark in LANDMARKS {
            let has = |folder| Some((folder, Path::join(folder, landmark).metadata().ok()?));
            if let Some((folder, file)) = folders.iter().map(PathBuf::as_path).find_map(has) {
                toolkit.folders.push(folder.to_owned());
                toolkit.written.push(file.modified().ok());
            }
        }
        toolkit.folders.dedup();
        toolkit
    }

    fn major(&self) -> Option<i32> {
        let header = fs::read(self.folders.first()?.join("cuda_runtime_api.h")).ok()?;
        let header = String::from_utf8_lossy(&header);
        let (_, rest) = header.split_once("#define CUDART_VERSION")?;
        Some(rest.split_whitespace().next()?.parse::<i32>().ok()? / 1000)
    }
}

/// NVRTC's `log`, with where to get a header that it could not open.
pub(super) fn with_advice(log: String, major: i32) -> String {
    let missing = log.split_once("open source file \"");
    let Some((file, _)) = missing.and_then(|(_, rest)| rest.split_once('"')) else {
        return log;
    };
    let (suffix, crt) = if major == 12 {
        ("-cu12", "nvcc")
    } else {
        ("", "crt")
    };
    let starts = |starts: &[&str]| starts.iter().any(|start| file.starts_with(start));
    let package = if starts(&["cuda/", "cub/", "thrust/", "nv/"]) {
        Some("cccl")
    } else if starts(&["crt/"]) {
        Some(crt)
    } else {
        let runtime = [
            "cuda.h",
            "cuda_",
            "cuComplex.h",
            "mma.h",
            "cooperative_groups",
            "math_constants.h",
            "vector_",
            "device_",
        ];
        starts(&runtime).then_some("runtime")
    };
    let advice = match package {
        Some(package) => {
            let all = ["runtime", crt, "cccl"].map(|it| format!("nvidia-cuda-{it}{suffix}"));
            let all = all.join(" ");
            format!(
                "`{file}` is in the package nvidia-cuda-{package}{suffix}; run `pip install {all}`"
            )
        }
        None => format!(
            "pass a header of your own with `header({file:?}, text)`; for C++'s library, include <cuda/std/…>"
        ),
    };
    format!("{}\nhelp: {advice}", log.trim_end())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes the first landmarks into `folders` of `root`, one each.
    fn install(root: &Path, folders: &[&str], version: u32) {
        for (folder, landmark) in folders.iter().zip(LANDMARKS) {
            let file = root.join(folder).join(landmark);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        let text = format!("#define CUDART_VERSION  {version}\r\n");
        fs::write(root.join(folders[0]).join("cuda_runtime_api.h"), text).unwrap();
    }

    #[test]
    fn the_most_complete_headers_of_nvrtcs_own_release_are_found_in_each_layout() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let twelve = [
            "nvidia/cuda_runtime/include",
            "nvidia/cuda_nvcc/include",
            "nvidia/cuda_cccl/include",
        ];
        let thirteen = [
            "nvidia/cu13/include",
            "nvidia/cu13/include",
            "nvidia/cu13/include/cccl",
        ];
        install(root, &twelve, 12080);
        install(root, &thirteen, 13000);
        install(root, &["cuda/include"], 13000);
        let found = |libraries: &[&str], major| {
            let folders = Toolkit::among(libraries.iter().map(|it| root.join(it)), major).folders;
            Vec::from_iter(
                folders
                    .iter()
                    .map(|it| it.strip_prefix(root).unwrap().to_owned()),
            )
        };
        let paths = |folders: &[&str]| Vec::from_iter(folders.iter().map(PathBuf::from));
        let all = ["cuda/lib64", "nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"];
        assert_eq!(found(&all, 12), paths(&twelve));
        assert_eq!(found(&all, 13), paths(&thirteen[1..]));
        assert_eq!(
            found(&["nvidia/cu13/bin/x86_64"], 13),
            paths(&thirteen[1..])
        );
        assert_eq!(found(&all[..1], 13), paths(&["cuda/include"]));
        assert_eq!(found(&all[..1], 12), paths(&[]));
    }

    #[test]
    fn a_missing_header_is_told_with_its_package() {
        let advice =
            |file, major| with_advice(format!("cannot open source file \"{file}\"\n"), major);
        for (file, major, words) in [
            (
                "mma.h",
                13,
                "package nvidia-cuda-runtime; run `pip install nvidia-cuda-runtime nvidia-cuda-crt nvidia-cuda-cccl`",
            ),
            ("crt/mma.h", 12, "package nvidia-cuda-nvcc-cu12;"),
            (
                "cub/block/block_scan.cuh",
                12,
                "package nvidia-cuda-cccl-cu12;",
            ),
            ("mine.h", 13, "`header(\"mine.h\", text)`"),
        ] {
            assert!(
                advice(file, major).contains(words),
                "{}",
                advice(file, major)
            );
        }
    }
}
