//! An engine's settings.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kvferry_actors::engine::Settings;
use kvferry_actors::errors::check_limit;
use kvferry_actors::{Address, Authentication, limits};
use kvferry_transports::ConfinePermit;
use kvferry_transports::memory::RegionPermit;
use kvferry_transports::memory::cuda::{self, CopyOptions};
use kvferry_transports::topology::Placement;
use kvferry_transports::ucx::NetOptions;
use opentelemetry::global::BoxedTracer;
use opentelemetry::metrics::MeterProvider;
use opentelemetry::trace::{Tracer, TracerProvider};

use crate::credentials::{Secret, Sources, Watcher};
use crate::environment::{self, variable};
use crate::telemetry::{self, Membership, Options, Telemetry};
use crate::{
    Error, Group, Lane, Model, Parallelism, Progress, Shard, StoreConfig, TlsConfig, TraceLevel,
    Transport,
};

/// More threads than this gain little, since a copy is bound by memory.
const DEFAULT_MAX_COPY_THREADS: usize = 4;

/// How to start an [`Engine`](crate::Engine).
#[derive(Debug, Clone)]
#[must_use]
pub struct Config {
    model: Model,
    shard: Option<Shard>,
    listen: SocketAddr,
    advertise: Option<String>,
    ports: Option<RangeInclusive<u16>>,
    secret: Option<Secret>,
    tls: Option<TlsConfig>,
    /// Whether the rank's group talks between hosts without TLS.
    has_plain_group: bool,
    #[cfg(feature = "http")]
    pub(crate) http: Option<SocketAddr>,
    transport: Option<Transport>,
    lane: Option<Lane>,
    checksums: bool,
    progress: Progress,
    timeout: Duration,
    max_sessions: usize,
    copy_threads: Option<usize>,
    tcp_streams: Option<usize>,
    device: Option<u32>,
    copy_options: CopyOptions,
    net_devices: Option<String>,
    cpus: Vec<usize>,
    pub(crate) store: Option<StoreConfig>,
    #[cfg(feature = "directory")]
    pub(crate) directory: Option<crate::DirectoryConfig>,
    pub(crate) telemetry: Options,
}

impl Config {
    /// The defaults, for one rank that holds the whole of `model`.
    pub fn new(model: Model) -> Self {
        Self {
            model,
            shard: None,
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            advertise: None,
            ports: None,
            secret: None,
            tls: None,
            has_plain_group: false,
            #[cfg(feature = "http")]
            http: None,
            transport: None,
            lane: None,
            checksums: false,
            progress: Progress::Thread,
            timeout: Duration::from_secs(60),
            max_sessions: 16_384,
            copy_threads: None,
            tcp_streams: None,
            device: None,
            copy_options: CopyOptions::default(),
            net_devices: None,
            cpus: Vec::new(),
            store: None,
            #[cfg(feature = "directory")]
            directory: None,
            telemetry: Options::default(),
        }
    }

    /// The part of the model that this rank holds, from [`Parallelism::shard`].
    pub fn shard(self, shard: Shard) -> Self {
        Self { shard: Some(shard), ..self }
    }

    /// Where to listen for peers. Defaults to a free port on loopback. Unless `UCX_NET_DEVICES`
    /// says otherwise, UCX uses this address's interface and, beyond loopback, the RDMA ports
    /// nearest to the [`device`](Self::device), or else all.
    ///
    /// Any other address needs a [`secret`](Self::secret), [`tls`](Self::tls) or
    /// [`insecure`](Self::insecure).
    pub fn listen(self, address: SocketAddr) -> Self {
        Self { listen: address, ..self }
    }

    /// What peers should hint at, as a host name or an IP address, with a port if that differs from
    /// the one listened on. Defaults to `KVFERRY_ADVERTISE`, or else to the address listened on, or
    /// for a wildcard to this host's address on its default route.
    pub fn advertise(self, host: impl Into<String>) -> Self {
        Self { advertise: Some(host.into()), ..self }
    }

    /// The range of every port that the engine picks: its own and that for HTTP, where those are
    /// given as 0, and one for each peer that UCX serves. Defaults to `KVFERRY_PORTS`, as in
    /// `7000-7031`, or else to any.
    pub fn ports(self, ports: RangeInclusive<u16>) -> Self {
        Self { ports: Some(ports), ..self }
    }

