"""A model's dimensions and constants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, TypeVar

INDEXED_RATIO = 4  # layers with this ratio overlap their blocks and select rows with an indexer

AnyConfig = TypeVar("AnyConfig", bound="Config")


@dataclass(frozen=True, kw_only=True)
class Config:
    """The keys of config.json that the computation depends on."""

    fp8_tile: ClassVar[int] = 128  # the side of the squares that share a scale

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_hash_layers: int = 0
    num_nextn_predict_layers: int
    num_attention_heads: int
    head_dim: int
    qk_rope_head_dim: int
    q_lora_rank: int
    o_groups: int
    o_lora_rank: int
    sliding_window: int
    compress_ratios: list[int]
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    n_routed_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    routed_scaling_factor: float
    swiglu_limit: float
    hc_mult: int
    hc_sinkhorn_iters: int
    hc_eps: float
    rms_norm_eps: float
    rope_theta: float
    compress_rope_theta: float
    rope_scaling: dict[str, Any]
    eos_token_id: int
    dspark_block_size: int = 0  # 0: the drafter, if any, is an MTP block
    dspark_noise_token_id: int = 0
    dspark_target_layer_ids: Sequence[int] = ()
    dspark_markov_rank: int = 0

    @classmethod
    def parse(cls: type[AnyConfig], file: dict[str, Any]) -> AnyConfig:
        raw = file | file.get("text_config", {})
        if raw["scoring_func"] != "sqrtsoftplus" or raw["n_shared_experts"] != 1:
            raise ValueError("only sqrtsoftplus routing with one shared expert is supported")
        return cls(
            **{f.name: raw[f.name] for f in fields(cls) if f.name in raw or f.default is MISSING}
        )
