#include "text/tokenizer/split.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"

/* From DeepSeek's tokenizer.json. Each pattern cuts the pieces of the one before: a match is a
 * piece, and so is each stretch between matches. */
static const char *const PATTERNS[] = {
    "\\p{N}{1,3}",
    "[\\x{4E00}-\\x{9FA5}\\x{3040}-\\x{30FF}]+",
    ("[!-/:-@\\[-`{-~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
     "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"),
};
enum { STAGES = RQ_COUNT(PATTERNS) };

/* DeepSeek's tokenizer classes characters by Unicode 16, and PCRE2 10.42 by Unicode 14. So the
 * patterns run over a copy in which each character that they class differently is swapped for an
 * old one of the right class and the same length. */
typedef enum { LETTER, MARK, NUMBER, SIGN, OTHER } character_class;

/* By class: one of three bytes, and one of four. */
static const char *const STAND_INS[][2] = {
    [LETTER] = {"\u0905", "\U00010400"}, [MARK] = {"\u0901", "\U000101FD"},
    [NUMBER] = {"\u0966", "\U00010107"}, [SIGN] = {"\u2190", "\U0001F600"},
    [OTHER] = {"\u200B", "\U000E0001"},
};

typedef struct {
    int32_t first, last;
    character_class kind;
} character_range;