    /// Serves Prometheus metrics at `/metrics`, and the [health](crate::Engine::health) at `/livez`
    /// and `/readyz`, to whoever asks. Defaults to `KVFERRY_HTTP`, or else to nowhere.
    #[cfg(feature = "http")]
    pub fn http(self, address: SocketAddr) -> Self {
        Self { http: Some(address), ..self }
    }

    /// Deals only with peers that prove the same secret, of at least 16 bytes. Defaults to
    /// `KVFERRY_SECRET`.
    ///
    /// This guards the handshake alone. Without [`tls`](Self::tls), UCX's own ports trust the
    /// network, and nothing is encrypted.
    pub fn secret(self, secret: impl Into<Vec<u8>>) -> Self {
        Self { secret: Some(Secret::Given(Authentication::Secrets(vec![secret.into()]))), ..self }
    }

    /// As [`secret`](Self::secret), from a text file that may change while the engine runs. Defaults
    /// to `KVFERRY_SECRET_FILE`. Each line is a secret that is accepted, and the engine dials with
    /// the first.
    pub fn secret_file(self, path: impl Into<PathBuf>) -> Self {
        Self { secret: Some(Secret::File(path.into())), ..self }
    }

    /// Puts mutual TLS on every connection, and refuses peers that have none. UCX then keeps to
    /// shared memory, so peers on other hosts get the built-in TCP and no RDMA.
    ///
    /// Defaults to `KVFERRY_TLS_CERTIFICATE`, `_KEY`, `_AUTHORITY` and `_PEER_NAME`. Without the
    /// Cargo feature `tls`, an engine that is asked for it does not start.
    pub fn tls(self, tls: TlsConfig) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// Admits whoever can reach the address, to read and write the cache. `KVFERRY_INSECURE=1`
    /// does the same.
    pub fn insecure(self) -> Self {
        Self { secret: Some(Secret::Given(Authentication::Anyone)), ..self }
    }

