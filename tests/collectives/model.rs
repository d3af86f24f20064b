//! Every collective operation, and what it must give by its sequential definition.

use gpulane::{Collective, Number, NumberType, Pending, Reduce, Result, Stream, bf16, f16};

pub const REDUCTIONS: [Reduce; 5] = [
    Reduce::Sum,
    Reduce::Product,
    Reduce::Min,
    Reduce::Max,
    Reduce::Average,
];

pub const NUMBERS: [NumberType; 10] = {
    use NumberType::*;
    [I8, U8, I32, U32, I64, U64, F16, Bf16, F32, F64]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    AllToAll,
    /// Each rank sends to the next and receives from the one before, in a group.
    Ring,
}

pub const OPERATIONS: [Operation; 9] = {
    use Operation::*;
    [
        AllReduce,
        Reduce,
        ReduceScatter,
        Broadcast,
        AllGather,
        Gather,
        Scatter,
        AllToAll,
        Ring,
    ]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    pub operation: Operation,
    pub in_place: bool,
    pub number: NumberType,
    pub reduce: Reduce,
    pub root: usize,
    pub count: usize,
}

/// A number type, with exact arithmetic on whole numbers beside it.
trait Modelled: Number {
    /// The relative error of one rounding, or zero for an integer.
    const EPSILON: f64;
    fn from_whole(whole: i128) -> Self;
    fn whole(self) -> i128;
    fn real(self) -> f64;
}

macro_rules! modelled {
    ($($ty:ty, $epsilon:expr, $from:expr, $real:expr, $whole:expr;)*) => {$(
        impl Modelled for $ty {
            const EPSILON: f64 = $epsilon;
            fn from_whole(whole: i128) -> Self { $from(whole) }
            fn whole(self) -> i128 { $whole(self) }
            fn real(self) -> f64 { $real(self) }
        }
    )*};
}
modelled! {
    f16, 1e-3, |x| f16::from_f64(x as f64), f16::to_f64, |x: f16| x.to_f64() as i128;
    bf16, 8e-3, |x| bf16::from_f64(x as f64), bf16::to_f64, |x: bf16| x.to_f64() as i128;
    f32, 1.2e-7, |x| x as f32, f64::from, |x| x as i128;
    f64, 2.3e-16, |x| x as f64, |x| x, |x| x as i128;
}
macro_rules! integers {
    ($($ty:ty),*) => { modelled!($($ty, 0.0, |x| x as $ty, |x| x as f64, i128::from;)*); };
}
integers!(i8, u8, i32, u32, i64, u64);

/// Queued work, and the check of its result.
pub type Check = Box<dyn FnOnce() -> Result<()>>;

impl Case {
    pub fn reduces(&self) -> bool {
        matches!(
            self.operation,
            Operation::AllReduce | Operation::Reduce | Operation::ReduceScatter
        )
    }

    pub fn has_root(&self) -> bool {
        matches!(
            self.operation,
            Operation::Reduce | Operation::Broadcast | Operation::Gather | Operation::Scatter
        )
    }

    /// Each operation in place and not, with each type and reduction at least once.
    pub fn tour(size: usize) -> impl Iterator<Item = Self> {
        let each = |(at, operation)| (0..20).map(move |turn: usize| (at + turn, turn, operation));
        OPERATIONS
            .into_iter()
            .enumerate()
            .flat_map(each)
            .map(move |(at, turn, operation)| Self {
                operation,
                in_place: turn < 10,
                number: NUMBERS[turn % 10],
                reduce: REDUCTIONS[(at + turn / 10) % 5],
                root: at % size,
                count: [1, 7, 0, 1000, 3, 70_001, 64][at % 7],
            })
    }

    /// Queues this rank's part.
    pub fn queue(self, world: &Collective, stream: &Stream) -> Result<Check> {
        macro_rules! dispatch {
            ($($variant:ident $ty:ty),*) => {
                match self.number {
                    $(NumberType::$variant => self.queue_as::<$ty>(world, stream),)*
                    other => panic!("no model of {other}"),
                }
            };
        }
        dispatch!(I8 i8, U8 u8, I32 i32, U32 u32, I64 i64, U64 u64, F16 f16, Bf16 bf16, F32 f32, F64 f64)
    }

