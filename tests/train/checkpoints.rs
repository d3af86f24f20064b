//! Saving, resuming and fine-tuning, and token files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpulane::mock::Mock;
use gpulane::{AsSlice, Result, bytemuck};
use libtest_mimic::Trial;
use tempfile::tempdir;

use crate::example::checkpoint::Checkpoint;
use crate::example::layers::cross_entropy;
use crate::example::model::Model;
use crate::example::tensors::Shape;
use crate::harness::{needing, stdout, test, tests};
use crate::program::{SMALL, assert_refused, file, losses, train};
use crate::{assert_close, needing_wgpu};

const TEXT: &[u8] = b"the quick brown fox jumps over the lazy dog";

pub fn tests() -> Vec<Trial> {
    let folder = std::env::var_os("GPULANE_TEST_DISTILGPT2").map(PathBuf::from);
    let has_model = folder.is_some();
    let real = test("distilgpt2_has_the_loss_that_transformers_finds", || {
        distilgpt2(&folder.expect("a model"))
    });
    let mut trials = tests![a_checkpoint_that_does_not_fit_is_refused_and_none_is_overwritten];
    trials.extend([
        needing_wgpu(test(
            "a_resumed_run_ends_with_the_bits_of_an_unbroken_one",
            resumes,
        )),
        needing_wgpu(test(
            "a_token_file_is_learnt_and_its_model_fine_tuned",
            tokens,
        )),
        needing(real, "distilgpt2 in GPULANE_TEST_DISTILGPT2", has_model),
    ]);
    trials
}

fn with(mut command: Command, flag: &str, folder: impl AsRef<Path>) -> Command {
    command.arg(flag).arg(folder.as_ref());
    command
}

fn resumes() -> Result<()> {
    let (text, folder) = (file(TEXT)?, tempdir()?);
    let run = || {
        let flags = format!("{SMALL} --steps 5 --warmup 3 --save-every 2 --sample 8");
        with(train(&[], "wgpu", &text, &flags), "--save", &folder)
    };
    let last = || {
        ["model", "optimizer"]
            .map(|name| fs::read(folder.path().join(format!("step-5/{name}.safetensors"))).unwrap())
    };
    let (unbroken, expected) = (stdout(run().output()?), last());

    // As if it had been killed while it saved step 4.
    fs::remove_dir_all(folder.path().join("step-5"))?;
    fs::rename(
        folder.path().join("step-4"),
        folder.path().join(".unfinished"),
    )?;
    let resumed = stdout(with(run(), "--resume", &folder).output()?);
    assert!(
        resumed.contains("after step 2") && last() == expected,
        "{resumed}"
    );
    assert_eq!(losses(&resumed), losses(&unbroken)[2..]);
    assert_eq!(
        resumed.split_once("\n\n").unwrap().1,
        unbroken.split_once("\n\n").unwrap().1
    );
    assert_eq!(fs::read_dir(&folder)?.count(), 3);
    Ok(())
}

fn token_file(count: u32, tokens: &[u16]) -> Result<tempfile::NamedTempFile> {
    let mut header = [0u32; 256];
    header[..3].copy_from_slice(&[20240520, 1, count]);
    file(&[bytemuck::cast_slice(&header), bytemuck::cast_slice(tokens)].concat())
}

fn tokens() -> Result<()> {
    let (tokens, folder) = (token_file(30, &[50256, 11, 40000].repeat(10))?, tempdir()?);
    let flags =
        "--layers 1 --width 8 --context 8 --batch 1 --steps 40 --learning-rate 0.1 --sample 0";
    let first = losses(&stdout(
        with(train(&[], "wgpu", &tokens, flags), "--save", &folder).output()?,
    ));
    assert!((first[0] - 50257f32.ln()).abs() < 0.2, "{first:?}");

    let tune = |file: &Path| {
        with(
            train(
                &[],
                "wgpu",
                file,
                "--context 4 --batch 1 --steps 1 --sample 2",
            ),
            "--from",
            &folder,
        )
    };
    let said = stdout(tune(tokens.path()).output()?);
    assert!(losses(&said)[0] < 2.0 && said.ends_with("]\n"), "{said}");
    assert_refused(tune(file(TEXT)?.path()), "make_tokens.py")?;
    assert_refused(tune(token_file(31, &[1; 30])?.path()), "counts 31 tokens")?;
    let output = tune(token_file(9, &[50257; 9])?.path()).output()?;
    assert!(String::from_utf8_lossy(&output.stderr).contains("has the token 50257"));
    Ok(())
}

fn a_checkpoint_that_does_not_fit_is_refused_and_none_is_overwritten() -> Result<()> {
    let (text, folder) = (file(TEXT)?, tempdir()?);
    let run = |flags: &str, flag| {
        with(
            train(&[], "mock", &text, &format!("--steps 1 --sample 0 {flags}")),
            flag,
            &folder,
        )
    };
    assert_refused(run("", "--resume"), "config.json")?;
    stdout(run(SMALL, "--save").output()?);
    assert_refused(run(SMALL, "--save"), "it has step 1 already")?;
    assert_refused(run("--width 16", "--from"), "the checkpoint's is 8")?;
    assert_refused(run("--context 8", "--resume"), "takes at most 4")?;

    let path = |name: &str| folder.path().join("step-1").join(name);
    let config = fs::read_to_string(path("config.json"))?;
    for (old, new, why) in [
        ("gelu_new", "relu", "its activation_function is \"relu\""),
        (
            "\"n_layer\": 1",
            "\"n_layer\": 2",
            "no `transformer.h.1.ln_1.weight`",
        ),
        (
            "\"n_embd\": 8",
            "\"n_embd\": 16",
            "config.json makes it [256, 16]",
        ),
        ("\"n_head\": 2", "\"n_head\": 0", "its n_head is 0"),
    ] {
        fs::write(path("config.json"), config.replace(old, new))?;
        assert_refused(run("", "--from"), why)?;
    }
    fs::write(
        path("config.json"),
        format!("\u{feff}{}", config.replace('\n', "\r\n")),
    )?;
    fs::remove_file(path("optimizer.safetensors"))?;
    assert_refused(run("", "--resume"), "use --from")?;
    let weights = fs::read(path("model.safetensors"))?;
    fs::write(path("model.safetensors"), &weights[..weights.len() - 1])?;
    assert_refused(run("", "--from"), "model.safetensors")
}

/// The tokens are those of "The quick brown fox jumps over the lazy dog", and the loss is what
/// `transformers` 5.17 finds in `f32`.
fn distilgpt2(folder: &Path) -> Result<()> {
    const TOKENS: [u32; 9] = [464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290];
    const LOSS: f32 = 6.867335;
    let s = Mock::builder()
        .allow_kernel_races()
        .build()
        .device(0)?
        .stream("main")?;
    let checkpoint = Checkpoint::open(folder)?;
    let shape = Shape {
        context: 8,
        ..checkpoint.shape
    };
    let model = checkpoint.weights(|weights| Model::<f32>::new(&s, shape, weights))?;
    let (tokens, mut loss) = (s.upload(&TOKENS)?, s.empty(4)?);
    let (logits, _) = model.forward(&s, tokens.as_slice().slice(..8)?)?;
    cross_entropy(
        &s,
        shape.vocabulary,
        logits,
        tokens.slice(1..)?,
        1.0 / 8.0,
        &mut loss,
    )?;
    assert_close(
        "the loss",
        &[s.download(&loss)?.wait()?.iter().sum()],
        &[LOSS],
        1e-4,
    );
    Ok(())
}
