/* Reads experts' matrices from the files that they are mapped from, past the mapping and past the
 * system's cache. Any threads may read at once. */
#ifndef RQ_BACKEND_OFFLOAD_EXPERT_FILES_H
#define RQ_BACKEND_OFFLOAD_EXPERT_FILES_H

#include "backend/network.h"
#include "base/error.h"

enum { RQ_EXPERT_MATRICES = 3 };

/* In the order of their roles, from RQ_W_EXPERT_GATE. */
static inline const rq_tensor *rq_expert_matrix(const rq_expert *expert, int index)
{
    return index == 0 ? &expert->gate : index == 1 ? &expert->up : &expert->down;
}

static inline rq_expert rq_expert_of(const rq_tensor matrices[RQ_EXPERT_MATRICES])
{
    return (rq_expert){matrices[0], matrices[1], matrices[2]};
}

typedef struct rq_expert_files rq_expert_files;

/* Whether the model's experts come from a file that lies in RAM, as on tmpfs. */
bool rq_expert_file_is_in_memory(const rq_network *network);

rq_status rq_expert_files_open(rq_expert_files **out, const rq_network *network, rq_error *err);
void rq_expert_files_close(rq_expert_files *files);

/* The room that a read needs: whole blocks of the disk, wherever in its file the matrix starts. */
size_t rq_read_bytes(const rq_tensor *matrix);
/* `matrix` is one of the network's, and `to` starts a block. One that is in no file is copied. */
rq_status rq_expert_files_read(rq_tensor *out, uint8_t *to, rq_expert_files *files,
                               const rq_tensor *matrix, rq_error *err);
/* Of all the reads so far. */
uint64_t rq_expert_files_bytes(const rq_expert_files *files);

#endif
