//! The loader, contexts, sticky errors and shutdown, on a fake two-device driver.
//!
//! A process loads one driver for good, so each test runs again in a child of its own.
#![cfg(target_os = "linux")]

mod contexts;
mod foreign;
mod library;
mod loading;
mod shutdown;

use std::ffi::OsStr;
use std::process::Command;

use gpu_core::{Error, ErrorKind, Kernel, NativeKernel, Result};

const CHILD: &str = "FAKE_CUDA_CHILD";

/// Runs `test` in a child with these settings. It must pass, and print nothing to standard error.
fn in_child(settings: &[(&str, &OsStr)], test: impl FnOnce() -> Result<()>) {
    if std::env::var_os(CHILD).is_some() {
        // As with `panic = "abort"`, not even a panic that the library catches may happen.
        std::panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}");
            std::process::abort();
        }));
        return test().unwrap();
    }
    let thread = std::thread::current();
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", thread.name().unwrap(), "--nocapture"])
        .env(CHILD, "1")
        .env_remove("GPULANE_WAITS")
        .envs(settings.iter().copied())
        .output()
        .unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(
        output.status.success() && errors.is_empty(),
        "{}\n{errors}",
        output.status
    );
    assert!(out.contains("1 passed"), "{out}");
}

fn on_driver_without(functions: &[&str], test: impl FnOnce() -> Result<()>) {
    in_child(
        &[("GPULANE_LIBCUDA", library::driver(functions).as_os_str())],
        test,
    );
}

fn on_driver(test: impl FnOnce() -> Result<()>) {
    on_driver_without(&[], test);
}

/// Calls one of the `fake…` functions of the loaded driver.
fn fake(function: &str) -> i32 {
    // SAFETY: this is our own library, already loaded, and each such function has this type.
    unsafe {
        let driver =
            libloading::Library::new(std::env::var_os("GPULANE_LIBCUDA").unwrap()).unwrap();
        driver.get::<extern "C" fn() -> i32>(function).unwrap()()
    }
}

fn add_one() -> Result<Kernel> {
    // SAFETY: the fake driver's kernel of this name takes a pointer and a length, and stays inside.
    unsafe {
        NativeKernel::ptx("", "add_one")
            .writes::<u32>("x")
            .with_length()
            .declare()
    }
}

#[track_caller]
fn refused<T>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let error = outcome.err().expect("the call must fail");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(
        words.iter().all(|word| error.to_string().contains(word)),
        "{error}"
    );
    error
}
