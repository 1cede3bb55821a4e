//! Keeps UCX's warnings off the host's stdout, and puts them in errors and `tracing` events.

use std::cell::RefCell;
use std::env;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use kvferry_ucx_sys::libloading::os::unix::Library as Handle;

use crate::background;

const LEVEL_WARN: c_uint = 2;
const STOP: c_uint = 0;
const MAX_KEPT_BYTES: usize = 1024;

/// `ucs_log_func_t`. A `va_list` argument is a pointer on both x86-64 and AArch64.
type Handler = unsafe extern "C" fn(
    file: *const c_char,
    line: c_uint,
    function: *const c_char,
    level: c_uint,
    component: *const c_void,
    format: *const c_char,
    arguments: *mut c_void,
) -> c_uint;

unsafe extern "C" {
    fn vsnprintf(out: *mut c_char, len: usize, format: *const c_char, list: *mut c_void) -> c_int;
}

thread_local! {
    static WARNINGS: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Takes over UCX's log, unless the user has set it up.
pub(super) fn capture(library: &Handle) {
    if ["UCX_LOG_LEVEL", "UCX_LOG_FILE"].iter().any(|name| env::var_os(name).is_some()) {
        return;
    }
    // SAFETY: this is `ucs_log_push_handler`'s signature, and `forward` lives for ever.
    unsafe {
        if let Ok(push) = library.get::<unsafe extern "C" fn(Handler)>(b"ucs_log_push_handler") {
            push(forward);
        }
    }
}

/// The warnings and errors that UCX has logged on this thread since the last call.
pub(super) fn take_warnings() -> String {
    WARNINGS.try_with(RefCell::take).unwrap_or_default()
}

unsafe extern "C" fn forward(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: c_uint,
    _component: *const c_void,
    format: *const c_char,
    arguments: *mut c_void,
) -> c_uint {
    let mut buffer = [0_u8; 512];
    // SAFETY: UCX passes a format with its arguments, and the length bounds the write.
    unsafe { vsnprintf(buffer.as_mut_ptr().cast(), buffer.len(), format, arguments) };
    let text = CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy();
    let event = text.to_string();
    if level > LEVEL_WARN {
        background::log_without_waiting(move || tracing::debug!(target: "kvferry::ucx", "{event}"));
        return STOP;
    }
    background::log_without_waiting(move || tracing::warn!(target: "kvferry::ucx", "{event}"));
    let _ = WARNINGS.try_with(|kept| {
        let mut kept = kept.borrow_mut();
        if kept.len() < MAX_KEPT_BYTES {
            let separator = if kept.is_empty() { "" } else { "; " };
            kept.extend([separator, text.trim()]);
        }
    });
    STOP
}
