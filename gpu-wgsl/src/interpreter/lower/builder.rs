//! Appends scalar instructions, and hands out registers, constants, labels and masks.

use std::collections::HashMap;

use naga::proc::min_max_float_representable_by;
use naga::{BinaryOperator, Literal, MathFunction, Span, UnaryOperator};

use crate::interpreter::Hazard;
use crate::interpreter::alu::{self, Function};
use crate::interpreter::code::{Code, Flavour, Op, Register, Scalar, Spread, Traits, Type};

/// An operation that naga accepted and that has no instruction.
pub(super) struct Unknown;

pub(super) type Lowered<T> = Result<T, Unknown>;

#[derive(Default)]
pub(super) struct Builder {
    pub code: Code,
    /// The source of the instructions that come next.
    pub span: Span,
    /// The first free register. Setting it back frees those above.
    pub top: u32,
    pub flavour: Flavour,
    /// How many loops the next instruction is in.
    pub loops: usize,
    constants: HashMap<Vec<u32>, Register>,
}

impl Builder {
    pub fn push(&mut self, op: Op) {
        self.code.has_barriers |= matches!(op, Op::Barrier(_));
        self.code.ops.push(op);
        self.code.spans.push(self.span);
    }

    /// Comes before an atomic access, which `reads` if its result is used.
    pub fn let_others_run(&mut self, reads: bool) {
        let polls = reads && self.loops > 0;
        self.code.has_atomics = true;
        self.code.polls |= polls;
        self.push(Op::Yield { polls });
    }

    pub fn allocate(&mut self, words: u32) -> Register {
        self.top += words;
        self.code.registers = self.code.registers.max(self.top);
        Register((self.top - words) as i32)
    }

    pub fn fresh(&mut self, ty: Type) -> Scalar {
        Scalar {
            register: self.allocate(ty.words()),
            ty,
        }
    }

    /// Consecutive registers that hold `words`.
    pub fn table(&mut self, words: Vec<u32>) -> Register {
        *self.constants.entry(words).or_insert_with_key(|words| {
            self.code.constants.extend(words.iter().rev());
            Register(-(self.code.constants.len() as i32))
        })
    }

    pub fn constant_word(&self, register: Register) -> Option<u32> {
        usize::try_from(-1 - register.0)
            .ok()
            .map(|index| self.code.constants[index])
    }

    pub fn bits(&mut self, ty: Type, bits: u64) -> Scalar {
        let bits = bits & u64::MAX >> (64 - 8 * ty.bytes());
        let words = [bits as u32, (bits >> 32) as u32][..ty.words() as usize].to_vec();
        Scalar {
            register: self.table(words),
            ty,
        }
    }

    pub fn number(&mut self, ty: Type, value: i32) -> Scalar {
        self.bits(ty, bits_of(ty, value))
    }

    pub fn literal(&mut self, literal: Literal) -> Lowered<Scalar> {
        let bits = match literal {
            Literal::Bool(value) => value.into(),
            Literal::U16(value) => value.into(),
            Literal::I16(value) => value as u64,
            Literal::U32(value) => value.into(),
            Literal::I32(value) => value as u64,
            Literal::U64(value) => value,
            Literal::I64(value) => value as u64,
            Literal::F16(value) => value.to_bits().into(),
            Literal::F32(value) => value.to_bits().into(),
            Literal::F64(value) => value.to_bits(),
            _ => return Err(Unknown),
        };
        Ok(self.bits(Type::of(literal.scalar()), bits))
    }

    pub fn label(&mut self) -> usize {
        self.code.labels.push(0);
        self.code.labels.len() - 1
    }

    pub fn place_label(&mut self, label: usize) {
        self.code.labels[label] = self.code.ops.len();
    }

    pub fn mask(&mut self) -> usize {
        self.code.masks += 1;
        self.code.masks - 1
    }

    fn instruction(
        &mut self,
        function: Function,
        ty: Type,
        operands: &[Scalar],
        traits: Traits,
    ) -> Scalar {
        let result = self.fresh(ty);
        let operands = std::array::from_fn(|index| operands[index % operands.len()].register);
        self.push(Op::Compute {
            function,
            result: result.register,
            operands,
            traits,
        });
        result
    }

    pub fn compute(
        &mut self,
        function: Function,
        ty: Type,
        operands: &[Scalar],
        traits: Traits,
    ) -> Scalar {
        let result = self.instruction(function, ty, operands, traits);
        let watched = self
            .flavour
            .watches_floats
            .then(|| self.expect_finite(result, operands));
        watched.flatten().unwrap_or(result)
    }

