//! One WGSL function as a method of `Invocation`.

use std::collections::HashSet;

use naga::valid::FunctionInfo;
use naga::{AddressSpace, Expression, Function, Handle, Statement, TypeInner};

use super::expression::{Reads, Written};
use super::kernel::Unit;
use super::names::Names;
use super::size::Form;
use super::subgroup;
use super::text::{Lines, Text, list};
use super::uses::Uses;
use crate::analysis::Facts;
use crate::{Error, walk};

pub(super) struct FunctionWriter<'a> {
    pub unit: &'a Unit<'a>,
    /// `None` for the entry point.
    pub callee: Option<Handle<Function>>,
    pub function: &'a Function,
    pub info: &'a FunctionInfo,
    pub out: &'a mut Lines,
    /// Sections of the prelude that are used through operators.
    pub operators: &'a mut HashSet<&'static str>,
    pub names: Names<'a>,
    pub arguments: Vec<String>,
    pub locals: Vec<String>,
    pub uses: Uses,
    pub facts: &'a Facts,
    /// How to refer to each value that is in scope.
    pub values: Vec<Option<Written>>,
    /// For each value, the name of the first index out of range that went into it, if those are reported.
    pub misses: Vec<Option<String>>,
    /// Whether the function, or the part of it that is being written, keeps `active` up to date.
    pub cooperative: bool,
    /// Where `continue` jumps to, if C++'s own will not do.
    pub continue_label: Option<String>,
    /// Whether this is inside a piece that is a function of its own, and the size of all outside those.
    pub is_in_piece: bool,
    pub uncut: u64,
    serial: u32,
    /// How many variables `define` has made.
    pub definitions: u32,
    /// The top-level statement before which workgroup memory must be zero for all threads.
    fence: Option<usize>,
}

/// The barrier after clearing workgroup memory comes as late as it can, so that the first loads
/// from storage are already under way.
fn needs_cleared_memory(
    unit: &Unit<'_>,
    function: &Function,
    info: &FunctionInfo,
    statement: &Statement,
) -> bool {
    let in_workgroup = |value: Handle<Expression>| {
        info[value]
            .ty
            .inner_with(&unit.program.module.types)
            .pointer_space()
            == Some(AddressSpace::WorkGroup)
    };
    let loads = |value| match function.expressions[value] {
        Expression::Load { pointer } => in_workgroup(pointer),
        Expression::CooperativeLoad { data, .. } => in_workgroup(data.pointer),
        _ => false,
    };
    matches!(
        statement,
        Statement::Return { .. } | Statement::Call { .. } | Statement::ControlBarrier(_)
    ) || walk::results(statement).any(loads)
        || walk::statement_operands(statement)
            .into_iter()
            .any(in_workgroup)
        || walk::blocks(statement)
            .into_iter()
            .flatten()
            .any(|inner| needs_cleared_memory(unit, function, info, inner))
}

impl<'a> FunctionWriter<'a> {
    pub fn new(
        unit: &'a Unit<'a>,
        callee: Option<Handle<Function>>,
        out: &'a mut Lines,
        operators: &'a mut HashSet<&'static str>,
    ) -> Self {
        let (function, info) = unit.program.function(callee);
        let mut names = unit.names.inner();
        let arguments = function
            .arguments
            .iter()
            .map(|argument| names.take(argument.name.as_deref()))
            .collect();
        let locals = function
            .local_variables
            .iter()
            .map(|(_, local)| names.take(local.name.as_deref()))
            .collect();
        let clears = callee.is_none() && unit.program.workgroup_memory > 0;
        let fence = function
            .body
            .iter()
            .position(|statement| clears && needs_cleared_memory(unit, function, info, statement));
        Self {
            unit,
            callee,
            is_in_piece: false,
            uncut: 0,
            function,
            info,
            out,
            operators,
            names,
            arguments,
            locals,
            uses: Uses::new(
                &unit.program.module,
                function,
                info,
                fence,
                unit.plan.form == Form::InPieces,
            ),
            facts: unit.analysis.of(callee),
            misses: vec![None; function.expressions.len()],
            values: vec![None; function.expressions.len()],
            cooperative: subgroup::is_cooperative(function, &unit.cooperative),
            continue_label: None,
            serial: 0,
            definitions: 0,
            fence,
        }
    }

