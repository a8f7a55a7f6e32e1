"""The dimensions and constants that V4.1 adds."""

from dataclasses import dataclass, replace
from typing import ClassVar

from deepseek4 import config


@dataclass(frozen=True, kw_only=True)
class Config(config.Config):
    fp8_tile: ClassVar[int] = 32

    kv_source_layer_ids: list[int]
    index_source_layer_ids: list[int]
    candidate_source_layer_id: int
    candidate_topk_blocks: int
    candidate_block_size: int
    engram_layer_ids: list[int]
    engram_num_embeddings: list[int]
    engram_max_ngram_size: int
    engram_vocab_size: int
    engram_n_heads: int
    engram_head_dim: int
    engram_pad_token_id: int
    engram_compressed_vocab_size: int
    dspark_n_routed_experts: int = 0
    dspark_num_experts_per_tok: int = 0

    @property
    def engram_columns(self) -> int:
        """How many rows of a table one token reads."""
        return (self.engram_max_ngram_size - 1) * self.engram_n_heads

    def of_stages(self) -> "Config":
        """DSpark's layers have fewer experts."""
        return replace(
            self,
            n_routed_experts=self.dspark_n_routed_experts,
            num_experts_per_tok=self.dspark_num_experts_per_tok,
        )
