//! What the interpreter reports, beside the corrected kernels that it must let pass.

use gpu_wgsl::Program;
use gpu_wgsl::interpreter::{self, Argument, Counts, Fault, FaultKind, Hazard, Options};

/// The body starts on line 2. It uses a value by giving it to `show`.
pub fn kernel(body: &str) -> Program {
    let head = "fn show(x: u32) { atomicAdd(&counter, x); } \
        @group(0) @binding(0) var<storage, read_write> data: array<u32>; \
        var<workgroup> tile: array<u32, 64>; var<workgroup> counter: atomic<u32>; \
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) me: u32) {";
    gpu_wgsl::compile(&format!("{head}\n{body} }}"), "main", &[]).unwrap()
}

pub fn run_with(body: &str, options: &Options) -> Result<Counts, Fault> {
    interpreter::run(
        &kernel(body),
        [2, 1, 1],
        &mut [Argument::read_write(&mut [0; 512], None)],
        options,
    )
}

pub fn run(body: &str) -> Result<Counts, Fault> {
    run_with(body, &Options::default())
}

#[track_caller]
pub fn assert_fault(outcome: Result<Counts, Fault>, kind: FaultKind, line: u32, phrases: &[&str]) {
    let fault = outcome.unwrap_err();
    assert_eq!(
        (fault.kind(), fault.location().map(|at| at.line())),
        (kind, Some(line)),
        "{fault}"
    );
    assert!(
        phrases
            .iter()
            .all(|phrase| fault.to_string().contains(phrase)),
        "{fault}"
    );
}

#[test]
fn an_index_out_of_range_is_reported_with_its_line_and_invocation() {
    let phrases = [
        "index 128",
        "length 128",
        "`data`",
        "invocation [63, 0, 0] of workgroup [1, 0, 0]",
    ];
    assert_fault(
        run("\ndata[id.x + 1] = 1;"),
        FaultKind::Hazard(Hazard::OutOfRange),
        3,
        &phrases,
    );
    assert_fault(
        run("data[200] = 1;"),
        FaultKind::Hazard(Hazard::OutOfRange),
        2,
        &["index 200"],
    );
    assert_fault(
        run("tile[i32(me) - 1] = 1;"),
        FaultKind::Hazard(Hazard::OutOfRange),
        2,
        &["index -1", "`tile`"],
    );
    assert_fault(
        run("var a: array<u32, 4>; a[me] = 1;"),
        FaultKind::Hazard(Hazard::OutOfRange),
        2,
        &["index 4", "`a`"],
    );
    assert_fault(
        run("show(id[me]);"),
        FaultKind::Hazard(Hazard::OutOfRange),
        2,
        &["index 3", "length 3"],
    );
    run("if id.x + 1 < arrayLength(&data) { data[id.x + 1] = 1; } if me % 32 == 0 { tile[me / 32 + me % 32 * 99] = 1; }").unwrap();
}

#[test]
fn an_empty_binding_has_length_zero_and_no_elements() {
    let on_nothing = |body| {
        interpreter::run(
            &kernel(body),
            [1; 3],
            &mut [Argument::read_write(&mut [], None)],
            &Options::default(),
        )
    };
    on_nothing("if me < arrayLength(&data) { data[me] = 1; }").unwrap();
    assert_fault(
        on_nothing("data[0] = 1;"),
        FaultKind::Hazard(Hazard::OutOfRange),
        2,
        &["length 0"],
    );
}

#[test]
fn reading_unwritten_memory_is_reported_and_writing_it_is_recorded() {
    let (mut bytes, mut written) = ([0; 512], [0; 512]);
    let mut tracked = |body, groups| {
        let arguments = &mut [Argument::read_write(&mut bytes, Some(&mut written))];
        interpreter::run(
            &kernel(body),
            [groups, 1, 1],
            arguments,
            &Options::default(),
        )
    };
    tracked("data[id.x] = tile[me]; data[id.x] += 1;", 1).unwrap();
    assert_fault(
        tracked("data[id.x] += 1;", 2),
        FaultKind::Hazard(Hazard::Uninitialized),
        2,
        &["`data[64]`"],
    );
    assert_eq!(written.iter().position(|&flag| flag == 0), Some(256));
}

