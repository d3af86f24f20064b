//! Launches that wgpu would refuse as they are.

use gpu_core::{Argument, Capability, ErrorKind, Grid, Kernel, Result, Stream, WgslFeature, f16};
use gpu_wgpu::v31::wgpu;

use crate::lab::{Lab, add_kernel};

crate::cases![
    a_kernel_sees_exactly_its_slice_at_any_offset,
    an_index_out_of_range_stays_inside_the_slice,
    an_inner_index_out_of_range_stays_inside_the_slice,
    vectors_bind_at_any_multiple_of_their_scalar,
    a_header_and_its_array_bind_at_any_offset,
    halves_bind_without_touching_their_neighbours,
    one_buffer_is_read_and_written_in_one_launch,
    grids_past_the_cap_keep_their_built_ins_on_every_axis,
    a_split_grid_has_no_gaps_or_overlaps,
    a_grid_of_too_many_dispatches_is_refused_with_the_limit,
    more_values_than_wgpu_has_uniforms_keep_their_layouts,
    rewriting_keeps_every_kind_of_statement,
    a_function_takes_a_pointer_to_a_part_of_a_variable,
    overrides_reach_their_own_entry_point_by_name_or_id,
    a_slice_as_large_as_a_binding_may_be_binds_at_an_odd_offset,
];

/// Stores the length of `x` in `length`, and `x[at] = 7`.
const PROBE: &str = "
    @group(0) @binding(0) var<uniform> at: i32;
    @group(0) @binding(3) var<storage, read_write> x: array<u32>;
    @group(0) @binding(4000) var<storage, read_write> seen: array<u32, 3>;
    fn poke() { seen[1] = x[at]; seen[2] = x[5]; x[at] = 7u; }
    @compute @workgroup_size(1)
    fn probe() { let all = &x; seen[0] = arrayLength(all); poke(); }";

fn a_kernel_sees_exactly_its_slice_at_any_offset(lab: &Lab) -> Result<()> {
    let (stream, add) = (lab.stream()?, add_kernel()?);
    let mut model = vec![0u32; 200];
    let mut x = stream.upload(&model)?;
    for (amount, start) in (1..).zip([0, 1, 3, 8, 63, 64, 65, 130]) {
        for len in [0, 1, 5, 70] {
            let slice = x.slice_mut(start..start + len)?;
            stream.launch(&add, Grid::threads(128), (amount, slice))?;
            for element in &mut model[start..start + len] {
                *element += amount;
            }
        }
    }
    assert_eq!(stream.download(&x)?.wait()?, model);
    Ok(())
}

fn an_index_out_of_range_stays_inside_the_slice(lab: &Lab) -> Result<()> {
    const OUTSIDE: u32 = 99;
    let (stream, probe) = (lab.stream()?, Kernel::wgsl(PROBE, "probe")?);
    for (start, len) in [(0, 2), (3, 2), (64, 2), (67, 0), (64, 0)] {
        for at in [2, 3, -1, -3, i32::MAX, i32::MIN, 1 << 30] {
            let (mut x, mut seen) = (stream.upload(&[OUTSIDE; 128])?, stream.zeros::<u32>(3)?);
            stream.fill(x.slice_mut(start..start + len)?, 1)?;
            let slice = x.slice_mut(start..start + len)?;
            stream.launch(&probe, Grid::threads(1), (at, slice, &mut seen))?;

            let (mut x, seen) = (
                stream.download(&x)?.wait()?,
                stream.download(&seen)?.wait()?,
            );
            assert_eq!(seen[0], len as u32);
            assert!(
                seen[1] <= 1 && seen[2] <= 1,
                "{start}+{len}[{at}]: {seen:?}"
            );
            x.drain(start..start + len);
            assert!(x.iter().all(|&x| x == OUTSIDE), "{start}+{len}[{at}]");
        }
    }
    Ok(())
}

