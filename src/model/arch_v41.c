/* What makes a model DeepSeek-V4.1, as its differences from V4 (arch_v4.c).
 *
 * Its compressed rows are finer, one for every token or pair, and yet its KV cache is smaller,
 * because layers share them. Every layer still has its own window. Beyond that there are:
 *
 *     KV sources        make compressed rows and their index rows. The layers up to the next source
 *                       read those
 *     index sources     select among them for each token, and the layers up to the next source use
 *                       that selection. Every KV source is one
 *     candidate source  the last KV source also picks blocks of rows, and the index sources after
 *                       it score only those, so that their work stops growing with the context
 *
 * A few layers start with *Engram*: the last 2, 3 and 4 tokens are hashed to rows of a table far
 * larger than memory, and what is made of those rows is added to the streams.
 */
#include "model/arch_v41.h"

#include <inttypes.h>

#include "model/arch_v4.h"
#include "model/engram/hash.h"

static int last_source(const bool *sources, int layer)
{
    while (layer != RQ_NO_LAYER && !sources[layer])
        layer--;
    return layer;
}

static void check_sources(rq_problems *problems, const rq_config *config, int layer)
{
    const rq_v41_config *v41 = &config->v41;
    const int ratio = config->ratios[layer], source = last_source(v41->kv_sources, layer);
    if (ratio > 2)
        rq_problems_add(problems, "ratio", "layer %d has the compression ratio %d, not 0, 1 or 2",
                        layer, ratio);
    if (v41->kv_sources[layer] && !v41->index_sources[layer])
        rq_problems_add(problems, "unindexed", "layer %d is a KV source but not an index source",
                        layer);
    if (!ratio && (v41->kv_sources[layer] || v41->index_sources[layer]))
        rq_problems_add(problems, "empty", "layer %d is a source but has the compression ratio 0",
                        layer);
    if (ratio && (source == RQ_NO_LAYER || config->ratios[source] != ratio))
        rq_problems_add(problems, "source",
                        "layer %d has no KV source of its compression ratio, %d", layer, ratio);
}

static void check_candidates(rq_problems *problems, const rq_config *config)
{
    const rq_v41_config *v41 = &config->v41;
    if (v41->candidate_source != last_source(v41->kv_sources, config->layers - 1))
        rq_problems_add(problems, "candidates",
                        "the candidate source, layer %d, is not the last KV source",
                        v41->candidate_source);
    const int fewest = (v41->candidate_blocks - 1) * RQ_CANDIDATE_ROWS + 1;
    if (fewest < config->shape.top_k)
        rq_problems_add(problems, "blocks",
                        "%d candidate blocks may hold only %d rows, and index_topk is %d",
                        v41->candidate_blocks, fewest, config->shape.top_k);
}

static void check_table(rq_problems *problems, const rq_config *config, int layer)
{
    const rq_engram_plan plan = rq_plan_engram(config, layer);
    int64_t rows = 0;
    for (int i = 0; i < rq_engram_lookups(&config->shape); i++)
        rows += plan.part_rows[i];
    if (rows != plan.rows)
        rq_problems_add(problems, "table",
                        "layer %d's Engram table is said to have %d rows, but its hashes need "
                        "%" PRId64,
                        layer, plan.rows, rows);
}

void rq_v41_check_plan(rq_problems *problems, const rq_config *config)
{
    for (int layer = 0; layer < config->layers; layer++) {
        check_sources(problems, config, layer);
        if (config->v41.engram_rows[layer])
            check_table(problems, config, layer);
    }
    if (config->v41.candidate_source != RQ_NO_LAYER)
        check_candidates(problems, config);
    if (config->v41.padding_token >= config->shape.vocab)
        rq_problems_add(problems, "padding", "engram_pad_token_id is outside the vocabulary");
    if (config->shape.experts_used == 1) /* DeepSeek's code then weights it by another rule */
        rq_problems_add(problems, "used", "num_experts_per_tok is 1, not 2 or more");
}

static void share_rows(rq_layer_plan *plan, const rq_config *config)
{
    const rq_v41_config *v41 = &config->v41;
    const int layer = plan->layer;
    plan->cache_from = last_source(v41->kv_sources, layer);
    plan->selection_from = last_source(v41->index_sources, layer);
    plan->top_k = config->shape.top_k;
    plan->projects_index_rows = rq_compresses(plan);
    if (rq_selects(plan) && plan->cache_from == v41->candidate_source) {
        plan->candidate_blocks = v41->candidate_blocks;
        plan->picks_candidates = layer == v41->candidate_source;
    }
}

rq_layer_plan rq_v41_plan_layer(const rq_config *config, int index, int layer)
{
    /* The rotary positions and the experts are V4's. */
    rq_layer_plan plan = rq_v4_plan_layer(config, index, layer);
    plan.normalises_queries = plan.hadamard = plan.offsets_gates = false;
    plan.rows = RQ_ROW_FP8;
    plan.compressed_rows = RQ_ROW_FP4;
    plan.blends_early = true;
    plan.experts = config->shape.experts; /* a drafter's stages have fewer */
    plan.experts_used = config->shape.experts_used;
    if (plan.ratio)
        share_rows(&plan, config);
    if (plan.ratio == 1) /* a group of one token is never open */
        plan.open_slots = 0;
    if (config->v41.engram_rows[index])
        plan.engram = rq_plan_engram(config, index);
    return plan;
}

/* Its settings name the layers whose input it reads, where V4's name those whose output it does. */
rq_draft_network rq_v41_plan_dspark(const rq_draft_network *stated, int markov_rank)
{
    rq_draft_network draft = rq_v4_plan_dspark(stated, markov_rank);
    for (int i = 0; i < draft.tap_count; i++)
        draft.taps[i]--;
    return draft;
}
