//! A replay's report, for people.

use indicatif::{HumanBytes, HumanCount};

use super::report::{CheckpointReport, Percentiles, Report};
use crate::spec::kv_dtype;
use crate::{Failure, failure};

pub(super) fn print(report: &Report<'_>) -> Result<(), Failure> {
    failure::print(if report.job.args.json { report.json().to_string() } else { render(report) })
}

fn render(report: &Report<'_>) -> String {
    let verdict = match report.fault() {
        None => "verified every byte that decode was delivered",
        Some(_) => "verified NO: the bytes are not those that prefill should have made",
    };
    let sections = [summary(report), tiers(report), paths(report), latencies(report)];
    let sections = sections.into_iter().filter(|lines| !lines.is_empty());
    sections.map(|lines| lines.join("\n") + "\n\n").collect::<String>() + verdict
}

fn summary(report: &Report<'_>) -> Vec<String> {
    let Report { job, played, prefill, decode, restarts, .. } = report;
    let [requests, cached, blocks, distinct, hits] = [
        played.requests,
        prefill.counts.fully_cached_requests,
        played.blocks,
        played.distinct_blocks,
        prefill.counts.hit_blocks,
    ]
    .map(HumanCount);
    let pace = job.args.speed.zip(job.requests.last()).map(|(speed, last)| {
        let span = last.arrival.as_secs_f64() * speed;
        format!("at {speed} times the pace of the trace's {span:.3} s")
    });
    let pace = pace.unwrap_or("one after another".into());
    let percent = 100.0 * report.hit_rate();
    let mut lines = vec![
        format!(
            "model    {}, {} a block of {} tokens",
            job.args.model,
            HumanBytes(job.block_bytes),
            job.args.block_tokens
        ),
        format!("dtype    {}", kv_dtype(&job.model)),
        format!("requests {requests} in {:.2} s, {pace}; {cached} fully cached", decode.seconds),
        format!("hits     {hits} of {blocks} blocks ({percent:.1}%); {distinct} distinct"),
    ];
    if played.is_interrupted {
        let left = HumanCount(job.requests.len() as u64 - played.requests);
        lines.push(format!("stopped  by Ctrl-C, with {left} requests left"));
    }
    if job.has_state() {
        let CheckpointReport { stored, dropped, bytes_written, bytes_held, .. } =
            prefill.checkpoints;
        let [tokens, stored, dropped] = [report.usable_tokens(), stored, dropped].map(HumanCount);
        let [written, held] = [bytes_written, bytes_held].map(HumanBytes);
        let percent = 100.0 * prefill.counts.usable_blocks as f64 / played.blocks.max(1) as f64;
        lines.push(format!("usable   {tokens} tokens ({percent:.1}%), which end at a checkpoint"));
        lines.push(format!("state    {stored} checkpoints, {written} written and {held} held; {dropped} did not fit"));
    }
    if job.args.prefills > 1 || *restarts > 0 {
        let (prefills, from_peers) = (job.args.prefills, HumanCount(prefill.counts.peer_blocks));
        lines.push(format!(
            "prefills {prefills}, with {restarts} restarts; {from_peers} blocks came from peers"
        ));
    }
    let way = decode.transport.as_ref().zip(decode.lane.as_ref());
    lines.extend(way.map(|(transport, lane)| format!("over     {transport}, {lane} lane")));
    let lost = prefill.tiers.iter().filter(|(_, tier)| tier.lost > 0);
    lines.extend(lost.map(|(name, tier)| {
        format!("lost     {} blocks of the {name} tier, damaged or unreadable", tier.lost)
    }));
    lines
}

fn tiers(report: &Report<'_>) -> Vec<String> {
    let rows = report.prefill.tiers.iter().map(|(name, tier)| {
        let cells = [
            HumanBytes(tier.capacity_blocks * report.job.block_bytes).to_string(),
            HumanCount(tier.hits).to_string(),
            HumanCount(tier.evictions).to_string(),
            HumanBytes(tier.bytes_read).to_string(),
            rate(tier.read_gb_per_s),
            HumanBytes(tier.bytes_written).to_string(),
            rate(tier.write_gb_per_s),
        ];
        (name.as_str(), cells)
    });
    grid("tier", ["size", "hits", "evictions", "read", "GB/s", "written", "GB/s"], rows)
}

fn paths(report: &Report<'_>) -> Vec<String> {
    let rows = report.paths().map(|(name, flow)| {
        let (blocks, bytes) = (HumanCount(flow.blocks), HumanBytes(flow.bytes));
        (name, [blocks.to_string(), bytes.to_string(), rate(flow.gb_per_s)])
    });
    grid("path", ["blocks", "bytes", "GB/s"], rows)
}

fn latencies(report: &Report<'_>) -> Vec<String> {
    let rows = report.latencies().map(|(name, Percentiles { p50, p90, p99, max })| {
        (name, [p50, p90, p99, max].map(|time| format!("{time:.3}")))
    });
    grid("latency ms", ["p50", "p90", "p99", "max"], rows)
}

/// A table with no rows has no heading either.
fn grid<'a, const N: usize>(
    title: &'a str,
    columns: [&str; N],
    rows: impl Iterator<Item = (&'a str, [String; N])>,
) -> Vec<String> {
    let line = |(name, cells): (&str, [String; N])| {
        format!("{name:<12}{}", cells.map(|cell| format!(" {cell:>11}")).concat())
    };
    let mut rows = rows.peekable();
    let heading = rows.peek().map(|_| (title, columns.map(String::from)));
    heading.into_iter().chain(rows).map(line).collect()
}

fn rate(gb_per_s: Option<f64>) -> String {
    gb_per_s.map_or("-".into(), |rate| format!("{rate:.2}"))
}
