/* `rorqual check`: does this machine compute what it should? */
#include <stdio.h>

#include "cli/commands.h"
#include "cli/setup.h"
#include "cli/terminal.h"
#include "measure/report.h"

/* Random layers are cut down to what holds every kind of layer and of type. */
enum { RANDOM_LAYERS = 4, RANDOM_EXPERTS = 8, RANDOM_VOCAB = 4096 };

static const char *const MIXES[] = {"flash:q2", "flash:mxfp4", "flash:official", "flash:mixed",
                                    "flash:mixed-iq2"};

typedef struct {
    cli_model_options model;
    int checked, failed; /* models */
    const char *device;
} checking;

static void parse(checking *c, int argc, char **argv)
{
    cli_parser parser = {
        .usage = "[OPTIONS]",
        .about = "Compares the device's results with the CPU's exact ones, on the demo model and "
                 "on four random layers of Flash in each published mix of types. -m checks your "
                 "model instead, and --synthetic one mix. It prints a report for a bug report, "
                 "and exits with 1 if a result is wrong.",
    };
    cli_add_model_options(&parser, &c->model);
    cli_add_synthetic_options(&parser, &c->model);
    cli_add_card_options(&parser, &c->model);
    cli_parse(&parser, argc, argv);
}

static void notify(const char *message)
{
    cli_notice("%s", message);
}

static rq_status print(rq_buffer *text, rq_error *err)
{
    const bool failed = text->failed;
    if (text->size)
        cli_write(stdout, text->data, text->size);
    fflush(stdout);
    rq_buffer_free(text);
    return failed ? rq_fail_memory(err) : RQ_OK;
}

/* The plan is printed first, so that the report has it even if the device brings the program
 * down. */
static rq_status check_model(checking *c, const rq_model *model, const char *title, bool random,
                             rq_error *err)
{
    rq_check_job job = {.model = model, .random = random};
    rq_plan plan;
    c->model.plan.synthetic = random;
    RQ_TRY(rq_check_plan(&plan, &job, &c->model.plan, err));
    plan.options.notify = c->checked ? NULL : notify;
    if (plan.notice[0] && !c->checked)
        notify(plan.notice);
    c->device = plan.on_host ? "CPU" : "GPU";

    rq_buffer text = {0};
    if (c->checked++ == 0)
        rq_report_machine(&text, &plan);
    rq_report_model(&text, title, model, &plan);
    RQ_TRY(print(&text, err));

    cli_bar bar;
    rq_check_result result;
    job.progress = cli_bar_start(&bar, "Checking");
    const rq_status status = rq_check(&result, &job, &plan, err);
    cli_bar_end(&bar);
    RQ_TRY(status);
    c->failed += !result.passed;
    rq_report_result(&text, &result);
    return print(&text, err);
}

/* With no `mix`, the model of -m or the demo model. */
static rq_status open_and_check(checking *c, const char *mix, rq_error *err)
{
    cli_model_options options = c->model;
    rq_synthetic_spec *spec = &options.synthetic;
    char title[64];
    if (mix) {
        spec->name = mix;
        spec->layers = spec->layers ? spec->layers : RANDOM_LAYERS;
        spec->experts = spec->experts ? spec->experts : RANDOM_EXPERTS;
        spec->vocab = RANDOM_VOCAB;
        spec->overlap_experts = true;
        snprintf(title, sizeof title, "Random %s", mix);
    } else {
        snprintf(title, sizeof title, "%s", options.path ? "Your model" : "The demo model");
    }
    rq_model *model;
    RQ_TRY(cli_open_weights(&model, &options, err));
    const rq_status status = check_model(c, model, title, mix != NULL, err);
    rq_model_close(model);
    return status;
}

rq_status cli_check(int argc, char **argv, rq_error *err)
{
    checking c = {0};
    parse(&c, argc, argv);
    RQ_TRY(open_and_check(&c, c.model.synthetic.name, err));
    for (size_t i = 0; !c.model.path && !c.model.synthetic.name && i < RQ_COUNT(MIXES); i++)
        RQ_TRY(open_and_check(&c, MIXES[i], err));

    if (!c.failed) {
        printf("\nPASSED: the %s agrees with the reference.\n", c.device);
        return RQ_OK;
    }
    printf("\nFAILED: the %s went wrong on %d of %d models.\n", c.device, c.failed, c.checked);
    fflush(stdout);
    return rq_fail(err, RQ_ERR_DEVICE, "the check failed; please put its report in a bug report");
}
