//! Takes subnormal numbers as zero while the library computes.
//!
//! Many x86 processors need over a hundred cycles for a multiply that meets one. Arm has no such
//! cliff, and its mode is left alone.

/// Flushes subnormals on this thread until it is dropped.
pub(super) struct Flush {
    callers_mode: u32,
}

/// Flush-to-zero and denormals-are-zero, in MXCSR.
const FLUSH_BITS: u32 = 0x8040;

impl Flush {
    pub(super) fn begin() -> Flush {
        let callers_mode = mode();
        set_mode(callers_mode | FLUSH_BITS);
        Flush { callers_mode }
    }

    /// Runs the caller's code in the caller's mode.
    pub(super) fn suspended(&self, callers_code: impl FnOnce()) {
        set_mode(self.callers_mode);
        callers_code();
        set_mode(self.callers_mode | FLUSH_BITS);
    }
}

impl Drop for Flush {
    fn drop(&mut self) {
        set_mode(self.callers_mode);
    }
}

#[cfg(target_arch = "x86_64")]
fn mode() -> u32 {
    let mut mode = 0u32;
    // SAFETY: stores four bytes to a local.
    unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
    mode
}

#[cfg(target_arch = "x86_64")]
fn set_mode(mode: u32) {
    // SAFETY: the mode is the caller's own, with at most the flush bits added. The arithmetic that
    // runs under it is in routines that are never inlined here, and is right in either mode.
    unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
}

#[cfg(not(target_arch = "x86_64"))]
fn mode() -> u32 {
    0
}

#[cfg(not(target_arch = "x86_64"))]
fn set_mode(_: u32) {}
