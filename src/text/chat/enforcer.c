#include "text/chat/enforcer.h"

#include <stdlib.h>

#include "format/chat_literals.h"
#include "text/chat/dsml_tags.h"
#include "text/grammar/distinct.h"
#include "text/grammar/pattern.h"
#include "text/grammar/schema.h"

enum { CACHED_MASKS = 32 };

/* What all replies to one prompt share. It does not change once it is compiled. */
typedef struct {
    bool starts_reasoning;
    int budget;
    bool has_grammar;
    rq_grammar grammar;
    rq_place start;
    rq_buffer lead; /* the content of a message that is continued */
    /* How a forced call opens, in the tokens that the model is used to and would not pick unless
     * it meant to call. */
    rq_tokens opening;
} reply_rules;

struct rq_enforcer {
    const rq_lexicon *lexicon;
    const rq_tokenizer *tokenizer;
    const reply_rules *rules; /* `own`, or another enforcer's */
    reply_rules own;

    bool in_reasoning, stuck;
    int budget; /* tokens of reasoning left, or RQ_NO_BUDGET */
    rq_automaton automaton;
    rq_distinct *distinct; /* NULL unless the grammar needs it */
    rq_state state;
    size_t opened; /* tokens of the opening */

    uint32_t *masks; /* [CACHED_MASKS + 1][words]: by state, then one for single use */
    rq_state mask_states[CACHED_MASKS];
};

bool rq_restricts_content(const rq_chat *chat, rq_demands demands)
{
    return chat->format != RQ_FORMAT_TEXT || demands.answer_count || demands.pattern.size;
}

static bool restricts_calls(const rq_chat *chat)
{
    for (size_t i = 0; i < chat->tool_count; i++)
        if (chat->tools[i].strict || chat->tools[i].barred)
            return true;
    return false;
}

static void name_the_tool(rq_error *err, rq_string name)
{
    enum { SHOWN = 64 };
    if (!err)
        return;
    const rq_error cause = *err;
    rq_error_set(err, cause.status, "tool \"%.*s\": %.900s", (int)RQ_MIN(name.size, SHOWN),
                 name.data, cause.message);
}

static rq_status fits_nothing(rq_error *err)
{
    return rq_fail(err, RQ_ERR_ARGUMENT,
                   "no value fits the schema: its keywords contradict each other, or it requires "
                   "itself without end");
}

static bool may_call(const rq_tool *tool, rq_demands demands)
{
    return !tool->barred && (!demands.only_tool || tool == demands.only_tool);
}

/* From the wrapper's opening tag to the end. Each tool's arguments are left as a junction, and they
 * lie in a row from *arguments on. */
static rq_place calls(rq_place *arguments, rq_grammar *g, const rq_chat *chat, rq_demands demands)
{
    const rq_chat_format *format = chat->revision;
    const rq_place after = rq_grammar_junction(g);
    const rq_place close = rq_grammar_tag(g, "</", format->invoke_tag, ">\n", after);
    *arguments = (rq_place)rq_grammar_size(g);
    for (size_t i = 0; i < chat->tool_count; i++)
        rq_grammar_junction(g);
    rq_place named = RQ_NEVER;
    for (size_t i = 0; i < chat->tool_count && !g->full; i++) {
        if (!may_call(&chat->tools[i], demands))
            continue;
        const rq_place rest = rq_grammar_text(g, RQ_INVOKE_NAME_END,
                                              rq_grammar_call(g, *arguments + (rq_place)i, close));
        named = rq_grammar_either(g, named, rq_grammar_bytes(g, chat->tools[i].name, rest));
    }
    const rq_place invoke = rq_grammar_tag(g, "<", format->invoke_tag, RQ_NAME_OPEN, named);
    rq_grammar_join(g, after, rq_grammar_tag(g, "</", format->calls_tag, ">", RQ_RETURN));
    if (!demands.only_tool)
        rq_grammar_join(g, after, invoke);
    return rq_grammar_tag(g, "<", format->calls_tag, ">\n", invoke);
}

