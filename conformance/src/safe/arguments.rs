//! Calls that make no sense.

use std::ops::Bound;

use gpu_core::ErrorKind::{InvalidArgument, WrongDevice};
use gpu_core::Waits;

use crate::Subject;
use crate::check::{Check, equal, refused, same};
use crate::lab::{Lab, fetch};
use crate::probe::Call;

cases! {
    M4: a_range_outside_its_buffer_is_refused,
        overlapping_mutable_slices_are_refused,
        a_cast_to_partial_or_misaligned_elements_is_refused,
        lengths_that_differ_are_refused,
        sizes_that_cannot_exist_are_refused,
        only_copy_crosses_devices,
        two_instances_of_a_backend_share_nothing;
}

fn a_range_outside_its_buffer_is_refused(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let mut x = stream.upload(&[0u32, 1, 2, 3])?.named("x");
    let backwards = (Bound::Included(3), Bound::Excluded(2));
    refused(
        x.slice(..5),
        InvalidArgument,
        &["0..5", "4 elements", "\"x\""],
    )?;
    refused(x.slice(5..), InvalidArgument, &[])?;
    refused(x.slice(backwards), InvalidArgument, &[])?;
    refused(x.slice(..=usize::MAX), InvalidArgument, &[])?;
    refused(
        x.slice((Bound::Excluded(usize::MAX), Bound::Unbounded)),
        InvalidArgument,
        &[],
    )?;
    refused(x.slice(1..3)?.slice(..3), InvalidArgument, &[])?;
    refused(x.slice_mut(..)?.split_at(5), InvalidArgument, &[])?;
    same(&fetch(&stream, x.slice(1..)?.slice(1..=1)?)?, &[2])
}

fn overlapping_mutable_slices_are_refused(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let mut x = stream.upload(&[1u8, 2, 3, 4])?;
    refused(
        x.disjoint_mut([0..1, 2..4, 1..3]),
        InvalidArgument,
        &["2..4", "1..3"],
    )?;
    refused(x.disjoint_mut([0..1, 2..5]), InvalidArgument, &[])?;
    let [right, _, left] = x.disjoint_mut([2..4, 1..1, 0..2])?;
    stream.copy(right, left)?;
    same(&fetch(&stream, &x)?, &[3, 4, 3, 4])
}

fn a_cast_to_partial_or_misaligned_elements_is_refused(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let x = stream.upload(&[1u8; 12])?;
    refused(x.slice(..6)?.cast::<u32>(), InvalidArgument, &[])?;
    refused(x.slice(2..6)?.cast::<u32>(), InvalidArgument, &[])?;
    refused(x.slice(..0)?.cast::<()>(), InvalidArgument, &[])?;
    same(
        &fetch(&stream, x.slice(4..)?.cast::<u32>()?)?,
        &[0x0101_0101; 2],
    )
}

fn lengths_that_differ_are_refused(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let (x, mut y) = (stream.upload(&[1u8; 3])?, stream.upload(&[2u8; 4])?);
    refused(stream.copy(&x, &mut y), InvalidArgument, &["3", "4"])?;
    refused(stream.copy(&x, y.slice_mut(..0)?), InvalidArgument, &[])?;
    refused(stream.write(&[1; 5], &mut y), InvalidArgument, &["5", "4"])?;
    refused(stream.read(&y, &mut [0; 3]), InvalidArgument, &["4", "3"])?;
    same(&fetch(&stream, &y)?, &[2; 4])
}

fn sizes_that_cannot_exist_are_refused(lab: &Lab) -> Check {
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(256))]
    struct Aligned([u8; 256]);
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(512))]
    struct Overaligned([u8; 512]);

    let stream = lab.stream()?;
    refused(stream.empty::<()>(1), InvalidArgument, &[])?;
    refused(stream.upload(&[(); 3]), InvalidArgument, &[])?;
    refused(
        stream.zeros::<u32>(usize::MAX / 4 + 1),
        InvalidArgument,
        &["overflow"],
    )?;
    refused(
        stream.empty::<u8>(usize::MAX),
        InvalidArgument,
        &["overflow"],
    )?;
    refused(
        lab.device().pinned::<u64>(usize::MAX / 8),
        InvalidArgument,
        &[],
    )?;
    refused(
        lab.device().pinned::<Overaligned>(1),
        InvalidArgument,
        &["alignment"],
    )?;
    equal(lab.tap().count(Call::Allocate), 0)?;
    same(&lab.device().pinned::<Aligned>(2)?.read()?[1].0, &[0; 256])
}

fn only_copy_crosses_devices(lab: &Lab<2>) -> Check {
    let [here, there] = lab.stream_on_each(Waits::Inferred)?;
    let (mut far, mut other) = (there.upload(&[1u8])?.named("far"), there.upload(&[2u8])?);
    let names = lab.devices.each_ref().map(ToString::to_string);
    refused(
        here.fill(&mut far, 0),
        WrongDevice,
        &["\"far\"", &names[0], &names[1]],
    )?;
    refused(here.write(&[0], &mut far), WrongDevice, &[])?;
    refused(here.download(&far), WrongDevice, &[])?;
    refused(here.read(&far, &mut [0]), WrongDevice, &[])?;
    refused(here.copy(&far, &mut other), WrongDevice, &[])?;
    refused(
        here.copy(&far, &mut lab.device().pinned(1)?),
        WrongDevice,
        &[],
    )?;
    let mut near = here.empty(1)?;
    here.copy(&far, &mut near)?;
    same(&fetch(&here, &near)?, &[1])
}

fn two_instances_of_a_backend_share_nothing(subject: &Subject) -> Check {
    let [ours, theirs] = Lab::<1>::both(subject)?;
    let (stream, foreign) = (ours.stream()?, theirs.stream()?);
    let (mut x, mut y) = (stream.zeros::<u8>(1)?, foreign.zeros::<u8>(1)?);
    let mut pinned = theirs.device().pinned::<u8>(1)?;
    ensure!(
        ours.device() != theirs.device(),
        "devices of two instances are equal"
    );
    refused(stream.wait(&foreign.record()?), WrongDevice, &[])?;
    refused(stream.copy(&y, &mut x), WrongDevice, &[])?;
    refused(stream.copy(&x, &mut pinned), WrongDevice, &[])?;
    refused(stream.fill(&mut y, 1), WrongDevice, &[])?;
    refused(
        stream.host_fn_with(&mut pinned, |_| Ok(())),
        WrongDevice,
        &[],
    )
    .map(drop)
}
