//! The engine against a plain GPT-2 and against `transformers`, and the program as its users run it.

mod tiny;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use gpu_testkit::harness::{assert_error, needing, needing_gpu, stdout, test, tests};
use gpulane::mock::Mock;
use gpulane::{Device, ErrorKind, Result, bf16, f16};
use libtest_mimic::Arguments;
use serve::{Capacity, Checkpoint, Client, Engine, Real, Request, Tokens};
use tiny::{CONTEXT, LETTERS, Tiny};

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap()
        .block_on(future)
}

fn start<T: Real>(
    device: &Device,
    folder: &Path,
    [texts, step_tokens, cache_tokens]: [usize; 3],
) -> Result<(Engine<T>, Client)> {
    Engine::new(
        device,
        &Checkpoint::open(folder)?,
        Capacity {
            texts,
            step_tokens,
            cache_tokens,
        },
    )
}

fn request(len: usize, tokens: usize) -> Request {
    let prompt = Vec::from_iter((0..len).map(|at| ((at * at + len) % LETTERS.len()) as u32));
    Request {
        prompt,
        tokens,
        ..Request::default()
    }
}

fn received(tokens: &mut Tokens) -> Result<Vec<u32>> {
    std::iter::from_fn(|| tokens.try_recv().ok()).collect()
}

/// Serves all of `requests`, as they find room.
fn generate<T: Real>(
    (engine, client): (Engine<T>, Client),
    requests: &[Request],
) -> Result<Vec<Vec<u32>>> {
    let send = async move {
        let mut all = Vec::new();
        for request in requests {
            all.push(client.generate(request.clone()).await?);
        }
        Ok(all)
    };
    let (mut all, ()) = block_on(async { tokio::try_join!(send, engine.run()) })?;
    all.iter_mut().map(received).collect()
}

/// With three pages, the second text loses its page when the first needs a third, and the others wait.
fn crowded<T: Real>(device: &Device, tiny: &Tiny, slack: f64) -> Result<()> {
    let requests = [
        request(30, 5),
        request(3, 7),
        request(CONTEXT - 1, 99),
        request(1, 1),
    ];
    let texts = generate(
        start::<T>(device, tiny.folder.path(), [3, 16, 48])?,
        &requests,
    )?;
    assert_eq!(Vec::from_iter(texts.iter().map(Vec::len)), [5, 7, 2, 1]);
    for (request, drawn) in requests.iter().zip(texts) {
        tiny.assert_greedy(&request.prompt, &drawn, slack);
    }
    Ok(())
}

fn texts_share_a_full_cache_under_every_schedule() -> Result<()> {
    let tiny = Tiny::new()?;
    Mock::builder()
        .schedules(4)
        .check(|mock| crowded::<f32>(&mock.device(0)?, &tiny, 1e-4));
    Ok(())
}

fn texts_share_a_full_cache_on(device: &Device) -> Result<()> {
    let tiny = Tiny::new()?;
    crowded::<f16>(device, &tiny, 0.03)?;
    crowded::<bf16>(device, &tiny, 0.2)
}

fn a_refused_or_cancelled_request_harms_no_other() -> Result<()> {
    let (tiny, device) = (Tiny::new()?, Mock::builder().build().device(0)?);
    let (mut engine, client) = start::<f32>(&device, tiny.folder.path(), [2, 16, 16])?;
    block_on(async {
        let (cancelled, mut waiting) = (
            client.generate(request(2, 14)).await?,
            client.generate(request(4, 3)).await?,
        );
        for (wrong, why) in [
            (
                request(CONTEXT + 1, 1),
                "the prompt has 41 tokens, but the model takes 1 to 40",
            ),
            (request(0, 1), "the prompt has 0 tokens"),
            (
                request(9, 9),
                "may need 17 tokens of the cache, which has 16",
            ),
            (
                Request {
                    prompt: vec![11],
                    ..request(1, 1)
                },
                "the token 11",
            ),
            (
                Request {
                    temperature: f32::NAN,
                    ..request(1, 1)
                },
                "the temperature is NaN",
            ),
        ] {
            assert_error(
                client.generate(wrong).await,
                ErrorKind::InvalidArgument,
                &[why],
            );
        }
        engine.step().await?;
        engine.step().await?;
        assert!(waiting.is_empty() && cancelled.len() == 1);
        // The only page is free for the next step.
        drop((cancelled, client));
        engine.step().await?;
        engine.step().await?;
        assert_eq!(waiting.len(), 1);
        engine.run().await?;
        tiny.assert_greedy(&request(4, 3).prompt, &received(&mut waiting)?, 1e-4);
        Ok(())
    })
}

/// The step after the one that drew it is queued by then.
fn a_text_ends_before_its_stop_token() -> Result<()> {
    let (tiny, device) = (Tiny::new()?, Mock::builder().build().device(0)?);
    let start = || start::<f32>(&device, tiny.folder.path(), [2, 16, 32]);
    let plain = [request(2, 6), request(5, 6)];
    let mut texts = generate(start()?, &plain)?;
    let stop = texts[0].last().copied();
    texts[0] = texts[0]
        .iter()
        .copied()
        .take_while(|&it| Some(it) != stop)
        .collect();
    let [first, second] = plain;
    assert_eq!(
        generate(start()?, &[Request { stop, ..first }, second])?,
        texts
    );
    Ok(())
}

