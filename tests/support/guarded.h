/* Buffers that expose a kernel's stray accesses, in any build and under an emulator too. */
#ifndef RQ_TESTS_GUARDED_H
#define RQ_TESTS_GUARDED_H

#include "base/common.h"

/* Zero it to start. */
typedef struct {
    struct {
        uint8_t *start, *data;
        size_t size;
    } mappings[16];
    int count;
} guarded_set;

/* `bytes` of all ones, which is NaN in every format. An access past the end faults. */
void *guarded_take(guarded_set *set, size_t bytes);
/* Frees all buffers. False if anything was written just before one of them. */
bool guarded_release(guarded_set *set);

#endif
