/* The text that `imatrix` and `convert --calibrate` run through a model. */
#ifndef RQ_CLI_CORPUS_H
#define RQ_CLI_CORPUS_H

#include "cli/options.h"
#include "convert/calibrate/observe.h"
#include "text/tokenizer/tokenizer.h"

/* Zero it to start, and free `tokens` at the end. */
typedef struct {
    const char *path;
    int most_tokens; /* 0 for all */
    rq_tokens tokens;
    rq_corpus corpus;
} cli_corpus;

/* --chunk, --tokens, --device, -t, --gpu-memory and --exact. */
void cli_add_corpus_options(cli_parser *parser, cli_corpus *text);
/* Reads and tokenises the file, and says which device will run it. */
rq_status cli_read_corpus(cli_corpus *text, const rq_model *model, rq_error *err);
/* Tells the user, unless `unreached` is 0. */
void cli_note_unreached(int unreached, const rq_model *model);

#endif
