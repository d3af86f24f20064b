//! Runs cases in child processes, so that a hang, a crash or a lost device ends only one of them.
//!
//! A worker is this same program, started with the same arguments. It serves many cases, since
//! opening a GPU takes longer than most of them do, and is replaced after any that may have hurt it.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use crate::host::lock;
use crate::{Case, Outcome, Subject, cases};

const WORKER: &str = "GPULANE_CONFORM_WORKER";

/// Sets a reply apart from whatever else a driver prints.
const REPLY: &str = "\u{1}outcome ";

/// Stands for a line break, so that a reply is one line.
const BREAK: &str = "\u{2}";

/// If [`Workers`] started this process, runs the cases that it is sent and exits. Otherwise returns.
///
/// A case runs on the subject of the same name, with the settings of the one that it was sent for.
pub fn serve_if_worker(subjects: &[Subject]) {
    if std::env::var_os(WORKER).is_none() {
        return;
    }
    let cases = cases();
    let mut warm = None;
    for request in io::stdin().lines().map_while(Result::ok) {
        let outcome = match find(&request, &cases, subjects) {
            Ok((case, subject)) => {
                // A driver may shut the device down whenever its last user goes.
                warm = warm.or_else(|| {
                    let opened = subject.instance().ok()?;
                    Some((opened.devices[0].allocate(1).ok()?, opened))
                });
                case.run(&subject)
            }
            Err(why) => Outcome::Failed(why),
        };
        println!("{REPLY}{}", encode(&outcome));
    }
    drop(warm);
    std::process::exit(0);
}

fn request(subject: &Subject, case: &Case) -> String {
    let Subject {
        device,
        programs,
        seed,
        time_limit,
        ..
    } = subject;
    let limit = u64::try_from(time_limit.as_millis()).unwrap_or(u64::MAX);
    format!(
        "{} {device} {programs} {seed} {limit} {:?}",
        case.name(),
        subject.name()
    )
}

/// The case and the subject that a [`request`] is for.
fn find<'a>(
    request: &str,
    cases: &'a [Case],
    subjects: &[Subject],
) -> Result<(&'a Case, Subject), String> {
    let words: Vec<_> = request.splitn(6, ' ').collect();
    let unknown = || format!("the worker does not know {request:?}");
    let &[case, device, programs, seed, limit, name] = &words[..] else {
        return Err(unknown());
    };
    let mut named = subjects
        .iter()
        .filter(|subject| format!("{:?}", subject.name()) == name);
    let subject = named.next().ok_or_else(unknown)?;
    if named.next().is_some() {
        return Err(format!(
            "two subjects are named {name}; give each a name of its own"
        ));
    }
    let found = || {
        let subject = (subject.clone().device(device.parse().ok()?))
            .programs(programs.parse().ok()?)
            .seed(seed.parse().ok()?)
            .time_limit(Duration::from_millis(limit.parse().ok()?));
        Some((cases.iter().find(|other| other.name() == case)?, subject))
    };
    found().ok_or_else(unknown)
}

fn encode(outcome: &Outcome) -> String {
    let (tag, text) = match outcome {
        Outcome::Passed => ('P', ""),
        Outcome::Failed(text) => ('F', &**text),
        Outcome::Unsupported(text) => ('U', &**text),
        Outcome::ExpectedFailure(text) => ('X', &**text),
    };
    format!("{tag}{}", text.replace('\n', BREAK))
}

fn decode(reply: &str) -> Outcome {
    let (tag, text) = reply.split_at_checked(1).unwrap_or(("F", reply));
    let text = text.replace(BREAK, "\n");
    match tag {
        "P" => Outcome::Passed,
        "U" => Outcome::Unsupported(text),
        "X" => Outcome::ExpectedFailure(text),
        _ => Outcome::Failed(text),
    }
}

/// Child processes that run cases under their subject's time limit.
///
/// The program must reach [`serve_if_worker`] when it is started again with the same arguments.
#[derive(Debug, Default)]
pub struct Workers {
    idle: Mutex<Vec<Worker>>,
}

