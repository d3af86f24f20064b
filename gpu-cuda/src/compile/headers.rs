//! The headers that CUDA C++ can include: the toolkit's, and stand-ins for the standard ones, which
//! NVRTC lacks.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gpu_core::backend::Header;

use super::cache::hash;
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
        "#include <cuda/std/limits>\nnamespace std { using ::cuda::std::numeric_limits; }",
    ),
    (&["type_traits"], include_str!("standard/type_traits.h")),
    (&["utility"], include_str!("standard/utility.h")),
];

/// The text of each header by its name. The user's take the place of ours.
pub(super) fn with_standard(own: &[Header]) -> BTreeMap<&str, &str> {
    let standard = STANDARD.iter();
    let standard = standard.flat_map(|&(names, text)| names.iter().map(move |&name| (name, text)));
    let own = own.iter().map(|header| (&*header.name, &*header.text));
    standard.chain(own).collect()
}

/// One file of each of the toolkit's packages of headers: the runtime's, the compiler's and CCCL's.
const LANDMARKS: [&str; 3] = ["cuda_fp16.h", "crt/mma.h", "cuda/std/version"];

/// How the names of each package's files start.
const CONTENTS: [&[&str]; 3] = [
    &[
        "cuda_",
        "cuComplex.h",
        "mma.h",
        "cooperative_groups",
        "math_constants.h",
        "vector_",
        "device_",
    ],
    &["crt/"],
    &["cuda/", "cub/", "thrust/", "nv/"],
];

/// Where the headers of one installation of CUDA are.
#[derive(Default)]
pub(super) struct Toolkit {
    pub folders: Vec<PathBuf>,
    /// When each landmark that it has was written.
    written: [Option<SystemTime>; 3],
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
            if found.packages() > best.packages() && found.major() == Some(major) {
                best = found;
            }
            if best.packages() == LANDMARKS.len() {
                break;
            }
        }
        best
    }

    fn packages(&self) -> usize {
        self.written.iter().flatten().count()
    }

    /// Changes when the headers do, for the cache's key.
    pub fn fingerprint(&self) -> String {
        let standard = hash(format!("{STANDARD:?}").as_bytes());
        format!("{:?}", (&self.folders, self.written, standard))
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
        for (landmark, written) in LANDMARKS.into_iter().zip(&mut toolkit.written) {
            let has = |folder| Some((folder, Path::join(folder, landmark).metadata().ok()?));
            if let Some((folder, file)) = folders.iter().map(PathBuf::as_path).find_map(has) {
                toolkit.folders.push(folder.to_owned());
                *written = Some(file.modified().unwrap_or(SystemTime::UNIX_EPOCH));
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

    /// What to do about a header that NVRTC `major`'s `log` says it could not open.
    pub fn advice(&self, log: &str, major: i32) -> Option<String> {
        let (file, _) = log.split_once("open source file \"")?.1.split_once('"')?;
        let packages = match major {
            12 => ["runtime-cu12", "nvcc-cu12", "cccl-cu12"],
            _ => ["runtime", "crt", "cccl"],
        };
        let packages = packages.map(|name| format!("nvidia-cuda-{name}"));
        let has_file = |at: usize| CONTENTS[at].iter().any(|start| file.starts_with(start));
        let missing = (0..packages.len()).find(|&at| self.written[at].is_none() && has_file(at));
        Some(match missing {
            Some(at) => format!(
                "`{file}` is in the package {}; run `pip install {}`",
                packages[at],
                packages.join(" ")
            ),
            None => format!(
                "pass a header of your own with `header({file:?}, text)`; what device code can use of C++'s library is under <cuda/std/>"
            ),
        })
    }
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
        let log = |file| format!("cannot open source file \"{file}\"\n");
        let advice = |file, major| Toolkit::default().advice(&log(file), major).unwrap();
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
        let complete = Toolkit {
            written: [Some(SystemTime::UNIX_EPOCH); 3],
            ..Toolkit::default()
        };
        assert!(
            !complete
                .advice(&log("cub/mistyped.cuh"), 13)
                .unwrap()
                .contains("pip")
        );
    }
}
