//! A run's report, for people.

use indicatif::HumanCount;

use super::job::{Job, Side};
use super::report::{PHASES, Report};

pub(super) fn render(job: &Job<'_>, report: &Report) -> String {
    let shape = &job.args.shape;
    let requests = if report.requests == 1 { "request" } else { "requests" };
    let mut lines = vec![
        format!(
            "model    {}, {} {requests} of {} tokens",
            shape.model, report.requests, shape.tokens
        ),
        format!("dtype    {}", crate::spec::kv_dtype(&job.model)),
        format!("prefill  {}", shape.prefill.described()),
        format!("decode   {}", shape.decode.described()),
    ];
    if let [Some(transport), Some(lane), Some(route)] = report.ways() {
        let version = report.ucx_version.as_ref().filter(|_| transport.contains("ucx"));
        let version = version.map(|version| format!(" {version}")).unwrap_or_default();
        lines.push(format!("over     {transport}{version} ({route}), {lane} lane"));
    }

    lines.push(format!("\n{:<16}{:>12}{:>12}", "median ms", "prefill", "decode"));
    for (phase, name) in PHASES.iter().enumerate() {
        let [prefill, decode] = [Side::Prefill, Side::Decode].map(|side| {
            let median = report.median(side, phase);
            median.map_or("-".into(), |time| format!("{:.3}", time.as_secs_f64() * 1e3))
        });
        lines.push(format!("{:<16}{prefill:>12}{decode:>12}", name.replace('_', "-")));
    }

    let [committed, requested, usable, sent, received] = [
        report.committed_blocks,
        report.requested_blocks,
        report.usable_tokens,
        report.source_bytes,
        report.target_bytes,
    ]
    .map(HumanCount);
    let (status, rate) = (report.status(), report.gigabytes_per_second());
    lines.push(format!("\n{status:<9}{committed} of {requested} blocks, {usable} usable tokens"));
    lines.extend(report.cause.as_ref().map(|(_, cause)| format!("cause    {cause}")));
    if report.committed_blocks > 0 && report.usable_tokens == 0 {
        lines.push(
            "         a prefix is of no use without its windows and state, which come last".into(),
        );
    }
    lines.push(format!("bytes    {sent} sent, {received} committed, {rate:.2} GB/s"));
    lines.push(match (&report.fault, report.poisoned_blocks) {
        (Some(_), _) => "verified NO: the bytes are not those that prefill should have made".into(),
        (None, blocks) if report.committed_blocks == 0 => {
            format!("verified nothing was committed; {blocks} slots still poisoned")
        }
        (None, 0) => "verified every committed byte".into(),
        (None, blocks) => format!("verified every committed byte; {blocks} slots still poisoned"),
    });
    lines.join("\n")
}
