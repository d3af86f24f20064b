//! What is known of an expression, and what a condition tells of others.

use std::mem::{Discriminant, discriminant};

use naga::{
    AddressSpace, BinaryOperator, Expression, Literal, MathFunction, Scalar, StorageAccess,
    TypeInner, UnaryOperator,
};

use super::known::{Interval, Known, Varies};
use super::state::{Item, Pointee, State, Symbol};
use super::{Frame, Pass, Target, Value};
use crate::walk;

/// A way to compute a value that gives the same each time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Form {
    Number(i64, Scalar),
    Variable(usize),
    Part(Symbol, u32),
    Element(Symbol, Symbol),
    Binary(Discriminant<BinaryOperator>, Symbol, Symbol),
    /// Through a pointer, and from which contents of its variable. A uniform has just one.
    Load(Symbol, Option<Symbol>),
}

/// What holds if a `bool` is false, and what if it is true.
pub(super) type Implications = [Vec<(Symbol, Interval)>; 2];

/// A long chain of `&&` would otherwise take time in the square of its length.
pub(super) const MOST_IMPLICATIONS: usize = 32;

/// How far an index is worked out again, in the light of the conditions that came after its parts.
const SECOND_LOOK: u32 = 3;

fn literal(literal: Literal) -> Interval {
    Interval::exactly(match literal {
        Literal::Bool(value) => value.into(),
        Literal::U16(value) => value.into(),
        Literal::I16(value) => value.into(),
        Literal::U32(value) => value.into(),
        Literal::I32(value) => value.into(),
        _ => return Interval::ANY,
    })
}

/// What `left < right` tells, or `left <= right` with a `gap` of 0.
fn ordered(left: Item, right: Item, gap: i64) -> Vec<(Symbol, Interval)> {
    let (below, above) = (right.known.range.high - gap, left.known.range.low + gap);
    vec![
        (left.symbol, Interval::new(i64::MIN, below)),
        (right.symbol, Interval::new(above, i64::MAX)),
    ]
}

/// What `left op right` tells of two integers.
fn compared(op: BinaryOperator, left: Item, right: Item) -> Implications {
    use BinaryOperator as B;
    let equal = || [ordered(left, right, 0), ordered(right, left, 0)].concat();
    // Only a number at the end of an interval can be taken out of it.
    let unequal = || match (left.known.range, right.known.range) {
        (a, b) if a.low >= b.high => ordered(right, left, 1),
        (a, b) if a.high <= b.low => ordered(left, right, 1),
        _ => Vec::new(),
    };
    match op {
        B::Less => [ordered(right, left, 0), ordered(left, right, 1)],
        B::LessEqual => [ordered(right, left, 1), ordered(left, right, 0)],
        B::Greater => compared(B::Less, right, left),
        B::GreaterEqual => compared(B::LessEqual, right, left),
        B::Equal => [unequal(), equal()],
        B::NotEqual => [equal(), unequal()],
        _ => Implications::default(),
    }
}

