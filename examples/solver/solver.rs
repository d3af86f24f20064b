//! Conjugate gradients for the seven-point Laplacian. Each rank has some of the cube's planes.

use std::ops::Range;

use gpulane::ops::{self, Element, Float};
use gpulane::{
    Buffer, Collective, Graph, Grid, Kernel, Reduce, Result, Source, Stream, Workload, range,
};

/// `f32` or `f64`.
pub trait Real: Float + Element<Wide = Self> {}
impl<T: Float + Element<Wide = T>> Real for T {}

/// The iterations in one graph. It is even, since the two residuals and the two directions take turns.
pub const BATCH: usize = 16;

/// The vectors that an iteration reads and writes, and its FLOPs for each point, kernel by kernel.
const COSTS: [(usize, usize); 3] = [(2, 9), (3, 4), (5, 4)];
pub const VECTORS_MOVED: usize = COSTS[0].0 + COSTS[1].0 + COSTS[2].0;

/// This rank's planes of a cube of `n` points a side.
pub fn planes_of(world: &Collective, n: usize) -> Range<usize> {
    n * world.rank() / world.size()..n * (world.rank() + 1) / world.size()
}

pub struct Solver<'a, T> {
    world: &'a Collective,
    halos: Stream,
    kernels: [Kernel; 3],
    /// The points in a plane, and this rank's planes.
    plane: usize,
    planes: Range<usize>,
    /// The workgroups in a plane.
    groups: usize,
    /// Whether the last kernel went from the last plane to the first.
    backward: bool,
    goal: T,
    pub x: Buffer<T>,
    r: Buffer<T>,
    /// With a ghost plane on each side.
    p: Buffer<T>,
    q: Buffer<T>,
    /// Every workgroup's share of a dot product, with zeros for those of other ranks.
    shares: Buffer<T>,
    p_dot_q: Buffer<T>,
    /// That of this iteration, and that of the next.
    r_dot_r: [Buffer<T>; 2],
    iterations: Buffer<u32>,
}

impl<'a, T: Real> Solver<'a, T> {
    /// Starts from zero on `A x = b`. It will stop when the residual has fallen by `tolerance`.
    pub fn new(
        s: &Stream,
        world: &'a Collective,
        n: usize,
        b: Buffer<T>,
        tolerance: f64,
    ) -> Result<Self> {
        let (plane, planes) = (n * n, planes_of(world, n));
        let threads = plane.next_power_of_two().min(256);
        let run = plane.div_ceil(threads).min(16 / size_of::<T>());
        let groups = plane.div_ceil(threads * run);
        let mut source = Source::new()
            .file("examples/solver/cg.wgsl", include_str!("cg.wgsl"))
            .alias::<T>("Real");
        for (name, value) in [
            ("N", n),
            ("THREADS", threads),
            ("RUN", run),
            ("SHARES_IN_PLANE", groups),
        ] {
            source = source.constant(name, value as u32);
        }
        let [stencil, residual, solution] =
            ["apply_stencil", "step_residual", "step_solution"].map(|name| source.kernel(name));
        let mut solver = Self {
            world,
            halos: s.device().stream("halos")?,
            kernels: [stencil?, residual?, solution?],
            plane,
            planes,
            groups,
            backward: false,
            goal: T::from_f64(f64::INFINITY),
            x: s.zeros(b.len())?.named("x"),
            p: s.zeros(b.len() + 2 * plane)?.named("p"),
            q: s.zeros(b.len())?.named("q"),
            r: b.named("r"),
            shares: s.zeros(n * groups)?.named("shares"),
            p_dot_q: s.zeros(1)?,
            r_dot_r: [s.zeros(1)?, s.zeros(1)?],
            iterations: s.zeros(1)?,
        };
        s.copy(
            &solver.r,
            solver.p.slice_mut(plane..plane + solver.r.len())?,
        )?;
        // With no goal yet the step is zero, and only finds r . r.
        solver.step_residual(s)?;
        solver.r_dot_r.swap(0, 1);
        solver.goal = T::from_f64(solver.squared_residual(s)? * tolerance * tolerance);
        Ok(solver)
    }

    /// Records [`BATCH`] iterations.
    pub fn capture(&mut self, s: &Stream) -> Result<Graph> {
        s.capture(|s| {
            (0..BATCH).try_for_each(|_| {
                self.apply_stencil(s)?;
                self.step_residual(s)?;
                self.step_solution(s)
            })
        })
    }

    fn squared_residual(&self, s: &Stream) -> Result<f64> {
        Ok(s.download(&self.r_dot_r[0])?.wait()?[0].to_f64())
    }

    /// The iterations that it took, once it has converged. All ranks see the same.
    pub fn converged(&self, s: &Stream) -> Result<Option<u32>> {
        let iterations = s.download(&self.iterations)?;
        let done = self.squared_residual(s)? <= self.goal.to_f64();
        Ok(done.then_some(iterations.wait()?[0]))
    }

