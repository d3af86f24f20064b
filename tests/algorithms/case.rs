//! Random inputs: numbers of each type, lengths around the sizes of tiles, segments and counts.

use std::cmp::Ordering;
use std::fmt::Debug;
use std::ops::Range;

use gpulane::ops::{Element, Items};
use gpulane::{
    Buffer, Capability, DeviceKind, Result, Slice, SliceMut, Stream, WgslFeature, bf16, bytemuck,
    f16,
};
use proptest::prelude::{Rng, RngExt};
use proptest::test_runner::TestRng;

/// What the references need of a number.
pub trait Sample: Element + Debug + PartialEq {
    const NEEDS: &[WgslFeature];
    /// The least and the greatest number.
    const ENDS: [Self; 2];

    fn of(number: i32) -> Self;
    fn widen(self) -> Self::Wide;
    fn order(&self, other: &Self) -> Ordering;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

macro_rules! samples {
    ($($ty:ident: [$($needs:ident),*], $least:ident, $greatest:ident, $of:expr, $order:ident, $plus:path, $times:path;)*) => {$(
        impl Sample for $ty {
            const NEEDS: &[WgslFeature] = &[$(WgslFeature::$needs),*];
            const ENDS: [Self; 2] = [$ty::$least, $ty::$greatest];

            fn of(number: i32) -> Self { $of(number) }
            fn widen(self) -> Self::Wide { self.into() }
            fn order(&self, other: &Self) -> Ordering { self.$order(other) }
            fn plus(self, other: Self) -> Self { $plus(self, other) }
            fn times(self, other: Self) -> Self { $times(self, other) }
        }
    )*};
}

use std::ops::{Add, Mul};
samples! {
    u32: [], MIN, MAX, |n| n as u32, cmp, u32::wrapping_add, u32::wrapping_mul;
    i32: [], MIN, MAX, |n| n, cmp, i32::wrapping_add, i32::wrapping_mul;
    u64: [Int64], MIN, MAX, |n| n as u64, cmp, u64::wrapping_add, u64::wrapping_mul;
    i64: [Int64], MIN, MAX, i64::from, cmp, i64::wrapping_add, i64::wrapping_mul;
    f16: [F16, Int16], NEG_INFINITY, INFINITY, |n| f16::from_f32(n as f32), total_cmp, Add::add, Mul::mul;
    bf16: [Int16], NEG_INFINITY, INFINITY, |n| bf16::from_f32(n as f32), total_cmp, Add::add, Mul::mul;
    f32: [], NEG_INFINITY, INFINITY, |n| n as f32, total_cmp, Add::add, Mul::mul;
    f64: [F64, Int64], NEG_INFINITY, INFINITY, f64::from, total_cmp, Add::add, Mul::mul;
}

pub fn has<T: Sample>(s: &Stream) -> bool {
    T::NEEDS
        .iter()
        .all(|&it| s.device().supports(Capability::WgslFeature(it)))
}

/// Several tiles anywhere, and on a GPU more than run at once.
pub fn long(s: &Stream) -> usize {
    match s.device().info().kind {
        DeviceKind::Gpu => 7_000_003,
        DeviceKind::Software => 100_003,
        _ if s.device().info().limits.shared_bytes <= 16 << 10 => 7001,
        _ => 12_007,
    }
}

/// Any bits, NaNs among them. Some come many times.
pub fn any<T: Sample>(random: &mut TestRng, len: usize) -> Vec<T> {
    let mut all = vec![T::of(0); len];
    random.fill_bytes(bytemuck::cast_slice_mut(&mut all));
    let common = [
        T::of(0),
        T::of(0).times(T::of(-1)),
        T::of(1),
        T::of(-1),
        T::ENDS[0],
        T::ENDS[1],
    ];
    for at in (0..len).step_by(3) {
        all[at] = common[random.random_range(0..common.len())];
    }
    all
}

/// Whole numbers, so that sums of floats are exact in any order.
pub fn small<T: Sample>(random: &mut TestRng, len: usize) -> Vec<T> {
    Vec::from_iter((0..len).map(|_| T::of(random.random_range(-50..=50))))
}

/// Numbers on a device, in a slice that starts at an odd element and has a guard at each end.
pub struct Guarded<T>(Buffer<T>, [T; 1]);

impl<T: bytemuck::Pod> Guarded<T> {
    pub fn new(s: &Stream, numbers: &[T]) -> Result<Self> {
        let mut guard = [T::zeroed()];
        bytemuck::cast_slice_mut::<T, u8>(&mut guard).fill(0x55);
        Ok(Self(s.upload(&[&guard, numbers, &guard].concat())?, guard))
    }

