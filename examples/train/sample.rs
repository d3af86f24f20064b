//! Text from the trained model.

use gpulane::{AsSlice, Result, Stream, range};

use super::model::{BYTES, Model};
use super::random::Random;

const TEMPERATURE: f32 = 0.8;

/// `count` bytes that follow `prompt`, which is at least as long as the context.
pub fn sample(
    s: &Stream,
    model: &Model,
    prompt: &[u8],
    count: usize,
    seed: u64,
) -> Result<Vec<u8>> {
    range!();
    let mut random = Random::new(seed);
    let mut text = prompt.to_vec();
    for _ in 0..count {
        let last = &text[text.len() - model.shape.context..];
        let tokens = s.upload(&Vec::from_iter(last.iter().map(|&byte| u32::from(byte))))?;
        let (logits, _) = model.forward(s, tokens.as_slice())?;
        let logits = s.download(logits.slice(logits.len() - BYTES..)?)?.wait()?;
        // The largest logit after Gumbel noise is a draw from their softmax.
        let noisy = logits
            .iter()
            .map(|logit| logit / TEMPERATURE - (-random.fraction().ln()).ln());
        let best = noisy.zip(0..=u8::MAX).max_by(|a, b| a.0.total_cmp(&b.0));
        text.extend(best.map(|(_, byte)| byte));
    }
    Ok(text.split_off(prompt.len()))
}

/// The bytes as text that cannot control a terminal.
pub fn printable(bytes: &[u8]) -> String {
    let is_unsafe = |c: char| c.is_control() && !matches!(c, '\n' | '\t');
    String::from_utf8_lossy(bytes)
        .replace("\r\n", "\n")
        .replace(is_unsafe, "\u{fffd}")
}
