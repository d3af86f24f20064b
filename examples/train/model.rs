//! A GPT over bytes: GPT-2's blocks, with no biases in the linear layers and no dropout.

use std::ops::Range;

use gpulane::{Buffer, Result, Slice, SliceMut, Stream, range};

use super::attention::{Attention, attention, attention_backward};
use super::layers::{
    Linear, Norm, embed, embed_backward, gelu, gelu_backward, layer_norm, layer_norm_backward,
};
use super::random::Random;

/// The vocabulary.
pub const BYTES: usize = 256;

/// `context` and `width / heads` are multiples of 4, since the kernels work on `vec4`s.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub context: usize,
}

/// Where a tensor lies in the buffer of parameters, and its gradient in the buffer of gradients.
pub type Tensor = Range<usize>;

struct Block {
    attention_norm: Tensor,
    qkv: Tensor,
    mix: Tensor,
    mlp_norm: Tensor,
    up: Tensor,
    down: Tensor,
}

impl Block {
    fn tensors(&self) -> [(&'static str, &Tensor); 6] {
        [
            ("attention norm", &self.attention_norm),
            ("qkv", &self.qkv),
            ("mix", &self.mix),
            ("mlp norm", &self.mlp_norm),
            ("up", &self.up),
            ("down", &self.down),
        ]
    }
}

/// What the backward pass needs of one block's forward pass.
struct BlockActivations {
    attention_norm: Norm,
    attention: Attention,
    mlp_norm: Norm,
    hidden: Buffer<f32>,
    active: Buffer<f32>,
}

/// What the backward pass needs of the forward pass.
pub struct Activations {
    blocks: Vec<BlockActivations>,
    final_norm: Norm,
}

pub struct Model {
    pub shape: Shape,
    /// Every tensor, in the order of the fields below.
    pub parameters: Buffer<f32>,
    bytes: Tensor,
    places: Tensor,
    blocks: Vec<Block>,
    final_norm: Tensor,
    head: Tensor,
}

impl Model {
    /// A model with random weights, which depend only on the shape and the seed.
    pub fn new(s: &Stream, shape: Shape, seed: u64) -> Result<Self> {
        range!("initialise");
        let width = shape.width;
        let mut end = 0;
        let mut rows = |count: usize| {
            end += count * width;
            end - count * width..end
        };
        let mut model = Self {
            shape,
            bytes: rows(BYTES),
            places: rows(shape.context),
            blocks: Vec::from_iter((0..shape.layers).map(|_| Block {
                attention_norm: rows(2),
                qkv: rows(3 * width),
                mix: rows(width),
                mlp_norm: rows(2),
                up: rows(4 * width),
                down: rows(4 * width),
            })),
            final_norm: rows(2),
            head: rows(BYTES),
            parameters: s.empty(end)?.named("parameters"),
        };

        let mut random = Random::new(seed);
        for (name, tensor) in model.tensors() {
            let values = match name.ends_with("norm") {
                true => [vec![1.0; width], vec![0.0; width]].concat(),
                false => tensor.clone().map(|_| random.centred(0.02)).collect(),
            };
            s.write(&values, model.parameters.slice_mut(tensor)?)?;
        }
        Ok(model)
    }

    /// Every tensor with its name, in order.
    pub fn tensors(&self) -> Vec<(&'static str, Tensor)> {
        let mut all = vec![("bytes", &self.bytes), ("places", &self.places)];
        all.extend(self.blocks.iter().flat_map(Block::tensors));
        all.extend([("final norm", &self.final_norm), ("head", &self.head)]);
        Vec::from_iter(all.into_iter().map(|(name, at)| (name, at.clone())))
    }

    fn weights(&self, tensor: &Tensor) -> Result<Slice<'_, f32>> {
        self.parameters.slice(tensor.clone())
    }

