//! Runs one case on this process's ranks, and pools the figures of all processes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Instant;

use gpulane::bytemuck::Pod;
use gpulane::{
    Buffer, Collective, Error, ErrorKind, Number, NumberType, Reduce, Result, SliceMut, Stream,
    bf16, f16,
};

use super::case::{Case, Layout, Operation, UNWRITTEN};
use super::options::Options;

pub struct Measured {
    /// For one call.
    pub seconds: f64,
    /// Over all ranks, if the results were checked.
    pub wrong: Option<u64>,
}

pub struct Bench<'a> {
    options: &'a Options,
    ranks: Vec<Rank>,
}

struct Rank {
    world: Collective,
    /// The handle for the calls that are measured.
    timed: Collective,
    stream: Stream,
    /// Each has room for the largest case. Calls in place use only `to`.
    from: Buffer<u64>,
    to: Buffer<u64>,
}

/// A number type that the checks can make and read.
trait Sample: Number {
    const EPSILON: f64;
    fn from_small(value: u8) -> Self;
    fn widen(self) -> f64;
}

macro_rules! samples {
    ($($variant:ident: $ty:ty, $epsilon:expr, $from:expr, $widen:expr;)*) => {
        $(impl Sample for $ty {
            const EPSILON: f64 = $epsilon;
            fn from_small(value: u8) -> Self { $from(value) }
            fn widen(self) -> f64 { $widen(self) }
        })*

        impl Bench<'_> {
            /// `None` if the operation has no such form.
            pub fn measure(&mut self, case: &Case, in_place: bool) -> Result<Option<Measured>> {
                match case.number {
                    _ if in_place && case.operation == Operation::Sendrecv => Ok(None),
                    $(NumberType::$variant => self.measure_as::<$ty>(case, in_place).map(Some),)*
                    _ => Ok(None),
                }
            }
        }
    };
}

samples! {
    I8: i8, 0.0, u8::cast_signed, f64::from;
    U8: u8, 0.0, u8::from, f64::from;
    I32: i32, 0.0, i32::from, f64::from;
    U32: u32, 0.0, u32::from, f64::from;
    I64: i64, 0.0, i64::from, |value| value as f64;
    U64: u64, 0.0, u64::from, |value| value as f64;
    F16: f16, f16::EPSILON.to_f64_const(), f16::from, f64::from;
    Bf16: bf16, bf16::EPSILON.to_f64_const(), bf16::from, f64::from;
    F32: f32, f32::EPSILON as f64, f32::from, f64::from;
    F64: f64, f64::EPSILON, f64::from, f64::from;
}

impl<'a> Bench<'a> {
    pub fn new(options: &'a Options, ranks: Vec<Collective>) -> Result<Self> {
        let words = options.maxbytes().div_ceil(8);
        let prepare = |world: Collective| {
            let stream = world.device().stream("bench")?;
            Ok(Rank {
                from: stream.zeros(words)?.named("from"),
                to: stream.zeros(words)?.named("to"),
                timed: world.clone(),
                world,
                stream,
            })
        };
        let ranks = ranks.into_iter().map(prepare).collect::<Result<_>>()?;
        let mut bench = Self { options, ranks };

        let mut hasher = DefaultHasher::new();
        options.fingerprint().hash(&mut hasher);
        let flags = bench.gather(|_| hasher.finish())?;
        if let Some(rank) = flags.iter().position(|theirs| *theirs != flags[0]) {
            return Err(Error::new(
                ErrorKind::Mismatch,
                format_args!("rank {rank} has other flags than rank 0; give all ranks the same"),
            ));
        }
        for rank in bench.ranks.iter_mut().filter(|_| options.unchecked) {
            // SAFETY: the flags alone decide the calls, and all ranks have the same ones.
            rank.timed = unsafe { rank.world.unchecked() };
        }
        Ok(bench)
    }

    /// A line for each rank of the whole job.
    pub fn describe_ranks(&self) -> Result<Vec<String>> {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
        let host = host.or_else(|| std::env::var("COMPUTERNAME").ok());
        let lines = self.gather(|at| {
            let device = self.ranks[at].world.device();
            let line = format!(
                "Pid {:6} on {} device {device} [{}] {}",
                std::process::id(),
                host.as_deref().unwrap_or("localhost").trim(),
                device.info().pci_address.as_deref().unwrap_or("-"),
                device.info().name
            );
            let mut bytes = line.bytes();
            [(); 256].map(|()| bytes.next().unwrap_or(b' '))
        })?;
        let text = |line: &[u8; 256]| String::from_utf8_lossy(line).trim_end().to_owned();
        Ok(lines.iter().map(text).collect())
    }

    /// Every rank's value, given those of this process's ranks by their place here.
    fn gather<T: Pod>(&self, value: impl Fn(usize) -> T) -> Result<Vec<T>> {
        let mut results = Vec::new();
        for (at, Rank { world, stream, .. }) in self.ranks.iter().enumerate() {
            let mut all = stream.empty(world.size())?;
            world.all_gather_into(stream, &stream.upload(&[value(at)])?, &mut all)?;
            results.push(stream.download(&all)?);
        }
        results
            .into_iter()
            .try_fold(Vec::new(), |_, all| all.wait())
    }

