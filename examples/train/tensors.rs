//! GPT-2's tensors: their names, and their places in the one buffer that holds them all.

use std::ops::Range;

/// `width` and `context` are multiples of 4, since the kernels work on `vec4`s.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub vocabulary: usize,
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    /// The longest sequence that the model takes, and the one that it is given.
    pub positions: usize,
    pub context: usize,
}

impl Shape {
    /// The rows of the tokens' table. Tensor cores are slow on an odd number, such as GPT-2's 50,257.
    pub fn padded_vocabulary(self) -> usize {
        self.vocabulary.next_multiple_of(128)
    }
}

/// Where a tensor lies in the buffer of parameters, and so in those of the gradients and the moments.
pub type Place = Range<usize>;

pub struct Block {
    /// A norm is its gains, then its biases.
    pub attention_norm: Place,
    pub mlp_norm: Place,
    /// A linear layer is its weights and its bias.
    pub qkv: [Place; 2],
    pub mix: [Place; 2],
    pub up: [Place; 2],
    pub down: [Place; 2],
}

/// The vectors come first, since only what follows them decays. Then come the two tables, and then each
/// block's matrices, so that the backward pass finishes the buffer from its end to its start.
pub struct Layout {
    pub shape: Shape,
    pub blocks: Vec<Block>,
    pub final_norm: Place,
    pub places: Place,
    pub table: Place,
    pub len: usize,
}

/// A tensor as Hugging Face's `GPT2Model` has it.
pub struct Tensor {
    pub name: String,
    pub sizes: Vec<usize>,
    pub at: Place,
}

impl Layout {
    pub fn new(shape: Shape) -> Self {
        let width = shape.width;
        let take = |end: &mut usize, rows: usize| {
            *end += rows * width;
            *end - rows * width..*end
        };
        let (mut vectors, mut matrices) = (0, (13 * shape.layers + 2) * width);
        let places = take(&mut matrices, shape.positions);
        let table = take(&mut matrices, shape.padded_vocabulary());
        let blocks = Vec::from_iter((0..shape.layers).map(|_| {
            let [attention_norm, mlp_norm] = [2, 2].map(|rows| take(&mut vectors, rows));
            let [qkv, mix, up, down] = [(1, 3), (1, 1), (1, 4), (4, 1)].map(|(inputs, outputs)| {
                [
                    take(&mut matrices, inputs * outputs * width),
                    take(&mut vectors, outputs),
                ]
            });
            Block {
                attention_norm,
                mlp_norm,
                qkv,
                mix,
                up,
                down,
            }
        }));
        Self {
            shape,
            blocks,
            final_norm: take(&mut vectors, 2),
            places,
            table,
            len: matrices,
        }
    }

    /// Every tensor, in the order of `GPT2Model`. The table's padding is in none of them.
    pub fn tensors(&self) -> Vec<Tensor> {
        let width = self.shape.width;
        let matrix = |name: &str, at: &Place, columns: usize| Tensor {
            name: format!("{name}.weight"),
            sizes: vec![at.len() / columns, columns],
            at: at.clone(),
        };
        let vector = |name: String, at: Place| Tensor {
            name,
            sizes: vec![at.len()],
            at,
        };
        let norm = |name: &str, at: &Place| {
            [
                vector(format!("{name}.weight"), at.start..at.end - width),
                vector(format!("{name}.bias"), at.start + width..at.end),
            ]
        };
        let linear = |name: &str, [weights, bias]: &[Place; 2]| {
            [
                matrix(name, weights, bias.len()),
                vector(format!("{name}.bias"), bias.clone()),
            ]
        };

        let table = self.table.start..self.table.start + self.shape.vocabulary * width;
        let mut all = vec![[
            matrix("wte", &table, width),
            matrix("wpe", &self.places, width),
        ]];
        for (at, block) in self.blocks.iter().enumerate() {
            all.extend([
                norm(&format!("h.{at}.ln_1"), &block.attention_norm),
                linear(&format!("h.{at}.attn.c_attn"), &block.qkv),
                linear(&format!("h.{at}.attn.c_proj"), &block.mix),
                norm(&format!("h.{at}.ln_2"), &block.mlp_norm),
                linear(&format!("h.{at}.mlp.c_fc"), &block.up),
                linear(&format!("h.{at}.mlp.c_proj"), &block.down),
            ]);
        }
        all.push(norm("ln_f", &self.final_norm));
        all.into_flattened()
    }
}
