/* `rorqual info`: the model, and its memory plan on this machine. */
#include <stdio.h>

#include "cli/advice.h"
#include "cli/commands.h"
#include "cli/describe.h"
#include "cli/download.h"
#include "cli/pull.h"

rq_status cli_info(int argc, char **argv, rq_error *err)
{
    cli_model_options o = {.synthetic.overlap_experts = true};
    const cli_option sequences = {"parallel",
                                  0,
                                  "N",
                                  "Plan as `serve` does for N requests at once, not as `run` does",
                                  .integer = &o.plan.sequences,
                                  .min = 1,
                                  .max = RQ_MAX_SEQUENCES};
    cli_parser parser = {
        .usage = "[OPTIONS]",
        .about = "Describes the model and its memory plan on this machine, reading no weights.\n"
                 "For OWNER/REPO[:QUANT] that has not been pulled, it fetches only the headers.",
    };
    cli_add_model_options(&parser, &o);
    cli_add_options(&parser, &sequences, 1);
    cli_add_options(&parser, &(cli_option){"json", 0, NULL, "Print one JSON object", .on = &o.json},
                    1);
    cli_add_draft_option(&parser, &o);
    cli_add_synthetic_options(&parser, &o);
    cli_parse(&parser, argc, argv);

    rq_draft_options draft; /* so that a wrong one is refused before any work */
    RQ_TRY(rq_draft_parse(&draft, o.draft, err));
    if (o.path && !o.synthetic.name && cli_is_unpulled(o.path))
        return cli_describe_unpulled(&o, err);
    rq_model *model;
    RQ_TRY(cli_open_weights(&model, &o, err));
    const rq_status status = cli_describe(model, &o, err);
    rq_model_close(model);
    if (status == RQ_OK && !o.path && !o.synthetic.name && fflush(stdout) == 0)
        cli_advise(&o.plan, NULL);
    return status;
}
