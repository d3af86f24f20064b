//! One step's loss, gradients and update.

use gpulane::mock::Mock;
use gpulane::{AsSlice, Collective, Device, Result, Stream, Waits, bf16};
use libtest_mimic::Trial;

use crate::example::kernels::Real;
use crate::example::model::{Model, random_weights};
use crate::example::optimizer::{AdamW, Recipe};
use crate::example::random::Random;
use crate::example::tensors::Shape;
use crate::example::trainer::Trainer;
use crate::harness::tests;
use crate::{assert_close, on_drivers};

pub fn tests() -> Vec<Trial> {
    let mut trials = tests![
        two_ranks_with_unequal_shares_step_as_one_does_with_no_inferred_wait,
        the_rate_rises_in_a_line_and_falls_along_a_cosine,
    ];
    trials.extend(on_drivers(
        "gradients_agree_with_finite_differences",
        finite_differences,
    ));
    trials.extend(on_drivers(
        "gradients_in_bf16_follow_those_in_f32",
        mixed_precision,
    ));
    trials.extend(on_drivers(
        "a_step_agrees_with_the_simulators",
        against_the_simulator,
    ));
    trials.extend(on_drivers("a_token_does_not_see_later_ones", causality));
    trials.extend(on_drivers("the_updates_are_adamws_with_clipping", updates));
    trials
}

/// Rows longer than a workgroup's lanes, more than one tile, no size that fills its last tile, and
/// padding in both tables.
const RAGGED: Shape = Shape {
    vocabulary: 131,
    layers: 2,
    width: 72,
    heads: 2,
    positions: 70,
    context: 68,
};
/// For an interpreter that was built with no optimisation.
const SMALL: Shape = Shape {
    vocabulary: 7,
    layers: 1,
    width: 8,
    heads: 2,
    positions: 8,
    context: 8,
};

fn constant(rate: f64) -> Recipe {
    Recipe {
        peak: rate,
        last: rate,
        warmup: 0,
        steps: 10,
        weight_decay: 0.2,
        clip: 0.5,
    }
}

struct Run<T> {
    stream: Stream,
    shape: Shape,
    trainer: Trainer<T>,
    weights: Vec<f32>,
    windows: Vec<u32>,
}

impl<T: Real> Run<T> {
    fn new(
        device: &Device,
        world: Option<&Collective>,
        shape: Shape,
        batch: usize,
        rate: f64,
    ) -> Result<Self> {
        let stream = device.with_waits(Waits::Explicit).stream("compute")?;
        // With the first weights attention is nearly uniform and every gain is 1, which hides mistakes.
        let (mut first, mut random) = (random_weights(shape, 1), Random::new(2));
        let deviation = (shape.width as f32).sqrt().recip();
        let model = Model::new(&stream, shape, |tensor| {
            Ok(Vec::from_iter(
                first(tensor)?
                    .iter()
                    .map(|weight| weight + random.centred(deviation)),
            ))
        })?;
        let optimizer = AdamW::new(&stream, &model.layout, constant(rate))?;
        // Half are the last token, which so has a long run in the embedding's backward pass.
        let token = |_| {
            (random.bits() % (2 * shape.vocabulary as u64)).min(shape.vocabulary as u64 - 1) as u32
        };
        Ok(Self {
            weights: stream.download(&model.parameters)?.wait()?,
            trainer: Trainer::new(&stream, model, optimizer, world, batch)?,
            windows: Vec::from_iter((0..batch * (shape.context + 1)).map(token)),
            stream,
            shape,
        })
    }

    fn step(&mut self) -> Result<(f32, Vec<f32>)> {
        let loss = self.trainer.step(self.windows.clone())?.wait()?.loss;
        Ok((loss, self.stream.download(&self.trainer.gradients)?.wait()?))
    }

