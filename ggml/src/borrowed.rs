//! Lends a weight in ggml's memory to tensmith.
//!
//! ggml may change or free a weight between graphs, while cached programs still refer to it.
//!
//! Invariant: the bytes are reached only during a [`Loan`]. Otherwise asking for them is a panic.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use tensmith::SharedBytes;

pub struct Borrowed {
    /// Null between loans.
    data: AtomicPtr<u8>,
    len: usize,
}

/// Ends when it is dropped.
pub struct Loan(Arc<Borrowed>);

impl Borrowed {
    pub fn new(len: usize) -> Arc<Borrowed> {
        Arc::new(Borrowed { data: AtomicPtr::new(null_mut()), len })
    }

    /// # Safety
    /// `bytes` stay allocated and unchanged until the loan is dropped, and no slice that
    /// [`SharedBytes::bytes`] gives is used after that.
    pub unsafe fn lend(self: &Arc<Borrowed>, bytes: &[u8]) -> Loan {
        assert_eq!(bytes.len(), self.len);
        self.data.store(bytes.as_ptr().cast_mut(), Ordering::Release);
        Loan(self.clone())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.data.store(null_mut(), Ordering::Release);
    }
}

impl SharedBytes for Borrowed {
    fn bytes(&self) -> &[u8] {
        let data = self.data.load(Ordering::Acquire);
        assert!(!data.is_null(), "a weight of ggml's was read outside its graph");
        // SAFETY: the pointer is set only by `lend`, to `len` bytes, and its caller vouches for them.
        unsafe { std::slice::from_raw_parts(data, self.len) }
    }
}

#[test]
fn bytes_are_reached_only_during_a_loan() {
    let borrowed = Borrowed::new(2);
    let read = || std::panic::catch_unwind(|| borrowed.bytes().to_vec()).ok();
    assert_eq!(read(), None);
    // SAFETY: the bytes are static.
    let loan = unsafe { borrowed.lend(b"ab") };
    assert_eq!(read(), Some(b"ab".to_vec()));
    drop(loan);
    assert_eq!(read(), None);
}
