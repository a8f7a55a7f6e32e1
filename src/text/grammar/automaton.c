#include "text/grammar/automaton.h"

#include <stdlib.h>

/* An ambiguous grammar could have exponentially many stacks. So the paths that call one rule at the
 * same byte share one run of it, whose caller is a *group*: a list of paths to return to. Groups
 * are numbered along with paths, and start with GROUP in place of a place. */
enum { GROUP = -1, NO_CALLER = -1, MAX_BYTES = 2 << 20 };

typedef struct {
    rq_place place;
    int32_t count, caller;
} path;

static path path_at(const rq_intern *paths, int32_t number)
{
    const int32_t *fields = rq_intern_list(NULL, paths, number);
    return (path){fields[0], fields[1], fields[2]};
}

static int32_t number_entry(rq_automaton *automaton, const int32_t *fields, size_t count)
{
    const int32_t number = rq_intern_number(&automaton->paths, fields, count);
    if (number >= 0 && (size_t)number * sizeof(uint64_t) == automaton->visited.size)
        rq_buffer_append(&automaton->visited, &(uint64_t){0}, sizeof(uint64_t));
    return automaton->visited.failed ? -1 : number;
}

static int32_t number_path(rq_automaton *automaton, path p)
{
    return number_entry(automaton, (int32_t[]){p.place, p.count, p.caller}, 3);
}

static void follow(rq_automaton *automaton, path p)
{
    const int32_t number = p.place == RQ_NEVER ? -1 : number_path(automaton, p);
    uint64_t *visited = (uint64_t *)automaton->visited.data;
    if (number < 0 || visited[number] == automaton->search)
        return;
    visited[number] = automaton->search;
    rq_buffer_append(&automaton->pending, &number, sizeof number);
}

static void follow_callers(rq_automaton *automaton, int32_t caller)
{
    size_t count;
    const bool group = *rq_intern_list(&count, &automaton->paths, caller) == GROUP;
    for (size_t i = 1; i < (group ? count : 2); i++)
        follow(automaton,
               path_at(&automaton->paths,
                       group ? rq_intern_list(NULL, &automaton->paths, caller)[i] : caller));
}

typedef struct {
    rq_place rule;
    int32_t caller;
} call;

static int compare_calls(const void *left, const void *right)
{
    const call *a = left, *b = right;
    return a->rule != b->rule ? a->rule - b->rule : a->caller - b->caller;
}

static void make_calls(rq_automaton *automaton)
{
    const call *calls = (const call *)automaton->calls.data;
    const size_t count = automaton->calls.size / sizeof *calls;
    qsort(automaton->calls.data, count, sizeof *calls, compare_calls);
    rq_buffer group = {0};
    for (size_t first = 0, end = 1; first < count; first = end++) {
        while (end < count && calls[end].rule == calls[first].rule)
            end++;
        int32_t caller = calls[first].caller;
        if (end > first + 1) {
            rq_buffer_truncate(&group, 0);
            rq_buffer_append(&group, &(int32_t){GROUP}, sizeof caller);
            for (size_t i = first; i < end; i++)
                rq_buffer_append(&group, &calls[i].caller, sizeof caller);
            caller =
                group.failed ? -1 : number_entry(automaton, (int32_t *)group.data, end - first + 1);
        }
        if (caller >= 0)
            follow(automaton, (path){calls[first].rule, 0, caller});
    }
    rq_buffer_free(&group);
    rq_buffer_truncate(&automaton->calls, 0);
}

/* Follows what `p` leads to without reading, and returns whether it belongs in a state. */
static bool advance(rq_automaton *automaton, path p)
{
    const rq_node *node = rq_grammar_node(automaton->grammar, p.place);
    path next = {node->next, p.count, p.caller};
    switch (node->kind) {
    case RQ_NODE_NEVER:
        return false;
    case RQ_NODE_BYTE:
        return true;
    case RQ_NODE_RETURN:
        if (p.caller == NO_CALLER)
            return true;
        follow_callers(automaton, p.caller);
        return false;
    case RQ_NODE_EITHER:
        follow(automaton, (path){node->other, p.count, p.caller});
        break;
    case RQ_NODE_CALL: {
        const call made = {node->other, number_path(automaton, next)};
        if (made.caller >= 0)
            rq_buffer_append(&automaton->calls, &made, sizeof made);
        return false;
    }
    case RQ_NODE_TALLY:
        if (p.count >= node->max)
            return false;
        /* With no upper limit, counts past the lower are all alike, and share their states. */
        next.count += node->max != RQ_UNLIMITED || p.count < node->min;
        break;
    case RQ_NODE_TALLIED:
        if (p.count < node->min)
            return false;
        next.count = 0;
        break;
    case RQ_NODE_TEXT:
    case RQ_NODE_DISTINCT:
        break;
    }
    follow(automaton, next);
    return node->kind == RQ_NODE_TEXT || node->kind == RQ_NODE_DISTINCT;
}