static void join_strict_arguments(rq_compiler *compiler, const rq_chat *chat, rq_demands demands,
                                  rq_place arguments)
{
    for (size_t i = 0; i < chat->tool_count && compiler->status == RQ_OK; i++) {
        const rq_tool *tool = &chat->tools[i];
        if (!tool->strict || !may_call(tool, demands))
            continue;
        const rq_place rule = rq_schema_compile(compiler, tool->parameters, RQ_FORM_ARGUMENTS);
        rq_grammar_join(compiler->grammar, arguments + (rq_place)i, rule);
        if (rule == RQ_NEVER && compiler->status == RQ_OK)
            compiler->status = fits_nothing(compiler->err);
        if (compiler->status != RQ_OK)
            name_the_tool(compiler->err, tool->name);
    }
}

/* These come last and take what room is left. Joining an empty junction takes none. */
static void join_other_arguments(rq_compiler *compiler, const rq_chat *chat, rq_demands demands,
                                 rq_place arguments)
{
    const rq_place anything = rq_schema_compile(compiler, NULL, RQ_FORM_ARGUMENTS);
    for (size_t i = 0; i < chat->tool_count && compiler->status == RQ_OK; i++) {
        const rq_tool *tool = &chat->tools[i];
        if (tool->strict || !may_call(tool, demands))
            continue;
        const rq_place rule =
            demands.must_call
                ? rq_schema_compile_leniently(compiler, tool->parameters, RQ_FORM_ARGUMENTS)
                : RQ_NEVER;
        rq_grammar_join(compiler->grammar, arguments + (rq_place)i,
                        rule == RQ_NEVER ? anything : rule);
    }
}

static rq_place any_text(rq_grammar *g, rq_place next)
{
    const rq_place loop = rq_grammar_junction(g);
    rq_grammar_join(g, loop, next);
    rq_grammar_join(g, loop, rq_grammar_byte(g, 0, (uint8_t)*RQ_MARK - 1, loop));
    rq_grammar_join(g, loop, rq_grammar_add(g, (rq_node){RQ_NODE_TEXT, loop, .max = RQ_UNLIMITED}));
    return loop;
}

static rq_status too_large(rq_error *err, const char *what)
{
    return rq_fail(err, RQ_ERR_ARGUMENT,
                   "%s is too large to enforce: a request may take %d grammar nodes", what,
                   RQ_GRAMMAR_MAX_NODES);
}

static rq_status one_of(rq_place *out, rq_grammar *g, rq_demands demands, rq_error *err)
{
    rq_string *sorted = calloc(demands.answer_count, sizeof *sorted);
    if (!sorted)
        return rq_fail_memory(err);
    memcpy(sorted, demands.answers, demands.answer_count * sizeof *sorted);
    *out = rq_grammar_junction(g); /* or the empty text alone would make a grammar of no nodes */
    rq_grammar_join(g, *out, rq_grammar_choice(g, sorted, demands.answer_count, RQ_RETURN));
    free(sorted);
    return g->full ? too_large(err, "the list of choices") : RQ_OK;
}

static rq_status match_of(rq_place *out, rq_grammar *g, rq_string pattern, rq_error *err)
{
    rq_language language;
    const bool known = rq_pattern_read_whole(&language, pattern);
    const bool full = language.full, empty = known && !full && rq_language_is_empty(&language);
    if (known && !full)
        *out = rq_grammar_language(g, &language, (rq_limits){0, RQ_UNLIMITED}, false, RQ_RETURN);
    rq_language_free(&language);
    if (!known)
        return rq_fail(
            err, RQ_ERR_ARGUMENT,
            "the regular expression cannot be enforced: use JavaScript's syntax, with no "
            "back references, \\b, \\p or look-behind, and look-ahead only at the start");
    if (empty)
        return rq_fail(err, RQ_ERR_ARGUMENT, "no text matches the regular expression");
    return full || g->full ? too_large(err, "the regular expression") : RQ_OK;
}

