//! Prints the CUDA C++ for a WGSL kernel: `to_cuda FILE [ENTRY]`.

use gpu_wgsl::Program;
use gpu_wgsl::cuda::{Source, Variant};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let wgsl = std::fs::read_to_string(arguments.next().ok_or("usage: to_cuda FILE [ENTRY]")?)?;
    let program = Program::new(&wgsl, arguments.next().as_deref().unwrap_or("main"))?;
    print!("{}", Source::new(&program, Variant::Fast)?);
    Ok(())
}
