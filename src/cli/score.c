/* `rorqual score`: perplexity, and agreement with another model. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/input.h"
#include "cli/setup.h"
#include "cli/terminal.h"
#include "engine/model_tokenizer.h"
#include "measure/scorer.h"

enum { DEFAULT_TOP = 5, LEAST_WINDOW = 3, QUOTED_BYTES = 20 };

typedef struct {
    cli_model_options model;
    const char *ids, *text, *file;
    const char *against, *against_device;
    int top, chunk, decode, window;
    bool json;
} score_options;

/* All that the command opens. */
typedef struct {
    rq_model *model, *base;
    rq_tokens tokens;
    rq_score_job job;
    rq_scores scores;
} score_state;

static void parse(score_options *o, int argc, char **argv)
{
    *o = (score_options){.top = DEFAULT_TOP};
    const cli_option table[] = {
        {"ids", 0, "LIST", "Token ids, separated by commas", .text = &o->ids},
        {"file", 'f', "FILE", "A text file; markers in it count", .text = &o->file},
        {"prompt", 'p', "TEXT", "The text itself", .text = &o->text},
        {"top", 0, "K", "List the K likeliest tokens at each position in the JSON (default: 5)",
         .integer = &o->top},
        {"chunk", 0, "N", "Tokens read at a time; 1 takes the decode path", .integer = &o->chunk,
         .min = 1},
        {"decode", 0, "N", "Take the decode path for the last N tokens only", .integer = &o->decode,
         .max = RQ_MAX_CONTEXT},
        {"window", 0, "N", "Cut the text into runs of N tokens and score their second halves",
         .integer = &o->window, .min = LEAST_WINDOW, .max = RQ_MAX_CONTEXT},
        {"against", 0, "MODEL", "Also give the KL divergence and top-1 agreement with this model",
         .text = &o->against},
        {"against-device", 0, "cpu|cuda|vulkan",
         "Run that model there; alone, compare the model with itself on that device",
         .text = &o->against_device},
        {"json", 0, NULL, "Print every prediction, as JSON", .on = &o->json},
    };
    cli_parser parser = {
        .usage = "(--ids LIST | -f FILE | -p TEXT) [OPTIONS]",
        .about = "Scores how well the model predicts a text. No BOS is added.",
    };
    cli_add_options(&parser, table, RQ_COUNT(table));
    cli_add_synthetic_options(&parser, &o->model);
    cli_add_model_options(&parser, &o->model);
    cli_parse(&parser, argc, argv);
    o->model.synthetic.overlap_experts = true; /* nothing is timed, and it saves memory */
}

/* Takes what `tokenize` prints, too. */
static rq_status parse_ids(rq_tokens *out, const char *text, int vocab, rq_error *err)
{
    static const char SEPARATORS[] = ",[] \t\r\n";
    while (*(text += strspn(text, SEPARATORS))) {
        const int size = (int)strcspn(text, SEPARATORS);
        char *end;
        const long id = strtol(text, &end, 10);
        if (end != text + size)
            return rq_fail(err, RQ_ERR_ARGUMENT, "--ids takes numbers and commas, not '%.*s'",
                           RQ_MIN(size, QUOTED_BYTES), text);
        if (id < 0 || id >= vocab)
            return rq_fail(err, RQ_ERR_FORMAT,
                           "token id %.*s is out of range: this model's ids are 0 to %d",
                           RQ_MIN(size, QUOTED_BYTES), text, vocab - 1);
        RQ_TRY(rq_tokens_append(out, &(int32_t){(int32_t)id}, 1, err));
        text = end;
    }
    return RQ_OK;
}

static rq_status encode_text(rq_tokens *out, const score_options *o, const rq_model *model,
                             rq_error *err)
{
    rq_buffer text = {0};
    rq_tokenizer *tokenizer = NULL;
    rq_status status = cli_read_text(&text, o->text, o->file, err);
    if (status == RQ_OK)
        status = rq_model_tokenizer(&tokenizer, model, err);
    if (status == RQ_OK)
        status = rq_tokenizer_encode(out, tokenizer, text.data, text.size, RQ_TEXT_MARKED, err);
    rq_tokenizer_close(tokenizer);
    rq_buffer_free(&text);
    return status;
}

static rq_status read_tokens(rq_tokens *out, const score_options *o, const rq_model *model,
                             rq_error *err)
{
    RQ_TRY(o->ids ? parse_ids(out, o->ids, rq_model_network(model)->shape.vocab, err)
                  : encode_text(out, o, model, err));
    const size_t run = o->window ? (size_t)o->window : out->count;
    const int context = o->model.plan.context ? o->model.plan.context : rq_model_context(model);
    if (!out->count)
        return rq_fail(err, RQ_ERR_FORMAT, "there is nothing to score: the text is empty");
    if (out->count < run)
        return rq_fail(err, RQ_ERR_FORMAT,
                       "the text has %zu tokens, too few for one window of %d; lower --window",
                       out->count, o->window);
    if (run > (size_t)context || out->count > INT_MAX - RQ_MAX_CONTEXT)
        return rq_fail(err, RQ_ERR_CONTEXT,
                       "%zu tokens do not fit in the context of %d; raise -c, or score the text in "
                       "runs with --window",
                       run, context);
    return RQ_OK;
}

