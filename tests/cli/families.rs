//! `kvferry run` and `plan` on each kind of cache, and across context ranks.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::command::{Finished, finish, kvferry};
use crate::replay::{lines, replay_in};

const WAYS: [&str; 4] = [
    "--transport ucx --lane mapped",
    "--transport ucx --lane put --checksums",
    "--transport ucx --lane read --memory caller",
    "--transport tcp --checksums",
];

/// A small config of each family. 301 tokens end inside every block, window, chunk and group.
fn families() -> Vec<Value> {
    let (full, slides) = ("full_attention", "sliding_attention");
    let blocks =
        [json!({"n_heads_in_group": 2}), json!({"no_op": true}), json!({"n_heads_in_group": 8})];
    let own = [
        json!({
            "model_type": "gemma4_text", "layer_types": [slides, full, full], "sliding_window": 100,
            "global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": true,
            "num_kv_shared_layers": 1,
        }),
        json!({
            "model_type": "mimo_v2_flash", "hybrid_layer_pattern": [0, 1, 1], "v_head_dim": 8,
            "swa_num_key_value_heads": 8, "sliding_window_size": 100,
        }),
        json!({"model_type": "nemotron-nas", "block_configs": blocks.map(|it| json!({"attention": it}))}),
        json!({
            "model_type": "glm_moe_dsa", "kv_lora_rank": 128, "qk_rope_head_dim": 16,
            "index_head_dim": 128, "indexer_types": ["full", "shared", "full"],
        }),
        json!({
            "model_type": "minimax_m3",
            "sparse_attention_config": {"sparse_attention_freq": [0, 1, 1], "sparse_index_dim": 8},
        }),
        json!({"model_type": "llama4_text", "attention_chunk_size": 200, "no_rope_layers": [1, 1, 0]}),
        json!({
            "model_type": "kimi_linear", "kv_lora_rank": 128, "qk_rope_head_dim": 16,
            "linear_attn_config":
                {"kda_layers": [1, 2], "num_heads": 4, "head_dim": 8, "short_conv_kernel_size": 4},
        }),
        json!({
            "model_type": "nemotron_h", "hybrid_override_pattern": "M*-", "mamba_num_heads": 4,
            "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "conv_kernel": 4,
        }),
        json!({
            "model_type": "deepseek_v4", "num_key_value_heads": 1, "compress_ratios": [0, 4, 128],
            "sliding_window": 100, "index_head_dim": 128,
        }),
    ];
    let with_common = |mut config: Value| {
        let common = json!({
            "dtype": "bfloat16", "num_hidden_layers": 3, "num_attention_heads": 8,
            "num_key_value_heads": 4, "head_dim": 16,
        });
        for (name, value) in common.as_object().unwrap() {
            config.as_object_mut().unwrap().entry(name).or_insert(value.clone());
        }
        config
    };
    own.map(with_common).into()
}

fn family(model_type: &str) -> Value {
    families().into_iter().find(|config| config["model_type"] == model_type).unwrap()
}

fn folder_with(config: &Value) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

fn command(name: &str, model: &Path, flags: &str) -> Finished {
    finish(kvferry(&format!("{name} --json {flags} --model")).arg(model))
}

/// Checks that the run verifies, and moves exactly the bytes of the plan. Returns those.
#[track_caller]
fn assert_moves_its_plan(model: &Path, shape: &str, way: &str) -> u64 {
    let planned = command("plan", model, shape).assert_json(0, &json!({}))["total_bytes"].take();
    let expected = json!({
        "status": "success", "verified": true, "source_bytes": planned, "target_bytes": planned,
    });
    command("run", model, &format!("{shape} {way}")).assert_json(0, &expected);
    planned.as_u64().unwrap()
}

#[test]
fn every_family_goes_between_other_tps_and_block_sizes() {
    for (config, way) in families().iter().zip(WAYS.iter().cycle()) {
        let shape = "--tokens 301 --prefill tp=2,block=48 --decode tp=4,block=10,layout=hnd";
        assert_moves_its_plan(folder_with(config).path(), shape, way);
    }
}

