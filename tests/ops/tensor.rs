//! Strided tensors of random numbers, on the host and on a device.

use gpulane::ops::Float;
use gpulane::{Buffer, NumberType, Result, Slice, SliceMut, Stream};
use proptest::prelude::{Rng, RngExt};

/// Half the distance from 1 to the next number.
pub fn epsilon<T: Float>() -> f64 {
    0.5f64.powi(match T::TYPE {
        NumberType::Bf16 => 8,
        NumberType::F16 => 11,
        NumberType::F32 => 24,
        _ => 53,
    })
}

/// Everything in its buffer but its own elements is NaN, so a stray read or write shows.
pub struct Tensor<T, const N: usize> {
    sizes: [usize; N],
    pub strides: [usize; N],
    start: usize,
    host: Vec<T>,
    buffer: Buffer<T>,
}

pub fn indices<const N: usize>(sizes: [usize; N]) -> impl Iterator<Item = [usize; N]> {
    let index = move |at: usize| {
        std::array::from_fn(|axis| at / sizes[axis + 1..].iter().product::<usize>() % sizes[axis])
    };
    (0..sizes.iter().product()).map(index)
}

impl<T: Float, const N: usize> Tensor<T, N> {
    /// Its axes nest in `order`, from the slowest on. Its start and each stride but the last have
    /// `padding` more elements than they need.
    pub fn new(
        s: &Stream,
        random: &mut impl Rng,
        sizes: [usize; N],
        order: [usize; N],
        padding: usize,
    ) -> Result<Self> {
        let (mut strides, mut span) = ([0; N], 1);
        for axis in order.into_iter().rev() {
            strides[axis] = span;
            span = span * sizes[axis] + padding;
        }
        let host = vec![T::from_f64(f64::NAN); padding + span];
        let mut tensor = Self {
            sizes,
            strides,
            start: padding,
            buffer: s.empty(host.len())?,
            host,
        };
        for index in indices(sizes) {
            let place = tensor.place(index);
            tensor.host[place] = T::from_f64(random.random_range(-1.5..1.5));
        }
        s.write(&tensor.host, &mut tensor.buffer)?;
        Ok(tensor)
    }

    fn place(&self, index: [usize; N]) -> usize {
        index
            .iter()
            .zip(self.strides)
            .fold(self.start, |place, (at, stride)| place + at * stride)
    }

    /// The element as it was made, or as `assert_is` last saw it.
    pub fn at(&self, index: [usize; N]) -> f64 {
        self.host[self.place(index)].to_f64()
    }

    pub fn slice(&self) -> Slice<'_, T> {
        self.buffer.slice(self.start..).unwrap()
    }

    pub fn slice_mut(&mut self) -> SliceMut<'_, T> {
        self.buffer.slice_mut(self.start..).unwrap()
    }

    /// `expected` gives an element, and how far it may be off.
    #[track_caller]
    pub fn assert_is(
        &mut self,
        s: &Stream,
        what: &str,
        expected: impl Fn(&Self, [usize; N]) -> (f64, f64),
    ) -> Result<()> {
        let found = s.download(&self.buffer)?.wait()?;
        for index in indices(self.sizes) {
            let (found, (expected, tolerance)) =
                (found[self.place(index)].to_f64(), expected(self, index));
            assert!(
                (found - expected).abs() <= tolerance,
                "{what}: element {index:?} is {found}, not {expected}"
            );
        }
        let numbers = found.iter().filter(|it| !it.to_f64().is_nan()).count();
        assert_eq!(
            numbers,
            self.sizes.iter().product::<usize>(),
            "{what}: a gap was written"
        );
        self.host = found;
        Ok(())
    }
}
