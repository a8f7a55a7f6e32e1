#include "backend/roles.h"

/* The names in a GGUF and in a checkpoint; the shape; the checkpoint's type; the use; the input;
 * and the sensitivity. */
#define ROLE(gguf, official, rows, cols, type, use, site, divergence)                              \
    gguf, official, RQ_DIM_##rows, RQ_DIM_##cols, RQ_##type, RQ_USE_##use, RQ_SITE_##site,         \
        .sensitivity = (divergence)
#define VECTOR(gguf, official, cols, type) ROLE(gguf, official, ONE, cols, type, FLOATS, NONE, 0)

// clang-format off
const rq_role_info rq_roles[RQ_W_COUNT] = {
    [RQ_W_ATTN_MIX_FN] = {ROLE("hc_attn_fn.weight", "hc_attn_fn",
        CONTROLS, STATE, F32, MIXER, ATTENTION_STATE, 6.5)},
    [RQ_W_ATTN_MIX_BASE] = {VECTOR("hc_attn_base.weight", "hc_attn_base", CONTROLS, F32)},
    [RQ_W_ATTN_MIX_SCALE] = {VECTOR("hc_attn_scale.weight", "hc_attn_scale", THREE, F32)},
    [RQ_W_ATTN_NORM] = {VECTOR("attn_norm.weight", "attn_norm.weight", WIDTH, BF16)},
    [RQ_W_Q_A] = {ROLE("attn_q_a.weight", "attn.wq_a.weight",
        Q_RANK, WIDTH, FP8, MATRIX, ATTENTION_INPUT, 8.9)},
    [RQ_W_Q_NORM] = {VECTOR("attn_q_a_norm.weight", "attn.q_norm.weight", Q_RANK, BF16)},
    [RQ_W_Q_B] = {ROLE("attn_q_b.weight", "attn.wq_b.weight",
        QUERIES, Q_RANK, FP8, MATRIX, LATENT, 8.9)},
    [RQ_W_KV] = {ROLE("attn_kv.weight", "attn.wkv.weight",
        HEAD, WIDTH, FP8, MATRIX, ATTENTION_INPUT, 42)},
    [RQ_W_KV_NORM] = {VECTOR("attn_kv_a_norm.weight", "attn.kv_norm.weight", HEAD, BF16)},
    [RQ_W_SINKS] = {VECTOR("attn_sinks.weight", "attn.attn_sink", HEADS, F32)},

    [RQ_W_COMPRESSOR_KV] = {ROLE("attn_compressor_kv.weight", "attn.compressor.wkv.weight",
        SPAN, WIDTH, BF16, MATRIX, ATTENTION_INPUT, 5.5), RQ_IF_COMPRESSING},
    [RQ_W_COMPRESSOR_GATE] = {ROLE("attn_compressor_gate.weight", "attn.compressor.wgate.weight",
        SPAN, WIDTH, BF16, MATRIX, ATTENTION_INPUT, 5.3), RQ_IF_COMPRESSING},
    [RQ_W_COMPRESSOR_APE] = {ROLE("attn_compressor_ape.weight", "attn.compressor.ape",
        RATIO, SPAN, F32, FLOATS, NONE, 0), RQ_IF_COMPRESSING},
    [RQ_W_COMPRESSOR_NORM] = {VECTOR("attn_compressor_norm.weight", "attn.compressor.norm.weight",
        HEAD, BF16), RQ_IF_COMPRESSING},

    [RQ_W_INDEX_KV] = {ROLE("indexer_compressor_kv.weight", "attn.indexer.compressor.wkv.weight",
        INDEX_SPAN, WIDTH, BF16, MATRIX, ATTENTION_INPUT, 3.4), RQ_IF_INDEXING},
    [RQ_W_INDEX_GATE] = {ROLE("indexer_compressor_gate.weight", "attn.indexer.compressor.wgate.weight",
        INDEX_SPAN, WIDTH, BF16, MATRIX, ATTENTION_INPUT, 0), RQ_IF_INDEXING},
    [RQ_W_INDEX_APE] = {ROLE("indexer_compressor_ape.weight", "attn.indexer.compressor.ape",
        RATIO, INDEX_SPAN, F32, FLOATS, NONE, 0), RQ_IF_INDEXING},
    [RQ_W_INDEX_NORM] = {VECTOR("indexer_compressor_norm.weight", "attn.indexer.compressor.norm.weight",
        INDEX, BF16), RQ_IF_INDEXING},
    [RQ_W_INDEX_Q] = {ROLE("indexer.attn_q_b.weight", "attn.indexer.wq_b.weight",
        INDEX_QUERIES, Q_RANK, FP8, MATRIX, LATENT, 1.5), RQ_IF_SELECTING},
    [RQ_W_INDEX_HEADS] = {ROLE("indexer.proj.weight", "attn.indexer.weights_proj.weight",
        INDEX_HEADS, WIDTH, BF16, MATRIX, ATTENTION_INPUT, 0), RQ_IF_SELECTING},

    [RQ_W_OUT_A] = {ROLE("attn_output_a.weight", "attn.wo_a.weight",
        GROUP_OUTPUTS, GROUP_INPUT, FP8, MATRIX, HEADS, 38)},
    [RQ_W_OUT_B] = {ROLE("attn_output_b.weight", "attn.wo_b.weight",
        WIDTH, GROUP_OUTPUTS, FP8, MATRIX, GROUPS, 60)},

    [RQ_W_FFN_MIX_FN] = {ROLE("hc_ffn_fn.weight", "hc_ffn_fn",
        CONTROLS, STATE, F32, MIXER, EXPERT_STATE, 4.7)},
    [RQ_W_FFN_MIX_BASE] = {VECTOR("hc_ffn_base.weight", "hc_ffn_base", CONTROLS, F32)},
    [RQ_W_FFN_MIX_SCALE] = {VECTOR("hc_ffn_scale.weight", "hc_ffn_scale", THREE, F32)},
    [RQ_W_FFN_NORM] = {VECTOR("ffn_norm.weight", "ffn_norm.weight", WIDTH, BF16)},
    [RQ_W_ROUTER] = {ROLE("ffn_gate_inp.weight", "ffn.gate.weight",
        EXPERTS, WIDTH, BF16, MATRIX, EXPERT_INPUT, 71)},
    [RQ_W_ROUTER_BIAS] = {VECTOR("exp_probs_b.bias", "ffn.gate.bias", EXPERTS, F32), RQ_IF_SCORED},
    [RQ_W_HASH_ROUTES] = {ROLE("ffn_gate_tid2eid.weight", "ffn.gate.tid2eid",
        VOCAB, EXPERTS_USED, I64, ROUTES, NONE, 0), RQ_IF_HASHED},

    [RQ_W_SHARED_GATE] = {ROLE("ffn_gate_shexp.weight", "ffn.shared_experts.w1.weight",
        EXPERT_WIDTH, WIDTH, FP8, MATRIX, EXPERT_INPUT, 13), .partner = RQ_W_SHARED_UP},
    [RQ_W_SHARED_UP] = {ROLE("ffn_up_shexp.weight", "ffn.shared_experts.w3.weight",
        EXPERT_WIDTH, WIDTH, FP8, MATRIX, EXPERT_INPUT, 12), .partner = RQ_W_SHARED_GATE},
    [RQ_W_SHARED_DOWN] = {ROLE("ffn_down_shexp.weight", "ffn.shared_experts.w2.weight",
        WIDTH, EXPERT_WIDTH, FP8, MATRIX, SHARED_HIDDEN, 19)},
    [RQ_W_EXPERT_GATE] = {ROLE("ffn_gate_exps.weight", "w1.weight",
        EXPERT_WIDTH, WIDTH, FP4, EXPERT, EXPERT_INPUT, 45), .partner = RQ_W_EXPERT_UP},
    [RQ_W_EXPERT_UP] = {ROLE("ffn_up_exps.weight", "w3.weight",
        EXPERT_WIDTH, WIDTH, FP4, EXPERT, EXPERT_INPUT, 35), .partner = RQ_W_EXPERT_GATE},
    [RQ_W_EXPERT_DOWN] = {ROLE("ffn_down_exps.weight", "w2.weight",
        WIDTH, EXPERT_WIDTH, FP4, EXPERT, HIDDEN, 61)},

    [RQ_W_EMBEDDING] = {ROLE("token_embd.weight", "embed.weight",
        VOCAB, WIDTH, BF16, EMBEDDING, NONE, 150)},
    [RQ_W_HEAD_MIX_FN] = {ROLE("output_hc_fn.weight", "hc_head_fn",
        STREAMS, STATE, F32, MIXER, NONE, 1)},
    [RQ_W_HEAD_MIX_BASE] = {VECTOR("output_hc_base.weight", "hc_head_base", STREAMS, F32)},
    [RQ_W_HEAD_MIX_SCALE] = {VECTOR("output_hc_scale.weight", "hc_head_scale", ONE, F32)},
    [RQ_W_HEAD_NORM] = {VECTOR("output_norm.weight", "norm.weight", WIDTH, BF16)},
    [RQ_W_HEAD] = {ROLE("output.weight", "head.weight", VOCAB, WIDTH, BF16, HEAD, HEAD_INPUT, 114)},

    [RQ_W_DRAFT_MIX_FN] = {ROLE("output_hc_fn.weight", "hc_head_fn",
        STREAMS, STATE, F32, MIXER, NONE, 0)},
    [RQ_W_DRAFT_MIX_BASE] = {VECTOR("output_hc_base.weight", "hc_head_base", STREAMS, F32)},
    [RQ_W_DRAFT_MIX_SCALE] = {VECTOR("output_hc_scale.weight", "hc_head_scale", ONE, F32)},
    [RQ_W_MTP_TOKEN_NORM] = {VECTOR("nextn.enorm.weight", "enorm.weight", WIDTH, F32)},
    [RQ_W_MTP_STATE_NORM] = {VECTOR("nextn.hnorm.weight", "hnorm.weight", WIDTH, F32)},
    [RQ_W_MTP_HEAD_NORM] = {VECTOR("nextn.shared_head_norm.weight", "norm.weight", WIDTH, F32)},
    /* In llama.cpp's files these two are one tensor, side by side. */
    [RQ_W_MTP_TOKEN] = {ROLE("nextn.eh_proj.weight", "e_proj.weight",
        WIDTH, WIDTH, FP8, MATRIX, NONE, 0)},
    [RQ_W_MTP_STATE] = {ROLE("", "h_proj.weight", WIDTH, WIDTH, FP8, MATRIX, NONE, 0)},
    [RQ_W_DSPARK_MAIN] = {ROLE("fc.weight", "main_proj.weight", WIDTH, TAPS, FP8, MATRIX, NONE, 0)},
    [RQ_W_DSPARK_MAIN_NORM] = {VECTOR("enc.output_norm.weight", "main_norm.weight", WIDTH, F32)},
    [RQ_W_DSPARK_HEAD_NORM] = {VECTOR("output_norm.weight", "norm.weight", WIDTH, F32)},
    [RQ_W_MARKOV_IN] = {ROLE("markov_w1.weight", "markov_head.markov_w1.weight",
        VOCAB, MARKOV, BF16, TABLE, NONE, 0)},
    [RQ_W_MARKOV_OUT] = {ROLE("markov_w2.weight", "markov_head.markov_w2.weight",
        VOCAB, MARKOV, BF16, MATRIX, NONE, 0)},
    [RQ_W_CONFIDENCE] = {VECTOR("conf_proj.weight", "confidence_head.proj.weight",
        WIDTH_AND_MARKOV, F32)},
};
// clang-format on
