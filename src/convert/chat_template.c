#include "convert/chat_template.h"

#include "format/chat_literals.h"

/* Every tag trims the white space before it, so the layout adds nothing to the prompt. */
static const char start[] =
    "{%- macro text_of(content) %}\n"
    "  {%- if content is string %}{{ content }}\n"
    "  {%- else %}\n"
    "    {%- for part in content or [] %}\n"
    "      {{- ('' if loop.first else gap) + (part.text if part.type == 'text' else image) }}\n"
    "    {%- endfor %}\n"
    "  {%- endif %}\n"
    "{%- endmacro %}\n"
    "{%- set thinks = enable_thinking is defined and enable_thinking %}\n"
    "{%- set offers_tools = tools is defined and tools %}\n"
    "{%- set has_schema = response_format is defined and response_format %}\n"
    "{%- set asked = reasoning_effort if reasoning_effort is defined else '' %}\n"
    "{%- set turn = namespace(role='', system='', taken=0, last_words=-1) %}\n"
    "{%- for message in messages %}\n"
    "  {%- set text = text_of(message.content) %}\n"
    "  {%- set is_system = message.role in ['system', 'developer'] %}\n"
    "  {%- if is_system and turn.taken == loop.index0 and not (system_open and turn.system) %}\n"
    "    {%- set turn.system = turn.system + (gap if turn.system and text else '') + text %}\n"
    "    {%- set turn.taken = loop.index %}\n"
    "  {%- endif %}\n"
    "  {%- if message.role == 'user' or (is_system and text) %}\n"
    "    {%- set turn.last_words = loop.index0 %}\n"
    "  {%- endif %}\n"
    "{%- endfor %}\n"
    "{{- begin + (system_open if thinks or turn.system or offers_tools or has_schema else '') }}\n";

static const char effort_in_words[] =
    "{%- if thinks and asked == 'high' %}{{ effort_high }}{% endif %}\n"
    "{%- if thinks and asked == 'max' %}{{ effort_max }}{% endif %}\n";

static const char effort_as_number[] =
    "{%- if thinks %}\n"
    "  {%- set level = 50 if asked in ['minimal', 'low'] else 100 if asked in ['max', 'ultra'] "
    "else 75 %}\n"
    "  {{- effort_open }}{{ asked if asked is number else level }}{{ effort_close }}\n"
    "{%- endif %}\n";

static const char preamble[] =
    "{{- turn.system }}\n"
    "{%- if offers_tools %}\n"
    "  {{- gap + tools_head }}\n"
    "  {%- for tool in tools %}\n"
    "    {{- ('' if loop.first else '\\n') + (tool.function | tojson) }}\n"
    "  {%- endfor %}\n"
    "  {{- tools_tail }}\n"
    "{%- endif %}\n"
    "{%- if has_schema %}\n"
    "  {{- gap + schema_head + (response_format | tojson) }}\n"
    "{%- endif %}\n";

static const char turns[] =
    "{%- for message in messages %}\n"
    "  {%- set text = text_of(message.content) %}\n"
    "  {%- if message.role == 'assistant' %}\n"
    "    {%- set turn.role = 'assistant' %}\n"
    "    {{- assistant }}\n"
    "    {%- if thinks and (offers_tools or (keeps_reasoning and loop.index0 > turn.last_words)) "
    "%}\n"
    "      {{- think_open + (message.reasoning_content or '') }}\n"
    "    {%- endif %}\n"
    "    {{- think_close + text }}\n"
    "    {%- for call in message.tool_calls or [] %}\n"
    "      {%- set given = call.function.arguments %}\n"
    "      {%- set members = given if given is mapping else {'arguments': given} %}\n"
    "      {{- calls_open if loop.first else '' }}\n"
    "      {{- invoke_open + call.function.name + invoke_name_end }}\n"
    "      {%- for key, value in members.items() %}\n"
    "        {{- ('' if loop.first else '\\n') + param_open + key }}\n"
    "        {{- param_string + value if value is string else param_json + (value | tojson) }}\n"
    "        {{- param_close }}\n"
    "      {%- endfor %}\n"
    "      {{- invoke_close + (calls_close if loop.last else '') }}\n"
    "    {%- endfor %}\n"
    "    {{- end }}\n"
    "  {%- elif message.role not in ['user', 'tool'] and (loop.index0 < turn.taken or not text) "
    "%}\n"
    "  {%- elif message.role not in ['user', 'tool'] and system_open %}\n"
    "    {%- set turn.role = 'system' %}\n"
    "    {{- system_open + text }}\n"
    "  {%- else %}\n"
    "    {{- gap if turn.role == 'user' else user }}\n"
    "    {%- set turn.role = 'user' %}\n"
    "    {%- if message.role == 'user' %}{{ text }}\n"
    "    {%- elif message.role == 'tool' %}{{ result_open + text + result_close }}\n"
    "    {%- else %}{{ late_system_open + text + late_system_close }}\n"
    "    {%- endif %}\n"
    "  {%- endif %}\n"
    "{%- endfor %}\n"
    "{%- if add_generation_prompt is defined and add_generation_prompt %}\n"
    "  {{- assistant + (think_open if thinks else think_close) }}\n"
    "{%- endif %}";

