#include "engine/engine.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/host.h"
#include "base/units.h"
#include "engine/cache/files.h"
#include "engine/cache/key.h"
#include "engine/model_tokenizer.h"
#include "engine/scheduler.h"
#include "ranks/leader.h"

enum { DEFAULT_RAM_SHARE = 4 }; /* one part in this many of the free memory */
static const size_t DEFAULT_RAM_MOST = (size_t)8 << 30;

struct rq_engine {
    rq_model *model;
    rq_plan plan;
    rq_tokenizer *tokenizer;
    rq_backend *be;
    rq_scheduler *scheduler;
    rq_job_rules rules;
    pthread_t thread;
    bool started;

    pthread_mutex_t lock; /* over what follows; never held during a step */
    pthread_cond_t changed;
    TAILQ_HEAD(, rq_job) submitted;
    rq_statistics statistics;
    rq_error failure;
    bool closing;
};

/* Hands the scheduler its new jobs, waiting for some unless it is `busy`. False when closing. */
static bool receive(rq_engine *engine, bool busy)
{
    pthread_mutex_lock(&engine->lock);
    while (!busy && !engine->closing && TAILQ_EMPTY(&engine->submitted))
        pthread_cond_wait(&engine->changed, &engine->lock);
    for (rq_job *job; (job = TAILQ_FIRST(&engine->submitted));) {
        TAILQ_REMOVE(&engine->submitted, job, in_queue);
        rq_scheduler_add(engine->scheduler, job);
        engine->statistics.waiting++;
    }
    const bool open = !engine->closing;
    pthread_mutex_unlock(&engine->lock);
    return open;
}

static void publish(rq_engine *engine)
{
    const rq_statistics statistics = rq_scheduler_statistics(engine->scheduler);
    pthread_mutex_lock(&engine->lock);
    engine->statistics = statistics;
    engine->failure = *rq_scheduler_failure(engine->scheduler);
    pthread_mutex_unlock(&engine->lock);
}

static void *serve(void *user)
{
    rq_engine *engine = user;
    for (bool busy = false; receive(engine, busy);) {
        busy = rq_scheduler_step(engine->scheduler);
        publish(engine);
        rq_scheduler_conclude(engine->scheduler);
    }
    return NULL;
}

static double wall_clock(void *user)
{
    (void)user;
    return rq_seconds();
}

static rq_status settle_ram(size_t *ram_bytes, const rq_plan *plan, rq_error *err)
{
    rq_host host;
    rq_host_describe(&host, "");
    host.free_bytes -= RQ_MIN(host.free_bytes, rq_plan_host_bytes(plan));
    const bool one_memory = plan->on_host || plan->info.unified;
    const size_t most =
        plan->host_cap ? RQ_MIN(plan->host_spare, DEFAULT_RAM_MOST) : DEFAULT_RAM_MOST;
    if (*ram_bytes == RQ_DEFAULT_RAM)
        *ram_bytes = one_memory ? 0 : RQ_MIN(host.free_bytes / DEFAULT_RAM_SHARE, most);
    if (*ram_bytes > host.free_bytes)
        return rq_fail(err, RQ_ERR_MEMORY,
                       "the prefix cache cannot have %s of RAM: only %s is free; lower --cache-ram",
                       rq_size(*ram_bytes).text, rq_size(host.free_bytes).text);
    return RQ_OK;
}

