#include "cli/setup.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/os.h"
#include "base/units.h"
#include "cli/advice.h"
#include "cli/describe_ranks.h"
#include "cli/download.h"
#include "cli/environment.h"
#include "cli/terminal.h"
#include "engine/startup.h"
#include "model/drafter/guess.h"
#include "ranks/leader.h"
#include "ranks/planning.h"

enum { MOST_THREADS = 1024, MOST_BATCH_ROWS = 1 << 16, MOST_POOL_TOKENS = 1 << 28 };

void cli_add_engram_option(cli_parser *parser, const char **path)
{
    const cli_option option = {
        "engram", 0, "FILE",
        "V4.1's Engram tables, as a GGUF or a checkpoint folder (default: the model's own)",
        .text = path};
    cli_add_options(parser, &option, 1);
}

static void add_rank_options(cli_parser *parser, rq_rank_options *ranks)
{
    static char program[PATH_MAX];
    ranks->program = rq_program_path(program) ? program : NULL;
    const cli_option table[] = {
        {"gpus", 0, "LIST",
         "The CUDA cards that share the model, such as 0,2 (default: one if it fits, or else all)",
         .text = &ranks->gpus},
        {"hosts", 0, "LIST",
         "Share the model with more machines, which ssh can reach; localhost adds a process here",
         .text = &ranks->hosts},
        {"split", 0, "LIST",
         "The proportions of those cards and machines, such as 2,1,1 (default: by speed and "
         "memory)",
         .text = &ranks->split},
        {"interface", 0, "NAME",
         "The network interface that carries tensors between machines (default: the one ssh used)",
         .text = &ranks->interface_name},
        {"remote-program", 0, "FILE",
         "Where rorqual is on the other machines (default: where it is here)",
         .text = &ranks->remote_program},
    };
    cli_add_options(parser, table, RQ_COUNT(table));
}

void cli_add_model_options(cli_parser *parser, cli_model_options *options)
{
    rq_plan_request *plan = &options->plan;
    const cli_option table[] = {
        {"model", 'm', "MODEL",
         "A GGUF file, a checkpoint folder, or OWNER/REPO:QUANT or an address on Hugging Face "
         "(default: the demo model)",
         .text = &options->path},
        {"device", 0, "auto|cpu|cuda|vulkan",
         "Where to run; cuda:N or vulkan:N is GPU number N (default: a GPU if one can be used)",
         .text = &plan->device},
        {"threads", 't', "N", "CPU threads (default: all that the process may use)",
         .integer = &plan->threads, .min = 1, .max = MOST_THREADS},
        {"context", 'c', "N", "The most tokens in a sequence (default: from free memory)",
         .integer = &plan->context, .min = 1, .max = RQ_MAX_CONTEXT},
        {"gpu-memory", 0, "SIZE", "The most GPU memory to take, such as 24G",
         .bytes = &plan->gpu_memory},
        {"host-memory", 0, "SIZE",
         "The most RAM to take; experts that do not fit are read from disk",
         .bytes = &plan->host_memory},
        {"no-pin", 0, NULL, "Pin no experts in RAM for the GPU; prompts are read more slowly",
         .on = &plan->unpinned},
        {"placement", 0, "auto|fixed|FILE",
         "Which experts are left in RAM or on disk, if room is short: the idlest as they are "
         "counted, "
         "always the same, or the idlest in that file of counts (default: auto)",
         .text = &plan->placement},
        {"engram-cache", 0, "SIZE",
         "RAM for the rows of V4.1's Engram tables; tables that fit are loaded whole (default: 1G)",
         .bytes = &plan->engram_cache},
        {"batch", 0, "N", "Prompt tokens read at a time (default: what suits the device)",
         .integer = &plan->batch_rows, .min = RQ_DECODE_ROWS, .max = MOST_BATCH_ROWS},
        {"exact", 0, NULL, "Compute in float32 throughout: slow, for checking", .on = &plan->exact},
        {"fp8", 0, NULL,
         "On an H100 or H200, read prompts with FP8 products for FP4 experts: faster, less precise",
         .on = &plan->fp8},
    };
    cli_add_options(parser, table, RQ_COUNT(table));
    cli_add_engram_option(parser, &options->engram);
    add_rank_options(parser, &plan->ranks);
}

