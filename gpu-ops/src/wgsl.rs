//! The declarations that let one WGSL kernel serve every element type and alignment.
//!
//! A kernel computes in vectors of four `Sum`s. For a tensor `x` it calls `load_x(at, count)`, which
//! gives the `count` elements from `at` on and then zeros, and `store_x(at, count, vector)`.

use std::collections::BTreeSet;
use std::fmt::Write;

use gpu_core::NumberType;

/// A storage binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tensor {
    name: &'static str,
    element: NumberType,
    writable: bool,
    /// Whether every access is to a whole vector at a multiple of four.
    in_fours: bool,
}

impl Tensor {
    pub fn read<T: crate::Float>(name: &'static str, in_fours: bool) -> Self {
        Self {
            name,
            element: T::TYPE,
            writable: false,
            in_fours,
        }
    }

    pub fn written<T: crate::Float>(name: &'static str, in_fours: bool) -> Self {
        Self {
            writable: true,
            ..Self::read::<T>(name, in_fours)
        }
    }

    fn declare(&self, binding: usize, text: &mut String) -> std::fmt::Result {
        let (name, element) = (self.name, self.element);
        let (stored, wide, suffix) = match self.in_fours {
            true => (format!("vec4<{element}>"), "vec4<Sum>", "x4"),
            false => (element.to_string(), "Sum", ""),
        };
        let (widen, narrow) = match self.element {
            NumberType::Bf16 => (format!("from_bf16{suffix}"), format!("to_bf16{suffix}")),
            _ => (wide.into(), stored.clone()),
        };
        let each = "for (var i = 0u; i < 4; i++) { if i < count";
        let (load, store) = match self.in_fours {
            true => (
                format!("if count > 0 {{ four = {widen}({name}[at / 4]); }}"),
                format!("if count > 0 {{ {name}[at / 4] = {narrow}(four); }}"),
            ),
            false => (
                format!("{each} {{ four[i] = {widen}({name}[at + i]); }} }}"),
                format!("{each} {{ {name}[at + i] = {narrow}(four[i]); }} }}"),
            ),
        };
        let access = if self.writable { "read_write" } else { "read" };
        writeln!(
            text,
            "@group(0) @binding({binding}) var<storage, {access}> {name}: array<{stored}>;\n\
             fn load_{name}(at: u32, count: u32) -> vec4<Sum> {{ var four: vec4<Sum>; {load} return four; }}"
        )?;
        if self.writable {
            writeln!(
                text,
                "fn store_{name}(at: u32, count: u32, four: vec4<Sum>) {{ {store} }}"
            )?;
        }
        Ok(())
    }
}

/// `body`, which has `uniforms` bindings, with the declarations of `Sum` and of `tensors`.
pub fn source(body: &str, uniforms: usize, tensors: &[Tensor]) -> String {
    let elements = BTreeSet::from_iter(tensors.iter().map(|tensor| tensor.element));
    let sum = match elements.contains(&NumberType::F64) {
        true => NumberType::F64,
        false => NumberType::F32,
    };
    let mut text = String::from_iter(elements.into_iter().map(NumberType::wgsl_directive));
    text += &format!("{body}\nalias Sum = {sum};\n");
    for (at, tensor) in tensors.iter().enumerate() {
        let _ = tensor.declare(uniforms + at, &mut text);
    }
    text
}
