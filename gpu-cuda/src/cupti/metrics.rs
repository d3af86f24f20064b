//! Which of a chip's metrics make up FLOPs and bytes.

use std::time::Duration;

use gpu_core::backend::{Counters, KernelCode, NativeSource, WgslFeature};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Figure {
    Nanoseconds,
    /// So many FLOPs for each instruction.
    F16(u64),
    F32(u64),
    F64(u64),
    Tensor,
    Read,
    Written,
}

/// What the metric of this base name adds to, if anything. Chips differ in which ones they have.
pub(super) fn figure(metric: &str) -> Option<Figure> {
    if let Some(operation) = metric.strip_prefix("smsp__sass_thread_inst_executed_op_") {
        // The 16-bit instructions, and those that end in 2, work on pairs.
        return Some(match operation.strip_suffix("_pred_on")? {
            "hadd" | "hmul" => Figure::F16(2),
            "hfma" => Figure::F16(4),
            "fadd" | "fmul" => Figure::F32(1),
            "ffma" | "fadd2" | "fmul2" => Figure::F32(2),
            "ffma2" => Figure::F32(4),
            "dadd" | "dmul" => Figure::F64(1),
            "dfma" => Figure::F64(2),
            _ => return None,
        });
    }
    if let Some(types) = metric.strip_prefix("sm__ops_path_tensor_src_") {
        // The others count integers, or a part of these again.
        let is_type =
            |word: &str| word == "dst" || ["fp", "bf", "tf"].iter().any(|it| word.starts_with(it));
        return types.split('_').all(is_type).then_some(Figure::Tensor);
    }
    match metric {
        "gpu__time_duration" => Some(Figure::Nanoseconds),
        "dram__bytes_read" | "dram__bytes_op_read" => Some(Figure::Read),
        "dram__bytes_write" | "dram__bytes_op_write" => Some(Figure::Written),
        _ => None,
    }
}

pub(super) fn sum(values: impl IntoIterator<Item = (Figure, f64)>) -> Counters {
    let mut counters = Counters::default();
    for (figure, value) in values {
        let value = value.round() as u64;
        let (sum, weight) = match figure {
            Figure::Nanoseconds => {
                counters.time = Duration::from_nanos(value);
                continue;
            }
            Figure::F16(weight) => (&mut counters.f16_flops, weight),
            Figure::F32(weight) => (&mut counters.f32_flops, weight),
            Figure::F64(weight) => (&mut counters.f64_flops, weight),
            Figure::Tensor => (&mut counters.tensor_flops, 1),
            Figure::Read => (&mut counters.read_bytes, 1),
            Figure::Written => (&mut counters.written_bytes, 1),
        };
        *sum = sum.saturating_add(value.saturating_mul(weight));
    }
    counters
}

/// NVIDIA's compiler also loads constants with 16-bit multiply-adds, which the counters cannot tell
/// from arithmetic. Where the source has no 16-bit type, they can only be that.
pub(super) fn may_use_f16(code: &KernelCode) -> bool {
    match (&code.native, &code.wgsl) {
        (Some(native), _) => match &native.source {
            NativeSource::Cuda(text) | NativeSource::Ptx(text) => {
                let mut texts = native.options.iter().map(|it| &**it).chain([&**text]);
                let signs = ["half", "f16", "fp16", "bfloat", "include"];
                texts.any(|text| signs.iter().any(|sign| text.contains(sign)))
            }
            _ => true,
        },
        (None, Some(program)) => program.features().contains(&WgslFeature::F16),
        (None, None) => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operation_is_counted_once_with_its_weight() {
        let metrics = [
            ("gpu__time_duration", 1500.0),
            ("smsp__sass_thread_inst_executed_op_ffma_pred_on", 10.0),
            ("smsp__sass_thread_inst_executed_op_fadd_pred_on", 1.0),
            ("smsp__sass_thread_inst_executed_op_fp32_pred_on", 11.0),
            ("smsp__sass_thread_inst_executed_op_hfma_pred_on", 2.0),
            ("smsp__sass_thread_inst_executed_op_dmul_pred_on", 3.0),
            ("sm__ops_path_tensor_src_bf16_dst_fp32", 64.0),
            ("sm__ops_path_tensor_src_bf16_dst_fp32_sparsity_off", 64.0),
            ("sm__ops_path_tensor_src_bf16_dst_fp32_realtime", 64.0),
            ("sm__ops_path_tensor_src_int8", 7.0),
            ("dram__bytes", 96.0),
            ("dram__bytes_read", 64.0),
            ("dram__bytes_op_write", 32.0),
        ];
        let it = sum(metrics
            .into_iter()
            .filter_map(|(name, value)| Some((figure(name)?, value))));
        assert_eq!(
            [it.f16_flops, it.f32_flops, it.f64_flops, it.tensor_flops],
            [8, 21, 3, 64]
        );
        assert_eq!(
            (it.read_bytes, it.written_bytes, it.time.as_nanos()),
            (64, 32, 1500)
        );
    }
}
