/* What a user may have meant by a word that the program does not know. */
#ifndef RQ_CLI_HINTS_H
#define RQ_CLI_HINTS_H

#include "base/common.h"

/* A flag of llama.cpp's programs, or of vLLM's. */
typedef struct {
    const char *spellings; /* separated by spaces */
    const char *option;    /* our name for it, or NULL if none is needed */
    const char *note;      /* why none is needed, or how ours differs; or NULL */
} cli_foreign_flag;

/* `flag` has its dashes, and may have _ for -. NULL if it is not known. */
const cli_foreign_flag *cli_find_foreign_flag(const char *flag, const char *command);

/* Keeps the name that `word` is most likely a slip for. Set `word` and zero the rest. */
typedef struct {
    const char *word;
    const char *name; /* NULL while none is near enough */
    int slips;
} cli_guess;

void cli_guess_consider(cli_guess *guess, const char *name);

#endif
