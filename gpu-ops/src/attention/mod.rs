//! Fused attention: its API, and the choice of kernels.

mod check;
mod heads;
mod native;
mod portable;
mod problem;

use check::{Call, D_OUT, DQ, OUT, View};
use gpu_core::{Result, Slice, SliceMut, Stream};
pub use heads::{Gradients, Heads, HeadsMut};
use problem::Backward;

use crate::{Float, Input, Output};

/// `out = softmax(q × kᵀ / √size) × v` for each head, with no mask. [`Attention`] has the general form
/// and the backward pass.
///
/// # Errors
///
/// As for [`Attention::run`].
#[track_caller]
pub fn attention<T: Float<Sum = f32>>(
    stream: &Stream,
    qkv: [Heads<impl Input<T>>; 3],
    out: HeadsMut<impl Output<T>>,
) -> Result<()> {
    Attention::new().run(stream, qkv, out)
}

/// Scaled dot-product attention in `f16`, `bf16` or `f32`. The scores never reach memory.
///
/// The keys and values have one shape. They may have another number of tokens than the queries, and
/// fewer heads, each of which then serves a group of neighbouring heads of the queries. A query that
/// sees no key gives zeros.
///
/// On CUDA from compute capability 8.0, `f16` and `bf16` heads of up to 128 elements run on tensor
/// cores. All else runs in WGSL.
///
/// ```
/// # use gpu_core::AsSliceMut;
/// # use gpu_ops::{Attention, Gradients, Heads, HeadsMut};
/// # let stream = gpu_mock::Mock::builder().build().device(0)?.stream("main")?;
/// let shape = [1, 2, 1, 1];                                     // batch, tokens, heads, size
/// let qkv = stream.upload(&[0.0f32, 5.0, 10.0, 0.0, 6.0, 20.0])?;
/// let (causal, heads) = (Attention::new().causal(true), Heads::packed(&qkv, shape));
/// let (mut y, mut log_sums) = (stream.empty::<f32>(2)?, stream.empty::<f32>(2)?);
/// causal.forward(&stream, heads, HeadsMut::new(&mut y, shape), &mut log_sums)?;
/// assert_eq!(stream.download(&y)?.wait()?, [10.0, 15.0]);
///
/// let (dy, mut d_qkv) = (stream.upload(&[1.0f32; 2])?, stream.empty::<f32>(6)?);
/// let (y, dy) = (Heads::new(&y, shape), Heads::new(&dy, shape));
/// causal.backward(&stream, heads, y, &log_sums, dy, Gradients::Packed(d_qkv.as_slice_mut()))?;
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Attention {
    causal: bool,
    scale: Option<f32>,
}

fn view<T: Float>(heads: &Heads<impl Input<T>>) -> View<Slice<'_, T>> {
    (heads.data.as_slice(), heads.layout)
}

impl Attention {
    /// With no mask, and a scale of `1 / √size`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets a query see only the keys up to its own place. The last query is at the last key's place,
    /// so earlier keys may come from a cache.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Sets what the scores are multiplied by, which must be above zero.
    pub fn scale(self, scale: f32) -> Self {
        let scale = Some(scale);
        Self { scale, ..self }
    }

    /// Queues attention of the queries, keys and values in `qkv`. `out` has the queries' shape.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the shapes do not fit each other or their slices. `Unsupported` if the
    /// device lacks the element type, if a view spans about 2³² elements or more, or if all its heads
    /// together have more than 2³⁰ tokens.
    #[track_caller]
    pub fn run<T: Float<Sum = f32>>(
        self,
        stream: &Stream,
        qkv: [Heads<impl Input<T>>; 3],
        mut out: HeadsMut<impl Output<T>>,
    ) -> Result<()> {
        let out = (out.data.as_slice_mut(), out.layout);
        self.queue_forward(stream, qkv.each_ref().map(view), out, None)
    }

