//! The flags that describe a model and the two groups of ranks.

use std::fmt;
use std::num::IntErrorKind;
use std::str::FromStr;

use clap::Args;
use kvferry::{Dtype, Error, Layout, Model, Parallelism};
use serde::{Deserialize, Serialize};

const KEYS: &str = "tp, pp, dp, cp, interleave, block, layout, layers or memory, as in `tp=2,pp=2,block=16,layout=nhd`";

/// What is moved, and between which groups.
#[derive(Args, Clone, Debug)]
pub(crate) struct Shape {
    /// A preset's name, or the path of a Hugging Face config.json or of its folder
    #[arg(long, value_name = "NAME|PATH", default_value = "qwen3-0.6b")]
    pub(crate) model: String,
    /// The type of K and V, if not the model's own: fp32, fp16, bf16, fp8, fp8_e5m2, int8,
    /// fp8_ds_mla or nvfp4
    #[arg(long, value_name = "DTYPE")]
    pub(crate) kv_dtype: Option<Dtype>,
    /// Tokens in a request
    #[arg(long, value_name = "N", default_value_t = 448, value_parser = count)]
    pub(crate) tokens: u32,
    /// The source group, such as tp=2,pp=2,block=16,layout=nhd; also dp=2 (attention DP),
    /// cp=2 (context parallelism, which multiplies the ranks) with interleave=1 or interleave=block
    /// (tokens dealt at a time), layers=10+22 (layers a stage), and memory=cuda or
    /// memory=cuda:0+1 (GPUs, dealt in turn)
    #[arg(long, value_name = "SPEC", default_value_t)]
    pub(crate) prefill: Spec,
    /// The target group, written like --prefill
    #[arg(long, value_name = "SPEC", default_value_t)]
    pub(crate) decode: Spec,
}

impl Shape {
    pub(crate) fn load_model(&self) -> Result<Model, Error> {
        Model::load(&self.model, self.kv_dtype).map_err(|error| match error {
            // The library cannot know the flag's name.
            _ if error.to_string().contains("give a KV dtype") => Error::Config(format!(
                "{error}; pass `--kv-dtype bf16`, `--kv-dtype fp8` or another"
            )),
            error => error.into(),
        })
    }
}

/// The dtype of K and V and where it came from, for a report.
pub(crate) fn kv_dtype(model: &Model) -> String {
    model.kv_dtype().map(|(dtype, source)| format!("{dtype} ({source})")).unwrap_or_default()
}

/// One group of ranks. Whether it fits a model is checked when a shard is taken from it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Spec {
    tp: u32,
    pp: u32,
    dp: u32,
    cp: u32,
    /// `None` is a whole block.
    interleave: Option<u32>,
    block: u32,
    layout: Layout,
    layers: Option<Vec<u32>>,
    /// Empty for host memory.
    devices: Vec<u32>,
}

impl Spec {
    pub(crate) fn parallelism(&self) -> Parallelism {
        let even = Parallelism::new(self.tp, self.pp).attention_dp(self.dp);
        let even = even.context(self.cp, self.interleave());
        match &self.layers {
            Some(layers) => even.stage_layers(layers.iter().copied()),
            None => even,
        }
    }

    pub(crate) fn block(&self) -> u32 {
        self.block
    }

    /// The prompt's tokens that a block spans over all the context ranks.
    pub(crate) fn key_tokens(&self) -> u32 {
        self.block.saturating_mul(self.cp)
    }

    /// For a report. Context ranks are counted, since vLLM's are among its tensor ranks.
    pub(crate) fn described(&self) -> String {
        let (ranks, tokens) = (self.parallelism().ranks(), self.key_tokens());
        match self.cp {
            1 => self.to_string(),
            _ => format!("{self} ({ranks} ranks; a block spans {tokens} tokens)"),
        }
    }

    pub(crate) fn cp(&self) -> u32 {
        self.cp
    }

    pub(crate) fn interleave(&self) -> u32 {
        self.interleave.unwrap_or(self.block)
    }

    pub(crate) fn layout(&self) -> Layout {
        self.layout
    }

    /// The GPU that has this rank's pool.
    pub(crate) fn device(&self, rank: u32) -> Option<u32> {
        self.devices.iter().copied().cycle().nth(rank as usize)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        match key {
            "tp" => self.tp = count(value)?,
            "pp" => self.pp = count(value)?,
            "dp" => self.dp = count(value)?,
            "cp" => self.cp = count(value)?,
            "interleave" => {
                let tokens = (value != "block").then(|| count(value)).transpose();
                self.interleave = tokens.map_err(|_| "give a number of tokens, or `block`")?;
            }
            "block" => self.block = count(value)?,
            "layout" => {
                self.layout = value.replace('_', "-").parse().map_err(|_| {
                    let names: Vec<_> = Layout::all().map(|layout| layout.to_string()).collect();
                    format!("unknown layout; use one of {}", names.join(", "))
                })?;
            }
            "layers" => {
                let stages: Result<_, _> = value.split('+').map(|n| n.trim().parse()).collect();
                let remedy = |_| "give each stage's number of layers, as in `layers=10+22`";
                self.layers = Some(stages.map_err(remedy)?);
            }
            "memory" => {
                let numbers = |list: &str| list.split('+').map(|n| n.trim().parse().ok()).collect();
                let devices = match value {
                    "host" => Some(Vec::new()),
                    "cuda" => Some(vec![0]),
                    _ => value.strip_prefix("cuda:").and_then(numbers),
                };
                self.devices =
                    devices.ok_or("use host, cuda, or GPUs' numbers as in `cuda:0+1`")?;
            }
            _ => return Err(format!("unknown key; use {KEYS}")),
        }
        Ok(())
    }
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            tp: 1,
            pp: 1,
            dp: 1,
            cp: 1,
            interleave: Some(1),
            block: 16,
            layout: Layout::Nhd,
            layers: None,
            devices: Vec::new(),
        }
    }
}