/* For content that is restricted. */
static rq_place content(rq_compiler *compiler, const rq_chat *chat, rq_demands demands)
{
    rq_place rule = RQ_NEVER;
    if (demands.answer_count)
        compiler->status = one_of(&rule, compiler->grammar, demands, compiler->err);
    else if (demands.pattern.size)
        compiler->status = match_of(&rule, compiler->grammar, demands.pattern, compiler->err);
    else if (chat->format == RQ_FORMAT_JSON_SCHEMA)
        rule = rq_schema_compile(compiler, chat->schema, RQ_FORM_JSON);
    else
        rule = rq_schema_compile(compiler, NULL, RQ_FORM_OBJECT);
    if (rule == RQ_NEVER && compiler->status == RQ_OK)
        compiler->status = fits_nothing(compiler->err);
    return rule;
}

/* Everything after the reasoning. */
static rq_place answer(rq_compiler *compiler, const rq_chat *chat, rq_demands demands)
{
    rq_grammar *g = compiler->grammar;
    rq_place arguments = RQ_NEVER;
    const rq_place called = chat->tool_count ? calls(&arguments, g, chat, demands) : RQ_NEVER;
    rq_place start = rq_grammar_text(g, "\n\n", called);
    if (!demands.must_call)
        start = rq_restricts_content(chat, demands)
                    ? rq_grammar_either(g, content(compiler, chat, demands), start)
                    : any_text(g, rq_grammar_either(g, RQ_RETURN, called));
    if (called != RQ_NEVER) {
        join_strict_arguments(compiler, chat, demands, arguments);
        join_other_arguments(compiler, chat, demands, arguments);
    }
    return start;
}

static void read_text(rq_enforcer *e, rq_string text)
{
    e->state = e->distinct ? rq_distinct_read(e->distinct, e->state, text)
                           : rq_automaton_read(&e->automaton, e->state, text);
}

static rq_status compile(reply_rules *rules, const rq_chat *chat, rq_demands demands, rq_error *err)
{
    rq_compiler compiler = {
        .grammar = &rules->grammar, .parameter_tag = chat->revision->parameter_tag, .err = err};
    rules->start = answer(&compiler, chat, demands);
    rq_compiler_free(&compiler);
    RQ_TRY(compiler.status);
    rq_grammar_prune(&rules->grammar);
    if (rules->grammar.full)
        return rq_schema_too_large(err);
    if (rules->start == RQ_NEVER)
        return rq_fail(err, RQ_ERR_ARGUMENT, "a call is demanded, but no tool may be called");
    if (chat->continues && !demands.must_call) {
        const rq_string lead = chat->messages[chat->message_count - 1].content;
        rq_buffer_append(&rules->lead, lead.data, lead.size);
    }
    return rules->lead.failed ? rq_fail_memory(err) : RQ_OK;
}

static rq_status open_automaton(rq_enforcer *e, rq_error *err)
{
    const reply_rules *rules = e->rules;
    e->state = rq_automaton_open(&e->automaton, &rules->grammar, rules->start);
    if (e->state == RQ_DEAD)
        return fits_nothing(err);
    if (rules->grammar.has_distinct && !(e->distinct = rq_distinct_open(e->lexicon, &e->automaton)))
        return rq_fail_memory(err);
    read_text(e, rq_string_in(&rules->lead));
    if (e->state == RQ_DEAD)
        return rq_fail(
            err, RQ_ERR_ARGUMENT,
            "the assistant message to be continued is not the start of a reply in that format");
    return RQ_OK;
}

/* Frees `text`. */
static rq_status add_to_opening(rq_enforcer *e, rq_buffer *text, rq_text_mode mode, rq_error *err)
{
    const rq_status status = text->failed ? rq_fail_memory(err)
                                          : rq_tokenizer_encode(&e->own.opening, e->tokenizer,
                                                                text->data, text->size, mode, err);
    rq_buffer_free(text);
    return status;
}

