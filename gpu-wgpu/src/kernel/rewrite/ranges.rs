//! Keeps indices and the counts of shifts in range, but only those that may not be.
//!
//! wgpu would clamp every index. NVIDIA's compiler keeps each clamp, and with it the address of each
//! element in a register and each local array in memory. And wgpu leaves a long shift undefined.

use gpu_core::Result;
use wgpu::naga::proc::IndexableLength;
use wgpu::naga::{AddressSpace, BinaryOperator, Expression, MathFunction, Scalar};

use super::function::{Rewriter, Value};
use super::unexpected;

impl Rewriter<'_> {
    /// The new index for the old `access`, which is `base[index]`.
    pub(super) fn index(&mut self, access: Value, base: Value, index: Value) -> Result<Value> {
        let (module, expr) = (self.plan.module, self.new_value(index));
        let ty = self.info[base].ty.inner_with(&module.types);
        if !self.plan.clamps || matches!(ty.pointer_space(), Some(AddressSpace::Storage { .. })) {
            return Ok(expr);
        }
        let Ok(IndexableLength::Known(length)) = ty.indexable_length_resolved(module) else {
            return Err(unexpected(ty));
        };
        if self.facts.index(access).is_below(length) {
            return Ok(expr);
        }
        let target = Scalar::U32;
        let (index, last) = (
            self.add(Expression::As { expr, target }),
            self.number(length - 1),
        );
        Ok(self.math(MathFunction::Min, index, last))
    }

    /// The new count for the old shift of `value` by `count`.
    pub(super) fn shift_count(&mut self, value: Value, count: Value) -> Result<Value> {
        let ty = self.info[value].ty.inner_with(&self.plan.module.types);
        let (size, scalar) = ty.vector_size_and_scalar().ok_or_else(|| unexpected(ty))?;
        let (width, new) = (8 * u32::from(scalar.width), self.new_value(count));
        if self.facts.range(count).is_below(width) {
            return Ok(new);
        }
        let value = self.number(width - 1);
        let mask = size.map_or(value, |size| self.add(Expression::Splat { size, value }));
        Ok(self.binary(BinaryOperator::And, new, mask))
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Interface, Source, Variant, specialise};
    use super::*;

    /// How many clamps and masks the rewriting adds to `body`.
    fn guards(body: &str) -> usize {
        let source = format!(
            "@group(0) @binding(0) var<storage, read_write> x: array<u32>;
            var<workgroup> tile: array<u32, 256>;
            @compute @workgroup_size(64)
            fn main(@builtin(local_invocation_index) me: u32, @builtin(subgroup_invocation_id) lane: u32) {{ {body} }}"
        );
        let program = gpu_wgsl::compile(&source, "main", &[]).unwrap();
        let source = Source::of(&program, false, 32).unwrap();
        let interface = Interface::of(&program, &source.module);
        let module = specialise(&source, &interface, Variant::default(), true).unwrap();
        let is_guard = |it: &Expression| {
            matches!(
                it,
                Expression::Math { .. }
                    | Expression::Binary {
                        op: BinaryOperator::And,
                        ..
                    }
            )
        };
        let expressions = module.entry_points[0].function.expressions.iter();
        expressions.filter(|(_, it)| is_guard(it)).count()
    }

    #[test]
    fn only_what_may_be_out_of_range_is_guarded() {
        for (body, expected) in [
            (
                "for (var k = 0u; k < 4; k++) { x[k] = tile[64 * k + me] << k; }",
                0,
            ),
            (
                "for (var k = 0u; k < 5; k++) { x[k] = tile[64 * k + me]; }",
                1,
            ),
            (
                "x[0] = tile[x[1]] + vec2(me)[me] + (vec2(1u) << vec2(me)).x;",
                3,
            ),
            // A subgroup may have more than 32 lanes, and a driver may end a long loop early.
            ("x[0] = tile[8 * lane];", 1),
            ("var i = x[1]; while i > 255 { i--; } x[0] = tile[i];", 1),
        ] {
            assert_eq!(guards(body), expected, "{body}");
        }
    }
}
