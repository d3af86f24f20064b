//! The simulator passes correct kernels, and exposes the faults planted in them that a GPU shows.
//!
//! The comparison with a GPU needs CUDA, or `GPULANE_DEVICE` and `--include-ignored`. It uses
//! compute-sanitizer too if that is on the path. Build it with `--release`.

mod device;
mod mutate;
mod subjects;

use std::collections::BTreeSet;
use std::thread;

use gpulane::mock::Mock;
use gpulane::{Error, ErrorKind, Kernel, Result};
use libtest_mimic::{Arguments, Trial};

use crate::mutate::{Fault, Mutant, mutants};
use crate::subjects::{SUBJECTS, Subject};

const TOOLS: [&str; 3] = ["memcheck", "racecheck", "synccheck"];

/// How a mutant fared.
struct Verdict {
    name: String,
    fault: Option<Fault>,
    is_wrong_on_the_gpu: bool,
    is_reported_by_the_sanitizer: bool,
    /// What ended the simulator's check, if anything did.
    simulated: Option<ErrorKind>,
}

impl Verdict {
    fn shows_on_the_gpu(&self) -> bool {
        self.is_wrong_on_the_gpu || self.is_reported_by_the_sanitizer
    }
}

fn simulate(subject: &Subject, source: &str, schedules: u64) -> Result<()> {
    let (kernel, problem) = (Kernel::wgsl(source, "main")?, (subject.problem)(1));
    let outcome = Mock::builder().schedules(schedules).try_check(|mock| {
        let is_right = problem.is_solved_by(&mock.device(0)?.stream("main")?, &kernel)?;
        is_right
            .then_some(())
            .ok_or_else(|| Error::other("a wrong result"))
    });
    outcome.map_err(|failure| failure.error().clone())
}

fn side_by_side<I: Sync, T: Send>(items: &[I], work: impl Fn(&I) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.iter().map(|item| scope.spawn(|| work(item))));
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

fn judge(subject: &Subject, tools: &[&str]) -> Result<Vec<Verdict>> {
    let mutants = mutants(subject.source);
    // This one goes first, since it compiles the mutants for the others.
    let wrong = device::exposed(subject, None)?;
    let mut reported = BTreeSet::new();
    for numbers in side_by_side(tools, |tool| device::exposed(subject, Some(tool))) {
        reported.extend(numbers?);
    }
    let verdict = |(number, mutant): (usize, &Mutant)| Verdict {
        name: format!("{}, {}", subject.name, mutant.change),
        fault: mutant.fault,
        is_wrong_on_the_gpu: wrong.contains(&number),
        is_reported_by_the_sanitizer: reported.contains(&number),
        simulated: simulate(subject, &mutant.source, 100)
            .err()
            .map(|error| error.kind()),
    };
    Ok(mutants.iter().enumerate().map(verdict).collect())
}

fn print_row(title: &str, verdicts: &[&Verdict]) {
    let count = |holds: &dyn Fn(&Verdict) -> bool| verdicts.iter().filter(|it| holds(it)).count();
    println!(
        "| {title} | {} | {} | {} | {} | {} | {} | {} |",
        verdicts.len(),
        count(&|it| it.is_wrong_on_the_gpu),
        count(&|it| it.is_reported_by_the_sanitizer),
        count(&Verdict::shows_on_the_gpu),
        count(&|it| it.shows_on_the_gpu() && it.simulated.is_some()),
        count(&|it| it.simulated.is_some()),
        count(&|it| it.simulated == Some(ErrorKind::KernelFault)),
    );
}

fn the_simulator_exposes_the_mutants_that_a_gpu_does() -> Result<()> {
    let device = gpulane::default_device()?;
    let is_sanitized = device.backend() == "cuda" && device::has_sanitizer();
    let tools = if is_sanitized { &TOOLS[..] } else { &[] };
    let mut verdicts = Vec::new();
    for some in side_by_side(SUBJECTS, |subject| judge(subject, tools)) {
        verdicts.extend(some?);
    }
    let (correct, faulty): (Vec<_>, Vec<_>) = verdicts.iter().partition(|it| it.fault.is_none());

    println!(
        "\n{}, with compute-sanitizer's tools {tools:?}\n",
        device.info().name
    );
    println!(
        "| Fault | Mutants | Wrong on the GPU | Sanitizer reports | Either | \
         Simulator exposes, of those | Simulator exposes, of all | Simulator reports |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for (fault, title) in Fault::ALL {
        print_row(
            title,
            &Vec::from_iter(verdicts.iter().filter(|it| it.fault == Some(fault))),
        );
    }
    print_row("All", &faulty);
    print_row("None", &correct);
    for it in verdicts
        .iter()
        .filter(|it| it.shows_on_the_gpu() != it.simulated.is_some())
    {
        let finder = if it.shows_on_the_gpu() {
            "the GPU"
        } else {
            "the simulator"
        };
        println!("only {finder}: {}", it.name);
    }

    let shown = Vec::from_iter(faulty.iter().filter(|it| it.shows_on_the_gpu()));
    let exposed = shown.iter().filter(|it| it.simulated.is_some()).count();
    assert!(
        shown.len() >= 200,
        "only {} mutants show on the GPU",
        shown.len()
    );
    assert!(
        100 * exposed >= 95 * shown.len(),
        "{exposed} of {}",
        shown.len()
    );
    for it in correct {
        assert!(
            !it.is_wrong_on_the_gpu && it.simulated.is_none(),
            "{}",
            it.name
        );
    }
    Ok(())
}

/// Each barrier of these kernels is needed, and so is each atomic, whatever a GPU lets pass.
fn the_simulator_passes_it_and_misses_no_barrier_or_atomic(subject: &Subject) -> Result<()> {
    // The first nine schedules have every subgroup size.
    simulate(subject, subject.source, 9)?;
    for mutant in mutants(subject.source) {
        if matches!(mutant.fault, Some(Fault::Barrier | Fault::Atomic)) {
            assert!(
                simulate(subject, &mutant.source, 100).is_err(),
                "{}",
                mutant.change
            );
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    if let Ok(name) = std::env::var(device::SUBJECT) {
        let subject = SUBJECTS.iter().find(|subject| subject.name == name);
        let subject =
            subject.ok_or_else(|| Error::other(format!("there is no kernel {name:?}")))?;
        return device::child(subject, &mutants(subject.source));
    }
    let explained = |error: Error| format!("{error:?}").into();
    let mut trials = Vec::from_iter(SUBJECTS.iter().map(|subject| {
        let name = format!(
            "{}::the_simulator_passes_it_and_misses_no_barrier_or_atomic",
            subject.name
        );
        Trial::test(name, move || {
            the_simulator_passes_it_and_misses_no_barrier_or_atomic(subject).map_err(explained)
        })
    }));
    let lacks_cuda = gpulane::cuda::devices().is_err();
    let comparison = Trial::test(
        "the_simulator_exposes_the_mutants_that_a_gpu_does",
        move || the_simulator_exposes_the_mutants_that_a_gpu_does().map_err(explained),
    );
    let need = if lacks_cuda {
        "needs an NVIDIA GPU"
    } else {
        ""
    };
    trials.push(comparison.with_kind(need).with_ignored_flag(lacks_cuda));
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