static int compare_numbers(const void *left, const void *right)
{
    return *(const int32_t *)left - *(const int32_t *)right;
}

/* The state of the paths in `members`, which it empties. */
static rq_state number_state(rq_automaton *automaton)
{
    int32_t none = 0;
    const size_t count = automaton->members.failed ? 0 : automaton->members.size / sizeof none;
    int32_t *members = count ? (int32_t *)automaton->members.data : &none;
    qsort(members, count, sizeof *members, compare_numbers);
    const rq_state state = rq_intern_number(&automaton->states, members, count);
    rq_buffer_truncate(&automaton->members, 0);
    const size_t row_bytes = automaton->class_count * sizeof state;
    if (state >= 0 && (size_t)state * row_bytes == automaton->table.size) {
        void *row = rq_buffer_extend(&automaton->table, row_bytes);
        if (row)
            memset(row, RQ_UNKNOWN, row_bytes);
    }
    return state < 0 || automaton->table.failed ? RQ_DEAD : state;
}

/* The state that the paths followed since the search began lead to. */
static rq_state end_search(rq_automaton *automaton)
{
    rq_buffer *pending = &automaton->pending;
    while (pending->size) {
        const int32_t number = ((int32_t *)(pending->data + pending->size))[-1];
        rq_buffer_truncate(pending, pending->size - sizeof number);
        automaton->work++;
        if (advance(automaton, path_at(&automaton->paths, number)))
            rq_buffer_append(&automaton->members, &number, sizeof number);
        if (!pending->size && automaton->calls.size)
            make_calls(automaton);
    }
    automaton->search++;
    return number_state(automaton);
}

static rq_state recall_or_search(rq_automaton *automaton)
{
    rq_buffer *pending = &automaton->pending, *found = &automaton->found;
    const int32_t start = pending->size
                              ? rq_intern_number(&automaton->starts, (int32_t *)pending->data,
                                                 pending->size / sizeof start)
                              : -1;
    rq_state state = RQ_DEAD;
    if (start >= 0 && (size_t)start >= found->size / sizeof state) {
        state = end_search(automaton);
        rq_buffer_append(found, &state, sizeof state);
    } else if (start >= 0) {
        state = ((rq_state *)found->data)[start];
    }
    rq_buffer_truncate(pending, 0);
    automaton->search++;
    return state;
}

/* Fills in the step for `byte`, and for its neighbours that no path of `from` tells from it. */
static rq_state work_out_step(rq_automaton *automaton, rq_state from, uint8_t byte)
{
    size_t count;
    const int32_t *members = rq_intern_list(&count, &automaton->states, from);
    int first = 0, last = UINT8_MAX;
    for (size_t i = 0; i < count; i++) {
        const path p = path_at(&automaton->paths, members[i]);
        const rq_node *node = rq_grammar_node(automaton->grammar, p.place);
        if (node->kind != RQ_NODE_BYTE)
            continue;
        if (byte < node->min) {
            last = RQ_MIN(last, node->min - 1);
        } else if (byte > node->max) {
            first = RQ_MAX(first, node->max + 1);
        } else {
            first = RQ_MAX(first, node->min);
            last = RQ_MIN(last, node->max);
            follow(automaton, (path){node->next, p.count, p.caller});
        }
    }
    automaton->work += count;
    const rq_state to = recall_or_search(automaton);
    rq_state *row = (rq_state *)automaton->table.data + (size_t)from * automaton->class_count;
    for (int at = automaton->byte_class[first]; at <= automaton->byte_class[last]; at++)
        row[at] = to;
    return to;
}

rq_state rq_automaton_read(rq_automaton *automaton, rq_state from, rq_string bytes)
{
    for (size_t i = 0; i < bytes.size && from != RQ_DEAD; i++) {
        const rq_state to = rq_automaton_known(automaton, from, (uint8_t)bytes.data[i]);
        from = to != RQ_UNKNOWN ? to : work_out_step(automaton, from, (uint8_t)bytes.data[i]);
    }
    return from;
}

/* The first state to be numbered is the empty one, RQ_DEAD. */
static void start_table(rq_automaton *automaton)
{
    automaton->search = 1;
    end_search(automaton);
}