fn an_inner_index_out_of_range_stays_inside_the_slice(lab: &Lab) -> Result<()> {
    let source = "
        @group(0) @binding(0) var<uniform> at: i32;
        @group(0) @binding(1) var<storage, read_write> x: array<array<vec2u, 2>>;
        @compute @workgroup_size(1)
        fn main() { x[0][at][0] = 7u; x[0][0][at] = 7u; }";
    let (stream, kernel) = (lab.stream()?, Kernel::wgsl(source, "main")?);
    let mut x = stream.zeros::<u32>(12)?;
    for at in [0, -1, -2, -4, 2, 4, 1 << 29] {
        stream.launch(&kernel, Grid::threads(1), (at, x.slice_mut(4..8)?))?;
    }
    let x = stream.download(&x)?.wait()?;
    assert_eq!((&x[..4], x[4], &x[8..]), (&[0; 4][..], 7, &[0; 4][..]));
    Ok(())
}

fn vectors_bind_at_any_multiple_of_their_scalar(lab: &Lab) -> Result<()> {
    let source = "
        @group(0) @binding(0) var<storage, read> x: array<vec4u>;
        @group(0) @binding(1) var<storage, read_write> y: array<vec4u>;
        @compute @workgroup_size(8)
        fn main(@builtin(local_invocation_index) i: u32) {
            if i < arrayLength(&y) { y[i] += x[i].wzyx; }
        }";
    let (stream, kernel) = (lab.stream()?, Kernel::wgsl(source, "main")?);
    let data: Vec<u32> = (0..16).collect();
    let x = stream.upload(&data)?;
    for (from, to) in [(0, 1), (1, 0), (2, 3), (4, 4)] {
        let mut y = stream.upload(&[100u32; 16])?;
        let args = (x.slice(from..from + 8)?, y.slice_mut(to..to + 8)?);
        stream.launch(&kernel, Grid::threads(8), args)?;
        let mut expected = [100; 16];
        (0..8).for_each(|i| expected[to + i] += data[from + (i ^ 3)]);
        assert_eq!(stream.download(&y)?.wait()?, expected);
    }
    Ok(())
}

fn a_header_and_its_array_bind_at_any_offset(lab: &Lab) -> Result<()> {
    let source = "
        struct List { length: vec4u, items: array<u32> }
        @group(0) @binding(0) var<storage, read_write> list: List;
        @compute @workgroup_size(1)
        fn main() {
            list.length = vec4(arrayLength(&list.items));
            for (var i = 0u; i < arrayLength(&list.items); i++) { list.items[i] = 50u + i; }
        }";
    let (stream, kernel) = (lab.stream()?, Kernel::wgsl(source, "main")?);
    for start in [0, 1, 4, 64] {
        for items in [0, 1, 4, 6] {
            let mut x = stream.upload(&[99u32; 80])?;
            let list = x.slice_mut(start..start + 4 + items)?;
            stream.launch(&kernel, Grid::threads(1), (list,))?;
            let mut expected = [99; 80];
            expected[start..start + 4].fill(items as u32);
            (0..items).for_each(|i| expected[start + 4 + i] = 50 + i as u32);
            assert_eq!(stream.download(&x)?.wait()?, expected);
        }
    }
    Ok(())
}

fn halves_bind_without_touching_their_neighbours(lab: &Lab) -> Result<()> {
    lab.needs(Capability::WgslFeature(WgslFeature::F16))?;
    let source = "
        enable f16;
        @group(0) @binding(0) var<uniform> step: f16;
        @group(0) @binding(1) var<storage, read_write> x: array<f16>;
        @group(0) @binding(2) var<storage, read_write> length: f16;
        @compute @workgroup_size(8)
        fn main(@builtin(local_invocation_index) i: u32) {
            x[i] = step;
            if i == 0u { length = f16(arrayLength(&x)); }
        }";
    let (stream, kernel) = (lab.stream()?, Kernel::wgsl(source, "main")?);
    for (start, len, at) in [(0, 3, 3), (1, 2, 0), (1, 1, 2), (3, 0, 5), (2, 5, 7)] {
        let mut all = stream.zeros::<f16>(8)?;
        let [x, length] = all.disjoint_mut([start..start + len, at..at + 1])?;
        stream.launch(&kernel, Grid::threads(8), (f16::NEG_ONE, x, length))?;
        let mut expected = [f16::ZERO; 8];
        expected[start..start + len].fill(f16::NEG_ONE);
        expected[at] = f16::from_f32(len as f32);
        assert_eq!(stream.download(&all)?.wait()?, expected);
    }
    Ok(())
}

