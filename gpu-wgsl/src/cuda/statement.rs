//! Statements.

use naga::{
    AddressSpace, AtomicFunction, Barrier, Block, Expression, Handle, Literal, Statement,
    SwitchCase, SwitchValue, TypeInner,
};

use super::function::FunctionWriter;
use super::size::Form;
use super::subgroup::Scope;
use super::text::{Lines, Text};
use super::types::literal;
use super::unroll;
use crate::analysis::{Counted, leading_test};
use crate::front::library::is_atomic_f64;
use crate::walk;

pub(super) fn case_label(case: &SwitchCase) -> Option<Text> {
    match case.value {
        SwitchValue::I32(value) => Some(literal(Literal::I32(value))),
        SwitchValue::U32(value) => Some(literal(Literal::U32(value))),
        SwitchValue::Default => None,
    }
}

impl FunctionWriter<'_> {
    /// Writes statements that have a pair of braces to themselves.
    pub fn block(&mut self, statements: &[Statement]) {
        match statements {
            [Statement::Block(only)] => self.block(only),
            _ => self.statements(statements),
        }
    }

    pub fn statement(&mut self, statement: &Statement) {
        if !matches!(statement, Statement::Loop { .. }) {
            self.report_misses(&walk::statement_operands(statement));
        }
        match *statement {
            Statement::Emit(ref range) => range.clone().for_each(|value| self.emit(value)),
            Statement::Block(ref block) => {
                self.out.open("");
                self.block(block);
                self.out.close("");
            }
            Statement::If {
                condition,
                ref accept,
                ref reject,
            } => {
                if !self.short_circuit(condition, accept, reject) {
                    let last = self.function.body.last();
                    let is_last = last.is_some_and(|last| std::ptr::eq(last, statement));
                    self.branch(condition, accept, reject, is_last);
                }
            }
            Statement::Switch {
                selector,
                ref cases,
            } => {
                let selector = self.value(selector);
                let scope = self
                    .facts
                    .splits(statement)
                    .then(|| self.scope([statement], false));
                self.region(scope, |writer, region| {
                    writer.switch(&selector, cases, region)
                });
            }
            Statement::Loop {
                ref body,
                ref continuing,
                break_if,
            } => {
                let outer = self.continue_label.take();
                let scope = self
                    .facts
                    .splits(statement)
                    .then(|| self.scope([statement], false));
                self.region(scope, |writer, region| {
                    let splits = region.is_some();
                    if splits || !writer.for_loop(body, continuing, break_if) {
                        writer.general_loop(body, continuing, break_if, splits);
                    }
                });
                self.continue_label = outer;
            }
            Statement::Break => self.out.line("break;"),
            Statement::Continue => match &self.continue_label {
                Some(label) => self.out.line(format_args!("goto {label};")),
                None => self.out.line("continue;"),
            },
            Statement::Return { value: Some(value) } => {
                let value = self.value(value);
                self.out.line(format_args!("return {value};"));
            }
            Statement::Return { value: None } => self.out.line(if self.function.result.is_some() {
                "return {};"
            } else {
                "return;"
            }),
            Statement::Store { pointer, value } => self.store(pointer, value),
            Statement::ControlBarrier(barrier) if barrier.contains(Barrier::SUB_GROUP) => {
                self.out.line("__syncwarp(active);")
            }
            Statement::ControlBarrier(_) => self.out.line("barrier();"),
            Statement::WorkGroupUniformLoad { pointer, result } => {
                self.out.line("barrier();");
                let value = self.load(pointer, result);
                self.define(result, value);
                self.out.line("barrier();");
            }
            Statement::Call {
                function,
                ref arguments,
                result,
            } => {
                let mut texts = Vec::from_iter(
                    self.unit.cooperative[function.index()].then(|| Text::postfix("active")),
                );
                for &argument in arguments {
                    let by_reference = self.ty(argument).pointer_space().is_some();
                    texts.push(if by_reference {
                        self.reference(argument)
                    } else {
                        self.value(argument)
                    });
                }
                self.perform(
                    result,
                    Text::call(&self.unit.functions[function.index()], &texts),
                );
            }
            Statement::Atomic {
                pointer,
                fun,
                value,
                result,
            } => self.atomic(pointer, fun, value, result),
            Statement::CooperativeStore { target, ref data } => self.store_tile(target, data),
            _ => self.subgroup_operation(statement),
        }
    }

    /// Undoes naga's expansion of `&&` and `||` into a branch that sets a variable.
    fn short_circuit(
        &mut self,
        condition: Handle<Expression>,
        accept: &[Statement],
        reject: &[Statement],
    ) -> bool {
        let expressions = &self.function.expressions;
        let (
            [head @ .., Statement::Store { pointer, value }],
            [
                Statement::Store {
                    pointer: other,
                    value: constant,
                },
            ],
        ) = (accept, reject)
        else {
            return false;
        };
        let (Expression::LocalVariable(_), &Expression::Literal(Literal::Bool(constant))) =
            (&expressions[*pointer], &expressions[*constant])
        else {
            return false;
        };
        if pointer != other
            || !head
                .iter()
                .all(|statement| matches!(statement, Statement::Emit(_)))
            || self.try_inline(head).is_none()
        {
            return false;
        }
        let (variable, left, right) = (
            self.place(*pointer).lvalue,
            self.value(condition),
            self.value(*value),
        );
        let value = match constant {
            false => Text::infix(&left, "&&", &right),
            true => Text::conditional(&left, &right, &Text::postfix("true")),
        };
        self.out.line(format_args!("{variable} = {value};"));
        true
    }

    fn open_if(&mut self, condition: &Text, region: Option<&str>) {
        match region {
            Some(region) => self
                .out
                .open(format_args!("if ({region}.branch({condition}))")),
            None => self.out.open(format_args!("if ({condition})")),
        }
    }

    fn branch(
        &mut self,
        test: Handle<Expression>,
        accept: &[Statement],
        reject: &[Statement],
        is_last: bool,
    ) {
        let scope =
            (!self.facts.is_uniform(test)).then(|| self.scope(accept.iter().chain(reject), false));
        // naga ends both arms of a function's last `if` with a `return`, and nothing reads `active` after it.
        let scope = scope.map(|scope| Scope {
            leaks: scope.leaks && !is_last,
            ..scope
        });
        if accept.is_empty() && !reject.is_empty() {
            let negation = Text::prefix("!", &self.value(test));
            return self.region(scope, |writer, region| {
                writer.open_if(&negation, region);
                writer.block(reject);
                writer.out.close("");
            });
        }
        let condition = self.value(test);
        self.region(scope, |writer, region| {
            writer.open_if(&condition, region);
            writer.block(accept);
            if !reject.is_empty() {
                writer.out.depth -= 1;
                writer.out.open("} else");
                writer.block(reject);
            }
            writer.out.close("");
        });
    }

    fn switch(&mut self, selector: &Text, cases: &[SwitchCase], region: Option<&str>) {
        if let Some(region) = region {
            self.choose_arm(region, selector, cases);
        }
        self.out.open(format_args!("switch ({selector})"));
        for case in cases {
            let label =
                case_label(case).map_or("default:".into(), |value| format!("case {value}:"));
            if case.fall_through && case.body.is_empty() {
                self.out.line(label);
                continue;
            }
            self.out.open(label);
            self.block(&case.body);
            if !case.fall_through && !case.body.last().is_some_and(Statement::is_terminator) {
                self.out.line("break;");
            }
            self.out.close("");
        }
        self.out.close("");
    }

    /// Writes statements aside, and gives them if they need no temporary. Otherwise the caller
    /// must write them again in place, which replaces what was noted about their values.
    fn try_inline(&mut self, statements: &[Statement]) -> Option<String> {
        let (main, definitions) = (std::mem::take::<Lines>(self.out), self.definitions);
        self.statements(statements);
        let text = std::mem::replace(self.out, main).text;
        (self.definitions == definitions).then_some(text)
    }

    /// Writes a C++ `for` or `while`, if the test and the step are one expression each.
    fn for_loop(
        &mut self,
        body: &Block,
        continuing: &Block,
        break_if: Option<Handle<Expression>>,
    ) -> bool {
        let Some((head, test, rest)) = leading_test(body).filter(|_| break_if.is_none()) else {
            return false;
        };
        let is_simple_step = continuing
            .iter()
            .all(|statement| matches!(statement, Statement::Emit(_) | Statement::Store { .. }));
        let step_may_use_body = rest
            .iter()
            .any(|statement| walk::results(statement).next().is_some());
        if !continuing.is_empty() && (step_may_use_body || !is_simple_step) {
            return false;
        }
        let Some(step) = self
            .try_inline(head)
            .and_then(|_| self.try_inline(continuing))
        else {
            return false;
        };
        let step = step.trim_end();
        if step.contains('\n') || step.starts_with("if (") {
            return false;
        }
        let condition = self.value(test);
        let counted = Counted::new(self.function, self.facts, body, continuing);
        let unrolled = |it: &Counted| {
            unroll::turns(
                (self.unit.program, &self.unit.analysis),
                self.callee,
                it,
                body,
            )
        };
        match self.unit.plan.form {
            Form::Unrolled if counted.as_ref().and_then(unrolled).is_none() => {}
            Form::Unrolled => self.out.line("#pragma unroll"),
            _ => self.out.line("#pragma unroll 1"),
        }
        match step.strip_suffix(';') {
            Some(step) => self.out.open(format_args!("for (; {condition}; {step})")),
            None => self.out.open(format_args!("while ({condition})")),
        }
        if counted.is_none() {
            self.out.line("may_not_end();");
        }
        self.block(rest);
        self.out.close("");
        true
    }

    /// `continuing` may use the body's values, so it stays in their scope and `continue` is a
    /// `goto`. The front end has checked that it uses none that a `continue` can skip.
    fn general_loop(
        &mut self,
        body: &Block,
        continuing: &Block,
        break_if: Option<Handle<Expression>>,
        splits: bool,
    ) {
        self.out.open("for (;;)");
        self.out.line("may_not_end();");
        let plain = continuing.is_empty() && break_if.is_none() && !splits;
        let (head, rest) = body.split_at(
            body.iter()
                .position(|statement| !plain && walk::continues(statement))
                .unwrap_or(body.len()),
        );
        self.statements(head);
        if !rest.is_empty() {
            let label = self.made_up_name("next");
            self.continue_label = Some(label.clone());
            self.region(splits.then(|| self.scope(rest, true)), |writer, _| {
                writer.out.open("");
                writer.block(rest);
                writer.out.close("");
                writer.out.line(format_args!("{label}:;"));
            });
        }
        self.statements(continuing);
        if let Some(condition) = break_if {
            self.report_misses(&[condition]);
            self.branch(condition, &[Statement::Break], &[], false);
        }
        self.out.close("");
    }

    fn store(&mut self, pointer: Handle<Expression>, value: Handle<Expression>) {
        let (place, value) = (self.place(pointer), self.value(value));
        let padded = matches!(*self.ty(pointer), TypeInner::Pointer { base, space: AddressSpace::Storage { .. } } if self.unit.types.is_padded(base));
        let lvalue = &place.lvalue;
        let store = match place.whole_element() {
            _ if self.is_atomic(pointer) => format!("{lvalue}.store({value});"),
            _ if padded => format!("assign({lvalue}, {value});"),
            Some((array, index)) => {
                return self
                    .out
                    .line(format_args!("{array}.set({index}, {value});"));
            }
            None => format!("{lvalue} = {value};"),
        };
        match place.guard() {
            Some(guard) => self.out.line(format_args!("if ({guard}) {store}")),
            None => self.out.line(store),
        }
    }

    fn atomic(
        &mut self,
        pointer: Handle<Expression>,
        function: AtomicFunction,
        value: Handle<Expression>,
        result: Option<Handle<Expression>>,
    ) {
        let (place, mut operands) = (self.place(pointer), vec![self.value(value)]);
        let ty = self.type_name(result.unwrap_or(value));
        let is_f64 = is_atomic_f64(&self.unit.program.module, &self.info[pointer].ty);
        let method = match function {
            AtomicFunction::Add if is_f64 => "fetch_add_f64".to_owned(),
            AtomicFunction::Subtract if is_f64 => "fetch_sub_f64".to_owned(),
            AtomicFunction::Add => "fetch_add".to_owned(),
            AtomicFunction::Subtract => "fetch_sub".to_owned(),
            AtomicFunction::And => "fetch_and".to_owned(),
            AtomicFunction::InclusiveOr => "fetch_or".to_owned(),
            AtomicFunction::ExclusiveOr => "fetch_xor".to_owned(),
            AtomicFunction::Min => "fetch_min".to_owned(),
            AtomicFunction::Max => "fetch_max".to_owned(),
            AtomicFunction::Exchange { compare: None } => "exchange".to_owned(),
            AtomicFunction::Exchange {
                compare: Some(expected),
            } => {
                operands.insert(0, self.value(expected));
                format!("compare_exchange<{ty}>")
            }
        };
        let call = Text::call(place.lvalue.then(format_args!(".{method}")), &operands);
        match (
            result.filter(|&result| self.uses.count(result) > 0),
            place.guard(),
        ) {
            (None, Some(guard)) => self.out.line(format_args!("if ({guard}) {call};")),
            (result, _) => self.perform(result, place.guarded(call, &ty)),
        }
    }
}
