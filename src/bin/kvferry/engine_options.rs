//! The flags that choose how ranks start their engines, and starting them together.

use std::env;
use std::net::SocketAddr;
use std::path::PathBuf;

use clap::ValueEnum;
use kvferry::{
    Config, Engine, Group, Lane, Model, Pool, PoolSpec, Progress, Shard, TraceLevel, Transport,
};
use memmap2::{Advice, MmapMut};

use crate::{Failure, notes};

#[derive(clap::Args, Debug)]
pub(crate) struct EngineOptions {
    /// What carries the bytes. `auto` takes UCX for shared memory or RDMA, and else the built-in TCP
    #[arg(long, value_enum, default_value = "auto")]
    transport: TransportChoice,
    /// How the bytes travel. `auto` takes the fastest lane that both ends can use
    #[arg(long, value_enum, default_value = "auto")]
    lane: LaneChoice,
    /// Which threads run each engine's loop
    #[arg(long, value_enum, default_value = "thread")]
    pub(crate) progress: ProgressChoice,
    /// Sockets over which the built-in TCP stripes large transfers, from 0 to 16. With 0, they
    /// share the one that carries messages [default: the cores, up to 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=16))]
    tcp_streams: Option<u8>,
    /// Compare a checksum of each chunk between the two pools
    #[arg(long)]
    checksums: bool,
    /// Write each rank's spans to this folder, for `kvferry trace`
    #[arg(long, value_name = "DIR")]
    capture: Option<PathBuf>,
    /// How much to trace. With no capture or endpoint, spans go to a collector on localhost:4318
    /// [default: low with a capture or an OTEL_EXPORTER_OTLP_ENDPOINT, else off]
    #[arg(long, value_enum, value_name = "LEVEL")]
    trace_level: Option<Level>,
    /// Who allocates the pools
    #[arg(long, value_enum, default_value = "engine")]
    pub(crate) memory: Memory,
}

#[derive(ValueEnum, Debug, Clone, Copy)]
enum TransportChoice {
    Auto,
    Ucx,
    Tcp,
}

#[derive(ValueEnum, Debug, Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ProgressChoice {
    /// The engine's own, helped by callers that wait
    Thread,
    /// The callers', for as long as they wait or poll
    Caller,
}

#[derive(ValueEnum, Debug, Clone, Copy)]
enum Level {
    Off,
    Low,
    Medium,
}

#[derive(ValueEnum, Debug, Clone, Copy)]
enum LaneChoice {
    Auto,
    /// Through messages or sockets, which works everywhere
    Packed,
    /// The source copies into the target's memory, which the engine allocated on this host
    Mapped,
    /// The source writes by RDMA. Without an adapter its puts are emulated, for testing
    Put,
    /// The target copies out of the source's memory, on this host
    Read,
    /// The source gathers into a ring of the target's, and the target scatters. Between host pools
    /// without RDMA its puts are emulated, for testing
    Staged,
}

#[derive(ValueEnum, Debug, Clone, Copy, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Memory {
    /// The engine, so that peers on this host can map them
    Engine,
    /// The caller, who registers them
    Caller,
    /// The caller, who takes the memory from the engine so that peers can map it
    Shared,
}

impl EngineOptions {
    /// Refuses flags that contradict each other, before any rank starts.
    pub(crate) fn check(&self) -> Result<(), Failure> {
        match (self.lane, self.memory) {
            (LaneChoice::Mapped, Memory::Caller) => Err(Failure::Input(
                "--lane mapped needs --memory engine or shared; drop one of them".into(),
            )),
            _ => Ok(()),
        }
    }

    /// Refuses what a pool on a GPU cannot do.
    pub(crate) fn check_on_a_gpu(&self) -> Result<(), Failure> {
        let contradiction = match (self.memory, self.lane) {
            (Memory::Caller | Memory::Shared, _) => "memory=cuda needs --memory engine",
            (_, LaneChoice::Read) => "--lane read cannot read memory=cuda",
            (_, LaneChoice::Mapped | LaneChoice::Put) if self.checksums => {
                "with memory=cuda, --checksums needs --lane staged or packed"
            }
            _ => return Ok(()),
        };
        Err(Failure::Input(format!("{contradiction}; drop one of them")))
    }

