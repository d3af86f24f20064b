//! An endless series of tables, each finished by a kernel from a version of another store.

use gpulane::{
    Buffer, Device, Grid, Interval, IntervalStore, Kernel, MirroredProduct, Result, Stream, Version,
};

pub const LEN: usize = 128;

/// How many runs share one version of the offsets, and one of the factor.
const OFFSET_RUNS: u64 = 5;
const FACTOR_RUNS: u64 = 2;

/// `(k, &a, &b, &mut out)` sets `out` to `k * a + b`.
pub fn kernel() -> Result<Kernel> {
    let source = "
        @group(0) @binding(0) var<uniform> k: u32;
        @group(0) @binding(1) var<storage> a: array<u32>;
        @group(0) @binding(2) var<storage> b: array<u32>;
        @group(0) @binding(3) var<storage, read_write> out: array<u32>;
        @compute @workgroup_size(64)
        fn multiply_add(@builtin(global_invocation_id) id: vec3u) {
            if id.x < arrayLength(&out) { out[id.x] = k * a[id.x] + b[id.x]; }
        }";
    Kernel::wgsl(source, "multiply_add")
}

pub fn values(seed: u64) -> Vec<u32> {
    let value = |at: u64| ((seed << 8 | at).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
    (0..LEN as u64).map(value).collect()
}

/// What the table of `run` must hold.
pub fn expected(run: u64) -> impl Iterator<Item = u32> {
    let factor = (run / FACTOR_RUNS) as u32;
    let offsets = values(run / OFFSET_RUNS).into_iter();
    offsets.map(move |offset| offset.wrapping_mul(factor).wrapping_add(offset))
}

pub struct Offsets(Vec<u32>);

impl MirroredProduct for Offsets {
    type OnDevice = Buffer<u32>;

    fn to_device(&self, stream: &Stream) -> Result<Buffer<u32>> {
        stream.upload(&self.0)
    }
}

pub struct Table {
    factor: u32,
    offsets: Version<u64, Offsets>,
    kernel: Kernel,
}

impl MirroredProduct for Table {
    type OnDevice = Buffer<u32>;

    fn to_device(&self, stream: &Stream) -> Result<Buffer<u32>> {
        let (offsets, mut table) = (self.offsets.get(stream)?, stream.empty(LEN)?);
        let arguments = (self.factor, offsets, offsets, &mut table);
        stream.launch(&self.kernel, Grid::threads(LEN), arguments)?;
        Ok(table)
    }
}

pub fn store(device: &Device, kernel: &Kernel) -> Result<IntervalStore<u64, Table>> {
    let every = |runs: u64| {
        move |&run: &u64| {
            Ok(Some(Interval::from(
                run - run % runs..run - run % runs + runs,
            )))
        }
    };
    let offsets = (device
        .interval_store("offsets")
        .finder(every(OFFSET_RUNS))
        .limit(2))
    .build(|demand| Ok(Offsets(values(demand.interval().start() / OFFSET_RUNS))))?;
    let kernel = kernel.clone();
    device
        .interval_store("tables")
        .finder(every(FACTOR_RUNS))
        .depends_on(&offsets)
        .limit(3)
        .prefetch_next(true)
        .build(move |demand| {
            Ok(Table {
                factor: (demand.interval().start() / FACTOR_RUNS) as u32,
                offsets: demand.dependency(&offsets)?,
                kernel: kernel.clone(),
            })
        })
}