    pub fn write(mut self, name: &str) -> Result<(), Error> {
        let qualifiers = self.unit.plan.qualifiers(self.callee);
        let (function, types) = (self.function, &self.unit.types);
        let result = function
            .result
            .as_ref()
            .map_or("void".into(), |result| types.name(result.ty));
        let arguments = function
            .arguments
            .iter()
            .zip(&self.arguments)
            .map(|(argument, name)| format!("{} {name}", types.name(argument.ty)));
        let parameters = list(
            self.cooperative
                .then(|| "u32 active".to_owned())
                .into_iter()
                .chain(arguments),
        );
        self.out.line("");
        (self.out).open(format_args!("{qualifiers} {result} {name}({parameters})"));
        for (handle, local) in function.local_variables.iter() {
            let value = local
                .init
                .map_or(Text::postfix("{}"), |init| self.value(init));
            self.out.line(format_args!(
                "{} {} = {value};",
                types.name(local.ty),
                self.locals[handle.index()]
            ));
        }
        let body = match &function.body[..] {
            [body @ .., Statement::Return { value: None }] if function.result.is_none() => body,
            body => body,
        };
        let fence = self.fence.filter(|&at| at < body.len());
        let (before, after) = body.split_at(fence.unwrap_or(0));
        self.statements(before);
        if fence.is_some() {
            self.out.line("barrier(); // Workgroup memory is now zero.");
        }
        self.statements(after);
        if function.result.is_some() && !matches!(body.last(), Some(Statement::Return { .. })) {
            self.out.line("return {}; // Not reached.");
        }
        self.out.close("");
        self.check_size()
    }

    pub fn ty(&self, value: Handle<Expression>) -> &'a TypeInner {
        self.info[value]
            .ty
            .inner_with(&self.unit.program.module.types)
    }

    pub fn type_name(&self, value: Handle<Expression>) -> String {
        self.unit.types.resolved(&self.info[value].ty)
    }

    pub fn made_up_name(&mut self, stem: &str) -> String {
        self.serial += 1;
        format!("{stem}{}", self.serial)
    }

    /// Evaluates `text` here, and makes `value` refer to the result.
    pub fn define(&mut self, value: Handle<Expression>, text: Text) {
        let name = match self.function.named_expressions.get(&value) {
            Some(name) => self.names.take(Some(name)),
            None => self.made_up_name("t"),
        };
        let ty = self.type_name(value);
        self.definitions += 1;
        self.out.line(format_args!("const {ty} {name} = {text};"));
        self.values[value.index()] = Some(Written {
            text: Text::postfix(name),
            reads: Reads::Nothing,
        });
    }

    /// Runs `text` for its effect, and keeps its result if that is wanted.
    pub fn perform(&mut self, result: Option<Handle<Expression>>, text: Text) {
        match result {
            Some(result) if self.uses.count(result) > 0 => self.define(result, text),
            _ => self.out.line(format_args!("{text};")),
        }
    }

    /// Evaluates an expression at its place in the program, or arranges for its users to.
    pub fn emit(&mut self, value: Handle<Expression>) {
        self.trace_misses(value);
        if self.ty(value).pointer_space().is_some() {
            return;
        }
        let written = self.expression(value);
        let Written { text, reads } = &written;
        let late = self.uses.outlives_its_period(value);
        let is_pinned = self.unit.reports_bounds || subgroup::takes_a_warp(self.function, value);
        let inline = if is_pinned
            || *reads == Reads::SharedMemory && self.uses.is_checked_then_used(value)
        {
            false
        } else if text.is_simple() {
            !late || *reads == Reads::Nothing
        } else {
            !late && self.uses.count(value) <= 1
        };
        if inline && !text.is_long() && !self.function.named_expressions.contains_key(&value) {
            self.values[value.index()] = Some(written);
        } else {
            self.define(value, written.text);
        }
    }
}
