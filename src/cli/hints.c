#include "cli/hints.h"

#include <ctype.h>
#include <string.h>

// clang-format off
static const cli_foreign_flag FOREIGN_FLAGS[] = {
    {"-hf -hfr --hf-repo -hff --hf-file -mu --model-url", "model",
     "which takes OWNER/REPO:QUANT, or an address on Hugging Face"},
    {"--ctx-size --max-model-len --num-ctx", "context", NULL},
    {"--predict --n-predict --num-predict", "max-tokens", NULL},
    {"-np --max-num-seqs", "parallel", NULL},
    {"-b --batch-size -ub --ubatch-size --max-num-batched-tokens", "batch", NULL},
    {"-tb --threads-batch", "threads", NULL},
    {"-dev -mg --main-gpu", "device", "such as cuda:1"},
    {"--gpu-memory-utilization -fitt --fit-target", "gpu-memory", "which takes a size"},
    {"-s", "seed", NULL},
    {"--temperature", "temp", NULL},
    {"-sys --system-prompt", "system", NULL},
    {"-md --model-draft -hfd -hfrd --hf-repo-draft --spec-type", "draft",
     "but the model's own drafter is found without it"},
    {"--draft-max --draft-n", "draft-tokens", NULL},
    {"-cram", "cache-ram", NULL},
    {"--slot-save-path --prompt-cache", "cache-dir", NULL},
    {"-rea --reasoning --chat-template-kwargs", "think", "or --no-think, and --effort"},
    {"--reasoning-effort", "effort", NULL},
    {"-no-cnv --no-conversation", "raw", NULL},
    {"--repetition-penalty", "repeat-penalty", NULL},
    {"--served-model-name", "name", NULL},
    {"--no-webui", "no-page", NULL},
    {"--ssl-certfile", "ssl-cert-file", NULL},
    {"--ssl-keyfile", "ssl-key-file", NULL},
    {"--allowed-origins", "cors", NULL},
    {"-to", "timeout", NULL},
    {"-v --verbose -lv --verbosity --log-verbosity --log-timestamps --log-file --log-disable", NULL,
     "notices, times and the server's log always go to standard error, which the shell can redirect"},
    {"--threads-http", NULL, "each connection has a thread"},
    {"--repeat-last-n", NULL, "--repeat-penalty covers the whole prompt and reply"},
    {"--no-mmproj --no-mmproj-offload", NULL, "the model reads only text"},
    {"--hidethinking", NULL, "the reasoning goes to standard error"},
    {"-hft --hf-token", NULL, "the token is read from HF_TOKEN"},
    {"-ngl --gpu-layers --n-gpu-layers -ngld --gpu-layers-draft -ot --override-tensor -cmoe "
     "--cpu-moe -ncmoe --n-cpu-moe -fit --fit -nkvo --no-kv-offload", NULL,
     "the GPU is filled by itself, and experts that do not fit stay in RAM (--gpu-memory limits it)"},
    {"-ts --tensor-split -sm --split-mode -tp --tensor-parallel-size", NULL,
     "a model that is too large for one GPU is shared among all (--gpus and --split choose)"},
    {"-fa --flash-attn", NULL, "attention is always fused"},
    {"-ctk --cache-type-k -ctv --cache-type-v --kv-cache-dtype", NULL,
     "the model fixes the KV cache's types"},
    {"--jinja --no-jinja --chat-template --chat-template-file --reasoning-format --tool-call-parser "
     "--reasoning-parser --enable-auto-tool-choice", NULL,
     "the chat format, with its tools and reasoning, is built in"},
    {"--mmap --no-mmap --mlock --numa", NULL, "the memory plan decides how weights are held"},
    {"-cb --cont-batching -kvu --kv-unified", NULL, "requests always share batches and one KV cache"},
    {"--cache-reuse --cache-prompt --swa-full --ctx-checkpoints --enable-prefix-caching", NULL,
     "prompts are always cached"},
    {"--keep --context-shift --no-context-shift", NULL, "tokens are never dropped from the context"},
    {"--rope-scaling --rope-scale --rope-freq-base --yarn-orig-ctx", NULL,
     "the model's files state its RoPE settings"},
    {"--metrics --slots --props --webui", NULL, "the server's routes are always on"},
    {"--no-warmup --no-display-prompt --trust-remote-code", NULL, "Rorqual never does that"},
    {"-cnv --conversation -i --interactive -if --interactive-first -st --single-turn", NULL,
     "`rorqual chat` holds a conversation, and `rorqual run` answers once"},
};

/* Flags that other commands of ours have, but the server lacks. */
static const cli_foreign_flag FOREIGN_TO_SERVE[] = {
    {"-s --seed", NULL, "each request may give its own seed"},
    {"-sys --system --system-prompt", NULL, "each request gives its own system text"},
};
// clang-format on

static bool are_alike(char a, char b)
{
    return (a == '_' ? '-' : tolower((uint8_t)a)) == b;
}

static bool is_listed(const char *flag, const char *list)
{
    for (size_t size; *list; list += size + (list[size] == ' ')) {
        size = strcspn(list, " ");
        size_t same = 0;
        while (same < size && are_alike(flag[same], list[same]))
            same++;
        if (same == size && !flag[size])
            return true;
    }
    return false;
}

static const cli_foreign_flag *find_in(const cli_foreign_flag *table, size_t count,
                                       const char *flag)
{
    for (size_t i = 0; i < count; i++)
        if (is_listed(flag, table[i].spellings))
            return &table[i];
    return NULL;
}

const cli_foreign_flag *cli_find_foreign_flag(const char *flag, const char *command)
{
    const cli_foreign_flag *own = strcmp(command, "serve")
                                      ? NULL
                                      : find_in(FOREIGN_TO_SERVE, RQ_COUNT(FOREIGN_TO_SERVE), flag);
    return own ? own : find_in(FOREIGN_FLAGS, RQ_COUNT(FOREIGN_FLAGS), flag);
}

/* How many letters are added, dropped, changed or swapped with a neighbour; or `most` + 1. */
static int count_slips(const char *word, const char *name, int most)
{
    for (; *word && are_alike(*word, *name); word++)
        name++;
    if (!*word || !*name)
        return (int)RQ_MIN(strlen(word) + strlen(name), (size_t)most + 1);
    if (!most)
        return 1;
    const bool swapped = are_alike(word[0], name[1]) && are_alike(word[1], name[0]);
    const int tries[] = {count_slips(word + 1, name, most - 1),
                         count_slips(word, name + 1, most - 1),
                         count_slips(word + 1, name + 1, most - 1),
                         swapped ? count_slips(word + 2, name + 2, most - 1) : most};
    int least = most;
    for (size_t i = 0; i < RQ_COUNT(tries); i++)
        least = RQ_MIN(least, tries[i]);
    return 1 + least;
}

/* The start of a name counts as the worst of slips. */
void cli_guess_consider(cli_guess *guess, const char *name)
{
    enum { SHORTEST = 3, LONG_WORD = 6, MOST_SLIPS = 2 };
    const size_t size = strlen(guess->word);
    const int allowed = size < LONG_WORD ? 1 : MOST_SLIPS;
    int slips = count_slips(guess->word, name, allowed);
    if (size < SHORTEST || (slips > allowed && strncmp(guess->word, name, size) != 0))
        return;
    slips = slips > allowed ? MOST_SLIPS + 1 : slips;
    if (!guess->name || slips < guess->slips) {
        guess->name = name;
        guess->slips = slips;
    }
}
