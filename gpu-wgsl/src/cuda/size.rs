//! Keeps NVRTC's time near linear in the size of a kernel.
//!
//! Its time grows with the square of a function's size once calls are inlined and loops unrolled. So a
//! large kernel gives up unrolling, and a larger one is cut into functions that stay apart. Sizes are
//! weighted by what NVRTC spends: 6,000 in one function takes about a second.

use naga::{AddressSpace, BinaryOperator, Expression, Function, Handle, MathFunction, Statement};

use super::expression::{Reads, Written};
use super::function::FunctionWriter;
use super::subgroup::escapes;
use super::text::Text;
use super::unroll;
use crate::analysis::{Analysis, Counted};
use crate::front::Checked;
use crate::front::library::Intrinsic;
use crate::{Error, ErrorKind, walk};

/// Unrolled loops are mostly arithmetic, which costs less than its weight.
const MOST_UNROLLED: u64 = 40_000;
const MOST_INLINED: u64 = 16_000;
/// The size of the pieces of a larger kernel.
const PIECE: u64 = 2_000;
/// The most that may be left in one function because jumps tie it together.
const MOST_UNCUT: u64 = 32_000;
/// A callee up to this size is no larger than its call.
const SMALL: u64 = 64;
/// Each call of `sin` or the like is a hundred instructions. Past this many they share one copy.
const MOST_LONG_CALLS: u64 = 96;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Unrolled,
    Rolled,
    /// Its variables are then in local memory, so it runs several times slower.
    InPieces,
}

#[derive(Clone, Copy, Default)]
struct Size {
    weight: u64,
    long_calls: u64,
}

impl std::iter::Sum for Size {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |all, part| Self {
            weight: all.weight + part.weight,
            long_calls: all.long_calls + part.long_calls,
        })
    }
}

const fn weight(weight: u64) -> Size {
    let long_calls = 0;
    Size { weight, long_calls }
}

/// How a kernel is written.
pub(super) struct Plan {
    pub form: Form,
    pub shares_long_calls: bool,
    /// The size that a call of each function adds to its caller.
    calls: Vec<Size>,
    /// Whether each function is kept out of its callers.
    apart: Vec<bool>,
}

struct Scale<'a> {
    program: &'a Checked,
    analysis: &'a Analysis,
    plan: &'a Plan,
    callee: Option<Handle<Function>>,
}

impl Plan {
    pub fn new(program: &Checked, analysis: &Analysis) -> Self {
        let mut sites = vec![0; program.module.functions.len()];
        for (function, _) in walk::functions(&program.module, &program.info) {
            walk::each(&function.body, &mut |statement| {
                if let Statement::Call { function, .. } = statement {
                    sites[function.index()] += 1;
                }
            });
        }
        let in_form = |form| {
            let mut plan = Self {
                form,
                shares_long_calls: false,
                calls: Vec::new(),
                apart: Vec::new(),
            };
            let whole = |plan: &Self, callee| {
                let scale = Scale {
                    program,
                    analysis,
                    plan,
                    callee,
                };
                scale.block(&program.function(callee).0.body)
            };
            for (callee, _) in program.module.functions.iter() {
                let size = match Intrinsic::of(program, callee) {
                    None => whole(&plan, Some(callee)),
                    Some(Intrinsic::Bf16(_)) => weight(4),
                    Some(_) => Size {
                        weight: 16,
                        long_calls: 1,
                    },
                };
                let most = if sites[callee.index()] > 1 {
                    SMALL
                } else {
                    PIECE
                };
                let apart = form == Form::InPieces && size.weight > most;
                plan.calls.push(if apart { weight(8) } else { size });
                plan.apart.push(apart);
            }
            let size = whole(&plan, None);
            plan.shares_long_calls = size.long_calls > MOST_LONG_CALLS || form == Form::InPieces;
            (plan, size.weight)
        };
        let tries = [
            (Form::Unrolled, MOST_UNROLLED),
            (Form::Rolled, MOST_INLINED),
        ];
        let inlined = in_form(Form::Rolled).1;
        let fits =
            |(form, most)| Some(in_form(form)).filter(|it| it.1 <= most && inlined <= MOST_INLINED);
        (tries.into_iter().find_map(fits))
            .unwrap_or_else(|| in_form(Form::InPieces))
            .0
    }

    /// What declares a function, or with `None` the entry point.
    pub fn qualifiers(&self, callee: Option<Handle<Function>>) -> &'static str {
        match callee {
            Some(callee) if self.apart[callee.index()] => "__device__ __noinline__",
            _ => "FN",
        }
    }
}

