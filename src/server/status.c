#include "server/status.h"

#include "base/clock.h"
#include "convert/chat_template.h"
#include "server/json_writer.h"

static void write_defaults(rq_buffer *out, const api_defaults *defaults)
{
    const rq_sampling *s = &defaults->sampling;
    const int limit = defaults->max_tokens ? defaults->max_tokens : -1;
    api_write(out,
              "{'n_predict':%d,'max_tokens':%d,'temperature':%f,'top_k':%d,'top_p':%f,'min_p':%f,"
              "'repeat_penalty':%f,'presence_penalty':%f,'frequency_penalty':%f}",
              limit, limit, s->temperature, s->top_k, s->top_p, s->min_p, s->repetition_penalty,
              s->presence_penalty, s->frequency_penalty);
}

/* Clients search the template to learn whether a model reasons and calls tools. "model_path" is
 * only the model's name, since where its files lie is no client's business. */
void server_props(rq_buffer *out, api_problem *problem, const api_service *service,
                  json_object *body)
{
    (void)problem, (void)body;
    const rq_tokenizer *tokenizer = service->tokenizer;
    rq_buffer template = {0};
    rq_chat_template(&template, service->defaults.revision);
    api_write(out,
              "{'default_generation_settings':{'n_ctx':%u,'params':", (uint64_t)service->context);
    write_defaults(out, &service->defaults);
    api_write(out,
              "},'total_slots':%d,'model_alias':%s,'model_path':%s,"
              "'modalities':{'vision':false,'audio':false},'chat_template':%S,'bos_token':%S,"
              "'eos_token':%S,'build_info':'rorqual " RQ_VERSION "'}",
              rq_engine_plan(service->engine)->sequences, service->name,
              rq_model_name(rq_engine_model(service->engine)), rq_string_in(&template),
              rq_tokenizer_piece(tokenizer, rq_tokenizer_marker(tokenizer, RQ_MARKER_BOS)),
              rq_tokenizer_piece(tokenizer, rq_tokenizer_marker(tokenizer, RQ_MARKER_EOS)));
    out->failed |= template.failed;
    rq_buffer_free(&template);
}

static void write_memory(rq_buffer *out, const api_service *service, const rq_statistics *now)
{
    const rq_plan *plan = rq_engine_plan(service->engine);
    const rq_drafter_kind drafter = rq_model_network(rq_engine_model(service->engine))->draft.kind;
    const server_weights *weights = &service->weights;
    api_write(out, "'device':{'kind':%s,'name':%s},'drafter':%s,", plan->device->name,
              plan->info.name, drafter ? rq_drafter_name(drafter) : NULL);
    api_write(out,
              "'weights':{'gpu_bytes':%u,'host_bytes':%u,'mapped_bytes':%u,'disk_bytes':%u,"
              "'host_expert_share':%f},",
              weights->gpu, weights->host, weights->mapped, weights->disk,
              weights->host_expert_share);
    api_write(out,
              "'cache':{'used_tokens':%d,'cached_tokens':%d,'free_tokens':%d,'device_bytes':%u,"
              "'ram_bytes':%u,'disk_bytes':%u},",
              now->used_pages * RQ_PAGE_TOKENS, now->cached_pages * RQ_PAGE_TOKENS,
              now->free_pages * RQ_PAGE_TOKENS, (uint64_t)rq_plan_cache_bytes(plan), now->ram_bytes,
              now->disk_bytes);
}

void server_status(rq_buffer *out, api_problem *problem, const api_service *service,
                   json_object *body)
{
    (void)problem, (void)body;
    const rq_statistics now = rq_engine_statistics(service->engine);
    api_write(out,
              "{'model':%s,'context':%u,'needs_key':%b,'shows_misses':%b,'started':%u,'uptime_"
              "seconds':%f,"
              "'parallel':%d,'running':%d,'waiting':%d,",
              service->name, (uint64_t)service->context, service->needs_key, service->shows_misses,
              service->started, rq_seconds() - service->ready_at,
              rq_engine_plan(service->engine)->sequences, now.running, now.waiting);
    api_write(out,
              "'totals':{'prompt_tokens':%u,'cached_tokens':%u,'generated_tokens':%u,"
              "'drafted_tokens':%u,'accepted_tokens':%u},",
              now.prompt_tokens, now.cached_tokens, now.generated_tokens, now.drafted_tokens,
              now.accepted_tokens);
    write_memory(out, service, &now);
    server_activity_write(out, service->activity, service->shows_misses);
    api_write(out, "}");
}