#[test]
fn every_family_goes_between_context_ranks() {
    for (config, way) in families().iter().zip(WAYS.iter().cycle().skip(1)) {
        let shape = match config["model_type"] == "deepseek_v4" {
            true => "--prefill tp=2,block=6 --decode cp=2,block=256,interleave=128",
            false => "--prefill cp=2,interleave=4,block=8 --decode tp=2,cp=2",
        };
        assert_moves_its_plan(folder_with(config).path(), &format!("--tokens 301 {shape}"), way);
    }
}

#[test]
fn packed_dtypes_move_with_their_scales() {
    let shape = "--tokens 301 --prefill tp=2 --decode block=64,layout=flashinfer-hnd --kv-dtype";
    for (model_type, dtype) in
        [("glm_moe_dsa", "fp8_ds_mla"), ("deepseek_v4", "fp8_ds_mla"), ("llama4_text", "nvfp4")]
    {
        let folder = folder_with(&family(model_type));
        assert_moves_its_plan(folder.path(), &format!("{shape} {dtype}"), "");
    }
}

#[test]
fn context_ranks_get_each_byte_once_and_agree_on_a_prefix() {
    let model = Path::new("deepseek-v3");
    for ((prefill, decode, blocks, usable), way) in [
        ("tp=2", "cp=4", 9, 128),
        ("cp=2", "cp=4", 3, 64),
        ("tp=2,cp=2", "pp=2", 3, 96),
        ("cp=2,interleave=block", "cp=3,interleave=block", 4, 96),
    ]
    .into_iter()
    .zip(WAYS)
    {
        let shape = format!("--tokens 150 --prefill {prefill} --decode {decode}");
        assert_eq!(assert_moves_its_plan(model, &shape, way), 150 * 70_272);
        let expected = json!({
            "status": "partial", "verified": true, "usable_tokens": usable,
            "target_bytes": usable * 70_272,
        });
        command("run", model, &format!("{shape} {way} --source-blocks {blocks}"))
            .assert_json(0, &expected);
    }
}

#[test]
fn a_context_rank_may_have_none_of_a_short_prompt() {
    for way in
        WAYS.into_iter().chain(["--transport ucx --lane staged", "--transport ucx --lane packed"])
    {
        let shape = "--tokens 17 --prefill cp=2 --decode cp=3,interleave=block";
        assert_eq!(assert_moves_its_plan(Path::new("tiny"), shape, way), 17 * 32);
    }
}

#[test]
fn an_interleave_may_not_divide_a_compressed_row() {
    let folder = folder_with(&family("deepseek_v4"));
    command("plan", folder.path(), "--decode cp=2").assert_error(2, "use a multiple of 128");
}

#[test]
fn the_plan_says_where_the_dtype_came_from() {
    let folder = folder_with(&family("llama4_text"));
    command("plan", folder.path(), "")
        .assert_json(0, &json!({"kv_dtype": "bf16", "kv_dtype_source": "dtype"}));
    let quantised = json!({"quantization": {"kv_cache_quant_algo": "FP8"}});
    fs::write(folder.path().join("hf_quant_config.json"), quantised.to_string()).unwrap();
    let expected = json!({
        "bytes_per_token": 2 * 4 * 16, "kv_dtype": "fp8_e4m3",
        "kv_dtype_source": "hf_quant_config.json: quantization.kv_cache_quant_algo",
    });
    command("plan", folder.path(), "").assert_json(0, &expected);
}

#[test]
fn a_replay_stores_chunks_and_compressed_rows() {
    let chains: [Vec<u32>; 2] = [(0..9).collect(), (0..14).collect()];
    for model_type in ["llama4_text", "deepseek_v4"] {
        let flags = "--json --model . --block-tokens 48 --host-bytes 64KiB --disk-bytes 8MiB";
        replay_in(folder_with(&family(model_type)).path(), lines(&chains), flags)
            .assert_json(0, &json!({"hit_blocks": 9, "usable_tokens": 9 * 48, "verified": true}));
    }
}
