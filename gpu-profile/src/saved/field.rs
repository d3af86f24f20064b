//! How a value is saved. The model's public types do not implement serde's traits, which would make
//! serde a part of the API. They implement [`Field`], for use with `#[serde(with = "field")]`.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

// Lists have limits, since an entry of a few bytes takes far more in memory. A limit may grow in a
// later release, and never shrink.

/// Of devices, and of notes.
pub const FEW: usize = 1 << 14;
/// Of ranges, and of kernels.
pub const ROWS: usize = 1 << 18;
/// Of each list in the timeline.
pub const RECORDS: usize = 1 << 22;

pub trait Field: Sized {
    /// The most entries in a list of these.
    const MOST: usize = FEW;

    fn save<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;

    fn open<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error>;
}

pub fn serialize<T: Field, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
    value.save(serializer)
}

pub fn deserialize<'de, T: Field, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    T::open(deserializer)
}

/// A value in its saved form.
pub struct Saved<T>(pub T);

/// The same, to write a value that is someone else's.
pub struct Borrowed<'a, T>(pub &'a T);

impl<T: Field> Serialize for Saved<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.save(serializer)
    }
}

impl<T: Field> Serialize for Borrowed<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.save(serializer)
    }
}

impl<'de, T: Field> Deserialize<'de> for Saved<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::open(deserializer).map(Self)
    }
}

/// In whole nanoseconds.
impl Field for Duration {
    fn save<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(self.as_nanos().try_into().unwrap_or(u64::MAX))
    }

    fn open<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        u64::deserialize(deserializer).map(Self::from_nanos)
    }
}

impl Field for String {
    const MOST: usize = RECORDS;

    fn save<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }

    fn open<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::deserialize(deserializer)
    }
}

impl<T: Field> Field for Option<T> {
    fn save<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.as_ref().map(Borrowed).serialize(serializer)
    }

    fn open<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Option::deserialize(deserializer)?.map(|Saved(value)| value))
    }
}

impl<T: Field> Field for Vec<T> {
    fn save<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(Borrowed))
    }

    fn open<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(List(T::MOST, PhantomData))
    }
}

/// Reads a list of no more than [`FEW`], whatever its entries.
pub fn few<'de, T: Field, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    deserializer.deserialize_seq(List(FEW, PhantomData))
}

struct List<T>(usize, PhantomData<T>);

impl<'de, T: Field> Visitor<'de> for List<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<Vec<T>, A::Error> {
        let (most, mut list) = (self.0, Vec::new());
        while let Some(Saved(entry)) = entries.next_element()? {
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
