//! The lists of a saved profile have limits, since an entry of a few bytes takes far more in memory.
//! A limit may grow in a later release, and never shrink.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

/// Of devices, and of notes.
pub const FEW: usize = 1 << 14;
/// Of ranges, and of kernels.
pub const ROWS: usize = 1 << 18;
/// Of each list in the timeline.
pub const RECORDS: usize = 1 << 22;

pub fn list<'de, const MOST: usize, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    deserializer.deserialize_seq(List(MOST, PhantomData))
}

struct List<T>(usize, PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<Vec<T>, A::Error> {
        let (most, mut list) = (self.0, Vec::new());
        while let Some(entry) = entries.next_element()? {
            if list.len() == most {
                return Err(A::Error::custom(format_args!(
                    "a list is longer than its limit of {most} entries"
                )));
            }
            list.push(entry);
        }
        Ok(list)
    }
}
