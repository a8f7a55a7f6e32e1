/* `rorqual rm`: removes a model that has been pulled. */
#include "base/units.h"
#include "cli/commands.h"
#include "cli/download.h"
#include "cli/options.h"
#include "cli/terminal.h"

rq_status cli_rm(int argc, char **argv, rq_error *err)
{
    hub_request request = cli_hub_request(NULL);
    bool all = false;
    const cli_option table[] = {
        {"revision", 0, "NAME", "The revision that it was pulled from (default: main)",
         .text = &request.revision},
        {"all", 0, NULL,
         "Remove all that the cache holds of OWNER/REPO: every model, unfinished downloads, older "
         "versions, and what other programs have fetched",
         .on = &all},
    };
    cli_parser parser = {
        .usage = "OWNER/REPO[:QUANT] [OPTIONS]",
        .about =
            "Removes a pulled model from Hugging Face's cache, by the name that `rorqual list` "
            "gives. Files that another model needs are kept.",
        .operand_name = "OWNER/REPO[:QUANT]",
        .operand = &request.name,
    };
    cli_add_options(&parser, table, RQ_COUNT(table));
    cli_parse(&parser, argc, argv);
    RQ_TRY(cli_check_hub_name(request.name, err));
    if (all && cli_was_given(&parser, "revision"))
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "--all removes every revision, so it takes no --revision");
    uint64_t freed;
    RQ_TRY(cli_remove_pulled(&freed, request, all, err));
    cli_notice("removed %s, which freed %s", request.name, rq_size((double)freed).text);
    return RQ_OK;
}
