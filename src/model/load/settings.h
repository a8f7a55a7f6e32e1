/* The one table of settings, which reading and writing a config both walk. */
#ifndef RQ_MODEL_LOAD_SETTINGS_H
#define RQ_MODEL_LOAD_SETTINGS_H

#include "model/load/config.h"

typedef enum { RQ_SETTING_INTEGER, RQ_SETTING_REAL, RQ_SETTING_FLAG } rq_setting_kind;

typedef struct {
    const char *json; /* NULL if config.json lacks it */
    const char *gguf; /* after the architecture and a dot; NULL if GGUF lacks it */
    size_t offset;    /* of its int or float in rq_config, unless it is fixed */
    double min, max;  /* equal if it is fixed: the kernels are shaped for one value */
    double fallback;  /* if not 0, the whole family's value, taken when the key is absent */
    int step;         /* if not 0, divides it */
    rq_setting_kind kind;
    bool per_layer; /* an array, or one value for all layers */
    bool implied;   /* a GGUF has only a list, under that name, from which it follows */
    bool yarn;      /* config.json has it inside rope_scaling */
} rq_setting;

/* The number of layers comes before everything that is per layer. */
extern const rq_setting rq_settings[];
extern const size_t rq_setting_count;
/* What V4.1's config.json adds, but for its lists of layers. */
extern const rq_setting rq_v41_settings[];
extern const size_t rq_v41_setting_count;

double rq_setting_get(const rq_config *config, const rq_setting *setting, int layer);
void rq_setting_set(rq_config *config, const rq_setting *setting, int layer, double value);

#endif
