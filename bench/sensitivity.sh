#!/usr/bin/env bash
# The KL divergence that each role causes when it alone is Q3_K. src/backend/roles.c holds the results.
# Usage: bench/sensitivity.sh RORQUAL MODEL TEXT [ROLE...]
# V4.1's own roles come from models/tiny-v41, with: engram_kv indexer.attn_k
set -euo pipefail
rorqual=$1 model=$2 text=$3
shift 3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$rorqual" imatrix -m "$model" -f "$text" -o "$work/imatrix.gguf"
(($#)) || set -- token_embd output.weight output_hc_fn hc_attn_fn hc_ffn_fn attn_q_a '[0-9].attn_q_b' \
    attn_kv attn_output_a attn_output_b attn_compressor_{kv,gate,ape} indexer_compressor_{kv,gate,ape} \
    indexer.{attn_q_b,proj} ffn_gate_inp ffn_{gate,up,down}_{shexp,exps}
for role; do
    "$rorqual" convert "$model" --quant lossless --type "$role=Q3_K" --no-drafter \
        --imatrix "$work/imatrix.gguf" -o "$work/model.gguf" >/dev/null 2>&1
    printf '%-26s' "$role"
    "$rorqual" score -m "$work/model.gguf" --against "$model" -f "$text" --window 1024 2>/dev/null |
        awk '/mean KL/ { print $NF }'
done