rq_state rq_automaton_open(rq_automaton *out, const rq_grammar *grammar, rq_place start)
{
    *out = (rq_automaton){.grammar = grammar};
    bool starts_class[UINT8_MAX + 2] = {true};
    for (size_t place = 0; place < rq_grammar_size(grammar); place++) {
        const rq_node *node = rq_grammar_node(grammar, (rq_place)place);
        if (node->kind == RQ_NODE_BYTE)
            starts_class[node->min] = starts_class[node->max + 1] = true;
    }
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        out->class_count += starts_class[byte];
        out->byte_class[byte] = (uint8_t)(out->class_count - 1);
    }
    start_table(out);
    follow(out, (path){start, 0, NO_CALLER});
    return end_search(out);
}

void rq_automaton_close(rq_automaton *automaton)
{
    rq_intern_free(&automaton->paths);
    rq_intern_free(&automaton->states);
    rq_intern_free(&automaton->starts);
    rq_buffer_free(&automaton->found);
    rq_buffer_free(&automaton->table);
    rq_buffer_free(&automaton->visited);
    rq_buffer_free(&automaton->pending);
    rq_buffer_free(&automaton->calls);
    rq_buffer_free(&automaton->members);
}

/* The most that a node of this kind in `state` leaves to count; -1 if it has none. */
static int32_t most_left(const rq_automaton *automaton, rq_state state, rq_node_kind kind)
{
    size_t count = 0;
    const int32_t *members =
        state == RQ_DEAD ? NULL : rq_intern_list(&count, &automaton->states, state);
    int32_t most = -1;
    for (size_t i = 0; i < count; i++) {
        const path p = path_at(&automaton->paths, members[i]);
        const rq_node *node = rq_grammar_node(automaton->grammar, p.place);
        if (node->kind == kind)
            most = RQ_MAX(most, node->max - p.count);
    }
    return most;
}

bool rq_automaton_is_whole(const rq_automaton *automaton, rq_state state)
{
    return most_left(automaton, state, RQ_NODE_RETURN) >= 0;
}

bool rq_automaton_is_distinct(const rq_automaton *automaton, rq_state state)
{
    return most_left(automaton, state, RQ_NODE_DISTINCT) >= 0;
}

int32_t rq_automaton_free_run(const rq_automaton *automaton, rq_state state)
{
    return most_left(automaton, state, RQ_NODE_TEXT);
}

static size_t bytes_held(const rq_automaton *automaton)
{
    return automaton->table.size + automaton->states.values.size + automaton->starts.values.size +
           automaton->paths.values.size;
}

/* An entry's fields from this one on are the numbers of earlier entries, or NO_CALLER. */
static size_t first_reference(const int32_t *fields)
{
    return *fields == GROUP ? 1 : 2;
}

/* Copies the paths that `state` needs into the empty `to`. */
static rq_state copy_state(rq_automaton *to, const rq_automaton *from, rq_state state,
                           int32_t *renumbered)
{
    enum { NEEDED = 1 };
    size_t count, size;
    const int32_t *members = rq_intern_list(&count, &from->states, state);
    for (size_t i = 0; i < count; i++)
        renumbered[members[i]] = NEEDED;
    for (int32_t number = from->paths.count; number--;) {
        const int32_t *fields = rq_intern_list(&size, &from->paths, number);
        for (size_t i = first_reference(fields); renumbered[number] && i < size; i++)
            if (fields[i] != NO_CALLER)
                renumbered[fields[i]] = NEEDED;
    }
    for (int32_t number = 0; number < from->paths.count; number++) {
        if (!renumbered[number])
            continue;
        const int32_t *fields = rq_intern_list(&size, &from->paths, number);
        int32_t *copy = rq_buffer_extend(&to->members, size * sizeof *copy);
        for (size_t i = 0; copy && i < size; i++)
            copy[i] = i < first_reference(fields) || fields[i] == NO_CALLER ? fields[i]
                                                                            : renumbered[fields[i]];
        if (!copy || (renumbered[number] = number_entry(to, copy, size)) < 0)
            return RQ_DEAD;
        rq_buffer_truncate(&to->members, 0);
    }
    for (size_t i = 0; i < count; i++)
        rq_buffer_append(&to->members, &renumbered[members[i]], sizeof *members);
    return number_state(to);
}

bool rq_automaton_forget(rq_automaton *automaton, rq_state *state)
{
    if (bytes_held(automaton) < 2 * automaton->kept_bytes + MAX_BYTES)
        return false;
    rq_automaton old = *automaton;
    *automaton = (rq_automaton){.grammar = old.grammar, .class_count = old.class_count};
    memcpy(automaton->byte_class, old.byte_class, sizeof old.byte_class);
    start_table(automaton);
    int32_t *renumbered = calloc((size_t)old.paths.count, sizeof *renumbered);
    *state = renumbered ? copy_state(automaton, &old, *state, renumbered) : RQ_DEAD;
    free(renumbered);
    rq_automaton_close(&old);
    automaton->kept_bytes = bytes_held(automaton);
    return true;
}
