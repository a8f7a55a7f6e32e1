#include "model/load/bind.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "format/blocks.h"
#include "model/load/problems.h"

/* From early forks of llama.cpp. */
static const rq_alias gguf_aliases[] = {
    {".attn_kv_latent", ".attn_kv"},
    {".attn_compress_", ".attn_compressor_"},
    {".indexer.compress_", ".indexer_compressor_"},
    {"^hc_head_", "^output_hc_"},
};

/* From transformers, in both of its ways of saving. Later lines see what earlier ones made. */
static const rq_alias official_aliases[] = {
    {"^model.", "^"},
    {"^embed_tokens.", "^embed."},
    {"^lm_head.", "^head."},
    {"hc_head.hc_", "hc_head_"},
    {".input_layernorm.", ".attn_norm."},
    {".post_attention_layernorm.", ".ffn_norm."},
    {".attn_hc.", ".hc_attn_"},
    {".ffn_hc.", ".hc_ffn_"},
    {".self_attn.", ".attn."},
    {".mlp.", ".ffn."},
    {".weight_scale_inv", ".scale"},
    {".e_score_correction_bias", ".bias"},
    {".attn.norm.", ".attn.kv_norm."},
    {".attn.sinks", ".attn.attn_sink"},
    {".q_a_proj.", ".wq_a."},
    {".q_a_norm.", ".q_norm."},
    {".q_b_proj.", ".wq_b."},
    {".kv_proj.", ".wkv."},
    {".o_a_proj.", ".wo_a."},
    {".o_b_proj.", ".wo_b."},
    {".compressor.indexer.wq_b.", ".indexer.wq_b."},
    {".compressor.indexer.scorer.", ".indexer."},
    {".compressor.indexer.", ".indexer.compressor."},
    {".compressor.gate_proj.", ".compressor.wgate."},
    {".compressor.position_bias", ".compressor.ape"},
    {".compressor.kv_norm.", ".compressor.norm."},
    {".gate_proj.", ".w1."},
    {".up_proj.", ".w3."},
    {".down_proj.", ".w2."},
    {".markov_head.embed.", ".markov_head.markov_w1."}, /* these two are V4.1's own */
    {".markov_head.head.", ".markov_head.markov_w2."},
    {"_proj_scale_inv", "_proj.scale"}, /* of fused experts */
};

rq_status rq_standardise_names(rq_catalog *catalog, rq_naming naming, const char *path,
                               rq_error *err)
{
    if (naming == RQ_NAMING_GGUF)
        return rq_catalog_finish(catalog, gguf_aliases, RQ_COUNT(gguf_aliases), path, err);
    return rq_catalog_finish(catalog, official_aliases, RQ_COUNT(official_aliases), path, err);
}

typedef struct {
    const rq_catalog *catalog;
    rq_problems problems;
} binder;

/* A single matrix may be recorded as a stack of its groups of rows. */
static bool check_shape(binder *b, const rq_record *record, int count, int rows, int cols)
{
    const uint64_t *dims = record->dims;
    const bool as_stack = dims[1] == (uint64_t)rows && dims[2] == (uint64_t)count;
    const bool as_groups = count == 1 && dims[1] * dims[2] == (uint64_t)rows;
    if (dims[0] == (uint64_t)cols && dims[3] == 1 && (as_stack || as_groups))
        return true;
    rq_problems_add(&b->problems, "shape",
                    "tensor %s has the shape [%" PRIu64 ", %" PRIu64 ", %" PRIu64
                    "], not [%d, %d, %d]",
                    record->name, dims[2] * dims[3], dims[1], dims[0], count, rows, cols);
    return false;
}

static bool refuse_type(binder *b, const rq_record *record)
{
    rq_problems_add(&b->problems, record->type_name, "tensor %s has the unsupported type %s",
                    record->name, record->type_name);
    return false;
}

static bool refuse_missing(binder *b, const char *name)
{
    const char *last = name; /* what follows the layer's or the expert's number names the role */
    for (const char *at = strchr(name, '.'); at; at = strchr(at + 1, '.'))
        if (at[1] >= '0' && at[1] <= '9')
            last = at + 1 + strspn(at + 1, "0123456789");
    rq_problems_add(&b->problems, last, "tensor %s is missing", name);
    return false;
}

static int stem_length(const char *name)
{
    const char *dot = strrchr(name, '.');
    const bool suffixed = dot && (strcmp(dot, ".weight") == 0 || strcmp(dot, ".bias") == 0);
    return (int)(suffixed ? (size_t)(dot - name) : strlen(name));
}

