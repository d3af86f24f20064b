//! Names stay plain text. The page's and the trace's tests check the same in their readers.

use gpu_profile::{Comparison, Job, Metric, Profile};
use serde_json::Value;

use crate::sample::{HOSTILE, HOSTILE_SHOWN, job, named, open, step};

pub fn tests() -> Vec<libtest_mimic::Trial> {
    crate::tests![
        no_output_lets_a_name_act_on_a_terminal,
        a_saved_name_comes_back_exactly,
        an_endless_name_makes_no_endless_line,
        a_device_with_an_endless_id_hides_no_kernel,
    ]
}

/// Every text that the crate makes of a profile, and of two like it.
pub fn outputs(saved: &Value) -> Vec<String> {
    let (profile, folder) = (open(saved), tempfile::tempdir().unwrap());
    let one = Job::from(profile.clone());
    let mut texts = vec![
        profile.to_string(),
        format!("{profile:#}"),
        profile.to_json(),
    ];
    let mut unranked = saved.clone();
    unranked["process"]["rank"] = Value::Null;
    let two = job(&[unranked.clone(), unranked]);
    texts.push(format!("{two:#}"));
    texts.push(format!(
        "{:#}",
        Comparison::new(&one, &two, Metric::HostTime).unwrap()
    ));
    let path = folder.path().join("output");
    for save in [Job::save_trace, Job::save_html] {
        save(&two, &path).unwrap();
        texts.push(std::fs::read_to_string(&path).unwrap());
    }
    texts
}

fn no_output_lets_a_name_act_on_a_terminal() {
    let (hostile, harmless) = (outputs(&named(HOSTILE)), outputs(&named("name")));
    for (hostile, harmless) in hostile.iter().zip(&harmless) {
        let is_active = |c: char| (c.is_control() && c != '\n') || "\u{202e}\u{2028}".contains(c);
        assert_eq!(hostile.chars().find(|&c| is_active(c)), None, "{hostile}");
        assert_eq!(hostile.lines().count(), harmless.lines().count());
        assert!(hostile.contains("onerror"));
    }
    assert!(hostile[1].contains(HOSTILE_SHOWN));
}

fn a_saved_name_comes_back_exactly() {
    let again = Profile::from_json(&open(&named(HOSTILE)).to_json()).unwrap();
    assert_eq!(again.range(&[HOSTILE]).unwrap().name, HOSTILE);
}

fn an_endless_name_makes_no_endless_line() {
    let report = open(&named(&"long".repeat(10_000))).to_string();
    let mut lines = report.lines().filter(|line| !line.starts_with("note"));
    assert!(lines.all(|line| line.chars().count() < 200), "{report}");
}

/// Each kernel's row has the id, so a whole one would also take memory for each.
fn a_device_with_an_endless_id_hides_no_kernel() {
    let mut saved = step();
    saved["devices"] = serde_json::json!([{ "id": "long".repeat(10_000) }, {}]);
    let report = open(&saved).to_string();
    assert!(report.contains("… saxpy"), "{report}");
}
