//! The families that have rules of their own, in each form in which their configs are saved.

use serde_json::{Value, json};

use super::{assert_cache, assert_refused, dense, derive, with};
use crate::{Dtype, Retention};

const FULL: &str = "full_attention";
const SLIDES: &str = "sliding_attention";

pub(super) fn samples() -> [Value; 8] {
    [gemma_4(), mimo(), llama_4(), kimi(), nemotron_nas(), glm(), minimax_m3(), deepseek_v4()]
}

fn retentions(config: &Value) -> Vec<Retention> {
    derive(config, None).unwrap().components().iter().map(|it| it.retention()).collect()
}

fn gemma_4() -> Value {
    dense(json!({
        "model_type": "gemma4_text", "head_dim": 16, "sliding_window": 9, "global_head_dim": 32,
        "layer_types": [SLIDES, FULL, SLIDES, FULL], "num_global_key_value_heads": 1,
        "attention_k_eq_v": true, "num_kv_shared_layers": 0,
    }))
}

#[test]
fn gemma_4s_global_layers_have_heads_of_their_own() {
    let expected =
        ["attention[1, 3] k:1x32:bf16 v:1x32:bf16", "window[0, 2] k:2x16:bf16 v:2x16:bf16"];
    assert_cache(gemma_4(), &expected);
    let own = json!({"head_dim": 32, "num_key_value_heads": 1});
    let saved = json!({"global_head_dim": null, "per_layer_config": {"01": own, "03": own}});
    assert_cache(with(gemma_4(), saved), &expected);
    assert_cache(
        with(gemma_4(), json!({"layer_types": [SLIDES, FULL, SLIDES, SLIDES]})),
        &expected,
    );
    let ungated = with(gemma_4(), json!({"attention_k_eq_v": false}));
    assert_cache(ungated, &["attention[1, 3] k:2x32:bf16 v:2x32:bf16", expected[1]]);
    let windowed = json!({"per_layer_config": {"0": {"sliding_window": 4}}});
    assert_refused(with(gemma_4(), windowed), "per_layer_config.0.sliding_window");
}

#[test]
fn layers_that_share_a_cache_are_counted_once() {
    let sharing = with(gemma_4(), json!({"num_kv_shared_layers": 2}));
    assert_cache(
        sharing,
        &["attention[1] k:1x32:bf16 v:1x32:bf16", "window[0] k:2x16:bf16 v:2x16:bf16"],
    );
    assert_refused(with(gemma_4(), json!({"num_kv_shared_layers": 4})), "num_kv_shared_layers");
    let gemma_3n = json!({
        "model_type": "gemma3n_text", "num_hidden_layers": 20, "head_dim": 4, "sliding_window": 9,
    });
    assert_cache(
        dense(gemma_3n),
        &["attention[4] k:2x4:bf16 v:2x4:bf16", "window[0, 1, 2, 3] k:2x4:bf16 v:2x4:bf16"],
    );
}

fn mimo() -> Value {
    dense(json!({
        "model_type": "mimo_v2_flash", "hybrid_layer_pattern": [0, 1, 1, 0], "head_dim": 24,
        "v_head_dim": 16, "swa_num_key_value_heads": 4, "swa_head_dim": 12, "swa_v_head_dim": 6,
        "sliding_window": 10, "sliding_window_size": 9, "attention_chunk_size": 9,
    }))
}

#[test]
fn mimos_windows_have_heads_of_their_own() {
    let full = "attention[0, 3] k:2x24:bf16 v:2x16:bf16";
    assert_cache(mimo(), &[full, "window[1, 2] k:4x12:bf16 v:4x6:bf16"]);
    assert_eq!(retentions(&mimo())[1], Retention::Window { tokens: 9 });
    let saved = json!({
        "hybrid_layer_pattern": null, "layer_types": [FULL, SLIDES, SLIDES, FULL],
        "swa_num_key_value_heads": null, "swa_head_dim": null, "swa_v_head_dim": null,
    });
    assert_cache(with(mimo(), saved), &[full, "window[1, 2] k:4x24:bf16 v:4x16:bf16"]);
    assert_refused(with(mimo(), json!({"hybrid_layer_pattern": [0, 1]})), "hybrid_layer_pattern");
}

fn llama_4() -> Value {
    dense(json!({
        "model_type": "llama4_text", "head_dim": 4, "attention_chunk_size": 32, "no_rope_layers": [],
    }))
}

