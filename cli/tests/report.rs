//! `gpulane report`, as a user or a CI job runs it.

use std::process::Command;

use tempfile::TempDir;

/// A folder with two ranks of an old run, and of a new one in which rank 1 takes 10% longer.
fn runs() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (run, rank, device_ns) in [
        ("old", 0, 800),
        ("old", 1, 1000),
        ("new", 0, 800),
        ("new", 1, 1100),
    ] {
        let json = format!(
            r#"{{"format": "gpulane-profile", "version": 1,
                "process": {{"program": "solver", "rank": {rank}, "ranks": 2}},
                "ranges": [
                    {{"name": "", "calls": 1, "host_ns": 2000}},
                    {{"name": "step", "parent": 0, "calls": 1, "host_ns": 1500,
                      "own": {{"device_ns": {device_ns}, "launches": 4}}}}]}}"#
        );
        std::fs::write(folder.path().join(format!("{run}{rank}.json")), json).unwrap();
    }
    folder
}

/// Asserts the exit status, and that the output has `words`, however they are spaced.
#[track_caller]
fn check(folder: &TempDir, arguments: &str, status: i32, words: &str) {
    let output = Command::new(env!("CARGO_BIN_EXE_gpulane"))
        .current_dir(folder)
        .arg("report")
        .args(arguments.split(' '))
        .output()
        .unwrap();
    let text = String::from_utf8(if status == 2 {
        output.stderr
    } else {
        output.stdout
    })
    .unwrap();
    assert_eq!(output.status.code(), Some(status), "{text}");
    assert!(
        Vec::from_iter(text.split_whitespace())
            .join(" ")
            .contains(words),
        "{text}"
    );
}

#[test]
fn one_profile_prints_as_a_tree_and_several_as_ranks() {
    let folder = runs();
    check(
        &folder,
        "old0.json",
        0,
        "step 1 1.50 µs 1.50 µs 800 ns 800 ns 100.0% 4",
    );
    check(
        &folder,
        "old1.json old0.json",
        0,
        "step 2 800 ns 900 ns 1.00 µs 1.11 1",
    );
    check(
        &folder,
        "old1.json old0.json --all",
        0,
        "Launches across ranks",
    );
}

#[test]
fn a_regression_past_the_threshold_exits_with_one() {
    let folder = runs();
    for (flags, status, words) in [
        ("", 1, "step 1.00 µs 1.10 µs +10.0% REGRESSION"),
        (
            " --threshold 9.9%",
            1,
            "FAILED: device-time grew by more than 9.9%",
        ),
        (" --threshold 10", 0, "passed"),
        (" --metric launches", 0, "step 4 4 +0.0%"),
        (
            " --metric measured-flops",
            2,
            "the baseline has no measured-flops",
        ),
        (
            " --metric speed",
            2,
            "the metrics are device-time, host-time",
        ),
        (" --threshold NaN", 2, "give a percentage"),
        (" --floor 101", 2, "from 0 to 100"),
    ] {
        let arguments = format!("new0.json new1.json --baseline old0.json old1.json{flags}");
        check(&folder, &arguments, status, words);
    }
}

#[test]
fn a_page_and_a_trace_are_written_but_never_over_a_profile() {
    let folder = runs();
    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    for _ in 0..2 {
        check(
            &folder,
            "old0.json old1.json --html a.html --trace a.json",
            0,
            "2 ranks",
        );
    }
    assert!(read("a.html").contains("solver, 2 ranks") && read("a.json").contains("rank 1 of 2"));

    let before = read("old0.json");
    check(
        &folder,
        "--trace old0.json old1.json",
        2,
        "is a saved profile",
    );
    assert_eq!(read("old0.json"), before);
    check(&folder, "a.json", 2, "it is a trace");
}

#[test]
fn trouble_exits_with_two_and_names_its_cause() {
    let folder = runs();
    check(&folder, "missing.json", 2, "cannot open \"missing.json\"");
    check(
        &folder,
        "old0.json new0.json",
        2,
        "two profiles are of rank 0",
    );
    check(&folder, "new0.json --threshold 5", 2, "--baseline");
    check(&folder, "old0.json --html .", 2, "cannot write");
}
