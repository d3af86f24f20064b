//! Native kernels in each form, and NVRTC on the CUDA sources that no other test compiles.

use gpulane::cuda::{compile, libraries};
use gpulane::{Argument, ErrorKind, Grid, NativeKernel, Result};
use libtest_mimic::Trial;

use crate::harness::{assert_error, needing, needing_gpu, tests};

const SCALE: &str = "
    template <typename T> __global__ void scale(T a, T* x, size_t n) {
        size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
        if (i < n) x[i] *= a;
    }";

pub fn tests() -> Vec<Trial> {
    let with_nvrtc = tests![
        the_benchmarks_and_examples_compile,
        a_compile_error_shows_its_line,
        an_architectures_own_instructions_need_its_suffix
    ];
    let with_gpu = tests![
        source_ptx_and_cubin_give_the_same_result,
        a_kernel_takes_more_arguments_than_a_tuple_holds,
        a_declaration_that_the_code_contradicts_is_refused,
        a_write_from_pinned_memory_has_finished_with_it
    ];
    let with_nvrtc = with_nvrtc
        .into_iter()
        .map(|trial| needing(trial, "NVRTC", libraries::nvrtc().is_ok()));
    with_nvrtc
        .chain(with_gpu.into_iter().map(needing_gpu))
        .collect()
}

/// The CUDA C++ in a Rust file's first raw string.
fn embedded(rust: &str) -> &str {
    rust.split_once("r#\"")
        .and_then(|(_, rest)| rest.split_once("\"#"))
        .expect("the file has a raw string")
        .0
}

fn the_benchmarks_and_examples_compile() -> Result<()> {
    let sources = [
        include_str!("../../benches/driver/kernels.cu"),
        include_str!("../../benches/kernels/native.cu"),
        embedded(include_str!("../../examples/native_kernel.rs")),
        embedded(include_str!("../../gpu-core/src/kernel/native.rs")),
    ];
    for source in sources.map(|source| source.replace("///", "")) {
        let entry = source
            .split_once("__global__ void ")
            .map(|(_, rest)| rest.trim_start_matches("__launch_bounds__(256)"));
        let entry = entry
            .and_then(|rest| rest.split_once('('))
            .expect("it has a kernel")
            .0
            .trim();
        assert!(
            compile(&source, entry, &[], "sm_90")?
                .image
                .starts_with(b"\x7fELF"),
            "{entry}"
        );
    }
    Ok(())
}

fn a_compile_error_shows_its_line() -> Result<()> {
    let source = "\u{feff}__global__ void broken() {\r\n    missing();\r\n}";
    assert_error(
        compile(source, "broken", &[], "sm_90"),
        ErrorKind::Compile,
        &["kernel `broken`", "kernel.cu(2)", "missing"],
    );
    assert_error(
        compile(SCALE, "no_such_kernel", &[], "sm_90"),
        ErrorKind::Compile,
        &["no_such_kernel"],
    );
    Ok(())
}

fn an_architectures_own_instructions_need_its_suffix() -> Result<()> {
    let source = r#"__global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }"#;
    let cubin = compile(source, "fence", &[], "sm_90a")?;
    assert!(cubin.image.starts_with(b"\x7fELF"));
    let plain = compile(source, "fence", &[], "sm_90");
    assert_error(plain, ErrorKind::Compile, &["wgmma"]);
    let ptx = compile(source, "fence", &[], "compute_90a")?;
    assert!(String::from_utf8_lossy(&ptx.image).contains(".target sm_90a"));
    Ok(())
}

