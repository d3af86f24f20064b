//! Every way in which a profile leaves the process.

mod lanes;
mod page;
mod trace;

use std::io::{self, Write};
use std::path::Path;
use std::slice;

use gpu_core::{Error, ErrorKind, Result};

use crate::options::Destination;
use crate::{Job, Options, Profile, file};

impl Profile {
    /// Writes each output that `options` names. A file appears whole or not at all.
    ///
    /// In a job of several ranks, a file name with no `%r` gets the rank, so that
    /// `run.json` becomes `run.rank0.json`.
    ///
    /// # Errors
    ///
    /// The first output that could not be written, after all have been tried.
    pub fn write(&self, options: &Options) -> Result<()> {
        let named = |path: &Path| file::name_for(path, &self.run.process);
        let alone = slice::from_ref(self);
        let report = options.report.as_ref().map(|report| match report {
            Destination::Stderr => self.print(io::stderr()),
            Destination::Stdout => self.print(io::stdout()),
            Destination::File(path) => file::write(&named(path), |out| write!(out, "{self:#}")),
        });
        let json = (options.json.as_ref()).map(|path| self.save(named(path)));
        let trace = (options.trace.as_ref())
            .map(|path| file::write(&named(path), |out| trace::write(alone, out)));
        let html = (options.html.as_ref())
            .map(|path| file::write(&named(path), |out| page::write(alone, out)));
        [report, json, trace, html].into_iter().flatten().collect()
    }

    /// One write, so that the reports of ranks that share a terminal do not interleave.
    fn print(&self, mut out: impl Write) -> Result<()> {
        out.write_all(format!("\n{self}").as_bytes())
            .and_then(|()| out.flush())
            .map_err(|error| Error::caused_by(ErrorKind::Other, "cannot print the profile", error))
    }
}

impl Job {
    /// Writes the timelines of all the ranks as one trace, which <https://ui.perfetto.dev> opens.
    ///
    /// # Errors
    ///
    /// If the file cannot be written. One that was there is then left as it was.
    pub fn save_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        file::write(path.as_ref(), |out| trace::write(self.profiles(), out))
    }

    /// Writes one web page with each rank's tree, timeline and roofline plot. It loads nothing.
    ///
    /// # Errors
    ///
    /// If the file cannot be written. One that was there is then left as it was.
    pub fn save_html(&self, path: impl AsRef<Path>) -> Result<()> {
        file::write(path.as_ref(), |out| page::write(self.profiles(), out))
    }
}
