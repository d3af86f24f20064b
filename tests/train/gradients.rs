//! One step's loss, gradients and update.

use gpulane::mock::Mock;
use gpulane::{AsSlice, Collective, Device, Result, Stream, Waits};
use libtest_mimic::Trial;

use crate::example::model::{BYTES, Model, Shape};
use crate::example::random::Random;
use crate::example::trainer::Trainer;
use crate::harness::tests;
use crate::{assert_close, on_drivers};

pub fn tests() -> Vec<Trial> {
    let mut trials = tests![two_ranks_with_unequal_shares_step_as_one_does_with_no_inferred_wait];
    trials.extend(on_drivers(
        "gradients_agree_with_finite_differences",
        finite_differences,
    ));
    trials.extend(on_drivers(
        "a_step_agrees_with_the_simulators",
        against_the_simulator,
    ));
    trials.extend(on_drivers("a_token_does_not_see_later_ones", causality));
    trials.extend(on_drivers("the_updates_are_adamws", updates));
    trials
}

/// Rows longer than a workgroup's lanes, more than one tile, and no size that fills its last tile.
const RAGGED: Shape = Shape {
    layers: 2,
    width: 72,
    heads: 2,
    context: 68,
};
/// For an interpreter that was built with no optimisation.
const SMALL: Shape = Shape {
    layers: 1,
    width: 8,
    heads: 2,
    context: 8,
};

struct Run {
    stream: Stream,
    trainer: Trainer,
    weights: Vec<f32>,
    windows: Vec<u8>,
}

impl Run {
    fn new(
        device: &Device,
        world: Option<&Collective>,
        shape: Shape,
        batch: usize,
        rate: f32,
    ) -> Result<Self> {
        let stream = device.with_waits(Waits::Explicit).stream("compute")?;
        let mut model = Model::new(&stream, shape, 1)?;
        // With the first weights attention is nearly uniform and every gain is 1, which hides mistakes.
        let mut random = Random::new(2);
        let mut weights = stream.download(&model.parameters)?.wait()?;
        let deviation = (shape.width as f32).sqrt().recip();
        weights
            .iter_mut()
            .for_each(|weight| *weight += random.centred(deviation));
        stream.write(&weights, &mut model.parameters)?;
        Ok(Self {
            trainer: Trainer::new(&stream, model, world, batch, rate)?,
            windows: Vec::from_iter((0..batch * (shape.context + 1)).map(|_| random.bits() as u8)),
            stream,
            weights,
        })
    }

    fn step(&mut self) -> Result<(f32, Vec<f32>)> {
        let loss = self.trainer.step(self.windows.clone())?.wait()?.loss;
        Ok((loss, self.stream.download(&self.trainer.gradients)?.wait()?))
    }

    fn logits(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let tokens = self.stream.upload(tokens)?;
        let (logits, _) = self
            .trainer
            .model
            .forward(&self.stream, tokens.as_slice())?;
        self.stream.download(&logits)?.wait()
    }

    /// The host takes the cross-entropy, in `f64`.
    fn loss_at(&mut self, weights: &[f32]) -> Result<f64> {
        self.stream
            .write(weights, &mut self.trainer.model.parameters)?;
        let context = self.trainer.model.shape.context;
        let windows = self.windows.chunks(context + 1);
        let inputs = windows.clone().flat_map(|window| &window[..context]);
        let logits = self.logits(&Vec::from_iter(inputs.map(|&byte| byte.into())))?;
        let losses = logits
            .chunks(BYTES)
            .zip(windows.flat_map(|window| &window[1..]))
            .map(|(row, &right)| {
                let sum: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
                sum.ln() - f64::from(row[usize::from(right)])
            });
        Ok(losses.sum::<f64>() / (logits.len() / BYTES) as f64)
    }
}

/// Moves each tensor along a random direction, so that every element's gradient counts.
fn finite_differences(device: &Device) -> Result<()> {
    const NUDGE: f32 = 1e-3;
    let mut run = Run::new(device, None, RAGGED, 2, 0.0)?;
    let (loss, gradients) = run.step()?;
    let weights = run.weights.clone();
    assert_close("the loss", &[loss], &[run.loss_at(&weights)? as f32], 1e-5);

    let mut random = Random::new(3);
    for (name, tensor) in run.trainer.model.tensors() {
        let (mut above, mut below) = (weights.clone(), weights.clone());
        let (mut predicted, mut squares) = (0.0, 0.0);
        for at in tensor {
            let nudge = random.centred(NUDGE);
            above[at] += nudge;
            below[at] -= nudge;
            predicted += gradients[at] * (above[at] - below[at]);
            squares += gradients[at] * gradients[at];
        }
        let measured = run.loss_at(&above)? - run.loss_at(&below)?;
        let typical = 2.0 * NUDGE * squares.sqrt();
        assert_close(name, &[predicted], &[measured as f32], 0.005 * typical);
    }
    Ok(())
}

/// The simulator also reports any race, any index out of range and any read of unwritten memory.
fn against_the_simulator(device: &Device) -> Result<()> {
    let simulated = Mock::builder().build().device(0)?;
    let (expected_loss, expected) = Run::new(&simulated, None, SMALL, 2, 0.01)?.step()?;
    let (loss, gradients) = Run::new(device, None, SMALL, 2, 0.01)?.step()?;
    assert_close("the loss", &[loss], &[expected_loss], 1e-5);
    assert_close("the gradients", &gradients, &expected, 1e-5);
    Ok(())
}

fn two_ranks_with_unequal_shares_step_as_one_does_with_no_inferred_wait() -> Result<()> {
    let two_steps = |device: &Device, world: Option<&Collective>| {
        let mut run = Run::new(device, world, SMALL, 3, 0.01)?;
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
    let run = Run::new(device, None, RAGGED, 1, 0.0)?;
    let mut tokens = Vec::from_iter(0..RAGGED.context as u32);
    let before = run.logits(&tokens)?;
    tokens[34] = 200;
    let after = run.logits(&tokens)?;
    let rows = before.chunks(BYTES).zip(after.chunks(BYTES));
    for (place, (before, after)) in rows.enumerate() {
        assert_eq!(before == after, place < 34, "place {place}");
    }
    Ok(())
}

fn updates(device: &Device) -> Result<()> {
    let mut run = Run::new(device, None, SMALL, 2, 0.1)?;
    let mut expected = run.weights.clone();
    let mut moments = vec![(0.0f32, 0.0f32); expected.len()];
    for step in 1..=3 {
        let (_, gradients) = run.step()?;
        for ((weight, (mean, square)), gradient) in
            expected.iter_mut().zip(&mut moments).zip(gradients)
        {
            *mean = 0.9 * *mean + 0.1 * gradient;
            *square = 0.99 * *square + 0.01 * gradient * gradient;
            let spread = (*square / (1.0 - 0.99f32.powi(step))).sqrt() + 1e-8;
            *weight *= 1.0 - 0.1 * 0.01;
            *weight -= 0.1 * *mean / (1.0 - 0.9f32.powi(step)) / spread;
        }
    }
    let weights = run.stream.download(&run.trainer.model.parameters)?.wait()?;
    assert_close("the weights", &weights, &expected, 1e-5);
    Ok(())
}