static rq_status encode_opening(rq_enforcer *e, const rq_chat_format *format, const rq_tool *tool,
                                rq_error *err)
{
    rq_buffer markup = {0}, head = {0};
    rq_buffer_printf(&markup, "\n\n<" RQ_DSML "%s>\n%s", format->calls_tag,
                     tool ? "<" RQ_DSML : "");
    RQ_TRY(add_to_opening(e, &markup, RQ_TEXT_MARKED, err));
    if (!tool)
        return RQ_OK;
    rq_buffer_printf(&head, "%s" RQ_NAME_OPEN "%.*s" RQ_INVOKE_NAME_END, format->invoke_tag,
                     (int)tool->name.size, tool->name.data);
    return add_to_opening(e, &head, RQ_TEXT_PLAIN, err);
}

static int32_t marker(const rq_enforcer *e, rq_marker which)
{
    return rq_tokenizer_marker(e->tokenizer, which);
}

static uint32_t *mask_at(const rq_enforcer *e, size_t slot)
{
    return e->masks + slot * rq_lexicon_mask_words(e->lexicon);
}

/* That token alone, or all but it. */
static const uint32_t *single_mask(const rq_enforcer *e, int32_t token, bool all_but)
{
    uint32_t *mask = mask_at(e, CACHED_MASKS);
    const size_t words = rq_lexicon_mask_words(e->lexicon);
    memset(mask, all_but ? UINT8_MAX : 0, words * sizeof *mask);
    mask[words - 1] >>= 32 * words - (size_t)rq_tokenizer_size(e->tokenizer);
    mask[token / 32] ^= 1U << token % 32;
    return mask;
}

static bool is_empty(const uint32_t *mask, size_t words)
{
    while (words && !*mask) {
        mask++;
        words--;
    }
    return !words;
}

static const uint32_t *grammar_mask(rq_enforcer *e)
{
    const size_t slot = (size_t)e->state % CACHED_MASKS;
    uint32_t *mask = mask_at(e, slot);
    if (e->state != RQ_DEAD && e->mask_states[slot] != e->state) {
        rq_lexicon_mask(mask, e->lexicon, &e->automaton, e->state);
        if (rq_automaton_read(&e->automaton, e->state, rq_string_of(RQ_MARK)) != RQ_DEAD)
            rq_mask_set(mask, marker(e, RQ_MARKER_DSML));
        if (rq_automaton_is_whole(&e->automaton, e->state))
            rq_mask_set(mask, marker(e, RQ_MARKER_EOS));
        e->mask_states[slot] = e->state;
    }
    if (e->distinct && e->state != RQ_DEAD) {
        mask = memcpy(mask_at(e, CACHED_MASKS), mask,
                      rq_lexicon_mask_words(e->lexicon) * sizeof *mask);
        rq_distinct_filter(e->distinct, mask, e->state);
    }
    e->stuck |= e->state == RQ_DEAD || is_empty(mask, rq_lexicon_mask_words(e->lexicon));
    return e->stuck ? single_mask(e, marker(e, RQ_MARKER_EOS), false) : mask;
}

static const uint32_t *allowed(void *state)
{
    rq_enforcer *e = state;
    if (e->in_reasoning && !e->budget)
        return single_mask(e, marker(e, RQ_MARKER_THINK_CLOSE), false);
    if (!e->rules->has_grammar)
        return NULL;
    if (e->in_reasoning)
        return single_mask(e, marker(e, RQ_MARKER_EOS), true);
    if (e->opened < e->rules->opening.count)
        return single_mask(e, e->rules->opening.ids[e->opened], false);
    return grammar_mask(e);
}

static void accept(void *state, int32_t token)
{
    rq_enforcer *e = state;
    if (e->in_reasoning) {
        e->in_reasoning = token != marker(e, RQ_MARKER_THINK_CLOSE);
        e->budget -= e->budget > 0;
    } else if (e->rules->has_grammar && token != marker(e, RQ_MARKER_EOS)) {
        const bool mark = token == marker(e, RQ_MARKER_DSML);
        e->opened += e->opened < e->rules->opening.count;
        read_text(e, mark ? rq_string_of(RQ_MARK) : rq_tokenizer_piece(e->tokenizer, token));
        if (rq_automaton_forget(&e->automaton, &e->state))
            memset(e->mask_states, RQ_DEAD, sizeof e->mask_states);
    }
}

