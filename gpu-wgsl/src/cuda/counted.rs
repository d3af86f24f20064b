//! Loops that count up to a limit: they end, their counter has a bound, and short ones can unroll.

use naga::{BinaryOperator, Block, Expression, Function, Handle, Literal, Module, Statement};

use crate::walk;

type Value = Handle<Expression>;

/// WGSL cannot ask for unrolling, and NVRTC's own threshold is too low for the inner loops of a tiled
/// matrix product: their sums stay in local memory. These limits keep compile times short.
const MOST_TURNS: u32 = 32;
const MOST_EXPRESSIONS: u32 = 4096;

/// Splits a body that starts as naga writes `for` and `while`: the test's values, the test, the rest.
pub(super) fn leading_test(body: &[Statement]) -> Option<(&[Statement], Value, &[Statement])> {
    let at = body
        .iter()
        .position(|statement| !matches!(statement, Statement::Emit(_)))?;
    match &body[at] {
        Statement::If {
            condition,
            accept,
            reject,
        } if accept.is_empty() && matches!(reject[..], [Statement::Break]) => {
            Some((&body[..at], *condition, &body[at + 1..]))
        }
        _ => None,
    }
}

/// A loop that must end: it is `i < limit` with `i += step`, nothing else can change `i`, and `i`
/// cannot wrap, because the step is 1 or because both are small constants.
pub(super) struct Counted {
    pub limit: Value,
    /// The loads of `i` in the body. Each is below the limit.
    pub loads: Vec<Value>,
    /// The most turns from a start of zero, if that is a constant.
    turns: Option<u32>,
}

impl Counted {
    pub fn new(
        module: &Module,
        function: &Function,
        body: &Block,
        continuing: &Block,
    ) -> Option<Self> {
        let expressions = &function.expressions;
        let local = |pointer| match expressions[pointer] {
            Expression::LocalVariable(local) => Some(local),
            _ => None,
        };
        let loaded = |value| match expressions[value] {
            Expression::Load { pointer } => local(pointer),
            _ => None,
        };
        let operands = |value, operator| match expressions[value] {
            Expression::Binary { op, left, right } if op == operator => Some((left, right)),
            _ => None,
        };
        // A load from before the loop would keep its value for ever.
        let is_among = |value, statements: &[Statement]| {
            statements
                .iter()
                .flat_map(walk::results)
                .any(|made| made == value)
        };

        let (head, test, rest) = leading_test(body)?;
        let (current, limit) = operands(test, BinaryOperator::Less)?;
        let counter = loaded(current).filter(|_| is_among(current, head))?;
        let (&Statement::Store { pointer, value }, before) = continuing.split_last()? else {
            return None;
        };
        let (old, step) = operands(value, BinaryOperator::Add)?;
        if local(pointer) != Some(counter) || loaded(old) != Some(counter) || !is_among(old, before)
        {
            return None;
        }

        let (mut untouched, mut loads) = (true, Vec::new());
        let mut visit = |statement: &Statement| {
            let operands = walk::statement_operands(statement);
            untouched &= operands
                .into_iter()
                .all(|operand| local(operand) != Some(counter));
            loads.extend(walk::results(statement).filter(|&made| loaded(made) == Some(counter)));
        };
        for statement in rest.iter().chain(before) {
            visit(statement);
            for block in walk::blocks(statement) {
                walk::each(block, &mut visit);
            }
        }

        let small = |value| match *constant(module, function, value) {
            Expression::Literal(Literal::U32(value)) => u16::try_from(value).ok(),
            Expression::Literal(Literal::I32(value)) => u16::try_from(value).ok(),
            _ => None,
        };
        let turns = match (small(limit), small(step)) {
            (Some(limit), Some(step @ 1..)) => Some(limit.div_ceil(step).into()),
            (None, Some(1)) => None,
            _ => return None,
        };
        untouched.then_some(Self {
            limit,
            loads,
            turns,
        })
    }

    /// Whether to write out every turn of the loop with this body.
    pub fn unrolls(&self, module: &Module, function: &Function, body: &Block) -> bool {
        self.turns.is_some_and(|turns| {
            let mut budget = MOST_EXPRESSIONS;
            turns <= MOST_TURNS
                && spend(module, function, body, turns.max(1), &mut budget).is_some()
        })
    }
}

/// The expression, or its value if it names a constant.
pub(super) fn constant<'a>(
    module: &'a Module,
    function: &'a Function,
    value: Value,
) -> &'a Expression {
    match function.expressions[value] {
        Expression::Constant(constant) => {
            &module.global_expressions[module.constants[constant].init]
        }
        ref expression => expression,
    }
}

/// Takes the size of `copies` of a block from `budget`, with its calls inlined and its loops
/// unrolled. `None` if that is too much, or if a barrier or an open-ended loop would dwarf the gain.
fn spend(
    module: &Module,
    function: &Function,
    block: &Block,
    copies: u32,
    budget: &mut u32,
) -> Option<()> {
    block.iter().try_for_each(|statement| {
        let size = walk::results(statement).count().max(1) as u32;
        *budget = budget.checked_sub(size.checked_mul(copies)?)?;
        match statement {
            Statement::ControlBarrier(_) | Statement::WorkGroupUniformLoad { .. } => None,
            Statement::Call { function, .. } => {
                let callee = &module.functions[*function];
                spend(module, callee, &callee.body, copies, budget)
            }
            Statement::Loop {
                body, continuing, ..
            } => {
                let turns = Counted::new(module, function, body, continuing)?.turns?;
                spend(
                    module,
                    function,
                    body,
                    copies.checked_mul(turns.max(1))?,
                    budget,
                )
            }
            _ => walk::blocks(statement)
                .into_iter()
                .try_for_each(|inner| spend(module, function, inner, copies, budget)),
        }
    })
}