    pub fn get(&self) -> Slice<'_, T> {
        self.0.slice(1..self.0.len() - 1).unwrap()
    }

    pub fn get_mut(&mut self) -> SliceMut<'_, T> {
        let len = self.0.len();
        self.0.slice_mut(1..len - 1).unwrap()
    }

    /// Compares bits.
    #[track_caller]
    pub fn expect(&self, s: &Stream, expected: &[T], what: impl Debug) -> Result<()>
    where
        T: Debug,
    {
        let (found, expected) = (
            s.download(&self.0)?.wait()?,
            [&self.1, expected, &self.1].concat(),
        );
        let differs =
            |&at: &usize| bytemuck::bytes_of(&found[at]) != bytemuck::bytes_of(&expected[at]);
        assert_eq!(found.len(), expected.len());
        if let Some(at) = (0..found.len()).find(differs) {
            let (ty, found, expected) = (std::any::type_name::<T>(), found[at], expected[at]);
            panic!(
                "{what:?}: the {ty} at {} is {found:?}, not {expected:?}",
                at as isize - 1
            );
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    Whole,
    Rows,
    Offsets,
}

/// The extent of an input.
pub struct Case {
    pub len: usize,
    /// How many items count.
    pub counted: usize,
    cut: Cut,
    offsets: Vec<usize>,
    on_device: (Option<Buffer<u32>>, Buffer<u32>),
}

impl Case {
    /// No items, one, a few, and many.
    pub fn each(s: &Stream, random: &mut TestRng, cut: Cut, counted: bool) -> Result<Vec<Self>> {
        let lens = [0, 1, random.random_range(2..700), long(s)];
        let mut cases = Vec::from_iter(lens.map(|len| Self::new(s, random, len, cut, counted)));
        if counted {
            // A count that is zero, and one past the end.
            cases.extend([0, u32::MAX].map(|count| {
                let mut case = Self::new(s, random, 300, cut, false)?;
                (case.counted, case.on_device.0) =
                    (case.len.min(count as usize), Some(s.upload(&[count])?));
                Ok(case)
            }));
        }
        cases.into_iter().collect()
    }

    pub fn new(
        s: &Stream,
        random: &mut TestRng,
        mut len: usize,
        cut: Cut,
        counted: bool,
    ) -> Result<Self> {
        // Lengths of every size, from none to several tiles.
        let mut any_length = |most: usize| {
            random.random_range(0..=most) >> random.random_range(0..=most.max(1).ilog2())
        };
        let offsets = match cut {
            Cut::Whole => vec![0, len],
            Cut::Rows => {
                let width = any_length(len / 2).max(1);
                len -= len % width;
                Vec::from_iter((0..=len).step_by(width))
            }
            Cut::Offsets => {
                let mut offsets = vec![any_length(len / 8)];
                while let Some(next) =
                    Some(offsets[offsets.len() - 1] + any_length(len.min(20_000) / 2 + 2))
                        .filter(|&it| it <= len)
                {
                    // Long runs of empty and short segments.
                    offsets
                        .extend((0..any_length(40).max(1)).map(|more| (next + more / 3).min(len)));
                }
                offsets
            }
        };
        let count = counted.then(|| random.random_range(len * 3 / 4..=len));
        let words = Vec::from_iter(offsets.iter().map(|&it| it as u32));
        Ok(Self {
            len,
            counted: count.unwrap_or(len),
            cut,
            offsets,
            on_device: (
                count.map(|count| s.upload(&[count as u32])).transpose()?,
                s.upload(&words)?,
            ),
        })
    }

    pub fn of<S>(&self, all: S) -> Items<'_, S> {
        let items = match self.cut {
            Cut::Whole => Items::new(all),
            Cut::Rows => Items::new(all).rows(self.offsets.get(1).copied().unwrap_or(1)),
            Cut::Offsets => Items::new(all).segments(&self.on_device.1),
        };
        match &self.on_device.0 {
            Some(count) => items.first(count),
            None => items,
        }
    }

    fn between(&self, offsets: &[usize]) -> Vec<Range<usize>> {
        Vec::from_iter(
            offsets
                .windows(2)
                .map(|it| it[0].min(self.counted)..it[1].min(self.counted)),
        )
    }

    pub fn segments(&self) -> Vec<Range<usize>> {
        self.between(&self.offsets)
    }

    /// The segments, and the items before and after them.
    pub fn pieces(&self) -> Vec<Range<usize>> {
        self.between(&[&[0], &self.offsets[..], &[self.len]].concat())
    }
}

impl Debug for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} of {} items, {:?} in {}",
            self.counted,
            self.len,
            self.cut,
            self.offsets.len() - 1
        )
    }
}
