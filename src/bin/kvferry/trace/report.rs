//! The figures behind `report.html`, which draws them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;

use serde_json::{Value, json};

use super::capture::{Capture, Span};
use super::check;
use super::sessions::{self, PHASES, Session, Sessions, TRANSMISSION};

/// Keeps the page small. Percentiles still cover every request.
const MAX_REQUESTS_DRAWN: usize = 2000;

/// From its first delivery's start until the caller saw its last outcome.
struct Request<'a> {
    sessions: Vec<&'a Session<'a>>,
    start: i64,
    duration: i64,
    last: &'a Session<'a>,
}

pub(super) fn write(capture: &Capture, path: &Path) -> Result<(), Box<dyn Error>> {
    let sessions = sessions::index(capture);
    let mut grouped = BTreeMap::<_, Vec<_>>::new();
    for session in &sessions.all {
        grouped.entry((&session.span.trace_id, session.request_id())).or_default().push(session);
    }
    let mut requests: Vec<_> = grouped.into_values().filter_map(Request::new).collect();
    requests.sort_by_key(|request| Reverse(request.duration));

    let mut rows = vec![percentiles("request", "total", requests.iter().map(|it| it.duration))];
    for role in ["target", "source"] {
        let own = || {
            sessions
                .all
                .iter()
                .filter(|session| session.role() == role && !session.peers.is_empty())
        };
        for (index, phase) in PHASES.iter().enumerate() {
            rows.push(percentiles(
                role,
                phase,
                own().filter_map(|it| it.phases[index]).map(Span::duration),
            ));
        }
        rows.push(percentiles(
            role,
            "caller",
            own().filter_map(|it| it.completion).map(Span::duration),
        ));
    }
    let drawn = requests.iter().take(MAX_REQUESTS_DRAWN).map(|request| request.describe(&sessions));
    let delivered = sessions.all.iter().filter(|session| session.is_target);
    let data = json!({
        "ranks": capture.streams.len(),
        "count": requests.len(),
        "short": requests.iter().filter(|request| request.cause().is_some()).count(),
        "bytes": delivered.filter_map(|it| it.span.number("kvferry.bytes")).fold(0, i64::saturating_add),
        "problems": check::problems(capture, &sessions).len(),
        "percentiles": rows.into_iter().flatten().collect::<Value>(),
        "requests": drawn.collect::<Value>(),
    });
    // With no `<` in it, no request id can end the script element that holds the data.
    let data = data.to_string().replace('<', "\\u003c");
    Ok(std::fs::write(path, include_str!("report.html").replacen("@DATA@", &data, 1))?)
}

fn percentiles(side: &str, phase: &str, times: impl Iterator<Item = i64>) -> Option<Value> {
    let mut times: Vec<_> = times.collect();
    times.sort_unstable();
    let last = times.len().checked_sub(1)?;
    let at = [50, 90, 99, 100].map(|percent| times[(last * percent).div_ceil(100)]);
    Some(json!({ "side": side, "phase": phase, "times": at }))
}

impl<'a> Request<'a> {
    /// `None` for an offer that no delivery claimed.
    fn new(mut sessions: Vec<&'a Session<'a>>) -> Option<Self> {
        sessions.sort_by_key(|session| (session.is_target, session.rank()));
        let targets = || sessions.iter().copied().filter(|session| session.is_target);
        let seen = |session: &Session<'_>| session.completion.unwrap_or(session.span).end;
        let (start, last) =
            (targets().map(|it| it.span.start).min()?, targets().max_by_key(|it| seen(it))?);
        Some(Self { start, duration: seen(last) - start, last, sessions })
    }

    fn cause(&self) -> Option<&str> {
        let mut targets = self.sessions.iter().filter(|session| session.is_target);
        targets.find_map(|session| session.span.text("kvferry.cause.detail"))
    }

    /// The longest interval on the critical path to the last outcome. While that target was waiting
    /// in transmission, the intervals are those of the source that it heard from last.
    fn held_up_by(&self, sessions: &Sessions<'a>) -> Option<(i64, &Session<'a>, &'static str)> {
        let target = self.last;
        let slowest = target.peers.iter().max_by_key(|peer| peer.end);
        let source = slowest
            .and_then(|peer| sessions.other_end(target, peer))
            .map(|(source, _)| source.span);
        let source = self
            .sessions
            .iter()
            .copied()
            .find(|it| source.is_some_and(|span| std::ptr::eq(span, it.span)));
        let mut stretches = vec![(target.span.start - self.start, target, "late start")];
        stretches.extend(target.completion.map(|waiting| (waiting.duration(), target, "caller")));
        for (index, phase) in target.phases.iter().enumerate() {
            let Some(phase) = phase else { continue };
            let mut own = phase.duration();
            for (theirs, name) in source
                .iter()
                .filter(|_| index == TRANSMISSION)
                .flat_map(|it| it.phases.iter().zip(PHASES))
            {
                let overlap = theirs
                    .map_or(0, |it| (it.end.min(phase.end) - it.start.max(phase.start)).max(0));
                stretches.extend(source.map(|source| (overlap, source, name)));
                own = own.saturating_sub(overlap);
            }
            // A target that never got as far as asking has all its time in postprocess.
            stretches.push((
                own,
                target,
                PHASES[if target.phases[0].is_some() { index } else { 0 }],
            ));
        }
        stretches.into_iter().max_by_key(|stretch| stretch.0)
    }

    fn describe(&self, sessions: &Sessions<'a>) -> Value {
        let bounds = |span: &Span| [span.start - self.start, span.end - self.start];
        let row = |session: &&Session<'_>| {
            let phases = session.phases.iter().chain([&session.completion]);
            json!({
                "role": session.role(),
                "rank": session.rank(),
                "bytes": session.span.number("kvferry.bytes"),
                "phases": phases.map(|phase| phase.map(bounds)).collect::<Vec<_>>(),
                "peers": session.peers.iter().map(|it| (it.number("kvferry.peer.rank"), bounds(it))).collect::<Vec<_>>(),
            })
        };
        let held = self.held_up_by(sessions).map(|(time, session, phase)| {
            json!({ "time": time, "role": session.role(), "rank": session.rank(), "phase": phase })
        });
        json!({
            "id": self.last.request_id(),
            "trace": self.last.span.trace_id,
            "duration": self.duration,
            "cause": self.cause(),
            "held": held,
            "sessions": self.sessions.iter().map(row).collect::<Value>(),
        })
    }
}
