//! GPT-2 on a device, with its cache of keys and values.

use gpulane::ops::{self, Element, Factor, Items, Map, Matmul, Matrix, MatrixMut, Philox};
use gpulane::{Buffer, Grid, Kernel, NumberType, Result, Slice, Source, Stream, range};

use crate::batch::{DRAWN, Draw, NO_PAGE, PAGE, Row};
use crate::checkpoint::{Checkpoint, Config};

/// The type of the weights and the cache: `f16`, `bf16` or `f32`. The residual stream is always `f32`.
pub trait Real: Element<Wide = f32> + Factor<Self> + Factor<f32> {}
impl<T: Element<Wide = f32> + Factor<T> + Factor<f32>> Real for T {}

/// A matrix with a row for each input, and a bias of the outputs' type.
struct Linear<T, U> {
    weights: Buffer<T>,
    bias: Buffer<U>,
}

/// A scale and a shift.
type Norm = [Buffer<f32>; 2];

struct Layer<T> {
    norms: [Norm; 2],
    qkv: Linear<T, T>,
    mix: Linear<T, f32>,
    up: Linear<T, T>,
    down: Linear<T, f32>,
    cache: Buffer<T>,
}

struct Kernels {
    embed: Kernel,
    normalise: Kernel,
    append: Kernel,
    attend: Kernel,
}

pub struct Model<T> {
    config: Config,
    kernels: Kernels,
    /// With rows of zeros up to a count that suits tensor cores.
    tokens: Buffer<T>,
    positions: Buffer<f32>,
    layers: Vec<Layer<T>>,
    last_norm: Norm,
}

/// A step's batch on the device.
pub struct Inputs<'a> {
    pub rows: Slice<'a, Row>,
    pub pages: Slice<'a, u32>,
    /// Whether some text has several rows.
    pub has_prompt: bool,
    /// The rows whose next token is wanted, and how to draw it.
    pub picks: Slice<'a, u32>,
    pub draws: Slice<'a, Draw>,
}

impl Kernels {
    fn new<T: Real>(config: &Config) -> Result<Self> {
        let parts = (config.context / PAGE).clamp(1, 16);
        let conversions = match T::TYPE {
            NumberType::Bf16 => ["from_bf16x4", "to_bf16x4"],
            _ => ["vec4f", "Four"],
        };
        let [widen, narrow] = conversions;
        let conversions = format!(
            "fn widen(four: Four) -> vec4f {{ return {widen}(four); }}
             fn narrow(four: vec4f) -> Four {{ return {narrow}(four); }}"
        );
        let mut source = Source::new()
            .file(
                "examples/serve/src/kernels.wgsl",
                include_str!("kernels.wgsl"),
            )
            .file("conversions", conversions)
            .alias::<[T; 4]>("Four")
            .declare::<Row>()
            .constant("NO_PAGE", NO_PAGE)
            .constant("DRAWN", DRAWN)
            .constant("EPSILON", config.epsilon.unwrap_or(1e-5));
        let sizes = [
            ("WIDTH", config.width),
            ("HEADS", config.heads),
            ("PAGE", PAGE),
            ("PARTS", parts),
            ("THREADS", parts * PAGE),
        ];
        for (name, size) in sizes {
            source = source.constant(name, size as u32);
        }
        Ok(Self {
            embed: source.kernel("embed")?,
            normalise: source.kernel("normalise")?,
            append: source.kernel("append")?,
            attend: source.kernel("attend")?,
        })
    }
}

impl<T: Factor<U> + Element, U: Element + ops::Float> Linear<T, U> {
    fn load(
        s: &Stream,
        checkpoint: &Checkpoint,
        name: &str,
        [inputs, outputs]: [usize; 2],
    ) -> Result<Self> {
        Ok(Self {
            weights: load(s, checkpoint, &format!("{name}.weight"), &[inputs, outputs])?,
            bias: load(s, checkpoint, &format!("{name}.bias"), &[outputs])?,
        })
    }

    /// `y = x × weights + bias`, and what else `matmul` asks for.
    fn apply(
        &self,
        s: &Stream,
        x: &Buffer<T>,
        matmul: Matmul<'_, U>,
        y: &mut Buffer<U>,
    ) -> Result<()> {
        let (outputs, inputs) = (self.bias.len(), self.weights.len() / self.bias.len());
        let (rows, weights) = (
            x.len() / inputs,
            Matrix::new(&self.weights, inputs, outputs),
        );
        matmul.bias(&self.bias).run(
            s,
            Matrix::new(x, rows, inputs),
            weights,
            MatrixMut::new(y, rows, outputs),
        )
    }
}

fn load<T: Element>(
    s: &Stream,
    checkpoint: &Checkpoint,
    name: &str,
    shape: &[usize],
) -> Result<Buffer<T>> {
    let mut tensor = s.empty(shape.iter().product())?.named(name);
    checkpoint.load(s, name, shape, &mut tensor)?;
    Ok(tensor)
}

