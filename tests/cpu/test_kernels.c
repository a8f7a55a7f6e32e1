/* Holds every kernel of every instruction set that this processor has to its plain twin.
 *
 * usage: test_kernels [--time] [PATTERN]
 * PATTERN is a shell pattern for names such as "AVX2 Q8_0 64x4096 by 7". With --time it prints one
 * core's speed on real sizes, with the weights in memory and not in a cache. It needs no library
 * but libc, so that it builds with a bare cross compiler. */
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "backend/cpu/multiply.h"
#include "support/guarded.h"
#include "synth/random.h"

enum { SEED = 20260424 };

/* Each limit is on the root mean square of the errors, as a share of the expected values'. No one
 * error may be WORST_CASE times as large: five deviations, in outputs of unequal size. */
#define WORST_CASE 8
/* Up to 16,384 terms added in another order walk 2^-25 sqrt(16,384) at most. */
#define FLOAT_LIMIT 4e-6
/* Even inputs rounded to 255 steps err by 1/254 = 0.39%. */
#define ROUNDING_LIMIT 0.005
/* A BF16 factor errs by 0.17%. So does a logit, which is 0.42% of a weight at the trials' deviation
 * of 2.5; with the weight's own rounding that makes 0.45%. */
#define BF16_LIMIT 0.006

typedef struct trial trial;
struct trial {
    char name[80];
    guarded_set buffers;
    /* With `singly`, one input or one head at a time, which must give the same bits. */
    void (*run)(const trial *t, rq_team *team, float *out, bool singly);
    size_t outputs;
    double limit, exact_limit;

    double bytes, flops;
    const float *in, *other;
    int count, terms;
    rq_tensor matrix;
    rq_attention attention;
    const uint8_t *index_rows;
    const rq_index_query *queries;
};

typedef struct {
    bool timing;
    const char *pattern;
    uint64_t draws;
    rq_pool *pool;
    rq_cpu_target targets[16]; /* the usable ones, ended by a NULL name */
    int passed, failed;
} harness;

static float uniform(harness *h)
{
    return (float)(rq_mix64(h->draws++) >> 40) * 0x1p-23F - 1;
}

static float *random_floats(harness *h, trial *t, size_t count, float range)
{
    float *values = guarded_take(&t->buffers, count * sizeof(float));
    for (size_t i = 0; i < count; i++)
        values[i] = range * uniform(h);
    return values;
}

static bool chosen(const harness *h, const trial *t, const rq_cpu_target *target)
{
    char name[128];
    snprintf(name, sizeof name, "%s %s", target->name, t->name);
    return fnmatch(h->pattern, name, FNM_EXTMATCH) == 0;
}

/* Names the trial, and says whether any target is to run it. Its values depend on that name alone,
 * so a pattern repeats a failure. */
__attribute__((format(printf, 3, 4))) static bool begin(harness *h, trial *t, const char *format,
                                                        ...)
{
    *t = (trial){.limit = FLOAT_LIMIT, .exact_limit = FLOAT_LIMIT};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(t->name, sizeof t->name, format, arguments);
    va_end(arguments);
    h->draws = SEED;
    for (const char *letter = t->name; *letter; letter++)
        h->draws = rq_mix64(h->draws + (uint8_t)*letter);
    for (const rq_cpu_target *target = h->targets; target->name; target++)
        if (chosen(h, t, target))
            return true;
    return false;
}

/* What the limits apply to; NaN if any value is. */
static double relative_error(const float *got, const float *want, size_t count)
{
    double squares = 0;
    double errors = 0;
    double worst = 0;
    for (size_t i = 0; i < count; i++) {
        const double error = fabs((double)got[i] - want[i]);
        errors += error * error;
        worst = fmax(worst, error);
        squares += (double)want[i] * want[i];
    }
    const double outlying = worst * worst * (double)count / (WORST_CASE * WORST_CASE);
    return sqrt((outlying > errors ? outlying : errors) / squares);
}

static void report(harness *h, bool passed, const trial *t, const char *target, const char *what,
                   double error)
{
    *(passed ? &h->passed : &h->failed) += 1;
    if (!passed)
        printf("FAILED %s %s: %s (%g)\n", target, t->name, what, error);
}

