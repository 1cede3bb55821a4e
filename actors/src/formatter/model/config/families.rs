//! The model types of each architecture that has rules of its own. A final `*` is any ending.

/// Multimodal Gemma configs leave out the fields that equal these types' defaults.
pub(super) const GEMMA_2_AND_3: &[&str] = &["gemma2", "gemma3", "gemma3_text"];
pub(super) const GEMMA_3N: &[&str] = &["gemma3n", "gemma3n_text"];
pub(super) const GEMMA_4: &[&str] =
    &["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"];
pub(super) const LLAMA_4: &[&str] = &["llama4", "llama4_text"];
pub(super) const MIMO_V2: &[&str] = &["mimo_v2*"];
pub(super) const MINIMAX_M3: &[&str] = &["minimax_m3*"];
pub(super) const NEMOTRON_NAS: &[&str] = &["nemotron-nas", "nemotron_nas"];
/// SGLang's conversions use the second name.
pub(super) const DEEPSEEK_V4: &[&str] = &["deepseek_v4", "deepseek_ref"];
/// These types' `linear_attention` is a gated delta net. Others use the name for other state.
pub(super) const GATED_DELTA_NETS: &[&str] = &["qwen3_next", "qwen3_5*"];
/// Kimi's delta attention keeps the state of a gated delta net with as many keys as values.
pub(super) const KIMI_LINEAR: &[&str] = &["kimi_linear", "kimi_k3"];
pub(super) const MAMBA2: &[&str] = &["nemotron_h", "nemotron_h_puzzle"];
