//! Random numbers from a counter.

use std::fmt;

use gpu_core::{AsSlice, Capability, DeviceMemory, Result, SliceMut, Stream, WgslFeature};

use super::element::{Element, Kind};
use super::launch::{Launch, THREADS};
use super::sequence::Shape;
use crate::layout::check_single;
use crate::{Float, Input, Output};

/// Random numbers from Philox4x32-10. The same seed gives the same bits on every backend.
///
/// The key is the seed. Each block of 128 bits has a counter of four words: the block's index, the
/// [`replay`](Self::replay), and the two halves of the [`draw`](Self::draw).
///
/// ```
/// # use gpu_ops::Philox;
/// # let stream = gpu_mock::Mock::builder().build().device(0)?.stream("main")?;
/// let (mut weights, mut random) = (stream.empty::<f32>(1000)?, Philox::new(42));
/// random.normal(&stream, &mut weights)?;
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[must_use]
pub struct Philox<'a> {
    seed: u64,
    draw: u64,
    replay: Option<Box<dyn AsSlice<Element = u32, Memory = DeviceMemory> + Send + 'a>>,
}

impl<'a> Philox<'a> {
    /// WGSL for kernels of your own, with `fn philox(counter: vec4u, key: vec2u) -> vec4u`.
    pub const WGSL: &'static str = concat!(
        include_str!("wgsl/philox.wgsl"),
        include_str!("wgsl/high_product.wgsl")
    );

    /// A generator at its first draw.
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            draw: 0,
            replay: None,
        }
    }

    /// Goes on from the call with this number, as after a checkpoint. Each call is one draw.
    pub fn draw(self, draw: u64) -> Self {
        Self { draw, ..self }
    }

    /// The number of the next call.
    pub fn next_draw(&self) -> u64 {
        self.draw
    }

    /// Also counts by the one number in `replay` when the work runs. A graph draws the same numbers
    /// each time, unless it changes such a number.
    pub fn replay(mut self, replay: impl Input<u32> + Send + 'a) -> Self {
        self.replay = Some(Box::new(replay));
        self
    }

    /// Floats from 0 up to but not 1, or integers of all values.
    #[track_caller]
    pub fn uniform<T: Element>(
        &mut self,
        stream: &Stream,
        mut numbers: impl Output<T>,
    ) -> Result<()> {
        let file = match T::KIND {
            Kind::Float(_) => wgsl!("uniform"),
            _ => wgsl!("bits"),
        };
        self.fill(
            stream,
            numbers.as_slice_mut(),
            file,
            16 / size_of::<T::Wide>(),
        )
    }

    /// Normal numbers with a mean of 0 and a variance of 1. They are multiples of 2⁻²⁷, within ±6.7.
    #[track_caller]
    pub fn normal<T: Element + Float>(
        &mut self,
        stream: &Stream,
        mut numbers: impl Output<T>,
    ) -> Result<()> {
        self.fill(stream, numbers.as_slice_mut(), wgsl!("normal"), 4)
    }

    #[track_caller]
    fn fill<T: Element>(
        &mut self,
        stream: &Stream,
        numbers: SliceMut<'_, T>,
        distribution: (&'static str, &'static str),
        block: usize,
    ) -> Result<()> {
        let shape = Shape::whole(numbers.len())?;
        let mut launch = Launch::new("random", shape);
        launch.include([wgsl!("random"), wgsl!("philox"), distribution]);
        launch.compute_in::<T::Wide>();
        launch.declare(format_args!("const BLOCK = {block}u;"));
        if let Kind::Float(digits) = T::KIND {
            launch.declare(format_args!("const DIGITS = {digits}u;"));
        }
        match stream
            .device()
            .supports(Capability::WgslFeature(WgslFeature::Int64))
        {
            true => launch.declare(
                "fn high_product(a: u32, b: u32) -> u32 { return u32((u64(a) * u64(b)) >> 32); }",
            ),
            false => launch.include([wgsl!("high_product")]),
        }
        match self.replay.as_deref().map(AsSlice::as_slice) {
            Some(replay) => {
                check_single("draw random numbers", "replay", replay.len())?;
                launch.read("replay", "u32", replay);
            }
            None => launch.declare("const replay = 0u;"),
        }
        let state = [self.seed, self.seed >> 32, self.draw, self.draw >> 32];
        launch.value("state", "vec4u", state.map(|word| word as u32));
        launch.results(numbers);
        launch.run(stream, shape.len.div_ceil(THREADS * block))?;
        self.draw = self.draw.wrapping_add(1);
        Ok(())
    }
}

impl fmt::Debug for Philox<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Philox(seed {}, draw {})", self.seed, self.draw)
    }
}