void cli_add_draft_option(cli_parser *parser, cli_model_options *options)
{
    const cli_option table[] = {
        {"draft", 0, "auto|none|lookup|model|FILE",
         "Guess tokens, from the text so far or with the model's MTP or DSpark drafter, and check "
         "several in a step; the output does not change (default: auto, whatever pays)",
         .text = &options->draft},
        {"draft-tokens", 0, "N", "The most tokens in a draft", .integer = &options->draft_tokens,
         .min = 1, .max = RQ_MAX_DRAFT},
    };
    cli_add_options(parser, table, RQ_COUNT(table));
}

void cli_add_sampling_options(cli_parser *parser, rq_sampling *sampling)
{
    enum { LARGEST_PENALTY = 100 };
    *sampling = (rq_sampling){RQ_MODEL_DEFAULT, RQ_MODEL_DEFAULT,        RQ_MODEL_DEFAULT,
                              RQ_MODEL_DEFAULT, RQ_MODEL_DEFAULT,        RQ_MODEL_DEFAULT,
                              RQ_MODEL_DEFAULT, .seed = rq_random_seed()};
    const cli_option table[] = {
        {"temp", 0, "T", "Temperature; 0 takes the likeliest token (default: the model's, or 1)",
         .number = &sampling->temperature, .max = LARGEST_PENALTY},
        {"top-k", 0, "K", "Draw from the K likeliest tokens", .integer = &sampling->top_k},
        {"top-p", 0, "P", "Draw from the likeliest tokens that together have probability P",
         .number = &sampling->top_p, .max = 1},
        {"min-p", 0, "P", "Draw from the tokens at least P times as likely as the first",
         .number = &sampling->min_p, .max = 1},
        {"repeat-penalty", 0, "R", "Divide the logits of tokens in the prompt or the reply by R",
         .number = &sampling->repetition_penalty, .min = 1.0 / LARGEST_PENALTY,
         .max = LARGEST_PENALTY},
        {"presence-penalty", 0, "P", "Take P from the logits of tokens in the reply",
         .number = &sampling->presence_penalty, .min = -LARGEST_PENALTY, .max = LARGEST_PENALTY},
        {"frequency-penalty", 0, "P", "The same, for each time that they occur",
         .number = &sampling->frequency_penalty, .min = -LARGEST_PENALTY, .max = LARGEST_PENALTY},
    };
    cli_add_options(parser, table, RQ_COUNT(table));
}

void cli_add_cache_options(cli_parser *parser, cli_model_options *options)
{
    rq_spill_options *spill = &options->spill;
    *spill = RQ_SPILL_DEFAULTS;
    const cli_option table[] = {
        {"cache-tokens", 0, "N",
         "Tokens that all requests together may keep on the device (default: from free memory)",
         .integer = &options->plan.pool_tokens, .min = 1, .max = MOST_POOL_TOKENS},
        {"cache-ram", 0, "SIZE",
         "Host memory for saved prefixes that leave the device (default: up to 8G beside a GPU)",
         .bytes = &spill->ram_bytes},
        {"cache-dir", 0, "DIR", "Keep saved prefixes in this folder too, across restarts",
         .text = &spill->directory},
        {"cache-disk", 0, "SIZE", "The most to keep there for this model (default: 32G)",
         .bytes = &spill->disk_bytes},
    };
    cli_add_options(parser, table, RQ_COUNT(table));
}

void cli_add_card_options(cli_parser *parser, cli_model_options *options)
{
    const cli_option table[] = {
        {"processors", 0, "N", "Behave as a GPU with N multiprocessors would",
         .integer = &options->plan.processors, .min = 1},
        {"shared-memory", 0, "BYTES", "Behave as a GPU with this much shared memory would",
         .integer = &options->plan.shared_memory, .min = 1},
    };
    cli_add_options(parser, table, RQ_COUNT(table));
}

