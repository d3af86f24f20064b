//! The declarations that let one WGSL kernel serve every element type and alignment.
//!
//! A kernel computes in vectors of four `Sum`s. For a tensor `x` it calls `load_x(at, count)`, which
//! gives the `count` elements from `at` on and then zeros, and `store_x(at, count, vector)`.

use std::fmt::Write;

use gpu_core::NumberType;

/// A storage binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tensor {
    name: &'static str,
    element: Element,
    writable: bool,
    /// Whether every access is to a whole vector at a multiple of four.
    in_fours: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Element {
    F16,
    Bf16,
    F32,
    F64,
}

impl Element {
    pub fn of<T: crate::Float>() -> Self {
        match T::TYPE {
            NumberType::F16 => Self::F16,
            NumberType::Bf16 => Self::Bf16,
            NumberType::F64 => Self::F64,
            _ => Self::F32,
        }
    }

    fn name(self) -> &'static str {
        ["f16", "bf16", "f32", "f64"][self as usize]
    }

    fn directive(self) -> &'static str {
        ["enable f16;\n", "enable bf16;\n", "", "enable wgpu_f64;\n"][self as usize]
    }
}

impl Tensor {
    pub fn read<T: crate::Float>(name: &'static str, in_fours: bool) -> Self {
        Self {
            name,
            element: Element::of::<T>(),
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
        let (name, element) = (self.name, self.element.name());
        let (stored, wide, suffix) = match self.in_fours {
            true => (format!("vec4<{element}>"), "vec4<Sum>", "x4"),
            false => (element.into(), "Sum", ""),
        };
        let (widen, narrow) = match self.element {
            Element::Bf16 => (format!("from_bf16{suffix}"), format!("to_bf16{suffix}")),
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
    let mut elements: Vec<_> = tensors.iter().map(|tensor| tensor.element).collect();
    elements.sort();
    elements.dedup();
    let sum = elements.iter().copied().fold(Element::F32, Element::max);
    let mut text: String = elements.into_iter().map(Element::directive).collect();
    text += &format!("{body}\nalias Sum = {};\n", sum.name());
    for (at, tensor) in tensors.iter().enumerate() {
        let _ = tensor.declare(uniforms + at, &mut text);
    }
    text
}
