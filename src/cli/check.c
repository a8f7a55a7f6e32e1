/* `rorqual check`: does this machine compute what it should? */
#include <stdio.h>
#include <string.h>

#include "base/file.h"
#include "cli/commands.h"
#include "cli/setup.h"
#include "cli/terminal.h"
#include "measure/report.h"

/* Random layers are cut down to what holds every kind of layer and of type. */
enum { V4_LAYERS = 4, V41_LAYERS = 5, RANDOM_EXPERTS = 8, RANDOM_VOCAB = 4096 };
enum { RANDOM_TABLE_BYTES = 8 << 20 };

static const char *const V4_MIXES[] = {"flash:q2",    "flash:mxfp4",     "flash:official",
                                       "flash:mixed", "flash:mixed-iq2", NULL};
static const char *const V41_MIXES[] = {"v41:q2", "v41:official", "v41:mixed", NULL};

typedef struct {
    cli_model_options model;
    int checked, failed; /* models */
    const char *device;
} checking;

static void parse(checking *c, int argc, char **argv)
{
    cli_parser parser = {
        .usage = "[OPTIONS]",
        .about = "Compares the device's results with the CPU's exact ones. For V4 and for V4.1 it "
                 "runs the demo model, and a few random layers of Flash in each published mix of "
                 "types. -m checks your model instead, and --synthetic one mix. It prints a report "
                 "for a bug report, and exits with 1 if a result is wrong.",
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
static rq_status check_model(checking *c, rq_check_job job, const char *title, rq_error *err)
{
    rq_plan plan;
    c->model.plan.synthetic = job.random;
    RQ_TRY(rq_check_plan(&plan, &job, &c->model.plan, err));
    plan.options.notify = c->checked ? NULL : notify;
    if (plan.notice[0] && !c->checked)
        notify(plan.notice);
    c->device = plan.on_host ? "CPU" : "GPU";

    rq_buffer text = {0};
    if (c->checked++ == 0)
        rq_report_machine(&text, &plan);
    rq_report_model(&text, title, job.model, &plan);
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

/* With `pruning`, it is checked a second time in a longer context. */
static rq_status open_and_check(checking *c, const cli_model_options *options, const char *title,
                                bool pruning, rq_error *err)
{
    rq_model *model;
    RQ_TRY(cli_open_weights(&model, options, err));
    rq_check_job job = {.model = model, .random = options->synthetic.name != NULL};
    rq_status status = check_model(c, job, title, err);
    job.pruning = pruning;
    if (status == RQ_OK && pruning)
        status = check_model(c, job, "The same with candidates pruned", err);
    rq_model_close(model);
    return status;
}

static rq_status check_mix(checking *c, const char *mix, bool first, rq_error *err)
{
    cli_model_options options = c->model;
    rq_synthetic_spec *spec = &options.synthetic;
    const bool v41 = strcasestr(mix, "v41:") != NULL;
    spec->name = mix;
    if (!spec->layers)
        spec->layers = v41 ? V41_LAYERS : V4_LAYERS;
    if (!spec->experts)
        spec->experts = RANDOM_EXPERTS;
    if (v41 && !spec->engram_bytes)
        spec->engram_bytes = RANDOM_TABLE_BYTES;
    spec->vocab = RANDOM_VOCAB;
    spec->overlap_experts = true;
    char title[64];
    snprintf(title, sizeof title, "Random %s", mix);
    return open_and_check(c, &options, title, v41 && first, err);
}

static rq_status check_family(checking *c, const char *demo, const char *title,
                              const char *const *mixes, rq_error *err)
{
    cli_model_options options = c->model;
    options.path = demo;
    RQ_TRY(open_and_check(c, &options, title, false, err));
    for (int i = 0; mixes[i]; i++)
        RQ_TRY(check_mix(c, mixes[i], i == 0, err));
    return RQ_OK;
}

static rq_status check_both_families(checking *c, rq_error *err)
{
    char demo[PATH_MAX];
    RQ_TRY(cli_model_path(demo, NULL, err));
    RQ_TRY(check_family(c, demo, "The demo model", V4_MIXES, err));
    const rq_path later = rq_path_format("%s/tiny-v41", rq_path_parent(demo).text);
    return check_family(c, later.text, "The demo model of V4.1", V41_MIXES, err);
}

rq_status cli_check(int argc, char **argv, rq_error *err)
{
    checking c = {0};
    parse(&c, argc, argv);
    if (c.model.synthetic.name)
        RQ_TRY(check_mix(&c, c.model.synthetic.name, true, err));
    else if (c.model.path)
        RQ_TRY(open_and_check(&c, &c.model, "Your model", false, err));
    else
        RQ_TRY(check_both_families(&c, err));

    if (!c.failed) {
        printf("\nPASSED: the %s agrees with the reference.\n", c.device);
        return RQ_OK;
    }
    printf("\nFAILED: the %s went wrong on %d of %d models.\n", c.device, c.failed, c.checked);
    fflush(stdout);
    return rq_fail(err, RQ_ERR_DEVICE, "the check failed; please put its report in a bug report");
}