fn one_buffer_is_read_and_written_in_one_launch(lab: &Lab) -> Result<()> {
    let source = "
        @group(0) @binding(0) var<storage, read> x: array<u32>;
        @group(0) @binding(1) var<storage, read_write> y: array<u32>;
        @compute @workgroup_size(64)
        fn main(@builtin(local_invocation_index) i: u32) {
            if i < arrayLength(&x) { y[i] = 2u * x[i]; }
        }";
    let (stream, kernel) = (lab.stream()?, Kernel::wgsl(source, "main")?);
    for (from, to, len) in [(0, 64, 64), (64, 0, 64), (1, 4, 3), (9, 2, 7)] {
        let mut expected: Vec<u32> = (0..128).collect();
        let mut all = stream.upload(&expected)?;
        let [x, y] = all.disjoint_mut([from..from + len, to..to + len])?;
        stream.launch(&kernel, Grid::threads(len), (&x, y))?;
        (0..len).for_each(|i| expected[to + i] = 2 * (from + i) as u32);
        assert_eq!(stream.download(&all)?.wait()?, expected);
    }
    Ok(())
}

/// Each thread adds 1 to its own element if all its built-ins agree with `grid` and each other.
fn count_visits(stream: &Stream, grid: [u32; 3], skip: usize) -> Result<()> {
    let source = "
        struct Inputs {
            @builtin(workgroup_id) group: vec3u,
            @builtin(local_invocation_id) local: vec3u,
            @builtin(num_workgroups) groups: vec3u,
        }
        @group(0) @binding(0) var<uniform> grid: vec4u;
        @group(0) @binding(1) var<storage, read_write> visits: array<atomic<u32>>;
        const SIZE = vec3(2u, 1u, 3u);
        @compute @workgroup_size(SIZE.x, SIZE.y, SIZE.z)
        fn main(inputs: Inputs, @builtin(global_invocation_id) id: vec3u) {
            let all_threads = inputs.groups * SIZE;
            if all(inputs.groups == grid.xyz) && all(id == inputs.group * SIZE + inputs.local) {
                atomicAdd(&visits[(id.z * all_threads.y + id.y) * all_threads.x + id.x], 1u);
            }
        }";
    let threads = 6 * grid.iter().product::<u32>() as usize;
    let mut visits = stream.zeros::<u32>(skip + threads)?;
    let args = ([grid[0], grid[1], grid[2], 0], visits.slice_mut(skip..)?);
    stream.launch(&Kernel::wgsl(source, "main")?, Grid::groups(grid), args)?;
    let visits = stream.download(visits.slice(skip..)?)?.wait()?;
    assert_eq!(
        visits.iter().position(|&count| count != 1),
        None,
        "{grid:?}"
    );
    Ok(())
}

fn grids_past_the_cap_keep_their_built_ins_on_every_axis(lab: &Lab) -> Result<()> {
    let stream = lab.stream()?;
    count_visits(&stream, [65_536, 1, 1], 0)?;
    count_visits(&stream, [65_537, 1, 1], 0)?;
    count_visits(&stream, [1, 70_000, 1], 1)?;
    count_visits(&stream, [1, 1, 131_071], 0)
}

fn with_cap(lab: &Lab, cap: u32) -> Result<Stream> {
    let (device, queue) = lab.own_device(wgpu::Limits {
        max_compute_workgroups_per_dimension: cap,
        ..wgpu::Limits::default()
    });
    gpu_wgpu::v31::wrap(device, queue)?.stream("capped")
}