#[test]
fn llama_4s_rotary_layers_keep_a_chunk() {
    let of = |name: &str| format!("{name} k:2x4:bf16 v:2x4:bf16");
    assert_cache(llama_4(), &[&of("attention[3]"), &of("chunk[0, 1, 2]")]);
    assert_eq!(retentions(&llama_4())[1], Retention::Chunk { tokens: 32 });
    for listed in [
        json!({"no_rope_layers": [1, 0, 1, 0]}),
        json!({"no_rope_layer_interval": 2}),
        json!({"layer_types": ["chunked_attention", FULL, "chunked_attention", FULL]}),
    ] {
        let config = with(llama_4(), listed);
        assert_cache(config.clone(), &[&of("attention[1, 3]"), &of("chunk[0, 2]")]);
        let unchunked = with(config, json!({"attention_chunk_size": null}));
        assert_cache(unchunked, &[&of("attention[0, 1, 2, 3]")]);
    }
}

fn kimi() -> Value {
    let linear = json!({
        "kda_layers": [1, 2, 3], "full_attn_layers": [4], "num_heads": 2, "head_dim": 3,
        "short_conv_kernel_size": 4,
    });
    dense(json!({
        "model_type": "kimi_linear", "kv_lora_rank": 32, "qk_rope_head_dim": 4,
        "linear_attn_config": linear,
    }))
}

#[test]
fn kimi_has_linear_layers_beside_mla() {
    let expected = [
        "mla[3] latent:1x32:bf16 rope:1x4:bf16",
        "recurrent[0, 1, 2] state:2x9:fp32",
        "conv[0, 1, 2] q:2x3:bf16 k:2x3:bf16 v:2x3:bf16",
    ];
    assert_cache(kimi(), &expected);
    let untyped = with(kimi(), json!({"model_type": null}));
    assert_cache(json!({"model_type": "kimi_k3", "text_config": untyped}), &expected);
    let linear = "linear_attention";
    let saved = json!({
        "linear_attn_config": null, "layer_types": [linear, linear, linear, FULL],
        "linear_num_heads": 2, "linear_head_dim": 3, "linear_conv_kernel_dim": 4,
    });
    assert_cache(with(kimi(), saved), &expected);
    assert_refused(with(kimi(), json!({"dsa_config": {"dsa_layers": [4]}})), "dsa_config");
}

fn nemotron_nas() -> Value {
    let blocks = [
        json!({"n_heads_in_group": 4, "no_op": false, "window_length": null}),
        json!({"n_heads_in_group": null, "no_op": true}),
        json!({"n_heads_in_group": 8}),
        json!({"replace_with_linear": true}),
    ];
    let blocks = blocks.map(|attention| json!({"attention": attention, "ffn": {}}));
    dense(
        json!({"model_type": "nemotron-nas", "num_key_value_heads": null, "block_configs": blocks}),
    )
}

#[test]
fn each_shape_of_heads_is_a_component() {
    assert_cache(
        nemotron_nas(),
        &["attention[0] k:2x8:bf16 v:2x8:bf16", "attention_2[2] k:1x8:bf16 v:1x8:bf16"],
    );
    let listed = with(nemotron_nas(), json!({"layer_types": vec![FULL; 4]}));
    assert_eq!(derive(&listed, None).unwrap(), derive(&nemotron_nas(), None).unwrap());
    let mut windowed = nemotron_nas();
    windowed["block_configs"][2]["attention"]["window_length"] = json!(128);
    assert_refused(windowed, "block_configs.2.attention.window_length");
    assert_cache(
        dense(json!({"num_key_value_heads": [2, 2, 4, 2]})),
        &["attention[0, 1, 3] k:2x8:bf16 v:2x8:bf16", "attention_2[2] k:4x8:bf16 v:4x8:bf16"],
    );
}

fn glm() -> Value {
    dense(json!({
        "model_type": "glm_moe_dsa", "kv_lora_rank": 128, "qk_rope_head_dim": 4, "index_head_dim": 128,
        "layer_types": vec!["deepseek_sparse_attention"; 4], "index_topk_freq": 2,
        "index_skip_topk_offset": 2, "indexer_types": ["full", "full", "shared", "full"],
    }))
}

#[test]
fn only_the_layers_that_index_keep_keys() {
    let indexing =
        |changes| derive(&with(glm(), changes), None).unwrap().components()[1].layers().to_vec();
    assert_eq!(indexing(json!({})), [0, 1, 3]);
    assert_eq!(indexing(json!({"indexer_types": null})), [0, 1, 3]);
    assert_eq!(indexing(json!({"indexer_types": null, "index_topk_pattern": "FSSF"})), [0, 3]);
    assert_eq!(indexing(json!({"indexer_types": vec!["full"; 4]})), [0, 1, 2, 3]);
    assert_refused(with(glm(), json!({"indexer_types": vec!["half"; 4]})), "indexer_types");
    assert_refused(with(glm(), json!({"index_kpool": 4})), "index_kpool");
}