    /// A linear layer whose input is `widths` times as wide as the model.
    fn linear(&self, tensor: &Tensor, widths: usize) -> Result<Linear<'_>> {
        Ok(Linear {
            weights: self.weights(tensor)?,
            inputs: widths * self.shape.width,
        })
    }

    fn linears(&self, block: &Block) -> Result<[Linear<'_>; 4]> {
        Ok([
            self.linear(&block.qkv, 1)?,
            self.linear(&block.mix, 1)?,
            self.linear(&block.up, 1)?,
            self.linear(&block.down, 4)?,
        ])
    }

    /// The logits of the byte that follows each token. `tokens` holds whole sequences.
    pub fn forward(&self, s: &Stream, tokens: Slice<u32>) -> Result<(Buffer<f32>, Activations)> {
        range!();
        let (bytes, places) = (self.weights(&self.bytes)?, self.weights(&self.places)?);
        let mut x = embed(s, self.shape, tokens, bytes, places)?;
        let blocks = self.blocks.iter().map(|block| self.block(s, block, &mut x));
        let blocks = blocks.collect::<Result<_>>()?;
        let final_norm = layer_norm(s, &x, self.weights(&self.final_norm)?)?;
        let logits = self.linear(&self.head, 1)?.forward(s, &final_norm.y)?;
        Ok((logits.named("logits"), Activations { blocks, final_norm }))
    }

    /// `x += attention(norm(x))`, then `x += mlp(norm(x))`.
    fn block(&self, s: &Stream, block: &Block, x: &mut Buffer<f32>) -> Result<BlockActivations> {
        range!();
        let [qkv, mix, up, down] = self.linears(block)?;

        let attention_norm = layer_norm(s, x, self.weights(&block.attention_norm)?)?;
        let attention = attention(s, self.shape, qkv.forward(s, &attention_norm.y)?)?;
        mix.forward_onto(s, &attention.y, x)?;

        let mlp_norm = layer_norm(s, x, self.weights(&block.mlp_norm)?)?;
        let hidden = up.forward(s, &mlp_norm.y)?;
        let active = gelu(s, &hidden)?;
        down.forward_onto(s, &active, x)?;
        Ok(BlockActivations {
            attention_norm,
            attention,
            mlp_norm,
            hidden,
            active,
        })
    }

    /// Fills `gradients` from its end to its start, a block at a time. `on_bucket` gets each of
    /// those slices as soon as the work that writes it is queued.
    pub fn backward(
        &self,
        s: &Stream,
        tokens: Slice<u32>,
        activations: Activations,
        d_logits: Buffer<f32>,
        gradients: &mut Buffer<f32>,
        mut on_bucket: impl FnMut(SliceMut<f32>) -> Result<()>,
    ) -> Result<()> {
        range!();
        let Activations { blocks, final_norm } = activations;
        let [d_norm, d_head] =
            gradients.disjoint_mut([&self.final_norm, &self.head].map(Tensor::clone))?;
        let (head, weights) = (self.linear(&self.head, 1)?, self.weights(&self.final_norm)?);
        let dy = head.backward(s, &final_norm.y, &d_logits, d_head)?;
        let mut dx = s.zeros(dy.len())?.named("residual's gradient");
        layer_norm_backward(s, &final_norm, weights, &dy, d_norm, &mut dx)?;

        let mut end = gradients.len();
        for (block, kept) in self.blocks.iter().zip(blocks).rev() {
            self.block_backward(s, block, kept, gradients, &mut dx)?;
            on_bucket(gradients.slice_mut(block.attention_norm.start..end)?)?;
            end = block.attention_norm.start;
        }

        let [d_bytes, d_places] =
            gradients.disjoint_mut([&self.bytes, &self.places].map(Tensor::clone))?;
        embed_backward(s, self.shape, tokens, &dx, d_bytes, d_places)?;
        on_bucket(gradients.slice_mut(..end)?)
    }

    fn block_backward(
        &self,
        s: &Stream,
        block: &Block,
        kept: BlockActivations,
        gradients: &mut Buffer<f32>,
        dx: &mut Buffer<f32>,
    ) -> Result<()> {
        range!();
        let [qkv, mix, up, down] = self.linears(block)?;
        let [d_attention_norm, d_qkv, d_mix, d_mlp_norm, d_up, d_down] =
            gradients.disjoint_mut(block.tensors().map(|(_, at)| at.clone()))?;

        let d = down.backward(s, &kept.active, dx, d_down)?;
        let d = gelu_backward(s, &kept.hidden, d)?;
        let d = up.backward(s, &kept.mlp_norm.y, &d, d_up)?;
        let weights = self.weights(&block.mlp_norm)?;
        layer_norm_backward(s, &kept.mlp_norm, weights, &d, d_mlp_norm, dx)?;

        let d = mix.backward(s, &kept.attention.y, dx, d_mix)?;
        let d = attention_backward(s, &kept.attention, &d)?;
        let d = qkv.backward(s, &kept.attention_norm.y, &d, d_qkv)?;
        let weights = self.weights(&block.attention_norm)?;
        layer_norm_backward(s, &kept.attention_norm, weights, &d, d_attention_norm, dx)
    }
}
