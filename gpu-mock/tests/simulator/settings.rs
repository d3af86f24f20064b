//! What the builder takes and refuses.

use gpu_core::ErrorKind::{InvalidArgument, Unsupported};
use gpu_core::{Capability, Grid, Kernel, Result};
use gpu_mock::{Link, Mock, Schedule};

use crate::assert_fails;
use crate::kernels::{double, wgsl};

#[test]
fn a_bad_setting_is_an_error_that_names_it() {
    let cases = [
        (Mock::builder().devices(usize::MAX), "at most 4096"),
        (Mock::builder().devices(0), "no device 0"),
        (Mock::builder().bandwidth(Link::Peer, 0.0), "Peer"),
        (Mock::builder().bandwidth(Link::Peer, f64::NAN), "NaN"),
        (Mock::builder().subgroup_size(48), "48"),
    ];
    for (builder, text) in cases {
        assert_fails(builder.build().device(0), InvalidArgument, &[text]);
    }
    let failure = Mock::builder()
        .schedules(0)
        .try_check(|_| Ok(()))
        .unwrap_err();
    assert_eq!(failure.error().kind(), InvalidArgument);
}

#[test]
fn a_schedule_parses_from_what_it_prints_in_any_case() {
    for schedule in [
        Schedule::Latest,
        Schedule::Earliest,
        Schedule::Random(u64::MAX),
    ] {
        assert_eq!(
            format!(" {schedule} ")
                .to_uppercase()
                .parse::<Schedule>()
                .unwrap(),
            schedule
        );
    }
    assert_fails(
        "random:".parse::<Schedule>(),
        InvalidArgument,
        &["random:SEED"],
    );
}

#[test]
fn the_strictest_device_refuses_what_a_default_one_takes() -> Result<()> {
    let wide = Kernel::wgsl("@compute @workgroup_size(512) fn main() {}", "main")?;
    for (builder, strict) in [
        (Mock::builder(), false),
        (Mock::builder().strictest(), true),
    ] {
        let device = builder.build().device(0)?;
        let stream = device.stream("main")?;
        let attempts = [
            stream.empty::<u8>((256 << 20) + 1).map(drop),
            stream.timestamp().map(drop),
            wide.load(&device),
            double().load(&device),
        ];
        assert_eq!(
            attempts.map(|outcome| outcome.err().map(|error| error.kind())),
            [strict.then_some(Unsupported); 4]
        );
        assert_eq!(device.supports(Capability::PeerCopies), !strict);
        let (x, mut y) = (stream.upload(&[3u32; 4])?, stream.empty::<u32>(4)?);
        stream.launch(&wgsl("y[i] = x[i] + i;"), Grid::threads(4), (&x, &mut y))?;
        assert_eq!(stream.download(&y)?.wait()?, [3, 4, 5, 6]);
    }
    Ok(())
}

#[test]
fn costs_that_overflow_the_clock_saturate() -> Result<()> {
    let mock = Mock::builder()
        .latency(Link::Local, std::time::Duration::MAX)
        .build();
    let stream = mock.device(0)?.stream("main")?;
    let (_first, second) = (stream.zeros::<u8>(1)?, stream.zeros::<u8>(1)?);
    assert_eq!(stream.download(&second)?.wait()?, [0]);
    mock.sleep(std::time::Duration::MAX);
    assert_eq!(mock.now().as_nanos(), u64::MAX.into());
    Ok(())
}
