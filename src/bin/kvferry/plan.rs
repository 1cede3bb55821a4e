//! `kvferry plan`: who sends what to whom, and what would be slow.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use kvferry::{Dtype, Error, Layout, Model, Plan, PlanSide, PlannedPart, PlannedTransfer};
use serde_json::{Value, json};

use crate::Failure;
use crate::failure::print;
use crate::spec::{Shape, Spec, kv_dtype};

/// With runs shorter than this, a copy spends much of its time between runs.
const SHORT_RUN: u64 = 1024;
/// Fewer runs than this take only microseconds to copy, however short they are.
const FEW_RUNS: u64 = 4096;

#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  kvferry plan --model llama-3.1-70b --tokens 4096 --prefill tp=4,pp=2 --decode tp=8
  kvferry plan --model ./config.json --prefill block=16 --decode block=64,layout=hnd --json")]
pub(crate) struct Args {
    #[command(flatten)]
    shape: Shape,
    /// Print only JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(Args { shape, json }: Args) -> Result<(), Failure> {
    let model = shape.load_model()?;
    for (flag, spec) in [("--prefill", &shape.prefill), ("--decode", &shape.decode)] {
        let named = |error| Failure::Input(format!("{flag} {spec}: {error}"));
        spec.parallelism().shard(&model, 0).map_err(named)?;
    }
    let plan = plan_with(&model, &shape, [&shape.prefill, &shape.decode].map(pool_of))?;
    let report = Report { model: &model, shape: &shape, plan: &plan };
    print(if json { report.json().to_string() } else { report.text().trim_end().into() })
}

/// A side's block size and layout, which are what an operator can change to lengthen runs.
type PoolShape = (u32, Layout);

fn pool_of(spec: &Spec) -> PoolShape {
    (spec.block(), spec.layout())
}

fn plan_with(model: &Model, shape: &Shape, [from, to]: [PoolShape; 2]) -> Result<Plan, Error> {
    let side =
        |spec: &Spec, (block, layout)| PlanSide::new(spec.parallelism(), block).layout(layout);
    Plan::new(model, &side(&shape.prefill, from), &side(&shape.decode, to), shape.tokens)
}

struct Report<'a> {
    model: &'a Model,
    shape: &'a Shape,
    plan: &'a Plan,
}