/* Takes the enforcer to where its reply starts. */
static rq_status begin(rq_enforcer *e, rq_error *err)
{
    const reply_rules *rules = e->rules;
    e->in_reasoning = rules->starts_reasoning;
    e->budget = rules->budget;
    if (!rules->has_grammar && (!e->in_reasoning || e->budget == RQ_NO_BUDGET))
        return RQ_OK;
    e->masks = calloc((CACHED_MASKS + 1) * rq_lexicon_mask_words(e->lexicon), sizeof *e->masks);
    if (!e->masks)
        return rq_fail_memory(err);
    if (rules->has_grammar)
        RQ_TRY(open_automaton(e, err));
    for (size_t i = 0; !rules->starts_reasoning && i < rules->opening.count; i++)
        accept(e, rules->opening.ids[i]);
    return RQ_OK;
}

static rq_status prepare(rq_enforcer *e, const rq_chat *chat, rq_demands demands, rq_prompt *prompt,
                         rq_error *err)
{
    reply_rules *rules = &e->own;
    e->rules = rules;
    rules->starts_reasoning = prompt->in_reasoning;
    rules->budget = demands.reasoning_budget;
    rules->has_grammar =
        rq_restricts_content(chat, demands) || demands.must_call || restricts_calls(chat);
    if (rules->has_grammar)
        RQ_TRY(compile(rules, chat, demands, err));
    if (demands.must_call)
        RQ_TRY(encode_opening(e, chat->revision, demands.only_tool, err));
    RQ_TRY(begin(e, err));
    return e->opened ? rq_tokens_append(&prompt->tokens, rules->opening.ids, e->opened, err)
                     : RQ_OK;
}

static rq_enforcer *allocate(const rq_lexicon *lexicon)
{
    rq_enforcer *e = calloc(1, sizeof *e);
    if (e) {
        e->lexicon = lexicon;
        e->tokenizer = rq_lexicon_tokenizer(lexicon);
    }
    return e;
}

/* Closes *out unless `status` is RQ_OK, and returns that. */
static rq_status settle(rq_enforcer **out, rq_status status)
{
    if (status != RQ_OK) {
        rq_enforcer_close(*out);
        *out = NULL;
    }
    return status;
}

rq_status rq_enforcer_open(rq_enforcer **out, const rq_lexicon *lexicon, const rq_chat *chat,
                           rq_demands demands, rq_prompt *prompt, rq_error *err)
{
    *out = allocate(lexicon);
    return *out ? settle(out, prepare(*out, chat, demands, prompt, err)) : rq_fail_memory(err);
}

rq_status rq_enforcer_open_another(rq_enforcer **out, const rq_enforcer *first, rq_error *err)
{
    *out = allocate(first->lexicon);
    if (!*out)
        return rq_fail_memory(err);
    (*out)->rules = first->rules;
    return settle(out, begin(*out, err));
}

void rq_enforcer_close(rq_enforcer *enforcer)
{
    if (!enforcer)
        return;
    rq_distinct_close(enforcer->distinct);
    rq_automaton_close(&enforcer->automaton);
    rq_grammar_free(&enforcer->own.grammar);
    rq_buffer_free(&enforcer->own.lead);
    rq_tokens_free(&enforcer->own.opening);
    free(enforcer->masks);
    free(enforcer);
}

rq_guide rq_enforcer_guide(rq_enforcer *enforcer)
{
    return enforcer->masks ? (rq_guide){allowed, accept, enforcer} : (rq_guide){0};
}

bool rq_enforcer_is_stuck(const rq_enforcer *enforcer)
{
    return enforcer->stuck;
}
