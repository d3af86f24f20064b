//! The spans of the `tracing` crate as ranges.

use std::cell::RefCell;
use std::fmt;

use gpu_core::{Label, Range};
use tracing_core::Subscriber;
use tracing_core::field::{Field, Visit};
use tracing_core::span::{Attributes, Id, Record};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

/// A layer for `tracing-subscriber` 0.3 that opens a [`Range`] whenever a span is entered.
///
/// The span of a future is entered for each poll, on whichever thread polls it. So GPU work is
/// credited to the task that queued it, also after an `.await`. Each poll counts as a call, and
/// the time between polls is not host time.
///
/// A field named `color` sets the range's colour, as `0xRRGGBB`. The span's first other integer
/// field is the range's number.
///
/// ```
/// use gpu_profile::RangeLayer;
/// use tracing_subscriber::layer::SubscriberExt;
///
/// let subscriber = tracing_subscriber::registry().with(RangeLayer::new());
/// tracing::subscriber::with_default(subscriber, || {
///     let _step = tracing::info_span!("step", number = 7).entered();
/// });
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RangeLayer {}

impl RangeLayer {
    /// A layer for every span. Use [`Layer::with_filter`] to choose among them.
    pub fn new() -> Self {
        Self {}
    }
}

thread_local! {
    /// The spans that this thread is in. A `Range` must end on the thread that opened it.
    static ENTERED: RefCell<Vec<(Id, Range)>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy, Default)]
struct Fields {
    color: Option<u32>,
    /// With the name of the field that it came from.
    value: Option<(&'static str, i64)>,
}

impl Visit for Fields {
    fn record_i64(&mut self, field: &Field, value: i64) {
        if field.name() == "color" {
            self.color = value.try_into().ok();
        } else if self.value.is_none_or(|(name, _)| name == field.name()) {
            self.value = Some((field.name(), value));
        }
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        if let Ok(value) = value.try_into() {
            self.record_i64(field, value);
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn fmt::Debug) {}
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for RangeLayer {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        self.on_record(id, &Record::new(attributes.values()), context);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        let Some(span) = context.span(id).filter(|_| !values.is_empty()) else {
            return;
        };
        let mut extensions = span.extensions_mut();
        let mut fields = extensions.get_mut().copied().unwrap_or(Fields::default());
        values.record(&mut fields);
        extensions.replace(fields);
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        let Some(span) = context.span(id) else { return };
        let range = Range::open(|| {
            let fields: Fields = span.extensions().get().copied().unwrap_or_default();
            let label = Label::constant(span.name());
            let label = fields.color.into_iter().fold(label, Label::color);
            fields
                .value
                .into_iter()
                .fold(label, |label, (_, value)| label.value(value))
        });
        let _ = ENTERED.try_with(|entered| entered.borrow_mut().push((id.clone(), range)));
    }

    fn on_exit(&self, id: &Id, _: Context<'_, S>) {
        // The range ends after the borrow, in case a sink enters a span.
        let _range = ENTERED.try_with(|entered| {
            let mut entered = entered.borrow_mut();
            let at = entered.iter().rposition(|(open, _)| open == id)?;
            Some(entered.remove(at))
        });
    }
}
