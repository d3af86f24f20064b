//! The loop that serves requests. A step is one upload, one graph and one download, and is queued while
//! the one before it runs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;

use gpulane::{Buffer, Device, Error, ErrorKind, Graph, Pending, Result, Stream, bytemuck, range};
use tokio::sync::mpsc;

use crate::batch::{Batch, Capacity, DRAWN, Draw, PAGE, Row, Scheduler};
use crate::checkpoint::Checkpoint;
use crate::model::{Inputs, Model, Real};

/// A text to continue.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// Its tokens so far.
    pub prompt: Vec<u32>,
    /// The most tokens to draw. It also ends at the end of the context.
    pub tokens: usize,
    /// A token that ends it, and is not sent.
    pub stop: Option<u32>,
    /// With 0, each token is the likeliest.
    pub temperature: f32,
    /// The same seed draws with the same random numbers.
    pub seed: u64,
}

/// A request's tokens, as they are drawn. Dropping this cancels it.
pub type Tokens = mpsc::UnboundedReceiver<Result<u32>>;

type Reply = mpsc::UnboundedSender<Result<u32>>;

struct Owner {
    reply: Reply,
    stop: Option<u32>,
}

/// Sends requests to an [`Engine`], which runs until all its clients are gone.
#[derive(Clone, Debug)]
pub struct Client {
    requests: mpsc::Sender<(Request, Reply)>,
    vocabulary: usize,
    context: usize,
    cache_tokens: usize,
}

impl Client {
    /// Queues `request`, once the queue has room. One that could never be served is refused.
    pub async fn generate(&self, mut request: Request) -> Result<Tokens> {
        let Self {
            vocabulary,
            context,
            cache_tokens,
            ..
        } = *self;
        let len = request.prompt.len();
        request.tokens = request.tokens.min((context + 1).saturating_sub(len));
        // The last token is sent, but never cached.
        let cached = (len + request.tokens).saturating_sub(1);
        let why = if !(1..=context).contains(&len) {
            format!("the prompt has {len} tokens, but the model takes 1 to {context}")
        } else if cached > cache_tokens {
            format!(
                "the text may need {cached} tokens of the cache, which has {cache_tokens}; ask for fewer"
            )
        } else if let Some(token) = request.prompt.iter().find(|&&it| it as usize >= vocabulary) {
            format!("the prompt has the token {token}, but the model has only {vocabulary}")
        } else if !(0.0..=1e6).contains(&request.temperature) {
            format!(
                "the temperature is {}, not from 0 to a million",
                request.temperature
            )
        } else {
            let (reply, tokens) = mpsc::unbounded_channel();
            let sent = self.requests.send((request, reply)).await;
            return sent
                .map(|()| tokens)
                .map_err(|_| Error::other("the engine has stopped"));
        };
        Err(Error::new(ErrorKind::InvalidArgument, why))
    }
}

/// A model and its cache on one device.
pub struct Engine<T> {
    stream: Stream,
    model: Model<T>,
    capacity: Capacity,
    requests: mpsc::Receiver<(Request, Reply)>,
    scheduler: Scheduler<Owner>,
    /// The rows, draws, picks and pages of a step, one after the other.
    inputs: Buffer<u32>,
    drawn: Buffer<u32>,
    /// The tokens of the step that was queued last.
    running: Option<Pending<Vec<u32>>>,
    /// A step for each number of rows and of picks, rounded up to powers of two, with and without prompts.
    /// They share their scratch.
    graphs: HashMap<([usize; 2], bool), Graph>,
}

impl<T: Real> Engine<T> {
    /// Loads the model.
    pub fn new(
        device: &Device,
        checkpoint: &Checkpoint,
        capacity: Capacity,
    ) -> Result<(Self, Client)> {
        let Capacity {
            texts,
            step_tokens,
            cache_tokens,
        } = capacity;
        if !(1..=1024).contains(&texts)
            || !(1..=1 << 14).contains(&step_tokens)
            || !(1..=1 << 24).contains(&cache_tokens)
        {
            let why = "a server takes 1 to 1,024 texts and 1 to 2^14 tokens in a step, and 1 to 2^24 tokens in its cache";
            return Err(Error::new(ErrorKind::InvalidArgument, why));
        }
        let (stream, pages) = (device.stream("decode")?, cache_tokens.div_ceil(PAGE));
        let (sender, requests) = mpsc::channel(texts);
        let [rows, picks] = [step_tokens, texts].map(usize::next_power_of_two);
        let engine = Self {
            model: Model::new(&stream, checkpoint, pages)?,
            capacity,
            requests,
            scheduler: Scheduler::new(pages),
            inputs: stream.zeros(4 * rows + 5 * picks + pages)?.named("inputs"),
            drawn: stream.zeros(picks)?.named("drawn tokens"),
            running: None,
            graphs: HashMap::new(),
            stream,
        };
        let client = Client {
            requests: sender,
            vocabulary: checkpoint.config.vocabulary,
            context: checkpoint.config.context,
            cache_tokens: pages * PAGE,
        };
        Ok((engine, client))
    }

