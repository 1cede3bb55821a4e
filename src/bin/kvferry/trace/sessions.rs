//! Gathers a capture's spans into sessions, and joins their two ends.

use std::collections::HashMap;

use super::capture::{Capture, Span, Stream};

pub(super) const PHASES: [&str; 5] = kvferry::Phases::NAMES;
pub(super) const TRANSMISSION: usize = 3;

/// A trace's id, and a span's.
type SpanKey<'a> = (&'a str, &'a str);

pub(super) struct Sessions<'a> {
    pub(super) all: Vec<Session<'a>>,
    spans: HashMap<SpanKey<'a>, &'a Span>,
    /// By the delivery's session id, the engine, and the engine at the other end.
    transmissions: HashMap<(bool, [&'a str; 3]), (usize, &'a Span)>,
}

pub(super) struct Session<'a> {
    pub(super) stream: &'a Stream,
    pub(super) span: &'a Span,
    pub(super) is_target: bool,
    pub(super) phases: [Option<&'a Span>; 5],
    pub(super) peers: Vec<&'a Span>,
    pub(super) hint: Option<&'a Span>,
    pub(super) completion: Option<&'a Span>,
}

pub(super) fn index(capture: &Capture) -> Sessions<'_> {
    let (mut spans, mut children) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
    let every_span = || {
        capture
            .streams
            .iter()
            .flat_map(|stream| stream.spans.iter().map(move |span| (stream, span)))
    };
    for (_, span) in every_span() {
        spans.insert((&*span.trace_id, &*span.span_id), span);
        children.entry((&*span.trace_id, &*span.parent_span_id)).or_default().push(span);
    }
    let named = |parent: &Span, name: &str| -> Vec<&Span> {
        let all = children.get(&(&*parent.trace_id, &*parent.span_id)).into_iter().flatten();
        all.copied().filter(|child| child.name.strip_prefix("kvferry.") == Some(name)).collect()
    };
    let (mut all, mut transmissions) = (Vec::new(), HashMap::new());
    for (stream, span) in every_span().filter(|(_, span)| is_session(span)) {
        let (phases, is_target) =
            (PHASES.map(|phase| named(span, phase).pop()), span.name != "kvferry.serve");
        let peers = named(phases[TRANSMISSION].unwrap_or(span), "peer");
        for &peer in &peers {
            let [session, other] = ends(peer);
            transmissions.insert((is_target, [session, stream.engine(), other]), (all.len(), peer));
        }
        let [hint, completion] = ["hint", "completion"].map(|name| named(span, name).pop());
        all.push(Session { stream, span, is_target, phases, peers, hint, completion });
    }
    Sessions { all, spans, transmissions }
}

pub(super) fn is_session(span: &Span) -> bool {
    matches!(&*span.name, "kvferry.deliver" | "kvferry.serve" | "kvferry.fetch" | "kvferry.deposit")
}

fn ends(peer: &Span) -> [&str; 2] {
    ["kvferry.session", "kvferry.peer.engine"].map(|key| peer.text(key).unwrap_or_default())
}

impl<'a> Sessions<'a> {
    pub(super) fn parent(&self, span: &Span) -> Option<&'a Span> {
        self.spans.get(&(&*span.trace_id, &*span.parent_span_id)).copied()
    }

    /// The same transmission as the other rank saw it.
    pub(super) fn other_end(
        &self,
        own: &Session<'a>,
        peer: &'a Span,
    ) -> Option<(&Session<'a>, &'a Span)> {
        let [session, other] = ends(peer);
        let found =
            self.transmissions.get(&(!own.is_target, [session, other, own.stream.engine()]));
        found.map(|&(index, span)| (&self.all[index], span))
    }
}

impl Session<'_> {
    pub(super) fn request_id(&self) -> &str {
        self.span.text("kvferry.request.id").unwrap_or_default()
    }

    pub(super) fn role(&self) -> &'static str {
        match &*self.span.name {
            "kvferry.serve" => "source",
            "kvferry.fetch" => "fetch",
            "kvferry.deposit" => "deposit",
            _ => "target",
        }
    }

    pub(super) fn rank(&self) -> i64 {
        self.span.number("kvferry.rank").unwrap_or_default()
    }
}

/// When a target's peer span got the last `write_done`.
pub(super) fn heard_last(peer: &Span) -> Option<i64> {
    let last = peer
        .events
        .iter()
        .find(|event| event.attributes.0.get("kvferry.last") == Some(&true.into()));
    last.map(|event| event.time)
}
