#include "server/api/openai.h"

#include "server/json_writer.h"

/* Up to the inside of the list of choices. */
static void write_head(api_answer *a, const openai_names *names)
{
    api_write(&a->out, "{'id':'%r%r','object':%s,'created':%u,'model':%S,'choices':[",
              names->id_prefix, a->id, a->request->stream ? names->chunk : names->whole, a->created,
              a->model);
}

/* NULL while the choice goes on. */
static const char *finish_reason(const api_answer *a)
{
    static const char *const REASONS[] = {[API_END_OF_TURN] = "stop",
                                          [API_STOP_STRING] = "stop",
                                          [API_CALLS] = "tool_calls",
                                          [API_LENGTH] = "length",
                                          [API_CONTEXT_FULL] = "length"};
    return REASONS[a->ending];
}

/* llama.cpp's, which front ends show. The first token of a reply comes with the prompt's time. */
static void write_timings(api_answer *a)
{
    const rq_usage *u = &a->usage;
    const int computed = u->prompt_tokens - u->cached_tokens;
    api_write(&a->out,
              "'timings':{'cache_n':%d,'prompt_n':%d,'prompt_ms':%f,'prompt_per_second':%f,"
              "'predicted_n':%d,'predicted_ms':%f,'predicted_per_second':%f,'draft_n':%d,'draft_n_"
              "accepted':%d}",
              u->cached_tokens, computed, 1e3 * u->prefill_seconds, computed / u->prefill_seconds,
              u->generated_tokens, 1e3 * u->decode_seconds,
              RQ_MAX(u->generated_tokens - a->choice_count, 0) / u->decode_seconds,
              u->drafted_tokens, u->accepted_tokens);
}

/* With DeepSeek's two cache counts. */
static void write_usage(api_answer *a)
{
    const rq_usage *u = &a->usage;
    const int computed = u->prompt_tokens - u->cached_tokens;
    api_write(&a->out,
              "'usage':{'prompt_tokens':%d,'completion_tokens':%d,'total_tokens':%d,"
              "'prompt_tokens_details':{'cached_tokens':%d},'completion_tokens_details':{'"
              "reasoning_tokens':%d},"
              "'prompt_cache_hit_tokens':%d,'prompt_cache_miss_tokens':%d},",
              u->prompt_tokens, u->generated_tokens, u->prompt_tokens + u->generated_tokens,
              u->cached_tokens, a->reasoning_tokens, u->cached_tokens, computed);
    write_timings(a);
}

void openai_open_choice(api_answer *a, const openai_names *names)
{
    if (a->request->stream)
        api_begin_event(a, NULL);
    if (a->request->stream || !a->choice)
        write_head(a, names);
    api_write_comma(&a->out);
    api_write(&a->out, "{'index':%d,", a->choice);
}

/* After the last chunk that has a choice. */
static void end_stream(api_answer *a, const openai_names *names)
{
    if (a->request->stream_usage) {
        api_begin_event(a, NULL);
        write_head(a, names);
        api_write(&a->out, "],");
        write_usage(a);
        api_close_event(a);
    }
    api_begin_event(a, NULL);
    api_write(&a->out, "[DONE]");
    api_end_event(a);
}

void openai_close_choice(api_answer *a, const openai_names *names)
{
    const bool ended = a->ending != API_UNFINISHED;
    api_write(&a->out, ",'finish_reason':%s}", finish_reason(a));
    if (a->request->stream) {
        api_write(&a->out, "]");
        if (ended && !a->request->stream_usage) {
            api_write(&a->out, ",");
            write_timings(a);
        }
        api_close_event(a);
        if (ended && api_is_last_choice(a))
            end_stream(a, names);
    } else if (api_is_last_choice(a)) {
        api_write(&a->out, "],");
        write_usage(a);
        api_write(&a->out, "}");
    }
}

void openai_fail(api_answer *a, const api_problem *problem)
{
    api_begin_event(a, NULL);
    api_write_problem(&a->out, problem, API_OPENAI);
    api_end_event(a);
}
