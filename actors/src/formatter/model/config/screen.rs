//! Refuses configs that hold more than we understand.
//!
//! New architectures appear weekly, and most look dense but for a field or two. No list of them
//! stays complete, so fields are caught by the words in their names. A needless refusal costs a
//! call to `Model::new`; a needless acceptance corrupts a cache.

use super::super::ModelError;
use super::families::{DEEPSEEK_V4, GATED_DELTA_NETS, GEMMA_3N, GEMMA_4, KIMI_LINEAR, LLAMA_4};
use super::families::{MAMBA2, MIMO_V2, MINIMAX_M3, NEMOTRON_NAS};
use super::fields::{Fields, is_set, matches};

/// What a set field suggests when its name holds one of these runs of whole words. The first row
/// that fits gives the reason, so the more particular words come first.
const SIGNS: &[(&str, &str)] = &[
    ("cross attention", "cross is_encoder_decoder encoder_layers"),
    ("layers that share a cache", "kv_shared kv_sharing kv_source use_cla"),
    (
        "recurrent state",
        "mamba ssm conv conv1d linear recurrent rwkv lru kda state_size state_dtype",
    ),
    ("a cache with one row for many tokens", "compress"),
    (
        "sparse attention, which may keep an index",
        "blocksparse sparse_attention sparse_config dsa index_topk index_head index_n indexer",
    ),
    (
        "layers that differ or repeat",
        "block_configs block_types layers_block_type layer_types attention_layers attention_types \
         attn_layer attn_layers full_attention full_attn per_layer_config layer_group hybrid loop \
         loops cycles ut_steps",
    ),
    ("a cache with a setting of its own", "kv_cache"),
    (
        "heads of another shape",
        "kv key_value head_dim head_size multi_query query_groups attn_config",
    ),
    (
        "attention over part of the prompt",
        "window swa sliding local_attention local_attn global attention_chunk attn_chunk",
    ),
];

/// Fields that those words catch, but that are read for every model or leave the cache alone.
const UNDERSTOOD: &str = "head_dim attention_head_dim v_head_dim kv_channels num_key_value_heads \
    num_key_value_heads_per_layer num_kv_heads multi_query multi_query_attention \
    multi_query_group_num kv_cache_dtype layer_types sliding_window sliding_window_pattern \
    _sliding_window_pattern use_sliding_window max_window_layers mlp_layer_types activation_* \
    layernorm_* swa_rope_theta";
const UNDERSTOOD_WITH_MLA: &str = "kv_lora_rank qk_* mla_scale_kv_lora index_head_dim \
    index_n_heads index_topk index_topk_freq index_topk_pattern indexer_types indexer_rope_interleave";
/// The same for the fields of one family.
const UNDERSTOOD_BY_FAMILY: &[(&[&str], &str)] = &[
    (GATED_DELTA_NETS, "linear_* full_attention_interval mamba_ssm_*"),
    (KIMI_LINEAR, "linear_* mamba_ssm_*"),
    (
        MAMBA2,
        "mamba_* use_mamba_kernels ssm_state_size conv_kernel use_conv_bias hybrid_override_pattern \
         layers_block_type mtp_* block_configs",
    ),
    (GEMMA_3N, "num_kv_shared_layers"),
    (GEMMA_4, "num_kv_shared_layers global_head_dim num_global_key_value_heads per_layer_config"),
    (LLAMA_4, "attention_chunk_size"),
    // MiMo repeats its window's length as a chunk size, which no stack uses.
    (
        MIMO_V2,
        "hybrid_layer_pattern swa_* sliding_window_size attention_chunk_size \
         add_swa_attention_sink_bias add_full_attention_sink_bias",
    ),
    (MINIMAX_M3, "sparse_attention_config index_head_dim index_n_heads index_topk_blocks"),
    (NEMOTRON_NAS, "block_configs"),
    (
        DEEPSEEK_V4,
        "compress_ratios compress_rates compress_rope_theta qk_* window_size index_head_dim \
         index_n_heads index_topk",
    ),
    (&["mistral_large_4"], "fp8_kv_cache"),
];

/// Model types whose code shapes the cache in ways that their configs need not mention.
const OPAQUE: &[&str] = &["gemma4_assistant", "gemma4_unified_assistant", "mllama*"];

pub(super) fn check(outer: &Fields, text: &Fields) -> Result<(), ModelError> {
    // The rest of a multimodal model's outer object describes its encoders, which cache nothing.
    refuse_signs(outer, &SIGNS[..1], &[])?;
    let mut understood = vec![UNDERSTOOD];
    understood.extend(text.is_set("kv_lora_rank").then_some(UNDERSTOOD_WITH_MLA));
    let families = UNDERSTOOD_BY_FAMILY.iter().filter(|(types, _)| text.is(types));
    understood.extend(families.map(|(_, fields)| fields));
    refuse_signs(text, SIGNS, &understood)?;
    if text.is(OPAQUE) {
        let reason = "its layers read a cache that another model or an encoder fills";
        return Err(text.unsupported("model_type", reason));
    }
    Ok(())
}

fn refuse_signs(
    fields: &Fields,
    signs: &[(&str, &str)],
    understood: &[&str],
) -> Result<(), ModelError> {
    for (meaning, words) in signs {
        let words: Vec<_> = words.split(' ').map(|word| format!("_{word}_")).collect();
        for (name, value) in fields.object {
            let padded = format!("_{}_", name.to_ascii_lowercase());
            let mut known = understood.iter().flat_map(|list| list.split(' '));
            if is_set(value)
                && words.iter().any(|word| padded.contains(word))
                && !known.any(|pattern| matches(pattern, name))
            {
                let reason = format!("it suggests {meaning}, in a form that kvferry does not know");
                return Err(fields.unsupported(name, reason));
            }
        }
    }
    Ok(())
}
