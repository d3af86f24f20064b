//! The passes of a radix sort over arrays of words.

use std::fmt::Write;

use bytemuck::Pod;
use gpu_core::{AsSlice, AsSliceMut, Buffer, NumberType, Result, SliceMut, Stream};

use crate::algorithms::element::{Element, Kind};
use crate::algorithms::launch::{Launch, RESIDENT, THREADS, groups, is_resident, run_length};
use crate::algorithms::operator::Monoid;
use crate::algorithms::sequence::Shape;
use crate::layout::misfit;

/// The words before the states in a sort's tables.
const TOTALS: usize = 5 * 256;

/// Items that a sort moves back and forth between their own memory and a spare copy.
pub struct Array<'a> {
    own: SliceMut<'a, u8>,
    spare: Buffer<u8>,
    word_bytes: usize,
    words: usize,
}

impl<'a> Array<'a> {
    pub fn new<T: Pod>(stream: &Stream, mut items: SliceMut<'a, T>) -> Result<Self> {
        let size = size_of::<T>();
        let word_bytes = if size.is_multiple_of(4) { 4 } else { 2 };
        let aligned = match word_bytes {
            4 => items.as_slice_mut().cast::<u32>().is_ok(),
            _ => items.as_slice_mut().cast::<u16>().is_ok(),
        };
        if !size.is_multiple_of(2) || !aligned {
            let call = format!("sort values of `{}`", std::any::type_name::<T>());
            return Err(misfit(
                call,
                "they are not whole words of 16 or 32 bits; sort their indices instead",
            ));
        }
        Ok(Self {
            spare: stream.empty(items.len() * size)?,
            own: items.cast()?,
            word_bytes,
            words: size / word_bytes,
        })
    }

    /// Declares `source_AT`, and for a launch that moves the items `target_AT`. Even passes read their own memory.
    fn bind<'b>(
        &'b mut self,
        launch: &mut Launch<'b>,
        at: usize,
        pass: usize,
        moves: bool,
    ) -> Result<()> {
        let (source, target) = match pass % 2 {
            0 => (self.own.as_slice(), self.spare.as_slice_mut()),
            _ => (self.spare.as_slice(), self.own.as_slice_mut()),
        };
        launch.bytes += source.len() * (1 + usize::from(moves));
        let (word, words) = (8 * self.word_bytes, self.words);
        let ty = format!("array<array<u{word}, {words}>>");
        let names = [format!("source_{at}"), format!("target_{at}")];
        if self.word_bytes == 2 {
            launch.enable(NumberType::U16);
            launch.read(&names[0], &ty, source.cast::<u16>()?);
        } else {
            launch.read(&names[0], &ty, source.cast::<u32>()?);
        }
        match self.word_bytes {
            _ if !moves => {}
            2 => launch.write(&names[1], &ty, target.cast::<u16>()?),
            _ => launch.write(&names[1], &ty, target.cast::<u32>()?),
        }
        Ok(())
    }
}

/// How the bytes of a key order it.
#[derive(Clone, Copy)]
pub struct Digits {
    /// An even number, so that the items end in their own memory.
    passes: usize,
    /// The bits to flip in a positive and in a negative key, so that it sorts as an unsigned integer.
    flips: [u64; 2],
}

impl Digits {
    pub fn of<K: Element>(descending: bool) -> Self {
        let sign = 1u64 << (8 * size_of::<K>() - 1);
        let flips = match K::KIND {
            Kind::Unsigned => [0, 0],
            Kind::Signed => [sign, sign],
            Kind::Float(_) => [sign, !0],
        };
        let flips = flips.map(|bits| if descending { !bits } else { bits });
        Self {
            passes: size_of::<K>(),
            flips,
        }
    }

    /// For `u32` keys of at most `greatest`.
    pub fn up_to(greatest: usize) -> Self {
        Self {
            passes: if greatest < 1 << 16 { 2 } else { 4 },
            ..Self::of::<u32>(false)
        }
    }

    /// Declares `digit(i)` of the first array, for one pass.
    fn declare(&self, launch: &mut Launch<'_>, pass: usize, word_bytes: usize, words: usize) {
        let (sign, is_float) = (1u32 << (8 * word_bytes - 1), self.flips[0] != self.flips[1]);
        launch.declare(format_args!(
            "const KEY_WORDS = {words}u; const WORD_BYTES = {word_bytes}u; const SIGN = {sign}u; const FLOAT_KEYS = {is_float};"
        ));
        let (word, shift) = (pass / word_bytes, 8 * (pass % word_bytes));
        let in_word = |bits: u64| (bits >> (8 * word_bytes * word)) as u32 & (sign | (sign - 1));
        let [positive, negative] = self.flips.map(in_word);
        launch.value(
            "digit_at",
            "vec4u",
            [word as u32, shift as u32, positive, negative],
        );
    }
}

/// The tiling of a sort.
pub struct Radix<'a> {
    stream: &'a Stream,
    shape: Shape<'a>,
    /// The threads of `sort_scatter`, and the items of each.
    threads: usize,
    run: usize,
    tiles: usize,
}

