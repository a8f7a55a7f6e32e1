/* What the parts of the schema compiler share: failing, counting work, and remembering. */
#ifndef RQ_TEXT_GRAMMAR_COMPILER_H
#define RQ_TEXT_GRAMMAR_COMPILER_H

#include "text/grammar/keywords.h"
#include "text/grammar/language.h"

/* Serves all the schemas of one grammar. Set the first three members, and zero the rest. After a
 * failure, `status` keeps it and every rule is RQ_NEVER. */
typedef struct {
    rq_grammar *grammar;
    const char *parameter_tag; /* the chat format's, for RQ_FORM_ARGUMENTS */
    rq_error *err;
    rq_status status;

    json_object *root;
    bool lenient;          /* what cannot be enforced is let pass */
    int levels;            /* how many more levels of values are restricted */
    int depth;             /* of the compiler's own recursion */
    size_t work, overtime; /* steps taken, and allowed beyond the limit */
    rq_memo rules;
    rq_memo patterns;    /* by text: a number in `languages`, plus one; -1 if it cannot be read */
    rq_buffer languages; /* rq_language pointers */
} rq_compiler;

enum {
    RQ_SCHEMA_MAX_MIB = 1,
    RQ_SCHEMA_MAX_DEPTH = 600,
    RQ_SCHEMA_MAX_WORK = 1 << 24, /* steps of some tens of nanoseconds */
};

void rq_compiler_free(rq_compiler *c);

rq_status rq_schema_too_large(rq_error *err);
/* Each of these returns whether to go on. */
bool rq_compiler_spend(rq_compiler *c, size_t steps);
bool rq_compiler_check(rq_compiler *c, json_object *schema);
/* Refuses the keyword, unless the compiler is lenient. */
bool rq_compiler_let_pass(rq_compiler *c, const char *keyword, const char *when);
/* Frees a buffer, and fails the compiler if that had failed. */
void rq_compiler_release(rq_compiler *c, rq_buffer *buffer);

/* Where the schema's `$ref` leads; NULL if it has none, or that is let pass. */
json_object *rq_compiler_target(rq_compiler *c, json_object *schema);
/* Whether a validator of this root's draft would ignore the keywords beside this `$ref`. */
bool rq_compiler_is_bare_reference(const rq_compiler *c, json_object *schema);
/* Lasts as long as the compiler. NULL if it cannot be enforced. */
const rq_language *rq_compiler_pattern(rq_compiler *c, rq_string pattern);

/* The last number of a key in `rules`. */
typedef enum {
    RQ_MEMO_SPACE,
    RQ_MEMO_CHARACTER,
    RQ_MEMO_VALUE,
    RQ_MEMO_TYPE,
    RQ_MEMO_STRING,
    RQ_MEMO_MEMBER,
} rq_memo_kind;

/* Keys are built of numbers and of addresses within the schemas. */
void rq_key_add(rq_buffer *key, int32_t number);
void rq_key_add_address(rq_buffer *key, const void *address);
/* Whether the rule for `key` is known. Either way *slot is for rq_compiler_remember(). Frees the
 * key. */
bool rq_compiler_recall(rq_place *rule, int32_t *slot, rq_compiler *c, rq_buffer *key);
/* Returns `rule`. */
rq_place rq_compiler_remember(rq_compiler *c, int32_t slot, rq_place rule);

#endif