    /// `result`, poisoned if it is not finite though `operands` are. `None` if no floats are involved.
    fn expect_finite(&mut self, result: Scalar, operands: &[Scalar]) -> Option<Scalar> {
        let (expect, and) = (
            alu::expect_finite(result.ty)?,
            alu::binary(BinaryOperator::And, Type::Bool)?,
        );
        let mut must = None;
        for operand in operands {
            if let Some(is_finite) = alu::is_finite(operand.ty) {
                let traits = Traits::plain(Type::Bool, 0);
                let finite = self.instruction(is_finite, Type::Bool, &[*operand], traits);
                must = Some(must.map_or(finite, |all| {
                    self.instruction(and, Type::Bool, &[all, finite], traits)
                }));
            }
        }
        let traits = Traits {
            hazard: Some(Hazard::NonFinite),
            ..Traits::plain(result.ty, 0)
        };
        Some(self.instruction(expect, result.ty, &[result, must?], traits))
    }

    /// Applies the function that `find` has for the first operand's type, going through `f32`
    /// for `f16`. The result has that type too, unless `result` names another.
    pub fn apply(
        &mut self,
        find: impl Fn(Type) -> Option<Function>,
        operands: &[Scalar],
        result: Option<Type>,
        traits: Traits,
    ) -> Lowered<Scalar> {
        let ty = operands[0].ty;
        let operands: Vec<Scalar> = operands
            .iter()
            .map(|&operand| self.widen(operand))
            .collect::<Lowered<_>>()?;
        let wide = operands[0].ty;
        let function = find(wide).ok_or(Unknown)?;
        let value = self.compute(function, result.unwrap_or(wide), &operands, traits);
        self.cast(value, result.unwrap_or(ty))
    }

    pub fn widen(&mut self, value: Scalar) -> Lowered<Scalar> {
        if value.ty == Type::F16 {
            self.cast(value, Type::F32)
        } else {
            Ok(value)
        }
    }

    /// A conversion that does not clamp as WGSL's from float to integer does.
    pub fn cast(&mut self, value: Scalar, to: Type) -> Lowered<Scalar> {
        if value.ty == to {
            return Ok(value);
        }
        if let (Type::I32 | Type::U32 | Type::Bool, Type::I32 | Type::U32) = (value.ty, to) {
            return Ok(Scalar { ty: to, ..value });
        }
        let direct =
            value.ty == Type::F32 || to == Type::F32 || value.ty != Type::F16 && to != Type::F16;
        let value = if direct {
            value
        } else {
            self.cast(value, Type::F32)?
        };
        Ok(self.compute(
            alu::convert(value.ty, to).ok_or(Unknown)?,
            to,
            &[value],
            Traits::plain(to, 0),
        ))
    }

    pub fn convert(
        &mut self,
        mut value: Scalar,
        from: naga::Scalar,
        to: naga::Scalar,
    ) -> Lowered<Scalar> {
        use naga::ScalarKind::{Float, Sint, Uint};
        if let (Float, Sint | Uint) = (from.kind, to.kind) {
            let (low, high) = min_max_float_representable_by(from, to);
            let (low, high) = (self.literal(low)?, self.literal(high)?);
            value = self.clamp(value, low, high)?;
        }
        self.cast(value, Type::of(to))
    }

    pub fn unary(&mut self, op: UnaryOperator, value: Scalar) -> Lowered<Scalar> {
        self.apply(
            |ty| alu::unary(op, ty),
            &[value],
            None,
            Traits::plain(value.ty, 0),
        )
    }

