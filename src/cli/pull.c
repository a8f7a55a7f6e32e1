/* `rorqual pull`: a model from the Hugging Face Hub. */
#include "cli/pull.h"

#include <stdio.h>

#include "cli/advice.h"
#include "cli/commands.h"
#include "cli/describe.h"
#include "cli/download.h"
#include "cli/terminal.h"

static rq_status describe(const hub_outline *outline, const void *options, rq_error *err)
{
    return cli_describe_outline(outline, options, err);
}

rq_status cli_describe_unpulled(const cli_model_options *options, rq_error *err)
{
    return cli_look(cli_hub_request(options->path), describe, options, err);
}

rq_status cli_pull(int argc, char **argv, rq_error *err)
{
    hub_request request = cli_hub_request(NULL);
    bool dry_run = false;
    cli_parser parser = {
        .usage = "OWNER/REPO[:QUANT] [OPTIONS]",
        .about =
            "Downloads a model and its drafter into Hugging Face's cache, and prints its path.\n"
            "Files that are there already are checked, and repaired. QUANT is the end of a\n"
            "GGUF's name, such as Q2_K, or `official` for a checkpoint. It reads HF_TOKEN,\n"
            "HF_ENDPOINT, HF_HOME and HF_HUB_CACHE. The address of a repository or a file will do "
            "too.",
        .operand_name = "OWNER/REPO[:QUANT]",
        .operand = &request.name,
        .operand_is_optional = true,
    };
    const cli_option table[] = {
        {"dry-run", 0, NULL, "Fetch only the headers, and say whether the model would fit",
         .on = &dry_run},
        {"no-drafter", 0, NULL, "Do not fetch a GGUF's drafter", .on = &request.no_drafter},
        {"no-engram", 0, NULL, "Do not fetch a file that holds only V4.1's Engram tables",
         .on = &request.no_tables},
        {"revision", 0, "NAME", "A branch, a tag or a commit (default: main)",
         .text = &request.revision},
        {"timeout", 0, "SECONDS", "Ask again after this much silence (default: 30)",
         .integer = &request.patience, .min = 1},
    };
    cli_add_options(&parser, table, RQ_COUNT(table));
    cli_parse(&parser, argc, argv);
    if (!request.name) {
        cli_advise(&(rq_plan_request){0}, NULL);
        return rq_fail(err, RQ_ERR_ARGUMENT, "%s is missing; see 'rorqual pull --help'",
                       parser.operand_name);
    }
    RQ_TRY(cli_check_hub_name(request.name, err));
    if (dry_run)
        return cli_look(request, describe, &(cli_model_options){0}, err);
    rq_path path;
    RQ_TRY(cli_download(&path, request, err));
    cli_printf(stdout, "%s\n", path.text);
    return RQ_OK;
}
