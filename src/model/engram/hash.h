/* The constants of Engram's hashes. No checkpoint stores them: they follow from its settings. */
#ifndef RQ_MODEL_ENGRAM_HASH_H
#define RQ_MODEL_ENGRAM_HASH_H

#include "model/load/config.h"

/* For a layer that has a table. */
rq_engram_plan rq_plan_engram(const rq_config *config, int layer);

#endif
