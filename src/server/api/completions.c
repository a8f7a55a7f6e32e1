/* OpenAI's /v1/completions: raw text, and the scores that evaluation harnesses read. */
#include "base/utf8.h"
#include "server/api/format.h"
#include "server/api/openai.h"
#include "server/api/settings.h"
#include "server/json_writer.h"

static const openai_names NAMES = {"cmpl-", "text_completion", "text_completion"};

enum { DEFAULT_MAX_TOKENS = 16, MAX_PROMPTS = 1024 };

static void read_request(api_request *r)
{
    json_object *prompt = rq_json_get(r->body, "prompt");
    const bool several = rq_json_length(prompt) &&
                         !json_object_is_type(json_object_array_get_idx(prompt, 0), json_type_int);
    r->prompts = several ? prompt : api_keep(r, json_object_new_array());
    if (!several && r->prompts)
        json_object_array_add(r->prompts, json_object_get(prompt));
    if (rq_json_length(r->prompts) > MAX_PROMPTS)
        api_refuse(r, "prompt", "one request takes up to %d prompts", MAX_PROMPTS);

    api_refuse_fields(r, r->body, (const char *const[]){"suffix", "tools", NULL});
    r->max_tokens = DEFAULT_MAX_TOKENS;
    api_read_generation(r, r->body);
    api_read_format(r);
    api_read_flag(r, &r->echo, r->body, "echo");
    api_read_integer(r, &r->top_logprobs, r->body, "logprobs", 0, API_MAX_TOP_LOGPROBS);
}

static rq_string piece_of(const api_answer *a, rq_scored_token scored)
{
    return rq_tokenizer_piece(a->tokenizer, scored.token);
}

/* Tokens that are parts of characters may be spelled alike; the likeliest keeps the key. */
static void write_top(api_answer *a, const api_score *score)
{
    rq_buffer keys[API_MAX_TOP_LOGPROBS] = {0};
    api_write(&a->out, "{");
    for (int rank = 0; rank < score->top_count; rank++) {
        const rq_string piece = piece_of(a, score->top[rank]);
        rq_utf8_repair(&keys[rank], piece.data, piece.size, false);
        int same = 0;
        while (rq_string_compare(rq_string_in(&keys[same]), rq_string_in(&keys[rank])))
            same++;
        if (same == rank)
            api_write(&a->out, rank ? ",%S:%f" : "%S:%f", rq_string_in(&keys[rank]),
                      score->top[rank].logprob);
    }
    api_write(&a->out, "}");
    for (int rank = 0; rank < score->top_count; rank++)
        rq_buffer_free(&keys[rank]);
}

typedef enum { TOKENS, TOKEN_LOGPROBS, TOP_LOGPROBS, TEXT_OFFSET, COLUMNS } column;

static void write_cell(api_answer *a, const api_score *score, column which)
{
    const rq_string piece = piece_of(a, score->chosen);
    api_write_comma(&a->out);
    if (which == TOKENS) {
        api_write(&a->out, "%S", piece);
    } else if (which == TEXT_OFFSET) {
        api_write(&a->out, "%u", a->characters);
        for (size_t i = 0; i < piece.size; i++)
            a->characters += rq_utf8_length((uint8_t)piece.data[i]) > 0;
    } else if (score->unscored) {
        api_write(&a->out, "null");
    } else if (which == TOKEN_LOGPROBS) {
        api_write(&a->out, "%f", score->chosen.logprob);
    } else {
        write_top(a, score);
    }
}

/* What follows a choice's text: the scores not yet written, and how it ended. */
static void write_choice_end(api_answer *a)
{
    static const char *const KEYS[COLUMNS] = {"tokens", "token_logprobs", "top_logprobs",
                                              "text_offset"};
    const bool scored = a->request->top_logprobs != API_NO_LOGPROBS;
    api_write(&a->out, scored ? ",'logprobs':{" : ",'logprobs':null");
    for (column which = 0; scored && which < COLUMNS; which++) {
        api_write(&a->out, "%s:[", KEYS[which]);
        for (size_t i = a->scores_written; i < api_score_count(a); i++)
            write_cell(a, api_score_number(a, i), which);
        api_write(&a->out, which + 1 < COLUMNS ? "]," : "]}");
    }
    a->scores_written = api_score_count(a);
    openai_close_choice(a, &NAMES);
}

static void write_whole(api_answer *a)
{
    openai_open_choice(a, &NAMES);
    api_write(&a->out, "'text':");
    api_write_joined(a, RQ_PART_CONTENT);
    write_choice_end(a);
}

static void write_text_chunk(api_answer *a, const api_item *item, rq_string text)
{
    (void)item;
    openai_open_choice(a, &NAMES);
    api_write(&a->out, "'text':%S", text);
    write_choice_end(a);
}

static void write_empty_chunk(api_answer *a)
{
    write_text_chunk(a, NULL, rq_string_of(""));
}

const api_protocol API_COMPLETIONS = {
    .read = read_request,
    .has_choices = true,
    .write_whole = write_whole,
    .stream_type = API_EVENT_STREAM,
    .add_text = write_text_chunk,
    .end_choice = write_empty_chunk,
    .beat = write_empty_chunk,
    .fail = openai_fail,
};
