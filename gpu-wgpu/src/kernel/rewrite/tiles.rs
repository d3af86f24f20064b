//! Keeps the loads and stores of cooperative matrices inside their arrays, which neither naga nor
//! Vulkan's robust buffer access does.
//!
//! A load that would leave its array, or whose rows are not aligned, is moved to where it fits. That
//! takes no branch, and for constant strides it folds to one `min`. Such a store is dropped.

use gpu_core::Result;
use gpu_wgsl::{analysis, walk};
use wgpu::naga::BinaryOperator::{
    Add, And, Equal, InclusiveOr, LessEqual, LogicalAnd, Multiply, Subtract,
};
use wgpu::naga::proc::IndexableLength;
use wgpu::naga::{
    Block, CooperativeData, Expression, Function, GlobalVariable, Handle, MathFunction, Module,
    Scalar, Statement,
};

use super::function::{Rewriter, Value};
use super::unexpected;

/// Each row starts at a multiple of this many bytes.
pub const ROW_ALIGNMENT: u64 = 16;

/// The bytes of the longest row. A load needs an array to have room for one.
pub const ROW_BYTES: u64 = 64;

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
    /// Whether it is always aligned and inside the array.
    has_room: bool,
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

    fn pointer(&mut self, tile: &Tile, first: Value) -> Value {
        let index = tile
            .start
            .map_or(first, |start| self.binary(Add, start, first));
        let base = tile.array;
        self.add(Expression::Access { base, index })
    }

    /// Where the old load `matrix` is to read.
    pub(super) fn load_tile(
        &mut self,
        function: &Function,
        data: &CooperativeData,
        matrix: Value,
    ) -> Result<CooperativeData> {
        let tile = self.tile(function, data, matrix)?;
        if tile.has_room {
            let (pointer, stride) = (self.pointer(&tile, tile.first), tile.stride);
            return Ok(CooperativeData {
                pointer,
                stride,
                ..*data
            });
        }
        let [zero, run, mask] = [0, tile.run, !(tile.alignment - 1)].map(|it| self.number(it));
        // A shorter slice is bound with zeros after it.
        let length = self.math(MathFunction::Max, tile.length, run);
        let stride = self.binary(And, tile.stride, mask);
        let extent = self.extent(&tile, stride);
        let condition = self.binary(LessEqual, extent, length);
        let [stride, extent] = [(stride, zero), (extent, run)].map(|(accept, reject)| {
            self.add(Expression::Select {
                condition,
                accept,
                reject,
            })
        });
        let last = self.binary(Subtract, length, extent);
        let first = self.math(MathFunction::Min, tile.first, last);
        let first = self.binary(And, first, mask);
        Ok(CooperativeData {
            pointer: self.pointer(&tile, first),
            stride,
            ..*data
        })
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
        let tile = self.tile(function, data, matrix)?;
        let [zero, one, mask] = [0, 1, tile.alignment - 1].map(|it| self.number(it));
        let extent = self.extent(&tile, tile.stride);
        let last = self.binary(Subtract, tile.length, extent);
        let both = self.binary(InclusiveOr, tile.first, tile.stride);
        let misaligned = self.binary(And, both, mask);
        let mut condition = self.binary(Equal, misaligned, zero);
        for (low, high) in [
            (one, tile.stride),
            (extent, tile.length),
            (tile.first, last),
        ] {
            let holds = self.binary(LessEqual, low, high);
            condition = self.binary(LogicalAnd, condition, holds);
        }
        let data = CooperativeData {
            pointer: self.pointer(&tile, tile.first),
            stride: tile.stride,
            ..*data
        };
        self.emit(start..self.expressions.len() as u32, block);
        let target = self.new_value(matrix);
        let accept = Block::from_vec(vec![Statement::CooperativeStore { target, data }]);
        let reject = Block::new();
        block.push(
            Statement::If {
                condition,
                accept,
                reject,
            },
            self.span,
        );
        Ok(())
    }
}