static void check(harness *h, const trial *t, rq_team *team, const rq_cpu_target *target,
                  float *const out[3])
{
    const size_t bytes = t->outputs * sizeof(float);
    for (int exact = 0; exact < 2; exact++) {
        rq_kernels_init(&team->kernels, target, exact);
        for (int singly = 0; singly < 2; singly++)
            t->run(t, team, memset(out[1 + singly], 0xFF, bytes), singly);
        const double error = relative_error(out[1], out[0], t->outputs);
        report(h, error <= (exact ? t->exact_limit : t->limit), t, target->name,
               exact ? "differs from its twin in exact mode" : "differs from its twin", error);
        report(h, memcmp(out[1], out[2], bytes) == 0, t, target->name, "has other bits singly",
               relative_error(out[2], out[1], t->outputs));

        if (!team->kernels.prefill_attend)
            continue;
        team->prefill = true;
        t->run(t, team, memset(out[2], 0xFF, bytes), false);
        team->prefill = false;
        const double prefill_error = relative_error(out[2], out[0], t->outputs);
        report(h, memcmp(out[1], out[2], bytes) == 0 || (!exact && prefill_error <= BF16_LIMIT), t,
               target->name, "differs from its twin in prefill", prefill_error);
    }
}

/* Time that other processes take is left out. */
static double own_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void measure(const trial *t, rq_team *team, const rq_cpu_target *target, float *out)
{
    rq_kernels_init(&team->kernels, target, false);
    team->prefill = true;
    double best = INFINITY;
    for (const double end = own_seconds() + 0.25; own_seconds() < end;) {
        const int repeats = best < 1e-3 ? 100 : 1;
        const double start = own_seconds();
        for (int i = 0; i < repeats; i++)
            t->run(t, team, out, false);
        best = fmin(best, (own_seconds() - start) / repeats);
    }
    printf("%-9s %-36s %10.1f us %7.1f GB/s %7.1f GFLOP/s\n", target->name, t->name, 1e6 * best,
           t->bytes / best / 1e9, t->flops / best / 1e9);
}

static void finish(harness *h, trial *t)
{
    rq_team team = {.pool = h->pool, .threads = 1, .nodes = 1};
    team.scratch = guarded_take(&t->buffers, RQ_KERNEL_SCRATCH);
    if (t->matrix.cols)
        team.packed = guarded_take(&t->buffers, t->count * rq_packed_bytes(t->matrix.cols));
    float *out[3]; /* the twin's, the kernel's, and the kernel's singly */
    for (int i = 0; i < (h->timing ? 1 : 3); i++)
        out[i] = guarded_take(&t->buffers, t->outputs * sizeof(float));
    rq_kernels_init(&team.kernels, rq_targets, true);
    if (!h->timing)
        t->run(t, &team, out[0], false);
    for (const rq_cpu_target *target = h->targets; target->name; target++) {
        if (chosen(h, t, target) && h->timing)
            measure(t, &team, target, out[0]);
        else if (chosen(h, t, target))
            check(h, t, &team, target, out);
    }
    report(h, guarded_release(&t->buffers), t, "a kernel of", "wrote before a buffer", 0);
}

static void run_product(const trial *t, rq_team *team, float *out, bool singly)
{
    const int step = singly ? 1 : t->count;
    for (size_t i = 0; i < (size_t)t->count; i += step) {
        const rq_cpu_product product = {
            t->matrix, out + i * t->matrix.rows, t->matrix.rows, NULL, NULL, step};
        rq_multiply(team, t->in + i * t->matrix.cols, step, &product, 1);
    }
}

/* Makes each 32 values 8-bit codes times a power of two of their own, up to 64 apart. Integer
 * kernels then round nothing, unless one scale covers more than it may. */
static void make_representable(harness *h, float *values, size_t count)
{
    for (float *run = values; run < values + count; run += 32) {
        run[(int)(15.9F * uniform(h)) + 16] = copysignf(1, uniform(h));
        const float scale = exp2f(roundf(3 * uniform(h)) - 7);
        for (int i = 0; i < 32; i++)
            run[i] = roundf(127 * run[i]) * scale;
    }
}

static void try_product(harness *h, rq_tensor matrix, int inputs, bool representable)
{
    trial t;
    if (!begin(h, &t, "%s%s %dx%d by %d%s", rq_type_describe(matrix.type)->name,
               matrix.float_scales ? "/F32" : "", matrix.rows, matrix.cols, inputs,
               representable ? "" : " rounded"))
        return;
    rq_random_fill(&matrix, guarded_take(&t.buffers, rq_tensor_bytes(&matrix)), 0.02F, h->draws++);
    float *in = random_floats(h, &t, (size_t)inputs * matrix.cols, 1);
    if (representable)
        make_representable(h, in, (size_t)inputs * matrix.cols);
    else
        t.limit = ROUNDING_LIMIT;
    t.run = run_product;
    t.matrix = matrix;
    t.in = in;
    t.count = inputs;
    t.outputs = (size_t)inputs * matrix.rows;
    t.bytes = (double)rq_tensor_bytes(&matrix);
    t.flops = 2.0 * (double)t.outputs * matrix.cols;
    finish(h, &t);
}

