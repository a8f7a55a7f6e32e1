/* Rorqual: DeepSeek-V4 inference.
 *
 * Text is UTF-8. The library never prints or exits. A struct that begins with `size` may gain
 * members in later releases: start it from its _INIT macro, and a program keeps working with them.
 */
#ifndef RORQUAL_H
#define RORQUAL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RQ_API __attribute__((visibility("default")))

typedef enum {
    RQ_OK = 0,
    RQ_ERR_ARGUMENT = 1,    /* the caller asked for something impossible */
    RQ_ERR_IO = 2,          /* a file or the network failed */
    RQ_ERR_FORMAT = 3,      /* a file is damaged, or is not what it should be */
    RQ_ERR_UNSUPPORTED = 4, /* a sound file or request that Rorqual does not handle */
    RQ_ERR_MEMORY = 5,      /* it does not fit */
    RQ_ERR_DEVICE = 6,      /* the GPU is missing, or it or a rank failed */
    RQ_ERR_CONTEXT = 7,     /* more tokens than the context holds */
    RQ_ERR_CANCELLED = 8,
} rq_status;

/* Filled by a call that fails, and by no other, with a message for the user. A caller may pass NULL
 * instead. */
typedef struct {
    rq_status status;
    char message[1020];
} rq_error;

/* The library's release, such as "0.1.0". */
RQ_API const char *rq_version(void);

/* A loaded model. Any number of threads may generate with it at once. */
typedef struct rq_engine rq_engine;

#define RQ_NO_CACHE_RAM UINT64_MAX

/* Zero, or NULL, takes the default. */
typedef struct {
    size_t size;
    const char *device;          /* "auto" (the default), "cpu", "cuda[:N]" or "vulkan[:N]" */
    int threads;                 /* on the host */
    int context;                 /* the most tokens in a prompt and its reply together */
    int streams;                 /* calls that generate together, up to 64; more wait. Default 1 */
    bool exact;                  /* float32 throughout: slow, for checking */
    uint64_t gpu_memory;         /* the most bytes to take on a GPU */
    const char *draft;           /* "auto" (the default), "none", "lookup", "model" or a path */
    const char *cache_directory; /* keeps computed prefixes, and experts' counts, across runs */
    const char *placement;       /* of experts: "auto" (the default), "fixed" or a path */
    uint64_t cache_ram;          /* bytes for prefixes that leave the GPU; default: up to 8 GiB */
    uint64_t cache_disk;         /* the most bytes in `cache_directory`; default: 32 GiB */
    const char *engram;          /* V4.1's tables, if not the model's own: a GGUF or a checkpoint */
    bool no_pin;                 /* pin no experts in RAM for a GPU */
    uint64_t host_memory;        /* the most bytes to have resident; more experts stay on disk */
    const char *hosts;           /* more ranks: "localhost" or SSH names, with commas */
    const char *split;           /* all ranks' proportions, such as "2,1,1"; default: chosen */
    const char *program;         /* `rorqual`, which those ranks run; default: from the PATH */
    const char *remote_program;  /* the same on other machines; default: at the same path */
    const char *gpus;            /* CUDA's cards, such as "0,2"; default: one if it fits, or all */
    const char *interface_name;  /* of the network between machines; default: the one SSH used */
} rq_engine_options;

#define RQ_ENGINE_OPTIONS_INIT                                                                     \
    {                                                                                              \
        sizeof(rq_engine_options), NULL, 0, 0, 0, false, 0, NULL, NULL, NULL, 0, 0, NULL, false,   \
            0, NULL, NULL, NULL, NULL, NULL, NULL                                                  \
    }

/* `path` is a GGUF file, its first part, or a checkpoint folder. `options` may be NULL. On failure
 * *out is NULL. */
RQ_API rq_status rq_engine_open(rq_engine **out, const char *path, const rq_engine_options *options,
                                rq_error *err);
/* No call may still be using it. Accepts NULL. */
RQ_API void rq_engine_close(rq_engine *engine);
/* The most tokens in a prompt and its reply together. */
RQ_API int rq_engine_context(const rq_engine *engine);

/* Takes the next piece of a reply: whole characters, valid until it returns, with no NUL after
 * them. It runs on the thread that asked. Returning false ends the reply. */
typedef bool (*rq_text_callback)(void *user, const char *text, size_t size);

#define RQ_RANDOM_SEED UINT64_MAX
/* For a sampling setting: what the model's files recommend, or else what changes nothing. */
#define RQ_MODEL_DEFAULT (-0x40000000)

typedef struct {
    size_t size;
    int max_tokens;    /* reasoning included; 0 sets no limit but the context */
    float temperature; /* 0 takes the likeliest token */
    int top_k;         /* 0 keeps all */
    float top_p;       /* 1 keeps all */
    float min_p;       /* 0 keeps all */
    bool thinking;     /* in a chat: reason before answering */
    uint64_t seed;
    rq_text_callback on_answer, on_reasoning; /* either may be NULL */
    void *user;
} rq_generate_options;

#define RQ_GENERATE_OPTIONS_INIT                                                                   \
    {                                                                                              \
        sizeof(rq_generate_options), 0, RQ_MODEL_DEFAULT, RQ_MODEL_DEFAULT, RQ_MODEL_DEFAULT,      \
            RQ_MODEL_DEFAULT, false, RQ_RANDOM_SEED, NULL, NULL, NULL                              \
    }

typedef enum {
    RQ_END_COMPLETE = 0, /* the model ended the reply */
    RQ_END_LENGTH = 1,   /* max_tokens, or the context, did */
    RQ_END_STOPPED = 2,  /* a callback did */
} rq_end;

typedef struct {
    size_t size;
    rq_end end;
    int prompt_tokens;
    int cached_tokens; /* of the prompt, those that earlier calls had computed */
    int generated_tokens;
} rq_result;

#define RQ_RESULT_INIT                                                                             \
    {                                                                                              \
        sizeof(rq_result), RQ_END_COMPLETE, 0, 0, 0                                                \
    }

typedef struct {
    const char *role; /* "system", "user" or "assistant" */
    const char *content;
} rq_turn;

/* Both return when the reply has ended. `out` and `options` may be NULL. */

/* Answers a conversation. Give all of it each time: what was computed before is reused. */
RQ_API rq_status rq_generate_chat(rq_result *out, rq_engine *engine, const rq_turn *turns,
                                  size_t turn_count, const rq_generate_options *options,
                                  rq_error *err);
/* Continues a text with no chat format. A control token's spelling counts; no BOS is added. */
RQ_API rq_status rq_generate_text(rq_result *out, rq_engine *engine, const char *text, size_t size,
                                  const rq_generate_options *options, rq_error *err);

#ifdef __cplusplus
}
#endif

#endif
