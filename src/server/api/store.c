#include "server/api/store.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/json.h"

/* One allocation, which holds what `record` points to. */
typedef struct stored_response {
    api_record record; /* first, so that a record can stand for it in a search */
    struct stored_response *previous;
    size_t bytes;
    /* With all those before it. */
    size_t total_bytes, total_text, total_parsed;
    TAILQ_ENTRY(stored_response) by_use;
    size_t outputs[];
} stored_response;

typedef struct {
    void *by_id; /* tsearch()'s tree */
    /* The longest unused is first. A response always comes before the one that it goes on from, so
     * nothing needs the first. */
    TAILQ_HEAD(, stored_response) by_use;
    size_t bytes;
} shelf;

struct api_store {
    pthread_mutex_t lock;
    size_t capacity, bytes;
    int shelf_count;
    shelf shelves[];
};

api_store *api_store_open(size_t capacity, int last_caller)
{
    api_store *store = calloc(1, sizeof *store + ((size_t)last_caller + 1) * sizeof(shelf));
    if (!store)
        return NULL;
    pthread_mutex_init(&store->lock, NULL);
    store->capacity = capacity;
    store->shelf_count = last_caller + 1;
    for (int i = 0; i < store->shelf_count; i++)
        TAILQ_INIT(&store->shelves[i].by_use);
    return store;
}

static int compare_ids(const void *left, const void *right)
{
    return rq_string_compare(((const api_record *)left)->id, ((const api_record *)right)->id);
}

static stored_response *find(const shelf *s, rq_string id)
{
    stored_response **found = tfind(&(api_record){.id = id}, &s->by_id, compare_ids);
    return found ? *found : NULL;
}

static void mark_used(shelf *s, stored_response *response)
{
    for (; response; response = response->previous) {
        TAILQ_REMOVE(&s->by_use, response, by_use);
        TAILQ_INSERT_TAIL(&s->by_use, response, by_use);
    }
}

/* Until no more than `bytes` are held. */
static void shrink(api_store *store, size_t bytes)
{
    while (store->bytes > bytes) {
        shelf *fullest = store->shelves;
        for (shelf *s = store->shelves; s < store->shelves + store->shelf_count; s++)
            fullest = s->bytes > fullest->bytes ? s : fullest;
        stored_response *oldest = TAILQ_FIRST(&fullest->by_use);
        TAILQ_REMOVE(&fullest->by_use, oldest, by_use);
        tdelete(oldest, &fullest->by_id, compare_ids);
        fullest->bytes -= oldest->bytes;
        store->bytes -= oldest->bytes;
        free(oldest);
    }
}

void api_store_close(api_store *store)
{
    if (!store)
        return;
    shrink(store, 0);
    pthread_mutex_destroy(&store->lock);
    free(store);
}

size_t api_store_capacity(const api_store *store)
{
    return store->capacity;
}

static stored_response *copy_of(const api_record *record)
{
    const size_t outputs = record->output_count * sizeof(size_t);
    const size_t bytes = sizeof(stored_response) + outputs + record->id.size + record->items.size;
    stored_response *copy = malloc(bytes);
    if (!copy)
        return NULL;
    char *id = (char *)copy->outputs + outputs, *items = id + record->id.size;
    *copy = (stored_response){.record = {.id = {id, record->id.size},
                                         .items = {items, record->items.size},
                                         .outputs = copy->outputs,
                                         .output_count = record->output_count},
                              .bytes = bytes,
                              .total_bytes = bytes,
                              .total_text = record->items.size,
                              .total_parsed =
                                  rq_json_parsed_size(record->items.data, record->items.size)};
    for (size_t i = 0; i < record->output_count; i++)
        copy->outputs[i] = record->outputs[i];
    memcpy(id, record->id.data, record->id.size);
    memcpy(items, record->items.data, record->items.size);
    return copy;
}

static bool shelve(api_store *store, shelf *s, stored_response *response, rq_string previous)
{
    if (previous.data) {
        if (!(response->previous = find(s, previous)))
            return false;
        response->total_bytes += response->previous->total_bytes;
        response->total_text += response->previous->total_text;
        response->total_parsed += response->previous->total_parsed;
    }
    if (response->total_bytes > store->capacity || response->total_parsed > API_MAX_RECALLED_BYTES)
        return false;
    stored_response **placed = tsearch(response, &s->by_id, compare_ids);
    if (!placed || *placed != response)
        return false;
    TAILQ_INSERT_TAIL(&s->by_use, response, by_use);
    mark_used(s, response->previous);
    s->bytes += response->bytes;
    store->bytes += response->bytes;
    return true;
}

bool api_store_add(api_store *store, int caller, const api_record *record)
{
    stored_response *response = copy_of(record);
    if (!response)
        return false;
    pthread_mutex_lock(&store->lock);
    const bool added = shelve(store, &store->shelves[caller], response, record->previous);
    shrink(store, store->capacity);
    pthread_mutex_unlock(&store->lock);
    if (!added)
        free(response);
    return added;
}

bool api_store_recall(rq_buffer *out, api_store *store, int caller, rq_string id)
{
    pthread_mutex_lock(&store->lock);
    stored_response *last = find(&store->shelves[caller], id);
    char *text = last ? rq_buffer_extend(out, last->total_text) : NULL;
    for (const stored_response *at = last; text && at; at = at->previous)
        memcpy(text + at->total_text - at->record.items.size, at->record.items.data,
               at->record.items.size);
    mark_used(&store->shelves[caller], last);
    pthread_mutex_unlock(&store->lock);
    return last != NULL;
}

static rq_string output_item(const api_record *record, size_t index)
{
    if (index >= record->output_count)
        return (rq_string){0};
    const size_t end =
        index + 1 < record->output_count ? record->outputs[index + 1] : record->items.size;
    return rq_string_after((rq_string){record->items.data, end}, record->outputs[index]);
}

bool api_store_recall_item(rq_buffer *out, api_store *store, int caller, rq_string id, size_t index)
{
    pthread_mutex_lock(&store->lock);
    stored_response *response = find(&store->shelves[caller], id);
    const rq_string item = response ? output_item(&response->record, index) : (rq_string){0};
    rq_buffer_append(out, item.data, item.size);
    if (response && !response->previous) /* or each item would cost a walk of its conversation */
        mark_used(&store->shelves[caller], response);
    pthread_mutex_unlock(&store->lock);
    return item.size > 0;
}
