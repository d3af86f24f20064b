//! Allocations, and the operations that move bytes.

use std::ops::Range;

use gpu_core::Capability;
use gpu_core::backend::HOST_ALIGNMENT;

use super::rig::{Block, Queue, Rig};
use crate::check::{Check, noise, same};

cases! {
    M1: allocations_do_not_overlap;
    M2: a_write_has_finished_with_its_data_when_it_returns,
        a_copy_reads_pinned_memory_in_stream_order,
        a_download_leaves_the_hosts_other_bytes_alone;
    M3: pinned_memory_is_aligned_and_stays_put,
        a_fill_covers_exactly_its_region,
        a_write_covers_exactly_its_region,
        an_upload_covers_exactly_its_region,
        a_download_covers_exactly_its_region,
        a_device_copy_covers_exactly_its_region,
        a_copy_within_one_allocation_works,
        streams_can_write_neighbouring_bytes_at_once,
        large_odd_regions_arrive_whole,
        pinned_memory_serves_every_device,
        a_copy_reaches_another_device_both_ways;
}

/// Odd, so that the last word of an allocation is a part of one.
const LEN: usize = 531;

/// Each start and length around the alignments that drivers care about.
fn ranges() -> impl Iterator<Item = Range<usize>> {
    let starts = [0, 1, 2, 3, 4, 6, 255, 256].into_iter();
    let inner = starts.flat_map(|at| [1, 2, 3, 4, 5, 8, 258].map(|len| at..at + len));
    inner.chain([0..LEN, 1..LEN, LEN - 1..LEN])
}

/// A range as long as `to` that starts at another alignment.
fn source_for(to: &Range<usize>, round: usize) -> Range<usize> {
    let start = [0, 4, 1, 2, 7][round % 5].min(LEN - to.len());
    start..start + to.len()
}

/// For each range, lets `change` do its operation and the same to the expected bytes.
#[track_caller]
fn each_range(
    rig: &Rig,
    change: impl Fn(&Queue, &Block, &mut [u8], Range<usize>, usize) -> Check,
) -> Check {
    let mut expected = noise(LEN, 0);
    let (queue, target, out) = (rig.queue()?, rig.memory(&expected)?, rig.pinned(&expected)?);
    for (round, range) in ranges().enumerate() {
        change(&queue, &target, &mut expected, range, round)?;
        queue.copy(target.all(), out.all())?;
        queue.sync()?;
        same(&out.peek()?, &expected)?;
    }
    Ok(())
}

fn a_fill_covers_exactly_its_region(rig: &Rig) -> Check {
    for size in [1, 2, 4] {
        each_range(rig, |queue, target, expected, range, round| {
            let range = range.start / size * size..range.end / size * size;
            // Drivers have a path of their own for zeros.
            let pattern = if round % 3 == 0 {
                vec![0; size]
            } else {
                noise(size, round as u8)
            };
            if !range.is_empty() {
                queue.fill(&pattern, target.at(range.clone()))?;
                expected[range.clone()].copy_from_slice(&pattern.repeat(range.len() / size));
            }
            Ok(())
        })?;
    }
    Ok(())
}

fn a_write_covers_exactly_its_region(rig: &Rig) -> Check {
    each_range(rig, |queue, target, expected, range, round| {
        let data = noise(range.len() + 1, round as u8 + 1);
        expected[range.clone()].copy_from_slice(&data[1..]);
        Ok(queue.write(&data[1..], target.at(range))?)
    })
}

#[track_caller]
fn copies_from(rig: &Rig, source: &Block, bytes: &[u8]) -> Check {
    each_range(rig, |queue, target, expected, range, round| {
        let from = source_for(&range, round);
        expected[range.clone()].copy_from_slice(&bytes[from.clone()]);
        Ok(queue.copy(source.at(from), target.at(range))?)
    })
}

fn an_upload_covers_exactly_its_region(rig: &Rig) -> Check {
    let bytes = noise(LEN, 0x55);
    copies_from(rig, &rig.pinned(&bytes)?, &bytes)
}

fn a_device_copy_covers_exactly_its_region(rig: &Rig) -> Check {
    let bytes = noise(LEN, 0x55);
    copies_from(rig, &rig.memory(&bytes)?, &bytes)
}

fn a_download_covers_exactly_its_region(rig: &Rig) -> Check {
    let (bytes, blank) = (noise(LEN, 0x55), noise(LEN, 0));
    let (queue, source, out) = (rig.queue()?, rig.memory(&bytes)?, rig.pinned(&blank)?);
    for (round, range) in ranges().enumerate() {
        let (from, mut expected) = (source_for(&range, round), blank.clone());
        expected[range.clone()].copy_from_slice(&bytes[from.clone()]);
        out.poke(&blank)?;
        queue.copy(source.at(from), out.at(range))?;
        queue.sync()?;
        same(&out.peek()?, &expected)?;
    }
    Ok(())
}

fn a_copy_within_one_allocation_works(rig: &Rig) -> Check {
    each_range(rig, |queue, target, expected, range, round| {
        let next = range.end..range.end + range.len();
        if next.end <= LEN {
            let (from, to) = if round % 2 == 0 {
                (range, next)
            } else {
                (next, range)
            };
            expected.copy_within(from.clone(), to.start);
            queue.copy(target.at(from), target.at(to))?;
        }
        Ok(())
    })
}

