//! Device times and counters for a profile, from CUPTI.
//!
//! CUPTI calls back around each driver call that queues work, whoever makes it (`calls`). That ties
//! the call's correlation id to a ticket: the one that the thread is following, or else a new one
//! for foreign work. The times come later, in buffers of records with those ids (`records`).
//! A kernel that gets `counters` is replayed and read between the two callbacks of its launch.

pub(crate) mod api;
mod calls;
mod counters;
mod layout;
mod metrics;
mod names;
mod peaks;
mod records;

use std::any::Any;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::sys::CUctx_st;
use gpu_core::Result;
use gpu_core::backend::{self, ActivityKind, Ticket, Witness};

use crate::context::{Context, Handle, lock};
use crate::stream::Stream;
use api::{Cupti, Subscriber, cupti_call};
use layout::{CONCURRENT_KERNEL, FORCED, MEMCPY, MEMSET, PEER_MEMCPY};
pub(crate) use peaks::peak_rates;

const KINDS: [u32; 4] = [CONCURRENT_KERNEL, MEMCPY, MEMSET, PEER_MEMCPY];

/// What the callbacks work with.
struct Tracing {
    cupti: &'static Cupti,
    witness: Witness,
    cards: Box<[Card]>,
    awaited: Mutex<records::Awaited>,
    /// How many collectives the core is queuing.
    collectives: AtomicUsize,
    /// How many streams are capturing.
    captures: AtomicUsize,
    stopping: AtomicBool,
}

struct Card {
    context: &'static Context,
    /// The primary context, once gpulane has used it. Only that is sure to outlive the counters.
    primary: AtomicPtr<CUctx_st>,
    counters: Mutex<counters::State>,
}

static TRACING: Mutex<Option<Arc<Tracing>>> = Mutex::new(None);

fn tracing() -> Option<Arc<Tracing>> {
    lock(&TRACING).clone()
}

/// Holds the process's one subscription to CUPTI.
struct Tracer {
    tracing: Arc<Tracing>,
    subscriber: Handle<Subscriber>,
}

/// Backends that are opened side by side share one tracer.
pub(crate) fn tracer(
    contexts: &'static [Context],
    witness: Witness,
) -> Result<Arc<dyn backend::Tracer>> {
    static SHARED: Mutex<Weak<Tracer>> = Mutex::new(Weak::new());
    let mut shared = lock(&SHARED);
    let tracer = match shared.upgrade() {
        Some(tracer) => tracer,
        None => Arc::new(Tracer::start(contexts, witness)?),
    };
    *shared = Arc::downgrade(&tracer);
    Ok(tracer)
}

impl Tracer {
    fn start(contexts: &'static [Context], witness: Witness) -> Result<Self> {
        let cupti = api::get()?;
        let (api, mut subscriber) = (&cupti.api, null_mut());
        // Every tool subscribes first, so this fails before another one's records are taken from it.
        // SAFETY: `subscriber` outlives the call, and the callback has the header's signature.
        unsafe {
            cupti_call!(
                cupti,
                api,
                cuptiSubscribe(&mut subscriber, calls::callback, null_mut())
            )
        }?;
        let card = |context| Card {
            context,
            primary: AtomicPtr::default(),
            counters: Mutex::default(),
        };
        let tracer = Self {
            tracing: Arc::new(Tracing {
                cupti,
                witness,
                cards: contexts.iter().map(card).collect(),
                awaited: Mutex::default(),
                collectives: AtomicUsize::new(0),
                captures: AtomicUsize::new(0),
                stopping: AtomicBool::new(false),
            }),
            subscriber: Handle(subscriber),
        };
        *lock(&TRACING) = Some(tracer.tracing.clone());
        // SAFETY: the callbacks have the header's signatures, and the subscriber is alive.
        unsafe {
            cupti_call!(
                cupti,
                api,
                cuptiActivityRegisterCallbacks(records::request, records::complete)
            )?;
            for kind in KINDS {
                cupti_call!(cupti, api, cuptiActivityEnable(kind))?;
            }
            calls::enable(cupti, subscriber)?;
        }
        Ok(tracer)
    }
}

impl Tracing {
    /// Without `FORCED`, a buffer stays with CUPTI until all the work in it has ended. With it, the
    /// times of work that has not are lost.
    fn flush(&self, flags: u32) {
        // SAFETY: the call takes no pointer. What it fails to deliver counts as dropped in the end.
        unsafe { (self.cupti.api.cuptiActivityFlushAll)(flags) };
    }
}

impl backend::Tracer for Tracer {
    fn follow(&self, stream: &dyn backend::Stream, ticket: &Ticket) -> Box<dyn Any> {
        let stream = Stream::of(stream)
            .ok()
            .filter(|_| self.times(ticket.kind()));
        let context = stream.map(|stream| stream.context);
        let mut cards = self.tracing.cards.iter();
        if let Some(context) = context
            && let Some(card) = cards.find(|card| card.context.device == context.device)
            && let Ok(raw) = context.raw()
        {
            card.primary.store(raw, Ordering::Relaxed);
        }
        // CUPTI knows a call by the current context, which a plain launch does without.
        let entered = context.and_then(|context| context.enter().ok());
        Box::new((calls::Following::new(&self.tracing, ticket), entered))
    }

    // NCCL launches the kernels of a group's ranks together, and from threads of its own.
    fn times(&self, kind: ActivityKind) -> bool {
        kind != ActivityKind::Collective
    }

    fn flush(&self) {
        self.tracing.flush(0);
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        let tracing = &self.tracing;
        tracing.stopping.store(true, Ordering::SeqCst);
        let quiet = calls::await_returns();
        for kind in KINDS {
            // SAFETY: the call takes no pointer.
            unsafe { (tracing.cupti.api.cuptiActivityDisable)(kind) };
        }
        tracing.flush(FORCED);
        *lock(&TRACING) = None;
        let awaited = std::mem::take(&mut *lock(&tracing.awaited));
        awaited.abandon(&tracing.witness);
        // A call that is stuck in the driver still needs its second callback.
        if quiet {
            for card in &tracing.cards {
                let _entered =
                    (!card.primary.load(Ordering::Relaxed).is_null()).then(|| card.context.enter());
                *lock(&card.counters) = counters::State::Unused;
            }
            // SAFETY: the subscriber is alive, and is given up once.
            unsafe { (tracing.cupti.api.cuptiUnsubscribe)(self.subscriber.0) };
        }
    }
}
