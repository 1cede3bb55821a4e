//! Moves a few blocks between two engines on loopback, and compares every byte.

use std::time::Duration;

use super::Finding;
use crate::{
    Blocks, Component, Config, Dtype, Engine, Error, Model, Plane, Pool, PoolSpec, Status,
    Transmission,
};

const KEYS: [&str; 4] = ["a", "b", "c", "d"];
/// The source's slots differ from the target's, so that a block in the wrong slot is caught.
const SOURCE_SLOTS: [u32; 4] = [0, 1, 2, 3];
const TARGET_SLOTS: [u32; 4] = [2, 0, 3, 1];
/// The blocks then have 2 MiB in all, which is the least that takes the read lane.
const BLOCK_TOKENS: u32 = 64;
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error(transparent)]
    Refused(#[from] Error),
    #[error("{0}")]
    Explained(String),
    #[error("{0}; fix the other problems, or see what UCX says with UCX_LOG_LEVEL=info")]
    Unexplained(String),
}

/// Also returns how the bytes reached a pool of the engine's, and one of the caller's. If UCX has
/// started and an engine still falls back, this check reports it, since no other check does.
pub(super) fn run(ucx_has_started: bool) -> (Option<[Transmission; 2]>, Finding) {
    let found = |text: &str| Finding::new("self_test", text);
    match both_ways() {
        Ok((ways, fallback)) => {
            let fallback = fallback.filter(|_| ucx_has_started);
            let bytes: u64 = ways.iter().map(|way| way.bytes).sum();
            (Some(ways), found(&format!("{bytes} bytes verified on loopback")).warning(fallback))
        }
        Err(fault) => (None, found("did not pass").failed(fault)),
    }
}

fn both_ways() -> Result<([Transmission; 2], Option<String>), Fault> {
    let attention = Component::attention(0..2, 8, 128, Dtype::Bf16);
    let model = Model::new("doctor", 2, vec![attention]).map_err(Error::from)?;
    let mut config = Config::new(model).timeout(TIMEOUT);
    // The self-test must not replace the timing files of a real job, nor show up in its traces.
    config.telemetry.disabled = true;
    let engines = [Engine::start(config.clone())?, Engine::start(config)?];
    let [source, target] = &engines;

    let spec = PoolSpec::new(KEYS.len() as u32, BLOCK_TOKENS);
    let from = source.allocate(&spec)?;
    for (plane, block) in places(&from) {
        let mut slot = from.write(&plane.component, SOURCE_SLOTS[block])?;
        let bytes = slot.plane_mut(plane.layer, plane.part.name())?;
        bytes.iter_mut().zip(pattern(plane, block)).for_each(|(byte, value)| *byte = value);
    }
    let into_engines = transfer(&engines, [&from, &target.allocate(&spec)?])?;
    let into_callers = transfer(&engines, [&from, &callers_pool(target, &spec)?])?;
    let fallback = engines.iter().find_map(Engine::fallback).map(Error::to_string);
    Ok(([into_engines, into_callers], fallback))
}

pub(super) fn callers_pool(engine: &Engine, spec: &PoolSpec) -> Result<Pool, Error> {
    let mut memory = vec![0_u8; spec.bytes(engine.model(), engine.shard())? as usize];
    let base = memory.as_mut_ptr();
    let locate = |plane: &Plane| (base.wrapping_add(plane.offset as usize), plane.strides);
    // SAFETY: the memory has the spec's size and the engine now owns it (M1), and only the
    // engine and guards touch it (M3).
    unsafe { engine.register(spec, memory, locate) }
}

fn transfer([source, target]: &[Engine; 2], [from, to]: [&Pool; 2]) -> Result<Transmission, Fault> {
    let offer = source.offer("self-test", Blocks::new(from, KEYS, SOURCE_SLOTS))?;
    target.hint("self-test", &[source.address()])?;
    let mut outcome = target.deliver("self-test", Blocks::new(to, KEYS, TARGET_SLOTS))?.wait();
    let Some(way) = outcome.transmissions.pop().filter(|_| outcome.status == Status::Success)
    else {
        let cause = outcome.cause.map_or("nothing moved".into(), |cause| cause.to_string());
        let has_remedy = cause.contains("; ");
        return Err(if has_remedy { Fault::Explained(cause) } else { Fault::Unexplained(cause) });
    };
    offer.wait();
    for (plane, block) in places(to) {
        let slot = to.read(&plane.component, TARGET_SLOTS[block])?;
        let bytes = slot.plane(plane.layer, plane.part.name())?;
        if !bytes.iter().copied().eq(pattern(plane, block).take(bytes.len())) {
            return Err(Fault::Unexplained(format!("the {} lane changed some bytes", way.lane)));
        }
    }
    Ok(way)
}

fn places(pool: &Pool) -> impl Iterator<Item = (&Plane, usize)> {
    pool.planes().iter().flat_map(|plane| (0..KEYS.len()).map(move |block| (plane, block)))
}

/// Test bytes that are never zero, unlike a new pool's, and whose period matches no stride.
fn pattern(plane: &Plane, block: usize) -> impl Iterator<Item = u8> {
    (plane.offset + block as u64..).map(|position| (position % 251) as u8 + 1)
}