static rq_status load(rq_engine *engine, const rq_plan *plan, const rq_engine_config *config,
                      rq_error *err)
{
    const rq_network *network = rq_model_network(engine->model);
    rq_scheduler_options options = {
        .network = network,
        .model = engine->model,
        .sequences = plan->sequences,
        .max_rows = plan->options.max_rows,
        .least_rows = rq_plan_least_rows(plan, network),
        .draft = config->draft,
        .draft_tokens = config->draft_tokens,
        .cache = {plan->sizes, plan->options.pages, plan->options.tails, config->spill,
                  .notices = config->notices},
        .clock = {wall_clock, NULL},
    };
    RQ_TRY(settle_ram(&options.cache.spill.ram_bytes, plan, err));
    RQ_TRY(rq_model_tokenizer(&engine->tokenizer, engine->model, err));
    engine->rules = (rq_job_rules){
        .vocab = network->shape.vocab,
        .guide_vocab = rq_tokenizer_size(engine->tokenizer),
        .context = plan->options.context,
        .eos = rq_tokenizer_marker(engine->tokenizer, RQ_MARKER_EOS),
        .looks_up = config->draft == RQ_DRAFT_AUTO || config->draft == RQ_DRAFT_LOOKUP,
    };
    if (config->spill.directory) {
        RQ_TRY(rq_cache_directory_make(config->spill.directory, err));
        RQ_TRY(rq_cache_key(&options.cache.key, network, &plan->options, err));
    }
    const rq_status opened = rq_ranks_open(&engine->be, network, plan, err);
    RQ_TRY(rq_model_check_files(engine->model, err));
    RQ_TRY(opened);
    if (plan->options.experts.on_host && !plan->mapped_bytes)
        rq_model_release_files(engine->model);
    options.be = engine->be;
    return rq_scheduler_open(&engine->scheduler, &options, err);
}

static rq_status start_thread(rq_engine *engine, rq_error *err)
{
    publish(engine);
    engine->started = pthread_create(&engine->thread, NULL, serve, engine) == 0;
    return engine->started ? RQ_OK : rq_fail(err, RQ_ERR_MEMORY, "cannot start a thread");
}

rq_status rq_engine_start(rq_engine **out, rq_model *model, const rq_plan *plan,
                          const rq_engine_config *config, rq_error *err)
{
    rq_engine *engine = *out = malloc(sizeof *engine);
    if (!engine) {
        rq_model_close(model);
        return rq_fail_memory(err);
    }
    *engine = (rq_engine){
        .model = model, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    engine->plan = *plan;
    TAILQ_INIT(&engine->submitted);
    rq_status status = load(engine, plan, config, err);
    if (status == RQ_OK)
        status = start_thread(engine, err);
    if (status != RQ_OK) {
        rq_engine_close(engine);
        *out = NULL;
    }
    return status;
}

void rq_engine_close(rq_engine *engine)
{
    if (!engine)
        return;
    if (engine->started) {
        pthread_mutex_lock(&engine->lock);
        engine->closing = true;
        pthread_cond_signal(&engine->changed);
        pthread_mutex_unlock(&engine->lock);
        pthread_join(engine->thread, NULL);
    }
    rq_scheduler_close(engine->scheduler);
    if (engine->be)
        engine->be->ops->close(engine->be);
    rq_tokenizer_close(engine->tokenizer);
    rq_model_close(engine->model);
    free(engine);
}

const rq_model *rq_engine_model(const rq_engine *engine)
{
    return engine->model;
}

const rq_tokenizer *rq_engine_tokenizer(const rq_engine *engine)
{
    return engine->tokenizer;
}

const rq_plan *rq_engine_plan(const rq_engine *engine)
{
    return &engine->plan;
}

int rq_engine_context(const rq_engine *engine)
{
    return engine->rules.context;
}

rq_statistics rq_engine_statistics(rq_engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    rq_statistics statistics = engine->statistics;
    const rq_job *job;
    TAILQ_FOREACH (job, &engine->submitted, in_queue)
        statistics.waiting++;
    pthread_mutex_unlock(&engine->lock);
    return statistics;
}

rq_status rq_engine_failure(rq_engine *engine, rq_error *err)
{
    pthread_mutex_lock(&engine->lock);
    const rq_status status = engine->failure.status;
    if (status != RQ_OK && err)
        *err = engine->failure;
    pthread_mutex_unlock(&engine->lock);
    RQ_TRY(status);
    RQ_TRY(rq_model_check_files(engine->model, err));
    return rq_ranks_failure(engine->be, err);
}

rq_status rq_engine_submit(rq_job **out, rq_engine *engine, const rq_request *request,
                           rq_error *err)
{
    *out = NULL;
    RQ_TRY(rq_engine_failure(engine, err));
    RQ_TRY(rq_job_open(out, request, &engine->rules, rq_seconds(), err));
    pthread_mutex_lock(&engine->lock);
    TAILQ_INSERT_TAIL(&engine->submitted, *out, in_queue);
    pthread_cond_signal(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
    return RQ_OK;
}