static void try_type(harness *h, rq_type type, bool float_scales)
{
    /* Rows, columns and inputs. Among them are the widths of Flash and Pro, half a slab, rows that
     * do not fill a tile, and each number of inputs that a tile can be left with. */
    static const int checked[][3] = {{1, 256, 1},    {6, 768, 2},    {131, 256, 3},
                                     {20, 1024, 4},  {7, 1536, 5},   {33, 4096, 7},
                                     {18, 7168, 17}, {5, 16384, 2},  {48, 512, 103},
                                     {77, 4352, 40}, {64, 256, 270}, {1030, 768, 13}};
    static const int timed[][3] = {{65536, 4096, 1},
                                   {65536, 4096, 4},
                                   {16384, 4096, 48},
                                   {4096, 4096, 512},
                                   {16384, 1024, 512}};
    for (size_t i = 0; i < (h->timing ? RQ_COUNT(timed) : RQ_COUNT(checked)); i++) {
        const int *size = h->timing ? timed[i] : checked[i];
        try_product(h, (rq_tensor){type, size[0], size[1], .float_scales = float_scales}, size[2],
                    true);
    }
    if (!h->timing)
        try_product(h, (rq_tensor){type, 64, 2048, .float_scales = float_scales}, 16, false);
}

static void run_attention(const trial *t, rq_team *team, float *out, bool singly)
{
    rq_attention args = t->attention;
    args.scratch = team->scratch;
    args.heads = singly ? 1 : args.heads;
    for (int head = 0; head < t->attention.heads; head += args.heads) {
        args.out = out + head * RQ_HEAD_DIM;
        args.queries = t->attention.queries + head * RQ_HEAD_DIM;
        args.sinks = t->attention.sinks + head;
        const rq_kernels *k = &team->kernels;
        (team->prefill && k->prefill_attend ? k->prefill_attend : k->attend)(&args);
    }
}

static void try_attention(harness *h, int heads, int rows, rq_row_format format)
{
    trial t;
    const int compressed = format == RQ_ROW_FP8 ? rows / 2 : 0, size = rq_stored_row_bytes(format);
    if (!begin(h, &t, "attend %d heads to %d %srows", heads, rows,
               format == RQ_ROW_FP8_F32 ? "exact "
               : format == RQ_ROW_FP8   ? "FP8 and FP4 "
                                        : ""))
        return;
    uint8_t *cache = guarded_take(&t.buffers, (size_t)rows * size);
    const uint8_t **list = guarded_take(&t.buffers, rows * sizeof *list);
    for (int j = 0; j < rows; j++) {
        float values[RQ_HEAD_DIM];
        for (int i = 0; i < RQ_HEAD_DIM; i++)
            values[i] = uniform(h) * (float)(1 + (i / RQ_ROW_BLOCK + j) % 3);
        uint8_t *row = cache + (size_t)(rows - 1 - j) * size;
        rq_row_encode(row, values, j < rows - compressed ? format : RQ_ROW_FP4);
        list[j] = row;
    }
    t.attention =
        (rq_attention){.queries = random_floats(h, &t, (size_t)heads * RQ_HEAD_DIM, 0.15F),
                       .sinks = random_floats(h, &t, heads, 6),
                       .heads = heads,
                       .rows = list,
                       .row_count = rows,
                       .format = format,
                       .compressed = compressed,
                       .compressed_format = RQ_ROW_FP4};
    t.run = run_attention;
    t.outputs = (size_t)heads * RQ_HEAD_DIM;
    t.bytes = (double)rows * size;
    t.flops = 4.0 * (double)t.outputs * rows;
    finish(h, &t);
}

static void run_scores(const trial *t, rq_team *team, float *out, bool singly)
{
    (void)singly;
    team->kernels.score(out, t->index_rows, t->queries, t->terms);
}

/* Scores decide a selection, so they must be the twin's to the last bit. */
static void try_scores(harness *h, int heads)
{
    trial t;
    if (!begin(h, &t, "score %d heads", heads))
        return;
    float *values = random_floats(h, &t, (size_t)(RQ_INDEX_PAGE_ROWS + heads) * RQ_INDEX_DIM, 3);
    uint8_t *rows = guarded_take(&t.buffers, RQ_INDEX_PAGE_BYTES);
    rq_index_query *queries = guarded_take(&t.buffers, heads * sizeof *queries);
    for (int j = 0; j < RQ_INDEX_PAGE_ROWS; j++, values += RQ_INDEX_DIM)
        rq_index_row_encode(rows, j, values);
    for (int i = 0; i < heads; i++, values += RQ_INDEX_DIM)
        rq_index_query_encode(&queries[i], values, uniform(h));
    t.run = run_scores;
    t.index_rows = rows;
    t.queries = queries;
    t.terms = heads;
    t.limit = t.exact_limit = 0;
    t.outputs = RQ_INDEX_PAGE_ROWS;
    t.bytes = RQ_INDEX_PAGE_BYTES;
    t.flops = 2.0 * RQ_INDEX_PAGE_ROWS * RQ_INDEX_DIM * heads;
    finish(h, &t);
}