/* What Unicode 15 and 16 added, and U+180E, which only PCRE2 takes for white space. */
static const character_range RECLASSED[] = {
    {0x897, 0x897, MARK},       {0xCF3, 0xCF3, MARK},       {0xECE, 0xECE, MARK},
    {0x180E, 0x180E, OTHER},    {0x1B4E, 0x1B4F, SIGN},     {0x1B7F, 0x1B7F, SIGN},
    {0x1C89, 0x1C8A, LETTER},   {0x2427, 0x2429, SIGN},     {0x2FFC, 0x2FFF, SIGN},
    {0x31E4, 0x31E5, SIGN},     {0x31EF, 0x31EF, SIGN},     {0xA7CB, 0xA7CD, LETTER},
    {0xA7DA, 0xA7DC, LETTER},   {0x105C0, 0x105F3, LETTER}, {0x10D40, 0x10D49, NUMBER},
    {0x10D4A, 0x10D65, LETTER}, {0x10D69, 0x10D6D, MARK},   {0x10D6E, 0x10D6E, SIGN},
    {0x10D6F, 0x10D85, LETTER}, {0x10D8E, 0x10D8F, SIGN},   {0x10EC2, 0x10EC4, LETTER},
    {0x10EFC, 0x10EFF, MARK},   {0x1123F, 0x11240, LETTER}, {0x11241, 0x11241, MARK},
    {0x11380, 0x11389, LETTER}, {0x1138B, 0x1138B, LETTER}, {0x1138E, 0x1138E, LETTER},
    {0x11390, 0x113B5, LETTER}, {0x113B7, 0x113B7, LETTER}, {0x113B8, 0x113C0, MARK},
    {0x113C2, 0x113C2, MARK},   {0x113C5, 0x113C5, MARK},   {0x113C7, 0x113CA, MARK},
    {0x113CC, 0x113D0, MARK},   {0x113D1, 0x113D1, LETTER}, {0x113D2, 0x113D2, MARK},
    {0x113D3, 0x113D3, LETTER}, {0x113D4, 0x113D5, SIGN},   {0x113D7, 0x113D8, SIGN},
    {0x113E1, 0x113E2, MARK},   {0x116D0, 0x116E3, NUMBER}, {0x11B00, 0x11B09, SIGN},
    {0x11BC0, 0x11BE0, LETTER}, {0x11BE1, 0x11BE1, SIGN},   {0x11BF0, 0x11BF9, NUMBER},
    {0x11F00, 0x11F01, MARK},   {0x11F02, 0x11F02, LETTER}, {0x11F03, 0x11F03, MARK},
    {0x11F04, 0x11F10, LETTER}, {0x11F12, 0x11F33, LETTER}, {0x11F34, 0x11F3A, MARK},
    {0x11F3E, 0x11F42, MARK},   {0x11F43, 0x11F4F, SIGN},   {0x11F50, 0x11F59, NUMBER},
    {0x11F5A, 0x11F5A, MARK},   {0x1342F, 0x1342F, LETTER}, {0x13440, 0x13440, MARK},
    {0x13441, 0x13446, LETTER}, {0x13447, 0x13455, MARK},   {0x13460, 0x143FA, LETTER},
    {0x16100, 0x1611D, LETTER}, {0x1611E, 0x1612F, MARK},   {0x16130, 0x16139, NUMBER},
    {0x16D40, 0x16D6C, LETTER}, {0x16D6D, 0x16D6F, SIGN},   {0x16D70, 0x16D79, NUMBER},
    {0x18CFF, 0x18CFF, LETTER}, {0x1B132, 0x1B132, LETTER}, {0x1B155, 0x1B155, LETTER},
    {0x1CC00, 0x1CCEF, SIGN},   {0x1CCF0, 0x1CCF9, NUMBER}, {0x1CD00, 0x1CEB3, SIGN},
    {0x1D2C0, 0x1D2D3, NUMBER}, {0x1DF25, 0x1DF2A, LETTER}, {0x1E030, 0x1E06D, LETTER},
    {0x1E08F, 0x1E08F, MARK},   {0x1E4D0, 0x1E4EB, LETTER}, {0x1E4EC, 0x1E4EF, MARK},
    {0x1E4F0, 0x1E4F9, NUMBER}, {0x1E5D0, 0x1E5ED, LETTER}, {0x1E5EE, 0x1E5EF, MARK},
    {0x1E5F0, 0x1E5F0, LETTER}, {0x1E5F1, 0x1E5FA, NUMBER}, {0x1E5FF, 0x1E5FF, SIGN},
    {0x1F6DC, 0x1F6DC, SIGN},   {0x1F774, 0x1F776, SIGN},   {0x1F77B, 0x1F77F, SIGN},
    {0x1F7D9, 0x1F7D9, SIGN},   {0x1F8B2, 0x1F8BB, SIGN},   {0x1F8C0, 0x1F8C1, SIGN},
    {0x1FA75, 0x1FA77, SIGN},   {0x1FA87, 0x1FA89, SIGN},   {0x1FA8F, 0x1FA8F, SIGN},
    {0x1FAAD, 0x1FAAF, SIGN},   {0x1FABB, 0x1FABF, SIGN},   {0x1FAC6, 0x1FAC6, SIGN},
    {0x1FACE, 0x1FACF, SIGN},   {0x1FADA, 0x1FADC, SIGN},   {0x1FADF, 0x1FADF, SIGN},
    {0x1FAE8, 0x1FAE9, SIGN},   {0x1FAF7, 0x1FAF8, SIGN},   {0x1FBCB, 0x1FBEF, SIGN},
    {0x2B739, 0x2B739, LETTER}, {0x2EBF0, 0x2EE5D, LETTER}, {0x31350, 0x323AF, LETTER},
};

struct rq_splitter {
    pcre2_code *patterns[STAGES];
    pcre2_match_context *limits;
};

typedef struct {
    const rq_splitter *splitter;
    const char *text;
    const char *subject; /* `text`, or its copy with stand-ins */
    pcre2_match_data *match;
    rq_piece_visitor visit;
    void *user;
    rq_error *err;
} split_job;

