//! What the types forbid. `scripts/check-release` requires that each marked line fails with the
//! error code and the words after its mark, and that every other line compiles. Most marked lines
//! stand beside the right form, so that only the misuse differs.

#![allow(dead_code, unused)]

use gpulane::{
    Buffer, Collective, Event, Grid, Kernel, NativeKernel, Pinned, Range, Reduce, Result, Span,
    Stream,
};

fn writing_needs_a_mutable_borrow(stream: &Stream, x: &mut Buffer<f32>) -> Result<()> {
    stream.fill(&mut *x, 1.0)?;
    stream.fill(&*x, 1.0) //~ E0277 AsSliceMut
}

fn a_launch_cannot_write_what_it_reads(stream: &Stream, kernel: &Kernel) -> Result<()> {
    let mut x = stream.zeros::<f32>(4)?;
    stream.launch(kernel, Grid::threads(4), (&x, &x))?;
    stream.launch(kernel, Grid::threads(4), (&x, &mut x)) //~ E0502 also borrowed as immutable
}

fn a_copy_cannot_overlap_itself(stream: &Stream, mut x: Buffer<f32>) -> Result<()> {
    let [from, mut to] = x.disjoint_mut([0..2, 2..4])?;
    stream.copy(&from, &mut to)?;
    stream.copy(x.slice(0..2)?, x.slice_mut(1..3)?) //~ E0502 also borrowed as immutable
}

fn a_slice_cannot_outlive_its_buffer(stream: &Stream, x: Buffer<f32>) -> Result<Vec<f32>> {
    let slice = x.slice(..2)?;
    drop(x); //~ E0505 because it is borrowed
    stream.download(slice)?.wait()
}

fn a_buffer_has_one_owner(x: Buffer<f32>) -> Buffer<f32> {
    x.clone() //~ E0599 no method named `clone`
}

fn a_copy_keeps_the_element_type(stream: &Stream, x: &Buffer<u32>) -> Result<()> {
    stream.copy(x, &mut stream.empty::<u32>(4)?)?;
    stream.copy(x, &mut stream.empty::<f32>(4)?) //~ E0271 Element == u32
}

fn elements_are_plain_data(stream: &Stream) {
    stream.zeros::<u8>(4);
    stream.zeros::<bool>(4); //~ E0277 Pod
}

fn the_host_cannot_touch_device_memory(x: &Buffer<f32>, pinned: &Pinned<f32>) -> Result<f32> {
    pinned.slice(..1)?.read()?;
    x.slice(..1)?.read()?; //~ E0599 no method named `read`
    Ok(x[0]) //~ E0608 cannot index
}

fn a_copy_cannot_change_memory_that_the_host_reads(stream: &Stream, x: &Buffer<f32>) -> Result<f32> {
    let mut pinned = stream.device().pinned::<f32>(4)?;
    let values = pinned.read()?;
    stream.copy(x, &mut pinned)?; //~ E0502 also borrowed as immutable
    Ok(values[0])
}

fn a_copy_cannot_read_memory_that_the_host_writes(stream: &Stream, x: &mut Buffer<f32>) -> Result<()> {
    let mut pinned = stream.device().pinned::<f32>(4)?;
    let mut values = pinned.write()?;
    stream.copy(&pinned, x)?; //~ E0502 also borrowed as mutable
    values[0] = 1.0;
    Ok(())
}

fn a_download_is_out_of_reach_until_it_is_waited_for(stream: &Stream, x: &Buffer<f32>) -> Result<f32> {
    stream.download(x)?.wait()?[0];
    Ok(stream.download(x)?[0]) //~ E0608 cannot index
}

fn kernel_arguments_have_a_fixed_width(stream: &Stream, kernel: &Kernel) -> Result<()> {
    stream.launch(kernel, Grid::threads(4), (4u32,))?;
    stream.launch(kernel, Grid::threads(4), (4usize,)) //~ E0277 usize
}

fn a_kernel_cannot_take_a_host_slice(stream: &Stream, kernel: &Kernel, x: &[f32]) -> Result<()> {
    stream.launch(kernel, Grid::threads(4), (x,)) //~ E0277 &[f32]
}

fn only_numbers_are_reduced(world: &Collective, stream: &Stream) -> Result<()> {
    let mut pairs = stream.zeros::<[f32; 2]>(4)?;
    world.broadcast(stream, &mut pairs, 0)?;
    world.all_reduce(stream, &mut pairs, Reduce::Sum) //~ E0277 Number
}

fn a_host_function_cannot_borrow_from_its_caller(stream: &Stream, count: u32) -> Result<()> {
    stream.host_fn(move || Ok(println!("{count}")))?;
    stream.host_fn(|| Ok(println!("{count}"))) //~ E0373 may outlive the current function
}

fn a_range_stays_on_its_thread(range: Range, span: Span) {
    std::thread::spawn(move || drop(span));
    std::thread::spawn(move || drop(range)); //~ E0277 cannot be sent between threads
}

fn an_event_exists_only_by_being_recorded() -> Event {
    Event::default() //~ E0599 named `default`
}

fn unchecked_code_needs_unsafe(stream: &Stream, native: NativeKernel, x: &Buffer<f32>) -> Result<()> {
    let kernel = native.declare()?; //~ E0133 call to unsafe function
    stream.launch_unchecked(&kernel, Grid::threads(4), (x,))?; //~ E0133 call to unsafe function
    stream.external((x,), |_| Ok(())) //~ E0133 call to unsafe function
}

fn main() {}
