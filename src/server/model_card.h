/* What clients are told of the loaded model. */
#ifndef RQ_SERVER_MODEL_CARD_H
#define RQ_SERVER_MODEL_CARD_H

#include "engine/engine.h"

typedef struct {
    const char *architecture; /* as GGUF names it */
    const char *format;       /* of its files */
    const char *main_type;    /* the one that most of its bytes have */
    double parameters;
    uint64_t bytes, gpu_bytes; /* of its weights */
    int layers, width;
} api_model_card;

api_model_card api_model_card_of(const rq_engine *engine);

#endif
