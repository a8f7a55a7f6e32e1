#include "ranks/fields.h"

#include <string.h>

void rq_put_number(rq_buffer *out, int64_t number)
{
    rq_buffer_append(out, &number, sizeof number);
}

void rq_put_bytes(rq_buffer *out, const void *data, size_t size)
{
    rq_put_number(out, (int64_t)size);
    rq_buffer_append(out, data, size);
}

void rq_put_text(rq_buffer *out, const char *text)
{
    rq_put_bytes(out, text, strlen(text));
}

rq_fields rq_fields_of(const rq_buffer *message)
{
    return (rq_fields){.at = message->data ? message->data : "", .left = message->size};
}

void rq_fields_expect(rq_fields *in, const char *name, bool sound)
{
    if (!sound && !in->wrong)
        in->wrong = name;
}

rq_status rq_fields_end(const rq_fields *in, rq_error *err)
{
    if (in->wrong || in->left)
        return rq_fail(err, RQ_ERR_FORMAT, "a message between ranks is wrong in its %s",
                       in->wrong ? in->wrong : "length");
    return RQ_OK;
}

static void skip(rq_fields *in, size_t size)
{
    in->at += size;
    in->left -= size;
}

int64_t rq_take_number(rq_fields *in, const char *name, int64_t least, int64_t most)
{
    int64_t number;
    rq_fields_expect(in, "length", in->left >= sizeof number);
    if (in->wrong)
        return least;
    memcpy(&number, in->at, sizeof number);
    skip(in, sizeof number);
    rq_fields_expect(in, name, number >= least && number <= most);
    return in->wrong ? least : number;
}

bool rq_take_flag(rq_fields *in, const char *name)
{
    return rq_take_number(in, name, 0, 1);
}

const char *rq_take_bytes(size_t *size, rq_fields *in, const char *name, size_t most)
{
    const size_t stated = rq_take_number(in, name, 0, (int64_t)most);
    rq_fields_expect(in, "length", stated <= in->left);
    *size = in->wrong ? 0 : stated;
    skip(in, *size);
    return in->at - *size;
}

void rq_take_text(char *out, size_t capacity, rq_fields *in, const char *name)
{
    size_t size;
    const char *text = rq_take_bytes(&size, in, name, capacity - 1);
    memcpy(out, text, size);
    out[size] = '\0';
    rq_fields_expect(in, name, strlen(out) == size);
}

void rq_take_indices(int32_t *out, int count, rq_fields *in, const char *name, int limit)
{
    size_t size;
    const char *values = rq_take_bytes(&size, in, name, count * sizeof *out);
    rq_fields_expect(in, name, size == count * sizeof *out);
    memcpy(out, values, size);
    for (int i = 0; i < count && !in->wrong; i++)
        rq_fields_expect(in, name, out[i] >= 0 && out[i] < limit);
}
