//! One device's share of the counting.

use std::io::Read;
use std::time::Duration;

use gpulane::{
    AsSliceMut, Buffer, Capability, Collective, Device, Event, Grid, Kernel, Mirrored,
    MirroredProduct, Pinned, Reduce, Result, Stream, range,
};

/// What one copy and one launch take.
pub const CHUNK: usize = 4 << 20;

/// The kernel reads 16 bytes at a time, and each of its threads does that this often.
const READS: usize = 8;

/// For each byte, the byte that it is counted as.
pub struct Table([u32; 256]);

impl Table {
    pub fn new(fold_case: bool) -> Self {
        let map = |byte: u8| {
            if fold_case {
                byte.to_ascii_lowercase()
            } else {
                byte
            }
        };
        Self(std::array::from_fn(|byte| map(byte as u8).into()))
    }
}

impl MirroredProduct for Table {
    type OnDevice = Buffer<u32>;

    fn to_device(&self, stream: &Stream) -> Result<Buffer<u32>> {
        stream.upload(&self.0)
    }
}

/// While the device counts one chunk, it copies the next and the host reads a third. No wait is
/// written here: gpulane infers each from the buffers that the calls use.
pub struct Counter {
    kernel: Kernel,
    table: Mirrored<Table>,
    copies: Stream,
    compute: Stream,
    /// The first of these is used next.
    slots: [(Pinned<u8>, Buffer<u8>); 2],
    counts: Buffer<u64>,
    started: Option<Event>,
}

impl Counter {
    pub fn new(device: &Device, kernel: &Kernel, table: &Mirrored<Table>) -> Result<Self> {
        range!("set up {device}");
        kernel.load(device)?;
        let (copies, compute) = (device.stream("copies")?, device.stream("compute")?);
        let slot = || {
            Ok::<_, gpulane::Error>((device.pinned(CHUNK)?, copies.empty(CHUNK)?.named("chunk")))
        };
        let slots = [slot()?, slot()?];
        let counts = compute.zeros(256)?.named("counts");
        let started = timestamp(&compute)?;
        Ok(Self {
            kernel: kernel.clone(),
            table: table.clone(),
            copies,
            compute,
            slots,
            counts,
            started,
        })
    }

    /// Queues the counting of the next chunk of `input`, and returns its length.
    pub fn feed(&mut self, input: &mut impl Read) -> Result<usize> {
        self.slots.swap(0, 1);
        let (staging, chunk) = &mut self.slots[0];
        let (len, padded) = {
            range!("read");
            let mut bytes = staging.write()?;
            let len = read_up_to(input, &mut bytes)?;
            let padded = len.next_multiple_of(16);
            bytes[len..padded].fill(0);
            (len, padded)
        };

        range!("count");
        self.copies
            .copy(staging.slice(..padded)?, chunk.slice_mut(..padded)?)?;
        let arguments = (
            (padded - len) as u32,
            chunk.slice(..padded)?.cast::<u32>()?,
            self.table.get(&self.compute)?,
            self.counts.as_slice_mut().cast::<u32>()?,
        );
        self.compute.launch(
            &self.kernel,
            Grid::threads(padded.div_ceil(16 * READS)),
            arguments,
        )?;
        Ok(len)
    }

    /// Queues the sum with the other ranks' counts.
    pub fn add_up(&mut self, rank: &Collective) -> Result<()> {
        range!("all-reduce");
        rank.all_reduce(&self.compute, &mut self.counts, Reduce::Sum)
    }

    /// The counts, and the device's time from the first chunk to here if it can tell.
    pub fn finish(self) -> Result<(Vec<u64>, Option<Duration>)> {
        range!("read back");
        let ended = timestamp(&self.compute)?;
        let counts = self.compute.download(&self.counts)?.wait()?;
        let time = ended
            .zip(self.started)
            .map(|(ended, started)| ended.since(&started));
        Ok((counts, time.transpose()?))
    }
}

fn timestamp(stream: &Stream) -> Result<Option<Event>> {
    stream
        .device()
        .supports(Capability::Timestamps)
        .then(|| stream.timestamp())
        .transpose()
}

/// Fills `buffer`, unless the input ends first.
fn read_up_to(input: &mut impl Read, buffer: &mut [u8]) -> std::io::Result<usize> {
    let mut len = 0;
    while len < buffer.len() {
        match input.read(&mut buffer[len..]) {
            Ok(0) => break,
            Ok(read) => len += read,
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(len)
}
