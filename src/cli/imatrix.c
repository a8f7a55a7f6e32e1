/* `rorqual imatrix`: an importance matrix from a text. */
#include <string.h>
#include <unistd.h>

#include "base/os.h"
#include "cli/commands.h"
#include "cli/corpus.h"
#include "cli/setup.h"
#include "cli/terminal.h"
#include "convert/calibrate/importance.h"
#include "format/safetensors.h"

/* By its content: the weights of any model, whole or begun. Or by its name: a checkpoint's JSON. */
static bool is_part_of_a_model(const char *path)
{
    static const char *const texts[] = {"*config.json", "tokenizer.json", RQ_CHECKPOINT_INDEX};
    rq_mapping file;
    if (rq_file_map(&file, path, NULL) != RQ_OK)
        return false;
    rq_gguf gguf = {0};
    rq_catalog catalog = {0};
    rq_gguf_parse(&gguf, &catalog, file, path, NULL); /* the keys are enough */
    bool found = rq_gguf_find(&gguf, "general.architecture") || rq_gguf_find(&gguf, "split.no") ||
                 rq_safetensors_header_size(file);
    for (size_t i = 0; i < RQ_COUNT(texts); i++)
        found |= rq_name_matches(texts[i], rq_base_name(path));
    rq_catalog_free(&catalog);
    rq_gguf_free(&gguf);
    rq_file_unmap(&file);
    return found;
}

static rq_status refuse_source(const char *path, const cli_corpus *text, const rq_model *model,
                               rq_error *err)
{
    const rq_path names[] = {rq_path_format("%s", path), rq_path_format("%s.partial", path)};
    for (size_t i = 0; i < RQ_COUNT(names); i++) {
        if (rq_model_reads(model, names[i].text) || rq_is_same_file(names[i].text, text->path))
            return rq_fail(err, RQ_ERR_IO,
                           "writing %s would overwrite the source; name another output", path);
        if (is_part_of_a_model(names[i].text))
            return rq_fail(err, RQ_ERR_IO,
                           "%s belongs to a model, and would be lost; -o names the importance "
                           "matrix to write",
                           names[i].text);
    }
    return RQ_OK;
}

static rq_status collect(const char *path, cli_corpus *text, const rq_model *model, rq_error *err)
{
    const rq_path state = rq_path_format("%s.state", path);
    RQ_TRY(refuse_source(path, text, model, err));
    RQ_TRY(refuse_source(state.text, text, model, err));
    rq_output trial; /* so that a wrong path shows now, and not after hours */
    RQ_TRY(rq_output_open(&trial, path, false, err));
    rq_output_close(&trial, false);
    RQ_TRY(cli_read_corpus(text, model, err));

    cli_bar bar;
    rq_importance importance = {0};
    bool resumed = false;
    rq_status status = rq_importance_collect(&importance, &resumed, model, &text->corpus,
                                             state.text, cli_bar_start(&bar, "Reading"), err);
    cli_bar_end(&bar);
    if (status == RQ_OK)
        status = rq_importance_write(path, &importance, rq_base_name(text->path), err);
    if (status == RQ_OK && resumed)
        cli_notice("carried on from an earlier attempt");
    if (status == RQ_OK)
        cli_note_unreached(rq_importance_unreached(&importance), model);
    if (status == RQ_OK || status == RQ_ERR_FORMAT)
        unlink(state.text);
    rq_importance_free(&importance);
    return status;
}

rq_status cli_imatrix(int argc, char **argv, rq_error *err)
{
    const char *source = NULL;
    const char *path = NULL;
    rq_open_options opening = {0};
    cli_corpus text = {0};
    cli_parser parser = {
        .usage = "-f TEXT -o FILE [OPTIONS]",
        .about = "Measures how much each input of each matrix matters on a text, for `convert\n"
                 "--imatrix` or llama.cpp. The model need not fit in memory. If it is\n"
                 "interrupted, the same command carries on.",
    };
    const cli_option table[] = {
        {"model", 'm', "MODEL", "A GGUF file or a checkpoint folder (default: the demo model)",
         .text = &source},
        {"file", 'f', "TEXT", "The text; markers in it count", .text = &text.path},
        {"output", 'o', "FILE", "The importance matrix to write", .text = &path},
    };
    cli_add_options(&parser, table, RQ_COUNT(table));
    cli_add_engram_option(&parser, &opening.engram);
    cli_add_corpus_options(&parser, &text);
    cli_parse(&parser, argc, argv);
    if (!text.path || !path)
        return rq_fail(err, RQ_ERR_ARGUMENT, "name the text with -f and the output with -o");

    rq_model *model = NULL;
    RQ_TRY(cli_open_model(&model, source, opening, err));
    const rq_status status = collect(path, &text, model, err);
    rq_tokens_free(&text.tokens);
    rq_model_close(model);
    return status;
}