impl Workers {
    /// Runs `case` in an idle worker, or in a new one. Several threads may call this at once.
    pub fn run(&self, subject: &Subject, case: &Case) -> Outcome {
        let idle = || lock(&self.idle);
        let worker = idle().pop();
        let mut worker = match worker.map_or_else(Worker::start, Ok) {
            Ok(worker) => worker,
            Err(error) => {
                return Outcome::Failed(format!("cannot start a worker process: {error}"));
            }
        };
        match worker.ask(subject, case) {
            Ok(outcome) => {
                let unharmed = matches!(outcome, Outcome::Passed | Outcome::Unsupported(_));
                if unharmed && !case.spoils_the_process() {
                    idle().push(worker);
                }
                outcome
            }
            Err(why) => case.judge(subject, Outcome::Failed(why)),
        }
    }
}

#[derive(Debug)]
struct Worker {
    child: Child,
    replies: Receiver<Outcome>,
}

impl Worker {
    fn start() -> io::Result<Self> {
        // Otherwise each worker would start another, without end.
        if std::env::var_os(WORKER).is_some() {
            eprintln!(
                "error: a worker process reached `Workers::run`; call `serve_if_worker` first"
            );
            std::process::exit(2);
        }
        let mut child = Command::new(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .env(WORKER, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let (sender, replies) = mpsc::channel();
        let worker = Self { child, replies };
        std::thread::Builder::new().spawn(move || {
            for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line);
                match line.split_once(REPLY) {
                    Some((_, reply)) => drop(sender.send(decode(reply))),
                    None => eprintln!("{line}"),
                }
            }
        })?;
        Ok(worker)
    }

    fn ask(&mut self, subject: &Subject, case: &Case) -> Result<Outcome, String> {
        if let Some(input) = &mut self.child.stdin {
            // If the worker has died, the end of its output says so below.
            let _ = writeln!(input, "{}", request(subject, case));
        }
        self.replies
            .recv_timeout(subject.time_limit)
            .map_err(|error| {
                let _ = self.child.kill();
                match (error, self.child.wait()) {
                    (RecvTimeoutError::Timeout, _) => {
                        format!(
                            "no outcome within the time limit of {:?}",
                            subject.time_limit
                        )
                    }
                    (_, Ok(status)) => format!("the process died ({status})"),
                    (_, Err(error)) => format!("the process died ({error})"),
                }
            })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // At the end of its input it exits by itself, which lets tools such as coverage write their files.
        drop(self.child.stdin.take());
        let _ = self.replies.recv_timeout(Duration::from_secs(2));
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[cfg(test)]
mod tests {
    use gpu_core::Error;

    use super::*;

    fn subject(name: &str) -> Subject {
        Subject::new(name, || Err(Error::other("never opened")))
    }

    #[test]
    fn a_worker_takes_the_settings_of_the_subject_that_was_asked_for() {
        let (cases, name, limit) = (cases(), "two\nwords here", Duration::from_secs(5));
        let asked = subject(name)
            .device(1)
            .programs(2)
            .seed(3)
            .time_limit(limit);
        let line = request(&asked, &cases[7]);
        let (case, found) = find(&line, &cases, &[subject("other"), subject(name)]).unwrap();
        assert_eq!(
            (case.name(), found.name(), line.lines().count()),
            (cases[7].name(), name, 1)
        );
        assert_eq!(
            (found.device, found.programs, found.seed, found.time_limit),
            (1, 2, 3, limit)
        );
    }

    #[test]
    fn two_subjects_of_one_name_are_refused() {
        let (cases, twins) = (cases(), [subject("mine"), subject("mine").device(1)]);
        let refusal = find(&request(&twins[1], &cases[0]), &cases, &twins).err();
        assert!(refusal.unwrap().contains("two subjects are named \"mine\""));
    }
}
