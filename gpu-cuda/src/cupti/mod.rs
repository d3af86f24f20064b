//! Device times and counters for a profile, from CUPTI.
//!
//! CUPTI calls back around each driver call that queues work, whoever makes it (`calls`). That ties
//! the call's correlation id to a ticket: the one that the thread is following, or else a new one
//! for foreign work (`awaited`). The times come later, in buffers of `records` with those ids.
//! A kernel that gets `counters` is replayed and read between the two callbacks of its launch.

pub(crate) mod api;
mod awaited;
mod calls;
mod captures;
mod counters;
mod layout;
mod metrics;
mod names;
mod peaks;
mod records;
mod tickets;

use std::any::Any;
use std::fmt;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};

use gpu_core::Result;
use gpu_core::backend::{self, ActivityKind, Ticket, Witness};
use gpu_core::internal::lock;

use crate::context::{Context, Handle};
use crate::driver::check_not_forked;
use crate::driver::sys::CUctx_st;
use crate::graph::Graph;
use crate::stream::Stream;
use api::{Cupti, Subscriber, cupti_call};
use awaited::{Awaited, Queued};
use captures::Captures;
use layout::{CONCURRENT_KERNEL, FORCED, MEMCPY, MEMSET, PEER_MEMCPY};
pub(crate) use peaks::peak_rates;
use tickets::Tickets;

const KINDS: [u32; 4] = [CONCURRENT_KERNEL, MEMCPY, MEMSET, PEER_MEMCPY];

/// What the callbacks work with.
struct Tracing {
    cupti: &'static Cupti,
    witness: Witness,
    cards: Box<[Card]>,
    awaited: Mutex<Awaited<Tickets>>,
    /// How many collectives the core is queuing.
    collectives: AtomicUsize,
    captures: Captures,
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

static SHUTTING_DOWN: AtomicBool = AtomicBool::new(false);

/// Exit handlers run newest first. One that is older than this runs after CUPTI's own, as the
/// profiler's does if the program queued no work.
fn watch_for_exit() {
    extern "C" fn on_exit() {
        SHUTTING_DOWN.store(true, Ordering::SeqCst);
    }
    static WATCHING: Once = Once::new();
    WATCHING.call_once(|| gpu_core::internal::at_exit(on_exit));
}

/// CUPTI crashes once it has shut down. A forked child lacks its threads, for which a flush may wait.
fn is_usable() -> bool {
    !SHUTTING_DOWN.load(Ordering::SeqCst) && check_not_forked().is_ok()
}

/// Holds the process's one subscription to CUPTI.
struct Tracer {
    tracing: Arc<Tracing>,
    subscriber: Handle<Subscriber>,
}

/// The subscription of a tracer that ended while a call was stuck in the driver. The next takes it on.
static LEFT_OVER: Mutex<Option<Handle<Subscriber>>> = Mutex::new(None);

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

/// Every tool subscribes first, so this fails before another one's records are taken from it.
fn subscribe(cupti: &Cupti) -> Result<Handle<Subscriber>> {
    if let Some(subscriber) = lock(&LEFT_OVER).take() {
        return Ok(subscriber);
    }
    let mut subscriber = null_mut();
    // SAFETY: `subscriber` outlives the call, and the callback has the header's signature.
    unsafe {
        cupti_call!(
            cupti,
            cupti.api,
            cuptiSubscribe(&mut subscriber, calls::callback, null_mut())
        )
    }?;
    Ok(Handle(subscriber))
}

impl Tracer {
    fn start(contexts: &'static [Context], witness: Witness) -> Result<Self> {
        let cupti = api::get()?;
        let (api, subscriber) = (&cupti.api, subscribe(cupti)?);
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
                captures: Captures::default(),
                stopping: AtomicBool::new(false),
            }),
            subscriber,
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
            calls::enable(cupti, subscriber.0)?;
        }
        watch_for_exit();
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

    /// Nothing will be heard of these calls. The core counts its own lost operations, and of foreign
    /// calls only a launch is sure to have done anything.
    fn lose(&self, calls: impl IntoIterator<Item = Queued<Tickets>>) {
        for call in calls {
            if call.is_launch
                && call.ticket.single().map(Ticket::kind) == Some(ActivityKind::Foreign)
            {
                self.witness.dropped(1);
            }
        }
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

    fn follows_graphs(&self) -> bool {
        true
    }

    fn follow_graph(
        &self,
        _: &dyn backend::Stream,
        graph: &dyn backend::Graph,
        tickets: Vec<Ticket>,
    ) -> Box<dyn Any> {
        let counts = Graph::of(graph).map_or(&[][..], Graph::node_counts);
        let tickets = counts.iter().copied().zip(tickets).collect();
        Box::new(calls::Following::of(Tickets::Graph(tickets)))
    }

    // NCCL launches the kernels of a group's ranks together, and from threads of its own.
    fn times(&self, kind: ActivityKind) -> bool {
        kind != ActivityKind::Collective
    }

    fn flush(&self) {
        if is_usable() {
            self.tracing.flush(0);
        }
    }
}

impl fmt::Debug for Tracer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tracer").finish_non_exhaustive()
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        if !is_usable() {
            return;
        }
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
        tracing.lose(awaited.into_unanswered());
        // A call that is stuck in the driver still needs its second callback.
        if quiet {
            for card in &tracing.cards {
                let _entered =
                    (!card.primary.load(Ordering::Relaxed).is_null()).then(|| card.context.enter());
                *lock(&card.counters) = counters::State::Unused;
            }
            // SAFETY: the subscriber is alive, and is given up once.
            unsafe { (tracing.cupti.api.cuptiUnsubscribe)(self.subscriber.0) };
        } else {
            *lock(&LEFT_OVER) = Some(self.subscriber);
        }
    }
}
