//! The tests of `gpu-wgsl`, in one binary so that they link once.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "interpreter")]
mod faults;
mod reflection;
mod refusals;
