//! Ranges and stream names for Nsight Systems, Nsight Compute and other NVTX tools.

use std::sync::LazyLock;

use gpu_core::Result;
use gpu_core::backend::setting;
use gpu_core::internal::{Starter, inventory};

use crate::context::RawStream;

inventory::submit! { Starter(attach) }

/// Whether a tool wants NVTX calls that this build can make.
static LISTENING: LazyLock<bool> = LazyLock::new(|| {
    let attached = setting("NVTX_INJECTION64_PATH").is_some();
    if attached && !cfg!(feature = "nvtx") {
        use std::io::Write;
        let hint = "gpulane: a profiler is attached but will see no ranges; build with gpulane's `nvtx` feature (it needs libclang)";
        let _ = writeln!(std::io::stderr(), "{hint}");
    }
    attached && cfg!(feature = "nvtx")
});

fn attach() -> Result<()> {
    if *LISTENING {
        #[cfg(feature = "nvtx")]
        LazyLock::force(&sink::SUBSCRIPTION);
    }
    Ok(())
}

#[cfg_attr(not(feature = "nvtx"), expect(unused_variables))]
pub(crate) fn name_stream(stream: RawStream, name: &str) {
    if *LISTENING {
        #[cfg(feature = "nvtx")]
        // SAFETY: the stream is alive.
        sink::with_c_string(name, |name| unsafe {
            nvtx::sys::name_custream_ascii(stream.raw.0.cast(), name)
        });
    }
}

#[cfg(feature = "nvtx")]
mod sink {
    use std::ffi::CStr;
    use std::sync::{Arc, LazyLock};

    use gpu_core::backend::{Range, RangeInfo, RangeSubscription, subscribe_to_ranges};
    use nvtx::sys;
    use smallvec::SmallVec;

    pub(super) static SUBSCRIPTION: LazyLock<RangeSubscription> =
        LazyLock::new(|| subscribe_to_ranges(Arc::new(Nvtx)));

    /// Uses the crate's plain calls, as its messages allocate and are cached for ever.
    struct Nvtx;

    /// Tools take these bytes as UTF-8. A zero would end the name early, so it becomes a space.
    pub(super) fn with_c_string<R>(text: &str, f: impl FnOnce(&CStr) -> R) -> R {
        let bytes: SmallVec<[u8; 128]> = text
            .bytes()
            .map(|byte| if byte == 0 { b' ' } else { byte })
            .chain([0])
            .collect();
        f(CStr::from_bytes_with_nul(&bytes).unwrap_or_default())
    }

    fn with_attributes<R>(range: &RangeInfo<'_>, f: impl FnOnce(&sys::EventAttributes) -> R) -> R {
        with_c_string(range.name, |name| {
            f(&sys::EventAttributes {
                version: sys::NVTX_VERSION.cast_unsigned(),
                size: sys::NVTX_EVENT_ATTRIBUTES_SIZE as u16,
                category: 0,
                colorType: range
                    .color
                    .map_or(sys::ColorType::NVTX_COLOR_UNKNOWN, |_| {
                        sys::ColorType::NVTX_COLOR_ARGB
                    })
                    .into(),
                color: 0xff00_0000 | range.color.unwrap_or(0),
                payloadType: range
                    .value
                    .map_or(sys::PayloadType::NVTX_PAYLOAD_UNKNOWN, |_| {
                        sys::PayloadType::NVTX_PAYLOAD_TYPE_INT64
                    })
                    .into(),
                reserved0: 0,
                payload: sys::PayloadValue {
                    llValue: range.value.unwrap_or(0),
                },
                messageType: sys::MessageType::NVTX_MESSAGE_TYPE_ASCII.into(),
                message: sys::MessageValue {
                    ascii: name.as_ptr(),
                },
            })
        })
    }

    // The depths that tools return are ignored: some always return an error, and the core counts.
    impl Range for Nvtx {
        fn push(&self, range: &RangeInfo<'_>) {
            let _ = with_attributes(range, sys::range_push_ex);
        }

        fn pop(&self) {
            let _ = sys::range_pop();
        }

        fn start(&self, range: &RangeInfo<'_>) -> u64 {
            with_attributes(range, sys::range_start_ex)
        }

        fn end(&self, token: u64) {
            sys::range_end(token);
        }
    }
}
