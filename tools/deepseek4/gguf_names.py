"""What GGUF calls a checkpoint's settings and tensors. It needs no PyTorch."""

import re

ARCHITECTURE = "deepseek4"

# config.json's keys, and GGUF's after "deepseek4."
SETTINGS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "q_lora_rank": "attention.q_lora_rank",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "sliding_window": "attention.sliding_window",
    "compress_ratios": "attention.compress_ratios",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "qk_rope_head_dim": "rope.dimension_count",
    "rope_theta": "rope.freq_base",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "n_shared_experts": "expert_shared_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "num_hash_layers": "hash_layer_count",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
}
ROPE_SCALING = {
    "type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
SQRT_SOFTPLUS = 4  # as expert_gating_func

# Tensor names without "layers.N." and ".weight". Those not listed are the same in GGUF.
TENSORS = {
    "embed": "token_embd",
    "head": "output",
    "norm": "output_norm",
    **{f"hc_head_{part}": f"output_hc_{part}" for part in ("fn", "base", "scale")},
    "attn.wq_a": "attn_q_a",
    "attn.q_norm": "attn_q_a_norm",
    "attn.wq_b": "attn_q_b",
    "attn.wkv": "attn_kv",
    "attn.kv_norm": "attn_kv_a_norm",
    "attn.attn_sink": "attn_sinks",
    "attn.wo_a": "attn_output_a",
    "attn.wo_b": "attn_output_b",
    "attn.indexer.wq_b": "indexer.attn_q_b",
    "attn.indexer.weights_proj": "indexer.proj",
    "attn.indexer.wk": "indexer.attn_k",  # these three are V4.1's
    "attn.indexer.k_norm": "indexer.k_norm",
    "engram.wkv": "engram_kv",
    **{
        f"{owner}.compressor.{part}": f"{gguf_owner}_compressor_{part.removeprefix('w')}"
        for owner, gguf_owner in (("attn", "attn"), ("attn.indexer", "indexer"))
        for part in ("wkv", "wgate", "ape", "norm")
    },
    "ffn.gate": "ffn_gate_inp",
    "ffn.gate.tid2eid": "ffn_gate_tid2eid",
    "ffn.gate.bias": "exp_probs_b",
    **{
        f"ffn.{owner}.{part}": f"ffn_{role}_{gguf_owner}"
        for owner, gguf_owner in (("experts", "exps"), ("shared_experts", "shexp"))
        for part, role in (("w1", "gate"), ("w3", "up"), ("w2", "down"))
    },
}


def gguf_name(official: str) -> tuple[str, int | None]:
    """The tensor that holds `official`, and which of its stacked experts that is, if any."""
    rest, prefix, expert = official.removesuffix(".weight"), "", None
    if layer := re.fullmatch(r"layers\.(\d+)\.(.+)", rest):
        prefix, rest = f"blk.{layer[1]}.", layer[2]
    if routed := re.fullmatch(r"ffn\.experts\.(\d+)\.(.+)", rest):
        expert, rest = int(routed[1]), f"ffn.experts.{routed[2]}"
    suffix = ".bias" if rest.endswith(".bias") else ".weight"
    return prefix + TENSORS.get(rest, rest) + suffix, expert
