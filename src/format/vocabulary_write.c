/* Writing a vocabulary as a Hugging Face tokenizer.json. */
#include "base/file.h"
#include "base/json.h"
#include "format/vocabulary.h"

#define BYTE_LEVEL                                                                                 \
    "{\"type\":\"ByteLevel\",\"add_prefix_space\":false,\"trim_offsets\":true,"                    \
    "\"use_regex\":false}"

static void put_string(rq_buffer *out, const char *before, rq_string text)
{
    json_object *string = json_object_new_string_len(text.data, (int)text.size);
    out->failed |= !string;
    rq_buffer_printf(out, "%s%s", before, json_object_to_json_string(string));
    json_object_put(string);
}

static void put_splits(rq_buffer *out)
{
    static const rq_string patterns[] = {{RQ_SPLIT_NUMBERS, sizeof RQ_SPLIT_NUMBERS - 1},
                                         {RQ_SPLIT_CJK, sizeof RQ_SPLIT_CJK - 1},
                                         {RQ_SPLIT_MAIN, sizeof RQ_SPLIT_MAIN - 1}};
    for (size_t i = 0; i < RQ_COUNT(patterns); i++) {
        put_string(out, "{\"type\":\"Split\",\"pattern\":{\"Regex\":", patterns[i]);
        rq_buffer_puts(out, "},\"behavior\":\"Isolated\",\"invert\":false},");
    }
}

static void put_added(rq_buffer *out, const rq_vocabulary *vocabulary)
{
    const char *comma = "";
    for (int id = 0; id < vocabulary->token_count; id++) {
        if (!vocabulary->added[id])
            continue;
        rq_buffer_printf(out,
                         "%s{\"id\":%d,\"single_word\":false,\"lstrip\":false,\"rstrip\":false,"
                         "\"normalized\":false,\"special\":%s",
                         comma, id, id < RQ_FIRST_BYTE_ID ? "true" : "false");
        put_string(out, ",\"content\":", vocabulary->tokens[id]);
        rq_buffer_puts(out, "}");
        comma = ",";
    }
}

static void put_model(rq_buffer *out, const rq_vocabulary *vocabulary)
{
    rq_buffer_puts(out, "{\"type\":\"BPE\",\"vocab\":{");
    const char *comma = "";
    for (int id = 0; id < vocabulary->token_count; id++) {
        if (!vocabulary->tokens[id].size)
            continue;
        put_string(out, comma, vocabulary->tokens[id]);
        rq_buffer_printf(out, ":%d", id);
        comma = ",";
    }
    rq_buffer_puts(out, "},\"merges\":[");
    for (int i = 0; i < vocabulary->merge_count; i++)
        put_string(out, i ? "," : "", vocabulary->merges[i]);
    rq_buffer_puts(out, "]}");
}

rq_status rq_vocabulary_write_json(const char *path, const rq_vocabulary *vocabulary, rq_error *err)
{
    rq_buffer out = {0};
    rq_buffer_puts(&out, "{\"version\":\"1.0\",\"added_tokens\":[");
    put_added(&out, vocabulary);
    rq_buffer_puts(&out, "],\"pre_tokenizer\":{\"type\":\"Sequence\",\"pretokenizers\":[");
    put_splits(&out);
    rq_buffer_puts(&out, BYTE_LEVEL "]},\"decoder\":" BYTE_LEVEL ",\"model\":");
    put_model(&out, vocabulary);
    rq_buffer_puts(&out, "}\n");
    const rq_status status =
        out.failed ? rq_fail_memory(err) : rq_file_write(path, out.data, out.size, err);
    rq_buffer_free(&out);
    return status;
}
