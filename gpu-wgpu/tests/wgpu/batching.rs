//! What wgpu is asked to do, by its own log.

use gpu_core::{Buffer, Grid, Range, Result, Stream};
use gpu_wgpu::v31;

use crate::lab::{Lab, add_kernel};
use crate::witness::calls_during;

crate::cases![
    launches_share_submissions_and_bind_groups,
    a_bind_group_stays_while_it_is_used_and_goes_when_it_is_not,
    values_that_overflow_one_submission_all_arrive,
    ranges_become_debug_groups,
    ranges_make_no_debug_groups_unless_asked_to,
];

fn count(calls: &[String], start: &str) -> usize {
    calls.iter().filter(|call| call.starts_with(start)).count()
}

fn launches_share_submissions_and_bind_groups(lab: &Lab) -> Result<()> {
    let (stream, add) = (lab.stream()?, add_kernel()?);
    let mut x = stream.zeros::<u32>(64)?;
    add.load(stream.device())?;
    let calls = calls_during(|| {
        for amount in 0..1000u32 {
            stream.launch(&add, Grid::threads(64), (amount, &mut x))?;
        }
        stream.sync()
    })?;
    assert_eq!(stream.download(&x)?.wait()?, [499_500; 64]);
    assert_eq!(count(&calls, "ComputePass::dispatch"), 1000);
    assert_eq!(count(&calls, "Device::create_bind_group "), 1);
    // It takes 4 if the launches come at once, and more the slower this thread is.
    let submissions = count(&calls, "Queue::submit returned");
    assert!((4..250).contains(&submissions), "{submissions}");
    Ok(())
}

fn a_bind_group_stays_while_it_is_used_and_goes_when_it_is_not(lab: &Lab) -> Result<()> {
    let (stream, add) = (lab.stream()?, add_kernel()?);
    let (mut often, mut seldom) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(1)?);
    let launch = |x: &mut Buffer<u32>| stream.launch(&add, Grid::threads(1), (1u32, x));
    launch(&mut seldom)?;
    (0..17_000).try_for_each(|_| launch(&mut often))?;
    stream.sync()?;
    for (x, made) in [(&mut often, 0), (&mut seldom, 1)] {
        let calls = calls_during(|| launch(x))?;
        assert_eq!(count(&calls, "Device::create_bind_group "), made);
    }
    Ok(())
}

fn values_that_overflow_one_submission_all_arrive(lab: &Lab) -> Result<()> {
    const CHUNK: usize = 15_000;
    let stream = lab.stream()?;
    let data: Vec<u32> = (0..400 * CHUNK as u32).collect();
    let mut x = stream.empty::<u32>(data.len())?;
    let hold = stream.hold()?;
    for (start, chunk) in (0..).step_by(CHUNK).zip(data.chunks(CHUNK)) {
        stream.write(chunk, x.slice_mut(start..start + CHUNK)?)?;
    }
    drop(hold);
    assert!(stream.download(&x)?.wait()? == data);
    Ok(())
}

/// The calls that wgpu gets while `work` runs in three ranges, of which two share an outer one.
fn calls_in_ranges(lab: &Lab, debug_groups: bool, work: Work) -> Result<Vec<String>> {
    let backend = v31::from_adapters([lab.adapter.clone()]).debug_groups(debug_groups);
    let stream = backend.open()?[0].stream("main")?;
    let mut x = stream.zeros::<u32>(1)?;
    stream.sync()?;
    calls_during(|| {
        let outer = Range::new("step");
        for name in ["lay\0er", "loss"] {
            let _inner = Range::new(name);
            work(&stream, &mut x)?;
        }
        drop((Range::new("no work"), outer));
        let _next = Range::new("next");
        work(&stream, &mut x)?;
        stream.sync()
    })
}

type Work = fn(&Stream, &mut Buffer<u32>) -> Result<()>;
const LAUNCH: Work = |stream, x| stream.launch(&add_kernel()?, Grid::threads(1), (1u32, x));
const WRITE: Work = |stream, x| stream.write(&[1], x);

/// The path of each innermost group that `recorder` opens.
fn paths(calls: &[String], recorder: &str) -> Vec<String> {
    let (mut open, mut paths, mut innermost) = (Vec::new(), Vec::new(), false);
    for call in calls.iter().filter_map(|call| call.strip_prefix(recorder)) {
        if let Some(name) = call.strip_prefix("::push_debug_group ") {
            open.push(name.trim_matches('"'));
            innermost = true;
        } else if call.starts_with("::pop_debug_group") {
            paths.extend(std::mem::take(&mut innermost).then(|| open.join("/")));
            open.pop().unwrap();
        }
    }
    assert!(open.is_empty());
    paths
}

fn ranges_become_debug_groups(lab: &Lab) -> Result<()> {
    let expected = ["step/lay\u{fffd}er", "step/loss", "next"];
    let calls = calls_in_ranges(lab, true, LAUNCH)?;
    assert_eq!(paths(&calls, "Pass"), expected);
    let calls = calls_in_ranges(lab, true, WRITE)?;
    assert_eq!(paths(&calls, "CommandEncoder"), expected);
    // Groups that go in and out of passes must be ones that wgpu and the driver accept.
    calls_in_ranges(lab, true, |stream, x| {
        [WRITE, LAUNCH, WRITE]
            .iter()
            .try_for_each(|work| work(stream, x))?;
        stream.timestamp().map(drop)
    })
    .map(drop)
}

fn ranges_make_no_debug_groups_unless_asked_to(lab: &Lab) -> Result<()> {
    let calls = calls_in_ranges(lab, false, LAUNCH)?;
    assert_eq!(count(&calls, "ComputePass::dispatch"), 3);
    assert!(!calls.iter().any(|call| call.contains("debug_group")));
    Ok(())
}
