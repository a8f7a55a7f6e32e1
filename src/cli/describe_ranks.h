/* What the commands say of a model's ranks. */
#ifndef RQ_CLI_DESCRIBE_RANKS_H
#define RQ_CLI_DESCRIBE_RANKS_H

#include "model/memory/plan.h"

/* Each rank's plan, as a table. */
void cli_describe_ranks(const rq_plan *plan);
/* The same as a further member of a JSON object, if there are several. */
void cli_write_ranks(rq_buffer *out, const rq_plan *plan);
/* A notice for each rank. */
void cli_tell_ranks(const rq_plan *plan);
/* A notice of what the leader has exchanged, if anything. */
void cli_tell_exchanges(const rq_backend *be);

#endif
