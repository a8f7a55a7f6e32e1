/* Engram's weights, which each kind of file keeps in its own way.
 *
 *     a checkpoint   a table in each layer, with its scales apart; two norms
 *     ds4            a table in each layer; two norms
 *     llama.cpp      all tables as one tensor, often in a file of its own; the norms' product
 */
#ifndef RQ_MODEL_LOAD_TABLES_H
#define RQ_MODEL_LOAD_TABLES_H

#include "model/load/layout.h"

/* Lists the weights as llama.cpp's files have them. The tables get one name, and the first norm
 * stands for the product, which it calls the *gate*. */
void rq_list_as_llama_cpp(rq_weights *weights);

/* Makes each layer's first norm the product of the two, and its second all ones. A second that has
 * no data counts as ones already. The caller frees *values when it is done with the network. */
rq_status rq_multiply_engram_norms(float **values, rq_network *network, rq_error *err);

/* Lists the tensors of a GGUF, a safetensors file or a folder of those, which must have a
 * table. A part of a split GGUF is taken by itself. Free the catalog even if this fails. */
rq_status rq_open_tables(rq_catalog *out, const char *path, rq_error *err);

#endif
