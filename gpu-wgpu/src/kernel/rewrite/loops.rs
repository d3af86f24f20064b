//! Makes every loop end, since a shader compiler may assume that one does and drop checks on that ground.
//!
//! wgpu would do so by counting the turns of every loop, which keeps drivers from unrolling any, and so
//! leaves their arrays in memory. Here only a loop that is not sure to end by itself is counted.

use wgpu::naga::BinaryOperator::{Equal, InclusiveOr, Subtract};
use wgpu::naga::{Block, Expression, Handle, LocalVariable, Scalar, Statement};

use super::function::Rewriter;

impl Rewriter<'_> {
    /// Gives a new loop `body` 2⁶⁴ turns at most. `block` is what the loop will be added to.
    pub(super) fn count_turns(&mut self, body: &mut Block, block: &mut Block) {
        let (span, mut head) = (self.span, Block::new());
        let (name, ty, init) = (None, self.plan.word, None);
        let mut word = || -> Handle<_> {
            self.locals.append(
                LocalVariable {
                    name: name.clone(),
                    ty,
                    init,
                },
                span,
            )
        };
        let pointers = [word(), word()].map(|it| self.add(Expression::LocalVariable(it)));
        let [zero, one, value] = [0, 1, u32::MAX].map(|it| self.number(it));
        pointers
            .into_iter()
            .for_each(|pointer| block.push(Statement::Store { pointer, value }, span));

        let start = self.expressions.len() as u32;
        let [low, high] = pointers.map(|pointer| self.add(Expression::Load { pointer }));
        let both = self.binary(InclusiveOr, low, high);
        let [condition, expr] = [both, low].map(|it| self.binary(Equal, it, zero));
        let borrow = self.add(Expression::As {
            expr,
            target: Scalar::U32,
        });
        let left =
            [(low, one), (high, borrow)].map(|(word, less)| self.binary(Subtract, word, less));
        self.emit(start..self.expressions.len() as u32, &mut head);
        let (accept, reject) = (Block::from_vec(vec![Statement::Break]), Block::new());
        head.push(
            Statement::If {
                condition,
                accept,
                reject,
            },
            span,
        );
        for (pointer, value) in pointers.into_iter().zip(left) {
            head.push(Statement::Store { pointer, value }, span);
        }
        head.extend_block(std::mem::take(body));
        *body = head;
    }
}