static void run_sum_squares(const trial *t, rq_team *team, float *out, bool singly)
{
    (void)singly;
    *out = team->kernels.sum_squares(t->in, t->count);
}

static void run_combine(const trial *t, rq_team *team, float *out, bool singly)
{
    const float *terms[RQ_COMBINE_TERMS] = {NULL};
    for (int i = 0; i < t->terms; i++)
        terms[i] = t->in + (size_t)i * t->count;
    if (singly) /* here: in place */
        terms[0] = memcpy(out, t->in, t->count * sizeof(float));
    team->kernels.combine(out, terms, t->other, t->terms, t->count);
}

/* With one term there is no clamp. */
static void run_swiglu(const trial *t, rq_team *team, float *out, bool singly)
{
    (void)singly;
    memcpy(out, t->in, t->count * sizeof(float));
    team->kernels.swiglu(out, t->other, t->terms == 1 ? INFINITY : 10, t->count);
}

static void try_values(harness *h, const char *name,
                       void (*run)(const trial *, rq_team *, float *, bool), int count, int terms,
                       float range)
{
    trial t;
    if (!begin(h, &t, "%s %d by %d", name, count, terms))
        return;
    t.run = run;
    t.count = count;
    t.terms = terms;
    t.in = random_floats(h, &t, (size_t)terms * count, range);
    t.other = random_floats(h, &t, run == run_swiglu ? count : terms, range);
    t.outputs = run == run_sum_squares ? 1 : count;
    t.bytes = (double)terms * count * sizeof(float);
    finish(h, &t);
}

static void try_all(harness *h)
{
    rq_kernels plain;
    rq_kernels_init(&plain, rq_targets, true);
    for (int type = 0; type < RQ_TYPE_LIMIT; type++) {
        if (plain.products[type].multiply)
            try_type(h, type, false);
        if (!h->timing && (type == RQ_FP8 || type == RQ_FP4))
            try_type(h, type, true);
    }
    try_attention(h, RQ_ATTENTION_HEADS, 640, false);
    try_scores(h, RQ_MAX_INDEX_HEADS);
    try_values(h, "sum_squares", run_sum_squares, h->timing ? 1 << 26 : 16384, 1, 2);
    try_values(h, "combine", run_combine, 4096, RQ_COMBINE_TERMS, 2);
    try_values(h, "swiglu", run_swiglu, 2048, 2, 15);
    for (int i = 0; !h->timing && i < 8; i++) {
        try_attention(h, (int[]){1, 2, 17, 4, 5, 35, 7, 6}[i],
                      (int[]){1, 3, 4, 63, 64, 65, 130, 1100}[i], i % 2);
        try_attention(h, 1 + i, 1 + 19 * i, RQ_ROW_FP8);
        try_scores(h, 1 + i);
        try_values(h, "sum_squares", run_sum_squares, 64 * (1 + i), 1, 2);
        try_values(h, "combine", run_combine, 64 * (8 - i), 1 + i, 2);
        try_values(h, "swiglu", run_swiglu, 64 * (1 + i), 1, (float)(2 << i));
    }
}

void rq_install_emulated_amx(rq_kernels *kernels, bool exact);

static void list_targets(harness *h)
{
    rq_cpu_target *next = h->targets;
    for (const rq_cpu_target *target = rq_targets + 1; target->name; target++) {
        printf("%s: %s\n", target->name,
               target->usable() ? "usable" : "skipped: this processor lacks it");
        if (target->usable())
            *next++ = *target;
#ifdef __x86_64__
        if (target->install == rq_install_bf16 && target->usable() && !h->timing)
            *next++ = (rq_cpu_target){"emulated-AMX", target->usable, rq_install_emulated_amx};
#endif
    }
}

int main(int argc, char **argv)
{
    harness h = {.timing = argc > 1 && strcmp(argv[1], "--time") == 0};
    h.pattern = argc > 1 + h.timing ? argv[1 + h.timing] : "*";
    if (rq_pool_open(&h.pool, 1, NULL) != RQ_OK)
        return 1;
    printf("seed %d\n", SEED);
    list_targets(&h);
    try_all(&h);
    rq_pool_close(h.pool);
    printf("%d checks passed, %d failed\n", h.passed, h.failed);
    return h.failed > 0 || (argc > 1 && h.passed == 0);
}
