//! The outcomes as JUnit XML, with one suite for each rule.

use std::fmt::Write;

use gpu_conformance::Outcome;

use super::Ran;

pub(super) fn render(device: &str, ran: &[Ran]) -> String {
    let device = escape(device);
    let mut xml = String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n");
    let _ = writeln!(xml, "<testsuites name=\"{device}\" {}>", totals(ran));
    for cases in ran.chunk_by(|a, b| a.case.rule() == b.case.rule()) {
        let rule = cases[0].case.rule();
        let _ = writeln!(
            xml,
            "  <testsuite name=\"{rule}: {}\" {}>",
            escape(rule.summary()),
            totals(cases)
        );
        for Ran {
            case,
            outcome,
            time,
        } in cases
        {
            let detail = match outcome {
                Outcome::Failed(why) => {
                    let first_line = why.lines().next().unwrap_or_default();
                    format!(
                        "<failure message=\"{}\">{}</failure>",
                        escape(first_line),
                        escape(why)
                    )
                }
                Outcome::Unsupported(why) => {
                    format!("<skipped message=\"unsupported: {}\"/>", escape(why))
                }
                Outcome::ExpectedFailure(why) => {
                    format!("<skipped message=\"expected failure: {}\"/>", escape(why))
                }
                _ => String::new(),
            };
            let (name, time) = (escape(&case.name()), time.as_secs_f64());
            let _ = writeln!(
                xml,
                "    <testcase classname=\"{device}.{rule}\" name=\"{name}\" time=\"{time:.3}\">{detail}</testcase>"
            );
        }
        xml.push_str("  </testsuite>\n");
    }
    xml + "</testsuites>\n"
}

fn totals(ran: &[Ran]) -> String {
    let count = |is: fn(&Outcome) -> bool| ran.iter().filter(|ran| is(&ran.outcome)).count();
    let failures = count(|outcome| matches!(outcome, Outcome::Failed(_)));
    let skipped = ran.len() - failures - count(|outcome| *outcome == Outcome::Passed);
    let time: f64 = ran.iter().map(|ran| ran.time.as_secs_f64()).sum();
    format!(
        "tests=\"{}\" failures=\"{failures}\" errors=\"0\" skipped=\"{skipped}\" time=\"{time:.3}\"",
        ran.len()
    )
}

/// Text that stays text, in an element or in an attribute.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for letter in text.chars() {
        match letter {
            '<' | '>' | '&' | '"' | '\n' | '\r' | '\t' => {
                escaped += &format!("&#{};", u32::from(letter))
            }
            // XML has no way at all to write these.
            '\0'..' ' | '\u{fffe}' | '\u{ffff}' => escaped.push(char::REPLACEMENT_CHARACTER),
            _ => escaped.push(letter),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drivers_text_stays_text() {
        let why = "</failure> \"a\" & ]]>\n\0\u{1b} 流";
        let ran = Ran {
            case: gpu_conformance::cases()[0],
            outcome: Outcome::Failed(why.into()),
            time: Default::default(),
        };
        let xml = render("<\"device\">", &[ran]);
        let document = roxmltree::Document::parse(&xml).unwrap();
        assert_eq!(
            document.root_element().attribute("name"),
            Some("<\"device\">")
        );
        let failure = document
            .descendants()
            .find(|node| node.has_tag_name("failure"))
            .unwrap();
        assert_eq!(
            failure.text(),
            Some(&*why.replace(['\0', '\u{1b}'], "\u{fffd}"))
        );
    }
}
