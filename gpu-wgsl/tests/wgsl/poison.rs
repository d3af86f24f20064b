//! A bad value is a fault where it is used, and nowhere else.

use gpu_wgsl::interpreter::{self, Argument, FaultKind, Hazard, Options};

use crate::faults::{assert_fault, kernel, run, run_with};

/// Each makes an `x` on line 2 that is poisoned for invocation 0 alone.
const POISONS: [(&str, Hazard); 8] = [
    ("let x = tile[me - 1];", Hazard::OutOfRange),
    (
        "var a: array<u32, 64>; let x = a[me - 1];",
        Hazard::OutOfRange,
    ),
    (
        "if me == 1 { tile[0] = 1; } let x = tile[me];",
        Hazard::Race,
    ),
    (
        "let x = tile[me]; if me == 1 { tile[0] = 1; }",
        Hazard::Race,
    ),
    ("let x = 7 / me;", Hazard::DivisionByZero),
    ("let x = 7 % me;", Hazard::DivisionByZero),
    (
        "let x = subgroupShuffleUp(me, u32(me == 0));",
        Hazard::InactiveLane,
    ),
    (
        "let x = data[u32(me == 0) * 65536 * 65536 + 127];",
        Hazard::WrappedIndex,
    ),
];

fn with(hazard: Hazard, is_reported: bool) -> Options {
    let mut options = Options::default();
    options.reports.set(hazard, is_reported);
    options
}

#[test]
fn a_poisoned_value_is_reported_with_both_lines_when_it_is_used() {
    for (poison, hazard) in POISONS {
        for usage in [
            "if me == 0 { data[id.x] = x + 1; }",
            "atomicAdd(&counter, x);",
            "if x == 9 { return; }",
            "switch x { case 9: { return; } default: {} }",
            "let y = id[x % 3];",
            "var v = vec2(1u, 2); v[me % 2] = x; var w = v; for (; w.x > 99; w.x--) {}",
            "if subgroupAdd(x) == 1 && me == 5 { return; }",
            "if subgroupShuffleXor(x, 1u) == 9 { return; }",
            "if subgroupBallot(x == 9).x == 1 { return; }",
        ] {
            let body = format!("{poison}\n{usage}");
            assert_fault(
                run(&body),
                FaultKind::Hazard(hazard),
                2,
                &["line 3", "used"],
            );
            run_with(&body, &with(hazard, false)).unwrap();
        }
    }
}

#[test]
fn a_poisoned_value_that_is_discarded_is_no_fault() {
    for (poison, _) in POISONS {
        for usage in [
            "",
            "show(select(0u, x, me != 0));",
            "if me != 0 { show(x); }",
            "var v = x; if me == 0 { v = 1; } show(v);",
            "show(x * u32(me != 0));",
            "if (me != 0) & (x == 9) { show(1u); }",
            "if (me == 0) | (x == 9) { show(1u); }",
            "let before = subgroupExclusiveAdd(x); if me == 0 { show(before); }",
        ] {
            run(&format!("{poison} {usage}")).unwrap();
        }
    }
}

#[test]
fn a_launch_with_a_harmless_race_has_its_effects_once() {
    let program = kernel("let unused = data[id.x ^ 1]; data[id.x] += id.x;");
    // So many stores that the launch is cut short and repeated several times.
    let mut data = vec![1u32; 64 * 200];
    let arguments = &mut [Argument::read_write(
        bytemuck::cast_slice_mut(&mut data),
        None,
    )];
    let counts = interpreter::run(&program, [200, 1, 1], arguments, &Options::default()).unwrap();
    assert!(data.into_iter().eq(1..=64 * 200));
    assert_eq!(counts.bytes_written, 4 * 64 * 200);
}

#[test]
fn stores_of_one_value_race_only_on_request() {
    let strict = with(Hazard::SameValueRace, true);
    for body in [
        "data[0] = 1;",
        "tile[0] = 7; show(tile[0]);",
        "if me > 3 { tile[0] = 1; } workgroupBarrier(); if me == 0 { tile[0] = 2; }",
    ] {
        run(body).unwrap();
        assert_fault(
            run_with(body, &strict),
            FaultKind::Hazard(Hazard::SameValueRace),
            2,
            &[],
        );
    }
    for body in [
        "data[0] = me / 63;",
        "if me > 3 { tile[0] = 1; } show(tile[0]);",
        "show(tile[0]); tile[0] = 1;",
        "tile[0] = 1; if me == 0 { tile[0] = 2; }",
        "tile[0] = 1; if me == 63 { tile[0] = 2; }",
    ] {
        assert_fault(run(body), FaultKind::Hazard(Hazard::Race), 2, &[]);
    }
}

#[test]
fn an_index_may_wrap_on_purpose() {
    let wrapped = FaultKind::Hazard(Hazard::WrappedIndex);
    assert_fault(
        run("let row = (me + 65536) * 65536;\ndata[row - me * 65536 + id.x] = 1;"),
        wrapped,
        2,
        &["line 3"],
    );
    assert_fault(
        run("var at = 65536 + id.x - id.x; at <<= 16; data[at + id.x] = 1;"),
        wrapped,
        2,
        &[],
    );
    for index in [
        "me - 1 + 1",
        "(me - 1) * 2 + 2",
        "me + u32(i32(me) - i32(me) - 1) + 1",
        "(me * 2654435761u) >> 26",
        "((me + 99999) * 65536 + me) % 61",
        "(me << 30) & 63",
    ] {
        run(&format!("show(data[{index}]);")).unwrap();
    }
    run("data[id.x] = (me + 99999) * 65536;").unwrap();
}

#[test]
fn a_nan_or_an_infinity_is_reported_on_request_where_it_is_made() {
    let options = with(Hazard::NonFinite, true);
    for made in [
        "1 / f32(me)",
        "sqrt(f32(me) - 1)",
        "exp(f32(me) * 2)",
        "quantizeToF16(f32(me) * 2000)",
    ] {
        let body = format!("let x = {made};\ndata[id.x] = bitcast<u32>(x + 1);");
        run(&body).unwrap();
        assert_fault(
            run_with(&body, &options),
            FaultKind::Hazard(Hazard::NonFinite),
            2,
            &["line 3"],
        );
    }
    for harmless in [
        "select(0.0, 1 / f32(me), me != 0)",
        "bitcast<f32>(0xFF800000u | me >> 9) * 2",
    ] {
        run_with(&format!("data[id.x] = bitcast<u32>({harmless});"), &options).unwrap();
    }
}

#[test]
fn an_access_out_of_range_that_is_allowed_touches_nothing() {
    let mut data = [5u32; 64];
    let program = kernel("let x = data[me + 32]; storageBarrier(); data[me + 1] = x;");
    let arguments = &mut [Argument::read_write(
        bytemuck::cast_slice_mut(&mut data),
        None,
    )];
    interpreter::run(
        &program,
        [1; 3],
        arguments,
        &with(Hazard::OutOfRange, false),
    )
    .unwrap();
    assert_eq!(data[..], [&[5; 33][..], &[0; 31]].concat());
}
