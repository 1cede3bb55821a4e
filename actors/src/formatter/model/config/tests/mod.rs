//! Configs in, components or refusals out.

mod families;

use serde_json::{Value, json};

use super::super::{Dtype, Model, ModelError, Packing, Retention};

/// Four dense layers of a type that nobody knows, with `changes` on top.
fn dense(changes: Value) -> Value {
    let config = json!({
        "model_type": "novel", "torch_dtype": "bfloat16", "num_hidden_layers": 4,
        "hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2,
    });
    with(config, changes)
}

fn with(mut config: Value, changes: Value) -> Value {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn derive(config: &Value, kv_dtype: Option<Dtype>) -> Result<Model, ModelError> {
    Model::from_config_json(&config.to_string(), kv_dtype)
}

/// Each component as `name[layers] part:heads x head_dim:dtype ...`.
#[track_caller]
fn assert_cache(config: Value, expected: &[&str]) {
    let model = derive(&config, None).unwrap();
    let described = model.components().iter().map(|c| {
        let parts = c.parts().iter();
        let parts =
            parts.map(|p| format!(" {}:{}x{}:{}", p.name(), p.heads(), p.head_dim(), p.dtype()));
        format!("{}{:?}{}", c.name(), c.layers(), parts.collect::<String>())
    });
    assert_eq!(described.collect::<Vec<_>>(), expected);
}

#[track_caller]
fn assert_refused(config: Value, expected: &str) {
    match derive(&config, None) {
        Err(
            ModelError::MissingField { field }
            | ModelError::Unsupported { field, .. }
            | ModelError::Invalid { field, .. },
        ) => assert_eq!(field, expected, "{config}"),
        other => panic!("{config} gave {other:?}"),
    }
}

/// The K part's heads and width.
#[track_caller]
fn heads(changes: Value) -> (u32, u32) {
    let model = derive(&dense(changes), None).unwrap();
    let keys = &model.components()[0].parts()[0];
    (keys.heads(), keys.head_dim())
}

/// The sliding layers, given a window of 16.
#[track_caller]
fn sliding(changes: Value) -> Vec<u32> {
    let model = derive(&with(dense(json!({"sliding_window": 16})), changes), None).unwrap();
    let Some(window) = model.components().iter().find(|c| c.name() == "window") else {
        return Vec::new();
    };
    assert_eq!(window.retention(), Retention::Window { tokens: 16 });
    window.layers().to_vec()
}

fn gated_delta_net() -> Value {
    dense(json!({
        "model_type": "qwen3_next", "head_dim": 16, "full_attention_interval": 4,
        "linear_num_key_heads": 2, "linear_key_head_dim": 3, "linear_num_value_heads": 4,
        "linear_value_head_dim": 5, "linear_conv_kernel_dim": 4, "mamba_ssm_dtype": "float32",
    }))
}

fn mamba2() -> Value {
    dense(json!({
        "model_type": "nemotron_h", "head_dim": 16, "num_hidden_layers": 5,
        "hybrid_override_pattern": "ME*-M", "mamba_num_heads": 6, "mamba_head_dim": 5,
        "n_groups": 2, "ssm_state_size": 7, "conv_kernel": 3, "mamba_ssm_cache_dtype": "float32",
    }))
}

#[test]
fn a_plainly_dense_model_needs_no_known_type() {
    let harmless = json!({
        "num_local_experts": 8, "decoder_sparse_step": 1, "num_nextn_predict_layers": 1,
        "is_encoder_decoder": false, "num_kv_shared_layers": 0, "attention_chunk_size": null,
        "cross_attention_layers": [], "quantization_config": {"kv_cache_scheme": null},
    });
    assert_cache(dense(harmless), &["attention[0, 1, 2, 3] k:2x8:bf16 v:2x8:bf16"]);
    assert_cache(
        dense(json!({"head_dim": 24, "v_head_dim": 16})),
        &["attention[0, 1, 2, 3] k:2x24:bf16 v:2x16:bf16"],
    );
}

#[test]
fn a_nested_language_model_takes_the_outer_name_and_dtype() {
    let text = dense(json!({"torch_dtype": null}));
    let config = json!({"model_type": "seer", "dtype": "float32", "text_config": text});
    let model = derive(&config, None).unwrap();
    assert_eq!((model.name(), model.bytes_per_token()), ("seer", 4 * 2 * 2 * 8 * 4));
    let unnamed = with(config.clone(), json!({"model_type": null}));
    assert_eq!(derive(&unnamed, None).unwrap().name(), "novel");
    assert_refused(with(config, json!({"is_encoder_decoder": true})), "is_encoder_decoder");
    let text = dense(json!({"hidden_size": null}));
    assert_refused(json!({"text_config": text}), "text_config.hidden_size");
}

#[test]
fn kv_heads_follow_the_model_types_rule() {
    assert_eq!(heads(json!({"model_type": "llama", "num_key_value_heads": null})), (8, 8));
    assert_eq!(heads(json!({"num_key_value_heads": [4, 4.0, 4, 4]})), (4, 8));
    let falcon = json!({"model_type": "falcon", "num_kv_heads": 4});
    assert_eq!(heads(falcon.clone()), (1, 8));
    assert_eq!(heads(with(falcon.clone(), json!({"multi_query": false}))), (8, 8));
    assert_eq!(heads(with(falcon, json!({"new_decoder_architecture": true}))), (4, 8));
    assert_eq!(heads(json!({"model_type": "gpt_bigcode", "num_key_value_heads": null})), (1, 8));
    let chatglm = json!({
        "model_type": "chatglm", "num_hidden_layers": null, "num_layers": 2, "kv_channels": 32,
        "num_key_value_heads": null, "multi_query_attention": true, "multi_query_group_num": 4,
    });
    assert_eq!(heads(chatglm), (4, 32));
    assert_refused(dense(json!({"num_key_value_heads": null})), "num_key_value_heads");
    assert_refused(dense(json!({"num_key_value_heads": [2, 2, 4]})), "num_key_value_heads");
    assert_refused(dense(json!({"num_key_value_heads": 3})), "num_key_value_heads");
    assert_refused(dense(json!({"num_kv_heads": 4})), "num_kv_heads");
    assert_refused(dense(json!({"multi_query": true})), "multi_query");
}

#[test]
fn head_width_is_a_quotient_only_where_that_is_certain() {
    assert_eq!(heads(json!({"model_type": "gemma"})), (2, 256));
    let gemma3 = json!({
        "model_type": "gemma3_text", "sliding_window": 16,
        "num_attention_heads": null, "num_key_value_heads": null,
    });
    assert_eq!(heads(gemma3), (4, 256));
    assert_refused(dense(json!({"model_type": "qwen3"})), "head_dim");
    assert_refused(dense(json!({"hidden_size": 60})), "head_dim");
}

#[test]
fn a_missing_dtype_asks_for_a_kv_dtype() {
    let gpt2 = json!({"model_type": "gpt2", "n_layer": 12, "n_head": 12, "n_embd": 768});
    let message = derive(&gpt2, None).unwrap_err().to_string();
    assert!(message.contains("`torch_dtype`") && message.contains("KV dtype"), "{message}");
    assert_eq!(derive(&gpt2, Some(Dtype::F16)).unwrap().bytes_per_token(), 12 * 2 * 768 * 2);
    assert_refused(dense(json!({"torch_dtype": "auto"})), "torch_dtype");
    assert_refused(dense(json!({"torch_dtype": "float8_e4m3fn"})), "torch_dtype");
    assert_refused(dense(json!({"dtype": "float16"})), "dtype");
}

#[test]
fn a_checkpoints_scheme_sets_the_kv_dtype() {
    let float = |bits| json!({"kv_cache_scheme": {"num_bits": bits, "type": "float"}});
    let nested = json!({"quantization": {"kv_cache_quant_algo": "FP8"}});
    for (name, scheme, dtype, field) in [
        ("quantization_config", float(8), Dtype::Fp8E4m3, "kv_cache_scheme"),
        ("compression_config", float(4), Dtype::Nvfp4, "kv_cache_scheme"),
        ("quantization_config", nested, Dtype::Fp8E4m3, "quantization.kv_cache_quant_algo"),
    ] {
        let config = dense(json!({name: scheme, "head_dim": 16}));
        let source = format!("{name}.{field}");
        assert_eq!(derive(&config, None).unwrap().kv_dtype(), Some((dtype, &*source)));
        assert_eq!(derive(&config, Some(Dtype::F16)).unwrap().bytes_per_token(), 512);
    }
}

#[test]
fn a_scheme_that_the_stacks_do_not_apply_asks_for_a_kv_dtype() {
    for (scheme, field) in [
        (json!({"kv_cache_scheme": {"num_bits": 8, "type": "int"}}), "kv_cache_scheme"),
        (
            json!({"kv_cache_scheme": {"num_bits": 8, "type": "float", "dynamic": true}}),
            "kv_cache_scheme",
        ),
        (json!({"kv_cache_quant_algo": "INT8"}), "kv_cache_quant_algo"),
        (json!({"export": {"kv_cache_group": ["*k_proj"]}}), "export.kv_cache_group"),
        (json!({"kv_cache_quant_algo": "NVFP4", "kv_cache_scheme": "FP8"}), "kv_cache_scheme"),
    ] {
        let config = dense(json!({"quantization_config": scheme}));
        assert_eq!(derive(&config, Some(Dtype::Fp8E4m3)).unwrap().bytes_per_token(), 128);
        assert_refused(config, &format!("quantization_config.{field}"));
    }
}

#[test]
fn a_refusal_gives_the_true_reason() {
    for (field, reason) in [
        ("global_head_dim", "heads of another shape"),
        ("hybrid_layer_pattern", "layers that differ"),
        ("num_kv_shared_layers", "share a cache"),
        ("compress_ratios", "one row for many tokens"),
        ("linear_key_head_dim", "recurrent state"),
        ("attention_chunk_size", "part of the prompt"),
    ] {
        let message = derive(&dense(json!({field: 1})), None).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
    let constants =
        json!({"activation_situ_linear_beta": 25.0, "layernorm_linear_attention_beta": 1});
    assert!(derive(&dense(constants), None).is_ok());
}

#[test]
fn windows_follow_the_list_or_the_model_types_rule() {
    let (slides, full) = ("sliding_attention", "full_attention");
    assert_eq!(sliding(json!({"layer_types": [full, slides, slides, full]})), [1, 2]);
    assert_eq!(sliding(json!({"model_type": "mistral"})), [0, 1, 2, 3]);
    assert_eq!(sliding(json!({"model_type": "gemma2"})), [0, 2]);
    assert_eq!(
        sliding(json!({"model_type": "gemma3", "num_hidden_layers": 7})),
        [0, 1, 2, 3, 4, 6]
    );
    assert_eq!(sliding(json!({"model_type": "cohere2", "sliding_window_pattern": 3})), [0, 1, 3]);
    let qwen = json!({"model_type": "qwen2", "max_window_layers": 3});
    assert_eq!(sliding(with(qwen.clone(), json!({"use_sliding_window": true}))), [3]);
    for unused in [
        qwen,
        json!({"use_sliding_window": false}),
        json!({"model_type": "mistral", "sliding_window": null}),
        json!({"model_type": "phi3", "max_position_embeddings": 16}),
        json!({"layer_types": [full, full, full, full]}),
    ] {
        assert!(sliding(unused).is_empty());
    }
}

#[test]
fn uncertain_windows_are_refused() {
    let list = json!({"layer_types": vec!["sliding_attention"; 4]});
    assert_refused(dense(json!({"sliding_window": 16})), "sliding_window");
    assert_refused(
        dense(json!({"sliding_window": 16, "sliding_window_pattern": 2})),
        "sliding_window",
    );
    assert_refused(dense(json!({"model_type": "mistral"})), "sliding_window");
    assert_refused(dense(list.clone()), "sliding_window");
    assert_refused(with(dense(list), json!({"use_sliding_window": false})), "use_sliding_window");
}

#[test]
fn gpt_oss_equals_its_preset() {
    let config = json!({
        "model_type": "gpt_oss", "num_hidden_layers": 24, "num_key_value_heads": 8, "head_dim": 64,
        "sliding_window": 128, "quantization_config": {"quant_method": "mxfp4"},
    });
    assert_eq!(derive(&config, None).unwrap(), Model::load("gpt-oss-20b", None).unwrap());
}

#[test]
fn mla_keeps_one_latent_and_perhaps_indexer_keys() {
    let mla = dense(json!({"kv_lora_rank": 32, "qk_rope_head_dim": 4, "v_head_dim": 9}));
    let latent = "mla[0, 1, 2, 3] latent:1x32:bf16 rope:1x4:bf16";
    assert_cache(mla.clone(), &[latent]);
    let indexed = with(mla.clone(), json!({"index_head_dim": 128, "index_topk": 8}));
    assert_cache(
        indexed.clone(),
        &[latent, "indexer[0, 1, 2, 3] keys:1x128:fp8_e4m3 scales:1x1:fp32"],
    );
    let model = derive(&indexed, None).unwrap();
    let packings: Vec<_> = model.components().iter().map(|c| c.packing()).collect();
    assert_eq!(packings, [Packing::Row, Packing::Block]);
    assert_refused(with(indexed.clone(), json!({"index_head_dim": 96})), "index_head_dim");
    assert_refused(with(indexed, json!({"index_topk_layers": 4})), "index_topk_layers");
    assert_refused(with(mla.clone(), json!({"model_type": "deepseek_v32"})), "index_head_dim");
    assert_refused(with(mla, json!({"qk_rope_head_dim": null})), "qk_rope_head_dim");
    assert_refused(dense(json!({"model_type": "deepseek_v3"})), "kv_lora_rank");
}

#[test]
fn a_gated_delta_nets_convolution_has_three_sections() {
    let expected = [
        "attention[3] k:2x16:bf16 v:2x16:bf16",
        "recurrent[0, 1, 2] state:4x15:fp32",
        "conv[0, 1, 2] q:2x3:bf16 k:2x3:bf16 v:4x5:bf16",
    ];
    assert_cache(gated_delta_net(), &expected);
    let model = derive(&gated_delta_net(), Some(Dtype::Int8)).unwrap();
    assert_eq!((model.bytes_per_token(), model.state_bytes()), (64, 3 * (60 * 4 + 3 * 32 * 2)));
    assert_refused(with(gated_delta_net(), json!({"mamba_ssm_dtype": null})), "mamba_ssm_dtype");
}

#[test]
fn mamba2_layers_come_from_a_pattern_or_a_list() {
    let expected = [
        "attention[2] k:2x16:bf16 v:2x16:bf16",
        "recurrent[0, 4] state:6x35:fp32",
        "conv[0, 4] x:6x5:bf16 b:2x7:bf16 c:2x7:bf16",
    ];
    assert_cache(mamba2(), &expected);
    let list = json!({
        "hybrid_override_pattern": null, "num_hidden_layers": null,
        "layers_block_type": ["mamba", "moe", "attention", "mlp", "mamba"],
    });
    assert_cache(with(mamba2(), list), &expected);
    let pruned = |block: Value| {
        with(mamba2(), json!({"model_type": "nemotron_h_puzzle", "block_configs": vec![block; 5]}))
    };
    assert_cache(pruned(json!({"block_type": "moe", "num_experts_per_tok": 4})), &expected);
    assert_refused(pruned(json!({"mamba_num_heads": 2})), "block_configs.0.mamba_num_heads");
    assert_eq!(derive(&mamba2(), None).unwrap().state_bytes(), 2 * (210 * 4 + 2 * 58 * 2));
    for pattern in [json!("ME*"), json!("ME*-é"), json!(null)] {
        let changes = json!({"hybrid_override_pattern": pattern});
        assert_refused(with(mamba2(), changes), "hybrid_override_pattern");
    }
}

#[test]
fn a_field_that_may_shape_the_cache_is_never_ignored() {
    for (field, value) in [
        ("attention_chunk_size", json!(8192)),
        ("num_kv_shared_layers", json!(2)),
        ("cross_attention_layers", json!([1])),
        ("attn_layer_period", json!(8)),
        ("mamba_d_state", json!(16)),
        ("block_configs", json!([{}])),
        ("global_head_dim", json!(512)),
        ("swa_num_key_value_heads", json!(4)),
        ("qk_rope_head_dim", json!(64)),
        ("linear_attn_config", json!({"kda_layers": [1]})),
        ("use_cla", json!(true)),
        ("layer_types", json!(vec!["chunked_attention"; 4])),
        ("layer_types", json!(vec!["linear_attention"; 4])),
        ("layer_types", json!(["full_attention"])),
        ("model_type", json!("mllama")),
        ("model_type", json!(null)),
    ] {
        assert_refused(dense(json!({field: value})), field);
    }
}

#[test]
fn no_value_in_any_field_panics() {
    let values =
        json!([null, 0, -1, 1.5, 65_535, u32::MAX, u64::MAX, 1e300, "", "8", [], {}, true]);
    for config in
        [dense(json!({})), gated_delta_net(), mamba2()].into_iter().chain(families::samples())
    {
        for field in config.as_object().unwrap().keys() {
            for value in values.as_array().unwrap() {
                if let Ok(model) = derive(&with(config.clone(), json!({field: value})), None) {
                    assert!(model.bytes_per_token() + model.state_bytes() > 0);
                }
            }
        }
    }
    for value in [json!(0), json!(-4), json!(4.5), json!(4097), json!(1e300), json!("4")] {
        assert_refused(dense(json!({"num_hidden_layers": value})), "num_hidden_layers");
    }
}
