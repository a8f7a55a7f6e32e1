#include "format/gguf_write.h"

#include <stdio.h>
#include <string.h>

#include "format/numbers.h"

static void put32(rq_buffer *out, uint32_t value)
{
    rq_buffer_append(out, &value, sizeof value);
}

static void put64(rq_buffer *out, uint64_t value)
{
    rq_buffer_append(out, &value, sizeof value);
}

static void put_string(rq_buffer *out, const char *data, size_t size)
{
    put64(out, size);
    rq_buffer_append(out, data, size);
}

static void start_key(rq_gguf_header *header, const char *name, rq_gguf_type type)
{
    header->key_count++;
    put_string(&header->keys, name, strlen(name));
    put32(&header->keys, type);
}

static void start_array(rq_gguf_header *header, const char *name, rq_gguf_type type, size_t count)
{
    start_key(header, name, RQ_GGUF_ARRAY);
    put32(&header->keys, type);
    put64(&header->keys, count);
}

void rq_gguf_put_number(rq_gguf_header *header, const char *name, rq_gguf_type type, double value)
{
    const uint32_t bits =
        type == RQ_GGUF_F32 ? rq_float_bits((float)value) : (uint32_t)(int64_t)value;
    start_key(header, name, type);
    rq_buffer_append(&header->keys, &bits, rq_gguf_type_size(type));
}

void rq_gguf_put_text(rq_gguf_header *header, const char *name, const char *text)
{
    start_key(header, name, RQ_GGUF_STRING);
    put_string(&header->keys, text, strlen(text));
}

void rq_gguf_put_array(rq_gguf_header *header, const char *name, rq_gguf_type type,
                       const void *values, size_t count)
{
    start_array(header, name, type, count);
    if (type != RQ_GGUF_STRING) {
        rq_buffer_append(&header->keys, values, count * rq_gguf_type_size(type));
        return;
    }
    const rq_string *strings = values;
    for (size_t i = 0; i < count; i++)
        put_string(&header->keys, strings[i].data, strings[i].size);
}

void rq_gguf_put_key(rq_gguf_header *header, const rq_gguf_key *key)
{
    header->key_count++;
    rq_buffer_append(&header->keys, key->stored.data, key->stored.size);
}

/* Other engines hide control tokens from the user. They must show <think> and the DSML mark, which
 * their reply parsers read, so only a token that opens with a bar is control. */
static uint32_t token_type(rq_string token, bool added)
{
    if (!token.size)
        return RQ_TOKEN_UNUSED;
    if (!added)
        return RQ_TOKEN_NORMAL;
    const bool barred = memmem(token.data, token.size, "<|", 2) ||
                        memmem(token.data, token.size, "<\uFF5C", strlen("<\uFF5C"));
    return barred ? RQ_TOKEN_CONTROL : RQ_TOKEN_USER_DEFINED;
}

void rq_gguf_put_vocabulary(rq_gguf_header *header, const rq_vocabulary *vocabulary)
{
    const size_t count = (size_t)vocabulary->token_count;
    rq_gguf_put_text(header, "tokenizer.ggml.model", "gpt2");
    rq_gguf_put_text(header, "tokenizer.ggml.pre", "joyai-llm");
    start_array(header, "tokenizer.ggml.tokens", RQ_GGUF_STRING, count);
    for (size_t id = 0; id < count; id++) {
        char filler[32]; /* other engines want every token spelled, and no two alike */
        rq_string token = vocabulary->tokens[id];
        if (!token.size)
            token = (rq_string){filler, (size_t)snprintf(filler, sizeof filler, "[PAD%zu]", id)};
        put_string(&header->keys, token.data, token.size);
    }
    start_array(header, "tokenizer.ggml.token_type", RQ_GGUF_I32, count);
    for (size_t id = 0; id < count; id++)
        put32(&header->keys, token_type(vocabulary->tokens[id], vocabulary->added[id]));
    rq_gguf_put_array(header, "tokenizer.ggml.merges", RQ_GGUF_STRING, vocabulary->merges,
                      (size_t)vocabulary->merge_count);
    rq_gguf_put_number(header, "tokenizer.ggml.bos_token_id", RQ_GGUF_U32, 0);
    rq_gguf_put_number(header, "tokenizer.ggml.eos_token_id", RQ_GGUF_U32, 1);
    rq_gguf_put_number(header, "tokenizer.ggml.padding_token_id", RQ_GGUF_U32, 1);
    rq_gguf_put_number(header, "tokenizer.ggml.add_bos_token", RQ_GGUF_BOOL, false);
    rq_gguf_put_number(header, "tokenizer.ggml.add_eos_token", RQ_GGUF_BOOL, false);
}

uint64_t rq_gguf_put_tensor(rq_gguf_header *header, const char *name, const rq_tensor *matrix,
                            int count)
{
    const int sizes[] = {matrix->cols, matrix->rows, count};
    const uint32_t dims = count > 1 ? 3 : matrix->rows > 1 ? 2 : 1;
    const uint64_t offset = header->data_bytes;
    header->record_count++;
    put_string(&header->records, name, strlen(name));
    put32(&header->records, dims);
    for (uint32_t i = 0; i < dims; i++)
        put64(&header->records, (uint64_t)sizes[i]);
    put32(&header->records, matrix->type);
    put64(&header->records, offset);
    header->data_bytes += RQ_ROUND_UP(count * rq_tensor_bytes(matrix), RQ_GGUF_ALIGNMENT);
    return offset;
}

rq_status rq_gguf_header_finish(rq_buffer *out, const rq_gguf_header *header, rq_error *err)
{
    static const char padding[RQ_GGUF_ALIGNMENT];
    rq_buffer_puts(out, RQ_GGUF_MAGIC);
    put32(out, RQ_GGUF_VERSION);
    put64(out, header->record_count);
    put64(out, header->key_count);
    rq_buffer_append(out, header->keys.data, header->keys.size);
    rq_buffer_append(out, header->records.data, header->records.size);
    rq_buffer_append(out, padding, RQ_ROUND_UP(out->size, RQ_GGUF_ALIGNMENT) - out->size);
    const bool failed = out->failed || header->keys.failed || header->records.failed;
    return failed ? rq_fail_memory(err) : RQ_OK;
}

void rq_gguf_header_free(rq_gguf_header *header)
{
    rq_buffer_free(&header->keys);
    rq_buffer_free(&header->records);
    *header = (rq_gguf_header){0};
}
