//! AdamW. With the parameters in one buffer, a step is one launch.

use gpulane::bytemuck::{Pod, Zeroable};
use gpulane::{Buffer, Result, Stream, range};

use super::layers::{each_vector, kernel};

const BETAS: [f64; 2] = [0.9, 0.99];
const DECAY: f32 = 0.01;
const EPSILON: f32 = 1e-8;

/// The kernel's struct of this name.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Settings {
    rate: f32,
    decay: f32,
    betas: [f32; 2],
    epsilon: f32,
    corrections: [f32; 2],
}

pub struct AdamW {
    rate: f32,
    steps: u64,
    settings: Buffer<Settings>,
    means: Buffer<f32>,
    squares: Buffer<f32>,
}

impl AdamW {
    pub fn new(s: &Stream, parameters: usize, rate: f32) -> Result<Self> {
        range!("adamw");
        Ok(Self {
            rate,
            steps: 0,
            settings: s.empty(1)?.named("AdamW's settings"),
            means: s.zeros(parameters)?.named("AdamW's means"),
            squares: s.zeros(parameters)?.named("AdamW's squares"),
        })
    }

    /// Writes what the next `update` reads. A schedule for the rate would go here.
    pub fn advance(&mut self, s: &Stream) -> Result<()> {
        range!();
        self.steps += 1;
        let settings = Settings {
            rate: self.rate,
            decay: DECAY,
            betas: BETAS.map(|beta| beta as f32),
            epsilon: EPSILON,
            corrections: BETAS.map(|beta| (1.0 - beta.powf(self.steps as f64)) as f32),
        };
        s.write(&[settings], &mut self.settings)
    }

    pub fn update(
        &mut self,
        s: &Stream,
        gradients: &Buffer<f32>,
        parameters: &mut Buffer<f32>,
    ) -> Result<()> {
        range!("adamw");
        s.launch(
            kernel!("adamw" in "adamw.wgsl"),
            each_vector(parameters.len()),
            (
                &self.settings,
                gradients,
                &mut self.means,
                &mut self.squares,
                parameters,
            ),
        )
    }
}