static void put_escaped(rq_buffer *out, const char *text)
{
    for (; *text; text++) {
        if (*text == '\n' || *text == '\'')
            rq_buffer_puts(out, "\\");
        rq_buffer_append(out, *text == '\n' ? "n" : text, 1);
    }
}

void rq_chat_template(rq_buffer *out, const rq_chat_format *format)
{
    /* A variable's name, and the parts of its text. */
    const char *const literals[][4] = {
        {"dsml_token", RQ_DSML}, /* by this name llama.cpp knows how to read tool calls */
        {"begin", RQ_BOS},
        {"end", RQ_EOS},
        {"system_open", format->system},
        {"user", RQ_USER},
        {"assistant", RQ_ASSISTANT},
        {"think_open", RQ_THINK_OPEN},
        {"think_close", RQ_THINK_CLOSE},
        {"gap", "\n\n"},
        {"effort_high", format->high_effort},
        {"effort_max", format->max_effort},
        {"effort_open", format->numbers_effort ? RQ_EFFORT_OPEN : ""},
        {"effort_close", format->numbers_effort ? RQ_EFFORT_CLOSE : ""},
        {"tools_head", format->tools_head},
        {"tools_tail", RQ_TOOLS_TAIL},
        {"schema_head", RQ_FORMAT_SCHEMA_HEAD},
        {"calls_open", "\n\n<" RQ_DSML, format->calls_tag, ">\n"},
        {"calls_close", "</" RQ_DSML, format->calls_tag, ">"},
        {"invoke_open", "<" RQ_DSML, format->invoke_tag, RQ_NAME_OPEN},
        {"invoke_name_end", RQ_INVOKE_NAME_END},
        {"invoke_close", "\n</" RQ_DSML, format->invoke_tag, ">\n"},
        {"param_open", "<" RQ_DSML, format->parameter_tag, RQ_NAME_OPEN},
        {"param_string", RQ_PARAM_STRING},
        {"param_json", RQ_PARAM_JSON},
        {"param_close", "</" RQ_DSML, format->parameter_tag, ">"},
        {"result_open", RQ_RESULT_OPEN},
        {"result_close", RQ_RESULT_CLOSE},
        {"image", RQ_UNSUPPORTED_IMAGE},
        {"late_system_open", RQ_LATE_SYSTEM_OPEN},
        {"late_system_close", RQ_LATE_SYSTEM_CLOSE},
    };
    for (size_t i = 0; i < RQ_COUNT(literals); i++) {
        rq_buffer_printf(out, "{%%- set %s = '", literals[i][0]);
        for (size_t part = 1; part < RQ_COUNT(literals[i]) && literals[i][part]; part++)
            put_escaped(out, literals[i][part]);
        rq_buffer_puts(out, "' %}\n");
    }
    rq_buffer_printf(out, "{%%- set keeps_reasoning = %s %%}\n",
                     format->keeps_turns_reasoning ? "true" : "false");
    rq_buffer_puts(out, start);
    rq_buffer_puts(out, format->numbers_effort ? effort_as_number : effort_in_words);
    rq_buffer_puts(out, preamble);
    rq_buffer_puts(out, turns);
}
