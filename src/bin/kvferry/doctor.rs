//! `kvferry doctor`: what this machine can do, and what to fix.

use kvferry::{Finding, Health};
use serde_json::{Value, json};

use crate::failure::print;
use crate::{Failure, notes};

#[derive(clap::Args)]
#[command(after_help = "\
Run it where the ranks will run: in their container, with their limits and variables. A warning \
means that transfers work, but could be faster or larger. The exit status is 1 only if a check fails.

Examples:
  kvferry doctor
  kvferry doctor --peer prefill-0.example:7000
  UCX_NET_DEVICES=mlx5_0:1 kvferry doctor --json")]
pub(crate) struct Args {
    /// Test the path from a running engine instead, and say which lanes it would take
    #[arg(long, value_name = "HOST:PORT")]
    peer: Option<String>,
    /// Print only JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    // The findings repeat the engine's warnings.
    notes::set_reporter(false);
    let findings = args.peer.as_deref().map_or_else(kvferry::diagnose, kvferry::diagnose_peer);
    let worst = findings.iter().map(|finding| finding.status).max().unwrap_or(Health::Ok);
    print(if args.json { json(worst, &findings).to_string() } else { text(&findings) })?;
    let failed = findings.iter().filter(|finding| finding.status == Health::Failed);
    match failed.map(|finding| finding.check).collect::<Vec<_>>().join(", ") {
        checks if checks.is_empty() => Ok(()),
        checks => Err(Failure::Transfer(format!("these checks failed: {checks}"))),
    }
}

fn json(worst: Health, findings: &[Finding]) -> Value {
    let field = |Finding { check, status, found, problem, remedy, .. }: &Finding| {
        let status = status.to_string();
        (*check, json!({ "status": status, "found": found, "problem": problem, "remedy": remedy }))
    };
    json!({ "status": worst.to_string(), "checks": Value::from_iter(findings.iter().map(field)) })
}

fn text(findings: &[Finding]) -> String {
    let mut lines = Vec::new();
    for Finding { check, status, found, problem, remedy, .. } in findings {
        lines.push(format!("{status:<9}{check:<19}{found}"));
        for (label, text) in [("problem", problem), ("remedy", remedy)] {
            lines.extend(text.iter().map(|text| format!("{:<11}{label:<17}{text}", "")));
        }
    }
    lines.join("\n")
}