    /// A row for each token.
    fn logits(&self, tokens: &[u32]) -> Result<Vec<Vec<f64>>> {
        let tokens = self.stream.upload(tokens)?;
        let (logits, _) = self
            .trainer
            .model
            .forward(&self.stream, tokens.as_slice())?;
        let logits = self.stream.download(&logits)?.wait()?;
        let row = |padded: &[T]| {
            Vec::from_iter(
                padded[..self.shape.vocabulary]
                    .iter()
                    .map(|logit| logit.to_f64()),
            )
        };
        Ok(logits
            .chunks(self.shape.padded_vocabulary())
            .map(row)
            .collect())
    }

    /// The host takes the cross-entropy, in `f64`.
    fn loss_at(&mut self, weights: &[f32]) -> Result<f64> {
        let model = &mut self.trainer.model;
        model.set_weights(&self.stream, |tensor| Ok(weights[tensor.at.clone()].into()))?;
        let windows = self.windows.chunks(self.shape.context + 1);
        let logits = self.logits(&Vec::from_iter(
            windows
                .clone()
                .flat_map(|window| &window[..self.shape.context])
                .copied(),
        ))?;
        let losses =
            (logits.iter().zip(windows.flat_map(|window| &window[1..]))).map(|(row, &right)| {
                row.iter().map(|logit| logit.exp()).sum::<f64>().ln() - row[right as usize]
            });
        Ok(losses.sum::<f64>() / logits.len() as f64)
    }
}

/// Moves each tensor along a random direction, so that every element's gradient counts.
fn finite_differences(device: &Device) -> Result<()> {
    const NUDGE: f32 = 2e-3;
    let mut run = Run::<f32>::new(device, None, RAGGED, 3, 0.0)?;
    let (loss, gradients) = run.step()?;
    let weights = run.weights.clone();
    assert_close("the loss", &[loss], &[run.loss_at(&weights)? as f32], 1e-5);

    let (mut random, mut padding) = (Random::new(3), gradients.clone());
    for tensor in run.trainer.model.layout.tensors() {
        padding[tensor.at.clone()].fill(0.0);
        let (mut above, mut below) = (weights.clone(), weights.clone());
        let (mut predicted, mut squares) = (0.0, 0.0);
        for at in tensor.at {
            let nudge = random.centred(NUDGE);
            above[at] += nudge;
            below[at] -= nudge;
            predicted += gradients[at] * (above[at] - below[at]);
            squares += gradients[at] * gradients[at];
        }
        let measured = run.loss_at(&above)? - run.loss_at(&below)?;
        let typical = 2.0 * NUDGE * squares.sqrt();
        assert_close(
            &tensor.name,
            &[predicted],
            &[measured as f32],
            0.005 * typical,
        );
    }
    assert!(padding.iter().all(|&gradient| gradient == 0.0));
    Ok(())
}

fn mixed_precision(device: &Device) -> Result<()> {
    let (expected_loss, expected) = Run::<f32>::new(device, None, RAGGED, 3, 0.0)?.step()?;
    let mut run = Run::<bf16>::new(device, None, RAGGED, 3, 0.0)?;
    let (loss, gradients) = run.step()?;
    assert_close("the loss", &[loss], &[expected_loss], 0.01);
    for tensor in run.trainer.model.layout.tensors() {
        let squares =
            |of: &dyn Fn(usize) -> f32| tensor.at.clone().map(|at| of(at).powi(2)).sum::<f32>();
        let error =
            (squares(&|at| gradients[at] - expected[at]) / squares(&|at| expected[at])).sqrt();
        assert!(error < 0.03, "{} is off by {error}", tensor.name);
    }
    Ok(())
}

/// The simulator also reports any race, any index out of range and any read of unwritten memory.
fn against_the_simulator(device: &Device) -> Result<()> {
    let simulated = Mock::builder().build().device(0)?;
    let (expected_loss, expected) = Run::<f32>::new(&simulated, None, SMALL, 3, 0.01)?.step()?;
    let (loss, gradients) = Run::<f32>::new(device, None, SMALL, 3, 0.01)?.step()?;
    assert_close("the loss", &[loss], &[expected_loss], 1e-5);
    assert_close("the gradients", &gradients, &expected, 1e-5);
    Ok(())
}

