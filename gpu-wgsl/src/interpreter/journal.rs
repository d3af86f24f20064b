//! What a run has overwritten, so that it can start again.

use super::Argument;

const PAGE_SHIFT: u32 = 12;

/// The first contents of each page of one argument that has been stored to.
pub(super) struct Journal {
    is_saved: Vec<bool>,
    /// The offset, the bytes, and their part of the record of written bytes.
    pages: Vec<(usize, Vec<u8>, Vec<u8>)>,
}

impl Journal {
    pub fn new(bytes: usize) -> Self {
        Self {
            is_saved: vec![false; bytes.div_ceil(1 << PAGE_SHIFT)],
            pages: Vec::new(),
        }
    }

    /// Comes before a store to the scalar at `offset`, which is aligned and so lies in one page.
    #[inline(always)]
    pub fn save(&mut self, offset: usize, bytes: &[u8], written: Option<&[u8]>) {
        if !self.is_saved[offset >> PAGE_SHIFT] {
            self.save_page(offset >> PAGE_SHIFT, bytes, written);
        }
    }

    #[cold]
    fn save_page(&mut self, page: usize, bytes: &[u8], written: Option<&[u8]>) {
        self.is_saved[page] = true;
        let range = page << PAGE_SHIFT..bytes.len().min((page + 1) << PAGE_SHIFT);
        let written = written.map_or(Vec::new(), |written| written[range.clone()].to_vec());
        self.pages
            .push((range.start, bytes[range].to_vec(), written));
    }

    pub fn undo(self, argument: &mut Argument<'_>) {
        for (offset, old, was_written) in self.pages {
            let (bytes, written) = argument.view_mut();
            bytes[offset..][..old.len()].copy_from_slice(&old);
            if let Some(written) = written {
                written[offset..][..old.len()].copy_from_slice(&was_written);
            }
        }
    }
}
