//! Text from the trained model.

use gpulane::{AsSlice, Result, Stream, range};

use super::corpus::BYTES;
use super::kernels::Real;
use super::model::Model;
use super::random::Random;

const TEMPERATURE: f32 = 0.8;

/// `count` tokens that follow `prompt`, which is at least as long as the context.
pub fn sample<T: Real>(
    s: &Stream,
    model: &Model<T>,
    prompt: &[u32],
    count: usize,
    seed: u64,
) -> Result<Vec<u32>> {
    range!();
    let (shape, mut random) = (model.layout.shape, Random::new(seed));
    let mut text = prompt.to_vec();
    for _ in 0..count {
        let tokens = s.upload(&text[text.len() - shape.context..])?;
        let (logits, _) = model.forward(s, tokens.as_slice())?;
        let last = logits.slice(logits.len() - shape.padded_vocabulary()..)?;
        let logits = s.download(last.slice(..shape.vocabulary)?)?.wait()?;
        // The largest logit after Gumbel noise is a draw from their softmax.
        let noisy = logits
            .iter()
            .map(|logit| logit.to_f64() as f32 / TEMPERATURE - (-random.fraction().ln()).ln());
        let best = noisy.zip(0..).max_by(|a, b| a.0.total_cmp(&b.0));
        text.extend(best.map(|(_, token)| token));
    }
    Ok(text.split_off(prompt.len()))
}

/// Bytes as text that cannot control a terminal, and other tokens as their numbers.
pub fn printable(tokens: &[u32], vocabulary: usize) -> String {
    if vocabulary != BYTES {
        return format!("{tokens:?}");
    }
    let bytes = Vec::from_iter(tokens.iter().map(|&token| token as u8));
    let is_unsafe = |c: char| c.is_control() && !matches!(c, '\n' | '\t');
    String::from_utf8_lossy(&bytes)
        .replace("\r\n", "\n")
        .replace(is_unsafe, "\u{fffd}")
}
