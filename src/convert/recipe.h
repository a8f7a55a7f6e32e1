/* Which type each tensor of a GGUF gets. */
#ifndef RQ_CONVERT_RECIPE_H
#define RQ_CONVERT_RECIPE_H

#include "model/load/layout.h"

/* In a rule: the narrowest GGUF type that holds the source's values exactly. */
#define RQ_EXACT RQ_TYPE_LIMIT

/* For Engram's tables: as small as the IQ4_NL of most published files. */
#define RQ_SMALL_TABLE_TYPE RQ_Q4_K

typedef struct {
    const char *pattern; /* a shell pattern for the tensor's whole GGUF name */
    rq_type type;
} rq_type_rule;

typedef struct {
    const char *name;
    const rq_type_rule *rules; /* the first that matches decides; the last matches all */
    int file_type;             /* the label that other tools show */
} rq_recipe;

/* In any letter case; NULL if there is none. */
const rq_recipe *rq_recipe_find(const char *name);

/* Whether a weight's type is a choice. Vectors and norms are always F32 and hash tables I32. */
bool rq_weight_is_matrix(const rq_weight *weight);
rq_type rq_rules_type(const rq_type_rule *rules, const rq_weight *weight);

#endif
