//! The decoder, the checks on what it returns, and the arithmetic that relies on those checks.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use kvferry_transports::memory::{Place, Strided};

use super::{MODEL, encoded, shards};
use crate::formatter::layout::{PoolLayout, arrange, planes};
use crate::formatter::{BlockTable, Cursor, Extent, Plan, Share, Side, Slice, SlotTable};
use crate::formatter::{counterparts, turns};
use crate::protocol::TargetAction;
use crate::protocol::{ByLayer, LegTerms, TargetMachine, Watermarks};
use crate::wire::codec::{parse, structs};
use crate::wire::{ChunkHeader, Ending, Message, Readable, RequestInfo, RingExport, SessionId};
use crate::wire::{WIRE_VERSIONS, WriteDone};
use crate::{Cause, Lane, Layout, PoolSpec, Shard};

const BLOCK: u32 = 4;
const TOKENS: u32 = 18;

/// The ranks that a peer may be talking to. Each offers its table, and asks for the same.
static RANKS: LazyLock<[Rank; 4]> = LazyLock::new(|| {
    let mut layouts = Layout::all();
    shards().map(|shard| Rank::new(shard, BLOCK, layouts.next().unwrap_or_default()))
});

/// All that one peer says. Later messages are checked against earlier ones.
struct Script {
    listener: u16,
    shard: Shard,
    chunks: Vec<ChunkHeader>,
    messages: Vec<Message>,
}
structs! {
    Script { listener: u16, shard: Shard, chunks: Vec<ChunkHeader>, messages: Vec<Message> };
}

struct Rank {
    shard: Shard,
    layout: PoolLayout,
    table: BlockTable,
}

/// Reads the input as a message of each version, a chunk's header and a script. Returns the bytes
/// that the script would have made this engine move.
pub fn run(input: &[u8]) -> u64 {
    round_trip(input);
    let Some(Script { listener, shard, chunks, messages }) = parse(input) else { return 0 };
    if shard.check(&MODEL).is_err() {
        return 0;
    }
    let own = &RANKS[usize::from(listener) % RANKS.len()];
    let (mut pool, mut moved) = (None, 0);
    for message in &messages {
        match (message, pool) {
            (Message::Pool { layout, .. }, _) if layout.check(&MODEL, &shard).is_ok() => {
                pool = Some(Side { shard: &shard, layout });
            }
            (Message::RequestInfo(request), Some(target)) => moved += own.serve(target, request),
            _ => {}
        }
    }
    moved + own.receive(&shard, &chunks, &messages)
}