fn a_split_grid_has_no_gaps_or_overlaps(lab: &Lab) -> Result<()> {
    let stream = with_cap(lab, 3)?;
    for grid in [
        [3, 3, 3],
        [4, 6, 7],
        [10, 1, 4],
        [7, 2, 1],
        [1, 8, 1],
        [2, 1, 23],
    ] {
        count_visits(&stream, grid, 0)?;
    }
    Ok(())
}

fn a_grid_of_too_many_dispatches_is_refused_with_the_limit(lab: &Lab) -> Result<()> {
    let stream = lab.stream()?;
    let mut x = stream.zeros::<u32>(1)?;
    let grid = Grid::groups([1 << 26, u32::MAX, 2]);
    let error = stream
        .launch(&add_kernel()?, grid, (1u32, &mut x))
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("the limit is 131072"), "{error}");
    stream.launch(&add_kernel()?, Grid::threads(1), (2u32, &mut x))?;
    assert_eq!(stream.download(&x)?.wait()?, [2]);
    Ok(())
}

fn more_values_than_wgpu_has_uniforms_keep_their_layouts(lab: &Lab) -> Result<()> {
    const SCALARS: u32 = 40;
    let mut source = "
        struct Pair { a: f32, b: f32 }
        @group(0) @binding(0) var<storage, read_write> sum: f32;
        @group(0) @binding(1) var<uniform> pair: Pair;
        @group(0) @binding(2) var<uniform> unused: f32;
        @group(0) @binding(3) var<uniform> table: array<vec4f, 2>;
        @group(0) @binding(4) var<uniform> turn: mat2x2f;
        fn column(at: u32) -> vec2f { return turn[at]; }
        fn fixed() -> f32 { return pair.b + table[u32(pair.a)].y + column(1u).x + (turn * vec2(0.0, 1.0)).y; }"
        .to_owned();
    let mut terms = String::new();
    for at in 0..SCALARS {
        source += &format!("@group(0) @binding({}) var<uniform> v{at}: f32;", 5 + at);
        terms += &format!(" + {at}.0 * v{at}");
    }
    source += &format!("@compute @workgroup_size(1) fn main() {{ sum = fixed(){terms}; }}");

    let stream = lab.stream()?;
    let mut sum = stream.zeros::<f32>(1)?;
    let scalars: Vec<f32> = (0..SCALARS).map(|at| at as f32).collect();
    let mut args: Vec<Box<dyn Argument>> = vec![
        Box::new(&mut sum),
        Box::new([1.0f32, 0.5]),
        Box::new(9.0f32),
        Box::new([0.0f32, 0.0, 0.0, 0.0, 0.0, 0.25, 0.0, 0.0]),
        Box::new([0.0f32, 0.0, 100_000.0, 200_000.0]),
    ];
    args.extend(scalars.iter().map(|&scalar| Box::new(scalar) as _));
    stream.launch(&Kernel::wgsl(&source, "main")?, Grid::threads(1), args)?;
    let squares: f32 = scalars.iter().map(|scalar| scalar * scalar).sum();
    assert_eq!(stream.download(&sum)?.wait()?, [300_000.75 + squares]);
    Ok(())
}

fn rewriting_keeps_every_kind_of_statement(lab: &Lab) -> Result<()> {
    lab.needs(Capability::WgslFeature(WgslFeature::Subgroups))?;
    let source = "
        override scale: u32 = 1u;
        @group(0) @binding(0) var<uniform> rounds: u32;
        @group(0) @binding(1) var<storage, read_write> x: array<atomic<u32>>;
        var<workgroup> together: u32;
        fn bump(total: ptr<function, u32>, by: u32) -> u32 { *total += by; return *total; }
        @compute @workgroup_size(4)
        fn main(@builtin(local_invocation_index) i: u32) {
            var weights = array(1u, 2u, 3u);
            var total = 0u;
            var round = 0u;
            loop {
                switch round % 3u {
                    case 1u: { continue; }
                    default: { _ = bump(&total, weights[round % 3u] * scale); }
                }
                continuing { round++; break if round >= rounds; }
            }
            if i == 0u { together = bitcast<u32>(-select(1, -5, any(vec2(total, 0u) > vec2(0u)))); }
            let extra = workgroupUniformLoad(&together);
            let lanes = subgroupAdd(1u) - countOneBits(subgroupBallot(true).x);
            let same = subgroupShuffleXor(clamp(total, 0u, 1000u), 1u);
            while !atomicCompareExchangeWeak(&x[i], 10u, same + extra + lanes).exchanged {}
            storageBarrier();
            atomicAdd(&x[0], 1u);
        }";
    let stream = lab.stream()?;
    let kernel = Kernel::wgsl_with(source, "main", &[("scale", 10.0)])?;
    for start in [0, 1] {
        let mut x = stream.upload(&[10u32; 5])?;
        let slice = x.slice_mut(start..start + 4)?;
        stream.launch(&kernel, Grid::threads(4), (4u32, slice))?;
        let mut expected = vec![59, 55, 55, 55, 10];
        expected.rotate_right(start);
        assert_eq!(stream.download(&x)?.wait()?, expected);
    }
    Ok(())
}