    fn measure_as<T: Sample>(&mut self, case: &Case, in_place: bool) -> Result<Measured> {
        let options = self.options;
        let mut wrong = vec![0; self.ranks.len()];
        for _ in 0..options.checks {
            for rank in &mut self.ranks {
                rank.load::<T>(case, in_place)?;
                rank.call::<T>(case, in_place)?;
            }
            for (rank, wrong) in self.ranks.iter_mut().zip(&mut wrong) {
                *wrong = rank.count_wrong::<T>(case)?.max(*wrong);
            }
        }
        let seconds = self.time(&|rank| rank.call::<T>(case, in_place))?;
        self.pool(seconds, &wrong)
    }

    fn time(&mut self, call: &dyn Fn(&mut Rank) -> Result<()>) -> Result<f64> {
        let (options, ranks) = (self.options, &mut self.ranks);
        let sync = |ranks: &[Rank]| ranks.iter().try_for_each(|rank| rank.stream.sync());
        for _ in 0..options.warmup {
            ranks.iter_mut().try_for_each(call)?;
        }
        (ranks.iter()).try_for_each(|rank| rank.world.barrier(&rank.stream))?;
        sync(ranks)?;

        let start = Instant::now();
        for _ in 0..options.iters.get() {
            ranks.iter_mut().try_for_each(call)?;
            if options.sync_each == 1 {
                sync(ranks)?;
            }
        }
        sync(ranks)?;
        Ok(start.elapsed().as_secs_f64() / f64::from(options.iters.get()))
    }

    fn pool(&self, seconds: f64, wrong: &[u64]) -> Result<Measured> {
        let all = self.gather(|at| [seconds.to_bits(), wrong[at]])?;
        let times = all.iter().map(|[seconds, _]| f64::from_bits(*seconds));
        Ok(Measured {
            seconds: match self.options.average {
                0 => f64::from_bits(all[0][0]),
                1 => times.sum::<f64>() / all.len() as f64,
                2 => times.fold(f64::INFINITY, f64::min),
                _ => times.fold(0.0, f64::max),
            },
            wrong: (self.options.checks > 0).then(|| all.iter().map(|[_, wrong]| wrong).sum()),
        })
    }
}

/// Some elements of `buffer`, taken as a row of `T`.
fn part<T: Pod>(
    buffer: &mut Buffer<u64>,
    range: std::ops::Range<usize>,
) -> Result<SliceMut<'_, T>> {
    buffer.slice_mut(..)?.cast::<T>()?.into_part(range)
}

impl Rank {
    fn load<T: Sample>(&mut self, case: &Case, in_place: bool) -> Result<()> {
        let (rank, stream) = (self.world.rank(), &self.stream);
        let Layout { input, result } = case.layout(rank);
        stream.fill(part(&mut self.to, result)?, T::from_small(UNWRITTEN))?;
        let values: Vec<_> = (0..input.len())
            .map(|at| T::from_small(case.input(rank, at)))
            .collect();
        let buffer = if in_place {
            &mut self.to
        } else {
            &mut self.from
        };
        stream.write(&values, part(buffer, input)?)
    }

    fn call<T: Sample>(&mut self, case: &Case, in_place: bool) -> Result<()> {
        let (world, stream) = (&self.timed, &self.stream);
        let Layout { input, result } = case.layout(world.rank());
        let (reduce, root) = (
            case.reduction.unwrap_or(Reduce::Sum),
            case.root.unwrap_or(0),
        );
        if in_place {
            let buffer = part::<T>(&mut self.to, 0..input.end.max(result.end))?;
            return match case.operation {
                Operation::AllReduce => world.all_reduce(stream, buffer, reduce),
                Operation::Reduce => world.reduce(stream, buffer, reduce, root),
                Operation::Broadcast => world.broadcast(stream, buffer, root),
                Operation::AllGather => world.all_gather(stream, buffer),
                Operation::ReduceScatter => world.reduce_scatter(stream, buffer, reduce),
                Operation::Gather => world.gather(stream, buffer, root),
                Operation::Scatter => world.scatter(stream, buffer, root),
                Operation::AllToAll => world.all_to_all(stream, buffer),
                Operation::Sendrecv => Err(Error::other("a send cannot be in place")),
            };
        }
        let (from, to) = (
            part::<T>(&mut self.from, input)?,
            part(&mut self.to, result)?,
        );
        match case.operation {
            Operation::AllReduce => world.all_reduce_into(stream, from, to, reduce),
            Operation::Reduce => world.reduce_into(stream, from, to, reduce, root),
            Operation::Broadcast => world.broadcast_into(stream, from, to, root),
            Operation::AllGather => world.all_gather_into(stream, from, to),
            Operation::ReduceScatter => world.reduce_scatter_into(stream, from, to, reduce),
            Operation::Gather => world.gather_into(stream, from, to, root),
            Operation::Scatter => world.scatter_into(stream, from, to, root),
            Operation::AllToAll => world.all_to_all_into(stream, from, to),
            Operation::Sendrecv => world.group(stream, |group| {
                let (rank, size) = (world.rank(), world.size());
                group.send(from, (rank + 1) % size)?;
                group.receive(to, (rank + size - 1) % size)
            }),
        }
    }

    fn count_wrong<T: Sample>(&mut self, case: &Case) -> Result<u64> {
        let rank = self.world.rank();
        let result = part::<T>(&mut self.to, case.layout(rank).result)?;
        let values = self.stream.download(result)?.wait()?;
        Ok(case.count_wrong(rank, &mut values.into_iter().map(T::widen), T::EPSILON))
    }
}
