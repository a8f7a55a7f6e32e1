/* The token sequences that the cache knows, as a tree with one page at each node.
 *
 * A node never changes its tokens, and only a full one has children. A node that has a tail is a
 * *snapshot*: with the pages from the root down, it resumes a sequence at the node's end. */
#ifndef RQ_ENGINE_CACHE_TREE_H
#define RQ_ENGINE_CACHE_TREE_H

#include <sys/queue.h>

#include "backend/backend.h"

typedef struct rq_prefix rq_prefix;

typedef enum { RQ_NOT_IN_MEMORY, RQ_ON_DEVICE, RQ_IN_RAM, RQ_TIER_COUNT } rq_tier;

/* Where a page or a tail is: in at most one kind of memory, and perhaps on disk too. */
typedef struct rq_piece {
    rq_prefix *owner;
    rq_cache_part part;
    rq_tier tier;
    int slot;
    bool on_disk;
    TAILQ_ENTRY(rq_piece) in_line; /* to leave its tier, unless it is a page in use */
} rq_piece;

struct rq_prefix {
    rq_prefix *parent; /* NULL for the root, which has no tokens */
    LIST_HEAD(, rq_prefix) children;
    LIST_ENTRY(rq_prefix) sibling;
    uint64_t salt; /* that of the requests that may use it */
    int start, count;
    int32_t tokens[RQ_PAGE_TOKENS];

    rq_piece page, tail;
    int users;          /* running sequences that read this page */
    int archived_below; /* archived snapshots, here and below: while any, the page is filed */
    uint64_t id;        /* names its files */

    /* For a snapshot. */
    bool is_snapshot;
    LIST_ENTRY(rq_prefix) in_snapshots;
    int lowest;     /* the tail's spare slots let it resume from here to the end */
    int since_stop; /* as in rq_save_point */
    bool ends_prompt;
    rq_prefix *fallback; /* the snapshot that would serve in its absence, or NULL */
    uint64_t used_at;    /* by the tree's clock */
    int uses;
    bool archived; /* it is on disk, or on its way there */
    bool declined; /* the disk had no room for it */
};

typedef struct {
    rq_prefix root;
    LIST_HEAD(, rq_prefix) snapshots;
    uint64_t clock; /* counts the sequences begun */
} rq_prefix_tree;

typedef struct {
    rq_prefix *snapshot; /* NULL if none serves */
    int length;          /* where it resumes */
    int common;          /* how many tokens agree with anything in the tree */
} rq_match;

/* A snapshot used this often is taken to open many conversations. */
enum { RQ_SHARED_USES = 2 };

static inline int rq_prefix_end(const rq_prefix *node)
{
    return node->start + node->count;
}

/* How many tokens two sequences share at their start, of the first `limit`. */
int rq_common_length(const int32_t *a, const int32_t *b, int limit);

/* The snapshot that resumes furthest within the first `limit` of `tokens`. */
rq_match rq_tree_find(const rq_prefix_tree *tree, uint64_t salt, const int32_t *tokens, int limit);

/* A node whose pieces are nowhere yet; NULL if memory ran out. */
rq_prefix *rq_tree_add(rq_prefix *parent, uint64_t salt, const int32_t *tokens, int count);
/* Frees a node that has no children and is no snapshot. */
void rq_tree_remove(rq_prefix *node);

void rq_tree_mark(rq_prefix_tree *tree, rq_prefix *node, int lowest, rq_prefix *fallback);
void rq_tree_unmark(rq_prefix_tree *tree, rq_prefix *node);

/* The tokens that would have to be computed again if only `fallback` were left. */
int rq_tree_gain(const rq_prefix *snapshot, const rq_prefix *fallback);
/* That gain, weighed by how likely the snapshot is to be wanted. */
double rq_tree_worth(const rq_prefix_tree *tree, const rq_prefix *snapshot,
                     const rq_prefix *fallback);

#endif
