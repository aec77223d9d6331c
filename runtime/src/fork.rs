//! Has the system tell [`tensmith_ir::fork`] of each fork, from the moment that the library is loaded.

use tensmith_ir::fork;

// Locks are taken from the first named size on, so no later call would be early enough.
#[used]
#[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
#[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = ".init_array"))]
static AT_LOAD: extern "C" fn() = register;

extern "C" fn register() {
    // SAFETY: the handlers only use atomics and yield, which is allowed on both sides of a fork.
    unsafe {
        libc::pthread_atfork(Some(fork::before), Some(fork::after_in_parent), Some(fork::after_in_child))
    };
}
