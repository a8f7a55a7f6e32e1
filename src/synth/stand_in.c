#include "synth/stand_in.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/chat_literals.h"

enum {
    LETTERS = 26,
    SLOT_BYTES = 16, /* for a token or a merge: a million words need only five letters */
    FIRST_PRINTING = '!',
    PRINTING_BYTES = 188,
    SPACE_ID = RQ_FIRST_BYTE_ID + PRINTING_BYTES + ' ',
    LETTER_A_ID = RQ_FIRST_BYTE_ID + 'a' - FIRST_PRINTING,
};

static const char *const first_markers[RQ_FIRST_BYTE_ID] = {RQ_BOS, RQ_EOS, RQ_PAD};
static const char *const last_markers[] = {RQ_USER,        RQ_ASSISTANT, RQ_THINK_OPEN,
                                           RQ_THINK_CLOSE, RQ_DSML,      RQ_LATEST_REMINDER};

/* The byte alphabet in order of id: U+0021-007E, U+00A1-00AC, then U+00AE-0143. */
static rq_string byte_symbol(char *slot, int index)
{
    int code = FIRST_PRINTING + index;
    code += code > 0x7E ? 0xA1 - 0x7F : 0;
    code += code > 0xAC;
    if (code < 0x80)
        return (rq_string){slot, (size_t)snprintf(slot, SLOT_BYTES, "%c", code)};
    const int size = snprintf(slot, SLOT_BYTES, "%c%c", 0xC0 | code >> 6, 0x80 | (code & 63));
    return (rq_string){slot, (size_t)size};
}

/* Each merge adds a letter to a stem: the space, the letters, then the merged tokens in turn. */
static void make_merge(rq_vocabulary *out, char *slots, int rank)
{
    const int place = rank / LETTERS - 1;
    const int stem_id = place < 0         ? SPACE_ID
                        : place < LETTERS ? LETTER_A_ID + place
                                          : RQ_FIRST_MERGE_ID + place - LETTERS;
    const rq_string stem = out->tokens[stem_id];
    const int letter = 'a' + rank % LETTERS;
    snprintf(slots, SLOT_BYTES, "%.*s%c", (int)stem.size, stem.data, letter);
    snprintf(slots + SLOT_BYTES, SLOT_BYTES, "%.*s %c", (int)stem.size, stem.data, letter);
    out->tokens[RQ_FIRST_MERGE_ID + rank] = (rq_string){slots, stem.size + 1};
    out->merges[rank] = (rq_string){slots + SLOT_BYTES, stem.size + 2};
}

static void add_markers(rq_vocabulary *out, int first_id, const char *const *markers, int count)
{
    for (int i = 0; i < count; i++) {
        out->tokens[first_id + i] = (rq_string){markers[i], strlen(markers[i])};
        out->added[first_id + i] = true;
    }
}

rq_status rq_stand_in_vocabulary(rq_vocabulary *out, int tokens, const rq_chat_format *format,
                                 rq_error *err)
{
    const int merges =
        tokens - RQ_FIRST_MERGE_ID - (format->system != NULL) - (int)RQ_COUNT(last_markers);
    RQ_TRY(rq_vocabulary_allocate(out, tokens, merges, err));
    char *slots = out->text = calloc((size_t)tokens + (size_t)merges, SLOT_BYTES);
    if (!slots) {
        rq_vocabulary_free(out);
        return rq_fail_memory(err);
    }
    add_markers(out, 0, first_markers, RQ_FIRST_BYTE_ID);
    for (int id = RQ_FIRST_BYTE_ID; id < RQ_FIRST_MERGE_ID; id++, slots += SLOT_BYTES)
        out->tokens[id] = byte_symbol(slots, id - RQ_FIRST_BYTE_ID);
    for (int rank = 0; rank < merges; rank++, slots += 2 * SLOT_BYTES)
        make_merge(out, slots, rank);
    if (format->system)
        add_markers(out, RQ_FIRST_MERGE_ID + merges, &format->system, 1);
    add_markers(out, tokens - (int)RQ_COUNT(last_markers), last_markers, RQ_COUNT(last_markers));
    return RQ_OK;
}