    /// Like [`run`](Self::run), and fills `log_sums` for the backward pass: the tensor
    /// `[batch, heads, tokens]` of each query's log-sum-exp.
    #[track_caller]
    pub fn forward<T: Float<Sum = f32>>(
        self,
        stream: &Stream,
        qkv: [Heads<impl Input<T>>; 3],
        mut out: HeadsMut<impl Output<T>>,
        mut log_sums: impl Output<f32>,
    ) -> Result<()> {
        let out = (out.data.as_slice_mut(), out.layout);
        self.queue_forward(
            stream,
            qkv.each_ref().map(view),
            out,
            Some(log_sums.as_slice_mut()),
        )
    }

    /// Queues the gradients of `qkv`, given that of `out`. `out` and `log_sums` are what
    /// [`forward`](Self::forward) wrote with the same settings.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run).
    #[track_caller]
    pub fn backward<T: Float<Sum = f32>>(
        self,
        stream: &Stream,
        qkv: [Heads<impl Input<T>>; 3],
        out: Heads<impl Input<T>>,
        log_sums: impl Input<f32>,
        d_out: Heads<impl Input<T>>,
        gradients: Gradients<'_, T>,
    ) -> Result<()> {
        let (qkv, outs) = (qkv.each_ref().map(view), [view(&out), view(&d_out)]);
        self.queue_backward(stream, qkv, outs, log_sums.as_slice(), gradients)
    }

    #[track_caller]
    fn queue_forward<T: Float<Sum = f32>>(
        self,
        stream: &Stream,
        qkv: [View<Slice<'_, T>>; 3],
        (out, layout): View<SliceMut<'_, T>>,
        log_sums: Option<SliceMut<'_, f32>>,
    ) -> Result<()> {
        let mut call = Call::new(self.causal, self.scale, stream.device(), qkv)?;
        let span = call.result(OUT, layout, out.len(), out.device())?;
        let mut unwanted;
        let log_sums = match log_sums {
            Some(log_sums) => call
                .log_sums(log_sums.len(), log_sums.device())
                .map(|()| log_sums)?,
            None => {
                unwanted = stream.empty(0)?;
                unwanted.slice_mut(..)?
            }
        };
        let (inputs, out) = (call.inputs, out.into_part(..span)?);
        let _declared = inputs.problem.workload::<T>(2, [2, 2]).enter();
        match native::takes(stream.device(), &inputs) {
            true => native::forward(stream, inputs, out, log_sums),
            false => portable::forward(stream, inputs, out, log_sums),
        }
    }

    #[track_caller]
    fn queue_backward<T: Float<Sum = f32>>(
        self,
        stream: &Stream,
        qkv: [View<Slice<'_, T>>; 3],
        [out, d_out]: [View<Slice<'_, T>>; 2],
        log_sums: Slice<'_, f32>,
        gradients: Gradients<'_, T>,
    ) -> Result<()> {
        let mut call = Call::new(self.causal, self.scale, stream.device(), qkv)?;
        let (out, d_out) = (call.input(OUT, out)?, call.input(D_OUT, d_out)?);
        call.log_sums(log_sums.len(), log_sums.device())?;
        let gradients = match gradients {
            Gradients::Packed(all) => {
                let layouts = heads::packed(call.shapes[0], call.shapes[1][2]);
                let spans = (DQ..)
                    .zip(layouts)
                    .map(|(at, layout)| call.result(at, layout, all.len(), all.device()));
                let span = spans.reduce(Result::and).transpose()?.unwrap_or_default();
                vec![all.into_part(..span)?]
            }
            Gradients::Separate(views) => {
                Result::from_iter((DQ..).zip(views).map(|(at, view)| {
                    let span = call.result(at, view.layout, view.data.len(), view.data.device())?;
                    view.data.into_part(..span)
                }))?
            }
        };
        let backward = Backward {
            inputs: call.inputs,
            out,
            d_out,
            log_sums,
            gradients,
        };
        match native::takes(stream.device(), &backward.inputs) {
            true => native::backward(stream, backward),
            false => portable::backward(stream, backward),
        }
    }
}
