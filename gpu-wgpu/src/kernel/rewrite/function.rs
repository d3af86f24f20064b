//! Rewrites one function.
//!
//! An expression may refer only to earlier ones, so the arena is built anew, with each old
//! expression replaced by a run of new ones that ends in its value.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use gpu_core::Result;
use gpu_wgsl::analysis::{Counted, Facts};
use gpu_wgsl::walk;
use wgpu::naga::proc::{IndexableLength, TypeResolution};
use wgpu::naga::valid::FunctionInfo;
use wgpu::naga::{
    self, AddressSpace, Arena, Barrier, BinaryOperator, Binding, Block, BuiltIn, Expression,
    Function, Handle, Literal, LocalVariable, MathFunction, Scalar, Span, Statement, TypeInner,
};

use super::bools::{self, Converter};
use super::{GridValue, Member, Plan, handles, unexpected};

pub type Value = Handle<Expression>;

pub struct Rewriter<'a> {
    pub(super) plan: &'a Plan<'a>,
    pub info: &'a FunctionInfo,
    pub facts: &'a Facts,
    pub expressions: Arena<Expression>,
    pub locals: Arena<LocalVariable>,
    /// For each old expression, its new value and the run that computes it.
    moved: Vec<(Value, Range<u32>)>,
    /// For the old result of each `workgroupUniformLoad`, its old pointer.
    uniform_loads: HashMap<Value, Value>,
    /// The variable in which a sum of floats keeps what it found in its atomic.
    pub seen: Option<Handle<LocalVariable>>,
    pub span: Span,
}

pub fn rewrite(
    plan: &Plan<'_>,
    function: &mut Function,
    (info, facts): (&FunctionInfo, &Facts),
    is_entry: bool,
) -> Result<()> {
    let mut rewriter = Rewriter {
        plan,
        info,
        facts,
        expressions: Arena::new(),
        moved: Vec::new(),
        uniform_loads: HashMap::new(),
        seen: plan.atomics.map(|types| {
            let (name, ty, init) = (None, types.bits, None);
            (function.local_variables).append(LocalVariable { name, ty, init }, Span::UNDEFINED)
        }),
        locals: std::mem::take(&mut function.local_variables),
        span: Span::UNDEFINED,
    };
    let mut float_sums = HashSet::new();
    walk::each(&function.body, &mut |statement| {
        if let Statement::WorkGroupUniformLoad { pointer, result } = *statement {
            rewriter.uniform_loads.insert(result, pointer);
        }
        float_sums.extend(rewriter.float_sum(statement).and_then(|sum| sum.result));
    });
    let mut body = Block::new();
    for (handle, old) in function.expressions.iter() {
        rewriter.span = function.expressions.get_span(handle);
        let start = rewriter.expressions.len() as u32;
        let value = match rewriter.load_of_bools(handle, old) {
            Some((pointer, ty)) => rewriter.converter().load(pointer, &ty)?,
            None if float_sums.contains(&handle) => rewriter.last_seen()?[1],
            None => rewriter.expression(function, handle, is_entry)?,
        };
        let run = start..rewriter.expressions.len() as u32;
        // It was in scope from the function's start, so what replaces it must be too.
        if old.needs_pre_emit() {
            rewriter.emit(run.clone(), &mut body);
        }
        rewriter.moved.push((value, run));
    }
    let old = std::mem::take(&mut function.body);
    body.extend_block(rewriter.block(function, old)?);
    function.body = body;

    function.local_variables = std::mem::take(&mut rewriter.locals);
    for (_, variable) in function.local_variables.iter_mut() {
        variable.init = variable.init.map(|old| rewriter.new_value(old));
    }
    let names = std::mem::take(&mut function.named_expressions).into_iter();
    function.named_expressions = names
        .map(|(old, name)| (rewriter.new_value(old), name))
        .collect();
    function.expressions = rewriter.expressions;
    Ok(())
}

