#include "engine/cache/tree.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum { SHARED_WEIGHT = 16 };

int rq_common_length(const int32_t *a, const int32_t *b, int limit)
{
    if (limit <= 0 || memcmp(a, b, limit * sizeof *a) == 0)
        return RQ_MAX(limit, 0);
    int length = 0;
    while (a[length] == b[length])
        length++;
    return length;
}

static int agreement(const rq_prefix *node, const int32_t *tokens, int limit)
{
    const int compared = RQ_MIN(node->count, limit - node->start);
    return node->start + rq_common_length(node->tokens, tokens + node->start, compared);
}

/* `common` tokens agree on the way to `node`. On a tie, the shorter snapshot is the closer. */
static void consider(rq_match *best, rq_prefix *node, int common)
{
    best->common = RQ_MAX(best->common, common);
    if (!node->is_snapshot || common < RQ_MAX(node->lowest, 1) || common < best->length)
        return;
    if (common > best->length || rq_prefix_end(node) < rq_prefix_end(best->snapshot)) {
        best->snapshot = node;
        best->length = common;
    }
}

/* The next node of a walk in depth, past all that is below `node`. */
static rq_prefix *skip_subtree(rq_prefix *node)
{
    while (node->parent && !LIST_NEXT(node, sibling))
        node = node->parent;
    return node->parent ? LIST_NEXT(node, sibling) : NULL;
}

/* Siblings may hold the same tokens, computed by different sequences, so all are tried. */
rq_match rq_tree_find(const rq_prefix_tree *tree, uint64_t salt, const int32_t *tokens, int limit)
{
    rq_match best = {0};
    for (rq_prefix *node = LIST_FIRST(&tree->root.children); node;) {
        if (node->salt != salt) {
            node = skip_subtree(node);
            continue;
        }
        const int common = agreement(node, tokens, limit);
        const int missing = rq_prefix_end(node) - common;
        consider(&best, node, common);
        if (!missing && !LIST_EMPTY(&node->children)) {
            node = LIST_FIRST(&node->children);
            continue;
        }
        /* A tail just past this page may reach back into it. */
        rq_prefix *child;
        if (missing < RQ_SPARE_SLOTS)
            LIST_FOREACH (child, &node->children, sibling)
                consider(&best, child, common);
        node = skip_subtree(node);
    }
    return best;
}

rq_prefix *rq_tree_add(rq_prefix *parent, uint64_t salt, const int32_t *tokens, int count)
{
    rq_prefix *node = calloc(1, sizeof *node);
    if (!node)
        return NULL;
    node->parent = parent;
    node->salt = salt;
    node->start = rq_prefix_end(parent);
    node->count = count;
    memcpy(node->tokens, tokens, count * sizeof *tokens);
    node->page = (rq_piece){.owner = node, .part = RQ_PAGES};
    node->tail = (rq_piece){.owner = node, .part = RQ_TAILS};
    LIST_INSERT_HEAD(&parent->children, node, sibling);
    return node;
}

void rq_tree_remove(rq_prefix *node)
{
    assert(LIST_EMPTY(&node->children) && !node->is_snapshot && !node->users);
    LIST_REMOVE(node, sibling);
    free(node);
}

void rq_tree_mark(rq_prefix_tree *tree, rq_prefix *node, int lowest, rq_prefix *fallback)
{
    node->is_snapshot = true;
    node->lowest = lowest;
    node->fallback = fallback;
    node->used_at = tree->clock;
    node->uses = 0;
    node->since_stop = 0;
    node->ends_prompt = false;
    node->declined = false;
    LIST_INSERT_HEAD(&tree->snapshots, node, in_snapshots);
}

void rq_tree_unmark(rq_prefix_tree *tree, rq_prefix *node)
{
    node->is_snapshot = false;
    LIST_REMOVE(node, in_snapshots);
    rq_prefix *other;
    LIST_FOREACH (other, &tree->snapshots, in_snapshots)
        if (other->fallback == node)
            other->fallback = node->fallback;
}

int rq_tree_gain(const rq_prefix *snapshot, const rq_prefix *fallback)
{
    const int gain = rq_prefix_end(snapshot) - (fallback ? rq_prefix_end(fallback) : 0);
    return RQ_MAX(gain, 1);
}

/* Dropping the least worthy thins a long conversation's snapshots in proportion to their age. */
double rq_tree_worth(const rq_prefix_tree *tree, const rq_prefix *snapshot,
                     const rq_prefix *fallback)
{
    const double weight = snapshot->uses >= RQ_SHARED_USES ? SHARED_WEIGHT : 1;
    return weight * rq_tree_gain(snapshot, fallback) /
           (double)(1 + tree->clock - snapshot->used_at);
}