    /// Insists on one transport. By default a peer gets UCX if that has shared memory or RDMA to it,
    /// and otherwise the built-in TCP. If UCX does not start at all, the reason is in
    /// [`Engine::fallback`](crate::Engine::fallback).
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport: Some(transport), ..self }
    }

    /// Insists on one lane, and refuses transfers that cannot use it. By default each pair of
    /// pools gets the fastest that it can.
    pub fn lane(self, lane: Lane) -> Self {
        Self { lane: Some(lane), ..self }
    }

    /// Compares a CRC-32 of each chunk between the two pools, in every transfer to or from this
    /// engine. Off by default, since each end then reads every byte again from its cache.
    pub fn checksums(self, checksums: bool) -> Self {
        Self { checksums, ..self }
    }

    /// Which threads run the engine's loop. With [`Progress::Caller`], call
    /// [`Engine::poll_once`](crate::Engine::poll_once) from the stack's own loop.
    pub fn progress(self, progress: Progress) -> Self {
        Self { progress, ..self }
    }

    /// How long an offer or a delivery may take, unless its [`Request`](crate::Request) says.
    /// Defaults to 60 seconds. An offer that nobody claims keeps its pins this long.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The most sessions at once; also the most unused hints, and requests that wait for an offer.
    /// Defaults to 16,384. Each takes a few kilobytes and its keys.
    pub fn max_sessions(self, sessions: usize) -> Self {
        Self { max_sessions: sessions, ..self }
    }

    /// Threads that share a large copy: on the mapped lane, the one in the engine's loop included,
    /// on the read lane for each source, and on the staged lane. Defaults to the number of cores, up to 4. They run only
    /// during such a copy.
    pub fn copy_threads(self, threads: usize) -> Self {
        Self { copy_threads: Some(threads), ..self }
    }

    /// Sockets, with a thread each, over which the built-in TCP transport stripes large transfers.
    /// Defaults to [`copy_threads`](Self::copy_threads), and is at most 16. Two engines take the
    /// smaller of their numbers. With 0, everything shares one socket and the engine's loop.
    pub fn tcp_streams(self, streams: usize) -> Self {
        Self { tcp_streams: Some(streams), ..self }
    }

    /// The GPU that this rank serves. The engine then uses the RDMA adapters nearest to it, and keeps
    /// its threads and pinned memory on its NUMA node. Defaults to the GPU whose context is current on
    /// the thread that starts the engine, if any. Pools may still be on any device.
    pub fn device(self, device: u32) -> Self {
        Self { device: Some(device), ..self }
    }

    /// The most SMs that one of the engine's kernels takes from the model. Defaults to a quarter of
    /// the GPU's, or 8 for a kernel that waits on PCIe. With fewer, copies on a GPU take longer.
    pub fn gpu_sms(mut self, sms: u32) -> Self {
        self.copy_options.sms = Some(sms);
        self
    }

    /// Moves bytes between a GPU and the host by the GPU's copy engines, so that kernels take SMs
    /// only to gather and scatter on the device. Off by default, since it takes more calls into the
    /// driver, and 4 MiB more of device memory for each stream.
    pub fn copy_engines(mut self, copy_engines: bool) -> Self {
        self.copy_options.copy_engines = copy_engines;
        self
    }

    /// The network devices for UCX, as in `mlx5_0:1,mlx5_1:1`, in place of `UCX_NET_DEVICES` and of
    /// those nearest to the [`device`](Self::device). Puts are striped over the best two.
    pub fn net_devices(self, devices: impl Into<String>) -> Self {
        Self { net_devices: Some(devices.into()), ..self }
    }

    /// Keeps the engine's threads on these CPUs, and its own buffers on their NUMA node. Defaults to
    /// those of the [`device`](Self::device)'s node, as far as the thread that starts the engine may
    /// use them, and otherwise to all that it may.
    pub fn cpus(self, cpus: impl IntoIterator<Item = usize>) -> Self {
        Self { cpus: cpus.into_iter().collect(), ..self }
    }

    /// Gives the engine a block store. Without one it starts no thread and takes no memory for it.
    pub fn store(self, store: StoreConfig) -> Self {
        Self { store: Some(store), ..self }
    }

    /// Publishes what the store holds, if there is one. A delivery or a fetch with no hint then takes
    /// what this rank lacks from the groups that the directory names.
    ///
    /// The engine starts and works even if the directory's server cannot be reached.
    #[cfg(feature = "directory")]
    pub fn directory(self, directory: crate::DirectoryConfig) -> Self {
        Self { directory: Some(directory), ..self }
    }

    /// A folder for `rank_N_send.csv` and `rank_N_recv.csv`, with a row of phase times for each
    /// session. Defaults to `KVFERRY_TIME_OUTPUT_PATH`, or else `TRTLLM_KVCACHE_TIME_OUTPUT_PATH`.
    pub fn time_output(mut self, folder: impl Into<PathBuf>) -> Self {
        self.telemetry.time_output = Some(folder.into());
        self
    }

    /// How much to trace. Defaults to `KVFERRY_TRACE_LEVEL`, or else to [`TraceLevel::Low`] if there
    /// is somewhere to send it: a capture, a provider, or a collector that `OTEL_*` names.
    pub fn trace_level(mut self, level: TraceLevel) -> Self {
        self.telemetry.level = Some(level);
        self
    }

    /// A folder in which to write this rank's spans as OTLP JSON lines, for `kvferry trace`.
    /// Defaults to `KVFERRY_CAPTURE_PATH`.
    pub fn capture(mut self, folder: impl Into<PathBuf>) -> Self {
        self.telemetry.capture = Some(folder.into());
        self
    }

    /// Makes spans with the stack's own provider, from `opentelemetry` 0.33, and exports none. A
    /// delivery's span starts on the thread that submits it, and all else on a thread of kvferry's.
    pub fn tracer_provider<P>(mut self, provider: &P) -> Self
    where
        P: TracerProvider<Tracer: Tracer<Span: Send + Sync + 'static> + Send + Sync + 'static>,
    {
        let tracer = provider.tracer_with_scope(telemetry::scope());
        self.telemetry.tracer = Some(Arc::new(BoxedTracer::new(Box::new(tracer))));
        self
    }

    /// Makes metrics with the stack's own provider, from `opentelemetry` 0.33, and exports none.
    pub fn meter_provider(mut self, provider: &impl MeterProvider) -> Self {
        self.telemetry.meter = Some(provider.meter_with_scope(telemetry::scope()));
        self
    }

    /// Makes this a rank of `group`: it listens on a free port of [`Group::host`], stamps times by
    /// the group's clock, and names its files by its rank there, not by the shard's. It takes
    /// the group's TLS, unless it is given its own.
    pub fn group(mut self, group: &Group) -> Self {
        let (job, rank, size, clock) = (group.job, group.rank(), group.size(), group.clock());
        self.telemetry.membership = Some(Membership { job, rank, size, clock });
        self.has_plain_group = group.tls().is_none() && !group.host().is_loopback();
        self.tls = self.tls.or(group.tls().cloned());
        self.listen((group.host(), 0).into())
    }

    pub(crate) fn resolve(self) -> Result<Resolved, Error> {
        let Self { model, listen, transport, lane, checksums, timeout, max_sessions, .. } = self;
        if transport == Some(Transport::Tcp) && lane.is_some_and(|lane| lane != Lane::Packed) {
            return Err(Error::Config(
                "the built-in TCP transport has only the packed lane".into(),
            ));
        }
        let sources = Sources::new(self.secret, self.tls)?;
        let tls = sources.tls.clone();
        if tls.is_some() && self.has_plain_group {
            let reason = "the engine has TLS and its group has none; use `Group::join_with_tls`";
            return Err(Error::Config(reason.into()));
        }
        let watcher = Watcher::new(sources)?;
        watcher.current.get().authentication.check(listen.ip())?;
        // A pod's variable also reaches engines that listen on loopback, which its name cannot reach.
        let applies = self.advertise.is_some() || !listen.ip().is_loopback();
        let advertise = self.advertise.or_else(|| variable("KVFERRY_ADVERTISE"));
        let advertise = advertise.as_deref().map(advertised).transpose()?.filter(|_| applies);
        let ports = environment::ports(self.ports)?;
        let shard = self.shard.map_or_else(|| Parallelism::default().shard(&model, 0), Ok)?;
        if self.copy_options.sms == Some(0) {
            return Err(Error::Config(
                "a kernel needs an SM; give `Config::gpu_sms` 1 or more".into(),
            ));
        }
        let gpu = self.device.or_else(cuda::current_device).map(cuda::pci_address).transpose()?;
        let placement = gpu.as_deref().map(Placement::near).unwrap_or_default();
        let cpus = if self.cpus.is_empty() { placement.usable_cpus() } else { self.cpus };
        let cores = || {
            NonZero::new(cpus.len())
                .or(std::thread::available_parallelism().ok())
                .map_or(1, NonZero::get)
        };
        let copy_threads =
            self.copy_threads.unwrap_or_else(|| cores().min(DEFAULT_MAX_COPY_THREADS));
        let tcp_streams = self.tcp_streams.unwrap_or(copy_threads.min(limits::TCP_STREAMS));
        check_limit("TCP streams (`Config::tcp_streams`)", tcp_streams, limits::TCP_STREAMS)?;

        let telemetry = Telemetry::new(self.telemetry, shard.rank())?;
        let trace_level = telemetry.as_deref().map(Telemetry::level).unwrap_or_default();
        let (model, observer) = (Arc::new(model), telemetry.clone().map(|it| it as _));
        // SAFETY: only the engine gets the permit, and the public API exposes no region. Sessions
        // and guards touch only the slots that they have leased, and the store's workers only those
        // that its index has given them (M3).
        let permit = unsafe { RegionPermit::new() };
        // SAFETY: the loop's only thread-local state is what `Confined` lends with it, and lists of
        // wakers and texts, which are `Send`. It keeps no guard between two passes (L1).
        let confine_permit = unsafe { ConfinePermit::new() };
        let settings = Settings {
            model,
            shard,
            listen,
            advertise,
            ports: ports.clone(),
            credentials: Arc::clone(&watcher.current),
            transport,
            lane,
            checksums,
            progress: self.progress,
            timeout,
            max_sessions,
            copy_threads,
            tcp_streams,
            serves_a_gpu: gpu.is_some(),
            copy_options: self.copy_options,
            net_options: NetOptions {
                named: self.net_devices,
                nearest: placement.ports,
                ports,
                memory_only: tls.is_some(),
            },
            cpus,
            trace_level,
            observer,
            locator: None,
            permit,
            confine_permit,
        };
        Ok(Resolved { settings, telemetry, watcher })
    }
}

/// What an engine is made from.
pub(crate) struct Resolved {
    pub(crate) settings: Settings,
    pub(crate) telemetry: Option<Arc<Telemetry>>,
    pub(crate) watcher: Watcher,
}

/// A host with no port gets 0.
fn advertised(host: &str) -> Result<Address, Error> {
    let bare_ip = host.parse().map(|ip: IpAddr| Address::Ip((ip, 0).into()));
    match bare_ip.or_else(|_| host.parse()).or_else(|_| format!("{host}:0").parse()) {
        Ok(Address::Ip(address)) if address.ip().is_unspecified() => None,
        parsed => parsed.ok(),
    }
    .ok_or_else(|| {
        Error::Config(format!(
            "`{host}` cannot be advertised; give `Config::advertise` or KVFERRY_ADVERTISE a name or \
             an IP address at which peers reach this engine, with a port if need be"
        ))
    })
}
