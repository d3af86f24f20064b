//! Tensors that come and go through DLPack.

mod producer;

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use gpu_core::dlpack::Tensor;
use gpu_core::{
    Buffer, Capability, Error, ErrorKind, NumberType, Result, Stream, Waits, bf16, f16,
};

use super::foreign::{drop_in_a_turn, stays_unset};
use crate::check::{Check, Stop, equal, refused, same};
use crate::host::Signal;
use crate::lab::{Lab, fetch};
use producer::{DlTensor, Legacy, Producer, Versioned, device_of};

cases! {
    O3: an_export_is_ordered_like_any_use,
        a_read_only_export_conflicts_only_with_writes;
    M1: an_imported_tensor_is_deleted_once_and_after_its_work,
        exported_memory_is_reused_only_after_the_consumers_work,
        a_deleter_that_is_called_during_a_capture_frees_the_buffer_after_the_consumers_work,
        a_deleter_frees_the_buffer_of_a_stream_that_has_failed,
        a_deleter_does_not_wait_for_the_turn_that_its_own_thread_has;
    M3: tensors_of_any_contiguous_shape_are_imported,
        an_export_describes_the_buffer_in_both_forms,
        a_tensor_comes_back_with_no_copy;
    M4: bad_tensors_are_refused_and_deleted,
        a_read_only_tensor_is_never_handed_on_as_writable,
        bad_exports_are_refused;
}

fn import(stream: &Stream, tensor: Result<Tensor>) -> Result<Buffer<u32>> {
    // SAFETY: each case's tensor keeps its memory, is ready on `stream` and has no other user.
    Ok(unsafe { stream.import(tensor?) }?)
}

fn address_of(stream: &Stream, buffer: &Buffer<u32>) -> Result<*mut c_void> {
    // SAFETY: the closure queues nothing.
    unsafe { stream.external((buffer,), |raw| raw.pointer(0)) }
}

fn an_imported_tensor_is_deleted_once_and_after_its_work(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let [a, b] = lab.streams(Waits::Inferred)?;
    for legacy in [false, true] {
        let producer = Producer::new(lab)?;
        let tensor = if legacy {
            producer.legacy()?
        } else {
            producer.versioned(|_| {})?
        };
        equal(tensor.shape(), &[2, 3])?;
        equal(tensor.number_type(), Some(NumberType::U32))?;
        let (x, hold) = (import(&a, Ok(tensor))?, b.hold()?);
        let pending = b.download(&x)?;
        drop(x);
        stays_unset(lab, &producer.deleted)?;
        drop(hold);
        producer.deleted.wait(&lab.host, "the deleter")?;
        same(&pending.wait()?, &[1, 2, 3, 4, 5, 6])?;
    }
    Ok(())
}

fn tensors_of_any_contiguous_shape_are_imported(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let (stream, producer) = (lab.stream()?, Producer::new(lab)?);
    let shapes: [(&[i64], &[i64], &[u32]); 5] = [
        (&[], &[], &[1]),
        (&[2, 2], &[2, 1], &[1, 2, 3, 4]),
        (&[1, 3, 1], &[-7, 1, 0], &[1, 2, 3]),
        (&[0], &[1], &[]),
        (&[5, 0, 2], &[9, 9, 9], &[]),
    ];
    for (shape, strides, values) in shapes {
        let tensor = producer.versioned(|managed| {
            managed.tensor.reshape(shape, strides);
            if values.is_empty() {
                managed.tensor.data = null_mut();
            }
        });
        same(&fetch(&stream, &import(&stream, tensor)?)?, values)?;
    }
    // A producer need not have a deleter.
    let mut unowned = Legacy {
        tensor: producer.tensor,
        context: null_mut(),
        deleter: None,
    };
    // SAFETY: the structure and the producer's memory outlive the buffer and its work.
    let tensor = unsafe { Tensor::from_raw_legacy(NonNull::from(&mut unowned).cast()) };
    same(
        &fetch(&stream, &import(&stream, tensor)?)?,
        &[1, 2, 3, 4, 5, 6],
    )
}

