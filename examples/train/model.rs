//! GPT-2, with no dropout.

use gpulane::{Buffer, Result, Slice, SliceMut, Stream, ops, range};

use super::kernels::Real;
use super::layers::{
    Attention, Gradient, Linear, Norm, attention, attention_backward, embed, embed_backward, gelu,
    gelu_backward, layer_norm, layer_norm_backward, matrix, matrix_mut,
};
use super::random::Random;
use super::tensors::{Block, Layout, Place, Shape, Tensor};

/// What the backward pass needs of one block's forward pass.
struct BlockActivations<T> {
    attention_norm: Norm<T>,
    attention: Attention<T>,
    mlp_norm: Norm<T>,
    hidden: Buffer<T>,
    active: Buffer<T>,
}

/// What the backward pass needs of the forward pass.
pub struct Activations<T> {
    blocks: Vec<BlockActivations<T>>,
    final_norm: Norm<T>,
}

pub struct Model<T> {
    pub layout: Layout,
    /// The master weights, which the optimizer updates, and the copy of them that products read.
    pub parameters: Buffer<f32>,
    pub rounded: Buffer<T>,
}

/// GPT-2's first weights, for one tensor after the other. They depend only on the shape and the seed.
pub fn random_weights(shape: Shape, seed: u64) -> impl FnMut(&Tensor) -> Result<Vec<f32>> {
    let mut random = Random::new(seed);
    move |Tensor { name, sizes, at }| {
        if sizes.len() == 1 {
            return Ok(vec![name.ends_with("weight").into(); at.len()]);
        }
        // Two layers of each block add to the residual, and its variance should not grow with them.
        let additions = if name.contains("c_proj") {
            2 * shape.layers
        } else {
            1
        };
        let deviation = 0.02 / (additions as f32).sqrt();
        Ok(at.clone().map(|_| random.centred(deviation)).collect())
    }
}

impl<T: Real> Model<T> {
    pub fn new(
        s: &Stream,
        shape: Shape,
        weights: impl FnMut(&Tensor) -> Result<Vec<f32>>,
    ) -> Result<Self> {
        range!("initialise");
        let layout = Layout::new(shape);
        let parameters = s.zeros(layout.len)?.named("parameters");
        let rounded = s.zeros(layout.len)?.named("rounded parameters");
        let mut model = Self {
            layout,
            parameters,
            rounded,
        };
        model.set_weights(s, weights)?;
        Ok(model)
    }

    pub fn set_weights(
        &mut self,
        s: &Stream,
        mut weights: impl FnMut(&Tensor) -> Result<Vec<f32>>,
    ) -> Result<()> {
        for tensor in self.layout.tensors() {
            let exact = weights(&tensor)?;
            s.write(
                &T::round(&exact),
                self.rounded.slice_mut(tensor.at.clone())?,
            )?;
            s.write(&exact, self.parameters.slice_mut(tensor.at)?)?;
        }
        Ok(())
    }

