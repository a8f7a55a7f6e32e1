/* The options that every command with a model shares, and the way from them to a running model. */
#ifndef RQ_CLI_SETUP_H
#define RQ_CLI_SETUP_H

#include <limits.h>

#include "cli/options.h"
#include "engine/draft/draft_options.h"
#include "engine/generate.h"
#include "synth/synthetic.h"

/* Zero it. A command sets the plan's `sequences` and `pool` before it adds the options. */
typedef struct {
    const char *path;   /* -m, or NULL */
    const char *engram; /* --engram, or NULL */
    rq_plan_request plan;
    const char *draft; /* as given, or NULL for auto */
    int draft_tokens;
    rq_spill_options spill;
    rq_synthetic_spec synthetic;
    rq_notices notices; /* as in rq_engine_config; zero prints them with cli_notice() */
    bool json;          /* a description is for a program to read */
} cli_model_options;

/* --engram alone, for a command that names its model in another way. */
void cli_add_engram_option(cli_parser *parser, const char **path);
/* -m, --engram, --device, -t, -c, --gpu-memory, --placement, --batch and --exact. */
void cli_add_model_options(cli_parser *parser, cli_model_options *options);
/* --draft and --draft-tokens, for the commands that generate text. */
void cli_add_draft_option(cli_parser *parser, cli_model_options *options);
/* --temp, the filters and the penalties. Each starts as RQ_MODEL_DEFAULT, and the seed at random.
 */
void cli_add_sampling_options(cli_parser *parser, rq_sampling *sampling);
/* --cache-tokens, --cache-ram, --cache-dir and --cache-disk, with their defaults. */
void cli_add_cache_options(cli_parser *parser, cli_model_options *options);
/* --processors and --shared-memory. */
void cli_add_card_options(cli_parser *parser, cli_model_options *options);
/* --synthetic, --layers, --experts, --skewed and --engram-size. */
void cli_add_synthetic_options(cli_parser *parser, cli_model_options *options);

/* `given` if it is not NULL; otherwise the demo model's folder, with a notice. */
rq_status cli_model_path(char out[PATH_MAX], const char *given, rq_error *err);
/* Opens the model at cli_model_path(). */
rq_status cli_open_model(rq_model **out, const char *given, rq_open_options options, rq_error *err);
/* The same, or with --synthetic makes the model. */
rq_status cli_open_weights(rq_model **out, const cli_model_options *options, rq_error *err);

/* Makes the plan, and says which device it took and how much memory. */
rq_status cli_make_plan(rq_plan *out, const rq_model *model, const rq_plan_request *request,
                        rq_error *err);
/* The same for the model with the drafter that `options` ask for, which it gives the model. */
rq_status cli_plan_with_drafts(rq_plan *out, rq_model *model, const rq_plan_request *request,
                               const rq_draft_options *options, rq_error *err);
/* The same, but it says only why a drafter was left out. */
rq_status cli_plan_quietly(rq_plan *out, rq_model *model, const rq_plan_request *request,
                           const rq_draft_options *options, rq_error *err);
/* Loads the weights, under a progress bar. */
rq_status cli_open_backend(rq_backend **out, const rq_network *network, const rq_plan *plan,
                           rq_error *err);

/* All of the above, for an engine. A `first` prompt, which may be NULL, that will not fit is
 * refused before the weights are read. */
rq_status cli_start_engine(rq_engine **out, const cli_model_options *options,
                           const rq_generation *first, rq_error *err);

#endif