    /// Element `at` of a rank's input. Integers use all their bits, and floats stay exact.
    fn input<T: Modelled>(&self, rank: usize, at: usize) -> T {
        let bits = ((rank as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ at as u64)
            .wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = i128::from(bits ^ (bits >> 29));
        T::from_whole(
            match (T::EPSILON > 0.0, self.reduces().then_some(self.reduce)) {
                (true, Some(Reduce::Product)) => [1, -1, 2, -2, 1, 1, -1][(bits % 7) as usize],
                (true, Some(_)) => bits % 21 - 10,
                (true, None) => bits % 256,
                (false, _) => bits,
            },
        )
    }

    /// The expected element `at` of `rank`'s result, as a whole number and what to divide it by.
    fn expected<T: Modelled>(&self, rank: usize, size: usize, at: usize) -> (i128, i128) {
        let input = |rank, at| self.input::<T>(rank, at).whole();
        let (share, within) = (at / self.count, at % self.count);
        let reduced = |at| {
            let all = (0..size).map(|rank| input(rank, at));
            match self.reduce {
                Reduce::Product => (all.fold(1, i128::wrapping_mul), 1),
                Reduce::Min => (all.min().unwrap(), 1),
                Reduce::Max => (all.max().unwrap(), 1),
                Reduce::Average => (all.sum(), size as i128),
                _ => (all.sum(), 1),
            }
        };
        match self.operation {
            Operation::AllReduce | Operation::Reduce => reduced(at),
            Operation::ReduceScatter => reduced(rank * self.count + at),
            Operation::Broadcast => (input(self.root, at), 1),
            Operation::AllGather | Operation::Gather => (input(share, within), 1),
            Operation::Scatter => (input(self.root, rank * self.count + at), 1),
            Operation::AllToAll => (input(share, rank * self.count + within), 1),
            Operation::Ring => (input((rank + size - 1) % size, at), 1),
        }
    }

    fn queue_as<T: Modelled>(self, world: &Collective, stream: &Stream) -> Result<Check> {
        let Self {
            operation,
            reduce,
            root,
            count,
            ..
        } = self;
        let (rank, size) = (world.rank(), world.size());
        let at_root = |shares: usize| if rank == root { shares } else { 0 };
        let (sent, received) = match operation {
            Operation::AllReduce | Operation::Ring => (1, 1),
            Operation::Reduce => (1, at_root(1)),
            Operation::ReduceScatter => (size, 1),
            Operation::Broadcast => (at_root(1), 1),
            Operation::AllGather => (1, size),
            Operation::Gather => (1, at_root(size)),
            Operation::Scatter => (at_root(size), 1),
            Operation::AllToAll => (size, size),
        };
        let input: Vec<T> = (0..sent * count).map(|at| self.input(rank, at)).collect();

        // One element on each side must stay as it is, and makes every offset an odd one.
        let in_place = self.in_place && operation != Operation::Ring;
        let len = if in_place {
            sent.max(received)
        } else {
            received
        } * count;
        let place = |shares: usize| {
            1 + if in_place && shares == 1 && len > count {
                rank * count
            } else {
                0
            }
        };
        let mut before = vec![T::from_whole(77); len + 2];
        if in_place {
            before[place(sent)..][..input.len()].copy_from_slice(&input);
        }
        let (from, mut buffer) = (stream.upload(&input)?, stream.upload(&before)?);
        let to = buffer.slice_mut(1..=len)?;
        match (operation, in_place) {
            (Operation::AllReduce, true) => world.all_reduce(stream, to, reduce),
            (Operation::AllReduce, false) => world.all_reduce_into(stream, &from, to, reduce),
            (Operation::Reduce, true) => world.reduce(stream, to, reduce, root),
            (Operation::Reduce, false) => world.reduce_into(stream, &from, to, reduce, root),
            (Operation::ReduceScatter, true) => world.reduce_scatter(stream, to, reduce),
            (Operation::ReduceScatter, false) => {
                world.reduce_scatter_into(stream, &from, to, reduce)
            }
            (Operation::Broadcast, true) => world.broadcast(stream, to, root),
            (Operation::Broadcast, false) => world.broadcast_into(stream, &from, to, root),
            (Operation::AllGather, true) => world.all_gather(stream, to),
            (Operation::AllGather, false) => world.all_gather_into(stream, &from, to),
            (Operation::Gather, true) => world.gather(stream, to, root),
            (Operation::Gather, false) => world.gather_into(stream, &from, to, root),
            (Operation::Scatter, true) => world.scatter(stream, to, root),
            (Operation::Scatter, false) => world.scatter_into(stream, &from, to, root),
            (Operation::AllToAll, true) => world.all_to_all(stream, to),
            (Operation::AllToAll, false) => world.all_to_all_into(stream, &from, to),
            (Operation::Ring, _) => world.group(stream, |group| {
                group.receive(to, (rank + size - 1) % size)?;
                group.send(&from, (rank + 1) % size)
            }),
        }?;

        let after: Pending<Vec<T>> = stream.download(&buffer)?;
        let result = place(received)..place(received) + received * count;
        Ok(Box::new(move || {
            for (at, (after, before)) in after.wait()?.into_iter().zip(before).enumerate() {
                let (whole, divisor) = if result.contains(&at) {
                    self.expected::<T>(rank, size, at - result.start)
                } else {
                    (before.whole(), 1)
                };
                let right = if T::EPSILON > 0.0 && divisor > 1 {
                    // Each input is at most 10, and NCCL scales it before adding.
                    (after.real() - whole as f64 / divisor as f64).abs()
                        <= 10.0 * size as f64 * T::EPSILON
                } else {
                    after.real().fract() == 0.0
                        && after.whole() == T::from_whole(whole).whole() / divisor
                };
                assert!(
                    right,
                    "{self:?} on rank {rank} of {size}: element {at} is {}, not {whole}/{divisor}",
                    after.real()
                );
            }
            Ok(())
        }))
    }
}