fn a_function_takes_a_pointer_to_a_part_of_a_variable(lab: &Lab) -> Result<()> {
    const SOURCE: &str = "
        struct Pair { a: u32, b: array<u32, 2> }
        @group(0) @binding(0) var<storage, read_write> x: array<u32, 4>;
        var<private> kept: array<Pair, 2>;
        fn add(to: ptr<function, u32>, by: u32) -> u32 { *to += by; return *to; }
        fn double(it: ptr<private, u32>) { *it *= 2u; }
        fn fill(pair: ptr<private, Pair>) { pair.b[1] = 7u; double(&pair.b[1]); }
        @compute @workgroup_size(1) fn main() {
            var cells = array(10u, 20u);
            let sum = add(&cells[x[0]], 1u) + add(&cells[1], 2u);
            fill(&kept[x[0]]);
            x = array(cells[0], cells[1], sum, kept[1].b[1]);
        }";
    let (stream, kernel) = (lab.stream()?, Kernel::wgsl(SOURCE, "main")?);
    let mut x = stream.upload(&[1u32; 4])?;
    stream.launch(&kernel, Grid::threads(1), (&mut x,))?;
    assert_eq!(stream.download(&x)?.wait()?, [10, 23, 44, 14]);
    Ok(())
}

fn overrides_reach_their_own_entry_point_by_name_or_id(lab: &Lab) -> Result<()> {
    let source = "
        @id(7) override tens: u32;
        override ones: u32;
        override others: u32;
        @group(0) @binding(0) var<storage, read_write> x: u32;
        @compute @workgroup_size(1) fn other() { x = others; }
        @compute @workgroup_size(1) fn main() { x = 10u * tens + ones; }";
    let values = [("tens", 4.0), ("ones", 2.0), ("others", 9.0)];
    let (stream, kernel) = (lab.stream()?, Kernel::wgsl_with(source, "main", &values)?);
    let mut x = stream.zeros::<u32>(1)?;
    stream.launch(&kernel, Grid::threads(1), (&mut x,))?;
    assert_eq!(stream.download(&x)?.wait()?, [42]);
    Ok(())
}

fn a_slice_as_large_as_a_binding_may_be_binds_at_an_odd_offset(lab: &Lab) -> Result<()> {
    const LEN: usize = 16 << 20;
    let (device, queue) = lab.own_device(wgpu::Limits {
        max_storage_buffer_binding_size: 4 * LEN as u64,
        ..wgpu::Limits::default()
    });
    let stream = gpu_wgpu::v31::wrap(device, queue)?.stream("main")?;
    let (mut x, mut seen) = (stream.zeros::<u32>(LEN + 2)?, stream.zeros::<u32>(3)?);
    let args = (LEN as i32 - 1, x.slice_mut(1..=LEN)?, &mut seen);
    stream.launch(&Kernel::wgsl(PROBE, "probe")?, Grid::threads(1), args)?;
    assert_eq!(stream.download(&seen)?.wait()?[0], LEN as u32);
    assert_eq!(stream.download(x.slice(LEN - 1..)?)?.wait()?, [0, 7, 0]);
    Ok(())
}