void cli_add_synthetic_options(cli_parser *parser, cli_model_options *options)
{
    rq_synthetic_spec *spec = &options->synthetic;
    const cli_option table[] = {
        {"synthetic", 0, "PRESET:QUANT",
         "Make random weights in place of a model, such as flash:q2; see 'rorqual synth --help'",
         .text = &spec->name},
        {"layers", 0, "N", "Give it N layers", .integer = &spec->layers, .min = 1},
        {"experts", 0, "N", "Give it N routed experts a layer", .integer = &spec->experts, .min = 1,
         .max = RQ_MAX_EXPERTS},
        {"skewed", 0, NULL, "Have it favour a fifth of them, as a trained model does",
         .on = &spec->skewed},
        {"engram-size", 0, "SIZE", "Give V4.1 that much of Engram tables (default: 1G)",
         .bytes = &spec->engram_bytes},
    };
    cli_add_options(parser, table, RQ_COUNT(table));
}

rq_status cli_model_path(char out[PATH_MAX], const char *given, rq_error *err)
{
    /* From the program's folder: in an installation, then in the source tree's build folders. */
    static const char *const PLACES[] = {"../share/rorqual/models", "../models", "../../models"};
    if (given) {
        rq_path found;
        RQ_TRY(cli_fetch_model(&found, given, err));
        return snprintf(out, PATH_MAX, "%s", found.text) < PATH_MAX
                   ? RQ_OK
                   : rq_fail(err, RQ_ERR_ARGUMENT, "the model's path is too long");
    }

    char program[PATH_MAX];
    const bool located = rq_program_path(program);
    for (size_t i = 0; located && i < RQ_COUNT(PLACES); i++) {
        const rq_path demo =
            rq_path_format("%s/%s/tiny-v4", rq_path_parent(program).text, PLACES[i]);
        if (realpath(demo.text, out)) {
            cli_notice(
                "no model given: using the demo model, which knows a few tricks and no facts");
            return RQ_OK;
        }
    }
    return rq_fail(err, RQ_ERR_IO,
                   "the demo model is not installed beside the program; name a model with -m");
}

rq_status cli_open_model(rq_model **out, const char *given, rq_open_options options, rq_error *err)
{
    char path[PATH_MAX];
    *out = NULL;
    RQ_TRY(cli_model_path(path, given, err));
    return rq_model_open_with(out, path, options, err);
}

rq_status cli_open_weights(rq_model **out, const cli_model_options *options, rq_error *err)
{
    rq_synthetic_spec spec = options->synthetic;
    *out = NULL;
    if (spec.name && (options->path || options->engram))
        return rq_fail(err, RQ_ERR_ARGUMENT, "give either %s or --synthetic, not both",
                       options->path ? "-m" : "--engram");
    if (!spec.name && (spec.layers || spec.experts || spec.skewed || spec.engram_bytes))
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "--layers, --experts, --skewed and --engram-size need --synthetic");
    rq_draft_options draft;
    RQ_TRY(rq_draft_parse(&draft, options->draft, err));
    RQ_TRY(rq_ranks_check(&options->plan, err));
    if (spec.name && draft.mode == RQ_DRAFT_MODEL && !draft.kind && !draft.path)
        return rq_fail(err, RQ_ERR_ARGUMENT, "with --synthetic, say --draft mtp or --draft dspark");
    spec.drafter = draft.kind;
    spec.threads = options->plan.threads;
    return spec.name ? rq_synthetic_open(out, &spec, err)
                     : cli_open_model(out, options->path,
                                      (rq_open_options){.engram = options->engram}, err);
}

static void print_notice(const char *message)
{
    cli_notice("%s", message);
}

static void pass_notice(void *user, const char *message)
{
    (void)user;
    print_notice(message);
}

