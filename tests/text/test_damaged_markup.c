/* Valid markup, damaged at random: a call that is passed on as whole is one that was written. */
#include "support/markup.h"
#include "support/text.h"

#include <stdio.h>

#include "text/json_text.h"

enum { ROUNDS = 6000, MAX_CALLS = 3, MAX_PARAMETERS = 3 };

static const char *const KEYS[MAX_PARAMETERS] = {"path", "text", "mode"};
static const char *const NAMES[MAX_CALLS] = {"one", "two", "three"};

typedef struct {
    const rq_chat_format *format;
    uint64_t seed;
    rq_buffer markup;
    rq_buffer calls[MAX_CALLS]; /* as transcribe() would have each */
    size_t call_count;
    size_t odds; /* one tag in so many is damaged; 0 for none */
} script;

static size_t draw(script *s, size_t bound)
{
    return random_below(&s->seed, bound);
}

static void put_without(rq_buffer *out, const char *tag, const char *part, const char *instead)
{
    const char *at = strstr(tag, part);
    rq_buffer_printf(out, "%.*s%s%s", (int)(at - tag), tag, instead, at + strlen(part));
}

/* The ways in which models break tags. No damage changes a name or a value, and an opening tag is
 * never left out, since nothing would then show that there had been a call or a parameter. */
static void put_tag(script *s, const char *v4_tag, const char *word)
{
    rq_buffer spelled = respelled(v4_tag, s->format);
    const char *tag = spelled.data;
    rq_buffer *out = &s->markup;
    const bool closing = tag[1] == '/';
    char shortened[16];
    snprintf(shortened, sizeof shortened, "%.*s", (int)draw(s, strlen(word)), word);
    switch (s->odds && !draw(s, s->odds) ? draw(s, closing ? 9 : 6) : SIZE_MAX) {
    case 0:
        put_without(out, tag, RQ_DSML, "");
        break;
    case 1:
        put_without(out, tag, word, shortened);
        break;
    case 2:
        put_without(out, tag, word, "item");
        break;
    case 3:
        put_without(out, tag, ">", closing ? "" : ";");
        break;
    case 4:
        put_without(out, tag, strchr(tag, '"') ? "\"" : "<", "");
        break;
    case 5:
        put_without(out, tag, strstr(tag, "string=") ? "string=" : word, "type=");
        break;
    case 6:
        put_without(out, tag, "/", "");
        break;
    case 7:
        put_without(out, tag, "/" RQ_DSML, RQ_DSML "/");
        break;
    case 8:
        break;
    default:
        rq_buffer_puts(out, tag);
    }
    rq_buffer_free(&spelled);
}

static void put_parameter(script *s, rq_buffer *arguments, const char *key)
{
    static const char *const BITS[] = {"ls", "\n", " ",  "\"",  "< ",   ">",
                                       "{",  "中", "\\", "<b>", "</b>", "</invoke>"};
    static const char *const JSON[] = {"30", "[1, \"</a>\"]", "{\"a\": null}", "false"};
    const bool string = draw(s, 3);
    rq_buffer tag = {0}, value = {0};
    for (size_t left = string ? draw(s, 5) : 0; left; left--)
        rq_buffer_puts(&value, BITS[draw(s, RQ_COUNT(BITS))]);
    rq_buffer_puts(&value, string ? "" : JSON[draw(s, RQ_COUNT(JSON))]);
    rq_buffer_printf(&tag, RQ_PARAM_OPEN "%s%s", key, string ? RQ_PARAM_STRING : RQ_PARAM_JSON);
    const size_t odds = s->odds, start = s->markup.size;
    put_tag(s, tag.data, "parameter");
    /* A value with the mark in neither of its tags is XML, as far as anyone can tell. */
    s->odds = strstr(s->markup.data + start, RQ_DSML) ? odds : 0;
    rq_buffer_append(&s->markup, value.data, value.size);
    put_tag(s, RQ_PARAM_CLOSE, "parameter");
    s->odds = odds;
    rq_buffer_puts(&s->markup, "\n");
    rq_buffer_printf(arguments, "%s\"%s\": ", key == KEYS[0] ? "" : ", ", key);
    if (string)
        rq_json_quote(arguments, rq_string_in(&value));
    else
        rq_buffer_puts(arguments, value.data);
    rq_buffer_free(&tag);
    rq_buffer_free(&value);
}

