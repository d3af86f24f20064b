//! Keeps the loads and stores of cooperative matrices inside their arrays, which neither naga nor
//! Vulkan's robust buffer access does.
//!
//! A matrix that would leave its array, or whose rows are not aligned, is moved to where it fits. That
//! takes no branch, and for constant strides it folds to one `min`.

use gpu_core::Result;
use gpu_wgsl::{analysis, walk};
use wgpu::naga::BinaryOperator::{Add, And, LessEqual, Multiply, Subtract};
use wgpu::naga::proc::IndexableLength;
use wgpu::naga::{
    Block, CooperativeData, Expression, Function, GlobalVariable, Handle, MathFunction, Module,
    Scalar, Statement,
};

use super::function::{Rewriter, Value};
use super::unexpected;

/// Each row starts at a multiple of this many bytes.
pub const ROW_ALIGNMENT: u64 = 16;

/// The bytes of the largest matrix whose rows start as close together as they can. Arrays must have room for it.
pub const LEAST_BYTES: u64 = 15 * ROW_ALIGNMENT + 64;

/// The variables that cooperative matrices are loaded from or stored to.
pub fn variables(module: &Module) -> Vec<Handle<GlobalVariable>> {
    let mut found = Vec::new();
    let entries = module.entry_points.iter().map(|entry| &entry.function);
    for function in module.functions.iter().map(|it| it.1).chain(entries) {
        let mut note =
            |data: &CooperativeData| found.extend(function.originating_global(data.pointer));
        for (_, expression) in function.expressions.iter() {
            if let Expression::CooperativeLoad { data, .. } = expression {
                note(data);
            }
        }
        walk::each(&function.body, &mut |statement| {
            if let Statement::CooperativeStore { data, .. } = statement {
                note(data);
            }
        });
    }
    found
}

/// A matrix in its array, in new values. The numbers count elements of the array.
struct Tile {
    array: Value,
    /// Where the slice starts in the array, if that is not at 0.
    start: Option<Value>,
    length: Value,
    first: Value,
    stride: Value,
    side: u32,
    /// The length of a row.
    run: u32,
    alignment: u32,
    /// The length of the array, if it is fixed.
    fixed: Option<u32>,
    /// Whether it is always aligned and inside the array.
    has_room: bool,
}

impl Tile {
    /// The elements from its first to its last, if its rows are `stride` apart.
    fn span(&self, stride: u32) -> u32 {
        (self.side - 1) * stride + self.run
    }
}

