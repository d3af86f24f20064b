//! A seed orders workgroups, subgroups and invocations as hardware may.

use std::collections::BTreeSet;

use gpu_wgsl::Program;
use gpu_wgsl::interpreter::{self, Argument, Fault, FaultKind, Hazard, Options};

fn kernel(size: u32, body: &str) -> Program {
    let source = format!(
        "@group(0) @binding(0) var<storage, read_write> cells: array<atomic<u32>>;
        @group(0) @binding(1) var<storage, read_write> out: array<u32>;
        var<workgroup> tile: array<atomic<u32>, 64>;
        @compute @workgroup_size({size}) fn main(
            @builtin(global_invocation_id) id: vec3<u32>,
            @builtin(local_invocation_index) me: u32,
            @builtin(workgroup_id) group: vec3<u32>,
        ) {{ {body} }}"
    );
    gpu_wgsl::compile(&source, "main", &[]).unwrap()
}

/// What `program` makes of 256 zeros in `out`.
fn run(program: &Program, groups: [u32; 3], options: &Options) -> Result<Vec<u32>, Fault> {
    let (mut cells, mut out) = ([0; 1024], vec![0u32; 256]);
    let arguments = &mut [
        Argument::read_write(&mut cells, None),
        Argument::read_write(bytemuck::cast_slice_mut(&mut out), None),
    ];
    interpreter::run(program, groups, arguments, options).map(|_| out)
}

/// No seed, and then some.
fn seeds() -> impl Iterator<Item = Options> {
    [None].into_iter().chain((0..12).map(Some)).map(|seed| {
        let mut options = Options::default();
        (options.seed, options.step_budget) = (seed, 3_000_000);
        options
    })
}

fn results(size: u32, groups: u32, body: &str) -> BTreeSet<Vec<u32>> {
    let program = kernel(size, body);
    let replayed = |options| {
        let [first, again] = [(); 2].map(|()| run(&program, [groups, 1, 1], &options).unwrap());
        assert_eq!(first, again, "{options:?}");
        first
    };
    seeds().map(replayed).collect()
}

#[test]
fn a_kernel_that_relies_on_an_order_gives_several_results_and_each_replays() {
    for (size, groups, body) in [
        (1, 4, "out[id.x] = atomicAdd(&cells[0], 1);"),
        (4, 1, "out[me] = atomicAdd(&tile[0], subgroupAdd(1u));"),
        (
            64,
            4,
            "if me == 0 { out[group.x] = atomicAdd(&cells[0], 1); } workgroupBarrier();",
        ),
        (
            64,
            1,
            "atomicStore(&tile[me], 1); out[me] = atomicLoad(&tile[63 - me]);",
        ),
        (
            64,
            1,
            "atomicStore(&tile[me], subgroupAdd(1u)); out[me] = atomicLoad(&tile[63 - me]);",
        ),
        (
            64,
            1,
            "atomicStore(&tile[0], me); workgroupBarrier(); out[me] = atomicLoad(&tile[0]);",
        ),
        // Only workgroups that are resident together can lose an update.
        (
            1,
            8,
            "atomicStore(&cells[0], atomicLoad(&cells[0]) + 1); storageBarrier();
                if atomicAdd(&cells[1], 1) == 7 { out[0] = atomicLoad(&cells[0]); }",
        ),
    ] {
        assert!(results(size, groups, body).len() > 1, "{body}");
        let mut options = Options::default();
        options.reports.set(Hazard::OrderDependence, true);
        let fault = run(&kernel(size, body), [groups, 1, 1], &options).expect_err(body);
        assert_eq!(fault.kind(), FaultKind::Hazard(Hazard::OrderDependence));
    }
}

#[test]
fn a_kernel_that_relies_on_no_order_gives_one_result() {
    let body = "var sum = 0u;
        for (var i = 0u; i <= me % 5; i++) { if i == 2 { continue; } sum += i; atomicAdd(&tile[i], me); }
        workgroupBarrier();
        out[id.x] = sum + atomicLoad(&tile[me % 8]);";
    assert_eq!(results(64, 3, body).len(), 1);
    let mut options = Options::default();
    options.reports.set(Hazard::OrderDependence, true);
    run(&kernel(64, body), [3, 1, 1], &options).unwrap();
}

