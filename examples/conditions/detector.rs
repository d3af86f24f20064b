//! A made-up calorimeter: its conditions database, its raw data, and the right answers.

use std::ops::Range;

/// Each channel of the electronics is wired to one cell of the detector.
pub const CHANNELS: u32 = 1024;

pub const RUNS: Range<u32> = 100..120;

/// The runs from which on a new cabling, or new gains, are valid.
pub const RECABLED: [u32; 3] = [100, 107, 115];
pub const NEW_GAINS: [u32; 7] = [100, 102, 105, 109, 110, 115, 118];

/// A number that looks random, and depends on nothing but `seeds`.
pub fn hash<const N: usize>(seeds: [u32; N]) -> u32 {
    seeds.into_iter().fold(0x51ed_270b, |sum: u32, seed| {
        let mixed = (sum ^ seed).wrapping_mul(0x9e37_79b1);
        mixed ^ (mixed >> 15)
    })
}

pub fn cell(since: u32, channel: u32) -> u32 {
    // An odd factor makes this one to one.
    (channel * (2 * since + 1) + since) % CHANNELS
}

pub fn amplification(channel: u32) -> f32 {
    (12 + hash([1, channel]) % 9) as f32 / 16.0
}

pub fn gain(since: u32, cell: u32) -> f32 {
    (48 + hash([2, since, cell]) % 33) as f32 / 64.0
}

pub fn pedestal(since: u32, cell: u32) -> f32 {
    (30 + hash([3, since, cell]) % 20) as f32
}

/// What the electronics send for an event: words of a channel and its counts.
pub fn raw_data(run: u32, event: u32) -> Vec<u32> {
    let word = |at| {
        let noise = hash([4, run, event, at]);
        ((noise % CHANNELS) << 16) | (noise >> 20)
    };
    (0..32 + hash([5, run, event]) % 200).map(word).collect()
}

/// The energy of a word, worked out with no store and no device.
pub fn energy(run: u32, word: u32) -> f32 {
    let latest = |starts: &[u32]| starts[starts.partition_point(|&start| start <= run) - 1];
    let (channel, counts) = (word >> 16, word & 0xffff);
    let (cell, since) = (cell(latest(&RECABLED), channel), latest(&NEW_GAINS));
    (counts as f32 - pedestal(since, cell)) * (gain(since, cell) * amplification(channel))
}
