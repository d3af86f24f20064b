//! The programs whose data changes as they run: a short soak, and the conditions example.
//!
//! The binary also serves as each program that it starts.

#[path = "../../examples/conditions/main.rs"]
mod conditions;
#[path = "../../benches/soak/main.rs"]
mod soak;

use std::collections::BTreeMap;
use std::process::{Command, ExitCode};

use gpu_testkit::harness;
use gpulane::mock::Mock;
use gpulane::{Buffer, MirroredProduct, Result, Stream};
use libtest_mimic::{Arguments, Trial};

const ROLE: &str = "SOAK_TEST_ROLE";

/// Whether the program succeeded, and all that it printed.
fn run(role: &str, backend: &str, arguments: &[&str]) -> Result<(bool, String)> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(arguments)
        .env(ROLE, role)
        .env("GPULANE_DEVICE", backend);
    let output = command.output()?;
    let text = [output.stdout, output.stderr].concat();
    Ok((
        output.status.success(),
        String::from_utf8_lossy(&text).into_owned(),
    ))
}

fn a_short_soak_has_no_wrong_value_and_flat_memory(backend: &str) -> Result<()> {
    let (passed, text) = run("soak", backend, &["3"])?;
    assert!(passed && text.contains("memory stayed flat"), "{text}");
    assert!(
        !text.contains(" 0 captures") && !text.contains(" 0 cancelled"),
        "{text}"
    );
    Ok(())
}

fn the_soak_fails_when_memory_leaks(backend: &str) -> Result<()> {
    let (passed, text) = run("soak", backend, &["0", "--leak-host", "--leak-device"])?;
    let grew = |name| text.contains(&format!("{name} memory grew"));
    assert!(!passed && grew("heap") && grew("device pool"), "{text}");
    Ok(())
}

fn conditions_are_right_with_one_transfer_for_each_version_and_device(backend: &str) -> Result<()> {
    let (passed, text) = run("conditions", backend, &["12"])?;
    assert!(
        passed && text.contains("240 events of 20 runs agree"),
        "{text}"
    );
    assert!(
        text.contains("8 calibrations were made; 4 are live"),
        "{text}"
    );
    let mut events = BTreeMap::<_, u32>::new();
    for line in text
        .lines()
        .filter(|line| line.contains(&format!(" {backend}:")))
    {
        let [product, runs, _, count, transfers] = line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            panic!("this is no row of the table: {line}");
        };
        assert_eq!(transfers, "1", "{text}");
        *events.entry((product, runs)).or_default() += count.parse::<u32>().unwrap();
    }
    assert_eq!(events.len(), 3 + 7 + 8, "{text}");
    assert_eq!(events[&("cabling", "107..115")], 8 * 12, "{text}");
    assert_eq!(events[&("calibration", "105..107")], 2 * 12, "{text}");
    Ok(())
}

fn a_store_that_prefetches_is_right_and_leaks_nothing_under_many_schedules() -> Result<()> {
    struct Since(u32);
    impl MirroredProduct for Since {
        type OnDevice = Buffer<u32>;

        fn to_device(&self, stream: &Stream) -> Result<Buffer<u32>> {
            stream.upload(&[self.0])
        }
    }
    Mock::builder().devices(2).check(|mock| {
        let builder = mock.device(0)?.interval_store("runs").changes_at(0..6);
        let store =
            (builder.limit(2).prefetch_next(true)).build(|it| Ok(Since(*it.interval().start())))?;
        let work = |thread: usize| -> Result<()> {
            let stream = mock.device(thread % 2)?.stream("events")?;
            for run in [0, 2, 1, 3].map(|run| (run + thread as u32) % 5) {
                let since = stream.download(store.at(&run)?.get(&stream)?)?;
                assert_eq!(since.wait()?, [run]);
            }
            Ok(())
        };
        mock.scope(|scope| {
            let threads = [0, 1, 2].map(|thread| scope.spawn(move || work(thread)));
            threads.into_iter().try_for_each(|thread| thread.join())
        })
    });
    Ok(())
}

fn tests() -> Vec<Trial> {
    macro_rules! on {
        ($backend:expr, $name:ident) => {{
            let backend = $backend;
            let trial = harness::test(format!("{backend}::{}", stringify!($name)), move || {
                $name(backend)
            });
            match backend {
                "cuda" => harness::needing_gpu(trial),
                "wgpu" => {
                    harness::needing(trial, "a wgpu adapter", gpulane::wgpu::devices().is_ok())
                }
                _ => trial,
            }
        }};
    }
    let mut tests =
        harness::tests![a_store_that_prefetches_is_right_and_leaks_nothing_under_many_schedules];
    tests.push(on!("mock", the_soak_fails_when_memory_leaks));
    for backend in ["mock", "wgpu", "cuda"] {
        tests.push(on!(
            backend,
            a_short_soak_has_no_wrong_value_and_flat_memory
        ));
        tests.push(on!(
            backend,
            conditions_are_right_with_one_transfer_for_each_version_and_device
        ));
    }
    tests
}

fn main() -> ExitCode {
    match std::env::var(ROLE).as_deref() {
        Ok("soak") => soak::main(),
        Ok(_) => conditions::main(),
        Err(_) => libtest_mimic::run(&Arguments::from_args(), tests()).exit_code(),
    }
}