/// Every kind of message alone, a chunk's header, and whole scripts.
pub fn seeds() -> Vec<Vec<u8>> {
    let session = SessionId { incarnation: u64::MAX, counter: 1 };
    let slice = Slice::Paged { layers: 0..2, blocks: 0..2 };
    let chunks = || [slice.clone(), Slice::State].map(|slice| ChunkHeader { session, slice });
    let messages = |peer: &Rank| {
        let (layout, lanes) = (Arc::new(peer.layout.clone()), vec![Lane::Put, Lane::Packed]);
        let done = WriteDone {
            lane: Some(Lane::Packed),
            burst: Some(Duration::from_millis(1)),
            last: Some(Ending { quiesced: true, state: true, cause: None }),
            payload: vec![1, 2, 3],
            ..WriteDone::nothing(session, Cause::NotFound)
        };
        vec![
            Message::Pool {
                id: 0,
                layout,
                lanes,
                exports: Vec::new(),
                on_device: Some(Vec::new()),
            },
            Message::PoolUnmapped { id: 0 },
            Message::PoolLane { id: 0, lane: Err(Cause::Refused("no".into())) },
            Message::RequestInfo(RequestInfo::sample(session, peer.table.clone(), Lane::Put)),
            Message::Checksum { session, slice: slice.clone(), sum: 1 },
            Message::WriteDone(done),
            Message::Received { session },
            Message::Probe { session, cause: Cause::StaleRoute(([127, 0, 0, 1], 1).into()) },
            Message::PoolRetired { id: 0 },
            Message::Goodbye,
        ]
    };
    let mut seeds: Vec<_> = messages(&RANKS[0]).iter().map(encoded).collect();
    let with_windows = BlockTable { windows_from: 4, ..RANKS[0].table.clone() };
    let of_version_2 = [
        Message::Matched { session },
        Message::Confirm { session },
        Message::ReadyToWrite { session },
        Message::Grant { session },
        Message::NoOffer { session },
        Message::RequestInfo(RequestInfo::sample(session, with_windows, Lane::Packed)),
        Message::Readable(Readable {
            session,
            slice: slice.clone(),
            bytes: 64,
            boxes: vec![Strided::new(32, [1, 1, 1, 2], [Place::default()])],
            staged: Some(1),
        }),
        Message::Ring { id: 1, export: RingExport::Ipc(Vec::new()) },
        Message::Buffer { chunk: 1, ring: 1, offset: 64 },
        Message::Filled { chunk: 1, filled: true },
        Message::Read { session, chunks: 1 },
        Message::Draining,
        Message::Abort { request_id: "request".into(), remaining: Duration::from_secs(1) },
        Message::Renew { request_id: "request".into() },
    ];
    seeds.extend(of_version_2.map(|message| {
        let mut bytes = Vec::new();
        message.encode(2, &mut bytes);
        bytes
    }));
    seeds.extend(chunks().iter().map(encoded));
    for (shard, block) in shards().into_iter().zip([4, 3, 8, 1]) {
        let peer = Rank::new(shard.clone(), block, Layout::default());
        seeds.extend((0..4).map(|listener| {
            let (chunks, messages) = (chunks().into(), messages(&peer));
            encoded(&Script { listener, shard: shard.clone(), chunks, messages })
        }));
    }
    seeds
}

impl Rank {
    fn new(shard: Shard, block: u32, layout: Layout) -> Self {
        let spec = PoolSpec::new(32, block).layout(layout).component_slots("state", 2);
        let planes = planes(&MODEL, &shard, &spec).expect("the pool is valid");
        let offsets: Vec<_> = planes.iter().map(|plane| plane.offset).collect();
        let buffer = 0..spec.bytes(&MODEL, &shard).expect("the pool is valid");
        let pool = arrange((&MODEL, &shard), &spec, &planes, &offsets, &[buffer]);
        let layout = pool.expect("the pool is valid").layout;
        let extent =
            Extent { tokens: 0..TOKENS, source_block: BLOCK, target_block: block, windows_from: 0 };
        let slots = MODEL.components().iter().map(|component| {
            let (live, rows) =
                (extent.live(component.retention()), layout.slot_tokens(component.retention()));
            Some((live.start / rows..live.end.div_ceil(rows)).collect())
        });
        let keys = (0..TOKENS.div_ceil(BLOCK)).map(|key| [key as u8]).collect();
        let table = BlockTable {
            keys,
            key_tokens: BLOCK,
            tokens: 0..TOKENS,
            slots: slots.collect(),
            windows_from: 0,
        };
        Self { shard, layout, table }
    }

