"""Writes tiny models with random weights, whose text is nonsense but the same on every run.

    python tiny_models.py TOKENIZER DIR

`llama` has ordinary attention, `gemma3` mixes it with sliding windows, `granite` mixes it with
Mamba, and `deepseek` has MLA.
"""

import sys
from pathlib import Path

import torch
import transformers as hf

tokenizer = hf.AutoTokenizer.from_pretrained(sys.argv[1])
common = dict(
    vocab_size=len(tokenizer),
    bos_token_id=tokenizer.bos_token_id,
    eos_token_id=tokenizer.eos_token_id,
    pad_token_id=tokenizer.pad_token_id,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=4,
    num_attention_heads=2,
    num_key_value_heads=2,
    max_position_embeddings=2048,
    # With small or tied weights the output ignores the context, and a wrong cache goes unseen.
    initializer_range=0.2,
    tie_word_embeddings=False,
)
configs = {
    "llama": hf.LlamaConfig(**common, head_dim=64),
    "deepseek": hf.DeepseekV2Config(
        **common,
        first_k_dense_replace=4,
        kv_lora_rank=512,
        q_lora_rank=None,
        qk_rope_head_dim=64,
        num_experts_per_tok=1,
    ),
    "gemma3": hf.Gemma3TextConfig(
        **common,
        head_dim=64,
        query_pre_attn_scalar=64,
        sliding_window=64,
        layer_types=["sliding_attention", "full_attention"] * 2,
    ),
    "granite": hf.GraniteMoeHybridConfig(
        **common,
        layer_types=["mamba", "attention"] * 2,
        position_embedding_type="nope",
        attention_multiplier=0.125,
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=256,
        mamba_n_heads=8,
        mamba_d_head=32,
        mamba_d_state=32,
        mamba_chunk_size=32,
    ),
}
for name, config in configs.items():
    torch.manual_seed(1)
    folder = Path(sys.argv[2], name)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
