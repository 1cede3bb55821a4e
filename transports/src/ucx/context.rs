//! A UCX context, which holds the settings and the devices of one engine.

use std::ffi::CString;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::{fmt, ptr};

use kvferry_ucx_sys as sys;

use super::library::{Library, printed};
use super::settings::Settings;
use super::{AbsentDevices, Inventory, devices, resource_check};
use crate::TransportError;

/// The API version of the headers that the bindings came from.
const API_VERSION: (u32, u32) = (1, 13);

/// Before this version, UCX's default put is for host memory only.
pub(super) const PUTS_ON_DEVICES: (u32, u32, u32) = (1, 16, 0);

/// What a context may use of the network.
#[derive(Debug, Clone, Default)]
pub struct NetOptions {
    /// The user's list, which takes the place of `UCX_NET_DEVICES`.
    pub named: Option<String>,
    /// The RDMA ports to use if the user has named none. All are used if this is empty.
    pub nearest: Vec<String>,
    /// The TCP ports to listen on, unless `UCX_TCP_PORT_RANGE` names some.
    pub ports: Option<RangeInclusive<u16>>,
    /// Whether to use no network at all, whatever the `UCX_*` variables say.
    pub memory_only: bool,
}

/// One engine's UCX. Pools that it allocated keep it alive.
pub struct Context {
    pub(super) library: &'static Library,
    pub(super) handle: sys::ucp_context_h,
    pub(super) settings: Settings,
    /// The size of a UCX request, for the requests that we allocate ourselves.
    pub(super) request_size: usize,
    inventory: Inventory,
    absent_devices: Option<AbsentDevices>,
}

// SAFETY: the context is created with `mt_workers_shared`, so UCX locks it (U2).
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    /// Loads UCX and starts it. Unless devices are named, over TCP it uses only the interface
    /// that has `listen`.
    pub fn new(
        listen: IpAddr,
        NetOptions { named, nearest, ports, memory_only }: NetOptions,
    ) -> Result<Arc<Self>, TransportError> {
        // UCX aborts if it runs out of descriptors as it starts.
        resource_check::check_descriptors()?;
        let library = Library::get()?;
        if memory_only {
            return Self::for_memory_only(library).map(Arc::new);
        }
        let start = |nearest: &[String]| {
            let devices = devices::for_address(listen, nearest);
            let mut settings = Settings::from_environment(library.version, devices, nearest.len());
            settings.overrides.extend(named.clone().map(|named| ("NET_DEVICES".into(), named)));
            settings.listen_on(ports.clone(), library.version);
            let first = Self::start(library, settings)?;
            let revised = first.settings.revised_for(&first.inventory);
            revised.map_or(Ok(first), |settings| Self::start(library, settings))
        };
        let mut started = start(&nearest);
        // A container may list adapters that it has not been given.
        if !nearest.is_empty() && !started.as_ref().is_ok_and(Self::has_rdma) {
            started = start(&[]);
        }
        let known = started.as_ref().map(|context| context.inventory.devices_of(&[""]));
        let absent = AbsentDevices::find(named.as_deref(), &known.unwrap_or_default());
        if let Some(absent) = absent.clone().filter(|absent| absent.all) {
            return Err(absent.into());
        }
        let mut context = started?;
        context.absent_devices =
            absent.inspect(|reason| tracing::warn!(%reason, "UCX uses fewer devices"));
        Ok(Arc::new(context))
    }

    /// A context has no port until it has a worker, so the first one opens none.
    fn for_memory_only(library: &'static Library) -> Result<Self, TransportError> {
        let mut settings = Settings::from_environment(library.version, None, 0);
        settings.overrides.push(("NET_DEVICES".into(), "all".into()));
        let allowed = Self::start(library, settings.clone())?;
        if !allowed.inventory.has_shared_memory() {
            return Err(TransportError::NoSharedMemory);
        }
        settings.transports = Some(allowed.inventory.within_host().join(","));
        Self::start(library, settings)
    }

    /// A context for peers on this host, whose workers open no RDMA adapter. `None` where this one's
    /// open none either, or have no other way to such a peer.
    pub(crate) fn without_rdma(&self) -> Option<Arc<Self>> {
        let interfaces = self.inventory.devices_of(&["tcp"]).join(",");
        (self.has_rdma() && self.inventory.has_shared_memory() && !interfaces.is_empty())
            .then_some(())?;
        let mut settings = self.settings.clone();
        settings.overrides.retain(|(key, _)| key != "NET_DEVICES");
        settings.overrides.push(("NET_DEVICES".into(), interfaces));
        Self::start(self.library, settings).ok().map(Arc::new)
    }

    fn start(library: &'static Library, settings: Settings) -> Result<Self, TransportError> {
        let api = library.api();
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
            let report = printed(|stream| {
                api.ucp_config_print(config, stream, ptr::null(), sys::UCS_CONFIG_PRINT_CONFIG);
            });
            let adapted = settings.adapted_to(&report);
            let configured =
                settings.overrides.iter().chain(&adapted).try_for_each(|(key, value)| {
                    let [key, value] = [key, value].map(|s| CString::new(&**s).unwrap_or_default());
                    let status = api.ucp_config_modify(config, key.as_ptr(), value.as_ptr());
                    // Versions differ in the keys that they know, and only these are essential.
                    let is_essential = [c"NET_DEVICES", c"TLS"].contains(&&*key);
                    let taken = library.check("take a setting", status);
                    taken.or_else(|error| if is_essential { Err(error) } else { Ok(()) })
                });
            let (major, minor) = API_VERSION;
            let started = configured.and_then(|()| {
                let status = api.ucp_init_version(major, minor, &params, config, &raw mut handle);
                library.check("start", status)
            });
            api.ucp_config_release(config);
            started?;
        }
        // SAFETY: the context is live (U3), and the stream is open during the call.
        let report = printed(|stream| unsafe { api.ucp_context_print_info(handle, stream) });
        let inventory = Inventory::read(&report);
        let mut attributes = sys::ucp_context_attr_t {
            field_mask: sys::UCP_ATTR_FIELD_REQUEST_SIZE.into(),
            ..Default::default()
        };
        // SAFETY: the context is live (U3), and `attributes` follows U1.
        let status = unsafe { api.ucp_context_query(handle, &raw mut attributes) };
        let request_size = attributes.request_size;
        let context =
            Self { library, handle, settings, request_size, inventory, absent_devices: None };
        library.check("give the size of a request", status).map(|()| context)
    }

    /// The transports and devices that this context may use.
    pub fn inventory(&self) -> &Inventory {
        &self.inventory
    }

    /// The network devices that the user named and this context cannot use.
    pub fn absent_devices(&self) -> Option<&AbsentDevices> {
        self.absent_devices.as_ref()
    }

    /// Whether this context has an RDMA device.
    pub fn has_rdma(&self) -> bool {
        self.inventory.has(Inventory::RDMA)
    }

    /// The loaded library's version, such as `1.13.1`.
    pub fn version(&self) -> String {
        let (major, minor, patch) = self.library.version;
        format!("{major}.{minor}.{patch}")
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
        unsafe { self.library.api().ucp_cleanup(self.handle) };
    }
}
