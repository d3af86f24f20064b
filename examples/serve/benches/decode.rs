//! The time of a decode step at a context of 256, through the whole engine. `pytorch.py` sets it beside
//! PyTorch's.
//!
//! `cargo bench -p serve -- FOLDER`

use std::path::PathBuf;
use std::time::Instant;

use gpu_testkit::timing::{Outcome, median};
use gpulane::{Device, bf16, f16};
use serve::{Capacity, Checkpoint, Engine, Real, Request};

const CONTEXT: usize = 256;
const STEPS: usize = 24;

async fn time<T: Real>(device: &Device, checkpoint: &Checkpoint) -> Outcome {
    let capacity = Capacity {
        texts: 32,
        step_tokens: 32 * CONTEXT,
        cache_tokens: 32 * CONTEXT,
    };
    let (mut engine, client) = Engine::<T>::new(device, checkpoint, capacity)?;
    for batch in [1, 8, 32] {
        let (mut times, mut texts) = (Vec::new(), Vec::new());
        for _ in 0..9 {
            texts.clear();
            for text in 0..batch {
                let prompt =
                    Vec::from_iter((0..CONTEXT - STEPS).map(|at| (at * at + text) as u32 % 1000));
                texts.push(
                    client
                        .generate(Request {
                            prompt,
                            tokens: STEPS + 1,
                            ..Request::default()
                        })
                        .await?,
                );
            }
            // The second call waits for the prompts' step.
            engine.step().await?;
            engine.step().await?;
            let start = Instant::now();
            for _ in 0..STEPS {
                engine.step().await?;
            }
            times.push(start.elapsed().as_secs_f64() / STEPS as f64);
        }
        let tokens = Vec::from_iter(std::iter::from_fn(|| {
            texts[batch - 1].try_recv().ok()?.ok()
        }));
        println!(
            "{} batch {batch}: {:.1} us, last text {tokens:?}",
            T::TYPE,
            median(times) * 1e6
        );
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    let folder = std::env::args()
        .skip(1)
        .find(|it| it != "--bench")
        .ok_or("name a model's folder")?;
    let (device, checkpoint) = (
        gpulane::default_device()?,
        Checkpoint::open(&PathBuf::from(folder))?,
    );
    time::<bf16>(&device, &checkpoint).await?;
    time::<f16>(&device, &checkpoint).await?;
    time::<f32>(&device, &checkpoint).await
}
