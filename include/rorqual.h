/* Rorqual: DeepSeek-V4 inference. */
#ifndef RORQUAL_H
#define RORQUAL_H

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
    RQ_ERR_DEVICE = 6,      /* the GPU is missing or failed */
    RQ_ERR_CONTEXT = 7,     /* more tokens than the context holds */
    RQ_ERR_CANCELLED = 8,
} rq_status;

/* Filled by a call that fails, with a message for the user. A caller may pass NULL instead. */
typedef struct {
    rq_status status;
    char message[1020];
} rq_error;

#ifdef __cplusplus
}
#endif

#endif
