//! The tests of `gpu-wgsl`, in one binary so that they link once.

mod reflection;
mod refusals;
