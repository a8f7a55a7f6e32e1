/* The working memory of the CPU back end. Only the index scores grow with the context. */
#include "backend/cpu/state.h"

static const float *take_floats(rq_arena *arena, const rq_tensor *tensor)
{
    float *values = rq_arena_take(arena, (size_t)tensor->rows * tensor->cols, sizeof(float));
    for (int row = 0; values && row < tensor->rows; row++)
        rq_tensor_row(values + (size_t)row * tensor->cols, tensor, row);
    return values;
}

static void take_roles(rq_role_floats *out, rq_arena *arena, const rq_network *network, int layer,
                       rq_weight_role first, rq_weight_role end)
{
    for (rq_weight_role role = first; role < end; role++)
        if (rq_roles[role].use == RQ_USE_FLOATS)
            out->of[role] = take_floats(arena, rq_network_weight(network, layer, role, 0));
}

static void take_layers(rq_cpu *cpu, rq_arena *arena)
{
    const rq_network *network = cpu->network;
    const int layers = rq_layers_and_stages(network);
    cpu->layout = rq_arena_take(arena, layers, sizeof(rq_layer_cache));
    cpu->sizes = rq_cache_layout(cpu->layout, network, cpu->options.exact);
    cpu->floats = rq_arena_take(arena, layers, sizeof *cpu->floats);
    rq_role_floats floats = {{NULL}};
    take_roles(&floats, arena, network, RQ_NO_LAYER, RQ_FIRST_MODEL_ROLE, RQ_W_COUNT);
    for (int i = 0; i < layers; i++) {
        take_roles(&floats, arena, network, i, RQ_FIRST_LAYER_ROLE, RQ_FIRST_MODEL_ROLE);
        if (cpu->floats)
            cpu->floats[i] = floats;
    }
}

static void take_drafter(rq_cpu *cpu, rq_arena *arena)
{
    const rq_draft_network *draft = &cpu->network->draft;
    const size_t values = (size_t)cpu->options.max_rows * cpu->shape.width;
    const int parts = draft->pairs_with_previous ? RQ_STREAMS + 1 : draft->tap_count;
    const size_t linked = draft->markov_rank ? RQ_DECODE_ROWS / draft->block_size : 0;
    cpu->drafter = (rq_cpu_drafter){
        .features = rq_arena_take(arena, parts * values, sizeof(float)),
        .markov_terms = rq_arena_take(arena, linked * cpu->shape.vocab, sizeof(float)),
    };
}

static void take_workers(rq_cpu *cpu, rq_arena *arena)
{
    const rq_shape *shape = &cpu->shape;
    const int values = RQ_MAX(RQ_MAX(RQ_STREAMS * shape->width, 2 * shape->vocab),
                              RQ_ATTENTION_HEADS * RQ_HEAD_DIM);
    const int rows = RQ_WINDOW_SLOTS + rq_most_rows(cpu->network, cpu->options.context).attended;
    cpu->workers = rq_arena_take(arena, cpu->team.threads, sizeof(rq_worker));
    for (int i = 0; i < cpu->team.threads; i++) {
        const rq_worker worker = {.values = rq_arena_take(arena, values, sizeof(float)),
                                  .rows = rq_arena_take(arena, rows, sizeof(uint8_t *))};
        if (cpu->workers)
            cpu->workers[i] = worker;
    }
}

/* The most that one row of the batch takes as the input of a product. */
static size_t packed_row_bytes(const rq_shape *shape)
{
    const size_t inputs[] = {
        rq_packed_bytes(RQ_STREAMS * shape->width),
        rq_packed_bytes(shape->width) * RQ_STREAMS,
        rq_packed_bytes(shape->q_rank),
        rq_packed_bytes(rq_engram_lookups(shape) * RQ_ENGRAM_DIM),
        rq_packed_bytes(shape->heads / shape->groups * RQ_HEAD_DIM) * shape->groups,
        rq_packed_bytes(shape->groups * shape->group_rank),
        rq_packed_bytes(shape->expert_width) * shape->experts_used,
    };
    size_t most = 0;
    for (size_t i = 0; i < RQ_COUNT(inputs); i++)
        most = RQ_MAX(most, inputs[i]);
    return most;
}

static void take_group_rows(rq_cpu *cpu, rq_arena *arena)
{
    const int rows = cpu->options.max_rows;
    const int groups = cpu->shape.groups;
    cpu->group_rows = rq_arena_take(arena, (size_t)groups * rows, sizeof(int32_t));
    for (int group = 0; cpu->group_rows && group < groups; group++)
        for (int row = 0; row < rows; row++)
            cpu->group_rows[group * rows + row] = row * groups + group;
}

void rq_cpu_take_scratch(rq_cpu *cpu)
{
    rq_arena *arena = &cpu->scratch;
    const rq_shape *shape = &cpu->shape;
    const size_t rows = cpu->options.max_rows;
    const size_t slots = rows * shape->experts_used;

    take_layers(cpu, arena);
    take_drafter(cpu, arena);
    take_workers(cpu, arena);
    take_group_rows(cpu, arena);
    rq_team_take(&cpu->team, arena, rows * packed_row_bytes(shape));
    for (int i = 0; i < RQ_ACT_COUNT; i++)
        cpu->activations[i] =
            rq_arena_take(arena, rows * rq_widest_activation(cpu->network, i), sizeof(float));
    cpu->places = rq_arena_take(arena, rows, sizeof(rq_cpu_place));
    cpu->fresh_rows = rq_arena_take(arena, rows, RQ_MAX_ROW_BYTES);

    cpu->index_queries =
        rq_arena_take(arena, (size_t)RQ_SCORED_ROWS * shape->index_heads, sizeof(rq_index_query));
    cpu->score_stride =
        RQ_ROUND_UP(rq_most_rows(cpu->network, cpu->options.context).scored, RQ_INDEX_PAGE_ROWS);
    cpu->scores = rq_arena_take(arena, RQ_SCORED_ROWS * cpu->score_stride, sizeof(float));

    cpu->zeros = rq_arena_take(arena, rows, sizeof(int32_t));
    rq_expert_scratch_take(&cpu->expert_scratch, arena, slots, shape->expert_width);

    cpu->head_input = rq_arena_take(arena, (size_t)RQ_MAX_LOGIT_ROWS * shape->width, sizeof(float));
    cpu->logits = rq_arena_take(arena, (size_t)RQ_MAX_LOGIT_ROWS * shape->vocab, sizeof(float));
}