fn source_ptx_and_cubin_give_the_same_result() -> Result<()> {
    let stream = gpulane::cuda::devices()?[0].stream("main")?;
    let ptx = compile(SCALE, "scale<float>", &[], "compute_75")?;
    let text = String::from_utf8_lossy(&ptx.image).into_owned();
    let mut x = stream.upload(&[1.0f32, 2.0, 3.0])?;
    let mut run = |kernel: NativeKernel| {
        // SAFETY: these are the code's parameters, and it touches only x[0..n].
        let kernel = unsafe {
            kernel
                .value::<f32>("a")
                .writes::<f32>("x")
                .with_length()
                .declare()
        }?;
        stream.launch(&kernel, Grid::threads(3), (2.0f32, &mut x))
    };
    run(NativeKernel::cuda(SCALE, "scale<float>"))?;
    run(NativeKernel::ptx(text, &ptx.symbol))?;
    // The driver refuses the cubins of all architectures but its device's.
    let cubins = ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"]
        .map(|architecture| compile(SCALE, "scale<float>", &[], architecture));
    let mut cubins = cubins
        .into_iter()
        .flatten()
        .filter(|cubin| cubin.image.starts_with(b"\x7fELF"));
    assert!(cubins.any(|cubin| run(NativeKernel::cubin(cubin.image, &cubin.symbol)).is_ok()));
    assert_eq!(stream.download(&x)?.wait()?, [8.0, 16.0, 24.0]);
    Ok(())
}

fn a_kernel_takes_more_arguments_than_a_tuple_holds() -> Result<()> {
    let stream = gpulane::cuda::devices()?[0].stream("main")?;
    let names: Vec<_> = (0..20).map(|at| format!("v{at}")).collect();
    let source = format!(
        "__global__ void sum(int {}, int* out, size_t n) {{ if (n) *out = {}; }}",
        names.join(", int "),
        names.join(" + ")
    );
    let declaration = names
        .iter()
        .fold(NativeKernel::cuda(source, "sum"), |kernel, name| {
            kernel.value::<i32>(name)
        });
    // SAFETY: these are the code's parameters, and it writes only an element that exists.
    let kernel = unsafe {
        declaration
            .writes::<i32>("out")
            .with_length()
            .group_size([1; 3])
            .declare()
    }?;
    let mut out = stream.zeros::<i32>(1)?;
    let mut arguments: Vec<Box<dyn Argument>> =
        (0..20).map(|value: i32| Box::new(value) as _).collect();
    arguments.push(Box::new(&mut out));
    stream.launch(&kernel, Grid::threads(1), arguments)?;
    assert_eq!(stream.download(&out)?.wait()?, [190]);
    Ok(())
}

fn a_declaration_that_the_code_contradicts_is_refused() -> Result<()> {
    let device = &gpulane::cuda::devices()?[0];
    // SAFETY: neither kernel is ever launched.
    let (no_length, bad_ptx) = unsafe {
        let no_length = NativeKernel::cuda(SCALE, "scale<float>")
            .value::<f32>("a")
            .writes::<f32>("x");
        (
            no_length.declare()?,
            NativeKernel::ptx(".version 7.0\nnonsense", "main").declare()?,
        )
    };
    assert_error(
        no_length.load(device),
        ErrorKind::InvalidArgument,
        &["[4, 8] bytes", "[4, 8, 8]"],
    );
    assert_error(bad_ptx.load(device), ErrorKind::Compile, &["does not load"]);
    Ok(())
}

/// The driver reads pinned memory only when the copy runs, even if it is given as a plain slice.
fn a_write_from_pinned_memory_has_finished_with_it() -> Result<()> {
    let device = &gpulane::cuda::devices()?[0];
    let (stream, mut pinned) = (device.stream("main")?, device.pinned::<u32>(1000)?);
    let (mut busy, mut host) = (stream.empty::<u8>(1 << 30)?, pinned.write()?);
    let mut buffer = stream.empty(1000)?;
    host.fill(1);
    (0..20).try_for_each(|_| stream.fill(&mut busy, 0))?;
    stream.write(&host, &mut buffer)?;
    host.fill(2);
    assert_eq!(stream.download(&buffer)?.wait()?, [1; 1000]);
    Ok(())
}