impl Rewriter<'_> {
    /// The base of an old pointer to a part, and the new form of its index.
    fn step(&mut self, function: &Function, pointer: Value) -> Option<(Value, Value)> {
        match function.expressions[pointer] {
            Expression::Access { base, index } => {
                let (expr, target) = (self.new_value(index), Scalar::U32);
                Some((base, self.add(Expression::As { expr, target })))
            }
            Expression::AccessIndex { base, index } => Some((base, self.number(index))),
            _ => None,
        }
    }

    /// The new form of an old pointer, with its indices into storage clamped.
    fn clamped(&mut self, function: &Function, pointer: Value) -> Result<Value> {
        // A windowed variant clamps them all anyway.
        let step = self
            .step(function, pointer)
            .filter(|_| !self.plan.variant.windowed);
        let Some((old, index)) = step else {
            return Ok(self.new_value(pointer));
        };
        let base = self.clamped(function, old)?;
        let length = match self.length_in_storage(old)? {
            Some(IndexableLength::Known(length)) => self.number(length),
            Some(IndexableLength::Dynamic) => self.add(Expression::ArrayLength(base)),
            None => return Ok(self.new_value(pointer)),
        };
        let one = self.number(1);
        let last = self.binary(Subtract, length, one);
        let index = self.math(MathFunction::Min, index, last);
        Ok(self.add(Expression::Access { base, index }))
    }

    fn tile(&mut self, function: &Function, data: &CooperativeData, matrix: Value) -> Result<Tile> {
        let known = analysis::Tile::of(self.plan.module, function, self.info, data, matrix);
        let (known, (old, first)) =
            (known.zip(self.step(function, data.pointer))).ok_or_else(|| unexpected(data))?;
        let array = self.clamped(function, old)?;
        let (start, length) = match known.length {
            Some(length) => (None, self.number(length)),
            None if self.plan.variant.windowed => {
                let (start, length) = self.window(function, old)?;
                (Some(start), length)
            }
            None => (None, self.add(Expression::ArrayLength(array))),
        };
        Ok(Tile {
            array,
            start,
            length,
            first,
            stride: self.new_value(data.stride),
            fixed: known.length,
            side: known.side,
            run: known.run,
            alignment: known.alignment,
            has_room: self.facts.has_room(function, &known, data),
        })
    }

    /// The elements from a tile's first to its last. For a huge stride it is only past every length.
    fn extent(&mut self, tile: &Tile, stride: Value) -> Value {
        let [most, rows, run] = [
            (u32::MAX - tile.run) / (tile.side - 1),
            tile.side - 1,
            tile.run,
        ]
        .map(|it| self.number(it));
        let stride = self.math(MathFunction::Min, stride, most);
        let above = self.binary(Multiply, stride, rows);
        self.binary(Add, above, run)
    }

    /// Where `tile` is to lie. Its stride is `least` or more, and the array has room for it with that.
    fn place(&mut self, tile: &Tile, least: u32, data: &CooperativeData) -> CooperativeData {
        let (mut first, mut stride) = (tile.first, tile.stride);
        if least > 0 {
            let least = self.number(least);
            stride = self.math(MathFunction::Max, stride, least);
        }
        if !tile.has_room {
            let shortest = tile.span(least);
            let [least, shortest, mask] =
                [least, shortest, !(tile.alignment - 1)].map(|it| self.number(it));
            // A shorter slice is bound with zeros after it.
            let length = self.math(MathFunction::Max, tile.length, shortest);
            stride = self.binary(And, stride, mask);
            let mut extent = self.extent(tile, stride);
            let condition = self.binary(LessEqual, extent, length);
            [stride, extent] = [(stride, least), (extent, shortest)].map(|(accept, reject)| {
                self.add(Expression::Select {
                    condition,
                    accept,
                    reject,
                })
            });
            let last = self.binary(Subtract, length, extent);
            first = self.math(MathFunction::Min, first, last);
            first = self.binary(And, first, mask);
        }
        let index = tile
            .start
            .map_or(first, |start| self.binary(Add, start, first));
        let pointer = self.add(Expression::Access {
            base: tile.array,
            index,
        });
        CooperativeData {
            pointer,
            stride,
            ..*data
        }
    }

    /// Where the old load `matrix` is to read.
    pub(super) fn load_tile(
        &mut self,
        function: &Function,
        data: &CooperativeData,
        matrix: Value,
    ) -> Result<CooperativeData> {
        let tile = self.tile(function, data, matrix)?;
        Ok(self.place(&tile, 0, data))
    }

    /// Adds what replaces the old store of `matrix`.
    pub(super) fn store_tile(
        &mut self,
        function: &Function,
        data: &CooperativeData,
        matrix: Value,
        block: &mut Block,
    ) -> Result<()> {
        let start = self.expressions.len() as u32;
        let mut tile = self.tile(function, data, matrix)?;
        // Vulkan stores with no stride of zero.
        let least = tile.alignment;
        tile.has_room &= self.facts.range(data.stride).is_positive();
        if tile.fixed.is_none_or(|length| length >= tile.span(least)) {
            let (data, target) = (self.place(&tile, least, data), self.new_value(matrix));
            self.emit(start..self.expressions.len() as u32, block);
            block.push(Statement::CooperativeStore { target, data }, self.span);
        }
        Ok(())
    }
}