    pub fn binary(&mut self, op: BinaryOperator, left: Scalar, right: Scalar) -> Lowered<Scalar> {
        if alu::comparison(op, Type::U32).is_some() {
            return self.apply(
                |ty| alu::comparison(op, ty),
                &[left, right],
                Some(Type::Bool),
                Traits::plain(left.ty, 0),
            );
        }
        // Division is the one operator that does not vectorise.
        let divisor = self.constant_word(right.register);
        let divisor = divisor.filter(|word| right.ty == Type::U32 && word.is_power_of_two());
        let (op, right) = match (op, divisor) {
            (BinaryOperator::Divide, Some(by)) => (
                BinaryOperator::ShiftRight,
                self.bits(Type::U32, by.ilog2().into()),
            ),
            (BinaryOperator::Modulo, Some(by)) => {
                (BinaryOperator::And, self.bits(Type::U32, (by - 1).into()))
            }
            _ => (op, right),
        };
        let is_integer = !matches!(left.ty, Type::F16 | Type::F32 | Type::F64);
        let mut traits = Traits::plain(left.ty, u8::from(left.ty != Type::Bool));
        use BinaryOperator as B;
        match op {
            _ if !is_integer => {}
            B::Divide | B::Modulo => traits.hazard = Some(Hazard::DivisionByZero),
            _ if left.ty.words() == 2 => {}
            B::Add | B::Subtract | B::ShiftLeft => traits.spread = Spread::Sum,
            B::Multiply => traits.spread = Spread::Product,
            B::And | B::LogicalAnd => traits.spread = Spread::And,
            B::InclusiveOr | B::LogicalOr if left.ty == Type::Bool => traits.spread = Spread::Or,
            _ => {}
        }
        // Hashes and generators multiply by large odd constants, and strides are never such.
        let scrambles = |it: Scalar| {
            self.constant_word(it.register)
                .is_some_and(|word| word % 2 == 1 && word > 1 << 20)
        };
        let may_index =
            matches!(left.ty, Type::I32 | Type::U32) && !scrambles(left) && !scrambles(right);
        if let Some(function) = alu::wrapping(op).filter(|_| may_index) {
            traits.hazard = Some(Hazard::WrappedIndex);
            return Ok(self.instruction(function, left.ty, &[left, right], traits));
        }
        self.apply(|ty| alu::binary(op, ty), &[left, right], None, traits)
    }

    /// `a * b + c` with one rounding. The product has been counted where it was computed alone.
    pub fn fused(&mut self, operands: &[Scalar]) -> Lowered<Scalar> {
        let traits = Traits::plain(operands[0].ty, 1);
        self.apply(
            |ty| alu::math(MathFunction::Fma, ty),
            operands,
            None,
            traits,
        )
    }

    pub fn math(&mut self, function: MathFunction, operands: &[Scalar]) -> Lowered<Scalar> {
        use MathFunction as M;
        let operations = match function {
            M::Abs
            | M::Min
            | M::Max
            | M::Sign
            | M::Step
            | M::Ceil
            | M::Floor
            | M::Round
            | M::Trunc
            | M::Frexp => 0,
            M::Fma => 2,
            _ => 1,
        };
        self.apply(
            |ty| alu::math(function, ty),
            operands,
            None,
            Traits::plain(operands[0].ty, operations),
        )
    }

    pub fn select(&mut self, condition: Scalar, accept: Scalar, reject: Scalar) -> Scalar {
        self.instruction(
            alu::select(accept.ty),
            accept.ty,
            &[condition, accept, reject],
            Traits {
                spread: Spread::Select,
                ..Traits::plain(accept.ty, 0)
            },
        )
    }

    pub fn clamp(&mut self, value: Scalar, low: Scalar, high: Scalar) -> Lowered<Scalar> {
        let raised = self.math(MathFunction::Max, &[value, low])?;
        self.math(MathFunction::Min, &[raised, high])
    }

    /// Combines the values from left to right.
    pub fn fold(&mut self, op: BinaryOperator, values: &[Scalar]) -> Lowered<Scalar> {
        let (first, rest) = values.split_first().ok_or(Unknown)?;
        rest.iter()
            .try_fold(*first, |total, &value| self.binary(op, total, value))
    }

    /// Applies `each` to corresponding components. An operand with one component serves them all.
    pub fn zip(
        &mut self,
        operands: &[&[Scalar]],
        mut each: impl FnMut(&mut Self, &[Scalar]) -> Lowered<Scalar>,
    ) -> Lowered<Vec<Scalar>> {
        let count = operands
            .iter()
            .map(|operand| operand.len())
            .max()
            .unwrap_or(0);
        (0..count)
            .map(|index| {
                let components: Vec<Scalar> = operands
                    .iter()
                    .map(|operand| operand[index % operand.len()])
                    .collect();
                each(self, &components)
            })
            .collect()
    }

    pub fn pairwise(
        &mut self,
        op: BinaryOperator,
        left: &[Scalar],
        right: &[Scalar],
    ) -> Lowered<Vec<Scalar>> {
        self.zip(&[left, right], |builder, pair| {
            builder.binary(op, pair[0], pair[1])
        })
    }
}

pub(super) fn bits_of(ty: Type, value: i32) -> u64 {
    match ty {
        Type::F16 => half::f16::from_f64(value.into()).to_bits().into(),
        Type::F32 => (value as f32).to_bits().into(),
        Type::F64 => f64::from(value).to_bits(),
        _ => value as u64,
    }
}
