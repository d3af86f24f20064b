//! Any bytes from a stranger while the ranks meet, and as the messages of another rank.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    gpu_net::fuzzing::rendezvous(bytes);
    // A fuzzer is slow to keep a frame's length right while it grows the frame.
    let len = u32::try_from(bytes.len()).unwrap_or(u32::MAX);
    gpu_net::fuzzing::rendezvous(&[&len.to_le_bytes(), bytes].concat());
    gpu_core::fuzzing::control_channel([bytes]);
    gpu_core::fuzzing::control_channel(bytes.split(|&byte| byte == b'\n'));
});
