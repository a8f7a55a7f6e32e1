#include "server/api/answer.h"

#include <inttypes.h>
#include <stdio.h>
#include <time.h>

#include "base/os.h"
#include "server/json_writer.h"
#include "text/json_text.h"

static void make_id(char id[API_ID_SIZE])
{
    snprintf(id, API_ID_SIZE, "%016" PRIx64 "%08" PRIx32, rq_random_seed(),
             (uint32_t)rq_random_seed());
}

static void begin_choice(api_answer *a)
{
    a->ending = API_UNFINISHED;
    if (a->request->stream && a->protocol->begin_choice)
        a->protocol->begin_choice(a);
}

void api_answer_begin(api_answer *a)
{
    a->created = (uint64_t)time(NULL);
    begin_choice(a);
}

int api_item_count(const api_answer *a)
{
    return (int)(a->items.size / sizeof(api_item));
}

const api_item *api_item_number(const api_answer *a, int index)
{
    return (const api_item *)a->items.data + index;
}

const api_item *api_next_item(const api_answer *a, const api_item *item)
{
    for (int i = item ? item->index + 1 : 0; i < api_item_count(a); i++)
        if (!api_item_number(a, i)->cut)
            return api_item_number(a, i);
    return NULL;
}

bool api_is_last_choice(const api_answer *a)
{
    return a->choice + 1 == a->choice_count;
}

static api_item *latest_item(const api_answer *a)
{
    return a->items.size ? (api_item *)a->items.data + api_item_count(a) - 1 : NULL;
}

static void close_item(api_answer *a)
{
    if (a->request->stream && a->protocol->close_item && latest_item(a))
        a->protocol->close_item(a, latest_item(a));
}

static api_item *open_item(api_answer *a, rq_part kind, rq_string name)
{
    close_item(a);
    api_item *item = rq_buffer_extend(&a->items, sizeof *item);
    if (!item)
        return NULL;
    *item = (api_item){.kind = kind, .index = api_item_count(a) - 1, .cut = kind == RQ_PART_CALL};
    make_id(item->id);
    rq_buffer_append(&item->name, name.data, name.size);
    a->call_count += kind == RQ_PART_CALL;
    if (a->request->stream && a->protocol->open_item)
        a->protocol->open_item(a, item);
    return item;
}

void api_answer_add(api_answer *a, rq_part part, rq_string text)
{
    api_item *item = latest_item(a);
    if (part == RQ_PART_CALL)
        item = open_item(a, part, text);
    else if (part < RQ_PART_CALL && (!item || item->kind != part))
        item = open_item(a, part, rq_string_of(""));
    if (item && part == RQ_PART_CALL_END) {
        item->cut = false;
    } else if (item && part != RQ_PART_CALL) {
        rq_buffer_append(&item->text, text.data, text.size);
        if (a->request->stream)
            a->protocol->add_text(a, item, text);
    }
    a->out.failed |= !item || item->text.failed || item->name.failed;
}

size_t api_score_size(const api_request *request)
{
    return sizeof(api_score) + (size_t)RQ_MAX(request->top_logprobs, 0) * sizeof(rq_scored_token);
}

size_t api_score_count(const api_answer *a)
{
    return a->scores.size / api_score_size(a->request);
}

const api_score *api_score_number(const api_answer *a, size_t index)
{
    return (const api_score *)(a->scores.data + index * api_score_size(a->request));
}

static void clear_choice(api_answer *a)
{
    for (api_item *item; (item = latest_item(a));
         rq_buffer_truncate(&a->items, a->items.size - sizeof *item)) {
        rq_buffer_free(&item->text);
        rq_buffer_free(&item->name);
    }
    rq_buffer_truncate(&a->scores, 0);
    a->scores_written = a->characters = 0;
    a->call_count = 0;
}

void api_answer_end_choice(api_answer *a, api_ending ending)
{
    close_item(a);
    a->ending = ending;
    (a->request->stream ? a->protocol->end_choice : a->protocol->write_whole)(a);
    a->out.failed |= a->scores.failed;
    clear_choice(a);
    if (++a->choice < a->choice_count)
        begin_choice(a);
}

void api_answer_free(api_answer *a)
{
    clear_choice(a);
    rq_buffer_free(&a->items);
    rq_buffer_free(&a->scores);
    rq_buffer_free(&a->out);
}

void api_write_joined(api_answer *a, rq_part kind)
{
    api_write(&a->out, "'");
    for (int i = 0; i < api_item_count(a); i++)
        if (api_item_number(a, i)->kind == kind)
            rq_json_escape(&a->out, rq_string_in(&api_item_number(a, i)->text));
    api_write(&a->out, "'");
}

/* Leaves the object open. */
static void write_token(api_answer *a, rq_scored_token scored)
{
    const rq_string piece = rq_tokenizer_piece(a->tokenizer, scored.token);
    api_write_comma(&a->out);
    api_write(&a->out, "{'token':%S,'logprob':%f,'bytes':[", piece, scored.logprob);
    for (size_t i = 0; i < piece.size; i++)
        api_write(&a->out, i ? ",%d" : "%d", (uint8_t)piece.data[i]);
    api_write(&a->out, "]");
}

void api_write_scores(api_answer *a, bool reasoning)
{
    for (size_t i = a->scores_written; i < api_score_count(a); i++) {
        const api_score *score = api_score_number(a, i);
        if (score->reasoning != reasoning ||
            rq_tokenizer_is_control(a->tokenizer, score->chosen.token))
            continue;
        write_token(a, score->chosen);
        api_write(&a->out, ",'top_logprobs':[");
        for (int rank = 0; rank < score->top_count; rank++) {
            write_token(a, score->top[rank]);
            api_write(&a->out, "}");
        }
        api_write(&a->out, "]}");
    }
}

void api_begin_event(api_answer *a, const char *name)
{
    if (name)
        rq_buffer_printf(&a->out, "event: %s\n", name);
    rq_buffer_puts(&a->out, "data: ");
}

void api_end_event(api_answer *a)
{
    rq_buffer_puts(&a->out, "\n\n");
    a->events++;
}

void api_open_event(api_answer *a, const char *type)
{
    api_begin_event(a, type);
    api_write(&a->out, "{'type':%s", type);
}

void api_close_event(api_answer *a)
{
    api_write(&a->out, "}");
    api_end_event(a);
}