#[test]
fn waiting_for_another_workgroup_or_subgroup_ends() {
    let wait = |other| {
        format!("var before = 0u; while before == 0 {{ before = atomicLoad(&cells[{other}]); }}")
    };
    let chain = |first, other| {
        format!(
            "if {first} {{ atomicStore(&cells[id.x], 1); }}
            else {{ {} atomicStore(&cells[id.x], before + 1); out[id.x] = before; }}",
            wait(other)
        )
    };
    let padded = |values: Vec<u32>| [[&values[..], &vec![0; 256 - values.len()]].concat()].into();
    assert_eq!(
        results(1, 20, &chain("id.x == 0", "id.x - 1")),
        padded((0..20).collect())
    );
    assert_eq!(
        results(1, 12, &chain("id.x == 11", "id.x + 1")),
        padded((0..12).rev().collect())
    );
    assert_eq!(
        results(64, 1, &chain("me < 32", "me - 32")),
        padded([[0; 32], [1; 32]].concat())
    );
    assert_eq!(
        results(64, 1, &chain("me >= 32", "me + 32")),
        padded(vec![1; 32])
    );
}

#[test]
fn waiting_for_ever_is_reported_however_many_workgroups_wait() {
    let program = kernel(1, "while atomicLoad(&cells[0]) == 0 {}");
    for options in seeds().take(2) {
        let fault = run(&program, [1 << 20, 1, 1], &options).unwrap_err();
        assert_eq!(fault.kind(), FaultKind::StepBudget, "{fault}");
    }
}

#[test]
fn races_and_divergent_barriers_are_found_in_every_order() {
    for (hazard, body) in [
        (
            Hazard::Race,
            "let x = out[0]; atomicAdd(&cells[0], x); storageBarrier(); atomicAdd(&cells[1], 1);
                        if id.x == 64 { out[0] = 1; }",
        ),
        (
            Hazard::DivergentBarrier,
            "atomicAdd(&cells[0], 1); if me < 32 { workgroupBarrier(); } else { workgroupBarrier(); }",
        ),
        (
            Hazard::DivergentBarrier,
            "if me < 32 { atomicAdd(&cells[0], 1); return; } workgroupBarrier();",
        ),
    ] {
        let program = kernel(64, body);
        for mut options in seeds() {
            let fault = run(&program, [3, 1, 1], &options).unwrap_err();
            assert_eq!(fault.kind(), FaultKind::Hazard(hazard), "{fault}");
            options.reports.set(hazard, false);
            run(&program, [3, 1, 1], &options).unwrap();
        }
    }
}

#[test]
fn small_workgroups_keep_their_own_ids_in_results_and_reports() {
    let store =
        "out[((group.z * 3 + group.y) * 7 + group.x) * 2 + me] = id.x + 100 * id.y + 1000 * id.z;";
    let expected = (0..252).map(|at| at % 14 + 100 * (at / 14 % 3) + 1000 * (at / 42));
    let (program, options) = (kernel(2, store), Options::default());
    assert_eq!(
        run(&program, [7, 3, 6], &options).unwrap()[..252],
        Vec::from_iter(expected)
    );
    let fault = run(&program, [7, 3, 7], &options).unwrap_err().to_string();
    assert!(
        fault.contains("invocation [0, 0, 0] of workgroup [2, 0, 6]"),
        "{fault}"
    );
    let fault = run(&kernel(1, "out[0] = id.x;"), [2, 1, 1], &options).unwrap_err();
    assert!(fault.to_string().contains("two workgroups"), "{fault}");
}

#[test]
fn a_product_and_a_sum_are_fused_on_request() {
    for (sum, error) in [
        ("x * x - y", 1.0),
        ("y - x * x", -1.0),
        ("(vec2(x) * x + -y).y", 1.0),
    ] {
        let body = format!(
            "let x = f32(4097 + me); let y = f32(16785408 + me); out[0] = bitcast<u32>({sum});"
        );
        let (program, mut options) = (kernel(1, &body), Options::default());
        for (fuses, expected) in [(false, 0.0), (true, error)] {
            options.fuses = fuses;
            assert_eq!(
                f32::from_bits(run(&program, [1; 3], &options).unwrap()[0]),
                expected,
                "{sum}"
            );
        }
    }
}
