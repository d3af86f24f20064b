//! Ranges as an NVTX tool sees them, with no GPU.

use std::process::{Command, ExitCode};

use gpulane::{Label, Range, Result, Span, range};
use libtest_mimic::Trial;

use crate::harness::{is_installed, needing, test};

pub fn tests() -> Vec<Trial> {
    let name = if cfg!(feature = "nvtx") {
        "nvtx::a_tool_sees_every_range"
    } else {
        "nvtx::without_the_feature_one_line_says_how_to_get_it"
    };
    vec![needing(
        test(name, under_a_tool),
        "a C compiler",
        is_installed("cc"),
    )]
}

pub fn open_ranges() -> ExitCode {
    range!();
    for layer in 0..2 {
        range!("layer {layer}");
    }
    let (outer, inner) = (
        Range::new("größe\0%s"),
        Range::open(|| Label::constant("inner").color(0x00ff80).value(-7)),
    );
    drop((outer, inner));
    let span = Span::new("request");
    std::thread::spawn(move || drop(span)).join().unwrap();
    ExitCode::SUCCESS
}

fn under_a_tool() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (source, library) = (
        folder.path().join("injection.c"),
        folder.path().join("injection.so"),
    );
    std::fs::write(&source, include_str!("injection.c"))?;
    assert!(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-o"])
            .args([&library, &source])
            .status()?
            .success()
    );

    let output = crate::command(&[], "ranges")
        .env("NVTX_INJECTION64_PATH", &library)
        .output()?;
    let (seen, said) = (
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    assert!(output.status.success(), "{said}");
    if cfg!(feature = "nvtx") {
        let inner = "push inner #ff00ff80 =-7";
        let layers = "push layer 0\npop\npush layer 1\npop";
        assert_eq!(
            seen,
            format!(
                "push open_ranges\n{layers}\npush größe %s\n{inner}\npop\npop\n{inner}\npop\nstart request\nend 42\npop\n"
            )
        );
        assert_eq!(said, "");
    } else {
        assert!(
            seen.is_empty() && said.lines().count() == 1 && said.contains("`nvtx` feature"),
            "{said}"
        );
    }
    assert_eq!(crate::command(&[], "ranges").output()?.stderr, b"");
    Ok(())
}
