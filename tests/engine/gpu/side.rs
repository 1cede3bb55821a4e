//! Starts a rank whose pool may be on a device.

use std::net::SocketAddr;
use std::path::PathBuf;

use kvferry::{Config, Engine, Plane, Pool, PoolSpec, StoreConfig};
use serde::{Deserialize, Serialize};

use super::driver::{Allocation, Allocator};
use super::stand_in;
use crate::cache;
use crate::process::{PATIENCE, Process};
use crate::rank::{BLOCK_BYTES, BLOCK_TOKENS, KV, Local, Rank, Setup, Way};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Side {
    pub(super) setup: Setup,
    pub(super) real_driver: bool,
    pub(super) device: Option<u32>,
    /// Without this, the way gives only the transport.
    pub(super) forces_lane: bool,
    pub(super) layout: String,
    pub(super) block_tokens: u32,
    /// The application allocates each layer, and the pool starts this far into it.
    pub(super) registered_at: Option<u64>,
    pub(super) allocator: Allocator,
    pub(super) checksums: bool,
    pub(super) copy_engines: bool,
    pub(super) gpu_sms: Option<u32>,
    /// The blocks in the device, host and disk tiers, and the last one's folder.
    pub(super) store: Option<([u64; 3], PathBuf)>,
}

impl Side {
    /// On device 0 of the stand-in.
    pub(super) fn new(way: Way) -> Self {
        Self {
            setup: Setup::new(way),
            real_driver: false,
            device: Some(0),
            forces_lane: true,
            layout: "nhd".into(),
            block_tokens: BLOCK_TOKENS,
            registered_at: None,
            allocator: Allocator::Plain,
            checksums: false,
            copy_engines: false,
            gpu_sms: None,
            store: None,
        }
    }

    pub(super) fn on(&self, device: Option<u32>) -> Self {
        Self { device, ..self.clone() }
    }

    pub(super) fn slots(self, slots: u32) -> Self {
        Self { setup: self.setup.slots(slots), ..self }
    }

    pub(super) fn start(&self) -> Rank {
        let mut variables = self.setup.way.variables().to_vec();
        if !self.real_driver {
            variables.extend([
                ("LD_LIBRARY_PATH", &**stand_in::LIBRARY_PATH),
                ("CUDA_VISIBLE_DEVICES", "0,1"),
            ]);
        }
        let mut process = Process::spawn(&[], &variables);
        let address = process.with(self.clone(), |local, side| side.start_here(local));
        Rank { process, address }
    }

    pub(super) fn pair(&self) -> (Rank, Rank) {
        (self.start(), self.start())
    }

    fn start_here(&self, local: &mut Local) -> SocketAddr {
        let engine = Engine::start(self.config()).unwrap();
        let mut spec = PoolSpec::new(self.setup.slots, self.block_tokens);
        for component in engine.model().components().iter().filter(|it| it.name() != KV) {
            spec = spec.component_slots(component.name(), self.setup.slots);
        }
        let spec = self
            .device
            .into_iter()
            .fold(spec.layout(self.layout.parse().unwrap()), PoolSpec::device);
        let pool = match self.registered_at {
            None => engine.allocate(&spec).unwrap(),
            Some(offset) => self.register(&engine, &spec, offset),
        };
        assert_eq!(pool.device(), self.device);
        for component in engine.model().components() {
            for slot in 0..self.setup.slots {
                cache::fill(&pool, component.name(), slot, cache::POISONED).unwrap();
            }
        }
        (local.pool, local.slots) = (Some(pool), self.setup.slots);
        local.engine.insert(engine).address()
    }

    fn config(&self) -> Config {
        let Setup { way, model, parallelism, rank, .. } = &self.setup;
        let config = Config::new(model.clone()).shard(parallelism.shard(model, *rank).unwrap());
        let mut config =
            config.listen(self.setup.listen).transport(way.transport()).timeout(PATIENCE);
        config = config
            .checksums(self.checksums)
            .copy_engines(self.copy_engines)
            .tcp_streams(self.setup.tcp_streams);
        config = self.gpu_sms.into_iter().fold(config, Config::gpu_sms);
        if self.forces_lane {
            config = config.lane(way.lane());
        }
        if let Some((blocks, folder)) = &self.store {
            let [device, host, disk] = blocks.map(|blocks| blocks * BLOCK_BYTES);
            let store = StoreConfig::new(BLOCK_TOKENS).device(0, device).host(host);
            config = config.store(store.disk(folder, disk).write_behind(0));
        }
        config
    }

    fn register(&self, engine: &Engine, spec: &PoolSpec, offset: u64) -> Pool {
        let layers = engine.model().layers();
        let layer_bytes = spec.bytes(engine.model(), engine.shard()).unwrap() / u64::from(layers);
        let allocate =
            |_| Allocation::by(self.allocator, self.device.unwrap(), offset + layer_bytes);
        let memory: Vec<_> = (0..layers).map(allocate).collect();
        let bases: Vec<_> = memory.iter().map(|layer| layer.at(offset)).collect();
        let locate = |plane: &Plane| {
            let within = (plane.offset % layer_bytes) as usize;
            (bases[plane.layer as usize].wrapping_add(within), plane.strides)
        };
        // SAFETY: each layer's allocation holds its planes, and the pool now owns them all.
        unsafe { engine.register(spec, memory, locate) }.unwrap()
    }
}
