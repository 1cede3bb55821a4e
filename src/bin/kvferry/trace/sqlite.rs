//! A capture as tables. `docs/observability.md` describes them.

use std::error::Error;
use std::path::Path;

use rusqlite::{Connection, params};

use super::capture::{Capture, Span};
use super::sessions;

const SCHEMA: &str = "
PRAGMA journal_mode = OFF;
PRAGMA user_version = 1;
CREATE TABLE streams (file TEXT PRIMARY KEY, job TEXT, engine TEXT, world_rank INTEGER, resource TEXT);
CREATE TABLE spans (file TEXT, trace_id TEXT, span_id TEXT, parent_span_id TEXT, name TEXT,
    start_ns INTEGER, end_ns INTEGER, attributes TEXT);
CREATE TABLE events (span_id TEXT, name TEXT, time_ns INTEGER, attributes TEXT);
CREATE TABLE sessions (file TEXT, trace_id TEXT, span_id TEXT, request_id TEXT, role TEXT,
    rank INTEGER, status TEXT, cause TEXT, requested_blocks INTEGER, blocks INTEGER, bytes INTEGER,
    discarded_bytes INTEGER, start_ns INTEGER, duration_ns INTEGER, request_info_ns INTEGER,
    preparation_ns INTEGER, preprocess_ns INTEGER, transmission_ns INTEGER, postprocess_ns INTEGER);
CREATE TABLE transmissions (span_id TEXT, session_span_id TEXT, other_span_id TEXT,
    peer_rank INTEGER, lane TEXT, blocks INTEGER, bytes INTEGER, start_ns INTEGER, duration_ns INTEGER);
CREATE INDEX spans_by_id ON spans (span_id);
CREATE INDEX events_by_span ON events (span_id);
CREATE INDEX sessions_by_request ON sessions (request_id);
";

pub(super) fn write(capture: &Capture, path: &Path) -> Result<(), Box<dyn Error>> {
    let mut database = Connection::open(path)?;
    database.execute_batch(SCHEMA)?;
    let database = database.transaction()?;
    let insert = |table: &str, values: &[&dyn rusqlite::ToSql]| {
        let sql = format!("INSERT INTO {table} VALUES (?{})", ",?".repeat(values.len() - 1));
        database.prepare_cached(&sql)?.execute(values)
    };
    for stream in &capture.streams {
        let resource = serde_json::to_string(&stream.resource.0)?;
        insert(
            "streams",
            params![stream.file, stream.job(), stream.engine(), stream.world_rank(), resource],
        )?;
        for span in &stream.spans {
            let Span { trace_id, span_id, name, start, end, .. } = span;
            let parent = Some(&span.parent_span_id).filter(|parent| !parent.is_empty());
            let attributes = serde_json::to_string(&span.attributes.0)?;
            insert(
                "spans",
                params![stream.file, trace_id, span_id, parent, name, start, end, attributes],
            )?;
            for event in &span.events {
                let attributes = serde_json::to_string(&event.attributes.0)?;
                insert("events", params![span_id, event.name, event.time, attributes])?;
            }
        }
    }
    let sessions = sessions::index(capture);
    for session in &sessions.all {
        let (span, [a, b, c, d, e]) =
            (session.span, session.phases.map(|phase| phase.map(Span::duration)));
        let (file, id, role, rank) =
            (&session.stream.file, session.request_id(), session.role(), session.rank());
        let [status, cause] = ["kvferry.status", "kvferry.cause"].map(|key| span.text(key));
        let [requested, blocks, bytes, discarded] =
            ["blocks.requested", "blocks", "bytes", "bytes.discarded"]
                .map(|key| span.number(&format!("kvferry.{key}")));
        let (own, duration) = (&span.span_id, span.duration());
        let who = params![file, span.trace_id, own, id, role, rank, status, cause];
        let amounts = params![requested, blocks, bytes, discarded];
        insert("sessions", &[who, amounts, params![span.start, duration, a, b, c, d, e]].concat())?;
        for &peer in &session.peers {
            let other = sessions.other_end(session, peer).map(|(_, other)| &other.span_id);
            let [rank, blocks, bytes] =
                ["peer.rank", "blocks", "bytes"].map(|key| peer.number(&format!("kvferry.{key}")));
            let (lane, duration) = (peer.text("kvferry.lane"), peer.duration());
            insert(
                "transmissions",
                params![peer.span_id, own, other, rank, lane, blocks, bytes, peer.start, duration],
            )?;
        }
    }
    Ok(database.commit()?)
}
