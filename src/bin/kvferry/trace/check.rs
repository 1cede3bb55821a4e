//! What a whole, consistent capture must satisfy.

use std::collections::{BTreeMap, HashSet};

use sha2::{Digest, Sha256};

use super::capture::{Capture, Span, Stream};
use super::sessions::{Session, Sessions, heard_last, is_session};

/// Two clocks may drift apart by this part of the time for which their engines have run.
const DRIFT: i64 = 10_000;
const MAX_RANKS: i64 = 4096;

/// The problems found. Each names a file, or the rank whose file is missing.
pub(super) fn problems(capture: &Capture, sessions: &Sessions<'_>) -> Vec<String> {
    let mut problems = capture.damage.clone();
    problems.extend(missing_streams(capture));
    let mut engines = HashSet::new();
    for stream in &capture.streams {
        let repeated = !engines.insert(stream.engine());
        let found = repeated.then(|| "another file holds the same stream".into());
        let found = found.into_iter().chain(check_stream(stream, sessions));
        problems.extend(found.map(|problem: String| format!("{}: {problem}", stream.file)));
    }
    for session in &sessions.all {
        let mut found = check_session(session, sessions);
        for &peer in &session.peers {
            found.extend(check_join(session, peer, sessions, &engines));
        }
        let (file, id) = (&session.stream.file, session.request_id());
        problems.extend(found.iter().map(|problem| format!("{file}: request {id:?}: {problem}")));
    }
    problems
}

fn missing_streams(capture: &Capture) -> Vec<String> {
    let mut jobs = BTreeMap::<_, (i64, HashSet<_>)>::new();
    for stream in &capture.streams {
        let (size, ranks) = jobs.entry(stream.job()).or_default();
        *size = stream.resource.number("kvferry.world.size").unwrap_or(0).clamp(*size, MAX_RANKS);
        ranks.extend(stream.world_rank());
    }
    let missing = jobs.iter().flat_map(|(job, (size, ranks))| {
        let absent = (0..*size).filter(|rank| !ranks.contains(rank));
        absent.map(move |rank| {
            format!("rank_{rank}_*.jsonl: rank {rank}'s stream is missing from job {job}")
        })
    });
    missing.collect()
}

fn check_stream(stream: &Stream, sessions: &Sessions<'_>) -> Vec<String> {
    let mut problems = Vec::new();
    match stream.summary_span().map(|summary_span| summary_span.number("kvferry.spans")) {
        None => problems.push("it is cut short; its engine is still running, or crashed".into()),
        Some(written) if written != Some(stream.spans.len() as i64 - 1) => {
            let (found, written) = (stream.spans.len() - 1, written.unwrap_or(0));
            problems.push(format!("it holds {found} spans, and its engine wrote {written}"));
        }
        Some(_) => {}
    }
    if let Some(lost @ 1..) = stream
        .summary_span()
        .and_then(|summary_span| summary_span.number("kvferry.records.dropped"))
    {
        problems.push(format!("its engine dropped {lost} records, because the disk was slow"));
    }
    for span in &stream.spans {
        if is_session(span) || span.name == "kvferry.request" {
            let id = span.text("kvferry.request.id").unwrap_or_default();
            if span.text("kvferry.request.hash") != Some(&format!("{:.16x}", Sha256::digest(id))) {
                problems.push(format!("the request id {id:?} does not match its hash"));
            }
        } else if span.name != "kvferry.engine" && sessions.parent(span).is_none() {
            problems.push(format!("span {} ({}) has no parent", span.span_id, span.name));
        }
        if span.end < span.start {
            problems.push(format!("span {} ({}) ends before it starts", span.span_id, span.name));
        }
    }
    problems
}

