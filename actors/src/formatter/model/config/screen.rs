//! Refuses configs that hold more than we understand.
//!
//! New architectures appear weekly, and most look dense but for a field or two. No list of them
//! stays complete, so fields are caught by the words in their names. A needless refusal costs a
//! call to `Model::new`; a needless acceptance corrupts a cache.

use super::super::ModelError;
use super::fields::{Fields, is_set, matches};
use super::recurrent::{GATED_DELTA_NETS, MAMBA2};

/// What a set field suggests when its name holds one of these runs of whole words.
const SIGNS: &[(&str, &str)] = &[
    ("cross attention", "cross is_encoder_decoder encoder_layers"),
    (
        "recurrent state",
        "mamba ssm conv conv1d linear recurrent rwkv lru kda state_size state_dtype hybrid",
    ),
    (
        "attention over part of the prompt",
        "window swa sliding local_attention local_attn global attention_chunk attn_chunk \
         blocksparse sparse_attention sparse_config index_topk index_head index_n indexer compress",
    ),
    (
        "layers that differ, repeat or share a cache",
        "block_configs block_types layers_block_type layer_types attn_type_list attention_layers \
         attention_types attn_layer attn_layers full_attention full_attn per_layer_config \
         layer_group use_cla loop loops cycles ut_steps",
    ),
    (
        "heads of another shape",
        "kv key_value head_dim head_size multi_query query_groups attn_config",
    ),
];

/// Fields that those words catch, but that are read for every model or leave the cache alone.
const UNDERSTOOD: &str = "head_dim attention_head_dim v_head_dim kv_channels num_key_value_heads \
    num_kv_heads multi_query multi_query_attention multi_query_group_num kv_cache_dtype \
    layer_types sliding_window sliding_window_pattern _sliding_window_pattern use_sliding_window \
    max_window_layers mlp_layer_types";
const UNDERSTOOD_WITH_MLA: &str = "kv_lora_rank qk_* mla_scale_kv_lora index_head_dim \
    index_n_heads index_topk indexer_rope_interleave";
const UNDERSTOOD_WITH_GATED_DELTA_NETS: &str = "linear_* full_attention_interval mamba_ssm_*";
const UNDERSTOOD_WITH_MAMBA2: &str = "mamba_* use_mamba_kernels ssm_state_size conv_kernel \
    use_conv_bias hybrid_override_pattern layers_block_type mtp_*";

/// Model types whose code shapes the cache in ways that their configs need not mention.
const OPAQUE: &[&str] = &["gemma3n*", "gemma4*", "llama4*", "mimo_v2*", "mllama*"];

pub(super) fn check(outer: &Fields, text: &Fields) -> Result<(), ModelError> {
    // The rest of a multimodal model's outer object describes its encoders, which cache nothing.
    refuse_signs(outer, &SIGNS[..1], &[])?;
    let mut understood = vec![UNDERSTOOD];
    understood.extend(text.is_set("kv_lora_rank").then_some(UNDERSTOOD_WITH_MLA));
    understood.extend(text.is(GATED_DELTA_NETS).then_some(UNDERSTOOD_WITH_GATED_DELTA_NETS));
    understood.extend(text.is(MAMBA2).then_some(UNDERSTOOD_WITH_MAMBA2));
    refuse_signs(text, SIGNS, &understood)?;
    if text.is(OPAQUE) {
        let reason = "this architecture's layers differ in ways that its config does not state";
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
