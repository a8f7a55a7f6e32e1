#include "convert/resume.h"

#include <math.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/os.h"

#define SAVE_SPACING 20.0
#define LEAST_SAVE_SECONDS 0.05

uint64_t rq_fingerprint(const rq_model *model, const rq_corpus *corpus)
{
    uint64_t hash = 0;
    for (size_t i = 0; rq_catalog_file_at(&model->catalog, i); i++) {
        struct stat info = {0};
        stat(rq_catalog_file_at(&model->catalog, i)->path, &info);
        const struct timespec modified = rq_modified_at(&info);
        const int64_t facts[] = {(int64_t)info.st_ino, info.st_size, modified.tv_sec,
                                 modified.tv_nsec};
        hash = XXH3_64bits_withSeed(facts, sizeof facts, hash);
    }
    if (corpus)
        hash = XXH3_64bits_withSeed(corpus->tokens, corpus->count * sizeof *corpus->tokens,
                                    hash + 2 * (uint64_t)corpus->chunk + corpus->device.exact);
    return hash;
}

double rq_next_save(double began)
{
    const double now = rq_seconds();
    return now + fmax(SAVE_SPACING * (now - began), LEAST_SAVE_SECONDS);
}
