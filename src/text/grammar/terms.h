/* Demands on one value, and what follows from several together. */
#ifndef RQ_TEXT_GRAMMAR_TERMS_H
#define RQ_TEXT_GRAMMAR_TERMS_H

#include "text/grammar/compiler.h"

typedef enum {
    RQ_FITS,       /* `schema`. In a case: its own keywords, as the rest have become terms */
    RQ_BREAKS,     /* the keyword `name` of `schema` */
    RQ_HAS,        /* the property `name`, with a value that fails `schema` if there is one */
    RQ_LACKS,      /* the property `name` */
    RQ_ITEM_FAILS, /* it has an item `index`, which fails `schema` */
    /* The rest leave a choice. They are settled in this order, so that a schema which must fail is
     * met when the most is known. */
    RQ_ANY_OF,    /* the list `schema` */
    RQ_ONE_OF,    /* the list `schema` */
    RQ_TWO_OF,    /* the list `schema`, at least */
    RQ_IF,        /* the condition of `schema` is kept to */
    RQ_IF_BROKEN, /* or is not */
    RQ_DEPENDS,   /* if it has `name`, it has the names listed in `schema`, or fits it */
    RQ_ALL_FAIL,  /* of the list `schema`, but for item `index` */
    RQ_FAILS,     /* `schema` */
} rq_term_kind;

typedef struct {
    rq_term_kind kind;
    json_object *schema;
    const char *name;
    ptrdiff_t index;
    size_t cause; /* the number of the term that brought it, plus one */
    bool settled;
} rq_term;

typedef rq_buffer rq_terms;

#define RQ_EACH_TERM(term, terms)                                                                  \
    for (const rq_term *(term) = (const rq_term *)(terms)->data;                                   \
         (terms)->size && (const char *)(term) < (terms)->data + (terms)->size; (term)++)

static inline size_t rq_terms_count(const rq_terms *terms)
{
    return terms->size / sizeof(rq_term);
}

static inline rq_term *rq_terms_at(const rq_terms *terms, size_t number)
{
    return (rq_term *)terms->data + number;
}

void rq_terms_push(rq_terms *terms, rq_term term);
/* Adds an RQ_FITS or RQ_FAILS term in its plainest form, unless it asks nothing new. */
void rq_terms_ask(rq_terms *terms, rq_compiler *c, rq_term_kind kind, json_object *schema);

typedef struct {
    const rq_terms *asked;
    rq_terms terms;
    unsigned types;
    json_object *lister; /* if the value must be a constant: a schema that lists those */
} rq_case;

/* Whether anything restricts its values beyond their type. */
bool rq_case_is_restricted(const rq_case *k);
/* Whether a schema that it fits has this keyword. */
bool rq_case_mentions(const rq_case *k, const char *keyword);
rq_limits rq_case_limits(const rq_case *k, const char *min_keyword, const char *max_keyword);

/* For objects. */

/* The properties that it names, in order, as the keys of a new object. A required one's value is
 * not NULL. Fails the compiler if memory runs out. */
json_object *rq_case_names(rq_compiler *c, const rq_case *k);
/* Whether properties that it does not name are written: not if it lists some and says nothing of
 * the others. */
bool rq_case_is_open(const rq_case *k);
/* False if it is plain that it never writes this property. `names` are its own, or NULL to ask
 * about those that it does not name. */
bool rq_case_may_write(const rq_case *k, json_object *names, const char *name);
/* Adds what is asked of a property's value. Returns false if the property is plainly barred. */
bool rq_case_property(rq_terms *out, rq_compiler *c, const rq_case *k, const char *name);

#endif
