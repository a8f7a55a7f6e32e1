/* rorqual tokenize: text to ids. */
#include <stdio.h>
#include <strings.h>

#include "base/os.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/setup.h"
#include "engine/model_tokenizer.h"

static rq_status open_tokenizer(rq_tokenizer **out, const char *path, rq_error *err)
{
    const char *extension = path ? strrchr(path, '.') : NULL;
    rq_status status;
    if (extension && !strcasecmp(extension, ".json") &&
        strcmp(rq_base_name(path), "config.json") != 0) {
        rq_vocabulary vocabulary;
        RQ_TRY(rq_vocabulary_read_json(&vocabulary, path, err));
        status = rq_tokenizer_open(out, &vocabulary, err);
        rq_vocabulary_free(&vocabulary);
    } else {
        rq_model *model;
        RQ_TRY(cli_open_model(&model, path, (rq_open_options){.headers_only = true}, err));
        status = rq_model_tokenizer(out, model, err);
        rq_model_close(model);
    }
    return status;
}

rq_status cli_tokenize(int argc, char **argv, rq_error *err)
{
    const char *model = NULL, *literal = NULL, *file = NULL;
    bool plain = false;
    const cli_option options[] = {
        {"model", 'm', "MODEL", "A model, or a bare tokenizer.json (default: the demo model)",
         .text = &model},
        {"prompt", 'p', "TEXT", "The text", .text = &literal},
        {"file", 'f', "FILE", "A file with the text (default: standard input)", .text = &file},
        {"plain", 0, NULL, "Read the spelling of a marker, such as <think>, as text", .on = &plain},
    };
    cli_parser parser = {.usage = "[-p TEXT] [-f FILE] [OPTIONS]",
                         .about =
                             "Prints the token ids of a text as a JSON list. No BOS is added."};
    cli_add_options(&parser, options, RQ_COUNT(options));
    cli_parse(&parser, argc, argv);

    rq_buffer text = {0};
    rq_tokenizer *tokenizer = NULL;
    rq_tokens tokens = {0};
    rq_status status = cli_read_text(&text, literal, file, err);
    if (status == RQ_OK)
        status = open_tokenizer(&tokenizer, model, err);
    if (status == RQ_OK)
        status = rq_tokenizer_encode(&tokens, tokenizer, text.data, text.size,
                                     plain ? RQ_TEXT_PLAIN : RQ_TEXT_MARKED, err);
    if (status == RQ_OK) {
        putchar('[');
        for (size_t i = 0; i < tokens.count; i++)
            printf(i ? ", %d" : "%d", tokens.ids[i]);
        puts("]");
    }
    rq_tokens_free(&tokens);
    rq_tokenizer_close(tokenizer);
    rq_buffer_free(&text);
    return status;
}