fn streams_can_write_neighbouring_bytes_at_once(rig: &Rig) -> Check {
    let (a, b, x) = (rig.queue()?, rig.queue()?, rig.memory(&[0; 8])?);
    let source = rig.pinned(&[3])?;
    rig.stall(&a)?;
    a.fill(&[1], x.at(0..1))?;
    a.write(&[2], x.at(2..3))?;
    a.copy(source.all(), x.at(5..6))?;
    b.write(&[4], x.at(1..2))?;
    b.fill(&[5], x.at(3..5))?;
    b.sync()?;
    same(&rig.contents(&a, &x)?, &[1, 4, 2, 5, 5, 3, 0, 0])
}

fn large_odd_regions_arrive_whole(rig: &Rig) -> Check {
    let len = (5 << 20) + 3;
    let (mut expected, data) = (noise(len, 1), noise(len, 2));
    let (queue, x, y) = (rig.queue()?, rig.memory(&expected)?, rig.memory(&data)?);
    queue.copy(y.at(2..len), x.at(1..len - 1))?;
    expected[1..len - 1].copy_from_slice(&data[2..]);
    same(&rig.contents(&queue, &x)?, &expected)?;

    queue.fill(&[6], x.at(3..len - 2))?;
    expected[3..len - 2].fill(6);
    same(&rig.contents(&queue, &x)?, &expected)?;

    let written = rig.info.limits.direct_write_bytes.clamp(1, len as u64 - 1) as usize;
    queue.write(&data[..written], x.at(1..1 + written))?;
    expected[1..1 + written].copy_from_slice(&data[..written]);
    same(&rig.contents(&queue, &x)?, &expected)
}

fn allocations_do_not_overlap(rig: &Rig) -> Check {
    let sizes = [1, 3, 255, 256, 256, 257, 4096, 70_001];
    let contents: Vec<_> = (1..)
        .zip(sizes)
        .map(|(salt, len)| noise(len, salt))
        .collect();
    let mut blocks = Vec::new();
    for bytes in &contents {
        blocks.push((rig.memory(bytes)?, rig.pinned(bytes)?));
    }
    let queue = rig.queue()?;
    for ((memory, pinned), bytes) in blocks.iter().zip(&contents) {
        same(&rig.contents(&queue, memory)?, bytes)?;
        same(&pinned.peek()?, bytes)?;
    }
    Ok(())
}

fn pinned_memory_is_aligned_and_stays_put(rig: &Rig) -> Check {
    let queue = rig.queue()?;
    for len in [1, 7, 256, 1000, 100_000] {
        let (pinned, memory) = (rig.pinned(&vec![1; len])?, rig.memory(&vec![2; len])?);
        let address = pinned.memory.host_pointer();
        let aligned = address.is_some_and(|at| at.addr().get().is_multiple_of(HOST_ALIGNMENT));
        ensure!(aligned, "{len} pinned bytes are at {address:?}");
        queue.copy(memory.all(), pinned.all())?;
        queue.sync()?;
        ensure!(
            pinned.memory.host_pointer() == address,
            "pinned memory has moved"
        );
        ensure!(
            memory.memory.host_pointer().is_none(),
            "device memory has a host address"
        );
    }
    Ok(())
}

fn a_write_has_finished_with_its_data_when_it_returns(rig: &Rig) -> Check {
    let queue = rig.queue()?;
    for len in [10, 10_000, 100_000] {
        let (x, mut data) = (rig.memory(&vec![0; len])?, vec![1; len]);
        rig.stall(&queue)?;
        queue.write(&data, x.all())?;
        data.fill(2);
        same(&rig.contents(&queue, &x)?, &vec![1; len])?;
        std::hint::black_box(data);
    }
    Ok(())
}

fn a_copy_reads_pinned_memory_in_stream_order(rig: &Rig) -> Check {
    let (x, y, bridge) = (
        rig.memory(&[4; 8])?,
        rig.memory(&[0; 8])?,
        rig.pinned(&[0; 8])?,
    );
    let (a, b, z) = (rig.queue()?, rig.queue()?, rig.memory(&[0; 8])?);
    rig.stall(&a)?;
    a.copy(x.all(), bridge.all())?;
    a.copy(bridge.all(), y.all())?;
    b.follow(&a)?;
    b.copy(bridge.all(), z.all())?;
    same(&rig.contents(&b, &z)?, &[4; 8])?;
    same(&rig.contents(&a, &y)?, &[4; 8])
}

fn a_download_leaves_the_hosts_other_bytes_alone(rig: &Rig) -> Check {
    let (a, b) = (rig.queue()?, rig.queue()?);
    let (x, out) = (rig.memory(&[1, 2, 3, 4])?, rig.pinned(&[0; 4])?);
    rig.stall(&a)?;
    a.copy(x.at(0..1), out.at(1..2))?;
    b.copy(x.at(2..4), out.at(2..4))?;
    b.sync()?;
    a.sync()?;
    same(&out.peek()?, &[0, 1, 3, 4])
}

fn pinned_memory_serves_every_device(rig: &Rig) -> Check {
    let there = rig.second_device_queue()?;
    same(
        &rig.contents(&there, &rig.memory_on(1, &noise(LEN, 3))?)?,
        &noise(LEN, 3),
    )
}

fn a_copy_reaches_another_device_both_ways(rig: &Rig) -> Check {
    rig.require(Capability::PeerCopies)?;
    let (here, there) = (rig.queue()?, rig.second_device_queue()?);
    let (near, far) = (
        rig.memory(&[1, 2, 3, 4, 5, 6])?,
        rig.memory_on(1, &[11, 12, 13, 14, 15, 16])?,
    );
    rig.stall(&here)?;
    here.copy(near.at(1..3), far.at(4..6))?;
    here.copy(far.at(1..4), near.at(3..6))?;
    same(&rig.contents(&here, &near)?, &[1, 2, 3, 12, 13, 14])?;
    same(&rig.contents(&there, &far)?, &[11, 12, 13, 14, 2, 3])
}