impl<'a> Pass<'a> {
    fn ty(&self, frame: &Frame<'a>, value: Value) -> &'a TypeInner {
        frame.info[value].ty.inner_with(&self.module.types)
    }

    /// The type of a scalar or a vector of integers that are followed.
    fn integer(&self, frame: &Frame<'a>, value: Value) -> Option<Scalar> {
        let (_, scalar) = self.ty(frame, value).vector_size_and_scalar()?;
        (scalar != Scalar::BOOL && Interval::of(scalar) != Interval::ANY).then_some(scalar)
    }

    fn formed(&mut self, form: Form, known: Known, variable: Option<Pointee>) -> Item {
        let symbol = *(self.forms.entry(form)).or_insert_with(|| self.symbols.next());
        Item {
            symbol,
            known,
            variable,
        }
    }

    pub(super) fn compose(&mut self, parts: &[Item]) -> Item {
        let known = parts.iter().map(|part| part.known).reduce(Known::join);
        let whole = self.symbols.item(known.unwrap_or(Known::NOTHING));
        let numbered = (0..).zip(parts);
        (self.parts).extend(numbered.map(|(index, &part)| ((whole.symbol, index), part)));
        whole
    }

    /// A module-scope expression, which naga has already folded.
    pub(super) fn constant(&mut self, value: Value) -> Interval {
        if let Some(&range) = self.memory.constants.get(&value) {
            return range;
        }
        let module = self.module;
        let range = match module.global_expressions[value] {
            Expression::Literal(value) => literal(value),
            Expression::ZeroValue(_) => Interval::exactly(0),
            Expression::Constant(constant) => self.constant(module.constants[constant].init),
            ref whole @ (Expression::Compose { .. } | Expression::Splat { .. }) => {
                let parts = walk::operands(whole).into_iter();
                let range = parts.map(|part| self.constant(part)).reduce(Interval::join);
                range.unwrap_or(Interval::ANY)
            }
            _ => Interval::ANY,
        };
        self.memory.constants.insert(value, range);
        range
    }

    /// What is known of a value here, where it is used.
    pub(super) fn read(&mut self, frame: &Frame<'a>, state: &State, value: Value) -> Item {
        // No statement emits literals, arguments and the like.
        let item = frame.values[value.index()];
        let mut item = state.refine(item.unwrap_or_else(|| self.evaluate(frame, state, value)));
        if let Some((_, scalar)) = self.ty(frame, value).vector_size_and_scalar() {
            item.known.range = match Interval::of(scalar) {
                Interval::ANY => Interval::ANY,
                all => item.known.range.meet(all),
            };
            item.known.varies = item.known.varies.min(Varies::within(item.known.range));
        }
        let noted = &mut self.found.0[frame.id].values[value.index()];
        *noted = Some(noted.map_or(item.known, |noted| noted.join(item.known)));
        item
    }

    fn reread(&mut self, frame: &Frame<'a>, state: &State, value: Value, depth: u32) -> Interval {
        let range = self.read(frame, state, value).known.range;
        match (
            &frame.function.expressions[value],
            self.integer(frame, value),
        ) {
            (&Expression::Binary { op, left, right }, Some(scalar)) if depth > 0 => {
                let [a, b] = [left, right].map(|it| self.reread(frame, state, it, depth - 1));
                a.apply(op, b, scalar).wrapped(scalar).meet(range)
            }
            _ => range,
        }
    }

    pub(super) fn evaluate(&mut self, frame: &Frame<'a>, state: &State, value: Value) -> Item {
        self.memory.steps += 1;
        let (module, expression) = (self.module, &frame.function.expressions[value]);
        let operands = walk::operands(expression);
        let x = Vec::from_iter(operands.iter().map(|&it| self.read(frame, state, it)));
        let varies = x.iter().map(|it| it.known.varies.derived()).max();
        let varies = varies.unwrap_or(Varies::NEVER);
        let (ty, integer) = (self.ty(frame, value), self.integer(frame, value));
        let range = |at: usize| x[at].known.range;
        let address = Known::uniform(Interval::ANY);
        let whole = |slot| {
            let is_whole = true;
            Some(Pointee { slot, is_whole })
        };
        let part = || {
            let is_whole = false;
            x[0].variable.map(|target| Pointee { is_whole, ..target })
        };

        let range = match *expression {
            Expression::FunctionArgument(index) => return frame.arguments[index as usize],
            Expression::GlobalVariable(global) => {
                let is_private = module.global_variables[global].space == AddressSpace::Private;
                let target = whole(global.index()).filter(|_| is_private);
                return self.formed(Form::Variable(global.index()), address, target);
            }
            Expression::LocalVariable(local) => {
                let slot = frame.result + 1 + local.index();
                return self.formed(Form::Variable(slot), address, whole(slot));
            }
            Expression::AccessIndex { index, .. } => {
                return match self.parts.get(&(x[0].symbol, index)) {
                    Some(&part) => part,
                    None => self.formed(Form::Part(x[0].symbol, index), x[0].known, part()),
                };
            }
            Expression::Access { index, .. } => {
                let at = self.reread(frame, state, index, SECOND_LOOK);
                let noted = &mut self.found.0[frame.id].indices[value.index()];
                *noted = Some(noted.map_or(at, |noted| noted.join(at)));
                let (form, range) = (Form::Element(x[0].symbol, x[1].symbol), range(0));
                return self.formed(form, Known { range, varies }, part());
            }
            Expression::Load { pointer } => return self.load(state, self.ty(frame, pointer), x[0]),
            Expression::Compose { .. } if ty.components().is_none_or(|n| n as usize == x.len()) => {
                return self.compose(&x);
            }
            Expression::Binary { op, left, .. } => {
                return self.binary(op, [x[0], x[1]], self.integer(frame, left), ty, varies);
            }
            Expression::Unary {
                op: UnaryOperator::LogicalNot,
                ..
            } => {
                let range = Interval::ANY;
                let negation = self.symbols.item(Known { range, varies });
                let [unless, when] = self.implied(x[0]);
                self.implications.insert(negation.symbol, [when, unless]);
                return negation;
            }
            // Each thread holds other elements.
            Expression::CooperativeLoad { .. } | Expression::CooperativeMultiplyAdd { .. } => {
                return self.symbols.item(Known::NOTHING);
            }
            Expression::Literal(value) => literal(value),
            Expression::Constant(constant) => self.constant(module.constants[constant].init),
            Expression::ZeroValue(_) => Interval::exactly(0),
            Expression::Compose { .. } | Expression::Splat { .. } | Expression::Swizzle { .. } => {
                (1..x.len()).map(range).fold(range(0), Interval::join)
            }
            Expression::Select { .. } => range(1).join(range(2)),
            Expression::As { .. } | Expression::Bitcast { .. } => {
                integer.map_or(Interval::ANY, |scalar| range(0).wrapped(scalar))
            }
            Expression::Math { fun, .. } if integer.is_some() => match fun {
                MathFunction::Min => range(0).min(range(1)),
                MathFunction::Max => range(0).max(range(1)),
                MathFunction::Clamp => range(0).max(range(1)).min(range(2)),
                MathFunction::CountOneBits
                | MathFunction::CountLeadingZeros
                | MathFunction::CountTrailingZeros => Interval::new(0, 32),
                MathFunction::ExtractBits if integer == Some(Scalar::U32) => {
                    Interval::new(0, (1 << range(2).high.clamp(0, 32)) - 1)
                }
                MathFunction::Unpack4xU8 => Interval::new(0, 255),
                _ => Interval::ANY,
            },
            _ => Interval::ANY,
        };
        let known = Known { range, varies };
        match (expression, range.constant(), ty) {
            (
                Expression::Literal(_) | Expression::Constant(_),
                Some(it),
                &TypeInner::Scalar(ty),
            ) => self.formed(Form::Number(it, ty), known, None),
            _ => self.symbols.item(known),
        }
    }

    fn load(&mut self, state: &State, ty: &TypeInner, pointer: Item) -> Item {
        let address = Known {
            range: Interval::ANY,
            varies: pointer.known.varies,
        };
        match (pointer.variable, ty.pointer_space()) {
            (Some(Pointee { slot, is_whole }), _) => {
                let contents = state.refine(state.variables[slot]);
                if is_whole {
                    return contents;
                }
                let varies = contents.known.varies.max(address.varies);
                let known = Known {
                    varies,
                    ..contents.known
                };
                self.formed(
                    Form::Load(pointer.symbol, Some(contents.symbol)),
                    known,
                    None,
                )
            }
            (_, Some(AddressSpace::Uniform)) => {
                self.formed(Form::Load(pointer.symbol, None), address, None)
            }
            (_, Some(AddressSpace::Storage { access }))
                if !access.contains(StorageAccess::STORE)
                    && matches!(
                        self.target,
                        Target::Cuda {
                            is_concurrent: false,
                            ..
                        }
                    ) =>
            {
                self.symbols.item(address)
            }
            _ => self.symbols.item(Known::NOTHING),
        }
    }

    pub(super) fn store(&mut self, state: &mut State, pointer: Item, value: Item) {
        match pointer.variable {
            Some(Pointee { slot, is_whole }) if is_whole => state.variables[slot] = value,
            Some(Pointee { slot, .. }) => {
                let mut known = state.variables[slot].known.join(value.known);
                known.varies = known.varies.max(pointer.known.varies);
                state.variables[slot] = self.symbols.item(known);
            }
            None => {}
        }
    }

    pub(super) fn implied(&self, condition: Item) -> Implications {
        let found = self.implications.get(&condition.symbol);
        found.cloned().unwrap_or_default()
    }

    /// `integer` is the type of the left operand, if that is followed. `ty` is the result's.
    fn binary(
        &mut self,
        op: BinaryOperator,
        [left, right]: [Item; 2],
        integer: Option<Scalar>,
        ty: &TypeInner,
        mut varies: Varies,
    ) -> Item {
        if integer.is_some() {
            varies = Varies::of(op, left.known, right.known);
        }
        if ty.scalar() != Some(Scalar::BOOL) {
            let apply = |it| (left.known.range.apply(op, right.known.range, it)).wrapped(it);
            let range = integer.map_or(Interval::ANY, apply);
            let form = Form::Binary(discriminant(&op), left.symbol, right.symbol);
            return self.formed(form, Known { range, varies }, None);
        }
        // Its implications hold only under the facts from here, so no other value shares its symbol.
        let range = Interval::ANY;
        let condition = self.symbols.item(Known { range, varies });
        let both = |outcome: usize| {
            let facts = [left, right].map(|it| std::mem::take(&mut self.implied(it)[outcome]));
            (facts.into_iter().flatten().take(MOST_IMPLICATIONS)).collect()
        };
        let implications = match op {
            _ if !matches!(ty, TypeInner::Scalar(_)) => return condition,
            _ if integer.is_some() => compared(op, left, right),
            BinaryOperator::And | BinaryOperator::LogicalAnd => [Vec::new(), both(1)],
            BinaryOperator::InclusiveOr | BinaryOperator::LogicalOr => [both(0), Vec::new()],
            _ => return condition,
        };
        self.implications.insert(condition.symbol, implications);
        condition
    }
}
