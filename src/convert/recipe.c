#include "convert/recipe.h"

#include <fnmatch.h>
#include <strings.h>

/* Values of general.file_type. */
enum { FILE_Q2_K = 10, FILE_IQ2_XXS = 19, FILE_MXFP4_MOE = 38 };

/* The types of antirez/ds4's files, outside the routed experts. */
#define DS4_DENSE_RULES                                                                            \
    {"*compressor*", RQ_F16}, {"*.indexer.*", RQ_F16}, {"*.attn_*", RQ_Q8_0},                      \
        {"*_shexp.*", RQ_Q8_0}, {"*.nextn.*", RQ_Q8_0}, {"fc.*", RQ_Q8_0},                         \
        {"mtp.*_proj.*", RQ_Q8_0}, {"output.weight", RQ_Q8_0}, {"*", RQ_F16},

static const rq_type_rule lossless[] = {{"*", RQ_EXACT}};

static const rq_type_rule mxfp4[] = {
    {RQ_GGUF_JOINED_TABLES, RQ_Q8_0}, {"*_exps.*", RQ_MXFP4}, DS4_DENSE_RULES};

static const rq_type_rule q2[] = {{RQ_GGUF_JOINED_TABLES, RQ_SMALL_TABLE_TYPE},
                                  {"*_down_exps.*", RQ_Q2_K},
                                  {"*_exps.*", RQ_IQ2_XXS},
                                  DS4_DENSE_RULES};

/* The types of robertelee78/hf2q's file of this name. */
static const rq_type_rule agentic_q2[] = {
    {RQ_GGUF_JOINED_TABLES, RQ_SMALL_TABLE_TYPE},
    {"*.ffn_gate_inp.*", RQ_F32},
    {"*.ffn_down_*", RQ_Q3_K},
    {"*.ffn_*", RQ_Q2_K},
    {"*", RQ_Q8_0},
};

static const rq_recipe recipes[] = {
    {"lossless", lossless, FILE_MXFP4_MOE},
    {"mxfp4", mxfp4, FILE_MXFP4_MOE},
    {"q2", q2, FILE_IQ2_XXS},
    {"agentic-q2", agentic_q2, FILE_Q2_K},
};

const rq_recipe *rq_recipe_find(const char *name)
{
    for (size_t i = 0; i < RQ_COUNT(recipes); i++)
        if (strcasecmp(recipes[i].name, name) == 0)
            return &recipes[i];
    return NULL;
}

bool rq_weight_is_matrix(const rq_weight *weight)
{
    const rq_role_info *role = &rq_roles[weight->role];
    const bool norms = role->use == RQ_USE_FLOATS && role->rows == RQ_DIM_STREAMS;
    return role->rows != RQ_DIM_ONE && !norms && role->official_type != RQ_I64;
}

rq_type rq_rules_type(const rq_type_rule *rules, const rq_weight *weight)
{
    if (!rq_weight_is_matrix(weight))
        return rq_roles[weight->role].official_type == RQ_I64 ? RQ_I32 : RQ_F32;
    while (fnmatch(rules->pattern, weight->name, 0) != 0)
        rules++;
    return rules->type;
}
