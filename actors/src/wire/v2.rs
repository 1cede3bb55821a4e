//! Wire version 2: version 1's messages, more kinds, and a handshake that tests the link.
//!
//! A new kind is a number, continuing version 1's, and then a protobuf message. A reader ignores
//! numbers and fields that it does not know, so adding either needs no new version.

use std::sync::Arc;
use std::time::Duration;

use kvferry_transports::RouteKind;
use kvferry_transports::memory::cuda::IpcExport;
use kvferry_transports::memory::{Place, Strided};
use kvferry_transports::ucx::Export;
use prost::Message as _;

use super::codec::{append, enums, parse, parse_prefix, structs};
use super::handshake::{PathState, StreamOf, Terms, UcxFailure};
use super::message::{
    ChunkHeader, Malformed, Message, Readable, RequestInfo, RingExport, SessionId,
};
use crate::formatter::MAX_BOXES;
use crate::limits;

const MATCHED: u32 = 10;
const CONFIRM: u32 = 11;
const READY_TO_WRITE: u32 = 12;
const GRANT: u32 = 13;
const NO_OFFER: u32 = 14;
const ABORT: u32 = 15;
const RENEW: u32 = 16;
const REQUEST_WITH_MORE: u32 = 17;
const READABLE: u32 = 18;
const READ: u32 = 19;
const RING: u32 = 20;
const BUFFER: u32 = 21;
const FILLED: u32 = 22;
const DRAINING: u32 = 23;

/// The numbers that describe one box of a `Readable`.
const BOX_NUMBERS: usize = 12;

structs! {
    Terms {
        duplicate: bool,
        may_fall_back: bool,
        has_rdma: bool,
        network_namespace: Option<u64>,
        streams: u32,
        stream_of: Option<StreamOf>,
    };
    StreamOf { token: u64, index: u32 };
    UcxFailure { reason: String, has_remedy: bool };
}
enums! {
    PathState {
        0 => Waiting,
        1 => Heard(route: RouteKind),
        2 => Failed(failure: UcxFailure),
        3 => NotRdma,
    };
    RouteKind { 0 => SharedMemory, 1 => Tcp, 2 => Rdma };
    RingExport { 0 => Puts(spans: Vec<Export>), 1 => Ipc(spans: Vec<IpcExport>) };
}

/// The body of a message about one session.
#[derive(prost::Message)]
struct Session {
    #[prost(fixed64, tag = "1")]
    incarnation: u64,
    #[prost(uint64, tag = "2")]
    counter: u64,
    #[prost(uint64, tag = "3")]
    chunks: u64,
}

/// The body of a message about a request.
#[derive(prost::Message)]
struct Request {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(uint64, tag = "2")]
    remaining_micros: u64,
}

/// The body of a request that says more than version 1's can.
#[derive(prost::Message)]
struct RequestWithMore {
    #[prost(bytes, tag = "1")]
    in_version_1: Vec<u8>,
    #[prost(uint32, tag = "2")]
    windows_from: u32,
    #[prost(bool, tag = "3")]
    avoids_ring: bool,
    #[prost(string, optional, tag = "4")]
    trace_state: Option<String>,
}

/// The body of a `Readable`.
#[derive(prost::Message)]
struct Chunk {
    /// A packed chunk's header.
    #[prost(bytes, tag = "1")]
    header: Vec<u8>,
    #[prost(uint64, tag = "2")]
    bytes: u64,
    /// For each box: its address, run, four counts, four strides, and the two ends of its window.
    #[prost(uint64, repeated, tag = "3")]
    boxes: Vec<u64>,
    #[prost(uint64, optional, tag = "4")]
    staged: Option<u64>,
}

/// The body of a message about a ring, or about one of its buffers.
#[derive(prost::Message)]
struct Ring {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(bytes, tag = "2")]
    export: Vec<u8>,
    #[prost(uint64, tag = "3")]
    chunk: u64,
    #[prost(uint64, tag = "4")]
    offset: u64,
    #[prost(bool, tag = "5")]
    filled: bool,
}

pub(super) fn encode(message: &Message, bytes: &mut Vec<u8>) -> bool {
    let body = |&SessionId { incarnation, counter }| Session { incarnation, counter, chunks: 0 };
    match message {
        Message::Matched { session } => tagged(MATCHED, &body(session), bytes),
        Message::Confirm { session } => tagged(CONFIRM, &body(session), bytes),
        Message::ReadyToWrite { session } => tagged(READY_TO_WRITE, &body(session), bytes),
        Message::Grant { session } => tagged(GRANT, &body(session), bytes),
        Message::NoOffer { session } => tagged(NO_OFFER, &body(session), bytes),
        Message::Abort { request_id, remaining } => {
            let (id, remaining_micros) = (request_id.clone(), remaining.as_micros() as u64);
            tagged(ABORT, &Request { id, remaining_micros }, bytes)
        }
        Message::Renew { request_id } => {
            tagged(RENEW, &Request { id: request_id.clone(), remaining_micros: 0 }, bytes)
        }
        Message::RequestInfo(info)
            if info.table.windows_from > 0 || info.avoids_ring || trace_state(info).is_some() =>
        {
            let (windows_from, avoids_ring) = (info.table.windows_from, info.avoids_ring);
            let (in_version_1, trace_state) = (Vec::new(), trace_state(info).map(Into::into));
            let mut body = RequestWithMore { in_version_1, windows_from, avoids_ring, trace_state };
            append(info, &mut body.in_version_1) && tagged(REQUEST_WITH_MORE, &body, bytes)
        }
        Message::Readable(Readable { session, slice, bytes: len, boxes, staged }) => {
            let boxes = boxes.iter().flat_map(numbers_of).map(|number| number as u64).collect();
            let mut body = Chunk { header: Vec::new(), bytes: *len as u64, boxes, staged: *staged };
            append(&ChunkHeader { session: *session, slice: slice.clone() }, &mut body.header)
                && tagged(READABLE, &body, bytes)
        }
        &Message::Read { ref session, chunks } => {
            tagged(READ, &Session { chunks, ..body(session) }, bytes)
        }
        Message::Ring { id, export } => {
            let mut body = Ring { id: *id, ..Ring::default() };
            append(export, &mut body.export) && tagged(RING, &body, bytes)
        }
        &Message::Buffer { chunk, ring: id, offset } => {
            tagged(BUFFER, &Ring { id, chunk, offset: offset as u64, ..Ring::default() }, bytes)
        }
        &Message::Filled { chunk, filled } => {
            tagged(FILLED, &Ring { chunk, filled, ..Ring::default() }, bytes)
        }
        Message::Draining => tagged(DRAINING, &(), bytes),
        of_version_1 => append(of_version_1, bytes),
    }
}

