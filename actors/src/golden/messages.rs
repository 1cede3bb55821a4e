//! Every message, and every variant of the enums in them.
//!
//! Neighbouring fields have different values, so that swapping two changes the bytes.

use std::sync::Arc;
use std::time::Duration;

use kvferry_transports::memory::cuda::IpcExport;
use kvferry_transports::memory::{Place, Strided};
use kvferry_transports::ucx::Export;
use serde_json::json;

use super::hex::{Golden, every_variant};
use super::{check_both_ways, encoded, from_fields};
use crate::formatter::layout::{ComponentLayout, PlaneLayout, PoolLayout};
use crate::formatter::{BlockTable, Slice};
use crate::trace::TraceContext;
use crate::wire::{
    ChunkHeader, Ending, Malformed, Message, Readable, RequestInfo, RingExport, SessionId,
    WIRE_VERSIONS, WriteDone,
};
use crate::{Cause, Dtype, Lane, Mismatch, Packing, Retention, Strides, Transport, limits};

const SESSION: SessionId = SessionId { incarnation: 0x0102_0304_0506_0708, counter: 300 };
const SLICE: Slice = Slice::Paged { layers: 1..2, blocks: 3..400 };
const VERSION_1_KINDS: usize = 10;
const VERSION_1_DTYPES: usize = 6;
const VERSION_1_RETENTIONS: usize = 3;
const VERSION_1_LANES: usize = 3;

#[test]
fn messages_keep_their_bytes() {
    let mut golden = Golden::new(include_str!("messages-1.hex"));
    for version in WIRE_VERSIONS {
        let of_version_1 = messages().into_iter().take(VERSION_1_KINDS);
        check_messages(&mut golden, version, of_version_1.chain(other_forms()));
    }
    check_both_ways(&mut golden, [("ChunkHeader", ChunkHeader { session: SESSION, slice: SLICE })]);
    check_both_ways(&mut golden, causes().into_iter().filter(|(_, it)| *it != Cause::Aborted));
    golden.compare("Cause::Cancelled", &encoded(&Cause::Aborted));
    check_both_ways(&mut golden, lanes().into_iter().take(VERSION_1_LANES));
    check_both_ways(&mut golden, every_variant!(Transport { Ucx, Tcp }));
    check_both_ways(
        &mut golden,
        every_variant!(Slice { Paged { layers: 1..2, blocks: 3..4 }, State }),
    );
    check_both_ways(&mut golden, dtypes().into_iter().take(VERSION_1_DTYPES));
    check_both_ways(&mut golden, every_variant!(Packing { Attention, Row, Block }));
    check_both_ways(&mut golden, retentions().into_iter().take(VERSION_1_RETENTIONS));
    golden.finish();
}

