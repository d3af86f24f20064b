//! Cooperative matrices: their products in every layout, and their bounds.

use gpu_testkit::harness::{assert_error, needing, test, tests};
use gpulane::mock::{Hazard, Mock};
use gpulane::{Buffer, ErrorKind, Grid, Kernel, Raw, Result, Stream, WgslFeature, f16};
use libtest_mimic::Trial;

use crate::{OnDevice, simulator};

/// The side, the type of the factors and that of the sums.
#[derive(Clone, Copy)]
struct Shape(usize, &'static str, &'static str);

const SHAPES: [(WgslFeature, Shape); 6] = [
    (WgslFeature::Matrix8F16, Shape(8, "f16", "f16")),
    (WgslFeature::Matrix8F16F32, Shape(8, "f16", "f32")),
    (WgslFeature::Matrix8F32, Shape(8, "f32", "f32")),
    (WgslFeature::Matrix16F16, Shape(16, "f16", "f16")),
    (WgslFeature::Matrix16F16F32, Shape(16, "f16", "f32")),
    (WgslFeature::Matrix16F32, Shape(16, "f32", "f32")),
];

/// What lies around each slice.
const MARGIN: f32 = 999.0;

impl Shape {
    fn source(self, declarations: &str, body: &str) -> String {
        let Self(side, factor, sum) = self;
        let matrix = format!("coop_mat{side}x{side}");
        format!(
            "enable f16, wgpu_cooperative_matrix;
            const N = {side}u; alias T = {factor}; alias S = {sum};
            alias Left = {matrix}<T, A>; alias Right = {matrix}<T, B>; alias Sums = {matrix}<S, C>;
            {declarations}
            @compute @workgroup_size(64)
            fn main(@builtin(local_invocation_index) me: u32, @builtin(subgroup_id) subgroup: u32) {{ {body} }}"
        )
    }
}

/// Numbers of a WGSL type, with `before` elements of margin before them and 64 after.
struct Numbers {
    bytes: Buffer<u8>,
    inside: std::ops::Range<usize>,
    is_half: bool,
}

impl Numbers {
    fn new(stream: &Stream, ty: &str, before: usize, values: &[f32]) -> Result<Self> {
        let (is_half, all) = (
            ty == "f16",
            [&vec![MARGIN; before], values, &[MARGIN; 64]].concat(),
        );
        let halves = Vec::from_iter(all.iter().map(|&it| f16::from_f32(it)));
        let (size, bytes) = match is_half {
            true => (
                2,
                stream.upload(gpulane::bytemuck::cast_slice::<_, u8>(&halves))?,
            ),
            false => (
                4,
                stream.upload(gpulane::bytemuck::cast_slice::<_, u8>(&all))?,
            ),
        };
        let inside = before * size..(before + values.len()) * size;
        Ok(Self {
            bytes,
            inside,
            is_half,
        })
    }

    fn input(&self) -> Result<impl gpulane::Argument> {
        Ok(Raw(self.bytes.slice(self.inside.clone())?))
    }

    fn output(&mut self) -> Result<impl gpulane::Argument> {
        Ok(Raw(self.bytes.slice_mut(self.inside.clone())?))
    }

    /// Panics if the margin has changed.
    fn values(&self, stream: &Stream) -> Result<Vec<f32>> {
        let (bytes, size) = (
            stream.download(&self.bytes)?.wait()?,
            if self.is_half { 2 } else { 4 },
        );
        let mut all = Vec::from_iter(bytes.chunks(size).map(|it| match *it {
            [low, high] => f16::from_le_bytes([low, high]).to_f32(),
            _ => gpulane::bytemuck::pod_read_unaligned(it),
        }));
        let inside = all
            .drain(self.inside.start / size..self.inside.end / size)
            .collect();
        assert!(
            all.iter().all(|&it| it == MARGIN),
            "the kernel wrote outside its slice"
        );
        Ok(inside)
    }
}

/// Small whole numbers, whose products are exact in every type.
fn pattern(count: usize, seed: usize) -> Vec<f32> {
    Vec::from_iter((0..count).map(|at| ((at * at + seed * at + at / 7) % 5) as f32 - 2.0))
}