impl FromStr for Spec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (text, mut spec, mut seen) = (text.to_ascii_lowercase(), Self::default(), Vec::new());
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let Some((key, value)) = item.split_once('=') else {
                return Err(format!("`{item}` is not KEY=VALUE; the keys are {KEYS}"));
            };
            let (key, value) = (key.trim(), value.trim());
            if value.contains('=') {
                return Err(format!("`{item}` has several `=`; put commas between the keys"));
            }
            if seen.contains(&key) {
                return Err(format!("`{key}` is given twice; keep one"));
            }
            spec.set(key, value).map_err(|reason| format!("`{item}`: {reason}"))?;
            seen.push(key);
        }
        if let Some(stages) = spec.layers.as_ref().map(|layers| layers.len() as u32) {
            if seen.contains(&"pp") && spec.pp != stages {
                let pp = spec.pp;
                return Err(format!("pp={pp} needs {pp} numbers in `layers`, not {stages}"));
            }
            spec.pp = stages;
        }
        let (Self { tp, pp, dp, cp, block, .. }, interleave) = (&spec, spec.interleave());
        if tp.checked_mul(*pp).and_then(|ranks| ranks.checked_mul(*cp)).is_none() {
            return Err(format!("tp={tp}, pp={pp} and cp={cp} make too many ranks; use fewer"));
        }
        if seen.contains(&"interleave") && !seen.contains(&"cp") {
            return Err("`interleave` deals tokens to context ranks; add cp=2 or more".into());
        }
        if block % interleave != 0 {
            return Err(format!(
                "interleave={interleave} must divide block={block}; change either"
            ));
        }
        if tp % dp != 0 {
            return Err(format!(
                "dp={dp} must divide tp={tp}, which counts the tensor ranks of all the groups"
            ));
        }
        Ok(spec)
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tp={},pp={}", self.tp, self.pp)?;
        if self.dp > 1 {
            write!(f, ",dp={}", self.dp)?;
        }
        if self.cp > 1 {
            write!(f, ",cp={},interleave={}", self.cp, self.interleave())?;
        }
        write!(f, ",block={},layout={}", self.block, self.layout)?;
        let joined = |list: &[u32]| list.iter().map(u32::to_string).collect::<Vec<_>>().join("+");
        if let Some(layers) = &self.layers {
            write!(f, ",layers={}", joined(layers))?;
        }
        if !self.devices.is_empty() {
            write!(f, ",memory=cuda:{}", joined(&self.devices))?;
        }
        Ok(())
    }
}

impl From<Spec> for String {
    fn from(spec: Spec) -> Self {
        spec.to_string()
    }
}

impl TryFrom<String> for Spec {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

fn count(text: &str) -> Result<u32, String> {
    match text.trim().parse() {
        Ok(count @ 1..) => Ok(count),
        Err(error) if *error.kind() == IntErrorKind::PosOverflow => {
            Err("the number is too large; use a smaller one".into())
        }
        _ => Err("give a whole number of at least 1, in digits only".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_key_in_any_case_and_spacing() {
        let spec: Spec =
            " TP = 4, dp=2 ,Block=64,layout=FlashInfer_HND,layers=10 + 0+22,memory=CUDA:3+1"
                .parse()
                .unwrap();
        let expected = Parallelism::new(4, 3).attention_dp(2).stage_layers([10, 0, 22]);
        assert_eq!(spec.parallelism(), expected);
        assert_eq!((spec.block(), spec.layout()), (64, Layout::FlashInferHnd));
        assert_eq!([0, 1, 2].map(|rank| spec.device(rank)), [3, 1, 3].map(Some));
        let json = serde_json::to_string(&spec).unwrap();
        assert_eq!(serde_json::from_str::<Spec>(&json).unwrap(), spec);
        assert_eq!("".parse::<Spec>().unwrap().to_string(), "tp=1,pp=1,block=16,layout=nhd");
    }

    #[test]
    fn context_ranks_take_one_token_each_unless_told() {
        for (text, interleave) in
            [("cp=4", 1), ("interleave=8,cp=4", 8), ("cp=4,interleave=block", 16)]
        {
            let spec: Spec = text.parse().unwrap();
            assert_eq!(spec.parallelism(), Parallelism::default().context(4, interleave));
            assert_eq!(spec.to_string().parse::<Spec>().unwrap().parallelism(), spec.parallelism());
        }
    }

    #[test]
    fn says_what_is_wrong() {
        for (text, words) in [
            ("ep=2", "`ep=2`: unknown key; use tp"),
            ("interleave=2", "add cp=2"),
            ("cp=2,interleave=5", "must divide block=16"),
            ("tp2", "not KEY=VALUE"),
            ("tp=2 pp=2", "commas"),
            ("tp=2,TP=2", "twice"),
            ("block=0", "at least 1"),
            ("tp=-1", "at least 1"),
            ("tp=4294967296", "too large"),
            ("tp=65536,pp=65536", "too many ranks"),
            ("dp=2", "must divide tp=1"),
            ("layout=nchw", "nhd, hnd"),
            ("memory=gpu", "use host, cuda"),
            ("layers=10+", "layers=10+22"),
            ("pp=3,layers=10+22", "needs 3 numbers"),
        ] {
            let error = text.parse::<Spec>().unwrap_err();
            assert!(error.contains(words), "{text}: {error}");
        }
    }
}