fn bad_tensors_are_refused_and_deleted(lab: &Lab) -> Check {
    use ErrorKind::{InvalidArgument, Unsupported, WrongDevice};
    type Flaw = (fn(&mut Versioned), ErrorKind, &'static str);
    let of_any_device: [Flaw; 6] = [
        (|it| it.version = [2, 0], Unsupported, "2.0"),
        (|it| it.tensor.ndim = -1, InvalidArgument, "-1 axes"),
        (|it| it.tensor.ndim = i32::MAX, Unsupported, "limit of 64"),
        (
            |it| it.tensor.shape = null_mut(),
            InvalidArgument,
            "no shape",
        ),
        (
            |it| it.tensor.reshape(&[2, -3], &[3, 1]),
            InvalidArgument,
            "[2, -3]",
        ),
        (
            |it| it.tensor.reshape(&[1 << 40, 1 << 40], &[1, 1]),
            InvalidArgument,
            "overflows",
        ),
    ];
    let of_one_that_adopts: [Flaw; 14] = [
        (|it| it.flags = 1, InvalidArgument, "import_read_only"),
        (|it| it.tensor.device = [1, 0], WrongDevice, "on the host"),
        (|it| it.tensor.device[1] += 1, WrongDevice, "help"),
        (
            |it| it.tensor.code_and_bits = [2, 32],
            InvalidArgument,
            "`f32`, not `u32`",
        ),
        (
            |it| it.tensor.code_and_bits = [6, 8],
            InvalidArgument,
            "type 6",
        ),
        (|it| it.tensor.lanes = 4, InvalidArgument, "4 lanes"),
        (
            |it| it.tensor.reshape(&[2, 3], &[1, 2]),
            InvalidArgument,
            "not contiguous",
        ),
        (
            |it| it.tensor.reshape(&[2], &[0]),
            InvalidArgument,
            "not contiguous",
        ),
        (
            |it| it.tensor.reshape(&[2], &[-1]),
            InvalidArgument,
            "not contiguous",
        ),
        (
            |it| it.tensor.reshape(&[1 << 48], &[1]),
            InvalidArgument,
            "not device memory",
        ),
        (
            |it| it.tensor.reshape(&[1 << 62], &[1]),
            InvalidArgument,
            "overflows",
        ),
        (
            |it| it.tensor.data = null_mut(),
            InvalidArgument,
            "not device memory",
        ),
        (|it| it.tensor.byte_offset = 2, InvalidArgument, "aligned"),
        (
            |it| it.tensor.byte_offset = u64::MAX,
            InvalidArgument,
            "overflows",
        ),
    ];
    let elsewhere: [Flaw; 1] = [(|_| {}, Unsupported, "tensors")];
    let adopts = lab.device().supports(Capability::Adoption);
    let more = if adopts {
        &of_one_that_adopts[..]
    } else {
        &elsewhere
    };
    let (stream, mut producer) = (lab.stream()?, Producer::new(lab)?);
    for &(flaw, kind, word) in of_any_device.iter().chain(more) {
        producer.deleted = Signal::default();
        refused(import(&stream, producer.versioned(flaw)), kind, &[word])?;
        ensure!(producer.deleted.is_set(), "a tensor was leaked: {word}");
    }
    Ok(stream.sync()?)
}

fn a_read_only_tensor_is_never_handed_on_as_writable(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let (stream, producer) = (lab.stream()?, Producer::new(lab)?);
    let read_only = || producer.versioned(|managed| managed.flags = 1);
    refused(
        read_only()?.into_raw_legacy(),
        ErrorKind::Unsupported,
        &["read-only"],
    )?;
    ensure!(producer.deleted.is_set(), "the tensor was leaked");
    // SAFETY: the structure has just been made, and the producer's memory is ready.
    let x = unsafe {
        let passed_on = Tensor::from_raw(read_only()?.into_raw())?;
        ensure!(passed_on.is_read_only(), "the flag was lost");
        stream.import_read_only::<u32>(passed_on)?
    };
    same(&fetch(&stream, &x)?, &[1, 2, 3, 4, 5, 6])
}

fn an_export_describes_the_buffer_in_both_forms(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let stream = lab.stream()?;
    let check = |tensor: &DlTensor, address| {
        equal((tensor.data, tensor.byte_offset), (address, 0))?;
        equal(tensor.device, device_of(lab))?;
        equal(
            (tensor.ndim, tensor.code_and_bits, tensor.lanes),
            (3, [1, 32], 1),
        )?;
        // SAFETY: both lists have three entries until the deleter is called.
        let lists = unsafe { [tensor.shape, tensor.strides].map(|list| *list.cast::<[i64; 3]>()) };
        equal(lists, [[2, 1, 3], [3, 3, 1]])
    };
    for legacy in [false, true] {
        let x = stream.zeros::<u32>(8)?.into_part(2..)?;
        let address = address_of(&stream, &x)?;
        let tensor = stream.export(x, &[2, 1, 3])?;
        equal(lab.device().live_buffers().len(), 1)?;
        let no_deleter = || Stop::failed("the tensor has no deleter");
        // SAFETY: the structures have just been made, and each is deleted once.
        unsafe {
            if legacy {
                let managed = tensor.into_raw_legacy()?.cast::<Legacy>().as_ptr();
                check(&(*managed).tensor, address)?;
                (*managed).deleter.ok_or_else(no_deleter)?(managed);
            } else {
                let managed = tensor.into_raw().cast::<Versioned>().as_ptr();
                equal(((*managed).version[0], (*managed).flags), (1, 0))?;
                check(&(*managed).tensor, address)?;
                (*managed).deleter.ok_or_else(no_deleter)?(managed);
            }
        }
        equal(lab.device().live_buffers().len(), 0)?;
    }
    for (tensor, code_and_bits) in [
        (stream.export(stream.empty::<i8>(0)?, &[0])?, [0, 8]),
        (stream.export(stream.empty::<f16>(0)?, &[0])?, [2, 16]),
        (stream.export(stream.empty::<bf16>(0)?, &[0])?, [4, 16]),
        (stream.export(stream.empty::<f64>(0)?, &[0])?, [2, 64]),
    ] {
        let managed = tensor.into_raw();
        // SAFETY: as above.
        let (tensor, _owner) = unsafe {
            (
                managed.cast::<Versioned>().as_ref().tensor,
                Tensor::from_raw(managed)?,
            )
        };
        equal(
            (tensor.data, tensor.code_and_bits),
            (null_mut(), code_and_bits),
        )?;
    }
    Ok(())
}

fn a_tensor_comes_back_with_no_copy(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let [a, b] = lab.streams(Waits::Inferred)?;
    let mut x = a.empty::<u32>(4)?;
    let address = address_of(&a, &x)?;
    lab.slow_fill(&a, &mut x, 7)?;
    // SAFETY: the structure has just been made.
    let mut back = import(&b, unsafe {
        Tensor::from_raw(b.export(x, &[4])?.into_raw())
    })?;
    equal(address_of(&b, &back)?, address)?;
    a.fill(back.slice_mut(..1)?, 8)?;
    same(&fetch(&b, &back)?, &[8, 7, 7, 7])?;
    lab.slow_fill(&a, &mut back, 9)?;
    drop(back);
    Ok(lab
        .host
        .poll(|| Ok(lab.device().live_buffers().is_empty()))?)
}

fn an_export_is_ordered_like_any_use(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let [a, b] = lab.streams(Waits::Explicit)?;
    refused(b.export(a.zeros::<u32>(4)?, &[4]), ErrorKind::Race, &[])?;
    let x = a.zeros::<u32>(4)?;
    b.wait(&a.record()?)?;
    equal(b.export(x, &[4])?.is_read_only(), false)
}

fn a_read_only_export_conflicts_only_with_writes(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let [a, b] = lab.streams(Waits::Explicit)?;
    let mut x = Arc::new(a.upload(&[1u32, 2])?);
    a.sync()?;
    let tensor = b.export_read_only(x.clone(), &[2])?;
    ensure!(tensor.is_read_only(), "the flag is not set");
    ensure!(
        Arc::get_mut(&mut x).is_none(),
        "it can be written under the consumer"
    );
    b.sync()?;
    drop(tensor);
    same(&fetch(&a, &*x)?, &[1, 2])?;
    let x = Arc::get_mut(&mut x).ok_or_else(|| Stop::failed("the deleter kept the buffer"))?;
    refused(a.fill(x, 0), ErrorKind::Race, &["DLPack consumer"]).map(drop)
}

fn exported_memory_is_reused_only_after_the_consumers_work(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let [ours, consumer] = lab.streams(Waits::Inferred)?;
    let x = ours.zeros::<u32>(64)?;
    let address = address_of(&ours, &x)?;
    let tensor = consumer.export(x, &[64])?;
    consumer.sync()?;
    // This stands for what the consumer has queued when it calls the deleter.
    let hold = consumer.hold()?;
    drop(tensor);
    let early = ours.empty(64)?;
    ensure!(
        address_of(&ours, &early)? != address,
        "it was reused under the consumer"
    );
    drop(hold);
    consumer.sync()?;
    equal(address_of(&ours, &ours.empty(64)?)?, address)
}

fn a_deleter_that_is_called_during_a_capture_frees_the_buffer_after_the_consumers_work(
    lab: &Lab,
) -> Check {
    lab.require(Capability::Adoption)?;
    let ([ours, consumer], pool) = (lab.streams(Waits::Explicit)?, lab.device().pool());
    let tensor = consumer.export(consumer.zeros::<u32>(64)?, &[64])?;
    consumer.sync()?;
    let hold = consumer.hold()?;
    ours.capture(|ours| {
        consumer.wait(&ours.record()?)?;
        drop(tensor);
        ours.wait(&consumer.record()?)
    })?;
    equal((pool.stats().buffers, pool.trim()), (0, 0))?;
    drop(hold);
    consumer.sync()?;
    equal(pool.trim(), 256)
}

fn a_deleter_frees_the_buffer_of_a_stream_that_has_failed(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let (consumer, pool) = (lab.stream()?, lab.device().pool());
    let tensor = consumer.export(consumer.zeros::<u32>(64)?, &[64])?;
    consumer.host_fn(|| Err(Error::other("planned")))?;
    refused(consumer.sync(), ErrorKind::Other, &["planned"])?;
    drop(tensor);
    equal(pool.stats().buffers, 0)?;
    Ok(lab.host.poll(|| Ok(pool.trim() == 256))?)
}

fn a_deleter_does_not_wait_for_the_turn_that_its_own_thread_has(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let (consumer, clock) = (lab.stream()?, &lab.host.scheduler);
    let tensor = consumer.export(consumer.zeros::<u32>(64)?, &[64])?;
    let gives_up = clock.now() + lab.host.patience;
    drop_in_a_turn(&consumer, tensor)?;
    ensure!(clock.now() < gives_up, "the deleter waited for itself");
    equal(lab.device().pool().stats().buffers, 0)
}

fn bad_exports_are_refused(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let export = |len, shape: &[usize]| -> Result<Tensor> {
        Ok(stream.export(stream.zeros::<u32>(len)?, shape)?)
    };
    if !lab.device().supports(Capability::Adoption) {
        return refused(export(1, &[1]), ErrorKind::Unsupported, &["tensors"]).map(drop);
    }
    refused(
        export(6, &[2, 2]),
        ErrorKind::InvalidArgument,
        &["[2, 2]", "6 elements"],
    )?;
    refused(
        export(0, &[usize::MAX, 0]),
        ErrorKind::InvalidArgument,
        &["overflows"],
    )?;
    refused(
        export(1, &[1; 65]),
        ErrorKind::Unsupported,
        &["limit of 64"],
    )
    .map(drop)
}