    fn apply_stencil(&mut self, s: &Stream) -> Result<()> {
        range!("stencil");
        let count = self.planes.len();
        self.backward ^= true;
        if self.world.size() == 1 {
            self.apply_to(s, 0..count)?;
        } else {
            // The planes inside need no ghost, so they are computed while the ghosts travel.
            self.halos.wait(&s.record()?)?;
            self.exchange_halos()?;
            self.apply_to(s, 1..count - 1)?;
            s.wait(&self.halos.record()?)?;
            self.apply_to(s, 0..1)?;
            self.apply_to(s, (count - 1).max(1)..count)?;
        }
        add_up(s, self.world, &self.shares, &mut self.p_dot_q)
    }

    fn exchange_halos(&mut self) -> Result<()> {
        range!("halos");
        let (plane, len, rank) = (self.plane, self.r.len(), self.world.rank());
        let (below, rest) = self.p.slice_mut(..)?.split_at(plane)?;
        let (own, above) = rest.split_at(len)?;
        self.world.group(&self.halos, |group| {
            if rank > 0 {
                group.send(own.slice(..plane)?, rank - 1)?;
                group.receive(below, rank - 1)?;
            }
            if rank + 1 < self.world.size() {
                group.send(own.slice(len - plane..)?, rank + 1)?;
                group.receive(above, rank + 1)?;
            }
            Ok(())
        })
    }

    /// `planes` are counted from this rank's first.
    fn apply_to(&mut self, s: &Stream, planes: Range<usize>) -> Result<()> {
        if planes.is_empty() {
            return Ok(());
        }
        let (grid, shares) = self.tiling(&planes);
        let _declared = self.workload(0, &planes).enter();
        let points = planes.start * self.plane..planes.end * self.plane;
        let p = self.p.slice(points.start..points.end + 2 * self.plane)?;
        s.launch(
            &self.kernels[0],
            grid,
            (
                u32::from(self.backward),
                p,
                self.q.slice_mut(points)?,
                self.shares.slice_mut(shares)?,
            ),
        )
    }

    fn step_residual(&mut self, s: &Stream) -> Result<()> {
        range!("residual");
        self.backward ^= true;
        let planes = 0..self.planes.len();
        let (grid, shares) = self.tiling(&planes);
        self.workload(1, &planes).declare(|| {
            let shares = self.shares.slice_mut(shares)?;
            let arguments = (
                u32::from(self.backward),
                self.goal,
                &self.r_dot_r[0],
                &self.p_dot_q,
                &mut self.r,
                &self.q,
                shares,
            );
            s.launch(&self.kernels[1], grid, arguments)
        })?;
        add_up(s, self.world, &self.shares, &mut self.r_dot_r[1])
    }

    fn step_solution(&mut self, s: &Stream) -> Result<()> {
        range!("solution");
        self.backward ^= true;
        let planes = 0..self.planes.len();
        let (grid, _) = self.tiling(&planes);
        let _declared = self.workload(2, &planes).enter();
        let ([this, next], p) = (
            &self.r_dot_r,
            self.p.slice_mut(self.plane..self.plane + self.r.len())?,
        );
        let arguments = (
            u32::from(self.backward),
            self.goal,
            this,
            &self.p_dot_q,
            next,
            &mut self.x,
            &self.r,
            p,
            &mut self.iterations,
        );
        s.launch(&self.kernels[2], grid, arguments)?;
        self.r_dot_r.swap(0, 1);
        Ok(())
    }

    /// The grid over some of this rank's planes, and their part of the shares.
    fn tiling(&self, planes: &Range<usize>) -> (Grid, Range<usize>) {
        let share = |plane| (self.planes.start + plane) * self.groups;
        let grid = Grid::groups([self.groups as u32, planes.len() as u32, 1]);
        (grid, share(planes.start)..share(planes.end))
    }

    fn workload(&self, kernel: usize, planes: &Range<usize>) -> Workload {
        let (points, (vectors, flops)) = (planes.len() * self.plane, COSTS[kernel]);
        Workload::new(
            (flops * points) as u64,
            (vectors * points * size_of::<T>()) as u64,
        )
    }
}

/// Each share is zero on all ranks but one, so the all-reduce is exact. The sum then has the same
/// bits on any number of ranks, and so has every iteration.
fn add_up<T: Real>(
    s: &Stream,
    world: &Collective,
    shares: &Buffer<T>,
    sum: &mut Buffer<T>,
) -> Result<()> {
    if world.size() == 1 {
        return ops::reduce(s, shares, sum, Reduce::Sum);
    }
    let mut all = s.empty::<T>(shares.len())?;
    world.all_reduce_into(s, shares, &mut all, Reduce::Sum)?;
    ops::reduce(s, &all, sum, Reduce::Sum)
}
