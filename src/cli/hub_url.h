/* A model named by its address on Hugging Face, as a browser shows it or as Ollama takes it. */
#ifndef RQ_CLI_HUB_URL_H
#define RQ_CLI_HUB_URL_H

#include "base/file.h"

typedef struct {
    rq_path name;     /* OWNER/REPO or OWNER/REPO:QUANT, if the address is sound */
    rq_path revision; /* empty if it names none */
} cli_hub_url;

/* Returns false unless `text` is an address on huggingface.co, hf.co or `endpoint`. Only the names
 * in it are used: files always come from the endpoint. */
bool cli_read_hub_url(cli_hub_url *out, const char *text, const char *endpoint);

#endif
