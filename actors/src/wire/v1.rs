//! Wire version 1. It is released, so the bytes that these lists describe never change.
//!
//! A type that gains a field lists it after `except`, which leaves it out.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use kvferry_transports::memory::cuda::IpcExport;
use kvferry_transports::ucx::Export;
use kvferry_transports::{Invitation, ProcessIdentity};

use super::codec::{enums, structs};
use super::handshake::{Attach, Hello};
use super::message::{ChunkHeader, Ending, Message, RequestInfo, SessionId, WriteDone};
use crate::formatter::layout::{ComponentLayout, PlaneLayout, PoolLayout};
use crate::formatter::{BlockTable, KeyBytes, KeyLengths, Keys, Slice, SlotTable};
use crate::vocabulary::TraceContext;
use crate::{Cause, Component, Dtype, Lane, Mismatch, Model, Packing, Parallelism, Part};
use crate::{RequestId, Retention, Shard, Strides, Transport};

// The handshake.
structs! {
    Hello {
        incarnation: u64,
        port: u16,
        model: Arc<Model>,
        shard: Shard,
        process: Option<ProcessIdentity>,
        checksums: bool,
        transports: Vec<Transport>,
    } then write_context, read_context;
    Attach { duplicate: bool, ucx: Option<Invitation> };
    Model { name: String, revision: String, layers: u32, components: Vec<Component> }
        except kv_dtype where check;
    Component {
        name: String,
        retention: Retention,
        layers: Vec<u32>,
        parts: Vec<Part>,
        packing: Packing,
    };
    Part { name: String, heads: u32, head_dim: u32, dtype: Dtype };
    Shard { parallelism: Parallelism, rank: u32 };
    Parallelism { tp: u32, pp: u32, dp: u32, stage_layers: Option<Vec<u32>> } except context;
}
enums! {
    Transport { 0 => Ucx, 1 => Tcp };
    // Only a peer of version 2 is told of the last two retentions and the last two dtypes.
    Retention {
        0 => Paged,
        1 => Window { tokens: u32 },
        2 => State { rows: u32 },
        3 => Chunk { tokens: u32 },
        4 => Compressed { tokens: u32 },
    };
    Packing { 0 => Attention, 1 => Row, 2 => Block };
    Dtype { 0 => F32, 1 => F16, 2 => Bf16, 3 => Fp8E4m3, 4 => Fp8E5m2, 5 => Int8,
        6 => Fp8DsMla, 7 => Nvfp4 };
}

// What follows the handshake.
enums! {
    Message {
        0 => Pool {
            id: u64,
            layout: Arc<PoolLayout>,
            lanes: Vec<Lane>,
            exports: Vec<Export>,
            on_device: Option<Vec<IpcExport>>,
        },
        1 => PoolLane { id: u64, lane: Result<Lane, Cause> },
        2 => PoolRetired { id: u64 },
        3 => RequestInfo(request: RequestInfo),
        4 => WriteDone(done: WriteDone),
        5 => Received { session: SessionId },
        6 => Probe { session: SessionId, cause: Cause },
        7 => Goodbye,
        8 => Checksum { session: SessionId, slice: Slice, sum: u32 },
        9 => PoolUnmapped { id: u64 },
    } except Matched, Confirm, ReadyToWrite, Grant, NoOffer, Abort, Renew, Readable, Read,
        Ring, Buffer, Filled, Draining;
    Cause {
        0 => NotFound,
        1 => StateMissing,
        2 => Cancelled,
        // A peer that knows of aborts has been sent `Message::Abort` first.
        2 => Aborted,
        3 => Deadline,
        4 => PinFailed(why: String),
        5 => PeerLost(why: String),
        6 => Mismatch(mismatch: Mismatch),
        7 => Refused(why: String),
        8 => Shutdown,
        9 => StaleRoute(address: SocketAddr),
        10 => Corrupt,
        11 => Internal(why: String),
        12 => StoreFull,
        13 => Storage(why: String),
        14 => Device(why: String),
    };
    // Only a peer of version 2 is told of the last two.
    Lane { 0 => Packed, 1 => Mapped, 2 => Put, 3 => Read, 4 => Staged };
    Slice { 0 => Paged { layers: Range<u32>, blocks: Range<u32> }, 1 => State };
}
structs! {
    RequestInfo {
        session: SessionId,
        request_id: RequestId,
        pool: u64,
        table: Arc<BlockTable>,
        turn: u32,
        lane: Lane,
        priority: i8,
        timeout: Duration,
        trace: Option<TraceContext>,
        stored: bool,
    } except avoids_ring;
    WriteDone {
        session: SessionId,
        lane: Option<Lane>,
        completed_count: u32,
        bytes: u64,
        burst: Option<Duration>,
        last: Option<Ending>,
        payload: Vec<u8>,
    };
    Ending { quiesced: bool, state: bool, cause: Option<Cause> };
    ChunkHeader { session: SessionId, slice: Slice };
    SessionId { incarnation: u64, counter: u64 };
    Mismatch { field: String, ours: String, theirs: String };
    TraceContext { trace_id: [u8; 16], span_id: [u8; 8], sampled: bool } except state;
    BlockTable { keys: Keys, key_tokens: u32, tokens: Range<u32>, slots: SlotTable }
        except windows_from;
    Keys { bytes: KeyBytes, lengths: KeyLengths };
    PoolLayout { block_tokens: u32, spans: Vec<u64>, components: Vec<ComponentLayout> }
        except split;
    ComponentLayout { slots: u32, planes: Vec<PlaneLayout> };
    PlaneLayout { span: u32, offset: u64, strides: Strides };
    Strides { slot: u64, head: u64, token: u64, group: u64, group_elements: Option<u32> };
}