fn draws_follow_the_softmax_and_do_not_depend_on_the_batch() -> Result<()> {
    const DRAWS: usize = 256;
    let (tiny, device) = (
        Tiny::new()?,
        Mock::builder().allow_kernel_races().build().device(0)?,
    );
    let requests = Vec::from_iter((0..DRAWS as u64).map(|seed| Request {
        temperature: 2.0,
        seed,
        ..request(1, 1)
    }));
    let drawn = generate(
        start::<f32>(&device, tiny.folder.path(), [DRAWS, DRAWS, 16 * DRAWS])?,
        &requests,
    )?;
    let weights = Vec::from_iter(
        tiny.logits(&requests[0].prompt)[0]
            .iter()
            .map(|it| (it / 2.0).exp()),
    );
    for (token, weight) in weights.iter().enumerate() {
        let expected = DRAWS as f64 * weight / weights.iter().sum::<f64>();
        let found = drawn.iter().filter(|it| **it == [token as u32]).count() as f64;
        assert!(
            (found - expected).abs() < 3.5 * expected.sqrt(),
            "{token}: {found}, not about {expected}"
        );
    }
    assert_eq!(
        generate(
            start::<f32>(&device, tiny.folder.path(), [1, 1, 16])?,
            &requests[5..9]
        )?,
        drawn[5..9]
    );
    Ok(())
}

fn program(folder: &Path, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_serve"));
    command
        .arg("--model")
        .arg(folder)
        .args(["--temperature", "0", "--precision", "f32"]);
    command.args(flags.split(' ')).env("GPULANE_DEVICE", "mock");
    command
}

fn each_connection_gets_its_text_or_its_error() -> Result<()> {
    let tiny = Tiny::new()?;
    let flags = "--tokens 4 --listen 127.0.0.1:0";
    let mut server = program(tiny.folder.path(), flags)
        .stdout(Stdio::piped())
        .spawn()?;
    let mut address = String::new();
    BufReader::new(server.stdout.take().unwrap()).read_line(&mut address)?;
    let answers = ["cab\n", "\u{feff}cab\r\n", &format!("{}\n", "a".repeat(41))].map(|prompt| {
        let (mut connection, mut answer) = (
            TcpStream::connect(address["listening on ".len()..].trim())?,
            String::new(),
        );
        connection.write_all(prompt.as_bytes())?;
        connection.read_to_string(&mut answer).map(|_| answer)
    });
    server.kill().and(server.wait())?;
    let [plain, windows, long] = answers.map(Result::unwrap);
    let drawn = Vec::from_iter(
        plain
            .trim()
            .chars()
            .map(|it| LETTERS.find(it).unwrap() as u32),
    );
    tiny.assert_greedy(&[2, 0, 1], &drawn, 1e-4);
    assert_eq!((drawn.len(), &windows), (4, &plain));
    assert!(
        long.starts_with("error: the prompt has 41 tokens"),
        "{long}"
    );
    Ok(())
}

/// The continuations are the greedy ones of `transformers` 5.9 in `f32`.
fn distilgpt2(folder: &Path) -> Result<()> {
    let said = stdout(
        program(folder, "--tokens 5 --cache 32")
            .args(["Alan Turing was", "Hello"])
            .output()?,
    );
    assert_eq!(
        said,
        "Alan Turing was born in the United States\nHello The first time I saw\n"
    );
    Ok(())
}

fn main() -> ExitCode {
    let mut tests = tests![
        texts_share_a_full_cache_under_every_schedule,
        a_refused_or_cancelled_request_harms_no_other,
        a_text_ends_before_its_stop_token,
        draws_follow_the_softmax_and_do_not_depend_on_the_batch,
        each_connection_gets_its_text_or_its_error,
    ];
    let folder = std::env::var_os("GPULANE_TEST_DISTILGPT2").map(PathBuf::from);
    let has_model = folder.is_some();
    let real = test(
        "distilgpt2_s_greedy_tokens_are_those_of_transformers",
        || distilgpt2(&folder.expect("a model")),
    );
    let wgpu = test("wgpu::texts_share_a_full_cache", || {
        texts_share_a_full_cache_on(&gpulane::wgpu::devices()?[0])
    });
    tests.extend([
        needing(real, "distilgpt2 in GPULANE_TEST_DISTILGPT2", has_model),
        needing(wgpu, "a wgpu adapter", gpulane::wgpu::devices().is_ok()),
        needing_gpu(test("cuda::texts_share_a_full_cache", || {
            texts_share_a_full_cache_on(&gpulane::cuda::devices()?[0])
        })),
    ]);
    libtest_mimic::run(&Arguments::from_args(), tests).exit_code()
}
