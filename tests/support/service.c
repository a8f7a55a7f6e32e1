#include "support/service.h"

void open_service(api_service *out, const rq_tokenizer *tokenizer)
{
    rq_error err;
    rq_lexicon *lexicon;
    assert_ok(rq_lexicon_open(&lexicon, tokenizer, &err), err);
    *out =
        (api_service){.tokenizer = tokenizer,
                      .lexicon = lexicon,
                      .name = "test",
                      .card = {.architecture = "deepseek4", .format = "gguf", .main_type = "F32"},
                      .context = 4096,
                      .defaults = {.sampling = RQ_SAMPLING_DEFAULTS,
                                   .revision = &RQ_CHAT_PREVIEW,
                                   .reasoning_budget = RQ_NO_BUDGET},
                      .store = api_store_open(1 << 20, 1),
                      .beat_seconds = 60,
                      .abort_fd = -1,
                      .max_jobs = 1,
                      .max_answer = SIZE_MAX};
}

void close_service(api_service *service)
{
    api_store_close(service->store);
    rq_lexicon_close((rq_lexicon *)service->lexicon);
}

server_tracker *next_tracker(void)
{
    static server_activity activity;
    static server_tracker tracker;
    if (tracker.activity)
        server_tracker_end(&tracker, HTTP_OK, NULL, NULL);
    else
        server_activity_init(&activity, NULL);
    server_tracker_begin(&tracker, &activity, "", "POST", "/");
    return &tracker;
}
