#include "support/guarded.h"

#include <assert.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { POISON = 0xFF, LEAST_MARGIN = 256 };

void *guarded_take(guarded_set *set, size_t bytes)
{
    assert(set->count < (int)RQ_COUNT(set->mappings));
    const size_t page = sysconf(_SC_PAGESIZE);
    const size_t open = RQ_ROUND_UP(bytes + LEAST_MARGIN, page);
    uint8_t *start =
        mmap(NULL, open + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert(start != MAP_FAILED);
    madvise(start, open, MADV_HUGEPAGE);
    memset(start, POISON, open);
    mprotect(start + open, page, PROT_NONE);
    set->mappings[set->count].start = start;
    set->mappings[set->count].size = open + page;
    return set->mappings[set->count++].data = start + open - bytes;
}

bool guarded_release(guarded_set *set)
{
    bool intact = true;
    while (set->count > 0) {
        const int i = --set->count;
        for (const uint8_t *at = set->mappings[i].start; at < set->mappings[i].data; at++)
            intact &= *at == POISON;
        munmap(set->mappings[i].start, set->mappings[i].size);
    }
    return intact;
}