impl Report<'_> {
    fn json(&self) -> Value {
        let ends = |range: &Range<u32>| [range.start, range.end];
        let part = |part: &PlannedPart| {
            json!({
                "component": part.component,
                "part": part.part,
                "heads": ends(&part.heads),
                "bytes": part.bytes,
                "runs": part.runs,
                "longest_run_bytes": part.longest_run,
            })
        };
        let transfer = |transfer: &PlannedTransfer| {
            json!({
                "source": transfer.source,
                "target": transfer.target,
                "layers": ends(&transfer.layers),
                "bytes": transfer.bytes,
                "parts": Value::from_iter(transfer.parts.iter().map(part)),
            })
        };
        json!({
            "model": self.shape.model,
            "model_type": self.model.name(),
            "kv_dtype": self.model.kv_dtype().map(|(dtype, _)| dtype.to_string()),
            "kv_dtype_source": self.model.kv_dtype().map(|(_, source)| source),
            "tokens": self.shape.tokens,
            "prefill": self.shape.prefill,
            "decode": self.shape.decode,
            "bytes_per_token": self.model.bytes_per_token(),
            "state_bytes": self.model.state_bytes(),
            "transfers": Value::from_iter(self.plan.transfers.iter().map(transfer)),
            "total_bytes": self.plan.total_bytes,
            "notes": self.notes(),
        })
    }

    fn text(&self) -> String {
        let Self { model, shape, plan } = self;
        let (name, layers) = (model.name().escape_debug(), model.layers());
        let mut cache = format!("{} bytes a token", commas(model.bytes_per_token()));
        if model.state_bytes() > 0 {
            cache += &format!(" and {} of state a request", commas(model.state_bytes()));
        }
        let (tokens, total) = (commas(shape.tokens.into()), plan.total_bytes);
        let mut lines = vec![
            format!("model    {name}, {layers} layers, {cache}"),
            format!("dtype    {}", kv_dtype(model)),
            format!("prefill  {}", shape.prefill.described()),
            format!("decode   {}", shape.decode.described()),
            format!("tokens   {tokens}"),
            format!("total    {} bytes ({})", commas(total), size(total)),
            String::new(),
        ];
        lines.extend(table(model, plan));
        lines.extend(self.notes().iter().map(|note| format!("\nnote: {note}")));
        lines.join("\n") + "\n"
    }

    fn notes(&self) -> Vec<String> {
        let notes = [self.attention_dp(), self.short_runs(), self.copies(), self.busiest_source()];
        notes.into_iter().flatten().chain(self.idle_sources()).chain(self.sparse_fp8()).collect()
    }

    fn sparse_fp8(&self) -> Option<String> {
        let has = |name| self.model.components().iter().any(|it| it.name() == name);
        let is_fp8 = self.model.kv_dtype().is_some_and(|(dtype, _)| dtype == Dtype::Fp8E4m3);
        (is_fp8 && has("mla") && has("indexer")).then(|| {
            "With FlashMLA's sparse kernels, vLLM keeps an fp8 cache in packed rows. For those, pass \
             --kv-dtype fp8_ds_mla."
                .into()
        })
    }

    fn attention_dp(&self) -> Option<String> {
        let split = |spec: &Spec| spec.parallelism().dp_groups().len() > 1;
        (split(&self.shape.prefill) || split(&self.shape.decode)).then(|| {
            "Under attention DP a request lives in one group of ranks. This is one request, from \
             group 0 to group 0."
                .into()
        })
    }

    /// Plans again with other layouts and block sizes, and names the least change that is enough.
    fn short_runs(&self) -> Option<String> {
        let mean_run = |plan: &Plan| plan.total_bytes / runs(plan);
        let now = mean_run(self.plan);
        if now >= SHORT_RUN || runs(self.plan) <= FEW_RUNS {
            return None;
        }
        let (from, to) = (pool_of(&self.shape.prefill), pool_of(&self.shape.decode));
        let block = from.0.max(to.0).max(64);
        let same_blocks = |layout| ([(from.0, layout), (to.0, layout)], format!("layout={layout}"));
        let changes = [
            same_blocks(from.1),
            same_blocks(to.1),
            same_blocks(Layout::Hnd),
            ([(block, from.1), (block, to.1)], format!("block={block}")),
            ([(block, Layout::Hnd); 2], format!("block={block},layout=hnd")),
        ];
        let remedy = changes.into_iter().find_map(|(pools, change)| {
            let then = mean_run(&plan_with(self.model, self.shape, pools).ok()?);
            let enough = then >= SHORT_RUN;
            enough
                .then(|| format!(" With {change} on both sides they would average {}.", size(then)))
        });
        let cuts_blocks = |spec: &&Spec| spec.cp() > 1 && spec.interleave() < spec.block();
        let none = || match [&self.shape.prefill, &self.shape.decode].iter().any(cuts_blocks) {
            true => " A run ends with each turn of a context rank, so try interleave=block.".into(),
            false => " Neither hnd nor larger blocks would bring them that far.".into(),
        };
        let (now, remedy) = (size(now), remedy.unwrap_or_else(none));
        Some(format!("Slow: runs average {now}, and copies lose speed below 1 KiB.{remedy}"))
    }

    fn copies(&self) -> Option<String> {
        let alone = PlanSide::new(Default::default(), self.shape.decode.block());
        let once = Plan::new(self.model, &alone, &alone, self.shape.tokens).ok()?.total_bytes;
        (self.plan.total_bytes > once).then(|| {
            let times = self.plan.total_bytes as f64 / once as f64;
            format!(
                "This moves {times:.2} times the request's {}, because decode ranks hold copies \
                 of the same heads. A smaller tp or a larger dp on the decode side moves less.",
                size(once)
            )
        })
    }

    fn busiest_source(&self) -> Option<String> {
        let mut sent = BTreeMap::new();
        for transfer in &self.plan.transfers {
            *sent.entry(transfer.source).or_insert(0) += transfer.bytes;
        }
        let mean = self.plan.total_bytes / sent.len().max(1) as u64;
        let (rank, &most) = sent.iter().rev().max_by_key(|&(_, bytes)| bytes)?;
        let staged = self.plan.transfers.iter().any(|transfer| transfer.layers.start > 0);
        (staged && most - mean >= mean / 2).then(|| {
            format!(
                "Slow: source {rank} sends {} where the average is {}, and the request waits for \
                 it. Even out the prefill stages with `layers=`.",
                size(most),
                size(mean)
            )
        })
    }

    fn idle_sources(&self) -> Option<String> {
        let sending: BTreeSet<_> = self.plan.transfers.iter().map(|t| t.source).collect();
        let group = self.shape.prefill.parallelism().dp_groups()[0].len();
        (sending.len() < group).then(|| {
            format!(
                "Only {} of the {group} sources send. The others hold none of the request, or \
                 copies of the same heads; copies take turns from one request to the next.",
                sending.len()
            )
        })
    }
}

fn runs(plan: &Plan) -> u64 {
    plan.transfers.iter().flat_map(|transfer| &transfer.parts).map(|part| part.runs).sum()
}

/// A header, and a line for each component of each transfer.
fn table(model: &Model, plan: &Plan) -> Vec<String> {
    let header = ["source", "target", "component", "layers", "heads", "bytes", "runs", "mean run"];
    let mut rows = vec![header.map(String::from)];
    for transfer in &plan.transfers {
        for parts in transfer.parts.chunk_by(|a, b| a.component == b.component) {
            let bytes = parts.iter().map(|part| part.bytes).sum();
            let runs = parts.iter().map(|part| part.runs).sum();
            let mut heads: Vec<_> = parts.iter().map(|part| inclusive(&part.heads)).collect();
            heads.dedup();
            rows.push([
                transfer.source.to_string(),
                transfer.target.to_string(),
                parts[0].component.clone(),
                layers(model, &parts[0].component, &transfer.layers),
                heads.join(","),
                commas(bytes),
                commas(runs),
                size(bytes / runs),
            ]);
        }
    }
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..header.len()).map(width).collect();
    let line = |row: &[String; 8]| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:>width$}"));
        cells.collect::<Vec<_>>().join("  ")
    };
    rows.iter().map(line).collect()
}

/// A range if the component has all of those layers, and otherwise how many of them it has.
fn layers(model: &Model, component: &str, range: &Range<u32>) -> String {
    let named = model.components().iter().filter(|it| it.name() == component);
    match named.flat_map(|it| it.layers()).filter(|layer| range.contains(layer)).count() {
        count if count == range.len() => inclusive(range),
        count => format!("{count} of {}", inclusive(range)),
    }
}

fn inclusive(range: &Range<u32>) -> String {
    let (first, last) = (range.start, range.end - 1);
    if first == last { first.to_string() } else { format!("{first}-{last}") }
}

fn commas(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", commas(number / 1000), number % 1000),
    }
}

fn size(bytes: u64) -> String {
    let power = bytes.max(1).ilog(1024);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
    let tenths = (bytes as f64 * 10.0 / 1024_u64.pow(power) as f64).round();
    format!("{} {unit}", tenths / 10.0)
}