fn check_session(session: &Session<'_>, sessions: &Sessions<'_>) -> Vec<String> {
    let (span, mut problems) = (session.span, Vec::new());
    let above = sessions.parent(span).and_then(|parent| parent.text("kvferry.request.id"));
    if let Some(other) = above.filter(|&other| other != session.request_id()) {
        problems.push(format!("its parent span is of request {other:?}"));
    }
    if !session.is_target && !session.peers.is_empty() && above.is_none() {
        problems.push("it is under no delivery".into());
    }
    let mut own_events = session.peers.iter().chain([&span]).flat_map(|span| &span.events);
    if let Some(late) = own_events.find(|event| event.time > span.end) {
        problems.push(format!("{} comes after its end", late.name));
    }
    let mut phases = session.phases.iter().flatten();
    if phases.try_fold(span.start, |at, phase| (phase.start == at).then_some(phase.end))
        != Some(span.end)
    {
        problems.push("its phases do not add up to its duration".into());
    }
    if (span.text("kvferry.status") == Some("success")) == span.text("kvferry.cause").is_some() {
        problems.push("it must have a cause exactly when it did not succeed".into());
    }

    let at =
        |span: Option<&Span>, name: &'static str| (name, span.and_then(|span| span.time_of(name)));
    let of_peers = |name| (name, session.peers.iter().filter_map(|peer| peer.time_of(name)).max());
    let (events, needed) = match session.is_target {
        true => (
            vec![
                at(session.hint, "hint.submitted"),
                at(session.hint, "hint.used"),
                of_peers("write_done.received"),
                at(Some(span), "join.complete"),
                at(Some(span), "completion.queued"),
                at(session.completion, "caller.observed"),
            ],
            0..5,
        ),
        false => (
            vec![
                at(Some(span), "pin.taken"),
                of_peers("write.finished"),
                at(Some(span), "completion.queued"),
            ],
            0..3,
        ),
    };
    // A session that ended short, or had nothing to move, skips some of them.
    if span.text("kvferry.status") == Some("success") && !session.peers.is_empty() {
        let absent = events[needed].iter().filter(|(_, time)| time.is_none());
        problems.extend(absent.map(|(name, _)| format!("it has no {name} event")));
    }
    let events: Vec<_> =
        events.into_iter().filter_map(|(name, time)| Some((name, time?))).collect();
    let swapped = events.windows(2).filter(|pair| pair[0].1 > pair[1].1);
    problems.extend(swapped.map(|pair| format!("{} comes after {}", pair[0].0, pair[1].0)));

    let total = |spans: &[&Span], key| {
        spans.iter().filter_map(|span| span.number(key)).map(i128::from).sum::<i128>()
    };
    let by_peer = total(&session.peers, "kvferry.bytes");
    let own = total(&[span], "kvferry.bytes") + total(&[span], "kvferry.bytes.discarded")
        - total(&[span], "kvferry.bytes.local");
    // A source's other targets may be in other traces.
    let all_here = span.number("kvferry.peers") == Some(session.peers.len() as i64);
    if by_peer > own || (all_here && by_peer < own) {
        problems.push(format!("it counts {own} bytes, and its peers' spans {by_peer}"));
    }
    problems
}

fn check_join<'a>(
    session: &Session<'a>,
    peer: &'a Span,
    sessions: &Sessions<'a>,
    engines: &HashSet<&str>,
) -> Option<String> {
    let rank = peer.number("kvferry.peer.rank").unwrap_or_default();
    let other_role = if session.is_target { "source" } else { "target" };
    let bytes = peer.number("kvferry.bytes").unwrap_or(0);
    let Some((other, other_peer)) = sessions.other_end(session, peer) else {
        let engine = peer.text("kvferry.peer.engine").unwrap_or_default();
        if !engines.contains(engine) {
            return Some(format!(
                "the stream of {other_role} rank {rank} (engine {engine}) is missing"
            ));
        }
        // A request that was cut off or refused may never have become a session at its source.
        let answered = matches!(session.span.text("kvferry.cause"), None | Some("not_found"));
        let expected = !session.is_target || bytes > 0 || answered;
        return expected.then(|| format!("{other_role} rank {rank} has no record of it"));
    };
    if !session.is_target {
        return None;
    }
    let (file, written) = (&other.stream.file, other_peer.number("kvferry.bytes").unwrap_or(0));
    let finished = other_peer.time_of("write.finished").zip(heard_last(peer));
    if other.span.trace_id != session.span.trace_id || other.request_id() != session.request_id() {
        Some(format!(
            "{file} has it as request {:?} in trace {}",
            other.request_id(),
            other.span.trace_id
        ))
    } else if bytes > written || (finished.is_some() && bytes < written) {
        Some(format!("{bytes} bytes arrived, and {file} says that {written} were written"))
    } else if finished.is_some_and(|(sent, heard)| {
        clock_tolerance(session, other)
            .is_some_and(|clock_tolerance| sent - heard > clock_tolerance)
    }) {
        Some(format!("its last write_done arrived before {file} finished writing"))
    } else {
        None
    }
}

/// How far two ranks' clocks may differ. Only the ranks of one group share a clock.
fn clock_tolerance(one: &Session<'_>, other: &Session<'_>) -> Option<i64> {
    let error = |stream: &Stream| {
        let drift = stream.summary_span().map_or(0, |summary_span| summary_span.duration() / DRIFT);
        Some(stream.resource.number("kvferry.clock.uncertainty_ns")?.saturating_add(drift))
    };
    (one.stream.job() == other.stream.job())
        .then_some(error(one.stream)?.saturating_add(error(other.stream)?))
}
