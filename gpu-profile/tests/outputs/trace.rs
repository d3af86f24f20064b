//! The trace, as read by the engine behind the Performance panel of Chromium's DevTools.

use gpu_profile::{Job, Profile};
use serde_json::{Value, json};

use crate::browser::Tab;
use crate::sample::{HOSTILE, HOSTILE_SHOWN, VERSION_1, job, named, rank, step};

pub fn tests() -> Vec<libtest_mimic::Trial> {
    crate::tests![
        a_viewer_finds_each_track_slice_and_arrow,
        the_ranks_of_a_job_share_one_clock,
        slices_that_overlap_without_nesting_get_a_track_each,
        a_viewer_shows_a_name_as_text,
        a_viewer_finds_every_slice_of_a_real_run,
    ]
}

const ENGINE: &str = "devtools://devtools/bundled/models/trace/trace.js";

/// Gives what the engine makes of a trace, with times in milliseconds.
const READ: &str = "async (text) => {
    const { TraceModel, Handlers } = await import(location.href);
    const model = TraceModel.Model.createWithAllHandlers();
    await model.parse(JSON.parse(text).traceEvents);
    const { data } = model.parsedTrace();
    const ms = (microseconds) => Math.round(microseconds * 1000) / 1e6;
    let slices = 0;
    const tree = ({ entry, children }) => (slices += entry.name !== 'wakes',
        [entry.name, ms(entry.ts), ms(entry.ts + entry.dur), ...children.map(tree)]);
    const tracks = Handlers.Threads.threadsInTrace(data).filter(({ entries }) => entries.length)
        .sort((a, b) => a.tid - b.tid)
        .map(({ pid, name, tree: { roots } }) =>
            [data.Meta.processNames.get(pid).args.name, name, ...[...roots].map(tree)]);
    const arrows = data.Flows.flows.map((ends) => ends.sort((a, b) => a.ts - b.ts).map(({ name }) => name));
    return { tracks, slices, arrows: arrows.sort() };
}";

fn read(job: &Job) -> Value {
    let mut tab = Tab::new();
    let path = tab.path("trace.json");
    job.save_trace(&path).unwrap();
    let text = Value::from(std::fs::read_to_string(path).unwrap());
    if tab.eval("location.href") != ENGINE {
        tab.go(ENGINE);
    }
    tab.eval(&format!("({READ})({text})"))
}

fn a_viewer_finds_each_track_slice_and_arrow() {
    let read = read(&job(&[step()]));
    let tracks = json!([
        [
            "solver on node7",
            "main",
            [
                "step",
                1,
                11,
                ["update", 2, 3],
                ["multiply", 3, 5],
                ["sync", 5, 11, ["wakes", 10.999999, 10.999999]]
            ]
        ],
        ["cuda:0 Card", "copies", ["upload", 2, 5]],
        [
            "cuda:0 Card",
            "compute",
            ["saxpy", 5, 6],
            ["product", 6, 10]
        ],
    ]);
    assert_eq!(read["tracks"], tracks);
    assert_eq!(
        read["arrows"],
        json!([["product", "wakes"], ["upload", "saxpy"]])
    );
}

fn the_ranks_of_a_job_share_one_clock() {
    // Rank 2 began 2 ms after rank 0.
    let read = read(&job(&[rank(2, 4), rank(0, 4)]));
    assert_eq!(
        read["tracks"][1],
        json!(["rank 0 cuda:0 Card", "copies", ["upload", 2, 5]])
    );
    assert_eq!(
        read["tracks"][4],
        json!(["rank 2 cuda:0 Card", "copies", ["upload", 4, 7]])
    );
}

fn slices_that_overlap_without_nesting_get_a_track_each() {
    let mut saved = step();
    saved["timeline"]["slices"][1]["duration_ns"] = 2_000_000.into();
    let read = read(&job(&[saved]));
    assert_eq!(
        read["tracks"][2],
        json!(["cuda:0 Card", "compute", ["saxpy", 5, 7]])
    );
    assert_eq!(
        read["tracks"][3],
        json!(["cuda:0 Card", "compute (2)", ["product", 6, 10]])
    );
}

fn a_viewer_shows_a_name_as_text() {
    let read = read(&job(&[named(HOSTILE)]));
    assert_eq!(read["tracks"][1][2], json!([HOSTILE_SHOWN, 2, 5]));
}

fn a_viewer_finds_every_slice_of_a_real_run() {
    let saved: Value = serde_json::from_str(VERSION_1).unwrap();
    let read = read(&Profile::from_json(VERSION_1).unwrap().into());
    assert_eq!(
        read["slices"],
        saved["timeline"]["slices"].as_array().unwrap().len()
    );
}
