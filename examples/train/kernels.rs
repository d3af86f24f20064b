//! The kernels of `kernels/`, for each precision.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use gpulane::ops::{Factor, Float};
use gpulane::{Kernel, Result, bf16};

/// What activations and the weights' working copy are stored as. Sums are always `f32`.
pub trait Real: Float<Sum = f32> + Factor<Self> + Factor<f32> {
    /// Declares this type to the kernels.
    const WGSL: &str;

    fn round(exact: &[f32]) -> Cow<'_, [Self]>;
}

impl Real for bf16 {
    const WGSL: &str = include_str!("kernels/bf16.wgsl");

    fn round(exact: &[f32]) -> Cow<'_, [Self]> {
        exact.iter().copied().map(Self::from_f32).collect()
    }
}

impl Real for f32 {
    const WGSL: &str = include_str!("kernels/f32.wgsl");

    fn round(exact: &[f32]) -> Cow<'_, [Self]> {
        exact.into()
    }
}

/// The entry point of `source`, compiled once. A kernel that reduces along rows gives `lanes` threads
/// to each.
pub fn compiled<T: Real>(source: &str, entry: &'static str, lanes: usize) -> Result<Kernel> {
    static KERNELS: Mutex<BTreeMap<(&str, usize, &str), Kernel>> = Mutex::new(BTreeMap::new());
    let mut kernels = KERNELS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(kernel) = kernels.get(&(entry, lanes, T::WGSL)) {
        return Ok(kernel.clone());
    }
    let source = [T::WGSL, source, include_str!("kernels/lanes.wgsl")].concat();
    let kernel = Kernel::wgsl_with(&source, entry, &[("LANES", lanes as f64)])?;
    kernels.insert((entry, lanes, T::WGSL), kernel.clone());
    Ok(kernel)
}

/// `kernel!(T, "entry" in "file.wgsl")`, and the lanes if it has any.
macro_rules! kernel {
    ($real:ty, $entry:literal in $file:literal) => {
        kernel!($real, $entry in $file, 1)
    };
    ($real:ty, $entry:literal in $file:literal, $lanes:expr) => {
        &super::kernels::compiled::<$real>(include_str!(concat!("kernels/", $file)), $entry, $lanes)?
    };
}
pub(super) use kernel;
