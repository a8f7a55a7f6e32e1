#include "text/grammar/intern.h"

#include <stdlib.h>
#include <string.h>

const int32_t *rq_intern_list(size_t *length, const rq_intern *table, int32_t number)
{
    const size_t *ends = (const size_t *)table->ends.data;
    const size_t start = number ? ends[number - 1] : 0;
    if (length)
        *length = ends[number] - start;
    return (const int32_t *)table->values.data + start;
}

static int32_t *find_slot(const rq_intern *table, const int32_t *list, size_t length)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < length; i++)
        hash = rq_mix64(hash + (uint32_t)list[i]);
    for (;; hash++) {
        int32_t *slot = &table->slots[hash & (table->slot_count - 1)];
        if (!*slot)
            return slot;
        size_t stored_length;
        const int32_t *stored = rq_intern_list(&stored_length, table, *slot - 1);
        if (stored_length == length && !memcmp(stored, list, length * sizeof *list))
            return slot;
    }
}

static bool grow(rq_intern *table)
{
    enum { FIRST_SLOTS = 256 };
    const size_t slot_count = RQ_MAX(2 * table->slot_count, FIRST_SLOTS);
    int32_t *slots = calloc(slot_count, sizeof *slots);
    if (!slots)
        return false;
    free(table->slots);
    table->slots = slots;
    table->slot_count = slot_count;
    for (int32_t number = 0; number < table->count; number++) {
        size_t length;
        const int32_t *list = rq_intern_list(&length, table, number);
        *find_slot(table, list, length) = number + 1;
    }
    return true;
}

int32_t rq_intern_number(rq_intern *table, const int32_t *list, size_t length)
{
    if (2 * (size_t)table->count >= table->slot_count && !grow(table))
        return -1;
    int32_t *slot = find_slot(table, list, length);
    if (!*slot) {
        rq_buffer_append(&table->values, list, length * sizeof *list);
        rq_buffer_append(&table->ends, &(size_t){table->values.size / sizeof *list},
                         sizeof(size_t));
        if (table->values.failed || table->ends.failed)
            return -1;
        *slot = ++table->count;
    }
    return *slot - 1;
}

void rq_intern_free(rq_intern *table)
{
    rq_buffer_free(&table->values);
    rq_buffer_free(&table->ends);
    free(table->slots);
    *table = (rq_intern){0};
}