    /// Serves until the last client and its texts are gone. If the device fails, each text gets the error.
    pub async fn run(mut self) -> Result<()> {
        loop {
            match self.step().await {
                Ok(true) => {}
                Ok(false) => return Ok(()),
                Err(error) => {
                    self.requests.close();
                    let mut replies =
                        Vec::from_iter(self.scheduler.texts.drain(..).map(|text| text.owner.reply));
                    while let Some((_, reply)) = self.requests.recv().await {
                        replies.push(reply);
                    }
                    replies
                        .iter()
                        .for_each(|reply| drop(reply.send(Err(error.clone()))));
                    return Err(error);
                }
            }
        }
    }

    /// Waits for work, queues a step, and sends the tokens of the step before. Gives `false` once no more
    /// work can come.
    pub async fn step(&mut self) -> Result<bool> {
        self.scheduler.remove(|text| text.owner.reply.is_closed());
        while self.scheduler.texts.len() < self.capacity.texts {
            let request = match self.scheduler.texts.is_empty() {
                true => self.requests.recv().await,
                false => self.requests.try_recv().ok(),
            };
            let Some((request, reply)) = request else {
                break;
            };
            if request.tokens > 0 && !reply.is_closed() {
                let Request {
                    prompt,
                    tokens,
                    stop,
                    temperature,
                    seed,
                } = request;
                let draw = Draw {
                    temperature,
                    position: 0,
                    seed: [seed as u32, (seed >> 32) as u32],
                };
                let end = prompt.len() + tokens;
                self.scheduler.add(prompt, end, draw, Owner { reply, stop });
            }
        }
        if self.scheduler.texts.is_empty() {
            return Ok(false);
        }

        let mut batch = self.scheduler.plan(self.capacity.step_tokens);
        let queued = (!batch.rows.is_empty()).then(|| self.queue(&mut batch));
        if let Some(running) = std::mem::replace(&mut self.running, queued.transpose()?) {
            self.send(&running.await?);
        }
        for (pick, &at) in (DRAWN..).zip(&batch.texts) {
            let text = &mut self.scheduler.texts[at];
            text.tokens
                .extend((text.tokens.len() < text.end).then_some(pick));
        }
        (self.scheduler).remove(|text| {
            text.tokens
                .get(text.end - 1)
                .is_some_and(|&last| last < DRAWN)
        });
        Ok(true)
    }

    /// Gives each text the token that a step has `drawn` for it.
    fn send(&mut self, drawn: &[u32]) {
        for text in &mut self.scheduler.texts {
            if let Some(token @ DRAWN..) = text.tokens.last_mut() {
                *token = drawn[(*token - DRAWN) as usize];
                if Some(*token) == text.owner.stop || text.owner.reply.send(Ok(*token)).is_err() {
                    text.end = text.tokens.len();
                }
            }
        }
    }

    fn queue(&mut self, batch: &mut Batch) -> Result<Pending<Vec<u32>>> {
        range!("step");
        let sizes @ [rows, picks] =
            [batch.rows.len(), batch.picks.len()].map(usize::next_power_of_two);
        batch.rows.resize(rows, Row::PADDING);
        batch.draws.resize(picks, Draw::default());
        batch.picks.resize(picks, 0);
        let (row_words, draw_words) = (
            bytemuck::cast_slice(&batch.rows),
            bytemuck::cast_slice(&batch.draws),
        );
        let words = [row_words, draw_words, &batch.picks, &batch.pages].concat();
        self.stream
            .write(&words, self.inputs.slice_mut(..words.len())?)?;

        let graph = match self.graphs.entry((sizes, batch.has_prompt)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let ends = [4 * rows, 4 * rows + 4 * picks, 4 * rows + 5 * picks];
                let inputs = Inputs {
                    rows: self.inputs.slice(..ends[0])?.cast()?,
                    draws: self.inputs.slice(ends[0]..ends[1])?.cast()?,
                    picks: self.inputs.slice(ends[1]..ends[2])?,
                    pages: self.inputs.slice(ends[2]..)?,
                    has_prompt: batch.has_prompt,
                };
                let step = |s: &Stream| self.model.step(s, inputs, &mut self.drawn);
                unknown.insert(self.stream.capture(step)?)
            }
        };
        self.stream.replay(graph)?;
        self.stream.download(self.drawn.slice(..picks)?)
    }
}

impl<T> fmt::Debug for Engine<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Engine({} texts on {})",
            self.scheduler.texts.len(),
            self.stream.device()
        )
    }
}
