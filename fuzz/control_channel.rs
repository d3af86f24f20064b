//! Any bytes as a connection of the control channel.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    gpu_core::fuzzing::control_channel(bytes);
    // A fuzzer is slow to keep a frame's length right while it grows the frame.
    let len = u32::try_from(bytes.len()).unwrap_or(u32::MAX);
    gpu_core::fuzzing::control_channel(&[&len.to_le_bytes(), bytes].concat());
});