impl<T: Real> Model<T> {
    /// Loads the weights, and makes a cache of `pages` pages.
    pub fn new(s: &Stream, checkpoint: &Checkpoint, pages: usize) -> Result<Self> {
        range!("load");
        let config @ Config {
            width, vocabulary, ..
        } = &checkpoint.config;
        let (width, vocabulary) = (*width, *vocabulary);
        let norm = |name: &str| -> Result<Norm> {
            let [scale, shift] =
                ["weight", "bias"].map(|it| load(s, checkpoint, &format!("{name}.{it}"), &[width]));
            Ok([scale?, shift?])
        };
        let layer = |at| {
            let name = |part| format!("h.{at}.{part}");
            Ok(Layer {
                norms: [norm(&name("ln_1"))?, norm(&name("ln_2"))?],
                qkv: Linear::load(s, checkpoint, &name("attn.c_attn"), [width, 3 * width])?,
                mix: Linear::load(s, checkpoint, &name("attn.c_proj"), [width, width])?,
                up: Linear::load(s, checkpoint, &name("mlp.c_fc"), [width, 4 * width])?,
                down: Linear::load(s, checkpoint, &name("mlp.c_proj"), [4 * width, width])?,
                cache: s.zeros(pages * PAGE * 2 * width)?.named(&name("cache")),
            })
        };
        let mut tokens = s
            .zeros(vocabulary.next_multiple_of(64) * width)?
            .named("wte.weight");
        checkpoint.load(s, "wte.weight", &[vocabulary, width], &mut tokens)?;
        Ok(Self {
            config: config.clone(),
            kernels: Kernels::new::<T>(config)?,
            tokens,
            positions: load(s, checkpoint, "wpe.weight", &[config.context, width])?,
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            last_norm: norm("ln_f")?,
        })
    }

    /// Adds the rows to the cache, and draws the token after each of those that are picked.
    /// `drawn` has the last step's tokens, and gets this one's.
    pub fn step(&mut self, s: &Stream, inputs: Inputs<'_>, drawn: &mut Buffer<u32>) -> Result<()> {
        let Inputs {
            rows,
            pages,
            has_prompt,
            picks,
            draws,
        } = inputs;
        let (kernels, count, width) = (&self.kernels, rows.len(), self.config.width);
        let (fours, residual) = (Grid::threads_2d(width / 4, count), Matmul::new().beta(1.0));
        let normalised = |x: &Buffer<f32>, [scale, shift]: &Norm, picks: Option<Slice<'_, u32>>| {
            let count = picks.map_or(count, |picks| picks.len());
            let mut y = s.empty::<T>(count * width)?;
            s.launch(
                &kernels.normalise,
                Grid::groups([count as u32, 1, 1]),
                (picks, x, scale, shift, &mut y),
            )?;
            Ok::<_, gpulane::Error>(y)
        };

        let mut x = s.empty::<f32>(count * width)?;
        s.launch(
            &kernels.embed,
            fours,
            (rows, &self.tokens, &self.positions, &mut x, &*drawn),
        )?;
        for layer in &mut self.layers {
            {
                range!("attention");
                let (mut qkv, mut mixed) = (s.empty(3 * x.len())?, s.empty(x.len())?);
                layer.qkv.apply(
                    s,
                    &normalised(&x, &layer.norms[0], None)?,
                    Matmul::new(),
                    &mut qkv,
                )?;
                if has_prompt {
                    s.launch(&kernels.append, fours, (rows, &qkv, &mut layer.cache))?;
                }
                let heads = Grid::groups([self.config.heads as u32, count as u32, 1]);
                s.launch(
                    &kernels.attend,
                    heads,
                    (
                        rows,
                        pages,
                        &qkv,
                        &mut layer.cache,
                        &mut mixed,
                        u32::from(!has_prompt),
                    ),
                )?;
                layer.mix.apply(s, &mixed, residual, &mut x)?;
            }
            range!("feed forward");
            let mut hidden = s.empty(4 * x.len())?;
            layer.up.apply(
                s,
                &normalised(&x, &layer.norms[1], None)?,
                Matmul::new().gelu(true),
                &mut hidden,
            )?;
            layer.down.apply(s, &hidden, residual, &mut x)?;
        }

        range!("sample");
        let (last, padded) = (
            normalised(&x, &self.last_norm, Some(picks))?,
            self.tokens.len() / width,
        );
        let mut logits = s.empty::<f32>(picks.len() * padded)?;
        let (last, tokens) = (
            Matrix::new(&last, picks.len(), width),
            Matrix::new(&self.tokens, padded, width),
        );
        ops::matmul(
            s,
            last,
            tokens.t(),
            MatrixMut::new(&mut logits, picks.len(), padded),
        )?;
        let vocabulary = self.config.vocabulary;
        let score = format!(
            "select(-3e38, noisy(logit, i / {padded}, i % {padded}), i % {padded} < {vocabulary})"
        );
        let scores = Map::<f32>::new(&score)
            .each("logit", &logits)
            .array("draws", draws.cast::<u32>()?);
        let scores = scores
            .functions(Philox::WGSL)
            .functions(include_str!("sample.wgsl"));
        ops::argmax(
            s,
            Items::new(scores).rows(padded),
            drawn.slice_mut(..picks.len())?,
        )
    }
}
