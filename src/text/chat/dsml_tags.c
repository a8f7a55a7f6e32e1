#include "text/chat/dsml_tags.h"

#include "text/json_text.h"

/* '~' is any white space, '*' a name, '%' a word and '?' an optional '>'. '^' is any spaces if the
 * format's tags have one, and else nothing. The first pattern that fits decides. A model may use
 * the wrapper of another release: function_calls is DeepSeek-V3.2's. */
static const struct {
    rq_tag_kind kind;
    const char *pattern;
} TAGS[] = {
    {RQ_TAG_CALLS, "<" RQ_MARK "~tool_calls~>"},
    {RQ_TAG_CALLS, "<" RQ_MARK "~function_calls~>"},
    {RQ_TAG_CALLS, "<" RQ_MARK "~calls~>"},
    {RQ_TAG_CALLS_END, "</" RQ_MARK "~calls~>"},
    {RQ_TAG_CALLS_END, "</" RQ_MARK "~tool_calls~>"},
    {RQ_TAG_CALLS_END, "</" RQ_MARK "~function_calls~>"},
    {RQ_TAG_INVOKE, "<" RQ_MARK "~invoke~name=\"*\"~>"},
    {RQ_TAG_EMPTY_INVOKE, "<" RQ_MARK "~invoke~name=\"*\"~/~>"},
    {RQ_TAG_INVOKE_END, "</" RQ_MARK "~invoke~>"},
    {RQ_TAG_PARAMETER, "<" RQ_MARK "~parameter~name=\"*\"~string=\"%\"~>"},
    {RQ_TAG_PARAMETER, "<" RQ_MARK "~parameter~name=\"*\"~>"},
    {RQ_TAG_PARAMETER_END, "</" RQ_MARK "~parameter~>"},
    {RQ_TAG_BROKEN_END, "</" RQ_MARK "^%^?"},
    {RQ_TAG_BROKEN_END, "<" RQ_MARK "/^%^?"},
    {RQ_TAG_BROKEN, "<" RQ_MARK " %>"},
    {RQ_TAG_BROKEN, "<" RQ_MARK "^% %>"},
    {RQ_TAG_BROKEN, "<" RQ_MARK "^%?"},
    {RQ_TAG_BROKEN, RQ_MARK "^%>"},
    {RQ_TAG_BROKEN, RQ_MARK "^% name="},
    {RQ_TAG_BROKEN, RQ_MARK "%?"},
    {RQ_TAG_UNMARKED, "<^calls>"},
    {RQ_TAG_UNMARKED, "<^tool_call%?"},
    {RQ_TAG_UNMARKED, "<^function_call%?"},
    {RQ_TAG_UNMARKED, "<^invoke"},
    {RQ_TAG_UNMARKED, "<^parameter"},
    {RQ_TAG_UNMARKED_END, "</^%?"},
};

static bool is_in_name(char byte)
{
    return !strchr("\"\n" RQ_MARK, byte);
}

static bool is_in_word(char byte)
{
    return (byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z') || byte == '_' ||
           byte == '-';
}

static bool is_gap(char byte)
{
    return byte == ' ';
}

static rq_string take_while(rq_string *rest, bool (*belongs)(char))
{
    rq_string run = {rest->data, 0};
    while (run.size < rest->size && belongs(run.data[run.size]))
        run.size++;
    *rest = rq_string_after(*rest, run.size);
    return run;
}

static rq_tag_match match(rq_tag *tag, const char *pattern, rq_string text, bool spaced)
{
    rq_string rest = text;
    for (; *pattern && rest.size; pattern++) {
        if (*pattern == '~')
            take_while(&rest, rq_json_is_space);
        else if (*pattern == '^' && spaced)
            take_while(&rest, is_gap);
        else if (*pattern == '^')
            continue;
        else if (*pattern == '*')
            tag->name = take_while(&rest, is_in_name);
        else if (*pattern == '%')
            tag->word = take_while(&rest, is_in_word);
        else if (*pattern == '?')
            rq_string_take(&rest, ">");
        else if (*pattern == *rest.data)
            rest = rq_string_after(rest, 1);
        else
            return RQ_NO_TAG;
    }
    tag->text = (rq_string){text.data, text.size - rest.size};
    return *pattern ? RQ_MAYBE_TAG : RQ_WHOLE_TAG;
}

rq_tag_match rq_tag_read(rq_tag *out, rq_string text, unsigned kinds, const rq_chat_format *format)
{
    rq_tag_match found = RQ_NO_TAG;
    for (size_t i = 0; i < RQ_COUNT(TAGS) && found == RQ_NO_TAG; i++) {
        *out = (rq_tag){.kind = TAGS[i].kind, .name = {"", 0}, .word = {"", 0}};
        if (out->kind & kinds)
            found = match(out, TAGS[i].pattern, text, is_gap(*format->invoke_tag));
    }
    return found;
}