    /// Refuses what only ranks that share memory can do.
    pub(crate) fn check_over_sockets(&self) -> Result<(), Failure> {
        match self.lane {
            LaneChoice::Mapped => {
                Err(Failure::Input("--lane mapped needs --path local; drop one of them".into()))
            }
            LaneChoice::Read => {
                Err(Failure::Input("--lane read needs --path local; drop one of them".into()))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn config(&self, model: &Model, shard: Shard, group: &Group) -> Config {
        self.config_alone(model, shard).group(group)
    }

    /// For a process that is no group's rank.
    pub(crate) fn config_alone(&self, model: &Model, shard: Shard) -> Config {
        let config = Config::new(model.clone()).shard(shard).checksums(self.checksums);
        let config = match self.progress {
            ProgressChoice::Thread => config,
            ProgressChoice::Caller => config.progress(Progress::Caller),
        };
        let config =
            self.tcp_streams.map(usize::from).into_iter().fold(config, Config::tcp_streams);
        let config = self.capture.iter().fold(config, Config::capture);
        let config = match self.trace_level {
            None => config,
            Some(Level::Off) => config.trace_level(TraceLevel::Off),
            Some(Level::Low) => config.trace_level(TraceLevel::Low),
            Some(Level::Medium) => config.trace_level(TraceLevel::Medium),
        };
        let config = match self.transport {
            // These lanes need UCX, so its absence is the error, not a reason to fall back.
            TransportChoice::Auto
                if matches!(
                    self.lane,
                    LaneChoice::Mapped | LaneChoice::Put | LaneChoice::Read | LaneChoice::Staged
                ) =>
            {
                config.transport(Transport::Ucx)
            }
            TransportChoice::Auto => config,
            TransportChoice::Ucx => config.transport(Transport::Ucx),
            TransportChoice::Tcp => config.transport(Transport::Tcp),
        };
        match self.lane {
            LaneChoice::Auto => config,
            LaneChoice::Packed => config.lane(Lane::Packed),
            LaneChoice::Mapped => config.lane(Lane::Mapped),
            LaneChoice::Put => config.lane(Lane::Put),
            LaneChoice::Read => config.lane(Lane::Read),
            LaneChoice::Staged => config.lane(Lane::Staged),
        }
    }

    /// Starts an engine and a pool on every rank, and returns them with all the addresses. Only the
    /// reporting rank prints an error, whichever rank had it.
    pub(crate) fn start_together(
        &self,
        group: &mut Group,
        (config, spec): (Config, &PoolSpec),
        is_reporter: bool,
    ) -> Result<(Engine, Pool, Vec<SocketAddr>), Failure> {
        notes::set_reporter(is_reporter);
        if self.capture.is_some() && self.is_untraced() {
            notes::add("--capture writes nothing at trace level off; add --trace-level low".into());
        }
        let started = self.start_alone(config, spec);
        let own = started.as_ref().map(|(engine, _)| engine.address()).map_err(Clone::clone);
        let addresses = group.all_gather(&own)?.into_iter().collect();
        notes::gather(group)?;
        let addresses = fail_together(group, addresses, is_reporter)?;
        let (engine, pool) = started?;
        Ok((engine, pool, addresses))
    }

    pub(crate) fn start_alone(
        &self,
        config: Config,
        spec: &PoolSpec,
    ) -> Result<(Engine, Pool), Failure> {
        let engine = Engine::start(config)?;
        let pool = self.pool(&engine, spec)?;
        Ok((engine, pool))
    }

    fn is_untraced(&self) -> bool {
        let is_off = |level: String| level.trim().eq_ignore_ascii_case("off");
        let by_default = || env::var("KVFERRY_TRACE_LEVEL").is_ok_and(is_off);
        self.trace_level.map_or_else(by_default, |level| matches!(level, Level::Off))
    }

    fn pool(&self, engine: &Engine, spec: &PoolSpec) -> Result<Pool, Failure> {
        if let Memory::Engine = self.memory {
            return Ok(engine.allocate(spec)?);
        }
        let bytes = spec.bytes(engine.model(), engine.shard())?;
        let (base, memory): (_, Box<dyn Send + Sync>) = if let Memory::Shared = self.memory {
            let memory = engine.allocate_shared(bytes as usize)?;
            (memory.as_ptr(), Box::new(memory))
        } else {
            let mut memory = MmapMut::map_anon(bytes.max(1) as usize).map_err(|error| {
                Failure::Transfer(format!(
                    "cannot allocate {bytes} bytes: {error}; use fewer tokens"
                ))
            })?;
            // NumPy and PyTorch ask for huge pages too.
            let _ = memory.advise(Advice::HugePage);
            (memory.as_mut_ptr(), Box::new(memory))
        };
        let locate =
            |plane: &kvferry::Plane| (base.wrapping_add(plane.offset as usize), plane.strides);
        // SAFETY: the mapping has the spec's size and the engine now owns it (M1), and from here
        // on only guards touch it (M3).
        Ok(unsafe { engine.register(spec, memory, locate) }?)
    }
}

/// Ends all ranks after a failure that all of them know. No rank exits before the error is printed,
/// since the first exit stops the others.
pub(crate) fn fail_together<T>(
    group: &mut Group,
    result: Result<T, Failure>,
    is_reporter: bool,
) -> Result<T, Failure> {
    result.map_err(|failure| {
        let status = failure.status();
        if is_reporter {
            failure.report();
        }
        let _ = group.barrier();
        Failure::Reported(status)
    })
}

/// Whether a launcher started this process as one of `ranks`.
pub(crate) fn is_a_rank(ranks: u32) -> Result<bool, Failure> {
    match Group::launched_size()? {
        None | Some(1) => Ok(false),
        Some(size) if size == ranks => Ok(true),
        Some(size) => Err(Failure::Input(format!(
            "this command has {ranks} ranks, but its launcher started {size}; start {ranks}, or \
             run it without a launcher"
        ))),
    }
}
