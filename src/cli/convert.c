/* `rorqual convert`: a checkpoint or a GGUF to a GGUF. */
#include "convert/convert.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/units.h"
#include "cli/commands.h"
#include "cli/corpus.h"
#include "cli/revision.h"
#include "cli/setup.h"
#include "cli/terminal.h"

typedef struct {
    const char *source;
    rq_open_options opening;
    rq_convert_spec spec;
    cli_texts overrides;
    cli_corpus text;
    bool dry_run;
} convert_options;

static void parse(convert_options *o, int argc, char **argv)
{
    static const rq_chat_format *const revisions[] = {&RQ_CHAT_PREVIEW, &RQ_CHAT_0731,
                                                      &RQ_CHAT_V41};
    rq_convert_spec *spec = &o->spec;
    size_t fit = 0;
    size_t split = 0;
    int revision = -1;
    const cli_option table[] = {
        {"output", 'o', "FILE", "The GGUF to write", .text = &spec->path},
        {"quant", 0, "NAME", "The recipe: lossless, mxfp4, q2 or agentic-q2",
         .text = &spec->recipe},
        {"fit", 0, "SIZE",
         "Instead, choose the best types within this size, such as 72G; Engram comes on top",
         .bytes = &fit},
        {"type", 0, "PATTERN=TYPE", "The type of the matrices whose names hold PATTERN; repeatable",
         .texts = &o->overrides},
        {"imatrix", 0, "FILE", "Weigh errors by this importance matrix",
         .text = &spec->importance_path},
        {"calibrate", 0, "TEXT", "Better and slower: run this text, and cancel errors on it",
         .text = &o->text.path},
        {"split", 0, "SIZE", "Write parts of at most this size", .bytes = &split},
        {"no-drafter", 0, NULL, "Do not write the drafter's file", .on = &spec->skip_drafter},
        {"chat-revision", 0, RQ_CHAT_FORMAT_NAMES,
         "The chat revision to record (default: the source's)", .choice = &revision},
        {"dry-run", 0, NULL, "Print the types and sizes, and write nothing", .on = &o->dry_run},
    };
    cli_parser parser = {
        .usage = "SOURCE (--quant NAME | --fit SIZE) -o FILE [OPTIONS]",
        .about =
            "Converts a checkpoint folder or a GGUF to a GGUF. If it is interrupted, the same\n"
            "command carries on.",
        .operand_name = "SOURCE",
        .operand = &o->source,
    };
    cli_add_options(&parser, table, RQ_COUNT(table));
    cli_add_engram_option(&parser, &o->opening.engram);
    cli_add_corpus_options(&parser, &o->text);
    cli_parse(&parser, argc, argv);

    _Static_assert((int)CLI_MAX_ITEMS <= RQ_MAX_OVERRIDES, "every --type must have room");
    spec->fit_bytes = fit;
    spec->part_bytes = split;
    spec->revision = revision < 0 ? NULL : revisions[revision];
    spec->overrides = o->overrides.values;
    spec->override_count = o->overrides.count;
    spec->threads = o->text.corpus.device.threads;
    if (!spec->path && o->dry_run)
        spec->path = "model.gguf";
}

static rq_status check_usage(const convert_options *o, rq_error *err)
{
    if (!o->spec.recipe == !o->spec.fit_bytes)
        return rq_fail(err, RQ_ERR_ARGUMENT, "give either --quant NAME or --fit SIZE");
    if (o->spec.importance_path && o->text.path)
        return rq_fail(err, RQ_ERR_ARGUMENT, "give either --imatrix or --calibrate, not both");
    if (!o->spec.path)
        return rq_fail(err, RQ_ERR_ARGUMENT, "name the file to write with -o");
    return RQ_OK;
}

static void print_tensors(const rq_planned_file *file)
{
    for (int i = 0; i < file->weights->count; i++) {
        const rq_weight *weight = &file->weights->items[i];
        rq_tensor stored = *weight->tensor;
        stored.type = file->types[i];
        printf("%-42s %-7s -> %-7s %12zu\n", weight->name,
               rq_type_describe(weight->tensor->type)->name, rq_type_describe(stored.type)->name,
               weight->count * rq_tensor_bytes(&stored));
    }
}

static void print_size(const rq_planned_file *file)
{
    int parts = 0;
    while (rq_target_path(file->target, parts))
        parts++;
    const uint64_t bytes = rq_target_bytes(file->target);
    cli_printf(stdout, "%s: %" PRIu64 " bytes (%s)", rq_target_path(file->target, 0), bytes,
               rq_size((double)bytes).text);
    if (parts > 1)
        printf(" in %d parts", parts);
    putchar('\n');
}

static void print_notes(const rq_convert_notes *notes, const rq_model *model)
{
    if (notes->resumed)
        cli_notice("carried on from an earlier attempt, which had finished %d tensors",
                   notes->resumed);
    if (notes->unguided)
        cli_notice("%d tensors were quantised knowing nothing of their inputs; --calibrate, or an "
                   "--imatrix that covers them, gives a better model",
                   notes->unguided);
    cli_note_unreached(notes->unreached, model);
}

static rq_status read_calibration(convert_options *o, const rq_model *model, rq_error *err)
{
    rq_corpus *corpus = &o->text.corpus;
    RQ_TRY(cli_read_corpus(&o->text, model, err));
    const int capacity = rq_observe_capacity(model, corpus->chunk);
    if (corpus->count > capacity)
        cli_notice("calibration takes only the text's first %d tokens", capacity);
    corpus->count = RQ_MIN(corpus->count, capacity);
    o->spec.corpus = corpus;
    o->spec.corpus_name = o->text.path;
    return RQ_OK;
}

static rq_status convert(convert_options *o, const rq_model *model, rq_error *err)
{
    cli_chat_format(o->spec.revision, model); /* for its notice */
    if (o->text.path)
        RQ_TRY(read_calibration(o, model, err));
    cli_bar bar;
    rq_conversion *conversion = NULL;
    rq_convert_notes notes = {0};
    o->spec.progress = cli_bar_start(&bar, "Measuring");
    rq_status status = rq_conversion_plan(&conversion, model, &o->spec, err);
    cli_bar_end(&bar);
    o->spec.progress = cli_bar_start(&bar, "Converting");
    if (status == RQ_OK && !o->dry_run)
        status = rq_conversion_run(&notes, conversion, err);
    cli_bar_end(&bar);
    for (int i = 0; status == RQ_OK && rq_conversion_file(conversion, i); i++) {
        if (o->dry_run)
            print_tensors(rq_conversion_file(conversion, i));
        print_size(rq_conversion_file(conversion, i));
    }
    if (status == RQ_OK)
        print_notes(&notes, model);
    rq_conversion_close(conversion);
    return status;
}

rq_status cli_convert(int argc, char **argv, rq_error *err)
{
    convert_options options = {0};
    parse(&options, argc, argv);
    RQ_TRY(check_usage(&options, err));
    rq_model *model = NULL;
    RQ_TRY(cli_open_model(&model, options.source, options.opening, err));
    const rq_status status = convert(&options, model, err);
    rq_tokens_free(&options.text.tokens);
    rq_model_close(model);
    return status;
}