/* The notice may explain a failure too, as when the CPU lacks room and a GPU was passed over. */
static rq_status tell_plan(rq_status status, const rq_plan *plan)
{
    if (plan->notice[0])
        print_notice(plan->notice);
    RQ_TRY(status);
    cli_notice("device %s (%s): context %d, cache %s, scratch %s", plan->device->name,
               plan->info.name, plan->options.context, rq_size(rq_plan_cache_bytes(plan)).text,
               rq_size(plan->footprint.scratch).text);
    if (plan->ranks.count)
        cli_tell_ranks(plan);
    else if (plan->options.experts.on_host)
        cli_notice("%d experts (%s) stay on the host", plan->options.experts.on_host,
                   rq_size(plan->footprint.host_experts).text);
    return RQ_OK;
}

static void tell_left_out(const rq_error *left_out)
{
    if (left_out->status != RQ_OK)
        cli_notice("drafts come from lookup alone: %s", left_out->message);
}

static void tell_drafter(const rq_model *model)
{
    const rq_drafter_kind kind = rq_model_network(model)->draft.kind;
    if (kind && rq_model_drafter_path(model)[0])
        cli_notice("drafter %s, from %s", rq_drafter_name(kind), rq_model_drafter_path(model));
}

rq_status cli_make_plan(rq_plan *out, const rq_model *model, const rq_plan_request *request,
                        rq_error *err)
{
    *out = (rq_plan){0};
    return tell_plan(rq_ranks_plan(out, model, rq_model_network(model), request, err), out);
}

rq_status cli_plan_quietly(rq_plan *out, rq_model *model, const rq_plan_request *request,
                           const rq_draft_options *options, rq_error *err)
{
    rq_error left_out;
    *out = (rq_plan){0};
    RQ_TRY(rq_ranks_plan(out, model, rq_model_network_alone(model), request, err));
    RQ_TRY(rq_draft_plan(out, &left_out, model, request, options, err));
    tell_left_out(&left_out);
    return RQ_OK;
}

rq_status cli_plan_with_drafts(rq_plan *out, rq_model *model, const rq_plan_request *request,
                               const rq_draft_options *options, rq_error *err)
{
    RQ_TRY(tell_plan(cli_plan_quietly(out, model, request, options, err), out));
    tell_drafter(model);
    return RQ_OK;
}

static void show_loading(rq_backend_options *options, cli_bar *bar)
{
    options->progress = cli_bar_start(bar, "Loading");
    options->notify = print_notice;
}

rq_status cli_open_backend(rq_backend **out, const rq_network *network, const rq_plan *plan,
                           rq_error *err)
{
    cli_bar bar;
    rq_plan shown = *plan;
    show_loading(&shown.options, &bar);
    const rq_status status = rq_ranks_open(out, network, &shown, err);
    cli_bar_end(&bar);
    return status;
}

rq_status cli_start_engine(rq_engine **out, const cli_model_options *options,
                           const rq_generation *first, rq_error *err)
{
    const rq_path folder = cli_own_cache_folder();
    rq_engine_settings settings = {options->plan,  options->draft,   options->draft_tokens,
                                   options->spill, options->notices, options->engram};
    settings.plan.counts_folder = folder.text;
    if (!settings.notices.tell)
        settings.notices.tell = pass_notice;
    char path[PATH_MAX];
    *out = NULL;
    RQ_TRY(rq_draft_parse(&(rq_draft_options){0}, options->draft, err)); /* before a download */
    RQ_TRY(rq_ranks_check(&options->plan, err));
    RQ_TRY(cli_model_path(path, options->path, err));

    rq_startup startup;
    const rq_status prepared = rq_startup_prepare(&startup, path, &settings, err);
    if (prepared == RQ_ERR_MEMORY)
        cli_advise_smaller(&options->plan);
    RQ_TRY(tell_plan(prepared, &startup.plan));
    tell_left_out(&startup.left_out);
    tell_drafter(startup.model);
    if (!options->path)
        cli_advise(&options->plan, &startup.plan);
    const int context = startup.plan.options.context;
    rq_status status = first ? rq_generation_check(first, startup.model, context, err) : RQ_OK;
    if (status != RQ_OK) {
        rq_model_close(startup.model);
        return status;
    }
    cli_bar bar;
    show_loading(&startup.plan.options, &bar);
    status = rq_engine_start(out, startup.model, &startup.plan, &startup.config, err);
    cli_bar_end(&bar);
    return status;
}
