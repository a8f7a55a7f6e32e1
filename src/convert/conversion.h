/* What planning a conversion leaves for running it. */
#ifndef RQ_CONVERT_CONVERSION_H
#define RQ_CONVERT_CONVERSION_H

#include "base/pool.h"
#include "convert/calibrate/importance.h"
#include "convert/convert.h"
#include "model/drafter/drafter.h"

struct rq_conversion {
    const rq_model *model;
    const rq_convert_spec *spec;
    rq_pool *pool;
    rq_importance importance; /* of the model's weights; without a file, it has no entries */
    rq_drafter drafter;
    rq_planned_file files[2];
    int file_count;
    bool worth_resuming;
};

#endif
