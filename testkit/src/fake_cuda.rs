//! Builds a fake CUDA driver with the system's C compiler.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

const SOURCE: &str = include_str!("libcuda.c");
const API: &str = include_str!("../../gpu-cuda/src/driver/api.rs");

/// The file of a driver that lacks the functions `without`.
pub fn driver(without: &[&str]) -> PathBuf {
    let mut source: String = without
        .iter()
        .map(|name| format!("#define {name} hidden_{name}\n"))
        .collect();
    source += SOURCE;
    // The loader wants every function. Those that no test needs say `CUDA_ERROR_NOT_SUPPORTED`.
    let needed = API
        .lines()
        .filter_map(|line| line.trim().strip_prefix("fn cu")?.split_once('('));
    for (name, _) in needed.filter(|(name, _)| !SOURCE.contains(&format!("int cu{name}("))) {
        source += &format!("int cu{name}(void) {{ return 801; }}\n");
    }

    let mut hasher = DefaultHasher::new();
    source.hash(&mut hasher);
    let folder = std::env::current_exe()
        .unwrap()
        .with_file_name(format!("fake-cuda-{:x}", hasher.finish()));
    let file = folder.join("libcuda.so.1");
    if !file.exists() {
        std::fs::create_dir_all(&folder).unwrap();
        // Another test may be building or loading the same file.
        let partial = tempfile::NamedTempFile::new_in(&folder)
            .unwrap()
            .into_temp_path();
        let mut compiler = Command::new("cc")
            .args([
                "-shared", "-fPIC", "-pthread", "-Wall", "-x", "c", "-", "-o",
            ])
            .arg(&partial)
            .stdin(Stdio::piped())
            .spawn()
            .expect("these tests need a C compiler named `cc`");
        compiler
            .stdin
            .take()
            .unwrap()
            .write_all(source.as_bytes())
            .unwrap();
        assert!(
            compiler.wait().unwrap().success(),
            "the fake driver does not compile"
        );
        partial.persist(&file).unwrap();
    }
    file
}
