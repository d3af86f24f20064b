//! Tests that are listed at run time, so that one whose prerequisite is missing shows as ignored.

use std::process::Output;
use std::sync::LazyLock;

use gpu_cuda::libraries;
use libtest_mimic::Trial;
use proptest::test_runner::{RngAlgorithm, TestRng};

/// A test that passes unless it panics or gives an error.
pub fn test(
    name: impl Into<String>,
    run: impl FnOnce() -> gpu_core::Result<()> + Send + 'static,
) -> Trial {
    Trial::test(name, || Ok(run()?))
}

/// Lists tests by the names of their functions.
#[macro_export]
macro_rules! tests {
    ($($name:ident),* $(,)?) => { vec![$($crate::harness::test(concat!(module_path!(), "::", stringify!($name)), $name)),*] };
}
pub use tests;

fn ignored(trial: Trial, missing: &str) -> Trial {
    trial
        .with_kind(format!("needs {missing}"))
        .with_ignored_flag(true)
}

/// Ignores the test unless `what` is `present`. CI installs all such things, so there it runs and fails.
pub fn needing(trial: Trial, what: &str, present: bool) -> Trial {
    if present || std::env::var_os("CI").is_some() {
        trial
    } else {
        ignored(trial, what)
    }
}

/// Ignores the test unless there is an NVIDIA GPU, with the libraries for kernels and collectives.
pub fn needing_gpu(trial: Trial) -> Trial {
    static MISSING: LazyLock<Result<(), &str>> = LazyLock::new(|| {
        gpu_cuda::devices().or(Err("an NVIDIA GPU"))?;
        libraries::nvrtc().or(Err("NVRTC"))?;
        libraries::nccl().map(drop).or(Err("NCCL"))
    });
    match *MISSING {
        Ok(()) => trial,
        Err(missing) => ignored(trial, missing),
    }
}

/// Whether `program` is on the `PATH`.
pub fn is_installed(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .any(|folder| folder.join(program).is_file())
}

/// What a program that must succeed has printed.
#[track_caller]
pub fn stdout(output: Output) -> String {
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Panics unless `outcome` is an error of `kind` whose text has all of `parts`.
#[track_caller]
pub fn assert_error<T>(outcome: gpu_core::Result<T>, kind: gpu_core::ErrorKind, parts: &[&str]) {
    let error = outcome.err().unwrap_or_else(|| panic!("expected {kind:?}"));
    assert!(
        error.kind() == kind && parts.iter().all(|part| error.to_string().contains(part)),
        "expected {kind:?} with {parts:?}, got {error:?}"
    );
}

/// The same random numbers in every run.
pub fn seeded(seed: u8) -> TestRng {
    TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32])
}