static bool bind_scales(binder *b, rq_tensor *tensor, const char *weight_name, int count)
{
    char name[RQ_MAX_NAME];
    snprintf(name, sizeof name, "%.*s.scale", stem_length(weight_name), weight_name);
    const rq_record *record = rq_catalog_find(b->catalog, "%s", name);
    if (!record && rq_catalog_find(b->catalog, "%s_scale_2", weight_name)) {
        rq_problems_add(&b->problems, "NVFP4", "tensor %s is in NVIDIA's NVFP4", weight_name);
        return false;
    }
    if (!record)
        return refuse_missing(b, name);
    if (record->type != RQ_RECORD_BYTES && record->type != RQ_F32)
        return refuse_type(b, record);
    tensor->scales = record->data;
    tensor->float_scales = record->type == RQ_F32;
    if (tensor->type == RQ_FP4)
        return check_shape(b, record, count, tensor->rows, tensor->cols / RQ_FP4_BLOCK);
    const int rows =
        tensor->row_scales ? tensor->rows : RQ_CEIL_DIV(tensor->rows, rq_fp8_tile(tensor));
    return check_shape(b, record, count, rows, RQ_CEIL_DIV(tensor->cols, rq_fp8_tile(tensor)));
}

/* `tensor` has the size of one matrix, and `record` should hold `count` of them. */
static bool bind_record(binder *b, rq_tensor *tensor, const rq_record *record, int count,
                        bool integers)
{
    const bool packed = record->type == RQ_RECORD_BYTES;
    if (record->type == RQ_RECORD_UNKNOWN || (packed && tensor->cols % RQ_FP4_BLOCK) ||
        integers != (record->type == RQ_I32 || record->type == RQ_I64))
        return refuse_type(b, record);
    if (!check_shape(b, record, count, tensor->rows, packed ? tensor->cols / 2 : tensor->cols))
        return false;
    tensor->type = packed ? RQ_FP4 : (rq_type)record->type;
    tensor->data = record->data;
    return (!packed && record->type != RQ_FP8) || bind_scales(b, tensor, record->name, count);
}

static bool holds_integers(const rq_weight *weight)
{
    return rq_roles[weight->role].official_type == RQ_I64;
}

/* Each matrix of the record is `parts` roles' rows, one after another; the weight's is `part`. */
static void bind_stack(binder *b, const rq_weight *weight, const rq_record *record, int part,
                       int parts)
{
    const int rows = weight->tensor->rows;
    rq_tensor stack = *weight->tensor;
    stack.rows *= parts;
    if (!bind_record(b, &stack, record, weight->count, holds_integers(weight)))
        return;
    for (int i = 0; i < weight->count; i++)
        *rq_weight_matrix(weight, i) = rq_tensor_rows(&stack, (i * parts + part) * rows, rows);
}

static void bind_gguf(binder *b, const rq_weight *weight)
{
    const rq_record *record = rq_catalog_find(b->catalog, "%s", weight->name);
    if (!record) /* early forks leave off some suffixes */
        record = rq_catalog_find(b->catalog, "%.*s", stem_length(weight->name), weight->name);
    if (record)
        bind_stack(b, weight, record, 0, 1);
    else
        refuse_missing(b, weight->name);
}

/* transformers may keep a layer's experts in two stacks, with gate and up in one. */
static bool bind_fused_experts(binder *b, const rq_weight *weight)
{
    const bool down = weight->role == RQ_W_EXPERT_DOWN;
    const rq_record *record = rq_catalog_find(b->catalog, "%sffn.experts.%s_proj",
                                              weight->official_prefix, down ? "down" : "gate_up");
    if (record)
        bind_stack(b, weight, record, weight->role == RQ_W_EXPERT_UP, down ? 1 : 2);
    return record != NULL;
}

static void bind_official(binder *b, const rq_weight *weight)
{
    if (rq_is_routed(weight->role) && bind_fused_experts(b, weight))
        return;
    const rq_tensor *first = weight->tensor;
    for (int i = 0; i < weight->count; i++) {
        char name[RQ_MAX_NAME];
        rq_weight_official_name(name, weight, i);
        const rq_record *record = rq_catalog_find(b->catalog, "%s", name);
        rq_tensor *matrix = rq_weight_matrix(weight, i);
        if (!record)
            refuse_missing(b, name);
        else if (bind_record(b, matrix, record, 1, holds_integers(weight)) && first->data &&
                 (matrix->type != first->type || matrix->float_scales != first->float_scales))
            rq_problems_add(&b->problems, "mixed",
                            "tensor %s is stored differently from the layer's first expert", name);
    }
}

static rq_status check_routes(const rq_weight *weight, int experts, const char *path, rq_error *err)
{
    for (int token = 0; token < weight->tensor->rows; token++) {
        for (int pick = 0; pick < weight->tensor->cols; pick++) {
            const int64_t expert = rq_tensor_integer(weight->tensor, token, pick);
            if (expert < 0 || expert >= experts)
                return rq_fail(err, RQ_ERR_FORMAT,
                               "%s is damaged: layer %d's tid2eid sends token %d to expert %" PRId64
                               ", which is out of range for %d experts; download it again",
                               path, weight->layer, token, expert, experts);
        }
    }
    return RQ_OK;
}