static void write_script(script *s)
{
    const char *wrapper = s->format->calls_tag + strspn(s->format->calls_tag, " ");
    rq_buffer_puts(&s->markup, "\n\n");
    put_tag(s, "<" RQ_DSML "tool_calls>\n", wrapper);
    s->call_count = 1 + draw(s, MAX_CALLS);
    for (size_t c = 0; c < s->call_count; c++) {
        const size_t count = draw(s, MAX_PARAMETERS + 1);
        const bool self_closed = !count && draw(s, 2);
        rq_buffer tag = {0};
        rq_buffer_printf(&tag, RQ_INVOKE_OPEN "%s\"%s>\n", NAMES[c], self_closed ? "/" : "");
        put_tag(s, tag.data, "invoke");
        rq_buffer_free(&tag);
        rq_buffer_printf(&s->calls[c], "call[%s] arguments[{", NAMES[c]);
        for (size_t i = 0; i < count; i++)
            put_parameter(s, &s->calls[c], KEYS[i]);
        rq_buffer_puts(&s->calls[c], "}] end[] ");
        if (!self_closed)
            put_tag(s, "</" RQ_DSML "invoke>\n", "invoke");
    }
    put_tag(s, RQ_CALLS_CLOSE, wrapper);
    rq_buffer_puts(&s->markup, RQ_EOS);
}

/* Returns how many calls are whole. */
static size_t assert_whole_calls_were_written(const script *s, const char *parsed)
{
    size_t whole = 0, next = 0;
    for (const char *at = parsed; (at = strstr(at, "call[")) && strstr(at, "] end[] "); at++) {
        while (next < s->call_count && strncmp(at, s->calls[next].data, s->calls[next].size) != 0)
            next++;
        if (next++ == s->call_count)
            fail_msg("%s\ngave\n%s", s->markup.data, parsed);
        whole++;
    }
    return whole;
}

static void a_whole_call_has_exactly_what_was_written(void **state)
{
    const rq_chat_format *format = *state;
    json_object *schema = requoted_json("{'properties': {'path': {}, 'text': {}, 'mode': {}}}");
    rq_tool tools[MAX_CALLS];
    for (size_t i = 0; i < MAX_CALLS; i++)
        tools[i] = (rq_tool){.name = rq_string_of(NAMES[i]), .parameters = schema};
    size_t written = 0, whole = 0;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        script s = {
            .format = format, .seed = round << 20, .odds = (size_t[]){0, 4, 8, 16, 16}[round % 5]};
        write_script(&s);
        rq_tokens tokens = encoded(demo_tokenizer(), rq_string_in(&s.markup), RQ_TEXT_MARKED);
        const rq_reply_options options = {.revision = format,
                                          .tools = tools,
                                          .tool_count = MAX_CALLS,
                                          .in_reasoning = round % 7 == 0};
        rq_buffer parsed = transcribe(demo_tokenizer(), &tokens, options);
        const size_t found = assert_whole_calls_were_written(&s, parsed.data);
        if (!s.odds)
            assert_int_equal(found, s.call_count);
        written += s.odds ? s.call_count : 0;
        whole += s.odds ? found : 0;
        rq_buffer_free(&parsed);
        rq_tokens_free(&tokens);
        rq_buffer_free(&s.markup);
        for (size_t i = 0; i < MAX_CALLS; i++)
            rq_buffer_free(&s.calls[i]);
    }
    assert_in_range(whole, written / 2, written - 1);
    json_object_put(schema);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(a_whole_call_has_exactly_what_was_written, (void *)&RQ_CHAT_0731),
        cmocka_unit_test_prestate(a_whole_call_has_exactly_what_was_written, (void *)&RQ_CHAT_V41),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
