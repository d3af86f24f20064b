//! Saved profiles: the file here, its `layout`, and how each `field` is written.

mod field;
mod layout;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use gpu_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::Profile;
use crate::model::Run;
use crate::{file, plain};
use field::Borrowed;
pub(crate) use field::Saved;

const FORMAT: &str = "gpulane-profile";
/// Changes only when an older reader would misread a file. New fields and kinds do not change it:
/// readers skip those that they do not know. Every earlier version must still be read.
const VERSION: u64 = 1;
const MAX_BYTES: u64 = 512 << 20;

#[derive(Serialize)]
struct Contents<'a> {
    format: &'a str,
    version: u64,
    #[serde(flatten)]
    run: Borrowed<'a, Run>,
}

/// What every version has. It is read first, since the rest of a newer one may be anything.
#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Header {
    format: Option<String>,
    version: Option<u64>,
    #[serde(rename = "traceEvents")]
    trace_events: Option<serde::de::IgnoredAny>,
}

impl Profile {
    /// Reads a profile that this or any earlier release saved.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the file cannot be read, is no profile or is damaged. `Unsupported` if
    /// its format is newer than this release knows, or it is larger than 512 MiB.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        read(path)
            .and_then(|json| Self::from_json(&json))
            .map_err(|error| {
                Error::caused_by(error.kind(), format_args!("cannot open {path:?}"), error)
            })
    }

    /// Reads the text of a saved profile.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open).
    pub fn from_json(json: &str) -> Result<Self> {
        check_size(json.len() as u64)?;
        let json = json.trim_start_matches('\u{feff}');
        let header: Header = serde_json::from_str(json).map_err(unreadable)?;
        if header.format.as_deref() != Some(FORMAT) {
            let what = match header.trace_events {
                Some(_) => "a trace, which is for Perfetto",
                None => "not a profile of gpulane",
            };
            return Err(invalid(format_args!(
                "it is {what}; save a profile with GPULANE_PROFILE=json=FILE"
            )));
        }
        match header.version {
            Some(VERSION) => {}
            None | Some(0) => return Err(invalid("it is damaged: it has no format version")),
            Some(newer) => {
                return Err(Error::new(
                    ErrorKind::Unsupported,
                    format_args!(
                        "it has format version {newer}, and this gpulane reads up to {VERSION}; \
                         use a newer gpulane"
                    ),
                ));
            }
        }
        let Saved::<Run>(run) = serde_json::from_str(json).map_err(unreadable)?;
        run.check()
            .map_err(|flaw| invalid(format_args!("it is damaged: {flaw}")))?;
        Ok(Self::new(run))
    }

    /// Saves the whole profile as JSON, under exactly this name.
    ///
    /// # Errors
    ///
    /// If the file cannot be written. One that was there is then left as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        file::write(path.as_ref(), |out| self.write_json(out))
    }

    /// The text that [`save`](Self::save) writes.
    pub fn to_json(&self) -> String {
        let mut json = Vec::new();
        self.write_json(&mut json)
            .expect("plain data can be written to memory");
        String::from_utf8(json).expect("JSON is UTF-8")
    }

    fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let contents = Contents {
            format: FORMAT,
            version: VERSION,
            run: Borrowed(&self.run),
        };
        plain::json(out, &contents)?;
        writeln!(out)
    }
}

fn read(path: &Path) -> Result<String> {
    let file = File::open(path).map_err(invalid)?;
    check_size(file.metadata().map_err(invalid)?.len())?;
    // A pipe has no size to check beforehand.
    let mut bytes = Vec::new();
    (file.take(MAX_BYTES + 1).read_to_end(&mut bytes)).map_err(invalid)?;
    check_size(bytes.len() as u64)?;
    String::from_utf8(bytes)
        .map_err(|error| invalid(format_args!("it is not text in UTF-8 ({error})")))
}

fn check_size(bytes: u64) -> Result<()> {
    if bytes <= MAX_BYTES {
        return Ok(());
    }
    let message = format!(
        "it is larger than {} MiB, the limit for a profile",
        MAX_BYTES >> 20
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}

fn unreadable(error: serde_json::Error) -> Error {
    let (line, column) = (error.line(), error.column());
    if error.is_eof() {
        return invalid(format_args!(
            "it is empty or cut short, at line {line} column {column}"
        ));
    }
    // The message may quote the file, at any length.
    let message = error.to_string();
    let what = message
        .rsplit_once(" at line ")
        .map_or(&*message, |it| it.0);
    invalid(format_args!(
        "it is damaged, or no profile: {} at line {line} column {column}",
        plain::line(what, 160)
    ))
}

fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}