rq_status rq_splitter_open(rq_splitter **out, rq_error *err)
{
    rq_splitter *splitter = *out = calloc(1, sizeof *splitter);
    if (!splitter)
        return rq_fail_memory(err);
    splitter->limits = pcre2_match_context_create(NULL);
    bool ready = splitter->limits != NULL;
    for (int stage = 0; ready && stage < STAGES; stage++) {
        int code;
        PCRE2_SIZE offset;
        splitter->patterns[stage] =
            pcre2_compile((PCRE2_SPTR)PATTERNS[stage], PCRE2_ZERO_TERMINATED, PCRE2_UTF | PCRE2_UCP,
                          &code, &offset, NULL);
        ready = splitter->patterns[stage] != NULL;
        if (ready) /* If this fails, PCRE2 interprets the pattern. */
            pcre2_jit_compile(splitter->patterns[stage], PCRE2_JIT_COMPLETE);
    }
    if (!ready) {
        rq_splitter_close(splitter);
        *out = NULL;
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "cannot compile the tokenizer's patterns; PCRE2 must have Unicode support");
    }
    /* The patterns take linear time, but megabytes of white space pass the default limit. */
    pcre2_set_match_limit(splitter->limits, UINT32_MAX);
    return RQ_OK;
}

void rq_splitter_close(rq_splitter *splitter)
{
    if (!splitter)
        return;
    for (int stage = 0; stage < STAGES; stage++)
        pcre2_code_free(splitter->patterns[stage]);
    pcre2_match_context_free(splitter->limits);
    free(splitter);
}

static int compare_with_range(const void *key, const void *element)
{
    const int32_t code = *(const int32_t *)key;
    const character_range *range = element;
    return (code > range->last) - (code < range->first);
}

/* Leaves `copy` empty if the text needs no stand-in. */
static void substitute(rq_buffer *copy, const char *text, size_t size)
{
    for (size_t at = 0, length; at < size; at += length) {
        length = rq_utf8_length((uint8_t)text[at]);
        if (length < 3)
            continue;
        int32_t code;
        rq_utf8_read(&code, text + at, length);
        const character_range *range =
            bsearch(&code, RECLASSED, RQ_COUNT(RECLASSED), sizeof *range, compare_with_range);
        if (range && !copy->size)
            rq_buffer_append(copy, text, size);
        if (range && !copy->failed)
            memcpy(copy->data + at, STAND_INS[range->kind][length - 3], length);
    }
}

static rq_status split_stage(const split_job *job, int stage, size_t begin, size_t end)
{
    if (begin == end)
        return RQ_OK;
    if (stage == STAGES)
        return job->visit(job->user, job->text + begin, end - begin, job->err);
    const PCRE2_SIZE *found = pcre2_get_ovector_pointer(job->match);
    while (begin < end) {
        const int result =
            pcre2_match(job->splitter->patterns[stage], (PCRE2_SPTR)job->subject + begin,
                        end - begin, 0, PCRE2_NO_UTF_CHECK, job->match, job->splitter->limits);
        if (result == PCRE2_ERROR_NOMATCH)
            break;
        if (result < 0)
            return rq_fail(job->err, RQ_ERR_MEMORY, "cannot split the text (PCRE2 error %d)",
                           result);
        const size_t first = begin + found[0], last = begin + found[1];
        RQ_TRY(split_stage(job, stage + 1, begin, first));
        RQ_TRY(split_stage(job, stage + 1, first, last));
        begin = last;
    }
    return split_stage(job, stage + 1, begin, end);
}

rq_status rq_split(const rq_splitter *splitter, const char *text, size_t size,
                   rq_piece_visitor visit, void *user, rq_error *err)
{
    rq_buffer copy = {0};
    substitute(&copy, text, size);
    const split_job job = {.splitter = splitter,
                           .text = text,
                           .subject = copy.size ? copy.data : text,
                           .match = pcre2_match_data_create(1, NULL),
                           .visit = visit,
                           .user = user,
                           .err = err};
    const rq_status status =
        copy.failed || !job.match ? rq_fail_memory(err) : split_stage(&job, 0, 0, size);
    pcre2_match_data_free(job.match);
    rq_buffer_free(&copy);
    return status;
}
