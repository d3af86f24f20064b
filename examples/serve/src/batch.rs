//! Continuous batching over a paged cache: which tokens the next step runs. None of it uses a device.

use gpulane::bytemuck::{Pod, Zeroable};

/// The tokens in a page of the cache.
pub const PAGE: usize = 16;

/// The page of a row that only pads the batch.
pub const NO_PAGE: u32 = u32::MAX;

/// This plus `n` stands for the token that the running step draws for its pick `n`. So the next step
/// can be queued before the host knows that token.
pub const DRAWN: u32 = 1 << 31;

/// How much a server takes on at once.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The texts in a step.
    pub texts: usize,
    /// The tokens in a step. A longer prompt takes several.
    pub step_tokens: usize,
    /// The tokens in the cache.
    pub cache_tokens: usize,
}

/// One token of a step.
#[derive(Clone, Copy, Pod, Zeroable, gpulane::Struct)]
#[bytemuck(crate = "gpulane::bytemuck")]
#[repr(C)]
pub struct Row {
    token: u32,
    position: u32,
    /// The page that it goes to, and where its text's pages start in [`Batch::pages`].
    page: u32,
    table: u32,
}

impl Row {
    pub const PADDING: Self = Self {
        token: 0,
        position: 0,
        page: NO_PAGE,
        table: 0,
    };
}

/// How a token is drawn.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[bytemuck(crate = "gpulane::bytemuck")]
#[repr(C)]
pub struct Draw {
    pub temperature: f32,
    pub position: u32,
    pub seed: [u32; 2],
}

/// The work of one step.
#[derive(Default)]
pub struct Batch {
    pub rows: Vec<Row>,
    pub pages: Vec<u32>,
    /// Whether some text has several rows.
    pub has_prompt: bool,
    /// The rows that end their text, with how to draw its next token, and its index among the texts.
    pub picks: Vec<u32>,
    pub draws: Vec<Draw>,
    pub texts: Vec<usize>,
}

/// A prompt and what has been drawn after it. `owner` is the engine's.
pub struct Text<O> {
    pub tokens: Vec<u32>,
    /// The length at which it ends.
    pub end: usize,
    pub owner: O,
    draw: Draw,
    /// How many of the tokens are in the cache.
    cached: usize,
    pages: Vec<u32>,
}

/// The texts in the order of their arrival, and the pages that none of them has.
pub struct Scheduler<O> {
    pub texts: Vec<Text<O>>,
    free: Vec<u32>,
}

impl<O> Scheduler<O> {
    pub fn new(pages: usize) -> Self {
        Self {
            texts: Vec::new(),
            free: Vec::from_iter((0..pages as u32).rev()),
        }
    }

    /// The text must never outgrow the whole cache.
    pub fn add(&mut self, tokens: Vec<u32>, end: usize, draw: Draw, owner: O) {
        self.texts.push(Text {
            tokens,
            end,
            owner,
            draw,
            cached: 0,
            pages: Vec::new(),
        });
    }

    /// Drops the texts that have `ended`, and frees their pages.
    pub fn remove(&mut self, ended: impl Fn(&Text<O>) -> bool) {
        for text in self.texts.extract_if(.., |text| ended(text)) {
            self.free.extend(text.pages);
        }
    }

    /// Gives a text pages for all its tokens. If none are free, the newest texts lose theirs and start
    /// over later. So the oldest always goes on, and nothing waits for ever.
    fn reserve(&mut self, at: usize) -> bool {
        let (text, newer) = self.texts[at..].split_first_mut().expect("a text");
        let missing = text.tokens.len().div_ceil(PAGE) - text.pages.len();
        for victim in newer.iter_mut().rev() {
            if self.free.len() >= missing {
                break;
            }
            self.free.append(&mut victim.pages);
            victim.cached = 0;
        }
        let Some(left) = self.free.len().checked_sub(missing) else {
            return false;
        };
        text.pages.extend(self.free.drain(left..));
        true
    }

    /// A step of up to `most_rows` tokens, the oldest texts' first.
    pub fn plan(&mut self, most_rows: usize) -> Batch {
        let mut batch = Batch::default();
        for at in 0..self.texts.len() {
            if self.texts[at].tokens.len() == self.texts[at].end {
                continue;
            }
            if batch.rows.len() == most_rows || !self.reserve(at) {
                break;
            }
            let text = &mut self.texts[at];
            let end = text
                .tokens
                .len()
                .min(text.cached + most_rows - batch.rows.len());
            batch.rows.extend((text.cached..end).map(|position| Row {
                token: text.tokens[position],
                position: position as u32,
                page: text.pages[position / PAGE],
                table: batch.pages.len() as u32,
            }));
            batch.pages.extend(&text.pages);
            batch.has_prompt |= end - text.cached > 1;
            text.cached = end;
            if end == text.tokens.len() {
                batch.picks.push(batch.rows.len() as u32 - 1);
                batch.draws.push(Draw {
                    position: end as u32,
                    ..text.draw
                });
                batch.texts.push(at);
            }
        }
        batch
    }
}
