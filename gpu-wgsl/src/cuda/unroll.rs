//! Which loops are written out turn by turn.

use naga::{Block, Function, Handle, Statement};

use crate::analysis::{Analysis, Counted};
use crate::front::Checked;
use crate::walk;

/// WGSL cannot ask for unrolling, and NVRTC's own threshold is too low for the inner loops of a tiled
/// matrix product: their sums stay in local memory. These limits keep compile times short.
const MOST_TURNS: u32 = 32;
const MOST_EXPRESSIONS: u32 = 4096;

/// The turns of the loop with this body, if it is worth writing out each.
pub(super) fn turns(
    kernel: (&Checked, &Analysis),
    callee: Option<Handle<Function>>,
    counted: &Counted,
    body: &Block,
) -> Option<u32> {
    let turns = counted.turns.filter(|&turns| turns <= MOST_TURNS)?.max(1);
    spend(kernel, callee, body, turns, &mut { MOST_EXPRESSIONS }).and(Some(turns))
}

/// Takes the size of `copies` of a block from `budget`, with its calls inlined and its loops
/// unrolled. `None` if that is too much, or if a barrier or an open-ended loop would dwarf the gain.
fn spend(
    kernel @ (program, analysis): (&Checked, &Analysis),
    callee: Option<Handle<Function>>,
    block: &Block,
    copies: u32,
    budget: &mut u32,
) -> Option<()> {
    block.iter().try_for_each(|statement| {
        let size = walk::results(statement).count().max(1) as u32;
        *budget = budget.checked_sub(size.checked_mul(copies)?)?;
        match *statement {
            Statement::ControlBarrier(_) | Statement::WorkGroupUniformLoad { .. } => None,
            Statement::Call { function, .. } => {
                let body = &program.module.functions[function].body;
                spend(kernel, Some(function), body, copies, budget)
            }
            Statement::Loop {
                ref body,
                ref continuing,
                ..
            } => {
                let (function, facts) = (program.function(callee).0, analysis.of(callee));
                let turns = Counted::new(function, facts, body, continuing)?.turns?;
                let copies = copies.checked_mul(turns.max(1))?;
                spend(kernel, callee, body, copies, budget)
            }
            _ => walk::blocks(statement)
                .into_iter()
                .try_for_each(|inner| spend(kernel, callee, inner, copies, budget)),
        }
    })
}