fn minimax_m3() -> Value {
    let sparse = json!({
        "sparse_attention_freq": [0, 1, 1, 1], "sparse_disable_index_value": [0, 1, 1, 1],
        "sparse_index_dim": 6, "sparse_num_index_heads": 4,
    });
    dense(json!({"model_type": "minimax_m3", "head_dim": 4, "sparse_attention_config": sparse}))
}

#[test]
fn minimax_lists_ordinary_layers_and_sparse_ones() {
    let (full, keys) =
        ("attention[0, 1, 2, 3] k:2x4:bf16 v:2x4:bf16", "indexer[1, 2, 3] keys:1x6:bf16");
    assert_cache(minimax_m3(), &[full, keys]);
    let sparse = "minimax_m3_sparse";
    let saved = json!({
        "sparse_attention_config": null, "layer_types": [FULL, sparse, sparse, sparse], "index_head_dim": 6,
    });
    assert_cache(with(minimax_m3(), saved), &[full, keys]);
    let mut nested = minimax_m3();
    nested["model_type"] = json!("minimax_m2");
    let outside = nested["sparse_attention_config"].take();
    let outer = json!({"model_type": "minimax_m3_vl", "text_config": nested, "sparse_attention_config": outside});
    assert_cache(outer.clone(), &[full, keys]);
    assert_refused(with(outer, json!({"model_type": "novel_vl"})), "sparse_attention_config");
    let mut with_values = minimax_m3();
    with_values["sparse_attention_config"]["sparse_disable_index_value"][2] = json!(0);
    assert_cache(with_values, &[full, keys, "indexer_values[2] values:1x6:bf16"]);

    let m2 =
        |list| dense(json!({"model_type": "minimax_m2", "head_dim": 4, "attn_type_list": list}));
    assert_cache(m2([1, 1, 1, 1]), &[full]);
    assert_refused(m2([0, 0, 0, 1]), "attn_type_list");
}

fn deepseek_v4() -> Value {
    dense(json!({
        "model_type": "deepseek_v4", "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64,
        "index_head_dim": 128, "sliding_window": 128, "compress_ratios": [0, 4, 128, 4, 0],
    }))
}

#[test]
fn deepseek_v4_keeps_one_row_for_many_tokens() {
    let expected = [
        "window[0, 1, 2, 3] kv:1x512:bf16",
        "compressed_4[1, 3] kv:1x512:bf16",
        "compressor_4[1, 3] kv:1x1024:fp32 score:1x1024:fp32",
        "indexer[1, 3] keys:1x128:fp8_e4m3 scales:1x1:fp32",
        "indexer_compressor[1, 3] kv:1x256:fp32 score:1x256:fp32",
        "compressed_128[2] kv:1x512:bf16",
        "compressor_128[2] kv:1x512:fp32 score:1x512:fp32",
    ];
    assert_cache(deepseek_v4(), &expected);
    assert_cache(
        with(deepseek_v4(), json!({"window_size": 128, "qk_nope_head_dim": 448})),
        &expected,
    );
    let (sparse, heavy) = ("compressed_sparse_attention", "heavily_compressed_attention");
    let saved = json!({
        "compress_ratios": null, "layer_types": [SLIDES, sparse, heavy, sparse],
        "compress_rates": {sparse: 4, heavy: 128},
    });
    assert_cache(with(deepseek_v4(), saved), &expected);
    let sizes =
        |dtype| derive(&deepseek_v4(), dtype).map(|it| (it.bytes_per_token(), it.state_bytes()));
    let compressors = 2 * 8 * (2048 + 512) * 4 + 128 * 1024 * 4;
    assert_eq!(sizes(None).unwrap(), (2 * (1024 + 132) / 4 + 8, 4 * 128 * 1024 + compressors));
    assert_eq!(sizes(Some(Dtype::Fp8DsMla)).unwrap().1, 4 * 128 * 584 + compressors);
    assert_refused(
        with(deepseek_v4(), json!({"compress_ratios": [0, 2, 2, 2]})),
        "compress_ratios",
    );
    assert_refused(with(deepseek_v4(), json!({"model_type": "deepseek_v41"})), "compress_ratios");
}