/* Download managers make a file at its full size first, and what has not come yet reads as zeros.
 */
static rq_status check_not_blank(const rq_weight *weight, const char *path, rq_error *err)
{
    const uint8_t *bytes = weight->tensor->data;
    if (bytes[0] || memcmp(bytes, bytes + 1, rq_tensor_bytes(weight->tensor) - 1) != 0)
        return RQ_OK;
    return rq_fail(
        err, RQ_ERR_FORMAT,
        "%s is unfinished or damaged: tensor %s is all zeros; finish or repeat the download", path,
        weight->name);
}

static bool is_norm(const rq_weight *weight)
{
    return (strstr(weight->name, "norm.") || weight->role == RQ_W_ENGRAM_STREAM_NORM) &&
           !weight->tensor->scales;
}

size_t rq_count_tables(const rq_catalog *catalog)
{
    const rq_role_info *role = &rq_roles[RQ_W_ENGRAM_TABLE];
    size_t count = 0;
    for (size_t i = 0; i < rq_catalog_count(catalog); i++) {
        const char *name = rq_catalog_record(catalog, i)->name;
        count += strstr(name, role->gguf) || strstr(name, role->official) ||
                 strcmp(name, RQ_GGUF_JOINED_TABLES) == 0;
    }
    return count;
}

static bool is_table(const rq_weight *weight)
{
    return rq_roles[weight->role].use == RQ_USE_ON_DISK;
}

static void bind_joined_tables(binder *b, const rq_weight *first, const rq_weight *end,
                               const rq_record *record)
{
    rq_tensor all = {.cols = RQ_ENGRAM_DIM};
    for (const rq_weight *w = first; w < end; w++)
        all.rows += w->tensor->rows;
    if (!bind_record(b, &all, record, 1, false))
        return;
    for (int row = 0; first < end; row += first++->tensor->rows)
        *first->tensor = rq_tensor_rows(&all, row, first->tensor->rows);
}

static void bind_own_table(binder *b, const rq_weight *weight)
{
    char name[RQ_MAX_NAME];
    const rq_catalog_file *file = rq_catalog_file_at(b->catalog, 0);
    if (file && rq_is_gguf(file->mapping))
        snprintf(name, sizeof name, "blk.%d.%s", weight->layer, rq_roles[weight->role].gguf);
    else
        rq_weight_official_name(name, weight, 0);
    const rq_record *record = rq_catalog_find(b->catalog, "%s", name);
    if (record)
        bind_record(b, weight->tensor, record, 1, false);
    else
        refuse_missing(b, name);
}

rq_status rq_bind_tables(const rq_weights *weights, const rq_catalog *catalog, const char *path,
                         rq_error *err)
{
    binder b = {.catalog = catalog};
    const rq_weight *end = weights->items + weights->count, *first = end;
    while (first > weights->items && is_table(first - 1))
        first--;
    const rq_record *joined = rq_catalog_find(catalog, RQ_GGUF_JOINED_TABLES);
    if (joined && first < end)
        bind_joined_tables(&b, first, end, joined);
    for (; !joined && first < end; first++)
        bind_own_table(&b, first);
    return rq_problems_report(&b.problems, path, err);
}

static void drop_absent_options(rq_weights *weights, const rq_catalog *catalog, rq_naming naming)
{
    int kept = 0;
    for (const rq_weight *w = weights->items; w < weights->items + weights->count; w++) {
        char official[RQ_MAX_NAME];
        rq_weight_official_name(official, w, 0);
        if (w->role == RQ_W_ROUTER_IMAGE_BIAS &&
            !rq_catalog_find(catalog, "%s", naming == RQ_NAMING_GGUF ? w->name : official))
            *w->tensor = (rq_tensor){0};
        else
            weights->items[kept++] = *w;
    }
    weights->count = kept;
}

rq_status rq_bind_weights(rq_weights *weights, const rq_shape *shape, const rq_catalog *catalog,
                          rq_naming naming, const char *path, rq_error *err)
{
    binder b = {.catalog = catalog};
    drop_absent_options(weights, catalog, naming);
    for (int i = 0; i < weights->count; i++)
        if (!is_table(&weights->items[i]))
            (naming == RQ_NAMING_GGUF ? bind_gguf : bind_official)(&b, &weights->items[i]);
    RQ_TRY(rq_problems_report(&b.problems, path, err));
    if (catalog->headers_only)
        return RQ_OK;
    for (const rq_weight *w = weights->items; w < weights->items + weights->count; w++) {
        if (holds_integers(w))
            RQ_TRY(check_routes(w, shape->experts, path, err));
        if (is_norm(w))
            RQ_TRY(check_not_blank(w, path, err));
    }
    return RQ_OK;
}
