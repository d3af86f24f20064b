//! One row of the table: a call's arguments, each rank's data, and the right result.

use gpulane::{NumberType, Reduce};

use super::options::Options;

/// With their names in nccl-tests.
pub const TYPES: [(NumberType, &str); 10] = [
    (NumberType::I8, "int8"),
    (NumberType::U8, "uint8"),
    (NumberType::I32, "int32"),
    (NumberType::U32, "uint32"),
    (NumberType::I64, "int64"),
    (NumberType::U64, "uint64"),
    (NumberType::F16, "half"),
    (NumberType::Bf16, "bfloat16"),
    (NumberType::F32, "float"),
    (NumberType::F64, "double"),
];

pub const REDUCTIONS: [(Reduce, &str); 5] = [
    (Reduce::Sum, "sum"),
    (Reduce::Product, "prod"),
    (Reduce::Min, "min"),
    (Reduce::Max, "max"),
    (Reduce::Average, "avg"),
];

/// Fills what a call is to write. No input or result has this value.
pub const UNWRITTEN: u8 = 127;

/// After so many elements the inputs repeat. It is a prime, so no chunk's size is a multiple of it.
const PERIOD: usize = 8191;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Operation {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    #[value(alias = "alltoall")]
    AllToAll,
    /// Each rank sends to the next
    Sendrecv,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub operation: Operation,
    pub number: NumberType,
    pub reduction: Option<Reduce>,
    pub root: Option<usize>,
    /// The elements of one share.
    pub count: usize,
    pub ranks: usize,
}

/// Where a rank's input and result lie, in elements. In place they share a buffer.
pub struct Layout {
    pub input: std::ops::Range<usize>,
    pub result: std::ops::Range<usize>,
}

impl Case {
    pub fn all(
        options: &Options,
        operation: Operation,
        ranks: usize,
    ) -> impl Iterator<Item = Self> {
        use Operation::*;
        fn choices<T>(apply: bool, choices: Vec<T>) -> Vec<Option<T>> {
            match apply {
                true => choices.into_iter().map(Some).collect(),
                false => vec![None],
            }
        }
        let reductions = choices(
            matches!(operation, AllReduce | Reduce | ReduceScatter),
            options
                .reduction
                .among(REDUCTIONS.map(|(reduce, _)| reduce)),
        );
        let roots = choices(
            matches!(operation, Reduce | Broadcast | Gather | Scatter),
            options.root.among(0..ranks),
        );
        let mut kinds = Vec::new();
        for number in options.datatype.among(TYPES.map(|(number, _)| number)) {
            for &reduction in &reductions {
                kinds.extend(roots.iter().map(|&root| Self {
                    operation,
                    number,
                    reduction,
                    root,
                    count: 1,
                    ranks,
                }));
            }
        }
        kinds.into_iter().flat_map(|kind| {
            options.sizes().map(move |size| Self {
                count: size / kind.bytes(),
                ..kind
            })
        })
    }

    fn has_shares(&self) -> bool {
        use Operation::*;
        !matches!(self.operation, AllReduce | Reduce | Broadcast | Sendrecv)
    }

    /// The size of the largest buffer.
    pub fn bytes(&self) -> usize {
        self.count * self.number.size() * if self.has_shares() { self.ranks } else { 1 }
    }

    /// What nccl-tests multiplies the algorithm's bandwidth by, to get that of the busiest link.
    pub fn bus_factor(&self) -> f64 {
        let others = (self.ranks - 1) as f64 / self.ranks as f64;
        match self.operation {
            Operation::AllReduce => 2.0 * others,
            _ if self.has_shares() => others,
            _ => 1.0,
        }
    }

    pub fn layout(&self, rank: usize) -> Layout {
        use Operation::*;
        let count = self.count;
        let (one, own, all) = (
            0..count,
            rank * count..(rank + 1) * count,
            0..self.ranks * count,
        );
        let (input, result) = match (self.operation, self.root == Some(rank)) {
            (Reduce | Gather, false) => (one, 0..0),
            (Scatter | Broadcast, false) => (0..0, one),
            (AllGather | Gather, _) => (own, all),
            (ReduceScatter | Scatter, _) => (all, own),
            (AllToAll, _) => (all.clone(), all),
            (AllReduce | Reduce | Broadcast | Sendrecv, _) => (one.clone(), one),
        };
        Layout { input, result }
    }