pub(super) fn decode(bytes: &[u8]) -> Result<Option<Message>, Malformed> {
    let (kind, body) = parse_prefix::<u32>(bytes).ok_or(Malformed)?;
    let session = || {
        let Session { incarnation, counter, .. } = Session::decode(body).map_err(|_| Malformed)?;
        Ok(SessionId { incarnation, counter })
    };
    let request = || {
        let request = Request::decode(body).ok();
        request.filter(|it| it.id.len() <= limits::REQUEST_ID_BYTES).ok_or(Malformed)
    };
    Ok(Some(match kind {
        ..MATCHED => parse(bytes).ok_or(Malformed)?,
        MATCHED => Message::Matched { session: session()? },
        CONFIRM => Message::Confirm { session: session()? },
        READY_TO_WRITE => Message::ReadyToWrite { session: session()? },
        GRANT => Message::Grant { session: session()? },
        NO_OFFER => Message::NoOffer { session: session()? },
        ABORT => {
            let Request { id, remaining_micros } = request()?;
            Message::Abort { request_id: id, remaining: Duration::from_micros(remaining_micros) }
        }
        RENEW => Message::Renew { request_id: request()?.id },
        REQUEST_WITH_MORE => {
            let body = RequestWithMore::decode(body).map_err(|_| Malformed)?;
            let mut info: RequestInfo = parse(&body.in_version_1).ok_or(Malformed)?;
            Arc::make_mut(&mut info.table).windows_from = body.windows_from;
            let state = body.trace_state.filter(|it| it.len() <= limits::TRACE_STATE_BYTES);
            info.trace.iter_mut().for_each(|trace| trace.state = state.as_deref().map(Into::into));
            Message::RequestInfo(RequestInfo { avoids_ring: body.avoids_ring, ..info })
        }
        READABLE => Message::Readable(readable(body).ok_or(Malformed)?),
        READ => {
            let chunks = Session::decode(body).map_err(|_| Malformed)?.chunks;
            Message::Read { session: session()?, chunks }
        }
        RING | BUFFER | FILLED => {
            let Ring { id, export, chunk, offset, filled } =
                Ring::decode(body).map_err(|_| Malformed)?;
            match kind {
                RING => Message::Ring { id, export: parse(&export).ok_or(Malformed)? },
                BUFFER => Message::Buffer { chunk, ring: id, offset: offset as usize },
                _ => Message::Filled { chunk, filled },
            }
        }
        DRAINING => <()>::decode(body).map(|()| Message::Draining).map_err(|_| Malformed)?,
        _ => return Ok(None),
    }))
}

fn trace_state(info: &RequestInfo) -> Option<&str> {
    info.trace.as_ref()?.state.as_deref()
}

fn readable(body: &[u8]) -> Option<Readable> {
    // Each number takes eight times as much once it is decoded (S6).
    let is_bounded = body.len() <= MAX_BOXES * BOX_NUMBERS * 10 + 1024;
    let Chunk { header, bytes, boxes, staged } = is_bounded.then(|| Chunk::decode(body))?.ok()?;
    let (ChunkHeader { session, slice }, (boxes, rest)) = (parse(&header)?, boxes.as_chunks());
    let most = if staged.is_some() { limits::STAGED_CHUNK_BYTES } else { limits::READ_CHUNK_BYTES };
    let is_valid = rest.is_empty() && boxes.len() <= MAX_BOXES && bytes <= most as u64;
    let boxes = boxes.iter().map(|numbers| box_of(numbers.map(|number| number as usize))).collect();
    is_valid.then_some(Readable { session, slice, bytes: bytes as usize, boxes, staged })
}

fn numbers_of(strided: &Strided<1>) -> [usize; BOX_NUMBERS] {
    let Strided { run, counts: [a, b, c, d], places: [place], ref window } = *strided;
    let [e, f, g, h] = place.strides;
    [place.offset, run, a, b, c, d, e, f, g, h, window.start, window.end]
}

fn box_of([offset, run, a, b, c, d, e, f, g, h, start, end]: [usize; BOX_NUMBERS]) -> Strided<1> {
    let places = [Place { span: 0, offset, strides: [e, f, g, h] }];
    Strided { run, counts: [a, b, c, d], places, window: start..end }
}

fn tagged(kind: u32, body: &impl prost::Message, bytes: &mut Vec<u8>) -> bool {
    append(&kind, bytes) && body.encode(bytes).is_ok()
}