fn dtypes() -> [(&'static str, Dtype); 8] {
    every_variant!(Dtype { F32, F16, Bf16, Fp8E4m3, Fp8E5m2, Int8, Fp8DsMla, Nvfp4 })
}

fn retentions() -> [(&'static str, Retention); 5] {
    every_variant!(Retention {
        Paged,
        Window { tokens: 5 },
        State { rows: 6 },
        Chunk { tokens: 7 },
        Compressed { tokens: 8 },
    })
}

#[test]
fn the_messages_of_version_2_keep_their_bytes() {
    let mut golden = Golden::new(include_str!("messages-2.hex"));
    check_messages(&mut golden, 2, messages().into_iter().skip(VERSION_1_KINDS));
    check_both_ways(&mut golden, lanes().into_iter().skip(VERSION_1_LANES));
    check_both_ways(&mut golden, dtypes().into_iter().skip(VERSION_1_DTYPES));
    check_both_ways(&mut golden, retentions().into_iter().skip(VERSION_1_RETENTIONS));
    let mut windowed = request();
    Arc::make_mut(&mut windowed.table).windows_from = 48;
    let staged =
        Readable { session: SESSION, slice: SLICE, bytes: 300, boxes: vec![], staged: Some(0) };
    let mut traced = request();
    traced.trace.iter_mut().for_each(|trace| trace.state = Some("a=1".into()));
    let others = [
        ("trace_state", Message::RequestInfo(traced)),
        ("windows_from", Message::RequestInfo(windowed)),
        ("avoids_ring", Message::RequestInfo(RequestInfo { avoids_ring: true, ..request() })),
        ("staged_chunk", Message::Readable(staged)),
        ("ring_on_a_device", Message::Ring { id: 6, export: RingExport::Ipc(vec![ipc()]) }),
    ];
    check_messages(&mut golden, 2, others.into_iter());
    golden.finish();
}

#[test]
fn version_1_lacks_the_later_kinds_and_version_2_ignores_unknown_fields() {
    let mut bytes = Vec::new();
    for (name, message) in messages().into_iter().skip(VERSION_1_KINDS) {
        assert!(!message.encode(1, &mut bytes) && message.encode(2, &mut bytes), "{name}");
        assert_eq!(Message::decode(1, &bytes), Err(Malformed), "{name}");
        // An integer in field 14, and a string in field 15.
        bytes.extend(b"\x70\x07\x7a\x03new");
        assert_eq!(Message::decode(2, &bytes), Ok(Some(message)), "{name}");
        bytes.pop();
        assert_eq!(Message::decode(2, &bytes), Err(Malformed), "{name}");
    }
}

#[test]
fn version_2_ignores_unknown_kinds() {
    for bytes in [&b"\x64"[..], b"\x64\x08\x01", b"\xfb\x00\x01anything"] {
        assert_eq!(Message::decode(2, bytes), Ok(None));
        assert_eq!(Message::decode(1, bytes), Err(Malformed));
    }
}

#[test]
fn a_request_id_over_the_limit_is_malformed() {
    for (excess, is_valid) in [(0, true), (1, false)] {
        let (request_id, mut bytes) = ("r".repeat(limits::REQUEST_ID_BYTES + excess), Vec::new());
        for message in [
            Message::Abort { request_id: request_id.clone(), remaining: Duration::ZERO },
            Message::Renew { request_id },
        ] {
            assert!(message.encode(2, &mut bytes));
            assert_eq!(Message::decode(2, &bytes).is_ok(), is_valid);
        }
    }
}

#[test]
fn a_chunk_to_read_over_the_limits_is_malformed() {
    let strided = Strided::new(1, [1; 4], [Place::default()]);
    for (bytes, boxes, staged, is_valid) in [
        (limits::READ_CHUNK_BYTES, 2048, None, true),
        (limits::READ_CHUNK_BYTES + 1, 1, None, false),
        (1, 30_000, None, false),
        (limits::STAGED_CHUNK_BYTES, 0, Some(0), true),
        (limits::STAGED_CHUNK_BYTES + 1, 0, Some(0), false),
    ] {
        let (boxes, mut encoded) = (vec![strided.clone(); boxes], Vec::new());
        Message::Readable(Readable { session: SESSION, slice: SLICE, bytes, boxes, staged })
            .encode(2, &mut encoded);
        assert_eq!(Message::decode(2, &encoded).is_ok(), is_valid);
    }
}

fn check_messages(
    golden: &mut Golden,
    version: u16,
    all: impl Iterator<Item = (&'static str, Message)>,
) {
    let mut bytes = Vec::new();
    for (name, message) in all {
        assert!(message.encode(version, &mut bytes), "{name}");
        if golden.compare(name, &bytes) {
            assert_eq!(Message::decode(version, &bytes), Ok(Some(message)), "{name}");
        }
    }
}

fn export() -> Export {
    let key = json!({ "bytes": b"key", "checksum": 0x8a90_aba9_u32 });
    from_fields(json!({ "address": 1_u64 << 46, "len": 70_000, "key": key }))
}

fn ipc() -> IpcExport {
    from_fields(json!({ "handle": vec![0xcd; 64], "offset": 512, "len": 70_000 }))
}

fn messages() -> impl IntoIterator<Item = (&'static str, Message)> {
    let places = [Place { span: 0, offset: 300, strides: [6, 7, 8, 9] }];
    let strided = Strided { run: 1, counts: [2, 3, 4, 5], places, window: 10..11 };
    every_variant!(Message {
        Pool {
            id: 1,
            layout: layout(),
            lanes: vec![Lane::Mapped, Lane::Packed],
            exports: vec![export()],
            on_device: Some(vec![ipc()]),
        },
        PoolLane { id: 2, lane: Ok(Lane::Put) },
        PoolRetired { id: 3 },
        RequestInfo(request()),
        WriteDone(WriteDone {
            session: SESSION,
            lane: Some(Lane::Mapped),
            completed_count: 7,
            bytes: 1 << 33,
            burst: Some(Duration::from_micros(1500)),
            last: Some(Ending { quiesced: true, state: false, cause: Some(Cause::Deadline) }),
            payload: b"token".into(),
        }),
        Received { session: SESSION },
        Probe { session: SESSION, cause: Cause::Cancelled },
        Goodbye,
        Checksum { session: SESSION, slice: SLICE, sum: 0xdead_beef },
        PoolUnmapped { id: 4 },
        Matched { session: SESSION },
        Confirm { session: SESSION },
        ReadyToWrite { session: SESSION },
        Grant { session: SESSION },
        NoOffer { session: SESSION },
        Abort { request_id: "request-é".into(), remaining: Duration::from_micros(300) },
        Renew { request_id: "request-é".into() },
        Readable(Readable { session: SESSION, slice: SLICE, bytes: 300, boxes: vec![strided], staged: None }),
        Read { session: SESSION, chunks: 5 },
        Ring { id: 6, export: RingExport::Puts(vec![export()]) },
        Buffer { chunk: 7, ring: 8, offset: 4 << 20 },
        Filled { chunk: 9, filled: true },
        Draining,
    })
}

/// The other arm of each `Option` and `Result`, and the other kind of address.
fn other_forms() -> impl IntoIterator<Item = (&'static str, Message)> {
    let (lanes, exports) = (vec![Lane::Packed], Vec::new());
    let progress = WriteDone { last: None, ..WriteDone::nothing(SESSION, Cause::NotFound) };
    let whole = Some(Ending { quiesced: false, state: true, cause: None });
    let stale = Cause::StaleRoute("[2001:db8::1]:7000".parse().unwrap());
    [
        ("host_pool", Message::Pool { id: 1, layout: layout(), lanes, exports, on_device: None }),
        ("no_lane", Message::PoolLane { id: 2, lane: Err(Cause::Refused("why".into())) }),
        ("untraced", Message::RequestInfo(RequestInfo { trace: None, stored: true, ..request() })),
        ("not_last", Message::WriteDone(progress.clone())),
        ("no_cause", Message::WriteDone(WriteDone { last: whole, ..progress })),
        ("ipv6", Message::Probe { session: SESSION, cause: stale }),
    ]
}

fn lanes() -> impl IntoIterator<Item = (&'static str, Lane)> {
    every_variant!(Lane { Packed, Mapped, Put, Read, Staged })
}

fn causes() -> impl IntoIterator<Item = (&'static str, Cause)> {
    let why = || "why".to_owned();
    every_variant!(Cause {
        NotFound,
        StateMissing,
        Cancelled,
        Deadline,
        PinFailed(why()),
        PeerLost(why()),
        Mismatch(Mismatch { field: "model".into(), ours: "a".into(), theirs: "b".into() }),
        Refused(why()),
        Shutdown,
        StaleRoute(([192, 0, 2, 1], 7000).into()),
        Corrupt,
        Internal(why()),
        StoreFull,
        Storage(why()),
        Device(why()),
        Aborted,
    })
}

fn layout() -> Arc<PoolLayout> {
    let planes = vec![
        PlaneLayout { span: 0, offset: 64, strides: Strides::new(4096, 32, 256) },
        PlaneLayout { span: 1, offset: 128, strides: Strides::new(4096, 512, 16).grouped(8, 240) },
    ];
    let components = vec![ComponentLayout { slots: 9, planes }];
    Arc::new(PoolLayout {
        block_tokens: 16,
        split: Default::default(),
        spans: vec![70_000, 80_000],
        components,
    })
}

fn request() -> RequestInfo {
    let (keys, slots) =
        (["a", "bc"].into_iter().collect(), vec![Some(vec![5, 300].into()), None].into());
    RequestInfo {
        session: SESSION,
        request_id: "request-é".into(),
        pool: 3,
        table: Arc::new(BlockTable {
            keys,
            key_tokens: 16,
            tokens: 32..60,
            slots,
            windows_from: 0,
        }),
        turn: 4,
        lane: Lane::Put,
        priority: -5,
        timeout: Duration::from_millis(30_500),
        trace: Some(TraceContext {
            trace_id: [0xaa; 16],
            span_id: [0xbb; 8],
            sampled: true,
            state: None,
        }),
        stored: false,
        avoids_ring: false,
    }
}
