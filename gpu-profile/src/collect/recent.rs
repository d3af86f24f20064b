//! Finds the ranges that a thread has opened lately, with no look at a table of strings.

use gpu_core::backend::RangeInfo;

const PLACES: usize = 256;

/// The longest name that fits in a [`Key`].
const SHORT: usize = 16;

/// A range's parent and name. Equal keys mean equal names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Key {
    /// The address and length of a constant, or else all the bytes of a short name.
    words: [u64; 2],
    /// The parent, and how to read the words. It is never zero.
    shape: u32,
}

impl Key {
    /// `None` for a long name that is no constant. A parent is below 2^24, as the tree is bounded.
    #[inline]
    pub fn new(parent: usize, info: &RangeInfo<'_>) -> Option<Self> {
        match info.constant {
            Some(name) => {
                let words = [name.as_ptr().addr() as u64, name.len() as u64];
                Some(Self::of(parent, SHORT + 1, words))
            }
            None => Self::of_bytes(parent, info.name.as_bytes()),
        }
    }

    /// Two reads that overlap cover every byte.
    #[inline]
    fn of_bytes(parent: usize, name: &[u8]) -> Option<Self> {
        let words = match name.len() {
            0 => [0; 2],
            1..4 => [
                u64::from(name[0]) << 8 | u64::from(name[name.len() / 2]),
                u64::from(*name.last()?),
            ],
            4..8 => {
                [*name.first_chunk()?, *name.last_chunk()?].map(|it| u32::from_le_bytes(it).into())
            }
            8..=SHORT => [*name.first_chunk()?, *name.last_chunk()?].map(u64::from_le_bytes),
            _ => return None,
        };
        Some(Self::of(parent, name.len(), words))
    }

    #[inline]
    fn of(parent: usize, form: usize, words: [u64; 2]) -> Self {
        let shape = (parent << 8 | (form + 1)) as u32;
        Self { words, shape }
    }

    #[inline]
    fn place(&self) -> usize {
        let mixed = self.words[0] ^ self.words[1].rotate_left(21) ^ u64::from(self.shape) << 40;
        (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - PLACES.ilog2())) as usize
    }
}

/// One range at each place. Keys that collide only cost a look in the table.
pub(super) struct Recent(Vec<(Key, u32)>);

impl Recent {
    pub const EMPTY: Self = Self(Vec::new());

    #[inline]
    pub fn get(&self, key: Key) -> Option<usize> {
        let &(known, range) = self.0.get(key.place())?;
        // Word by word, since the key is in registers.
        let differences = (known.words[0] ^ key.words[0])
            | (known.words[1] ^ key.words[1])
            | u64::from(known.shape ^ key.shape);
        (differences == 0).then_some(range as usize)
    }

    pub fn insert(&mut self, key: Key, range: usize) {
        self.0.resize(PLACES, Default::default());
        self.0[key.place()] = (key, range as u32);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_differ_in_one_byte_their_length_or_their_parent_have_different_keys() {
        let mut keys = vec![Key::default()];
        for (parent, length) in (0..2).flat_map(|it| (0..=SHORT).map(move |length| (it, length))) {
            for changed in 0..=length {
                let name = Vec::from_iter((0..length).map(|at| u8::from(at == changed)));
                let key = Key::of_bytes(parent, &name).unwrap();
                assert!(!keys.contains(&key), "{name:?}");
                keys.push(key);
            }
        }
        assert_eq!(Key::of_bytes(0, &[0; SHORT + 1]), None);
    }
}
