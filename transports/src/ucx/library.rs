//! Loads libucp without disturbing the host program.

use std::ffi::{CStr, OsString};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::sync::OnceLock;
use std::{env, ptr, thread};

use kvferry_ucx_sys::libloading::os::unix::{Library as Handle, RTLD_NOW};
use kvferry_ucx_sys::{FILE, UCS_OK, Ucp, ucs_status_t};

use super::exit::{self, CallGuard};
use super::logging;
use crate::TransportError;

const OLDEST_VERSION: (u32, u32) = (1, 13);
/// A context lists up to 128 resources, a line each.
const MAX_PRINTED_BYTES: usize = 32 << 10;

/// Signals that libucs takes over as it loads, by the variable with which a user asks for that.
const CLAIMED_SIGNALS: [(&str, &[libc::c_int]); 2] = [
    ("UCX_HANDLE_ERRORS", &[libc::SIGILL, libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE]),
    ("UCX_DEBUG_SIGNO", &[libc::SIGHUP]),
];

pub(super) struct Library {
    api: Ucp,
    pub(super) version: (u32, u32, u32),
}

/// libucp's functions. The process's exit waits for whoever holds this, so hold it only for a call.
pub(super) struct Api<'a> {
    functions: &'a Ucp,
    _guard: CallGuard,
}

impl Deref for Api<'_> {
    type Target = Ucp;

    fn deref(&self) -> &Ucp {
        self.functions
    }
}

impl Library {
    /// The process's one libucp: `KVFERRY_UCX_LIB`, or else the system's.
    pub(super) fn get() -> Result<&'static Self, TransportError> {
        static LOADED: OnceLock<Result<Library, TransportError>> = OnceLock::new();
        let load = || {
            if would_replace_malloc() {
                return Err(TransportError::MallocHooks);
            }
            let name = env::var_os("KVFERRY_UCX_LIB").filter(|name| !name.is_empty());
            let name = name.unwrap_or_else(|| "libucp.so.0".into());
            let library = name.to_string_lossy().into_owned();
            // libucs replaces the signal stack of the thread that loads it, so a temporary thread
            // loads it.
            let loader = thread::Builder::new().spawn(move || Self::load(&name));
            let loaded = loader.map_err(|error| error.to_string()).and_then(|loader| {
                loader.join().unwrap_or_else(|_| Err("the loading thread panicked".into()))
            });
            loaded.map_err(|reason| TransportError::Load { library, reason })
        };
        LOADED.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    fn load(name: &OsString) -> Result<Self, String> {
        exit::install_handlers();
        let _guard = CallGuard::enter();
        // SAFETY: `RTLD_NOLOAD` runs no code; it only finds a library that is loaded already.
        let shared = unsafe { Handle::open(Some(name), RTLD_NOW | libc::RTLD_NOLOAD) }.is_ok();
        let handle = keeping_signal_handlers(|| {
            // SAFETY: libucp's initialisers are sound to run, and it is never unloaded (U1).
            unsafe { Handle::open(Some(name), RTLD_NOW | libc::RTLD_NODELETE) }
        });
        let handle = handle.map_err(|error| error.to_string())?;
        if !shared {
            logging::capture(&handle);
        }
        // SAFETY: the bindings describe the ABI that every libucp.so.0 since 1.13 keeps.
        let api = unsafe { Ucp::from_library(handle) }.map_err(|error| error.to_string())?;
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: the call only writes the three numbers.
        unsafe { api.ucp_get_version(&raw mut major, &raw mut minor, &raw mut patch) };
        if (major, minor) < OLDEST_VERSION {
            return Err(format!("it is UCX {major}.{minor}, and kvferry needs 1.13 or later"));
        }
        Ok(Self { api, version: (major, minor, patch) })
    }

    pub(super) fn api(&self) -> Api<'_> {
        Api { functions: &self.api, _guard: CallGuard::enter() }
    }

    pub(super) fn check(
        &self,
        action: &'static str,
        status: ucs_status_t,
    ) -> Result<(), TransportError> {
        let logged = logging::take_warnings();
        if status == UCS_OK {
            return Ok(());
        }
        // SAFETY: UCX returns a static string for any status.
        let name = unsafe { CStr::from_ptr(self.api.ucs_status_string(status)) }.to_string_lossy();
        let reason = if logged.is_empty() { name.into() } else { format!("{name} ({logged})") };
        Err(TransportError::Ucx { action, reason })
    }
}

/// What one of UCX's `print_info` calls writes to a stream.
pub(super) fn printed(print: impl FnOnce(*mut FILE)) -> String {
    let mut text = vec![0_u8; MAX_PRINTED_BYTES];
    // SAFETY: the stream writes within `text`, short of its last NUL, and is closed once (U3),
    // before `text` is read.
    unsafe {
        let stream = libc::fmemopen(text.as_mut_ptr().cast(), text.len() - 1, c"w".as_ptr());
        if !stream.is_null() {
            print(stream.cast());
            libc::fclose(stream);
        }
    }
    CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into()
}

/// Whether UCX is set to replace `malloc`. That has caused a deadlock in UCX 1.13, and a corrupt
/// heap in 1.22.
fn would_replace_malloc() -> bool {
    let is = |name, values: &[&str]| {
        env::var(name).is_ok_and(|set| values.iter().any(|value| set.eq_ignore_ascii_case(value)))
    };
    is("UCX_MEM_MMAP_HOOK_MODE", &["reloc"]) && !is("UCX_MEM_MALLOC_RELOC", &["n", "no", "0"])
}

/// Restores the host's signal handlers after `load`. Setting UCX's variables instead would race
/// with the host's other threads.
fn keeping_signal_handlers<T>(load: impl FnOnce() -> T) -> T {
    let unasked = CLAIMED_SIGNALS.iter().filter(|(variable, _)| env::var_os(variable).is_none());
    let saved: Vec<_> = (unasked.flat_map(|(_, signals)| *signals))
        .filter_map(|&signal| {
            let mut action = MaybeUninit::<libc::sigaction>::zeroed();
            // SAFETY: with no new action, the call only writes the current one.
            let status = unsafe { libc::sigaction(signal, ptr::null(), action.as_mut_ptr()) };
            (status == 0).then_some((signal, action))
        })
        .collect();
    let loaded = load();
    for (signal, action) in saved {
        // SAFETY: this is the action that the host had installed a moment ago.
        unsafe { libc::sigaction(signal, action.as_ptr(), ptr::null_mut()) };
    }
    loaded
}
