//! AdamW with clipping, and its schedule. With the parameters in one buffer, an update is one launch.

use std::f64::consts::PI;

use gpulane::bytemuck::{Pod, Zeroable};
use gpulane::{Buffer, Grid, Result, Stream, range};

use super::kernels::{Real, kernel};
use super::layers::sum_parts;
use super::model::Model;
use super::tensors::Layout;

const BETAS: [f64; 2] = [0.9, 0.99];
const EPSILON: f32 = 1e-8;

#[derive(Clone, Copy)]
pub struct Recipe {
    /// The rate rises in a line to `peak` over the `warmup` steps, and then falls along a cosine to
    /// `last` at the last of all `steps`.
    pub peak: f64,
    pub last: f64,
    pub warmup: usize,
    pub steps: usize,
    pub weight_decay: f32,
    /// The largest norm of all gradients together, or 0 for any.
    pub clip: f32,
}

impl Recipe {
    /// Steps count from 1.
    pub fn rate(&self, step: usize) -> f64 {
        if step <= self.warmup {
            return self.peak * step as f64 / self.warmup as f64;
        }
        let progress = (step - self.warmup) as f64 / (self.steps - self.warmup) as f64;
        self.last + (self.peak - self.last) * (1.0 + (PI * progress).cos()) / 2.0
    }
}

/// The kernel's struct of this name.
#[derive(Clone, Copy, Pod, Zeroable, gpulane::Struct)]
#[bytemuck(crate = "gpulane::bytemuck")]
#[repr(C)]
struct Settings {
    rate: f32,
    decay: f32,
    first_decayed: u32,
    clip: f32,
    betas: [f32; 2],
    corrections: [f32; 2],
    epsilon: f32,
    _padding: u32,
}

pub struct AdamW {
    /// The steps so far, and the moving means of the gradients and of their squares.
    pub steps: usize,
    pub moments: [Buffer<f32>; 2],
    recipe: Recipe,
    first_decayed: usize,
    settings: Buffer<Settings>,
}

impl AdamW {
    pub fn new(s: &Stream, layout: &Layout, recipe: Recipe) -> Result<Self> {
        range!("adamw");
        Ok(Self {
            steps: 0,
            moments: [
                s.zeros(layout.len)?.named("AdamW's means"),
                s.zeros(layout.len)?.named("AdamW's squares"),
            ],
            recipe,
            first_decayed: layout.places.start,
            settings: s.empty(1)?.named("AdamW's settings"),
        })
    }

    /// Writes what the next `update` reads.
    pub fn advance(&mut self, s: &Stream) -> Result<()> {
        range!();
        self.steps += 1;
        let settings = Settings {
            rate: self.recipe.rate(self.steps) as f32,
            decay: self.recipe.weight_decay,
            first_decayed: (self.first_decayed / 4) as u32,
            clip: self.recipe.clip,
            betas: BETAS.map(|beta| beta as f32),
            corrections: BETAS.map(|beta| (1.0 - beta.powf(self.steps as f64)).recip() as f32),
            epsilon: EPSILON,
            _padding: 0,
        };
        s.write(&[settings], &mut self.settings)
    }

    pub fn update<T: Real>(
        &mut self,
        s: &Stream,
        gradients: &Buffer<f32>,
        model: &mut Model<T>,
    ) -> Result<()> {
        range!("adamw");
        let count = gradients.len().div_ceil(1 << 13).min(4096);
        let (mut parts, mut norm_squared) = (s.empty::<f32>(4 * count)?, s.empty::<f32>(4)?);
        s.launch(
            kernel!(f32, "gradient_squares" in "adamw.wgsl", 256),
            Grid::threads_2d(1, count),
            (gradients, &mut parts),
        )?;
        sum_parts(s, &parts, &mut norm_squared)?;
        let (
            [means, squares],
            Model {
                parameters,
                rounded,
                ..
            },
        ) = (&mut self.moments, model);
        s.launch(
            kernel!(T, "adamw" in "adamw.wgsl"),
            Grid::threads(gradients.len() / 4),
            (
                gradients,
                &norm_squared,
                &self.settings,
                means,
                squares,
                parameters,
                rounded,
            ),
        )
    }
}
