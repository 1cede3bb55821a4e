//! One rank's engine, and its settings.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use kvferry::{Config, Error, Lane, Parallelism, PoolSpec, Progress, Stats, Transport};
use pyo3::prelude::*;
use pyo3::types::{PyRange, PyTuple};

use crate::arguments::{BytesOrText, address, choice, range, seconds};
use crate::blocks::{Blocks, IdOrRequest};
use crate::directory::DirectoryConfig;
use crate::errors::{ConfigError, exception};
use crate::model::Model;
use crate::pool::{Pool, SharedBuffer};
use crate::process::{self, Local, lock};
use crate::store::{Store, StoreEvents};
use crate::stream::OfferStream;
use crate::tensors::{self, PlaneName};
use crate::tls::TlsConfig;
use crate::transfer::{Claim, Drain, Transfer};
use crate::waiting::{wait, waker_of_this_thread};
use crate::{logging, results};

/// Each call shares the engine for as long as it lasts, and a shutdown takes it out.
type Running = Mutex<Option<Arc<kvferry::Engine>>>;

static ENGINES: Mutex<Vec<Weak<Running>>> = Mutex::new(Vec::new());
/// The threads of shutdowns, which go on after Ctrl-C has ended the wait for them.
static DRAINS: Mutex<Vec<JoinHandle<()>>> = Mutex::new(Vec::new());

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Engine(Local<Arc<Running>>);

impl Engine {
    fn running(&self) -> PyResult<Arc<kvferry::Engine>> {
        lock(self.0.get()?).clone().ok_or_else(|| exception(Error::Shutdown))
    }
}

