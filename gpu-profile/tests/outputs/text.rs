//! The text report, and the files that options name.

use gpu_profile::Profile;
use serde_json::json;

use crate::sample::{assert_rows, open, rank, rows, step};

pub fn tests() -> Vec<libtest_mimic::Trial> {
    crate::tests![
        the_report_gives_every_figure_and_keeps_sources_apart,
        a_long_report_keeps_its_heaviest_rows_with_their_parents,
        devices_with_different_peaks_give_a_range_no_share_of_peak,
        every_output_is_tried_even_if_one_fails,
    ]
}

fn the_report_gives_every_figure_and_keeps_sources_apart() {
    let expected = "\
Profile of solver on node7
cuda:0 Card, 10.0 TFLOP/s in f32, 1.00 TB/s, times from the driver's activity records

Time
Range         Calls     Host  Own host  Blocked   Device  Own device   Share  Launches  Value
(whole run)       1  12.0 ms   2.00 ms  6.00 ms  8.00 ms           -  100.0%         2      -
  step            1  10.0 ms   7.00 ms  6.00 ms  8.00 ms     3.00 ms  100.0%         2      -
    update        1  1.00 ms   1.00 ms        -  1.00 ms     1.00 ms   12.5%         1      7
    multiply      1  2.00 ms   2.00 ms        -  4.00 ms     4.00 ms   50.0%         1      -

Data and waits
Range        Uploaded  Peak memory  Inferred waits
(whole run)   60.0 MB      1.00 GB               1
  step        60.0 MB      1.00 GB               1

FLOPs and bytes, measured by hardware counters
Range         Launches       FLOPs    f32    f64   Bytes  FLOP/B       Compute  of peak  Bandwidth  of peak
(whole run)     1 of 2  20.0 GFLOP  75.0%  25.0%  400 MB    50.0  5.00 TFLOP/s    62.5%   100 GB/s    10.0%
  step          1 of 2  20.0 GFLOP  75.0%  25.0%  400 MB    50.0  5.00 TFLOP/s    62.5%   100 GB/s    10.0%
    multiply         1  20.0 GFLOP  75.0%  25.0%  400 MB    50.0  5.00 TFLOP/s    62.5%   100 GB/s    10.0%

FLOPs and bytes, declared by the program
Range        Launches      FLOPs   Bytes  FLOP/B      Compute  of f32 peak  Bandwidth  of peak
(whole run)    1 of 2  100 MFLOP  800 MB   0.125  100 GFLOP/s         1.0%   800 GB/s    80.0%
  step         1 of 2  100 MFLOP  800 MB   0.125  100 GFLOP/s         1.0%   800 GB/s    80.0%
    update          1  100 MFLOP  800 MB   0.125  100 GFLOP/s         1.0%   800 GB/s    80.0%

Time
Kernel   Launches   Device  Share     Mean  Shortest  Longest
product         1  4.00 ms  50.0%  4.00 ms   4.00 ms  4.00 ms
saxpy           1  1.00 ms  12.5%  1.00 ms   1.00 ms  1.00 ms

FLOPs and bytes, measured by hardware counters
Kernel   Launches       FLOPs    f32    f64   Bytes  FLOP/B       Compute  of peak  Bandwidth  of peak
product         1  20.0 GFLOP  75.0%  25.0%  400 MB    50.0  5.00 TFLOP/s    62.5%   100 GB/s    10.0%

FLOPs and bytes, declared by the program
Kernel  Launches      FLOPs   Bytes  FLOP/B      Compute  of f32 peak  Bandwidth  of peak
saxpy          1  100 MFLOP  800 MB   0.125  100 GFLOP/s         1.0%   800 GB/s    80.0%

note: the clocks were not locked
note: records missing from the timeline, which `timeline.limit=N` lengthens: 3
";
    let report = open(&step()).to_string();
    assert!(report == expected, "{report}");
}

fn a_long_report_keeps_its_heaviest_rows_with_their_parents() {
    let mut saved = step();
    let ranges = saved["ranges"].as_array_mut().unwrap();
    let range = |name: String, parent, host_ns| json!({ "name": name, "parent": parent, "calls": 1, "host_ns": host_ns });
    ranges.extend((0..500).map(|number| range(format!("small {number}"), 0, 100)));
    ranges.push(range("spawns".into(), 0, 1));
    ranges.push(range("worker".into(), 504, 5_000_000));
    let profile = open(&saved);

    let short = profile.to_string();
    assert_rows(
        &short,
        &[
            "  spawns 1 1 ns - - - - - - -",
            "    worker 1 5.00 ms 5.00 ms - - - - - -",
            "and 406 smaller, which `report=FILE` and `gpulane report --all` show",
        ],
    );
    assert!(!short.contains("small 499") && format!("{profile:#}").contains("small 499"));
}

fn devices_with_different_peaks_give_a_range_no_share_of_peak() {
    let mut saved = step();
    let other = json!({ "id": "cuda:1", "peaks": { "bytes_per_second": 2e12 } });
    saved["devices"].as_array_mut().unwrap().push(other);
    saved["kernels"][0]["device"] = 1.into();
    let rows = rows(&open(&saved).to_string());
    for row in [
        "    update 1 100 MFLOP 800 MB 0.125 100 GFLOP/s 800 GB/s",
        "cuda:1 saxpy 1 100 MFLOP 800 MB 0.125 100 GFLOP/s 800 GB/s 40.0%",
    ] {
        assert!(rows.iter().any(|found| found == row), "{rows:#?}");
    }
}

fn every_output_is_tried_even_if_one_fails() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    std::fs::write(path("file"), "").unwrap();
    let options = format!(
        "report={0}/run.txt,trace={0}/file/run.json,json={0}/new/run.json,html={0}/%h-%r.html",
        folder.path().display()
    );
    let profile = open(&rank(2, 4));
    let error = profile.write(&options.parse().unwrap()).unwrap_err();
    assert!(error.to_string().contains("run.rank2.json"), "{error}");

    let read = |name| std::fs::read_to_string(path(name)).unwrap();
    assert_eq!(read("run.rank2.txt"), profile.to_string());
    assert_eq!(Profile::open(path("new/run.rank2.json")).unwrap(), profile);
    assert!(read("node7-2.html").starts_with("<!doctype html>"));
}