#[test]
fn races_are_reported_whichever_access_runs_first() {
    for (body, phrase) in [
        ("tile[me] = 1;\nshow(tile[63 - me]);", "workgroupBarrier"),
        ("show(tile[63 - me]);\ntile[me] = 1;", "workgroupBarrier"),
        ("show(tile[0]);\nif me == 0 { tile[0] = 1; }", "read by"),
        ("show(tile[0]);\nif me == 63 { tile[0] = 1; }", "read by"),
        (
            "tile[me] = 1; storageBarrier();\nshow(tile[63 - me]);",
            "workgroupBarrier",
        ),
        (
            "tile[me] = 1; subgroupBarrier();\nshow(tile[me ^ 32]);",
            "workgroupBarrier",
        ),
        (
            "show(tile[0]); subgroupBarrier();\nif me == 0 { tile[0] = 1; }",
            "read by",
        ),
        (
            "data[id.x] = 1; workgroupBarrier();\nshow(data[id.x ^ 1]);",
            "storageBarrier",
        ),
        (
            "storageBarrier();\ndata[me] = id.x; storageBarrier();",
            "two workgroups",
        ),
        (
            "show(data[0]); storageBarrier();\nif id.x == 64 { data[0] = 1; }",
            "two workgroups",
        ),
        (
            "show(tile[63 - me]); storageBarrier();\ntile[me] = 1;",
            "written by invocation [63, 0, 0]",
        ),
        (
            "if me == 7 { show(tile[0]); } for (var i = 0u; i < 2000; i++) { show(tile[1 + (me + i) % 63]); }\nif me == 0 { tile[0] = 1; }",
            "read by invocation [7, 0, 0]",
        ),
        (
            "if me % 2 == 1 { show(tile[me - 1]); }\ntile[me] = 1;",
            "read by invocation [1, 0, 0]",
        ),
        ("\ndata[0] += 1;", "`data[0]`"),
    ] {
        let fault = run(body).unwrap_err();
        assert_eq!(fault.kind(), FaultKind::Hazard(Hazard::Race), "{fault}");
        let text = fault.to_string();
        assert!(text.contains(phrase) && text.contains("line 3"), "{text}");
        let mut unchecked = Options::default();
        unchecked.reports.set(Hazard::Race, false);
        run_with(body, &unchecked).unwrap();
    }
}

#[test]
fn ordered_accesses_are_no_race() {
    for body in [
        "tile[me] = 1; workgroupBarrier(); show(tile[63 - me]);",
        "show(tile[0]); workgroupBarrier(); if me == 9 { tile[0] = 1; }",
        "tile[me] = 1; subgroupBarrier(); show(tile[me ^ 31]);",
        "data[id.x] = 1; storageBarrier(); show(data[id.x ^ 1]);",
        "show(tile[me ^ 31]); subgroupBarrier(); tile[me] = 1;",
        "tile[me] = tile[me] + 1; show(tile[me]);",
        "if id.x < 64 { show(tile[0]); } else { tile[me] = 1; }",
        "data[id.x] += 1; data[id.x] += 1;",
        "atomicAdd(&counter, 1); let x = atomicLoad(&counter) + data[0];",
    ] {
        run(body).unwrap();
    }
}

#[test]
fn a_barrier_that_some_invocations_miss_is_reported() {
    assert_fault(
        run("if me >= 60 { return; }\nworkgroupBarrier();"),
        FaultKind::Hazard(Hazard::DivergentBarrier),
        3,
        &["60 of", "[60, 0, 0]"],
    );
    run("if id.x >= 64 { return; } workgroupBarrier();").unwrap();
}

#[test]
fn an_endless_loop_ends_at_a_budget_that_can_be_raised() {
    let mut options = Options::default();
    options.step_budget = 100_000;
    assert_fault(
        run_with("\nloop { if me != 5 { break; } }", &options),
        FaultKind::StepBudget,
        3,
        &["100000", "[5, 0, 0]"],
    );
    let long = "for (var i = 0; i < 1000; i++) {}";
    assert_fault(run_with(long, &options), FaultKind::StepBudget, 2, &[]);
    options.step_budget = 1_000_000;
    run_with(long, &options).unwrap();
}

#[test]
fn work_is_counted_for_active_invocations() {
    let counts = run("if me < 10 { let x = f32(data[id.x]); data[id.x] = u32(fma(x, x, x) * x) + me; tile[me] = 1; }").unwrap();
    assert_eq!(
        (
            counts.f32_operations,
            counts.integer_operations,
            counts.f64_operations
        ),
        (60, 20, 0)
    );
    assert_eq!((counts.bytes_read, counts.bytes_written), (80, 80));
}

#[test]
fn arguments_that_do_not_suit_the_kernel_are_refused() {
    let fixed = gpu_wgsl::compile("@group(0) @binding(0) var<storage, read_write> x: vec2<u32>; @compute @workgroup_size(1) fn main() { x.y = 1; }", "main", &[]).unwrap();
    let refused = |arguments: &mut [Argument<'_>]| {
        interpreter::run(&fixed, [1; 3], arguments, &Options::default())
            .unwrap_err()
            .kind()
    };
    assert_eq!(refused(&mut []), FaultKind::InvalidArgument);
    assert_eq!(
        refused(&mut [Argument::read(&[0; 8], None)]),
        FaultKind::InvalidArgument
    );
    assert_eq!(
        refused(&mut [Argument::read_write(&mut [0; 7], None)]),
        FaultKind::InvalidArgument
    );
    assert_eq!(
        refused(&mut [Argument::read_write(&mut [0; 8], Some(&mut [0; 4]))]),
        FaultKind::InvalidArgument
    );
}

#[test]
fn widening_an_integer_keeps_its_own_sign() {
    let mut bytes = [0xFF; 256];
    let program =
        kernel("let x = data[me]; data[me] = u32(i64(x) >> 32) + u32(u64(i32(x)) >> 60);");
    interpreter::run(
        &program,
        [1; 3],
        &mut [Argument::read_write(&mut bytes, None)],
        &Options::default(),
    )
    .unwrap();
    assert_eq!(bytes[..4], [15, 0, 0, 0]);
}
