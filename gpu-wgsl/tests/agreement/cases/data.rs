//! Seeded contents for any binding, and their comparison, both driven by reflection.

use gpu_wgsl::{Layout, Scalar};
use half::{bf16, f16};

/// SplitMix64, so that a seed means the same program for ever.
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }
}

/// Each scalar's element of the runtime-sized array, offset and type.
fn scalars(layout: &Layout, bytes: usize) -> impl Iterator<Item = (usize, usize, Scalar)> {
    let fixed = layout
        .scalars()
        .map(|(offset, scalar)| (0, offset as usize, scalar));
    let length = layout.array_length(bytes as u64).unwrap();
    fixed.chain(layout.runtime_array().into_iter().flat_map(move |array| {
        (0..length).flat_map(move |index| {
            let start = array.offset() + index * array.stride();
            array
                .element()
                .scalars()
                .map(move |(offset, scalar)| (index as usize, (start + offset) as usize, scalar))
        })
    }))
}

/// Integers are often at an edge. Floats are sixteenths within ±4, exact in every type.
pub fn fill(layout: &Layout, length: usize, seed: u64) -> Vec<u8> {
    let size = layout.size() as usize
        + layout
            .runtime_array()
            .map_or(0, |array| array.stride() as usize * length);
    let (mut bytes, mut random) = (vec![0xA5; size], Random(seed));
    for (_, offset, scalar) in scalars(layout, size) {
        let float = (random.below(129) as f64 - 64.0) / 16.0;
        let float = if random.below(4) == 0 {
            (float * 2.0).round() / 2.0 + 0.0
        } else {
            float
        };
        let top = 1u64 << (8 * scalar.size() - 1);
        let bits = match scalar {
            Scalar::Bf16 => bf16::from_f64(float).to_bits().into(),
            Scalar::F16 => f16::from_f64(float).to_bits().into(),
            Scalar::F32 => (float as f32).to_bits().into(),
            Scalar::F64 => float.to_bits(),
            _ => match random.below(4) {
                0 | 1 => random.pick(&[0, 0, 1, !0, !0, top, top, top - 1, 31, 32, 33, 64]),
                2 => random.next() % 40,
                _ => random.next(),
            },
        };
        bytes[offset..][..scalar.size() as usize]
            .copy_from_slice(&bits.to_le_bytes()[..scalar.size() as usize]);
    }
    bytes
}

/// Where two copies of a binding differ. Integers and padding must be the same to the bit.
pub fn differences(
    layout: &Layout,
    expected: &[u8],
    actual: &[u8],
    tolerance: f64,
) -> Vec<(usize, String)> {
    let mut differences = Vec::new();
    let mut padding = actual.to_vec();
    for (element, offset, scalar) in scalars(layout, expected.len()) {
        let range = offset..offset + scalar.size() as usize;
        padding[range.clone()].copy_from_slice(&expected[range.clone()]);
        let bits = [expected, actual].map(|bytes| {
            bytes[range.clone()]
                .iter()
                .rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
        });
        let floats = match scalar {
            Scalar::F16 => Some(bits.map(|bits| f16::from_bits(bits as u16).to_f64())),
            Scalar::F32 => Some(bits.map(|bits| f32::from_bits(bits as u32).into())),
            Scalar::F64 => Some(bits.map(f64::from_bits)),
            _ => None,
        };
        let text = match floats {
            Some([expected, actual])
                if (expected - actual).abs() <= tolerance * expected.abs().max(1.0) =>
            {
                continue;
            }
            Some([expected, actual]) => format!("{actual}, but the interpreter has {expected}"),
            None if bits[0] == bits[1] => continue,
            None => format!("{:#x}, but the interpreter has {:#x}", bits[1], bits[0]),
        };
        differences.push((element, format!("byte {offset}: {text}")));
    }
    let changed = padding
        .iter()
        .zip(expected)
        .position(|(actual, expected)| actual != expected);
    differences.extend(changed.map(|offset| (0, format!("byte {offset}: padding was written"))));
    differences
}
