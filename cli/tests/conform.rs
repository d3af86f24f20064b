//! `gpulane conform`, as a user runs it.
#![cfg(feature = "mock")]

use std::process::Command;

/// The exit status, the output and the errors, on a machine whose CUDA driver is missing.
fn conform(args: &[&str]) -> (Option<i32>, String, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_gpulane"))
        .arg("conform")
        .args(args)
        .env("GPULANE_LIBCUDA", "/nowhere/libcuda.so.1")
        .env("GPULANE_DEVICE", "mock")
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code(),
        text(output.stdout),
        text(output.stderr),
    )
}

fn row<'a>(output: &'a str, rule: &str) -> Vec<&'a str> {
    let line = output.lines().find(|line| line.starts_with(rule)).unwrap();
    let words: Vec<_> = line.split_whitespace().collect();
    words[words.len() - 4..].to_vec()
}

#[test]
fn a_run_prints_a_table_by_rule_and_writes_junit() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("report.xml");
    let args = [
        "p4",
        "gibibytes",
        "O4::programs",
        "--programs",
        "20",
        "-j2",
        "--junit",
        file.to_str().unwrap(),
    ];
    let (status, output, errors) = conform(&args);
    assert_eq!((status, &*errors), (Some(0), ""), "{output}");
    let cases = gpu_conformance::cases().into_iter();
    let p4 = cases
        .filter(|case| case.rule() == gpu_conformance::Rule::P4)
        .count();
    assert_eq!(
        [row(&output, "P4"), row(&output, "M3")],
        [[&*p4.to_string(), "-", "-", "-"], ["-", "-", "2", "-"]]
    );
    assert!(
        output.starts_with("mock:0: ")
            && output.contains(&format!("{} passed, 0 failed, 2 unsupported", p4 + 1)),
        "{output}"
    );
    assert!(
        output.contains("unsupported M3::safe::offsets_past_four_gibibytes_work: it would"),
        "{output}"
    );

    let xml = std::fs::read_to_string(file).unwrap();
    let document = roxmltree::Document::parse(&xml).unwrap();
    let count = |tag| {
        document
            .descendants()
            .filter(|node| node.has_tag_name(tag))
            .count()
    };
    assert_eq!(
        ["testsuite", "testcase", "skipped", "failure"].map(count),
        [3, p4 + 3, 2, 0]
    );
    assert_eq!(document.root_element().attribute("skipped"), Some("2"));
}

#[test]
fn a_case_past_its_time_limit_fails_the_run_unless_that_is_expected() {
    let slow = [
        "O4::programs",
        "--programs",
        "4000000000",
        "--time-limit",
        "0.2",
    ];
    let (status, output, _) = conform(&slow);
    assert_eq!(
        (status, row(&output, "O4")),
        (Some(1), vec!["-", "1", "-", "-"])
    );
    assert!(
        output.contains("FAILED O4::programs::") && output.contains("time limit of 200ms"),
        "{output}"
    );

    let (status, output, _) =
        conform(&[&slow[..], &["--expect-failure", "calls_that_race"]].concat());
    assert_eq!(
        (status, row(&output, "O4")),
        (Some(0), vec!["-", "-", "-", "1"])
    );
}

#[test]
fn the_list_names_every_case_and_needs_no_device() {
    let (status, output, _) = conform(&["--list", "--device", "cuda"]);
    assert_eq!(
        (status, output.lines().count()),
        (Some(0), gpu_conformance::cases().len())
    );
}

#[test]
fn what_cannot_run_is_refused_with_the_reason() {
    for (args, reason) in [
        (
            &["--device", "cuda"][..],
            if cfg!(feature = "cuda") {
                "/nowhere/libcuda.so.1"
            } else {
                "built without"
            },
        ),
        (&["--device", "mock:9"], "there is no mock:9"),
        (&["--device", "cdua"], "names no device"),
        (&["Z9"], "no case matches \"Z9\""),
        (
            &["--expect-failure", "nothing of the kind"],
            "no case matches",
        ),
        (&["--time-limit", "0"], "above zero"),
        (&["--jobs", "0"], "--jobs"),
        (
            &["--junit", "/nowhere/report.xml"],
            "cannot write /nowhere/report.xml",
        ),
    ] {
        let (status, output, errors) = conform(args);
        assert_eq!((status, &*output), (Some(2), ""), "{args:?}");
        assert!(errors.contains(reason), "{errors}");
    }
}