#[pymethods]
impl Engine {
    #[new]
    #[pyo3(signature = (
        model, *, tp = 1, pp = 1, dp = 1, cp = 1, interleave = 1, stage_layers = None, rank = 0,
        listen = None,
        advertise = None, ports = None, http = None, secret = None, secret_file = None,
        insecure = false, tls = None, transport = None, lane = None, checksums = false,
        timeout = None, max_sessions = None, copy_threads = None, tcp_streams = None,
        progress = "thread", device = None, gpu_sms = None, copy_engines = false, net_devices = None,
        cpus = Vec::new(), store = None, directory = None, time_output = None, capture = None
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        py: Python<'_>,
        model: &Model,
        tp: u32,
        pp: u32,
        dp: u32,
        cp: u32,
        interleave: u32,
        stage_layers: Option<Vec<u32>>,
        rank: u32,
        listen: Option<&str>,
        advertise: Option<String>,
        ports: Option<(u16, u16)>,
        http: Option<&str>,
        secret: Option<BytesOrText>,
        secret_file: Option<PathBuf>,
        insecure: bool,
        tls: Option<&TlsConfig>,
        transport: Option<&str>,
        lane: Option<&str>,
        checksums: bool,
        timeout: Option<f64>,
        max_sessions: Option<usize>,
        copy_threads: Option<usize>,
        tcp_streams: Option<usize>,
        progress: &str,
        device: Option<u32>,
        gpu_sms: Option<u32>,
        copy_engines: bool,
        net_devices: Option<String>,
        cpus: Vec<usize>,
        store: Option<&Store>,
        directory: Option<&DirectoryConfig>,
        time_output: Option<PathBuf>,
        capture: Option<PathBuf>,
    ) -> PyResult<Self> {
        if u8::from(insecure) + u8::from(secret.is_some()) + u8::from(secret_file.is_some()) > 1 {
            return Err(ConfigError::new_err(
                "give only one of `secret`, `secret_file` and `insecure`",
            ));
        }
        let group = Parallelism::new(tp, pp).attention_dp(dp).context(cp, interleave);
        let group = stage_layers.into_iter().fold(group, Parallelism::stage_layers);
        let shard = group.shard(&model.0, rank).map_err(exception)?;
        let transport =
            transport.map(|it| choice("transport", it, &[Transport::Ucx, Transport::Tcp]));
        let lane = lane.map(|it| {
            choice("lane", it, &[Lane::Packed, Lane::Mapped, Lane::Put, Lane::Read, Lane::Staged])
        });
        let progress = choice("progress", progress, &[Progress::Thread, Progress::Caller])?;
        let mut config = Config::new(model.0.clone()).shard(shard).checksums(checksums).cpus(cpus);
        config = listen.map(address).transpose()?.into_iter().fold(config, Config::listen);
        config = secret.iter().map(AsRef::<[u8]>::as_ref).fold(config, Config::secret);
        config = advertise.into_iter().fold(config, Config::advertise);
        config = ports.map(|(first, last)| first..=last).into_iter().fold(config, Config::ports);
        config = http.map(address).transpose()?.into_iter().fold(config, Config::http);
        config = secret_file.into_iter().fold(config, Config::secret_file);
        config = tls.map(|it| it.0.clone()).into_iter().fold(config, Config::tls);
        config = if insecure { config.insecure() } else { config };
        config = transport.transpose()?.into_iter().fold(config, Config::transport);
        config = lane.transpose()?.into_iter().fold(config, Config::lane);
        config = timeout.map(seconds).transpose()?.into_iter().fold(config, Config::timeout);
        config = max_sessions.into_iter().fold(config, Config::max_sessions);
        config = copy_threads.into_iter().fold(config, Config::copy_threads);
        config = tcp_streams.into_iter().fold(config.progress(progress), Config::tcp_streams);
        config = device.into_iter().fold(config, Config::device);
        config = gpu_sms.into_iter().fold(config.copy_engines(copy_engines), Config::gpu_sms);
        config = net_devices.into_iter().fold(config, Config::net_devices);
        config = store.map(|it| it.0.clone()).into_iter().fold(config, Config::store);
        config = directory.map(|it| it.0.clone()).into_iter().fold(config, Config::directory);
        config = time_output.into_iter().fold(config, Config::time_output);
        config = capture.into_iter().fold(config, Config::capture);

        process::claim()?;
        logging::install();
        let engine = py.detach(|| kvferry::Engine::start(config)).map_err(exception)?;
        let (running, mut engines) = (Arc::new(Mutex::new(Some(Arc::new(engine)))), lock(&ENGINES));
        engines.retain(|engine| engine.strong_count() > 0);
        engines.push(Arc::downgrade(&running));
        Ok(Self(Local::new(running)))
    }

    #[getter]
    fn address(&self) -> PyResult<String> {
        Ok(self.running()?.address().to_string())
    }

    #[getter]
    fn advertised(&self) -> PyResult<String> {
        Ok(self.running()?.advertised())
    }

    #[getter]
    fn http_address(&self) -> PyResult<Option<String>> {
        Ok(self.running()?.http_address().map(|it| it.to_string()))
    }

    fn health<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let health = self.running()?.health();
        results::health(py, health)
    }

    fn drain(&self, timeout: f64) -> PyResult<Drain> {
        Ok(Drain(Local::new(self.running()?.drain(seconds(timeout)?))))
    }

    fn draining_sources(&self) -> PyResult<Vec<String>> {
        Ok(self.running()?.draining_sources())
    }

    #[getter]
    fn incarnation(&self) -> PyResult<u64> {
        Ok(self.running()?.incarnation())
    }

    #[getter]
    fn layers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyRange>> {
        let layers = self.running()?.shard().layers();
        PyRange::new(py, layers.start as isize, layers.end as isize)
    }

    #[getter]
    fn ucx_version(&self) -> PyResult<Option<String>> {
        Ok(self.running()?.ucx_version())
    }

    #[getter]
    fn fallback(&self) -> PyResult<Option<String>> {
        Ok(self.running()?.fallback().map(Error::to_string))
    }

    fn poll_once(&self, py: Python<'_>) -> PyResult<bool> {
        let engine = self.running()?;
        Ok(py.detach(move || engine.poll_once()))
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let stats = self.running()?.stats();
        results::stats(py, &stats)
    }

    #[pyo3(signature = (slots, block_tokens, *, layout = "nhd", device = None, component_slots = None))]
    fn allocate(
        &self,
        py: Python<'_>,
        slots: u32,
        block_tokens: u32,
        layout: &str,
        device: Option<u32>,
        component_slots: Option<BTreeMap<String, u32>>,
    ) -> PyResult<Pool> {
        let mut spec =
            PoolSpec::new(slots, block_tokens).layout(layout.parse().map_err(exception)?);
        spec = device.into_iter().fold(spec, PoolSpec::device);
        for (component, slots) in component_slots.into_iter().flatten() {
            spec = spec.component_slots(component, slots);
        }
        let engine = self.running()?;
        Ok(Pool(Local::new(py.detach(move || engine.allocate(&spec)).map_err(exception)?)))
    }

    fn allocate_shared(&self, py: Python<'_>, nbytes: usize) -> PyResult<SharedBuffer> {
        let engine = self.running()?;
        let buffer = py.detach(move || engine.allocate_shared(nbytes)).map_err(exception)?;
        Ok(SharedBuffer(Local::new(buffer)))
    }

    #[pyo3(signature = (tensors, *, block_tokens = None, shared_slots = false))]
    fn register(
        &self,
        py: Python<'_>,
        tensors: BTreeMap<PlaneName, Bound<'_, PyAny>>,
        block_tokens: Option<u32>,
        shared_slots: bool,
    ) -> PyResult<Pool> {
        let pool = tensors::register(py, &*self.running()?, tensors, (block_tokens, shared_slots))?;
        Ok(Pool(Local::new(pool)))
    }

    fn offer(&self, request: IdOrRequest<'_>, blocks: &Blocks) -> PyResult<Transfer> {
        self.running()?.offer(request, blocks.cloned()?).map(Transfer::from).map_err(exception)
    }

    fn stream(&self, request: IdOrRequest<'_>, blocks: &Blocks) -> PyResult<OfferStream> {
        let stream = self.running()?.stream(request, blocks.cloned()?).map_err(exception)?;
        Ok(OfferStream(Local::new(Mutex::new(Some(stream)))))
    }

    fn hint(&self, request_id: &str, sources: Vec<String>) -> PyResult<()> {
        self.running()?.hint_hosts(request_id, &sources).map_err(exception)
    }

    fn drop_hint(&self, request_id: &str) -> PyResult<()> {
        self.running().map(|engine| engine.drop_hint(request_id))
    }

    fn deliver(&self, request: IdOrRequest<'_>, blocks: &Blocks) -> PyResult<Transfer> {
        self.running()?.deliver(request, blocks.cloned()?).map(Transfer::from).map_err(exception)
    }

    fn abort(&self, request_id: &str) -> PyResult<()> {
        self.running()?.abort(request_id).map_err(exception)
    }

    fn renew(&self, request_id: &str) -> PyResult<()> {
        self.running()?.renew(request_id).map_err(exception)
    }

    fn deposit(&self, request: IdOrRequest<'_>, blocks: &Blocks) -> PyResult<Transfer> {
        self.running()?.deposit(request, blocks.cloned()?).map(Transfer::from).map_err(exception)
    }

    fn query(&self, keys: Vec<BytesOrText>) -> PyResult<Vec<Option<String>>> {
        let tiers = self.running()?.query(keys).map_err(exception)?;
        Ok(tiers.into_iter().map(|tier| tier.map(|it| it.to_string())).collect())
    }

    fn lookup<'py>(
        &self,
        keys: Vec<BytesOrText>,
        tokens: &Bound<'py, PyRange>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let found = self.running()?.lookup(keys, range(tokens)?).map_err(exception)?;
        results::lookup(tokens.py(), &found)
    }

    fn clear_store(&self, py: Python<'_>) -> PyResult<()> {
        let engine = self.running()?;
        py.detach(move || engine.clear_store()).map_err(exception)
    }

    fn remove(&self, py: Python<'_>, keys: Vec<BytesOrText>) -> PyResult<usize> {
        let (engine, keys) = (self.running()?, &keys);
        py.detach(move || engine.remove(keys)).map_err(exception)
    }

    fn store_events(&self) -> PyResult<StoreEvents> {
        let events = self.running()?.store_events().map_err(exception)?;
        Ok(StoreEvents(Local::new(Mutex::new(events))))
    }

    fn fetch(
        &self,
        request: IdOrRequest<'_>,
        keys: Vec<BytesOrText>,
        tokens: &Bound<'_, PyRange>,
    ) -> PyResult<(Transfer, Claim)> {
        let (transfer, claim) =
            self.running()?.fetch(request, keys, range(tokens)?).map_err(exception)?;
        Ok((transfer.into(), Claim(Local::new(Mutex::new(Some(claim))))))
    }

    fn silent_sources(&self) -> PyResult<Vec<(String, u64)>> {
        let sources = self.running()?.silent_sources();
        Ok(sources.iter().map(|it| (it.address.to_string(), it.incarnation)).collect())
    }

    fn confirm_dead(&self, incarnation: u64) -> PyResult<()> {
        // SAFETY: Python cannot enforce that the source has ended, so the method's text requires it.
        self.running().map(|engine| unsafe { engine.confirm_dead(incarnation) })
    }

    #[pyo3(signature = (drain = 0.0))]
    fn shutdown<'py>(&self, py: Python<'py>, drain: f64) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (running, drain) = (Arc::clone(self.0.get()?), seconds(drain)?);
        let ((sender, ended), waker, mut stats) = (mpsc::channel(), waker_of_this_thread(), None);
        // On a thread of its own, the drain leaves this one free to answer Ctrl-C.
        let drain = move || {
            let _ = sender.send(shut_down(&running, drain));
            waker.wake();
        };
        let thread = std::thread::Builder::new().spawn(drain);
        lock(&DRAINS).retain(|earlier| !earlier.is_finished());
        lock(&DRAINS).push(thread.map_err(|error| exception(Error::System(error)))?);
        wait(py, None, |_| {
            ended.try_recv().map(|last| stats = last) != Err(mpsc::TryRecvError::Empty)
        })?;
        stats.map(|stats| results::stats(py, &stats)).transpose()
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, py: Python<'_>, _details: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.shutdown(py, 0.0).map(drop)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Ok(running) = self.0.get() {
            // The engine's threads may be waiting for the GIL, to log or to free a tensor.
            Python::try_attach(|py| py.detach(|| shut_down(running, Duration::ZERO)));
        }
    }
}

/// Call this without the GIL. Returns `None` if the engine had been shut down already.
fn shut_down(running: &Running, drain: Duration) -> Option<Stats> {
    let mut shared = lock(running).take()?;
    loop {
        match Arc::try_unwrap(shared) {
            Ok(engine) => return Some(engine.shutdown(drain)),
            Err(still_in_use) => shared = still_in_use,
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Runs at exit, so that spans are flushed and no thread is inside UCX when that is unloaded.
#[pyfunction]
pub(crate) fn shut_down_all(py: Python<'_>) -> PyResult<()> {
    if process::is_forked() {
        return Ok(());
    }
    let engines: Vec<_> = lock(&ENGINES).iter().filter_map(Weak::upgrade).collect();
    py.detach(|| engines.iter().for_each(|it| _ = shut_down(it, Duration::ZERO)));
    let drained = wait(py, None, |_| lock(&DRAINS).iter().all(JoinHandle::is_finished));
    process::begin_exiting();
    drained.map(drop)
}
