/* The GGUF reader, and all that loading does with what it read. */
#include <stdlib.h>

#include "model/contents.h"

static uint8_t sum_ends(const uint8_t *data, size_t size)
{
    return size ? data[0] + data[size - 1] : 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    volatile uint8_t sink = 0; /* reading both ends of a range lets the sanitizer check it */
    rq_model *model = calloc(1, sizeof *model);
    rq_error err;
    if (rq_gguf_parse(&model->gguf, &model->catalog, (rq_mapping){data, size}, "f", &err) ==
        RQ_OK) {
        for (size_t i = 0; i < rq_catalog_count(&model->catalog); i++) {
            const rq_record *r = rq_catalog_record(&model->catalog, i);
            const rq_type_info *info = rq_type_describe(r->type);
            if (info)
                sink += sum_ends(r->data, r->dims[0] / info->block_values * info->block_bytes *
                                              r->dims[1] * r->dims[2] * r->dims[3]);
        }
        rq_vocabulary vocabulary;
        rq_gguf_vocabulary(&vocabulary, &model->gguf, "f", &err);
        for (int id = 0; id < vocabulary.token_count; id++)
            sink +=
                sum_ends((const uint8_t *)vocabulary.tokens[id].data, vocabulary.tokens[id].size);
        rq_vocabulary_free(&vocabulary);
        rq_model_load_gguf(model, &err);
    }
    rq_model_close(model);
    (void)sink;
    return 0;
}