impl Rewriter<'_> {
    pub fn new_value(&self, old: Value) -> Value {
        self.moved[old.index()].0
    }

    /// The new expressions that compute the old one.
    pub fn run(&self, old: Value) -> Range<u32> {
        self.moved[old.index()].1.clone()
    }

    pub fn add(&mut self, expression: Expression) -> Value {
        self.expressions.append(expression, self.span)
    }

    pub fn number(&mut self, number: u32) -> Value {
        self.add(Expression::Literal(Literal::U32(number)))
    }

    pub fn binary(&mut self, op: BinaryOperator, left: Value, right: Value) -> Value {
        self.add(Expression::Binary { op, left, right })
    }

    pub fn math(&mut self, fun: MathFunction, arg: Value, other: Value) -> Value {
        self.add(Expression::Math {
            fun,
            arg,
            arg1: Some(other),
            arg2: None,
            arg3: None,
        })
    }

    fn pointer_to(&mut self, member: Member) -> Result<Value> {
        let uniform = self.plan.uniform.ok_or_else(|| unexpected("a value"))?;
        let base = self.add(Expression::GlobalVariable(uniform));
        let index = self.plan.index(member);
        Ok(self.add(Expression::AccessIndex { base, index }))
    }

    fn load(&mut self, member: Member) -> Result<Value> {
        let pointer = self.pointer_to(member)?;
        Ok(self.add(Expression::Load { pointer }))
    }

    fn converter(&mut self) -> Converter<'_> {
        Converter {
            module: self.plan.module,
            expressions: &mut self.expressions,
            span: self.span,
        }
    }

    /// The new form of the old `pointer` and the type that it pointed to, if [`bools`] changed that.
    fn widened(&self, pointer: Value) -> Option<(Value, TypeResolution)> {
        let ty = bools::widened_target(self.plan.module, &self.info[pointer].ty)?;
        Some((self.new_value(pointer), ty))
    }

    fn load_of_bools(&self, handle: Value, old: &Expression) -> Option<(Value, TypeResolution)> {
        match *old {
            Expression::Load { pointer } => self.widened(pointer),
            _ => self.widened(*self.uniform_loads.get(&handle)?),
        }
    }

    /// Adds what replaces the old `statement`, if that moves bools to or from workgroup memory.
    fn move_bools(&mut self, statement: &Statement, block: &mut Block) -> Result<bool> {
        match *statement {
            Statement::Store { pointer, value } => {
                let Some((pointer, ty)) = self.widened(pointer) else {
                    return Ok(false);
                };
                let (value, start) = (self.new_value(value), self.expressions.len() as u32);
                let mut stores = Vec::new();
                self.converter().store((pointer, value), &ty, &mut stores)?;
                self.emit(start..self.expressions.len() as u32, block);
                for (pointer, value) in stores {
                    block.push(Statement::Store { pointer, value }, self.span);
                }
            }
            // Its result has become plain loads, which need the barriers that it implied.
            Statement::WorkGroupUniformLoad { pointer, result }
                if self.widened(pointer).is_some() =>
            {
                let barrier = Statement::ControlBarrier(Barrier::WORK_GROUP);
                block.push(barrier.clone(), self.span);
                self.emit(self.run(result), block);
                block.push(barrier, self.span);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn expression(&mut self, function: &Function, handle: Value, is_entry: bool) -> Result<Value> {
        let (interface, variant) = (self.plan.interface, self.plan.variant);
        let old = &function.expressions[handle];
        match *old {
            Expression::CooperativeLoad {
                columns,
                rows,
                role,
                ref data,
            } => {
                let data = self.load_tile(function, data, handle)?;
                return Ok(self.add(Expression::CooperativeLoad {
                    columns,
                    rows,
                    role,
                    data,
                }));
            }
            Expression::GlobalVariable(variable) => {
                let mut values = interface.values.iter();
                if let Some(at) = values.position(|value| value.variable == variable) {
                    return self.pointer_to(Member::Value(at));
                }
            }
            Expression::FunctionArgument(at)
                if is_entry && (variant.split || self.plan.subgroups.is_some()) =>
            {
                let (value, argument) = (self.add(old.clone()), &function.arguments[at as usize]);
                return self.input(value, argument.ty, argument.binding.as_ref());
            }
            Expression::ArrayLength(array) if variant.windowed => {
                return Ok(self.window(function, array)?.1);
            }
            Expression::Access { base, index } => {
                if let Some(length) = self.length_in_storage(base)?.filter(|_| variant.windowed) {
                    let (expr, target) = (self.new_value(index), Scalar::U32);
                    let index = self.add(Expression::As { expr, target });
                    return self.element(function, base, index, length);
                }
                let (base, index) = (self.new_value(base), self.index(handle, base, index)?);
                return Ok(self.add(Expression::Access { base, index }));
            }
            Expression::Binary {
                op: op @ (BinaryOperator::ShiftLeft | BinaryOperator::ShiftRight),
                left,
                right,
            } => {
                let count = self.shift_count(left, right)?;
                return Ok(self.binary(op, self.new_value(left), count));
            }
            Expression::AccessIndex { base, index } if variant.windowed => {
                if let Some(length @ IndexableLength::Dynamic) = self.length_in_storage(base)? {
                    let index = self.number(index);
                    return self.element(function, base, index, length);
                }
            }
            _ => {}
        }
        let mut new = old.clone();
        handles::of_expression(&mut new, &|old| self.new_value(old))
            .ok_or_else(|| unexpected(old))?;
        Ok(self.add(new))
    }

    /// What an input of the entry point would be if the whole grid were one dispatch, and within what the analysis assumes.
    fn input(
        &mut self,
        value: Value,
        ty: Handle<naga::Type>,
        binding: Option<&Binding>,
    ) -> Result<Value> {
        let module = self.plan.module;
        if let TypeInner::Struct { members, .. } = &module.types[ty].inner {
            let mut components = Vec::new();
            for (index, member) in (0..).zip(members) {
                let part = self.add(Expression::AccessIndex { base: value, index });
                components.push(self.input(part, member.ty, member.binding.as_ref())?);
            }
            return Ok(self.add(Expression::Compose { ty, components }));
        }
        if let (Some(Binding::BuiltIn(BuiltIn::SubgroupId)), Some(count)) =
            (binding, self.plan.subgroups)
        {
            let last = self.number(count - 1);
            return Ok(self.math(MathFunction::Min, value, last));
        }
        let shift = match binding.filter(|_| self.plan.variant.split) {
            Some(Binding::BuiltIn(BuiltIn::NumWorkGroups)) => {
                return self.load(Member::Grid(GridValue::Whole));
            }
            Some(Binding::BuiltIn(BuiltIn::WorkGroupId)) => self.shift_of(value)?,
            Some(Binding::BuiltIn(BuiltIn::GlobalInvocationId)) => {
                let size = module.entry_points[0].workgroup_size;
                let components = size.map(|threads| self.number(threads)).into();
                let ty = self.plan.axes;
                let size = self.add(Expression::Compose { ty, components });
                let group = self.binary(BinaryOperator::Divide, value, size);
                let shift = self.shift_of(group)?;
                self.binary(BinaryOperator::Multiply, shift, size)
            }
            _ => return Ok(value),
        };
        Ok(self.binary(BinaryOperator::Add, value, shift))
    }

    /// What to add to the dispatch's workgroup `group` to get the grid's.
    fn shift_of(&mut self, group: Value) -> Result<Value> {
        let mut shift = self.load(Member::Grid(GridValue::First))?;
        for (index, per_row) in [(1, GridValue::PerY), (2, GridValue::PerZ)] {
            let row = self.add(Expression::AccessIndex { base: group, index });
            let per_row = self.load(Member::Grid(per_row))?;
            let rows = self.binary(BinaryOperator::Multiply, per_row, row);
            shift = self.binary(BinaryOperator::Add, shift, rows);
        }
        Ok(shift)
    }

    /// The length of what the old `pointer` points to, if that is in a storage buffer.
    pub fn length_in_storage(&self, pointer: Value) -> Result<Option<IndexableLength>> {
        let module = self.plan.module;
        let ty = self.info[pointer].ty.inner_with(&module.types);
        let is_struct = |base| matches!(module.types[base].inner, TypeInner::Struct { .. });
        match (ty, ty.pointer_space()) {
            (&TypeInner::Pointer { base, .. }, _) if is_struct(base) => Ok(None),
            (_, Some(AddressSpace::Storage { .. })) => {
                let length = ty.indexable_length_resolved(module);
                length.map(Some).map_err(unexpected)
            }
            _ => Ok(None),
        }
    }

    /// The start and the length of the slice's part of the old, runtime-sized `array`.
    pub fn window(&mut self, function: &Function, array: Value) -> Result<(Value, Value)> {
        // naga lets no pointer to storage through a call, so the variable is always known.
        let variable = function.originating_global(array);
        let mut buffers = self.plan.interface.buffers.iter();
        let at = buffers.position(|buffer| Some(buffer.variable) == variable);
        let base = self.load(Member::Window(at.ok_or_else(|| unexpected("an array"))?))?;
        let [start, length] = [0, 1].map(|index| self.add(Expression::AccessIndex { base, index }));
        Ok((start, length))
    }

    /// Indexes the old `base`. wgpu would keep the access inside the binding, which is not enough,
    /// so every index is clamped: that of a fixed array inside an element could leave the slice too.
    fn element(
        &mut self,
        function: &Function,
        base: Value,
        index: Value,
        length: IndexableLength,
    ) -> Result<Value> {
        let index = match length {
            IndexableLength::Known(length) => {
                let last = self.number(length.saturating_sub(1));
                self.math(MathFunction::Min, index, last)
            }
            IndexableLength::Dynamic => {
                // An empty array is always bound to a spare element in scratch memory.
                let (start, length) = self.window(function, base)?;
                let one = self.number(1);
                let length = self.math(MathFunction::Max, length, one);
                let last = self.binary(BinaryOperator::Subtract, length, one);
                let index = self.math(MathFunction::Min, index, last);
                self.binary(BinaryOperator::Add, start, index)
            }
        };
        let base = self.new_value(base);
        Ok(self.add(Expression::Access { base, index }))
    }

    /// Evaluates a run of new expressions, but for those that are always in scope.
    pub fn emit(&self, run: Range<u32>, block: &mut Block) {
        let range = |run| naga::Range::from_index_range(run, &self.expressions);
        let all: Vec<Value> = range(run).collect();
        for part in all.split(|&value| self.expressions[value].needs_pre_emit()) {
            if let Some((&first, &last)) = part.first().zip(part.last()) {
                let emit = Statement::Emit(naga::Range::new_from_bounds(first, last));
                block.push(emit, self.expressions.get_span(first));
            }
        }
    }

    fn block(&mut self, function: &Function, old: Block) -> Result<Block> {
        let mut new = Block::with_capacity(old.len());
        for (mut statement, span) in old.span_into_iter() {
            if let Statement::Emit(range) = &statement {
                if let Some((first, last)) = range.first_and_last() {
                    self.emit(self.run(first).start..self.run(last).end, &mut new);
                }
                continue;
            }
            self.span = span;
            if let Statement::CooperativeStore { target, data } = &statement {
                self.store_tile(function, data, *target, &mut new)?;
                continue;
            }
            if let Some(sum) = self.float_sum(&statement) {
                self.add_floats(sum, &mut new)?;
                continue;
            }
            if self.move_bools(&statement, &mut new)? {
                continue;
            }
            let may_not_end = matches!(&statement, Statement::Loop { body, continuing, .. }
                if Counted::new(function, self.facts, body, continuing).is_none());
            let Some(inner) = handles::of_statement(&mut statement, &|old| self.new_value(old))
            else {
                return Err(unexpected(&statement));
            };
            for block in inner {
                *block = self.block(function, std::mem::take(block))?;
            }
            if let (true, Statement::Loop { body, .. }) = (may_not_end, &mut statement) {
                self.count_turns(body, &mut new);
            }
            match statement {
                Statement::Call { .. } => self.call(statement, &mut new),
                _ => new.push(statement, span),
            }
        }
        Ok(new)
    }
}
