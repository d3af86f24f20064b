//! Causal self-attention, as matrix products over views of the queries, keys and values.

use gpulane::{Buffer, Result, Stream, range};

use super::layers::{each_row, kernel};
use super::matmul::{View, matmul};
use super::model::Shape;

/// The result, and what the backward pass needs.
pub struct Attention {
    pub y: Buffer<f32>,
    qkv: Buffer<f32>,
    weights: Buffer<f32>,
    /// For each head of each sequence: a vector for each token, and a weight for each pair.
    vectors: View,
    square: View,
    context: usize,
    scale: f32,
}

/// `y = softmax(q × kᵀ / √size) × v`, for each head.
pub fn attention(s: &Stream, shape: Shape, qkv: Buffer<f32>) -> Result<Attention> {
    range!();
    let (heads, context, size) = (shape.heads, shape.context, shape.width / shape.heads);
    let sequences = qkv.len() / (3 * shape.width * context);
    let vectors = View::stack(sequences, heads, context, size);
    let square = View::stack(sequences, heads, context, context).causal();
    let ([q, k, v], [y_view]) = (vectors.interleaved(), vectors.interleaved());
    let scale = (size as f32).sqrt().recip();

    let mut weights = s.empty(square.numbers())?.named("attention weights");
    matmul(s, (&qkv, q), (&qkv, k.t()), (&mut weights, square))?;
    s.launch(
        kernel!("causal_softmax" in "softmax.wgsl", "lanes.wgsl"),
        each_row(weights.len() / context),
        (context as u32, scale, &mut weights),
    )?;
    let mut y = s.empty(vectors.numbers())?;
    matmul(s, (&weights, square), (&qkv, v), (&mut y, y_view))?;
    Ok(Attention {
        y,
        qkv,
        weights,
        vectors,
        square,
        context,
        scale,
    })
}

/// Gives the gradient of `qkv`.
pub fn attention_backward(s: &Stream, kept: &Attention, dy: &Buffer<f32>) -> Result<Buffer<f32>> {
    range!();
    let (qkv, weights, square) = (&kept.qkv, &kept.weights, kept.square);
    let ([q, k, v], [y]) = (kept.vectors.interleaved(), kept.vectors.interleaved());
    let (mut d_qkv, mut d_scores) = (s.empty(qkv.len())?, s.empty(weights.len())?);

    matmul(s, (weights, square.t()), (dy, y), (&mut d_qkv, v))?;
    matmul(s, (dy, y), (qkv, v.t()), (&mut d_scores, square))?;
    s.launch(
        kernel!("causal_softmax_backward" in "softmax.wgsl", "lanes.wgsl"),
        each_row(weights.len() / kept.context),
        (kept.context as u32, kept.scale, weights, &mut d_scores),
    )?;
    matmul(s, (&d_scores, square), (qkv, k), (&mut d_qkv, q))?;
    matmul(s, (&d_scores, square.t()), (qkv, q), (&mut d_qkv, k))?;
    Ok(d_qkv)
}
