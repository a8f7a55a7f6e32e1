/* rorqual synth: writes a model of real shape with random weights. */
#include "cli/commands.h"
#include "cli/options.h"
#include "cli/terminal.h"
#include "synth/synthetic.h"

enum { LEAST_VOCAB = 512 }; /* room for the bytes and the markers */

rq_status cli_synth(int argc, char **argv, rq_error *err)
{
    rq_synthetic_spec spec = {0};
    const char *path = NULL;
    int drafter = RQ_DRAFTER_NONE;
    cli_parser parser = {
        .usage = "PRESET:QUANT -o PATH [OPTIONS]",
        .about =
            "Writes a model of real shape with random weights, for timing and testing.\n"
            "Presets: flash, pro, tiny, v41, tiny-v41. Quants: q2, mxfp4, agentic-q2, mixed and\n"
            "mixed-iq2 give a GGUF; official gives a checkpoint folder.",
        .operand_name = "PRESET:QUANT",
        .operand = &spec.name,
    };
    const cli_option options[] = {
        {"output", 'o', "PATH", "the file or folder to write", .text = &path},
        {"layers", 0, "N", "how many layers (default: the preset's)", .integer = &spec.layers,
         .min = 1},
        {"experts", 0, "N", "routed experts in a layer (default: the preset's)",
         .integer = &spec.experts, .min = 1},
        {"vocab", 0, "N", "tokens in the vocabulary (default: the preset's)",
         .integer = &spec.vocab, .min = LEAST_VOCAB, .max = RQ_MAX_VOCABULARY},
        {"skewed", 0, NULL, "favour a fifth of them, as a trained model does", .on = &spec.skewed},
        {"engram-size", 0, "SIZE", "the size of V4.1's Engram tables together (default: 1G)",
         .bytes = &spec.engram_bytes},
        {"tokenizer", 0, "FILE", "a tokenizer.json (default: a stand-in with the chat markers)",
         .text = &spec.tokenizer},
        {"draft", 0, "none|mtp|dspark", "add a drafter; a GGUF's goes in a file beside it",
         .choice = &drafter},
        {"threads", 't', "N", "threads (default: all that this process may use)",
         .integer = &spec.threads, .min = 1},
    };
    cli_add_options(&parser, options, RQ_COUNT(options));
    cli_parse(&parser, argc, argv);
    spec.drafter = drafter;
    if (!path)
        return rq_fail(err, RQ_ERR_ARGUMENT, "say where to write the model, with -o PATH");

    cli_bar bar;
    const rq_status status = rq_synthetic_write(path, &spec, cli_bar_start(&bar, "Writing"), err);
    cli_bar_end(&bar);
    return status;
}