/// Four products, which between them take every layout, both memories and arrays of vectors.
fn products(shape: Shape) -> String {
    shape.source(
        "@group(0) @binding(0) var<storage> x: array<T>;
        @group(0) @binding(1) var<storage> before: array<vec2<S>>;
        @group(0) @binding(2) var<storage, read_write> y: array<S>;
        var<workgroup> plain: array<array<T, 24 * N>, 2>;
        var<workgroup> fours: array<vec4<T>, 12 * N>;
        var<workgroup> staged: array<S, N * N>;
        fn twice(m: Sums) -> Sums { return m * S(3) - m; }",
        "for (var i = me; i < 48 * N; i += 64) { plain[i / (24 * N)][i % (24 * N)] = x[i]; }
        for (var i = me; i < 12 * N; i += 64) { fours[i] = vec4(x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]); }
        workgroupBarrier();
        if subgroup == 0 {
            var sums: array<Sums, 4>;
            sums[0] = coopMultiplyAdd(coopLoadT<Left>(&x[8], 24u), coopLoadT<Right>(&x[24 * N], 24u), coopLoadT<Sums>(&before[0], N / 2));
            sums[1] = coopMultiplyAdd(coopLoad<Left>(&x[8], 24u), coopLoad<Right>(&x[24 * N], 24u), coopLoad<Sums>(&before[0], N / 2));
            sums[2] = coopMultiplyAdd(coopLoadT<Left>(&plain[0][8], 24), coopLoadT<Right>(&fours[6 * N], 6u), sums[2]);
            sums[3] = coopMultiplyAdd(coopLoad<Left>(&fours[2], 6u), coopLoad<Right>(&plain[1][0], 24u), Sums());
            for (var i = 0u; i < 2; i++) { coopStoreT(sums[i], &y[i * N * N], N); }
            coopStore(twice(sums[2]), &y[2 * N * N]);
            coopStoreT(sums[3] + sums[3], &staged[0]);
        }
        workgroupBarrier();
        for (var i = me; i < N * N; i += 64) { y[3 * N * N + i] = staged[i]; }",
    )
}

fn products_are_right_in_every_layout(stream: &Stream, shape: Shape) -> Result<()> {
    let (Shape(n, factor, sum), kernel) = (shape, Kernel::wgsl(&products(shape), "main")?);
    let (x, before) = (pattern(48 * n, 1), pattern(n * n, 2));
    let right = Vec::from_iter((0..4 * n * n).map(|at| {
        let (which, mut row, mut column) = (at / (n * n), at / n % n, at % n);
        if which == 2 {
            (row, column) = (column, row);
        }
        let place = |row, column, stride| match which % 2 {
            0 => row * stride + column,
            _ => column * stride + row,
        };
        let product: f32 = (0..n)
            .map(|k| x[8 + place(row, k, 24)] * x[24 * n + place(k, column, 24)])
            .sum();
        product
            + if which < 2 {
                before[place(row, column, n)]
            } else {
                product
            }
    }));
    // A slice may start at any element, or as far into its buffer as a row is long.
    for start in [0, 8, 1] {
        let (x, before) = (
            Numbers::new(stream, factor, start, &x)?,
            Numbers::new(stream, sum, start, &before)?,
        );
        let mut y = Numbers::new(stream, sum, start, &vec![0.0; right.len()])?;
        stream.launch(
            &kernel,
            Grid::threads(64),
            (x.input()?, before.input()?, y.output()?),
        )?;
        assert_eq!(y.values(stream)?, right, "from element {start}");
    }
    Ok(())
}

fn strays(shape: Shape) -> String {
    shape.source(
        "@group(0) @binding(0) var<uniform> at: vec2<u32>;
        @group(0) @binding(1) var<storage> x: array<S>;
        @group(0) @binding(2) var<storage, read_write> seen: array<S>;
        @group(0) @binding(3) var<storage, read_write> y: array<S>;
        var<workgroup> tiles: array<array<S, N * N>, 3>;",
        "for (var i = me; i < N * N; i += 64) { tiles[0][i] = 999; tiles[1][i] = 1; tiles[2][i] = 999; }
        workgroupBarrier();
        if subgroup == 0 {
            let inside = coopLoadT<Sums>(&tiles[1][0]);
            coopStoreT(coopLoadT<Sums>(&x[at.x], at.y), &seen[0]);
            coopStoreT(coopLoad<Sums>(&tiles[1][at.x], at.y), &seen[N * N]);
            coopStoreT(inside, &y[at.x], at.y);
        }",
    )
}

fn a_matrix_out_of_range_touches_nothing_else(stream: &Stream, shape: Shape) -> Result<()> {
    let (Shape(n, _, sum), kernel) = (shape, Kernel::wgsl(&strays(shape), "main")?);
    let side = n as u32;
    let wild = [
        [8, side],
        [0, side + 8],
        [1, side],
        [0, side - 1],
        [!7, side],
        [0, 1 << 31],
        [0, !7],
        [0, 0x1111_1118],
    ];
    for (length, at) in wild
        .map(|at| (n * n, at))
        .into_iter()
        .chain([(3, [0, side + 8]), (0, [8, side])])
    {
        let x = Numbers::new(stream, sum, 64, &vec![1.0; length])?;
        let mut y = Numbers::new(stream, sum, 64, &vec![5.0; length])?;
        let mut seen = Numbers::new(stream, sum, 0, &vec![5.0; 2 * n * n])?;
        let launched = stream.launch(
            &kernel,
            Grid::threads(64),
            (at, x.input()?, seen.output()?, y.output()?),
        );
        if stream.device().backend() == "mock" {
            assert_error(
                launched.and_then(|()| stream.sync()),
                ErrorKind::KernelFault,
                &["out of range"],
            );
            return Ok(());
        }
        launched?;
        assert!(
            seen.values(stream)?
                .iter()
                .all(|&it| it == 0.0 || it == 1.0),
            "{at:?} in {length}"
        );
        let is_dropped = y.values(stream)? == vec![5.0; length];
        assert!(
            is_dropped || stream.device().backend() == "wgpu",
            "{at:?} in {length}"
        );
    }
    Ok(())
}

