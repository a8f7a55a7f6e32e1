/* `rorqual imatrix`: an importance matrix from a text. */
#include <string.h>

#include "cli/commands.h"
#include "cli/corpus.h"
#include "cli/setup.h"
#include "cli/terminal.h"
#include "convert/importance.h"

static rq_status collect(const char *path, cli_corpus *text, const rq_model *model, rq_error *err)
{
    if (rq_model_reads(model, path) || rq_is_same_file(path, text->path))
        return rq_fail(err, RQ_ERR_IO, "writing %s would overwrite the source; name another output",
                       path);
    rq_output trial; /* so that a wrong path shows now, and not after hours */
    RQ_TRY(rq_output_open(&trial, path, false, err));
    rq_output_close(&trial, false);
    RQ_TRY(cli_read_corpus(text, model, err));

    cli_bar bar;
    rq_importance importance = {0};
    rq_status status = rq_importance_collect(&importance, model, &text->corpus,
                                             cli_bar_start(&bar, "Reading"), err);
    cli_bar_end(&bar);
    if (status == RQ_OK)
        status = rq_importance_write(path, &importance, basename(text->path), err);
    if (status == RQ_OK)
        cli_note_unreached(rq_importance_unreached(&importance), model);
    rq_importance_free(&importance);
    return status;
}

rq_status cli_imatrix(int argc, char **argv, rq_error *err)
{
    const char *source = NULL;
    const char *path = NULL;
    cli_corpus text = {0};
    cli_parser parser = {
        .usage = "-f TEXT -o FILE [OPTIONS]",
        .about = "Measures how much each input of each matrix matters on a text, for `convert\n"
                 "--imatrix` or llama.cpp. The model need not fit in memory.",
    };
    const cli_option table[] = {
        {"model", 'm', "MODEL", "A GGUF file or a checkpoint folder (default: the demo model)",
         .text = &source},
        {"file", 'f', "TEXT", "The text; markers in it count", .text = &text.path},
        {"output", 'o', "FILE", "The importance matrix to write", .text = &path},
    };
    cli_add_options(&parser, table, RQ_COUNT(table));
    cli_add_corpus_options(&parser, &text);
    cli_parse(&parser, argc, argv);
    if (!text.path || !path)
        return rq_fail(err, RQ_ERR_ARGUMENT, "name the text with -f and the output with -o");

    rq_model *model = NULL;
    RQ_TRY(cli_open_model(&model, source, err));
    const rq_status status = collect(path, &text, model, err);
    rq_tokens_free(&text.tokens);
    rq_model_close(model);
    return status;
}
