#include "server/api/ollama_models.h"

#include <inttypes.h>

#include "server/json_writer.h"

/* Clients choose features by this, so it names the release of Ollama whose protocol is spoken. */
#define OLLAMA_VERSION "0.24.0"
#define NEVER "2100-01-01T00:00:00Z"

static void write_details(rq_buffer *out, const api_model_card *card)
{
    const bool billions = card->parameters >= 1e9;
    api_write(out,
              "'details':{'parent_model':'','format':%s,'family':%s,'families':[%s],"
              "'quantization_level':%s,'parameter_size':",
              card->format, card->architecture, card->architecture, card->main_type);
    rq_buffer_printf(out, "\"%.1f%c\"}", card->parameters / (billions ? 1e9 : 1e6),
                     billions ? 'B' : 'M');
}

/* Leaves the object open. Clients show the digest's first digits and tell models apart by it; it is
 * of the name and the size, since hashing the weights would take minutes. */
static void write_entry(rq_buffer *out, const api_service *service, const char *name)
{
    enum { DIGEST_WORDS = 4 };
    api_write_comma(out);
    api_write(out, "{'name':%s,'model':%s,'size':%u,'digest':'", name, name, service->card.bytes);
    uint64_t word = rq_cache_salt(service->name, strlen(service->name)) ^ service->card.bytes;
    for (int i = 0; i < DIGEST_WORDS; i++)
        rq_buffer_printf(out, "%016" PRIx64, word = rq_mix64(word));
    api_write(out, "',");
    write_details(out, &service->card);
}

void ollama_list_models(rq_buffer *out, api_problem *problem, const api_service *service,
                        json_object *body)
{
    (void)problem, (void)body;
    api_write(out, "{'models':[");
    for (size_t i = 0; i <= service->alias_count; i++) {
        write_entry(out, service, i ? service->aliases[i - 1] : service->name);
        api_write(out, ",'modified_at':%s}", api_date((time_t)service->started).text);
    }
    api_write(out, "]}");
}

void ollama_list_running(rq_buffer *out, api_problem *problem, const api_service *service,
                         json_object *body)
{
    (void)problem, (void)body;
    api_write(out, "{'models':[");
    write_entry(out, service, service->name);
    api_write(out, ",'size_vram':%u,'context_length':%u,'expires_at':'" NEVER "'}]}",
              service->card.gpu_bytes, (uint64_t)service->context);
}

/* Clients size their prompts by the context given here, so it is the server's, not the model's. */
void ollama_show_model(rq_buffer *out, api_problem *problem, const api_service *service,
                       json_object *body)
{
    (void)problem;
    const api_model_card *card = &service->card;
    const rq_sampling *sampling = &service->defaults.sampling;
    api_write(out, "{'modified_at':%s,'capabilities':['completion','tools','thinking'],",
              api_date((time_t)service->started).text);
    write_details(out, card);
    rq_buffer_printf(out, ",\"parameters\":\"num_ctx %zu\\ntemperature %g\\ntop_p %g\"",
                     service->context, sampling->temperature, sampling->top_p);
    api_write(out,
              ",'template':'','modelfile':'','model_info':{'general.architecture':%s,"
              "'general.basename':%s,'general.parameter_count':%u,'%r.context_length':%u,"
              "'%r.embedding_length':%d,'%r.block_count':%d}}",
              card->architecture, service->name, (uint64_t)card->parameters, card->architecture,
              (uint64_t)service->context, card->architecture, card->width, card->architecture,
              card->layers);
    json_object_put(body);
}

void ollama_tell_version(rq_buffer *out, api_problem *problem, const api_service *service,
                         json_object *body)
{
    (void)problem, (void)service, (void)body;
    api_write(out, "{'version':'" OLLAMA_VERSION "','rorqual':%s}", rq_version());
}

void ollama_refuse(rq_buffer *out, api_problem *problem, const api_service *service,
                   json_object *body)
{
    (void)out;
    api_fail(problem, HTTP_BAD_REQUEST, NULL,
             "this server generates text with one model, %s, which answers to any name; it gives "
             "no embeddings, and `rorqual pull` and `rorqual rm` manage its files",
             service->name);
    json_object_put(body);
}