pub fn tests() -> Vec<OnDevice> {
    let mut tests = Vec::new();
    for (feature, shape) in SHAPES {
        let name = format!("products_are_right_in_every_layout::{feature:?}");
        tests.push(OnDevice::new(name, feature, move |stream| {
            products_are_right_in_every_layout(stream, shape)
        }));
        if shape.1 == "f16" {
            let name = format!("a_matrix_out_of_range_touches_nothing_else::{feature:?}");
            let run =
                move |stream: &Stream| a_matrix_out_of_range_touches_nothing_else(stream, shape);
            tests.push(OnDevice::new(name, feature, run));
        }
    }
    tests
}

fn the_simulator_multiplies_with_subgroups_of_every_size() -> Result<()> {
    [4, 8, 16, 64, 128].into_iter().try_for_each(|size| {
        let device = Mock::builder().subgroup_size(size).build().device(0)?;
        products_are_right_in_every_layout(&device.stream("test")?, SHAPES[1].1)
    })
}

fn the_simulator_reports_a_misused_matrix() -> Result<()> {
    let declarations = "@group(0) @binding(0) var<storage, read_write> y: array<S>; var<workgroup> tile: array<S, 64>;";
    for (body, report) in [
        (
            "if me < 16 { coopStoreT(Sums(), &y[0]); }",
            "only a part of a subgroup",
        ),
        (
            "coopStoreT(Sums(), &y[me * 4]);",
            "start of a cooperative matrix differs",
        ),
        (
            "coopStoreT(Sums(), &y[subgroup * 128], 9u);",
            "stride of a cooperative matrix is 9",
        ),
        (
            "coopStoreT(Sums(), &y[subgroup * 200]);",
            "index 263 is out of range for length 256",
        ),
        (
            "tile[me] = 1; coopStoreT(coopLoadT<Sums>(&tile[0]), &y[subgroup * 64]);",
            "data race on `tile[",
        ),
    ] {
        let (stream, kernel) = (
            simulator()?.stream("test")?,
            Kernel::wgsl(&SHAPES[1].1.source(declarations, body), "main")?,
        );
        let launched = stream.launch(
            &kernel,
            Grid::threads(64),
            (&mut stream.zeros::<f32>(256)?,),
        );
        assert_error(
            launched.and_then(|()| stream.sync()),
            ErrorKind::KernelFault,
            &[report],
        );
    }
    Ok(())
}

fn where_it_is_allowed_the_simulator_drops_all_of_a_matrix_out_of_range() -> Result<()> {
    let stream = Mock::builder()
        .allow(Hazard::OutOfRange)
        .build()
        .device(0)?
        .stream("test")?;
    let declarations = "@group(0) @binding(0) var<storage, read_write> y: array<S>;";
    let source = SHAPES[1]
        .1
        .source(declarations, "coopStoreT(Sums(), &y[subgroup * 64]);");
    let mut y = stream.upload(&[1.0f32; 127])?;
    stream.launch(
        &Kernel::wgsl(&source, "main")?,
        Grid::threads(64),
        (&mut y,),
    )?;
    assert_eq!(
        stream.download(&y)?.wait()?,
        [&[0.0; 64][..], &[1.0; 63]].concat()
    );
    Ok(())
}

/// Each of these architectures takes other instructions.
fn nvrtc_compiles_matrices() -> Result<()> {
    for (shape, architecture) in [
        (0, "sm_75"),
        (1, "sm_90"),
        (2, "sm_90"),
        (3, "sm_80"),
        (4, "sm_75"),
        (4, "sm_90"),
    ] {
        let kernel = Kernel::wgsl(&products(SHAPES[shape].1), "main")?;
        gpulane::cuda::compile(
            &gpulane::cuda::translate(&kernel)?,
            "main_",
            &[],
            architecture,
        )?;
    }
    Ok(())
}

pub fn other_tests() -> Vec<Trial> {
    let mut trials = tests![
        the_simulator_multiplies_with_subgroups_of_every_size,
        the_simulator_reports_a_misused_matrix,
        where_it_is_allowed_the_simulator_drops_all_of_a_matrix_out_of_range
    ];
    let has_nvrtc = gpulane::cuda::libraries::nvrtc().is_ok();
    trials.push(needing(
        test("nvrtc_compiles_matrices", nvrtc_compiles_matrices),
        "NVRTC",
        has_nvrtc,
    ));
    trials
}
