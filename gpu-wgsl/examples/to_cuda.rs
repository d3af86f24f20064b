//! Prints the CUDA C++ for a WGSL kernel: `to_cuda FILE [ENTRY [OVERRIDE=NUMBER]...]`.

use gpu_wgsl::cuda::{Source, Variant};

const USAGE: &str = "usage: to_cuda FILE [ENTRY [OVERRIDE=NUMBER]...]";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let wgsl = std::fs::read_to_string(arguments.first().ok_or(USAGE)?)?;
    let entry = arguments.get(1).map_or("main", String::as_str);
    let overrides = arguments.iter().skip(2).map(|pair| {
        let (name, value) = pair.split_once('=')?;
        Some((name, value.parse().ok()?))
    });
    let overrides: Vec<_> = overrides.collect::<Option<_>>().ok_or(USAGE)?;
    let program = gpu_wgsl::compile(&wgsl, entry, &overrides)?;
    print!("{}", Source::new(&program, Variant::Fast)?);
    Ok(())
}