    fn exact(&self, at: &Place) -> Result<Slice<'_, f32>> {
        self.parameters.slice(at.clone())
    }

    fn linear(&self, [weights, bias]: &[Place; 2]) -> Result<Linear<'_, T>> {
        Ok(Linear {
            weights: self.rounded.slice(weights.clone())?,
            bias: self.rounded.slice(bias.clone())?,
            exact_bias: self.exact(bias)?,
        })
    }

    /// The places that a sequence has, which may be fewer than the model knows.
    fn places(&self) -> Place {
        let Layout { shape, places, .. } = &self.layout;
        places.start..places.start + shape.context * shape.width
    }

    /// The logits of the token that follows each token, in padded rows. `tokens` holds whole sequences.
    pub fn forward(&self, s: &Stream, tokens: Slice<u32>) -> Result<(Buffer<T>, Activations<T>)> {
        range!();
        let Layout {
            shape,
            blocks,
            final_norm,
            table,
            ..
        } = &self.layout;
        let mut x = embed(
            s,
            shape.width,
            tokens,
            self.exact(table)?,
            self.exact(&self.places())?,
        )?;
        let blocks = Result::from_iter(blocks.iter().map(|block| self.block(s, block, &mut x)))?;
        let final_norm = layer_norm(s, &x, self.exact(final_norm)?)?;

        range!("logits");
        let (table, words) = (
            matrix(self.rounded.slice(table.clone())?, shape.width),
            shape.padded_vocabulary(),
        );
        let mut logits = s.empty::<T>(tokens.len() * words)?.named("logits");
        ops::matmul(
            s,
            matrix(&final_norm.y, shape.width),
            table.t(),
            matrix_mut(&mut logits, words),
        )?;
        Ok((logits, Activations { blocks, final_norm }))
    }

    /// `x += attention(norm(x))`, then `x += mlp(norm(x))`.
    fn block(&self, s: &Stream, block: &Block, x: &mut Buffer<f32>) -> Result<BlockActivations<T>> {
        range!();
        let attention_norm = layer_norm(s, x, self.exact(&block.attention_norm)?)?;
        let qkv = self.linear(&block.qkv)?.forward(s, &attention_norm.y)?;
        let attention = attention(s, self.layout.shape, qkv)?;
        self.linear(&block.mix)?.forward_onto(s, &attention.y, x)?;

        let mlp_norm = layer_norm(s, x, self.exact(&block.mlp_norm)?)?;
        let hidden = self.linear(&block.up)?.forward(s, &mlp_norm.y)?;
        let active = gelu(s, &hidden)?;
        self.linear(&block.down)?.forward_onto(s, &active, x)?;
        Ok(BlockActivations {
            attention_norm,
            attention,
            mlp_norm,
            hidden,
            active,
        })
    }

    /// Fills `gradients` from its end to its start, a block at a time. `on_bucket` gets each of those
    /// slices as soon as the work that writes it is queued. `tokens` is as for [`embed_backward`].
    pub fn backward(
        &self,
        s: &Stream,
        tokens: [Slice<u32>; 2],
        Activations { blocks, final_norm }: Activations<T>,
        d_logits: Buffer<T>,
        gradients: &mut Buffer<f32>,
        mut on_bucket: impl FnMut(SliceMut<f32>) -> Result<()>,
    ) -> Result<()> {
        range!();
        let layout = &self.layout;
        let [d_table, d_norm] =
            gradients.disjoint_mut([layout.table.clone(), layout.final_norm.clone()])?;
        let dy = self.logits_backward(s, &final_norm.y, d_logits, d_table)?;
        let mut dx = s.zeros(dy.len())?.named("residual's gradient");
        let mut d = layer_norm_backward(
            s,
            final_norm,
            self.exact(&layout.final_norm)?,
            dy,
            d_norm,
            &mut dx,
        )?;

        for (block, kept) in layout.blocks.iter().zip(blocks).rev() {
            d = self.block_backward(s, block, kept, d, gradients, &mut dx)?;
            on_bucket(gradients.slice_mut(block.qkv[0].start..block.down[0].end)?)?;
        }

        let [d_table, d_places] = gradients.disjoint_mut([layout.table.clone(), self.places()])?;
        embed_backward(s, tokens, dx, d_table, d_places)?;
        on_bucket(gradients.slice_mut(..layout.table.end)?)
    }

    fn logits_backward(
        &self,
        s: &Stream,
        x: &Buffer<T>,
        dy: Buffer<T>,
        d_table: SliceMut<f32>,
    ) -> Result<Buffer<T>> {
        range!();
        let Layout { shape, table, .. } = &self.layout;
        let (dy, mut dx) = (
            matrix(&dy, shape.padded_vocabulary()),
            s.empty::<T>(x.len())?,
        );
        let table = matrix(self.rounded.slice(table.clone())?, shape.width);
        ops::matmul(
            s,
            dy.t(),
            matrix(x, shape.width),
            matrix_mut(d_table, shape.width),
        )?;
        ops::matmul(s, dy, table, matrix_mut(&mut dx, shape.width))?;
        Ok(dx)
    }

    /// `d` is the residual's gradient `dx`, rounded. It gives that again, for the block before.
    fn block_backward(
        &self,
        s: &Stream,
        block: &Block,
        kept: BlockActivations<T>,
        d: Gradient<T>,
        gradients: &mut Buffer<f32>,
        dx: &mut Buffer<f32>,
    ) -> Result<Gradient<T>> {
        range!();
        let linear = |at: &[Place; 2], x: &Buffer<T>, dy, gradients: &mut Buffer<f32>| {
            self.linear(at)?
                .backward(s, x, dy, gradients.disjoint_mut(at.clone())?)
        };
        let mut norm = |at: &Place, kept, dy, gradients: &mut Buffer<f32>| {
            layer_norm_backward(
                s,
                kept,
                self.exact(at)?,
                dy,
                gradients.slice_mut(at.clone())?,
                dx,
            )
        };

        let d = linear(&block.down, &kept.active, d, gradients)?;
        let d = gelu_backward(s, 4 * self.layout.shape.width, kept.hidden, d)?;
        let d = linear(&block.up, &kept.mlp_norm.y, d, gradients)?;
        let d = norm(&block.mlp_norm, kept.mlp_norm, d, gradients)?;

        let d = linear(&block.mix, &kept.attention.y, d, gradients)?;
        let d = attention_backward(s, kept.attention, d)?;
        let d = linear(&block.qkv, &kept.attention_norm.y, d, gradients)?;
        norm(&block.attention_norm, kept.attention_norm, d, gradients)
    }
}