fn two_ranks_with_unequal_shares_step_as_one_does_with_no_inferred_wait() -> Result<()> {
    let two_steps = |device: &Device, world: Option<&Collective>| {
        let mut run = Run::<f32>::new(device, world, SMALL, 3, 0.01)?;
        Ok([run.step()?, run.step()?])
    };
    let alone = two_steps(&Mock::builder().build().device(0)?, None)?;
    let mock = Mock::builder().devices(2).waits(Waits::Explicit).build();
    for rank in mock.ranks(|world| two_steps(world.device(), Some(world))) {
        for ((loss, gradients), (expected_loss, expected)) in rank?.iter().zip(&alone) {
            assert_close("the loss", &[*loss], &[*expected_loss], 1e-5);
            assert_close("the gradients", gradients, expected, 1e-5);
        }
    }
    Ok(())
}

fn causality(device: &Device) -> Result<()> {
    let run = Run::<bf16>::new(device, None, RAGGED, 1, 0.0)?;
    let mut tokens = Vec::from_iter(0..RAGGED.context as u32);
    let before = run.logits(&tokens)?;
    tokens[34] = 100;
    for (place, (before, after)) in before.iter().zip(&run.logits(&tokens)?).enumerate() {
        assert_eq!(before == after, place < 34, "place {place}");
    }
    Ok(())
}

fn updates(device: &Device) -> Result<()> {
    let mut run = Run::<bf16>::new(device, None, SMALL, 2, 0.1)?;
    let (mut expected, tensors) = (run.weights.clone(), run.trainer.model.layout.tensors());
    let (mut moments, mut clipped) = (vec![(0.0f32, 0.0f32); expected.len()], Vec::new());
    for step in 1..=6 {
        let (_, gradients) = run.step()?;
        let norm = gradients
            .iter()
            .map(|gradient| gradient * gradient)
            .sum::<f32>()
            .sqrt();
        clipped.push(norm > 0.5);
        for (at, is_matrix) in tensors
            .iter()
            .flat_map(|it| it.at.clone().map(|at| (at, it.sizes.len() == 2)))
        {
            let (gradient, (mean, square)) =
                (gradients[at] * (0.5 / norm).min(1.0), &mut moments[at]);
            *mean = 0.9 * *mean + 0.1 * gradient;
            *square = 0.99 * *square + 0.01 * gradient * gradient;
            let spread = (*square / (1.0 - 0.99f32.powi(step))).sqrt() + 1e-8;
            expected[at] *= if is_matrix { 1.0 - 0.1 * 0.2 } else { 1.0 };
            expected[at] -= 0.1 * *mean / (1.0 - 0.9f32.powi(step)) / spread;
        }
    }
    assert!(
        clipped.contains(&true) && clipped.contains(&false),
        "{clipped:?}"
    );
    let model = &run.trainer.model;
    let weights = run.stream.download(&model.parameters)?.wait()?;
    assert_close("the weights", &weights, &expected, 1e-5);
    assert_eq!(
        run.stream.download(&model.rounded)?.wait()?,
        *bf16::round(&weights)
    );
    Ok(())
}

fn the_rate_rises_in_a_line_and_falls_along_a_cosine() -> Result<()> {
    let recipe = Recipe {
        peak: 8.0,
        last: 4.0,
        warmup: 4,
        steps: 10,
        ..constant(0.0)
    };
    let rates = [1, 2, 4, 6, 7, 10].map(|step| recipe.rate(step) as f32);
    assert_close("the rates", &rates, &[2.0, 4.0, 8.0, 7.0, 6.0, 4.0], 1e-6);
    Ok(())
}
