//! Views of a slice as matrices.

use std::fmt;

use crate::layout::{Layout, Sizes};

/// A batch of matrices as they are stored, and whether they are to be transposed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    stored: Layout<3>,
    transposed: bool,
}

impl Shape {
    /// The batch, rows and columns that a product sees, or why the rows cannot be stored so.
    pub fn layout(&self, name: &str) -> Result<Layout<3>, String> {
        let ([_, rows, columns], [_, pitch, _]) = (self.stored.sizes, self.stored.strides);
        if rows > 1 && pitch < columns {
            return Err(format!(
                "{name} has rows of {columns} elements, but a pitch of {pitch}"
            ));
        }
        let mut layout = self.stored;
        if rows <= 1 {
            layout.strides[1] = columns;
        }
        Ok(match self.transposed {
            true => transpose(layout),
            false => layout,
        })
    }
}

pub(super) fn transpose(mut layout: Layout<3>) -> Layout<3> {
    layout.sizes.swap(1, 2);
    layout.strides.swap(1, 2);
    layout
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [batch, mut rows, mut columns] = self.stored.sizes;
        if self.transposed {
            (rows, columns) = (columns, rows);
        }
        if batch != 1 {
            write!(f, "{batch} of ")?;
        }
        Sizes(&[rows, columns]).fmt(f)
    }
}

macro_rules! view {
    ($(#[$attribute:meta])* $view:ident: $bound:ident) => {
        $(#[$attribute])*
        #[must_use]
        pub struct $view<S> {
            pub(super) data: S,
            pub(super) shape: Shape,
        }

        impl<S: gpu_core::$bound> $view<S> {
            /// The first `rows × columns` elements of `data`, row by row.
            pub fn new(data: S, rows: usize, columns: usize) -> Self {
                let shape = Shape { stored: Layout::dense([1, rows, columns]), transposed: false };
                Self { data, shape }
            }

            /// Its transpose.
            pub fn t(mut self) -> Self {
                self.shape.transposed ^= true;
                self
            }

            /// Sets the elements from the start of one stored row to the next, as for a block of a
            /// wider matrix. It means the same before and after [`t`](Self::t).
            pub fn pitch(mut self, pitch: usize) -> Self {
                self.shape.stored.strides[1] = pitch;
                self
            }

            /// Makes it `count` matrices, which start `stride` elements apart.
            pub fn batch(mut self, count: usize, stride: usize) -> Self {
                (self.shape.stored.sizes[0], self.shape.stored.strides[0]) = (count, stride);
                self
            }
        }
    };
}

view! {
    /// A buffer or a slice, seen as a row-major matrix or a batch of them. A view copies nothing, and
    /// is checked by the call that takes it.
    #[derive(Clone, Copy, Debug)]
    Matrix: AsSlice
}

view! {
    /// A [`Matrix`] that a call writes. The elements between its rows stay as they are.
    #[derive(Debug)]
    MatrixMut: AsSliceMut
}
