//! The shape in which a device runs `cooperative.wgsl`, if it can.

use gpu_core::{Capability, Device, NumberType, WgslFeature};

use super::product::Product;
use crate::Float;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cooperative {
    /// Of one cooperative matrix.
    side: u32,
    /// Enough for eight subgroups of any size that the driver may choose.
    threads: u32,
}

impl Cooperative {
    /// Only `f16` gains: there are no such matrices of `bf16`, and those of `f32` are not on tensor cores.
    pub fn of<T: Float>(device: &Device, product: &Product) -> Option<Self> {
        let info = device.info();
        let threads = 8 * info.subgroup_size.as_ref()?.end();
        let shapes = [
            (16, WgslFeature::Matrix16F16F32),
            (8, WgslFeature::Matrix8F16F32),
        ];
        let suits = |&(side, feature): &(u32, WgslFeature)| {
            let shared_bytes = 1280 * side + 32 * side * side;
            T::TYPE == NumberType::F16
                && device.supports(Capability::WgslFeature(feature))
                && product.rows.min(product.columns) >= 2 * side as usize
                && threads <= info.limits.group_threads.min(64 * side)
                && shared_bytes <= info.limits.shared_bytes
        };
        let (side, _) = shapes.into_iter().find(suits)?;
        Some(Self { side, threads })
    }

    /// The side of the square of results that one workgroup computes.
    pub fn tile(self) -> usize {
        8 * self.side as usize
    }

    /// The kernel, to stand before `matmul.wgsl`. `in_fours` is as for the tensors `a` and `b`.
    pub fn source(self, in_fours: [bool; 2]) -> String {
        let Self { side, threads } = self;
        let matrix = format!("coop_mat{side}x{side}");
        let stored = |(name, in_fours)| {
            let four = match in_fours {
                true => format!("{name}[at.x / 4]"),
                false => format!("vec4({name}[at.x], {name}[at.y], {name}[at.z], {name}[at.w])"),
            };
            format!("fn stored_{name}(at: vec4u) -> vec4<f16> {{ return {four}; }}\n")
        };
        let stored = String::from_iter(["a", "b"].into_iter().zip(in_fours).map(stored));
        format!(
            "enable wgpu_cooperative_matrix;
            const SIDE = {side}u; const THREADS = {threads}u;
            alias Left = {matrix}<f16, A>; alias Right = {matrix}<f16, B>; alias Sums = {matrix}<f32, C>;\n{stored}{}",
            include_str!("cooperative.wgsl")
        )
    }
}
