#include "model/engram/hash.h"

enum { SEED_A_LAYER = 10007, POOL_WORDS = 4 };

typedef unsigned __int128 uint128;

/* DeepSeek draws the multipliers from NumPy's default_rng(), so its steps and constants are here:
 * SeedSequence, PCG64 with the XSL-RR output, and Lemire's draw below a bound. */
typedef struct {
    uint128 state, increment;
} pcg64;

typedef struct {
    uint32_t factor, step;
} seed_hash;

static uint32_t hash_word(seed_hash *hash, uint32_t word)
{
    word ^= hash->factor;
    hash->factor *= hash->step;
    word *= hash->factor;
    return word ^ word >> 16;
}

static uint128 join(uint64_t high, uint64_t low)
{
    return (uint128)high << 64 | low;
}

static uint64_t next_word(pcg64 *g)
{
    g->state = g->state * join(0x2360ED051FC65DA4U, 0x4385DF649FCCF645U) + g->increment;
    const uint64_t word = (uint64_t)(g->state >> 64) ^ (uint64_t)g->state;
    const unsigned turn = (unsigned)(g->state >> 122);
    return word >> turn | word << (-turn & 63);
}

static pcg64 seeded(uint32_t seed)
{
    seed_hash hash = {0x43B0D7E5, 0x931E8875};
    uint32_t pool[POOL_WORDS];
    for (int i = 0; i < POOL_WORDS; i++)
        pool[i] = hash_word(&hash, i ? 0 : seed);
    for (int from = 0; from < POOL_WORDS; from++) {
        for (int to = 0; to < POOL_WORDS; to++) {
            if (to == from)
                continue;
            const uint32_t word =
                0xCA01F9DDU * pool[to] - 0x4973F715U * hash_word(&hash, pool[from]);
            pool[to] = word ^ word >> 16;
        }
    }
    hash = (seed_hash){0x8B51F9DD, 0x58F38DED};
    uint64_t words[POOL_WORDS] = {0};
    for (int i = 0; i < 2 * POOL_WORDS; i++)
        words[i / 2] |= (uint64_t)hash_word(&hash, pool[i % POOL_WORDS]) << 32 * (i % 2);

    pcg64 g = {.increment = 2 * join(words[2], words[3]) + 1};
    g.state = g.increment + join(words[0], words[1]);
    next_word(&g);
    return g;
}

static uint64_t draw_below(pcg64 *g, uint64_t bound)
{
    for (;;) {
        const uint128 product = (uint128)next_word(g) * bound;
        if ((uint64_t)product >= -bound % bound)
            return (uint64_t)(product >> 64);
    }
}

static int prime_after(int number)
{
    number++;
    for (int divisor = 2; divisor * divisor <= number; divisor++) {
        if (number % divisor == 0) {
            number++;
            divisor = 1;
        }
    }
    return number;
}

rq_engram_plan rq_plan_engram(const rq_config *config, int layer)
{
    const rq_v41_config *v41 = &config->v41;
    rq_engram_plan plan = {.rows = v41->engram_rows[layer]};

    /* They are odd, and a product with a class stays below 2^63. */
    pcg64 g = seeded(SEED_A_LAYER * layer);
    for (int i = 0; i < RQ_NGRAM; i++)
        plan.multipliers[i] = 2 * draw_below(&g, INT64_MAX / v41->token_classes / 2) + 1;

    /* The parts' sizes are successive primes, which go on from one table to the next. */
    int prime = v41->least_part_rows - 1;
    for (int before = 0; before <= layer; before++)
        for (int i = 0; v41->engram_rows[before] && i < rq_engram_lookups(&config->shape); i++)
            plan.part_rows[i] = prime = prime_after(prime);
    return plan;
}
