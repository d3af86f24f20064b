//! Views of a slice as attention heads.

use gpu_core::{AsSlice, SliceMut};

use crate::layout::Layout;

macro_rules! view {
    ($(#[$attribute:meta])* $view:ident: $bound:ident) => {
        $(#[$attribute])*
        #[must_use]
        pub struct $view<S> {
            pub(super) data: S,
            pub(super) layout: Layout<4>,
        }

        impl<S: gpu_core::$bound> $view<S> {
            /// The first elements of `data`, as the dense tensor `[batch, tokens, heads, size]`.
            pub fn new(data: S, shape: [usize; 4]) -> Self {
                Self { data, layout: Layout::dense(shape) }
            }

            /// Sets the elements from one sequence, token and head to the next. The elements of a
            /// head's vector are always contiguous.
            pub fn strides(mut self, strides: [usize; 3]) -> Self {
                self.layout.strides[..3].copy_from_slice(&strides);
                self
            }
        }
    };
}

view! {
    /// A buffer or a slice, seen as a vector for each head of each token of each sequence. A view
    /// copies nothing, and is checked by the call that takes it.
    #[derive(Clone, Copy, Debug)]
    Heads: AsSlice
}

view! {
    /// [`Heads`] that a call writes. The elements between its vectors stay as they are.
    #[derive(Debug)]
    HeadsMut: AsSliceMut
}

impl<S: AsSlice + Copy> Heads<S> {
    /// The queries, keys and values, each of `shape`, in the tensor `[batch, tokens, 3, heads, size]`
    /// that one linear layer makes.
    pub fn packed(data: S, shape: [usize; 4]) -> [Self; 3] {
        packed(shape, shape[2]).map(|layout| Self { data, layout })
    }
}

/// The layouts of queries of `shape`, and of keys and values, if each token has all three in turn.
pub(super) fn packed([batch, tokens, heads, size]: [usize; 4], key_heads: usize) -> [Layout<4>; 3] {
    let before_values = heads.saturating_add(key_heads);
    let all = Layout::dense([batch, tokens, before_values.saturating_add(key_heads), size]);
    [(0, heads), (heads, key_heads), (before_values, key_heads)].map(|(first, heads)| Layout {
        sizes: [batch, tokens, heads, size],
        start: first.saturating_mul(size),
        ..all
    })
}

/// Where a backward pass puts the gradients of the queries, the keys and the values.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "it is only ever an argument")]
pub enum Gradients<'a, T> {
    /// In one dense tensor, in which each token has the heads of its queries, then those of its keys,
    /// then those of its values. That is the layout of [`Heads::packed`].
    Packed(SliceMut<'a, T>),
    /// In three views, with the shapes of the queries, the keys and the values.
    Separate([HeadsMut<SliceMut<'a, T>>; 3]),
}