impl<'a> Radix<'a> {
    pub fn new(stream: &'a Stream, shape: Shape<'a>, arrays: usize) -> Self {
        // Long tiles make long runs of stores, but there must be enough of them to go round. On CUDA,
        // which always has room for a large workgroup, longer runs would not be unrolled.
        let (device, limits) = (stream.device(), &stream.device().info().limits);
        let is_long = shape.len > 1 << 22 && shape.count.is_none();
        let may_be_large = limits.shared_bytes >= 64 << 10 && limits.group_threads >= 512;
        let (threads, run) = match (is_long, arrays, may_be_large) {
            (true, 1 | 2, false) => (THREADS, 35),
            (true, 1, true) => (THREADS, 31),
            (true, 2, true) => (512, 21),
            (true, _, true) => (512, 15),
            _ => (THREADS, 15),
        };
        // The workgroup memory of `sort_scatter`, beside its tile.
        let other_bytes = 4 * (11 * threads + 336);
        let run = run_length(device, run, 4 * threads / THREADS, other_bytes);
        let tiles = shape.len.div_ceil(threads * run);
        Self {
            stream,
            shape,
            threads,
            run,
            tiles,
        }
    }

    fn start<'b>(&self, entry: &'static str, tables: &'b mut Buffer<u32>) -> Launch<'b>
    where
        'a: 'b,
    {
        let (mut launch, run) = (Launch::new(entry, self.shape), self.run);
        launch.include([wgsl!("digit")]);
        launch.declare(format_args!(
            "const RUN = {run}u; const TILE = {}u;",
            self.threads * run
        ));
        launch.write("tables", "array<atomic<u32>>", tables.as_slice_mut());
        launch
    }

    /// Sorts all of `arrays` by the first.
    #[track_caller]
    pub fn sort(&self, arrays: &mut [Array<'_>], digits: Digits) -> Result<()> {
        let stream = self.stream;
        let mut tables = stream.empty(TOTALS + 2 * 256 * self.tiles)?;
        for pass in 0..digits.passes {
            let keys = &mut arrays[0];
            if self.tiles > 1 && pass % keys.word_bytes == 0 {
                stream.fill(tables.slice_mut(..TOTALS)?, 0)?;
                let mut launch = self.start("sort_count", &mut tables);
                launch.include([wgsl!("sort_count")]);
                digits.declare(&mut launch, pass, keys.word_bytes, keys.words);
                keys.bind(&mut launch, 0, pass, false)?;
                launch.run(stream, self.tiles.min(2 * RESIDENT))?;
            }
            self.scatter(
                self.start("sort_scatter", &mut tables),
                arrays,
                digits,
                pass,
            )?;
        }
        Ok(())
    }

    #[track_caller]
    fn scatter<'b>(
        &self,
        mut launch: Launch<'b>,
        arrays: &'b mut [Array<'_>],
        digits: Digits,
        pass: usize,
    ) -> Result<()> {
        launch.include([wgsl!("sort_look_back"), wgsl!("sort_scatter")]);
        launch.threads(self.threads);
        Monoid::<u32>::sum().declare(&mut launch, false);
        digits.declare(&mut launch, pass, arrays[0].word_bytes, arrays[0].words);

        let resident = self.tiles > 1 && is_resident(self.stream.device(), self.shape);
        let keys_alone = arrays.len() == 1 && arrays[0].words == 1;
        let [mut loads, mut stores, mut carries] = [const { String::new() }; 3];
        for (at, array) in arrays.iter_mut().enumerate() {
            let (bits, words) = (8 * array.word_bytes, array.words);
            let _ = write!(
                loads,
                "if which == {at} {{ return u32(source_{at}[i][word]); }} "
            );
            let _ = write!(
                stores,
                "if which == {at} {{ target_{at}[i][word] = u{bits}(x); }} "
            );
            let _ = write!(
                carries,
                "for (var word = 0u; word < {words}; word++) {{ carry(first, {at}, word, word + 1 == {words}); }} "
            );
            array.bind(&mut launch, at, pass, true)?;
        }
        launch.declare(format_args!(
            "const KEYS_ALONE = {keys_alone}; const RESIDENT = {resident};\n\
             fn load_word(which: u32, i: u32, word: u32) -> u32 {{ {loads}return 0; }}\n\
             fn store_word(which: u32, i: u32, word: u32, x: u32) {{ {stores}}}\n\
             fn carry_all(first: u32) {{ {carries}}}"
        ));
        launch.run(
            self.stream,
            groups(self.stream.device(), self.shape, self.tiles),
        )
    }
}

#[cfg(test)]
mod tests {
    use gpu_mock::Mock;

    use super::*;

    /// The tickets start at the last tile, so its workgroup finds that no other has run.
    #[test]
    fn a_workgroup_that_is_left_alone_counts_the_other_tiles() -> Result<()> {
        const TILES: usize = 11;
        let mock = Mock::builder()
            .limits(|limits| limits.shared_bytes = 15 << 10)
            .build();
        let (s, len) = (&mock.device(0)?.stream("main")?, TILES * THREADS);
        let keys = Vec::from_iter((0..len as u32).map(|i| i << 8 | (i * i % 251)));
        let mut totals = vec![0; TOTALS + 2 * 256 * TILES];
        keys.iter().for_each(|key| totals[*key as usize % 256] += 1);
        totals[4 * 256] = TILES as u32 - 1;

        let (radix, mut own) = (Radix::new(s, Shape::whole(len)?, 1), s.upload(&keys)?);
        assert_eq!(radix.tiles, TILES);
        let mut arrays = [Array::new(s, own.as_slice_mut())?];
        s.fill(&mut arrays[0].spare, 0)?;
        let mut tables = s.upload(&totals)?;
        let launch = radix.start("sort_scatter", &mut tables);
        radix.scatter(launch, &mut arrays, Digits::of::<u32>(false), 0)?;

        let mut expected = keys.clone();
        expected.sort_by_key(|key| key % 256);
        expected
            .iter_mut()
            .for_each(|key| *key *= u32::from(*key >= keys[len - THREADS]));
        let moved = s.download(arrays[0].spare.as_slice().cast::<u32>()?)?;
        assert_eq!(moved.wait()?, expected);
        Ok(())
    }
}