    /// Element `at` of the input of `rank`. So few ranks add to each sum or product that it is exact in
    /// every type and every order.
    pub fn input(&self, rank: usize, at: usize) -> u8 {
        let at = at % PERIOD;
        let mixed = ((rank * PERIOD + at + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let noise =
            (((mixed ^ (mixed >> 31)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) % 100) as u8;
        let among = |few: usize| (rank + at) % self.ranks < few;
        match self.reduction {
            Some(Reduce::Sum | Reduce::Average) => u8::from(among(16)) * (1 + noise % 7),
            Some(Reduce::Product) => 1 + u8::from(among(4)) * (noise % 3),
            _ => noise,
        }
    }

    /// How many elements of the result of `rank` are wrong. `epsilon` is zero for integers.
    pub fn count_wrong(
        &self,
        rank: usize,
        result: &mut dyn Iterator<Item = f64>,
        epsilon: f64,
    ) -> u64 {
        let reduced: Vec<_> = (0..PERIOD.min(self.count * self.ranks))
            .filter_map(|at| self.reduced(at, epsilon == 0.0))
            .collect();
        let (count, root) = (self.count, self.root.unwrap_or(0));
        let expected = |at: usize| match self.operation {
            Operation::AllReduce | Operation::Reduce => reduced[at % PERIOD],
            Operation::ReduceScatter => reduced[(rank * count + at) % PERIOD],
            Operation::Broadcast => self.input(root, at).into(),
            Operation::Scatter => self.input(root, rank * count + at).into(),
            Operation::AllGather | Operation::Gather => self.input(at / count, at % count).into(),
            Operation::AllToAll => self.input(at / count, rank * count + at % count).into(),
            Operation::Sendrecv => self.input((rank + self.ranks - 1) % self.ranks, at).into(),
        };
        // NCCL scales each input of an average before it adds them, and each step rounds.
        let slack = match self.reduction {
            Some(Reduce::Average) => epsilon * self.ranks.min(16) as f64,
            _ => 0.0,
        };
        let is_right = |at, value: f64| (value - expected(at)).abs() <= slack * expected(at);
        let wrong = result
            .enumerate()
            .filter(|&(at, value)| !is_right(at, value));
        wrong.count() as u64
    }

    fn reduced(&self, at: usize, whole: bool) -> Option<f64> {
        let inputs = (0..self.ranks).map(|rank| f64::from(self.input(rank, at)));
        match self.reduction? {
            Reduce::Product => Some(inputs.product()),
            Reduce::Min => inputs.reduce(f64::min),
            Reduce::Max => inputs.reduce(f64::max),
            Reduce::Average if whole => Some((inputs.sum::<f64>() / self.ranks as f64).trunc()),
            Reduce::Average => Some(inputs.sum::<f64>() / self.ranks as f64),
            _ => Some(inputs.sum()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(ranks: usize) -> Case {
        Case {
            operation: Operation::AllReduce,
            number: NumberType::F32,
            reduction: Some(Reduce::Sum),
            root: None,
            count: 10_000,
            ranks,
        }
    }

    #[test]
    fn a_damaged_shifted_or_incomplete_result_counts_as_wrong() {
        let case = sum(3);
        let wrong = |ranks: usize, shift: usize, damage: f64| {
            let total = |at| {
                (0..ranks)
                    .map(|rank| f64::from(case.input(rank, at + shift)))
                    .sum::<f64>()
            };
            let mut result =
                (0..case.count).map(|at| total(at) + if at == 9000 { damage } else { 0.0 });
            case.count_wrong(0, &mut result, f32::EPSILON.into())
        };
        assert_eq!(wrong(3, 0, 0.0), 0);
        assert_eq!([wrong(3, 0, 1e-3), wrong(3, 0, f64::NAN)], [1, 1]);
        assert_eq!(wrong(2, 0, 0.0), 10_000);
        assert!(wrong(3, 4096, 0.0) > 8000);
    }

    #[test]
    fn no_result_of_many_ranks_overflows_the_smallest_type() {
        for (reduction, _) in REDUCTIONS {
            let case = Case {
                reduction: Some(reduction),
                ..sum(100)
            };
            assert!((0..PERIOD).all(|at| case.reduced(at, true).unwrap() < UNWRITTEN.into()));
        }
    }
}
