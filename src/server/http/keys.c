#include "server/http/keys.h"

#include <ctype.h>

#include "base/file.h"

static rq_string trimmed(rq_string text)
{
    while (text.size && isspace((uint8_t)text.data[0]))
        text = rq_string_after(text, 1);
    while (text.size && isspace((uint8_t)text.data[text.size - 1]))
        text.size--;
    return text;
}

rq_status server_keys_add(server_keys *keys, rq_string key, const char *source, rq_error *err)
{
    key = trimmed(key);
    if (!key.size)
        return rq_fail(err, RQ_ERR_ARGUMENT, "the API key from %s is empty", source);
    for (size_t i = 0; i < key.size; i++)
        if (iscntrl((uint8_t)key.data[i]))
            return rq_fail(err, RQ_ERR_ARGUMENT,
                           "the API key from %s has a control character; give it as UTF-8 text, on "
                           "one line",
                           source);
    rq_buffer_append(&keys->text, key.data, key.size);
    rq_buffer_append(&keys->text, "", 1);
    keys->count++;
    return keys->text.failed ? rq_fail_memory(err) : RQ_OK;
}

static rq_status add_lines(server_keys *keys, rq_string rest, const char *path, rq_error *err)
{
    const size_t before = keys->text.size;
    for (int number = 1; rest.size; number++) {
        const char *end = memchr(rest.data, '\n', rest.size);
        const size_t size = end ? (size_t)(end + 1 - rest.data) : rest.size;
        const rq_string line = trimmed((rq_string){rest.data, size});
        if (line.size && line.data[0] != '#')
            RQ_TRY(server_keys_add(keys, line, rq_path_format("line %d of %s", number, path).text,
                                   err));
        rest = rq_string_after(rest, size);
    }
    if (keys->text.size == before)
        return rq_fail(err, RQ_ERR_ARGUMENT, "%s has no API key; put one on each line", path);
    return RQ_OK;
}

rq_status server_keys_read(server_keys *keys, const char *path, rq_error *err)
{
    rq_buffer text;
    RQ_TRY(rq_file_read_text(&text, path, err));
    const rq_status status = add_lines(keys, rq_string_in(&text), path, err);
    rq_buffer_free(&text);
    return status;
}

void server_keys_free(server_keys *keys)
{
    rq_buffer_free(&keys->text);
}

int server_keys_find(const server_keys *keys, const char *given)
{
    const size_t given_size = strlen(given);
    int found = 0, number = 0;
    for (size_t at = 0, size; at < keys->text.size; at += size + 1) {
        const char *key = keys->text.data + at;
        size = strlen(key);
        volatile size_t difference = given_size ^ size;
        for (size_t i = 0; i < size; i++)
            difference |= (uint8_t)(key[i] ^ given[RQ_MIN(i, given_size)]);
        number++;
        found = difference ? found : number;
    }
    return found;
}
