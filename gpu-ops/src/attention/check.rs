//! Checks the tensors of an attention call against each other and their slices.

use gpu_core::{Device, Error, ErrorKind, Result, Slice};

use super::problem::{Inputs, MOST_ROWS, Problem};
use crate::Float;
use crate::layout::{Layout, MOST_INDEXED, Sizes, check_device, misfit};

/// A slice, and where the heads lie in it.
pub(super) type View<S> = (S, Layout<4>);

/// Each tensor's name, and which of the queries and the keys it is shaped like.
const TENSORS: [(&str, usize); 8] = [
    ("q", 0),
    ("k", 1),
    ("v", 1),
    ("out", 0),
    ("d_out", 0),
    ("dq", 0),
    ("dk", 1),
    ("dv", 1),
];
pub(super) const OUT: usize = 3;
pub(super) const D_OUT: usize = 4;
pub(super) const DQ: usize = 5;

/// A call whose tensors are being checked.
pub(super) struct Call<'a, T: Float> {
    pub inputs: Inputs<'a, T>,
    /// Of the queries and of the keys.
    pub shapes: [[usize; 4]; 2],
    device: &'a Device,
}

impl<'a, T: Float> Call<'a, T> {
    pub fn new(
        causal: bool,
        scale: Option<f32>,
        device: &'a Device,
        qkv: [View<Slice<'a, T>>; 3],
    ) -> Result<Self> {
        let shapes @ [
            [batch, queries, heads, size],
            [key_batch, keys, key_heads, key_size],
        ] = [qkv[0].1.sizes, qkv[1].1.sizes];
        let group = heads.checked_div(key_heads).unwrap_or(1).max(1);
        let scale = scale.unwrap_or((size.max(1) as f32).sqrt().recip());
        let problem = Problem {
            strides: [[0; 4]; 8],
            batch: batch as u32,
            queries: queries as u32,
            keys: keys as u32,
            heads: heads as u32,
            group: group as u32,
            size: size as u32,
            causal: causal.into(),
            scale,
        };
        let (layouts, slices) = ([Layout::dense([0; 4]); 8], qkv.map(|view| view.0));
        let inputs = Inputs {
            problem,
            layouts,
            qkv: slices,
        };
        let mut call = Self {
            inputs,
            shapes,
            device,
        };
        if (batch, size) != (key_batch, key_size) {
            return Err(call.misfit("they must have the same batch and size"));
        } else if group * key_heads != heads {
            return Err(call.misfit("the heads of q must be a multiple of those of k"));
        } else if !(scale > 0.0 && scale.is_finite()) {
            return Err(call.misfit(format!("the scale is {scale}, not a number above zero")));
        }
        for (at, view) in qkv.into_iter().enumerate() {
            call.inputs.qkv[at] = call.input(at, view)?;
        }
        let rows = [batch, queries.max(keys), heads].map(|size| size.max(1) as f64);
        if rows.iter().product::<f64>().max(size as f64) > MOST_ROWS as f64 {
            return Err(call.too_large(format!("all heads together may have {MOST_ROWS} tokens")));
        }
        Ok(call)
    }

    fn misfit(&self, why: impl std::fmt::Display) -> Error {
        let [q, k] = self.shapes.each_ref().map(|shape| Sizes(shape));
        misfit(
            format_args!("attend with q ({q}) and k ({k}), as batch × tokens × heads × size"),
            why,
        )
    }

    fn too_large(&self, limit: String) -> Error {
        let why = self.misfit(format_args!("{limit}; split the batch"));
        Error::new(ErrorKind::Unsupported, why)
    }

    fn add(
        &mut self,
        at: usize,
        layout: Layout<4>,
        span: Result<usize, String>,
        device: &Device,
    ) -> Result<usize> {
        let (name, like) = TENSORS[at];
        check_device(self.device, name, device)?;
        if layout.sizes != self.shapes[like] {
            let (sizes, other) = (Sizes(&layout.sizes), TENSORS[like].0);
            return Err(self.misfit(format_args!(
                "{name} is {sizes}, but must be shaped like {other}"
            )));
        }
        let span = span.map_err(|why| self.misfit(why))?;
        if span > MOST_INDEXED {
            return Err(self.too_large(format!("{name} may span {MOST_INDEXED} elements")));
        }
        // A stride that does not fit belongs to an axis that takes no step.
        let [sequence, token, head, _] = layout.strides;
        self.inputs.problem.strides[at] = [layout.start, sequence, token, head].map(|it| it as u32);
        self.inputs.layouts[at] = layout;
        Ok(span)
    }

    pub fn input<'b>(
        &mut self,
        at: usize,
        (slice, layout): View<Slice<'b, T>>,
    ) -> Result<Slice<'b, T>> {
        let span = layout.span(TENSORS[at].0, slice.len());
        slice.slice(..self.add(at, layout, span, slice.device())?)
    }

    /// Gives how many of its slice's `len` elements the result spans.
    pub fn result(
        &mut self,
        at: usize,
        layout: Layout<4>,
        len: usize,
        device: &Device,
    ) -> Result<usize> {
        self.add(at, layout, layout.span_to_write(TENSORS[at].0, len), device)
    }

    pub fn log_sums(&self, len: usize, device: &Device) -> Result<()> {
        check_device(self.device, "log_sums", device)?;
        match self.shapes[0][..3].iter().product::<usize>() {
            queries if queries == len => Ok(()),
            queries => Err(self.misfit(format_args!("log_sums has {len} elements, not {queries}"))),
        }
    }
}