    fn side(&self) -> Side<'_> {
        Side { shard: &self.shard, layout: &self.layout }
    }

    /// A source's part, on a direct lane and on the packed one.
    fn serve(&self, target: Side<'_>, RequestInfo { table, turn, .. }: &RequestInfo) -> u64 {
        let expected = counterparts(&self.shard, target.shard.parallelism());
        if table.check_bounds(&MODEL, target.layout).is_err()
            || *turn >= turns(target.shard, self.shard.parallelism())
            || !expected.contains(&target.shard.position())
        {
            return 0;
        }
        let share = Share::new(&MODEL, &self.shard, target.shard, *turn);
        if share.is_silent() || (table.key_tokens != BLOCK && !table.keys.is_empty()) {
            return 0;
        }
        let (sides, extent) = ([self.side(), target], table.extent(target.layout.block_tokens));
        let direct = Plan::between(&MODEL, &share, sides).fused();
        let packing = Plan::packing(&MODEL, &share, sides);
        assert!(direct.typical_run() > 0);
        let found = self.table.find(table, &MODEL, &share);
        let blocks = found.blocks(&self.table, &extent, u32::MAX);
        let state = found.state && blocks == extent.blocks() && table.wants_state(&MODEL, &share);
        let paged = Watermarks::new(&share.layers, extent.blocks())
            .next_slice(&ByLayer::same(share.layers.len(), blocks), [u32::MAX; 2]);
        let mut moved = 0;
        for slice in paged.into_iter().chain(state.then_some(Slice::State)) {
            let ends = [(&self.layout, &found.slots), (target.layout, &table.slots)];
            let bytes = walk(&direct, &extent, ends, &slice);
            assert_eq!(bytes, walk(&packing, &extent, [ends[0]], &slice));
            moved += bytes;
        }
        assert_eq!(moved, direct.cost(&extent, &table.slots).bytes(&extent, blocks, state), "S7");
        moved
    }

    /// A target's part: it commits no more than it has placed, whatever the source claims (S2).
    fn receive(&self, source: &Shard, chunks: &[ChunkHeader], messages: &[Message]) -> u64 {
        let (share, extent) =
            (Share::new(&MODEL, source, &self.shard, 0), self.table.extent(BLOCK));
        let plan = Plan::unpacking(&MODEL, &share, self.side());
        let (mut placed, mut moved) = (Watermarks::new(&share.layers, extent.blocks()), 0);
        for ChunkHeader { slice, .. } in chunks {
            if placed.admits(slice) {
                moved += walk(&plan, &extent, [(&self.layout, &self.table.slots)], slice);
                placed.record(slice);
            }
        }
        let mut machine = TargetMachine::new(extent.blocks());
        machine.requested([LegTerms::new(Lane::Packed, true, true, false)]);
        machine.formatted();
        machine.preprocessed();
        for message in messages {
            if let Message::WriteDone(done) = message {
                machine.write_done(0, done, Some(&placed));
            }
        }
        machine.abort(Cause::Deadline);
        machine.grace_over();
        let actions = std::iter::from_fn(|| machine.next_action());
        let commits = actions.filter_map(|action| match action {
            TargetAction::Postprocess(verdict) => Some(verdict.blocks),
            _ => None,
        });
        assert!(
            matches!(commits.collect::<Vec<_>>()[..], [blocks] if blocks <= placed.completed())
        );
        moved
    }
}

/// The bytes of a slice, every one of which must lie inside its pool.
fn walk<const N: usize>(
    plan: &Plan<N>,
    extent: &Extent,
    ends: [(&PoolLayout, &SlotTable); N],
    slice: &Slice,
) -> u64 {
    let (mut cursor, mut boxes, mut moved) = (Cursor::new(slice.clone()), Vec::new(), 0);
    loop {
        let (bytes, over) = cursor.advance(plan, extent, ends.map(|end| end.1), 1000, &mut boxes);
        assert!(over || bytes > 0, "the cursor is stuck");
        for strided in &boxes {
            strided.for_each_run(|offsets, len| {
                for (side, (layout, _)) in ends.iter().enumerate() {
                    let span = layout.spans[strided.places[side].span];
                    assert!((offsets[side] + len) as u64 <= span, "a run leaves its pool");
                }
            });
        }
        moved += bytes as u64;
        if over {
            return moved;
        }
    }
}

fn round_trip(input: &[u8]) {
    let mut bytes = Vec::new();
    for version in WIRE_VERSIONS {
        if let Ok(Some(message)) = Message::decode(version, input) {
            assert!(message.encode(version, &mut bytes));
            assert_eq!(Message::decode(version, &bytes), Ok(Some(message)));
        }
    }
    if let Some(header) = ChunkHeader::decode(input) {
        header.encode(&mut bytes);
        assert_eq!(ChunkHeader::decode(&bytes), Some(header));
    }
}
