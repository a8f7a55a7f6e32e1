/* The entry points of rorqual.h that only translate: its structs can never change, the engine's
 * may.
 */
#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "engine/generate.h"
#include "engine/startup.h"

const char *rq_version(void)
{
    return RQ_VERSION;
}

/* Copies a caller's sized struct, which may be NULL, over `out`, which holds the defaults. It may
 * be from the first release, where it had `first_size`, or from a later one, if it leaves the later
 * members zero. */
static rq_status read_sized(void *out, size_t size, size_t first_size, const void *given,
                            rq_error *err)
{
    if (!given)
        return RQ_OK;
    const size_t given_size = *(const size_t *)given;
    if (given_size < first_size)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "a struct's `size` is wrong; start it from its _INIT macro");
    for (size_t i = size; i < given_size; i++)
        if (((const uint8_t *)given)[i])
            return rq_fail(err, RQ_ERR_UNSUPPORTED, "an option needs a later release than %s",
                           RQ_VERSION);
    memcpy(out, given, RQ_MIN(size, given_size));
    return RQ_OK;
}

/* The place of `name` among `names`, or -1. */
static int find_name(const char *name, const char *const *names, size_t count)
{
    for (size_t i = 0; name && i < count; i++)
        if (strcmp(name, names[i]) == 0)
            return (int)i;
    return -1;
}

static rq_spill_options spill_of(const rq_engine_options *o)
{
    rq_spill_options spill = RQ_SPILL_DEFAULTS;
    spill.directory = o->cache_directory;
    if (o->cache_ram)
        spill.ram_bytes = o->cache_ram == RQ_NO_CACHE_RAM ? 0 : o->cache_ram;
    if (o->cache_disk)
        spill.disk_bytes = o->cache_disk;
    return spill;
}

static rq_status open_engine(rq_engine **out, const char *path, const rq_engine_options *options,
                             rq_error *err)
{
    rq_engine_options o = RQ_ENGINE_OPTIONS_INIT;
    RQ_TRY(read_sized(&o, sizeof o, offsetof(rq_engine_options, cache_ram), options, err));
    if (!path)
        return rq_fail(err, RQ_ERR_ARGUMENT, "the model's path is NULL");
    if (o.threads < 0 || o.context < 0 || o.streams < 0)
        return rq_fail(err, RQ_ERR_ARGUMENT, "threads, context and streams must not be negative");

    const rq_engine_settings settings = {
        .plan = {.device = o.device,
                 .threads = o.threads,
                 .exact = o.exact,
                 .gpu_memory = o.gpu_memory,
                 .host_memory = o.host_memory,
                 .unpinned = o.no_pin,
                 .context = o.context,
                 .sequences = o.streams,
                 .pool = o.streams > 1 ? RQ_POOL_LARGE : RQ_POOL_SMALL,
                 .placement = o.placement,
                 .counts_folder = o.cache_directory,
                 .ranks = {o.hosts, o.split, o.program, o.remote_program, o.gpus,
                           .interface_name = o.interface_name}},
        .draft = o.draft,
        .spill = spill_of(&o),
        .engram = o.engram,
    };
    rq_startup startup;
    RQ_TRY(rq_startup_prepare(&startup, path, &settings, err));
    return rq_engine_start(out, startup.model, &startup.plan, &startup.config, err);
}

rq_status rq_engine_open(rq_engine **out, const char *path, const rq_engine_options *options,
                         rq_error *err)
{
    rq_error failure; /* something may fail on the way to a success, such as a GPU before the CPU */
    *out = NULL;
    const rq_status status = open_engine(out, path, options, &failure);
    if (status != RQ_OK && err)
        *err = failure;
    return status;
}

static rq_end end_of(rq_finish finish)
{
    if (finish == RQ_FINISH_STOP)
        return RQ_END_COMPLETE;
    return finish == RQ_FINISH_CANCELLED ? RQ_END_STOPPED : RQ_END_LENGTH;
}

/* Continues `text`, or answers `chat` if that is not NULL. */
static rq_status generate(rq_result *out, rq_engine *engine, rq_chat *chat, rq_string text,
                          const rq_generate_options *options, rq_error *err)
{
    rq_generate_options o = RQ_GENERATE_OPTIONS_INIT;
    rq_result result = RQ_RESULT_INIT;
    RQ_TRY(read_sized(&o, sizeof o, sizeof o, options, err));
    RQ_TRY(read_sized(&result, sizeof result, sizeof result, out, err));
    if (chat)
        chat->thinking = o.thinking;
    const rq_generation generation = {
        .chat = chat,
        .text = text,
        .max_tokens = o.max_tokens,
        .sampling = {o.temperature, o.top_k, o.top_p, o.min_p, RQ_MODEL_DEFAULT, RQ_MODEL_DEFAULT,
                     RQ_MODEL_DEFAULT,
                     .seed = o.seed == RQ_RANDOM_SEED ? rq_random_seed() : o.seed},
        .on_answer = o.on_answer,
        .on_reasoning = o.on_reasoning,
        .user = o.user,
    };
    rq_outcome outcome;
    RQ_TRY(rq_generate(&outcome, engine, &generation, err));
    if (out)
        *out = (rq_result){result.size, end_of(outcome.finish), outcome.usage.prompt_tokens,
                           outcome.usage.cached_tokens, outcome.usage.generated_tokens};
    return RQ_OK;
}

static rq_status read_turns(rq_message *out, const rq_turn *turns, size_t count, rq_error *err)
{
    static const char *const ROLES[] = {
        [RQ_ROLE_SYSTEM] = "system", [RQ_ROLE_USER] = "user", [RQ_ROLE_ASSISTANT] = "assistant"};
    for (size_t i = 0; i < count; i++) {
        const int role = find_name(turns[i].role, ROLES, RQ_COUNT(ROLES));
        if (role < 0 || !turns[i].content)
            return rq_fail(err, RQ_ERR_ARGUMENT,
                           "turn %zu needs a content, and the role system, user or assistant", i);
        out[i] =
            (rq_message){.role = role, .content = {turns[i].content, strlen(turns[i].content)}};
    }
    return count ? RQ_OK : rq_fail(err, RQ_ERR_ARGUMENT, "the conversation is empty");
}

rq_status rq_generate_chat(rq_result *out, rq_engine *engine, const rq_turn *turns,
                           size_t turn_count, const rq_generate_options *options, rq_error *err)
{
    rq_message *messages = calloc(turn_count + 1, sizeof *messages);
    rq_chat chat = {.messages = messages, .message_count = turn_count};
    rq_status status =
        messages ? read_turns(messages, turns, turn_count, err) : rq_fail_memory(err);
    if (status == RQ_OK)
        status = generate(out, engine, &chat, (rq_string){0}, options, err);
    free(messages);
    return status;
}

rq_status rq_generate_text(rq_result *out, rq_engine *engine, const char *text, size_t size,
                           const rq_generate_options *options, rq_error *err)
{
    return generate(out, engine, NULL, (rq_string){text, size}, options, err);
}