impl Scale<'_> {
    fn block(&self, statements: &[Statement]) -> Size {
        statements.iter().map(|it| self.statement(it)).sum()
    }

    fn access(&self, pointer: Handle<Expression>) -> Size {
        let ty = &self.program.function(self.callee).1[pointer].ty;
        match ty.inner_with(&self.program.module.types).pointer_space() {
            Some(AddressSpace::Storage { .. } | AddressSpace::WorkGroup) => weight(8),
            _ => weight(1),
        }
    }

    fn expression(&self, value: Handle<Expression>) -> Size {
        use MathFunction as M;
        let (function, info) = self.program.function(self.callee);
        let ty = info[value].ty.inner_with(&self.program.module.types);
        let count = ty.components().map_or(1, u64::from);
        match function.expressions[value] {
            Expression::Load { pointer } => self.access(pointer),
            Expression::CooperativeLoad { .. } | Expression::CooperativeMultiplyAdd { .. } => {
                weight(16)
            }
            Expression::Binary {
                op: BinaryOperator::Divide | BinaryOperator::Modulo,
                ..
            } => weight(4 * count),
            Expression::Math {
                fun:
                    M::Sin
                    | M::Cos
                    | M::Tan
                    | M::Pow
                    | M::Atan2
                    | M::Sinh
                    | M::Asinh
                    | M::Acosh
                    | M::Atanh,
                ..
            } => Size {
                weight: 16 * count,
                long_calls: count,
            },
            Expression::Math { .. } => weight(4 * count),
            _ => weight(1),
        }
    }

    fn statement(&self, statement: &Statement) -> Size {
        let inner = walk::blocks(statement).into_iter().map(|it| self.block(it));
        let own = match *statement {
            Statement::Emit(ref range) => range.clone().map(|it| self.expression(it)).sum(),
            Statement::Call { function, .. } => self.plan.calls[function.index()],
            Statement::Store { pointer, .. } => self.access(pointer),
            Statement::SubgroupCollectiveOperation { .. } | Statement::CooperativeStore { .. } => {
                weight(48)
            }
            Statement::Switch { ref cases, .. } => weight(8 * cases.len() as u64),
            Statement::Block(_)
            | Statement::Break
            | Statement::Continue
            | Statement::Return { .. } => weight(1),
            Statement::Loop {
                ref body,
                ref continuing,
                ..
            } => {
                let facts = self.analysis.of(self.callee);
                let turns = (self.plan.form == Form::Unrolled)
                    .then(|| {
                        Counted::new(
                            self.program.function(self.callee).0,
                            facts,
                            body,
                            continuing,
                        )
                    })
                    .and_then(|counted| {
                        unroll::turns((self.program, self.analysis), self.callee, &counted?, body)
                    });
                let Size {
                    weight: each,
                    long_calls,
                } = inner.sum();
                return match turns.map(u64::from) {
                    // Its test is gone.
                    Some(turns) => Size {
                        weight: each.saturating_sub(16).max(1) * turns,
                        long_calls: long_calls * turns,
                    },
                    // NVRTC unrolls some by itself.
                    None => Size {
                        weight: each + 48,
                        long_calls,
                    },
                };
            }
            _ => weight(8),
        };
        inner.chain([own]).sum()
    }
}

impl FunctionWriter<'_> {
    fn weight(&self, statement: &Statement) -> u64 {
        let scale = Scale {
            program: self.unit.program,
            analysis: &self.unit.analysis,
            plan: &self.unit.plan,
            callee: self.callee,
        };
        scale.statement(statement).weight
    }

    /// Writes statements, with runs of them as functions of their own if the kernel is in pieces.
    pub fn statements(&mut self, mut statements: &[Statement]) {
        while let Some(first) = statements.first() {
            let (mut length, mut size) = (0, 0);
            let cuts = self.unit.plan.form == Form::InPieces && !self.is_in_piece;
            for statement in statements.iter().take_while(|_| cuts) {
                let own = self.weight(statement);
                if size + own > PIECE || escapes(statement, false, false) {
                    break;
                }
                (length, size) = (length + 1, size + own);
            }
            if size > SMALL {
                self.piece(&statements[..length]);
            } else {
                length = length.max(1);
                if cuts {
                    // What it holds is counted when that is written.
                    let inner = walk::blocks(first)
                        .into_iter()
                        .flatten()
                        .map(|it| self.weight(it));
                    self.uncut += size.max(self.weight(first)) - inner.sum::<u64>();
                }
                statements[..length]
                    .iter()
                    .for_each(|it| self.statement(it));
            }
            statements = &statements[length..];
        }
    }

    /// The values that are used after a piece are copied out of it.
    fn piece(&mut self, statements: &[Statement]) {
        let made = statements.iter().flat_map(walk::results);
        let last = &statements[statements.len() - 1];
        let kept = Vec::from_iter(made.filter(|&value| self.uses.outlives(value, last)));
        let mut names = Vec::new();
        for &value in &kept {
            let is_value = self.ty(value).pointer_space().is_none();
            let types = [
                is_value.then(|| self.type_name(value)),
                self.unit.reports_bounds.then(|| "Miss".into()),
            ];
            names.push(types.map(|ty| {
                let (ty, name) = (ty?, self.made_up_name("kept"));
                self.out.line(format_args!("{ty} {name}{{}};"));
                Some(name)
            }));
        }
        (self.definitions, self.uncut, self.is_in_piece) =
            (self.definitions + 1, self.uncut + 8, true);
        // With its own copy of the bindings, it need not load them again after each store.
        self.out.open("apart([&, *this]() mutable");
        statements.iter().for_each(|it| self.statement(it));
        for (value, [name, miss]) in kept.into_iter().zip(names) {
            if let Some(name) = name {
                let text = self.value(value);
                self.out.line(format_args!("{name} = {text};"));
                let (text, reads) = (Text::postfix(name), Reads::Nothing);
                self.values[value.index()] = Some(Written { text, reads });
            }
            if let Some((name, own)) = miss.zip(self.misses[value.index()].as_mut()) {
                self.out.line(format_args!("{name} = {own};"));
                *own = name;
            }
        }
        self.out.close(");");
        self.is_in_piece = false;
    }

    /// Refuses a function that has been written, if NVRTC would take minutes over it.
    pub fn check_size(&self) -> Result<(), Error> {
        if self.uncut <= MOST_UNCUT {
            return Ok(());
        }
        let (name, size) = (
            self.function.name.as_deref().unwrap_or_default(),
            self.uncut,
        );
        let message = format!(
            "`{name}` is too large for NVRTC: its jumps and cases tie together code of size {size}; the limit is {MOST_UNCUT}"
        );
        Err(Error::new(ErrorKind::Limit, message)
            .help("use a loop or a table, or move some of it to other functions"))
    }
}
