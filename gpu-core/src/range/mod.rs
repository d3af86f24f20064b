//! Named regions of a program, for profilers.

mod name;
mod stack;

use std::fmt::{self, Write};
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

use crate::backend::{self, RangeInfo, range_sinks as sinks};
use name::Name;

/// A named region of the calling thread's work. It ends when dropped.
///
/// Ranges nest, and stay balanced whatever happens to their guards: if one is dropped before a range
/// inside it, the inner one carries on beside it. While no tool listens, a range costs one load.
///
/// [`range!`](crate::range!) is the short form. A range that crosses threads or `.await`s is a [`Span`].
#[derive(Debug)]
#[must_use = "the range ends as soon as this is dropped"]
pub struct Range {
    /// Zero if nothing was listening.
    id: u64,
    not_send: PhantomData<*const ()>,
}

impl Range {
    /// Opens a range. `name` is any text, and is formatted only if a tool listens.
    #[inline]
    pub fn new(name: impl fmt::Display) -> Self {
        Self::open(|| Label::new(name))
    }

    /// Opens a range with a colour or a number. `label` runs only if a tool listens.
    #[inline]
    pub fn open(label: impl FnOnce() -> Label) -> Self {
        #[cold]
        #[inline(never)]
        fn push(label: impl FnOnce() -> Label) -> u64 {
            stack::push(&mut label())
        }
        Self {
            id: if sinks::any_listening() {
                push(label)
            } else {
                0
            },
            not_send: PhantomData,
        }
    }
}

impl Drop for Range {
    #[inline]
    fn drop(&mut self) {
        if self.id != 0 {
            stack::pop(self.id);
        }
    }
}

/// A named region that belongs to no thread, so it can be sent and held across `.await`. It ends
/// when dropped, and nests with nothing.
#[must_use = "the span ends as soon as this is dropped"]
pub struct Span(Vec<(Arc<dyn backend::Range>, u64)>);

impl Span {
    /// Opens a span. `name` is any text, and is formatted only if a tool listens.
    #[inline]
    pub fn new(name: impl fmt::Display) -> Self {
        Self::open(|| Label::new(name))
    }

    /// Opens a span with a colour or a number. `label` runs only if a tool listens.
    #[inline]
    pub fn open(label: impl FnOnce() -> Label) -> Self {
        if !sinks::any_listening() {
            return Self(Vec::new());
        }
        let label = label();
        Self(
            sinks::current()
                .1
                .iter()
                .map(|sink| (sink.clone(), sink.start(&label.info())))
                .collect(),
        )
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        self.0.iter().for_each(|(sink, token)| sink.end(*token));
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Span").finish_non_exhaustive()
    }
}

/// How a [`Range`] or a [`Span`] shows in a profiler.
#[derive(Clone, Debug)]
pub struct Label {
    name: Name,
    color: Option<u32>,
    value: Option<i64>,
}

impl Label {
    /// A label with any text as its name.
    pub fn new(name: impl fmt::Display) -> Self {
        Self::formatted(format_args!("{name}"))
    }

    /// A label whose name is a constant, which tools can keep with no copy.
    pub const fn constant(name: &'static str) -> Self {
        Self::named(Name::Constant(name))
    }

    /// Unlike `to_string`, this does not panic if the user's `Display` fails.
    #[inline]
    fn formatted(name: fmt::Arguments<'_>) -> Self {
        let mut label = Self::named(Name::EMPTY);
        let _ = label.name.write_fmt(name);
        label
    }

    const fn named(name: Name) -> Self {
        Self {
            name,
            color: None,
            value: None,
        }
    }

    /// Sets the colour, as `0xRRGGBB`.
    #[must_use]
    pub fn color(self, rgb: u32) -> Self {
        Self {
            color: Some(rgb & 0xff_ffff),
            ..self
        }
    }

    /// Attaches a number, such as a step or a batch size.
    #[must_use]
    pub fn value(self, value: i64) -> Self {
        Self {
            value: Some(value),
            ..self
        }
    }

    /// For `range!` alone.
    #[doc(hidden)]
    #[inline]
    pub fn __of_arguments(name: fmt::Arguments<'_>) -> Self {
        name.as_str()
            .map_or_else(|| Self::formatted(name), Self::constant)
    }

    /// For `range!` alone. `closure` is the name of the type of a closure in the function.
    #[doc(hidden)]
    #[inline]
    pub fn __of_function(known: &OnceLock<&'static str>, closure: &'static str) -> Self {
        Self::constant(known.get_or_init(|| name::of_function(closure)))
    }

    #[inline]
    fn info(&self) -> RangeInfo<'_> {
        let constant = match self.name {
            Name::Constant(name) => Some(name),
            _ => None,
        };
        RangeInfo {
            name: self.name.as_str(),
            constant,
            color: self.color,
            value: self.value,
        }
    }
}

/// Opens a [`Range`] that lasts to the end of the scope.
///
/// With no arguments it is named for the function. Otherwise they are those of `format!`, and are
/// evaluated only if a tool listens.
///
/// ```
/// use gpu_core::range;
///
/// fn forward(layers: usize) {
///     range!();
///     for layer in 0..layers {
///         range!("layer {layer}");
///     }
/// }
/// # forward(2);
/// ```
#[macro_export]
macro_rules! range {
    () => {
        let _range = $crate::Range::open(|| {
            static NAME: ::std::sync::OnceLock<&str> = ::std::sync::OnceLock::new();
            $crate::Label::__of_function(&NAME, ::core::any::type_name_of_val(&|| ()))
        });
    };
    ($($name:tt)+) => {
        let _range = $crate::Range::open(|| $crate::Label::__of_arguments(::core::format_args!($($name)+)));
    };
}