/* Loads a model for the job, whose chunk it may lower to what the device has room for. */
static rq_status load(rq_scored_model *out, rq_score_job *job, const rq_model *model,
                      const score_options *o, const char *device, rq_error *err)
{
    rq_plan_request request = o->model.plan;
    request.synthetic = o->model.synthetic.name != NULL;
    request.device = device ? device : request.device;
    if (device) /* the comparison is with one device */
        request.ranks = (rq_rank_options){.alone = true};
    request.model_context = rq_model_context(model);
    request.context = job->window ? job->window : job->count;
    if (o->chunk)
        request.batch_rows = RQ_MIN(o->chunk, request.context);

    rq_plan plan;
    out->network = rq_model_network(model);
    RQ_TRY(cli_make_plan(&plan, model, &request, err));
    job->chunk = RQ_MIN(job->chunk, plan.options.max_rows);
    return cli_open_backend(&out->be, out->network, &plan, err);
}

static rq_status prepare(score_state *s, const score_options *o, rq_error *err)
{
    RQ_TRY(cli_open_weights(&s->model, &o->model, err));
    if (o->against)
        RQ_TRY(rq_model_open(&s->base, o->against, err));
    const rq_model *base = s->base ? s->base : s->model;
    const int vocab = rq_model_network(s->model)->shape.vocab;
    if (rq_model_network(base)->shape.vocab != vocab)
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "%s has a vocabulary of %d tokens and the model one of %d; compare models "
                       "that share a tokenizer",
                       o->against, rq_model_network(base)->shape.vocab, vocab);
    RQ_TRY(read_tokens(&s->tokens, o, s->model, err));

    s->job = (rq_score_job){
        .ids = s->tokens.ids,
        .count = (int)s->tokens.count,
        .chunk = o->chunk ? o->chunk : INT_MAX,
        .decode = o->decode,
        .window = o->window,
        .top = o->json ? RQ_MIN(o->top, vocab) : 0,
    };
    RQ_TRY(load(&s->job.model, &s->job, s->model, o, NULL, err));
    if (o->against || o->against_device)
        RQ_TRY(load(&s->job.base, &s->job, base, o, o->against_device, err));
    return RQ_OK;
}

typedef enum { IDS, NEXT_LOGPROB, TOP_IDS, TOP_LOGPROBS } table_column;

static void print_entry(const score_state *s, table_column which, int index)
{
    if (which == IDS) {
        printf("%d", s->job.ids[index]);
    } else if (!s->scores.scored[index]) {
        fputs("null", stdout);
    } else if (which == NEXT_LOGPROB) {
        printf("%.9g", s->scores.next_logprob[index]);
    } else {
        const rq_scored_token *top = s->scores.top + (size_t)index * s->job.top;
        putchar('[');
        for (int k = 0; k < s->job.top; k++)
            printf("%s%.9g", k ? ", " : "",
                   which == TOP_IDS ? (double)top[k].token : top[k].logprob);
        putchar(']');
    }
}

static void print_json(const score_state *s)
{
    static const char *const NAMES[] = {"ids", "next_logprob", "top_ids", "top_logprobs"};
    putchar('{');
    for (table_column which = IDS; which <= TOP_LOGPROBS; which++) {
        printf("\"%s\": [", NAMES[which]);
        for (int i = 0; i < s->job.count - (which == NEXT_LOGPROB); i++) {
            fputs(i ? ", " : "", stdout);
            print_entry(s, which, i);
        }
        fputs("],\n ", stdout);
    }
    if (s->job.base.be)
        printf("\"mean_kl\": %.9g, \"top1_agreement\": %.9g, ", s->scores.mean_kl,
               s->scores.top1_agreement);
    printf("\"predictions\": %d, \"perplexity\": ", s->scores.predictions);
    if (isfinite(s->scores.perplexity))
        printf("%.9g}\n", s->scores.perplexity);
    else
        puts("null}");
}

static void print_summary(const score_state *s)
{
    printf("predictions      %d\n", s->scores.predictions);
    if (s->scores.predictions)
        printf("perplexity       %.6g\n", s->scores.perplexity);
    if (s->job.base.be)
        printf("mean KL          %.6g\ntop-1 agreement  %.2f%%\n", s->scores.mean_kl,
               100 * s->scores.top1_agreement);
}

static void release(score_state *s)
{
    rq_scores_free(&s->scores);
    if (s->job.base.be)
        s->job.base.be->ops->close(s->job.base.be);
    if (s->job.model.be)
        s->job.model.be->ops->close(s->job.model.be);
    rq_tokens_free(&s->tokens);
    rq_model_close(s->base);
    rq_model_close(s->model);
}

rq_status cli_score(int argc, char **argv, rq_error *err)
{
    score_options o;
    parse(&o, argc, argv);
    if (!!o.ids == (o.file || o.text))
        return rq_fail(err, RQ_ERR_ARGUMENT, "give either --ids, or a text with -f or -p");

    score_state s = {0};
    rq_status status = prepare(&s, &o, err);
    if (status == RQ_OK) {
        cli_bar bar;
        s.job.progress = cli_bar_start(&bar, "Scoring");
        status = rq_score(&s.scores, &s.job, err);
        cli_bar_end(&bar);
    }
    if (status == RQ_OK)
        (o.json ? print_json : print_summary)(&s);
    release(&s);
    return status;
}
