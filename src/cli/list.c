/* `rorqual list`: the models that have been pulled. */
#include <stdio.h>
#include <string.h>

#include "base/units.h"
#include "cli/advice.h"
#include "cli/commands.h"
#include "cli/download.h"
#include "cli/options.h"
#include "cli/terminal.h"
#include "server/json_writer.h"

static void collect(void *models, const hub_pulled *model)
{
    rq_buffer_append(models, model, sizeof *model);
}

static void print_names(const hub_pulled *models, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (cli_is_named_alone(&models[i]))
            puts(models[i].name.text);
}

static rq_status print_json(const hub_pulled *models, size_t count, rq_error *err)
{
    rq_buffer out = {0};
    api_write(&out, "[");
    for (const hub_pulled *model = models; model < models + count; model++) {
        if (!model->path.text[0])
            continue;
        api_write_comma(&out);
        api_write(&out, "{'name':%s,'revision':%s,'bytes':%u,'pulled':%s,'path':%s}",
                  model->name.text, model->revision.text, model->bytes, api_date(model->time).text,
                  model->path.text);
    }
    api_write(&out, "]\n");
    return cli_print_and_free(&out, err);
}

static void print_table(const hub_pulled *models, size_t count)
{
    int width = 0;
    for (size_t i = 0; i < count; i++)
        width = RQ_MAX(width, models[i].path.text[0] ? (int)strlen(models[i].name.text) : 0);
    if (width) {
        printf("%-*s  %10s  %-10s  %s\n", width, "NAME", "SIZE", "PULLED", "REVISION");
    } else {
        cli_notice("no model has been pulled");
        cli_advise(&(rq_plan_request){0}, NULL);
    }
    for (const hub_pulled *model = models; model < models + count; model++) {
        char day[sizeof "2000-01-01"] = "";
        strftime(day, sizeof day, "%F", localtime_r(&model->time, &(struct tm){0}));
        if (model->path.text[0])
            cli_printf(stdout, "%-*s  %10s  %s  %s\n", width, model->name.text,
                       rq_size((double)model->bytes).text, day, model->revision.text);
    }
    fflush(stdout);
    for (const hub_pulled *rest = models; rest < models + count; rest++)
        if (!rest->path.text[0])
            cli_notice("%s has %s of unfinished downloads, older versions or other files; `rorqual "
                       "rm --all %s` removes the whole repository",
                       rest->name.text, rq_size((double)rest->bytes).text, rest->name.text);
}

rq_status cli_list(int argc, char **argv, rq_error *err)
{
    bool names = false, json = false;
    const cli_option table[] = {
        {"names", 0, NULL, "Print only the names, one on each line", .on = &names},
        {"json", 0, NULL, "Print a JSON list, with each model's path", .on = &json},
    };
    cli_parser parser = {.usage = "[OPTIONS]",
                         .about = "Lists the models that have been pulled. It needs no network."};
    cli_add_options(&parser, table, RQ_COUNT(table));
    cli_parse(&parser, argc, argv);
    if (names && json)
        return rq_fail(err, RQ_ERR_ARGUMENT, "give either --names or --json, not both");

    rq_buffer found = {0};
    rq_status status = cli_list_pulled(collect, &found, err);
    if (found.failed)
        status = rq_fail_memory(err);
    const hub_pulled *models = (const hub_pulled *)found.data;
    const size_t count = found.size / sizeof *models;
    if (status == RQ_OK && json)
        status = print_json(models, count, err);
    else if (status == RQ_OK)
        (names ? print_names : print_table)(models, count);
    rq_buffer_free(&found);
    return status;
}
