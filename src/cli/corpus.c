#include "cli/corpus.h"

#include "cli/input.h"
#include "cli/terminal.h"
#include "engine/model_tokenizer.h"

enum { DEFAULT_CHUNK = 1024, MOST_CHUNK = 1 << 16, MOST_THREADS = 1024 };

void cli_add_corpus_options(cli_parser *parser, cli_corpus *text)
{
    rq_plan_request *device = &text->corpus.device;
    text->corpus.chunk = DEFAULT_CHUNK;
    const cli_option table[] = {
        {"chunk", 0, "N", "Cut the text into sequences of N tokens (default: 1024)",
         .integer = &text->corpus.chunk, .min = 1, .max = MOST_CHUNK},
        {"tokens", 0, "N", "Use only the text's first N tokens", .integer = &text->most_tokens,
         .min = 1},
        {"device", 0, "auto|cpu|cuda|vulkan",
         "Where to run the text; cuda:N is GPU number N (default: a GPU if one can be used)",
         .text = &device->device},
        {"threads", 't', "N", "CPU threads (default: all that the process may use)",
         .integer = &device->threads, .min = 1, .max = MOST_THREADS},
        {"gpu-memory", 0, "SIZE", "The most GPU memory to take; one layer must fit",
         .bytes = &device->gpu_memory},
        {"exact", 0, NULL, "Run the text in float32 throughout", .on = &device->exact},
    };
    cli_add_options(parser, table, RQ_COUNT(table));
}

rq_status cli_read_corpus(cli_corpus *text, const rq_model *model, rq_error *err)
{
    rq_buffer bytes = {0};
    rq_tokenizer *tokenizer = NULL;
    rq_status status = cli_read_text(&bytes, NULL, text->path, err);
    if (status == RQ_OK)
        status = rq_model_tokenizer(&tokenizer, model, err);
    if (status == RQ_OK)
        status = rq_tokenizer_encode(&text->tokens, tokenizer, bytes.data, bytes.size,
                                     RQ_TEXT_MARKED, err);
    rq_tokenizer_close(tokenizer);
    rq_buffer_free(&bytes);
    RQ_TRY(status);
    if (!text->tokens.count)
        return rq_fail(err, RQ_ERR_FORMAT,
                       "%s is empty; give text like that which the model will see", text->path);
    const size_t most = text->most_tokens ? (size_t)text->most_tokens : INT32_MAX;
    text->corpus.tokens = text->tokens.ids;
    text->corpus.count = (int)RQ_MIN(text->tokens.count, most);

    const rq_device *device = NULL;
    rq_device_info info;
    const char *asked = text->corpus.device.device;
    RQ_TRY(rq_device_find(&device, &info, asked ? asked : "auto", err));
    cli_notice("device %s (%s): %d tokens, a layer at a time", device->name, info.name,
               text->corpus.count);
    return RQ_OK;
}

void cli_note_unreached(int unreached, const rq_model *model)
{
    if (unreached)
        cli_notice("the text never reached %d of %d experts; they are quantised by their layer's "
                   "average. A longer or more varied text would help",
                   unreached, model->config.layers * model->config.shape.experts);
}
