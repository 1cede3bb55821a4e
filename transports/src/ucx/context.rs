//! A UCX context, and the memory that it allocates.

use std::ffi::CString;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{fmt, slice};

use kvferry_ucx_sys as sys;

use super::library::Library;
use super::settings::Settings;
use super::{Export, Sealed};
use crate::TransportError;
use crate::memory::{Region, Span, check_room};

/// The API version of the headers that the bindings came from.
const API_VERSION: (u32, u32) = (1, 13);

/// One engine's UCX. Pools that it allocated keep it alive.
pub struct Context {
    pub(super) library: &'static Library,
    pub(super) handle: sys::ucp_context_h,
    pub(super) settings: Settings,
}

// SAFETY: the context is created with `mt_workers_shared`, so UCX locks it (U2).
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    /// Loads UCX and starts it. With `loopback`, it uses no other network device.
    pub fn new(loopback: bool) -> Result<Arc<Self>, TransportError> {
        let library = Library::get()?;
        let api = &library.api;
        let settings = Settings::from_environment(library.version, loopback);
        let params = sys::ucp_params_t {
            field_mask: u64::from(
                sys::UCP_PARAM_FIELD_FEATURES | sys::UCP_PARAM_FIELD_MT_WORKERS_SHARED,
            ),
            features: u64::from(
                sys::UCP_FEATURE_AM | sys::UCP_FEATURE_RMA | sys::UCP_FEATURE_WAKEUP,
            ),
            mt_workers_shared: 1,
            ..Default::default()
        };
        let (mut config, mut handle) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the strings and `params` (U1) outlive the calls, and `config` is released once,
        // after its last use (U3).
        unsafe {
            let status = api.ucp_config_read(ptr::null(), ptr::null(), &raw mut config);
            library.check("read its UCX_* settings", status)?;
            let configured = settings.overrides.iter().try_for_each(|(key, value)| {
                let [key, value] = [key, value].map(|s| CString::new(&**s).unwrap_or_default());
                let status = api.ucp_config_modify(config, key.as_ptr(), value.as_ptr());
                // Versions differ in the keys that they know, and only the devices are essential.
                let taken = library.check("take a setting", status);
                taken.or_else(|error| if *key == *c"NET_DEVICES" { Err(error) } else { Ok(()) })
            });
            let (major, minor) = API_VERSION;
            let started = configured.and_then(|()| {
                let status = api.ucp_init_version(major, minor, &params, config, &raw mut handle);
                library.check("start", status)
            });
            api.ucp_config_release(config);
            started?;
        }
        Ok(Arc::new(Self { library, handle, settings }))
    }

    /// The loaded library's version, such as `1.13.1`.
    pub fn version(&self) -> String {
        let (major, minor, patch) = self.library.version;
        format!("{major}.{minor}.{patch}")
    }

    /// Allocates `len` zeroed bytes, in shared memory where UCX has any.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Region, TransportError> {
        check_room(len)?;
        let allocation = Allocation::new(self, len)?;
        let span = Span { start: allocation.address()?, len };
        let export = Export::new(span, allocation.key()?);
        span.populate()?;
        // SAFETY: the memory is ours alone until `allocation` drops (M1, M3). UCX's last resort is
        // the heap, whose bytes are not zeroed.
        unsafe {
            span.start.write_bytes(0, len);
            Ok(Region::new(vec![span], allocation).exported(export))
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UCX {}", self.version())
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: workers and allocations hold an `Arc` of this, so they are gone (U3).
        unsafe { self.library.api.ucp_cleanup(self.handle) };
    }
}

struct Allocation {
    context: Arc<Context>,
    handle: sys::ucp_mem_h,
}

// SAFETY: the handle is used only in calls that take the context's lock (U2).
unsafe impl Send for Allocation {}
// SAFETY: as for `Send`.
unsafe impl Sync for Allocation {}

impl Allocation {
    fn new(context: &Arc<Context>, length: usize) -> Result<Self, TransportError> {
        let params = sys::ucp_mem_map_params_t {
            field_mask: u64::from(
                sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH | sys::UCP_MEM_MAP_PARAM_FIELD_FLAGS,
            ),
            length,
            flags: sys::UCP_MEM_MAP_ALLOCATE,
            ..Default::default()
        };
        let (library, mut handle) = (context.library, ptr::null_mut());
        // SAFETY: the context is live (U3), and `params` follows U1.
        let status = unsafe { library.api.ucp_mem_map(context.handle, &params, &raw mut handle) };
        library.check("allocate the memory", status)?;
        Ok(Self { context: Arc::clone(context), handle })
    }

    fn address(&self) -> Result<NonNull<u8>, TransportError> {
        let field_mask = u64::from(sys::UCP_MEM_ATTR_FIELD_ADDRESS);
        let mut attributes = sys::ucp_mem_attr_t { field_mask, ..Default::default() };
        let library = self.context.library;
        // SAFETY: the handle is live (U3), and `attributes` follows U1.
        let status = unsafe { library.api.ucp_mem_query(self.handle, &raw mut attributes) };
        library.check("find its allocation", status)?;
        NonNull::new(attributes.address.cast()).ok_or(TransportError::OutOfBounds)
    }

    fn key(&self) -> Result<Sealed, TransportError> {
        let Context { library, handle: context, .. } = *self.context;
        let (mut key, mut len) = (ptr::null_mut(), 0);
        // SAFETY: the handles are live, and the buffer is copied before its one release (U3).
        unsafe {
            let status =
                library.api.ucp_rkey_pack(context, self.handle, &raw mut key, &raw mut len);
            library.check("pack a memory key", status)?;
            let sealed = Sealed::new(slice::from_raw_parts(key.cast(), len));
            library.api.ucp_rkey_buffer_release(key);
            Ok(sealed)
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the region that used the memory is being dropped (M1, U3).
        unsafe { self.context.library.api.ucp_mem_unmap(self.context.handle, self.handle) };
    }
}
