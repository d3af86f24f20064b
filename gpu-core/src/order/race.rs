//! The report of a race.

use std::fmt::Write;
use std::ops::Range;

use super::history::Record;
use super::{Request, State, Use};
use crate::backend::Access;
use crate::{Error, ErrorKind};

impl State {
    /// The error for `used`, which nothing orders after the access `earlier` to the bytes `common`.
    #[cold]
    pub(super) fn race(
        &self,
        request: &Request<'_>,
        used: &Use,
        earlier: &Record,
        how: Access,
        common: Range<usize>,
    ) -> Error {
        let block = &self.memory[used.block];
        let (first, second) = (&self[earlier.point.lane].name, &self[request.lane].name);
        let elements = common.start / block.element_size..common.end.div_ceil(block.element_size);
        let mut text = format!("race on {block}, elements {elements:?}\n");

        let rows = [
            (
                used.access,
                request.what,
                format!("{second:?}"),
                request.origin.location,
            ),
            (how, earlier.what, format!("{first:?}"), earlier.location),
        ];
        let what_width = request.what.len().max(earlier.what.len());
        let stream_width = rows[0].2.len().max(rows[1].2.len());
        for (access, what, stream, at) in &rows {
            let verb = if *access == Access::Write {
                "written"
            } else {
                "read"
            };
            let (file, line) = (at.file(), at.line());
            let _ = writeln!(
                text,
                "  {verb:7} by {what:what_width$}  on stream {stream:stream_width$}  at {file}:{line}"
            );
        }

        let (before, after) = match (how, used.access) {
            (Access::Write, Access::Write) => ("first write", "second"),
            (Access::Write, Access::Read) => ("write", "read"),
            (Access::Read, _) => ("read", "write"),
        };
        let _ = write!(
            text,
            "nothing orders the {before} before the {after}\n\
             help: record an event on {first:?} after line {} and wait for it on {second:?}",
            earlier.location.line(),
        );
        Error::new(ErrorKind::Race, text)
    }
}
