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

static uint32_t hash_of(const int32_t *list, size_t length)
{
    static const uint64_t ODD = 0x9E3779B97F4A7C15U;
    uint64_t hash = 0;
    for (size_t i = 0; i < length; i++)
        hash = (hash + (uint32_t)list[i]) * ODD;
    return (uint32_t)rq_mix64(hash);
}

/* With no `list`, the first empty slot. */
static rq_intern_slot *find_slot(const rq_intern *table, uint32_t hash, const int32_t *list,
                                 size_t length)
{
    for (size_t at = hash;; at++) {
        rq_intern_slot *slot = &table->slots[at & (table->slot_count - 1)];
        if (!slot->successor)
            return slot;
        if (!list || slot->hash != hash)
            continue;
        size_t stored_length;
        const int32_t *stored = rq_intern_list(&stored_length, table, slot->successor - 1);
        if (stored_length == length && !memcmp(stored, list, length * sizeof *list))
            return slot;
    }
}

static bool grow(rq_intern *table)
{
    enum { FIRST_SLOTS = 256 };
    rq_intern grown = *table;
    grown.slot_count = RQ_MAX(2 * table->slot_count, FIRST_SLOTS);
    grown.slots = calloc(grown.slot_count, sizeof *grown.slots);
    if (!grown.slots)
        return false;
    for (size_t i = 0; i < table->slot_count; i++)
        if (table->slots[i].successor)
            *find_slot(&grown, table->slots[i].hash, NULL, 0) = table->slots[i];
    free(table->slots);
    *table = grown;
    return true;
}

int32_t rq_intern_number(rq_intern *table, const int32_t *list, size_t length)
{
    if (2 * (size_t)table->count >= table->slot_count && !grow(table))
        return -1;
    const uint32_t hash = hash_of(list, length);
    rq_intern_slot *slot = find_slot(table, hash, list, length);
    if (!slot->successor) {
        rq_buffer_append(&table->values, list, length * sizeof *list);
        rq_buffer_append(&table->ends, &(size_t){table->values.size / sizeof *list},
                         sizeof(size_t));
        if (table->values.failed || table->ends.failed)
            return -1;
        *slot = (rq_intern_slot){hash, ++table->count};
    }
    return slot->successor - 1;
}

void rq_intern_free(rq_intern *table)
{
    rq_buffer_free(&table->values);
    rq_buffer_free(&table->ends);
    free(table->slots);
    *table = (rq_intern){0};
}

bool rq_intern_has(const rq_intern *table, const int32_t *list, size_t length)
{
    return table->count && find_slot(table, hash_of(list, length), list, length)->successor;
}

int32_t rq_memo_slot(rq_memo *memo, const int32_t *key, size_t length)
{
    const int32_t slot = rq_intern_number(&memo->keys, key, length);
    if (slot >= 0 && (size_t)slot * sizeof slot == memo->values.size)
        rq_buffer_append(&memo->values, &(int32_t){0}, sizeof slot);
    return memo->values.failed ? -1 : slot;
}

int32_t *rq_memo_value(const rq_memo *memo, int32_t slot)
{
    return (int32_t *)memo->values.data + slot;
}

void rq_memo_free(rq_memo *memo)
{
    rq_intern_free(&memo->keys);
    rq_buffer_free(&memo->values);
}
