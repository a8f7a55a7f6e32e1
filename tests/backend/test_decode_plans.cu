/* Every type in every role gets launches that fit a card with 99 KB of shared memory. Planning is
 * the host's work, so this needs no GPU. */
#include <algorithm>
#include <cstdio>
#include <vector>

#include "backend/cuda/products/decode/launch.cuh"
#include "backend/cuda/weights/weights.cuh"

extern "C" {
#include <setjmp.h>

#include <cmocka.h>
}

namespace
{

using namespace rq::cuda;
using namespace rq::cuda::decode;

#define TYPE_OF(type, decode, values, bytes) type,
constexpr rq_type TYPES[] = {RQ_F32, RQ_F16, RQ_BF16, RQ_FP8, RQ_FP4, RQ_BLOCK_TYPES(TYPE_OF)};

/* The RTX 3060, 4070, DGX Spark, 5070 Ti, 3090, 4090, 5090 and PRO 6000. */
constexpr int PROCESSORS[] = {28, 46, 48, 70, 82, 128, 170, 188};

constexpr rq_shape FLASH = {129280, 4096, 64, 1024, 8, 1024, 64, 512, 256, 6, 2048};
constexpr rq_shape V41 = {129280, 5120, 64, 1280, 8, 1024, 32, 512, 384, 6, 2304};
constexpr rq_shape PRO = {129280, 7168, 128, 1536, 16, 1024, 64, 1024, 384, 6, 3072};

enum Trait { PLAIN = 0, GATED = 1, ROUTED = 2, GROUPED = 4 };

struct Role {
    int rows, cols, traits;
};

/* Products that are launched together, and those of a stage that may share their launch. */
struct Stages {
    const char *name;
    std::vector<Role> first, second;
    int rows_a_token = 1;

    size_t matrices() const { return 2 * (first.size() + second.size()); }
};

std::vector<Stages> stages_of(const rq_shape &s)
{
    const int w = s.width, groups = s.groups * s.group_rank, heads = s.heads * RQ_HEAD_DIM;
    const Role q_a = {s.q_rank, w}, kv = {RQ_HEAD_DIM, w}, pool = {2 * RQ_HEAD_DIM, w};
    const Role index_pool = {2 * RQ_INDEX_DIM, w}, down = {w, s.expert_width};
    return {
        {"projections", {q_a, kv}},
        {"dense projections", {kv, kv, q_a, kv}},
        {"indexed projections", {pool, pool, index_pool, index_pool, {s.index_heads, w}, q_a, kv}},
        {"queries", {{s.index_heads * RQ_INDEX_DIM, s.q_rank}, {heads, s.q_rank}}},
        {"output", {{groups, heads / s.groups, GROUPED}}, {{w, groups}}},
        {"router", {{s.experts, w}, {s.expert_width, w, GATED}}},
        {"experts", {{s.expert_width, w, GATED | ROUTED}}, {{w, s.expert_width, ROUTED}, down}},
        {"index keys", {{RQ_INDEX_DIM, RQ_HEAD_DIM}}},
        {"Engram", {{(RQ_STREAMS + 1) * w, 24 * RQ_ENGRAM_DIM}}},
        {"head", {{s.vocab, w}}},
        {"main_proj", {{w, 3 * w}}},
        {"the widest main_proj", {{w, RQ_MAX_TAPS * w}}},
        {"h_proj", {{w, w}}, {}, RQ_STREAMS},
        {"markov", {{s.vocab, 256}}},
    };
}

struct Case {
    const rq_shape &shape;
    const Stages &stages;
    std::vector<rq_type> types; /* of each role's matrix and its `up` */
    int rows;
    Card card;
    uintptr_t next_address = 1;

    /* Each has addresses of its own, which planning never reads. */
    Operand activation(int cols, Format format)
    {
        return {reinterpret_cast<void *>(next_address++ << 32), cols, format}; // NOLINT
    }

    Matrix matrix(Role role, rq_type type, Codec codec) const
    {
        return describe_matrix({type, role.rows, role.cols}, codec, 1);
    }

    /* A product is known by its `limit`, which is its place in the stage. */
    Products products(const std::vector<Role> &roles, const rq_type *type)
    {
        Products all;
        for (const Role role : roles) {
            /* The checkpoint's types cannot be mixed with others in one expert. */
            const bool alike = !(role.traits & GATED) || type[0] >= RQ_FP8 || type[1] >= RQ_FP8;
            const rq_type gate = type[0], up = type[alike ? 0 : 1];
            const Codec codec = codec_for(gate, up, role.cols);
            Product p = {matrix(role, gate, codec)};
            p.up = role.traits & GATED ? matrix(role, up, codec) : Matrix{};
            p.limit = static_cast<float>(all.count);
            p.group_rows = role.traits & GROUPED ? shape.group_rank : 0;
            p.input = activation(role.cols, Format::F16_CHUNKS);
            p.output =
                activation(role.rows, p.gated() || p.group_rows ? Format::F16_CHUNKS : Format::F32);
            if (role.traits & ROUTED) {
                p.picks_per_row = shape.experts_used;
                p.picks_per_input = p.gated() ? shape.experts_used : 1;
                p.experts = shape.experts;
                p.grouped = should_group(rows, shape.experts_used, card);
            }
            all.add(p);
            type += 2;
        }
        return all;
    }

    void expect(bool holds, const char *what) const
    {
        if (holds)
            return;
        for (const rq_type type : types)
            print_error("%s ", rq_type_describe(type)->name);
        fail_msg("%s at width %d, %d rows, %d SMs: %s", stages.name, shape.width, rows,
                 card.processors, what);
    }

    void check_chain(const chain::Chain &chain) const
    {
        const chain::Launch &launch = chain.launch();
        expect(chain.blocks() > 0 && chain.blocks() <= card.processors,
               "blocks that wait for one another do not all fit");
        expect(chain.shared_bytes() + chain::STATIC_BYTES <= card.shared_bytes,
               "too much shared memory");
        for (const chain::Job *job = launch.jobs; job < launch.jobs + launch.job_count; job++) {
            const int runs = job->task_tiles << job->tile_bits();
            expect(std::min(RQ_CEIL_DIV(runs, 4), 4) * job->beat_units * job->unit_bytes <=
                       launch.layout.ring_bytes,
                   "a beat overruns its ring");
            expect(launch.layout.sums_at + runs * job->rows * TILE_ROWS * 4 <=
                       launch.stages[0].notes_at,
                   "the sums overrun the notes");
            for (int block = 0; block < job->blocks; block++)
                expect(job->first_tile(block) < job->first_tile(block + 1), "a task is empty");
            expect(job->first_tile(job->blocks) == job->tiles, "the tasks leave tiles out");
            expect(job->first_block + job->blocks <= chain.blocks(), "a task has no block");
        }
    }

    void check_many_rows(const ManyRowsPlan &plan) const
    {
        const ManyRowsLaunch &l = plan.launch;
        expect(plan.blocks > 0 && l.warps > 0 && l.slots > 0 && l.held > 0, "a launch is empty");
        expect(plan.shared_bytes + ManyRowsLaunch::STATIC_BYTES <= card.shared_bytes,
               "too much shared memory");
        expect(l.input_at + l.held * l.segment_rows * l.row_bytes <= l.sums_at,
               "the inputs overrun their room");
        expect(l.slices * l.segment_rows >= std::min(rows, DECODE_BUNDLE),
               "the slices leave rows out");
        expect(l.slices == 1 || !l.product.routed(), "an expert's weights are read twice");
    }

    void check_stage(const Products &products) const
    {
        const StagePlan plan = plan_stage(card, rows, nullptr, products);
        std::vector<int> launches(products.count);
        const auto count = [&](const Product &p) { launches[static_cast<int>(p.limit)]++; };
        for (const ManyRowsPlan &many : plan.many_rows) {
            check_many_rows(many);
            count(many.launch.product);
        }
        for (const chain::Chain &chain : plan.chains) {
            check_chain(chain);
            for (int i = 0; i < chain.launch().job_count; i++)
                launches[static_cast<int>(chain.launch().jobs[i].scales.limit)]++;
        }
        for (const Product &p : plan.rest) {
            expect(!takes_integers(p.weights.codec), "matvec has no integer products");
            count(p);
        }
        expect(std::count(launches.begin(), launches.end(), 1) == products.count,
               "a product is not launched exactly once");
    }

    void check()
    {
        const Products first = products(stages.first, types.data());
        check_stage(first);
        if (stages.second.empty())
            return;
        Products second = products(stages.second, &types[2 * stages.first.size()]);
        second.items[0].input = first.items[0].output;
        check_stage(second);
        if (chain::Chain both(card, rows); both.add(first) && both.add(second))
            check_chain(both);
    }
};

template <class Visit>
void for_each_stage(Visit visit)
{
    for (const rq_shape &shape : {FLASH, V41, PRO})
        for (const Stages &stages : stages_of(shape))
            visit(shape, stages);
}

void check(const rq_shape &shape, const Stages &stages, const std::vector<rq_type> &types,
           int tokens, int processors)
{
    Case{shape, stages, types, tokens * stages.rows_a_token, {processors, LEAST_SHARED_BYTES}}
        .check();
}

void test_one_type_throughout_with_every_number_of_rows(void **)
{
    for_each_stage([](const rq_shape &shape, const Stages &stages) {
        for (const rq_type type : TYPES)
            for (int rows = 1; rows <= RQ_DECODE_ROWS; rows++)
                for (const int processors : PROCESSORS)
                    check(shape, stages, std::vector(stages.matrices(), type), rows, processors);
    });
}

void test_each_type_in_each_role_beside_each_other(void **)
{
    for_each_stage([](const rq_shape &shape, const Stages &stages) {
        for (size_t role = 0; role < stages.matrices(); role += 2)
            for (const rq_type own : TYPES)
                for (const rq_type others : TYPES) {
                    std::vector types(stages.matrices(), others);
                    types[role] = types[role + 1] = own;
                    for (const int rows : {1, 6})
                        for (const int processors : {28, 188})
                            check(shape, stages, types, rows, processors);
                }
    });
}

void test_random_mixes_on_every_number_of_processors(void **)
{
    constexpr int TRIALS = 16;
    uint64_t seed = 1;
    const auto below = [&](size_t end) { return static_cast<int>(rq_mix64(seed++) % end); };
    for_each_stage([&](const rq_shape &shape, const Stages &stages) {
        for (int processors = 28; processors <= 188; processors++)
            for (int trial = 0; trial < TRIALS; trial++) {
                std::vector<rq_type> types(stages.matrices());
                for (size_t i = 0; i < types.size(); i++)
                    types[i] = i % 2 && below(2) ? types[i - 1] : TYPES[below(RQ_COUNT(TYPES))];
                const int most_rows[] = {1, FEW_ROWS, RQ_DECODE_ROWS};
                check(shape, stages, types, 1 + below(most_rows[trial % 3]), processors);
            }
    });
}

constexpr Card HOPPER = {132, 227 << 10, true, true};

/* A layer's products from the router on, each reading what the model gives it. */
struct Experts {
    Case c;
    Products router, shared_up, up, down;
    RouteArgs route = {};

    Experts(const rq_shape &shape, rq_type experts, int rows, Card card)
        : c{shape, STAGES, {}, rows, card}
    {
        const int w = shape.width, hidden = shape.expert_width;
        const rq_type dense[] = {RQ_Q8_0, RQ_Q8_0}, halves[] = {RQ_F16, RQ_F16};
        const rq_type routed[] = {experts, experts, RQ_Q8_0, RQ_Q8_0};
        router = c.products({{shape.experts, w}}, halves);
        shared_up = c.products({{hidden, w, GATED}}, dense);
        up = c.products({{hidden, w, GATED | ROUTED}}, routed);
        down = c.products({{w, hidden, ROUTED}, {w, hidden}}, routed);
        shared_up.items[0].input = up.items[0].input = router.items[0].input;
        down.items[0].input = up.items[0].output;
        down.items[1].input = shared_up.items[0].output;
        route.logits = router.items[0].output;
        route.experts = shape.experts;
        route.used = shape.experts_used;
        route.bundle_size = should_group(rows, route.used, card) ? DECODE_BUNDLE : 1;
    }

    /* Returns how many of the five fit, in order. */
    int add_to(chain::Chain &chain) const
    {
        const int added = !chain.add(router)                           ? 0
                          : !chain.add(shared_up, chain::Start::EARLY) ? 1
                          : !chain.add(route)                          ? 2
                          : !chain.add(up)                             ? 3
                          : !chain.add(down)                           ? 4
                                                                       : 5;
        if (added)
            c.check_chain(chain);
        return added;
    }

    static inline const Stages STAGES = {"a chain of experts"};
};

int chained_expert_stages(const rq_shape &shape, rq_type experts, int rows, Card card)
{
    chain::Chain chain(card, rows);
    return Experts(shape, experts, rows, card).add_to(chain);
}

void test_the_mixture_of_experts_is_one_launch(void **)
{
    for (int rows = 1; rows <= FEW_ROWS; rows++)
        assert_int_equal(chained_expert_stages(FLASH, RQ_IQ2_XXS, rows, HOPPER), 5);
    for (int processors = 28; processors <= 188; processors++) {
        const Card card = {processors, LEAST_SHARED_BYTES, false, processors % 2 == 0};
        assert_int_equal(chained_expert_stages(FLASH, RQ_MXFP4, 1, card), 5);
        for (const rq_shape &shape : {FLASH, V41, PRO})
            for (const rq_type type : TYPES)
                for (const int rows : {1, 2, 6})
                    chained_expert_stages(shape, type, rows, card);
    }
}

void test_only_what_the_chain_makes_comes_by_post(void **)
{
    chain::Chain chain(HOPPER, 1);
    assert_int_equal(Experts(FLASH, RQ_IQ2_XXS, 1, HOPPER).add_to(chain), 5);
    const bool by_post[] = {false, false, false, true, true};
    assert_int_equal(chain.launch().job_count, RQ_COUNT(by_post));
    for (size_t i = 0; i < RQ_COUNT(by_post); i++)
        assert_int_equal(chain.launch().jobs[i].by_post, by_post[i]);
    assert_true(chain.launch().route.by_post);
}

/* Nothing but mail orders two stages. */
void test_a_stage_that_mail_cannot_order_does_not_join(void **)
{
    const Experts e(FLASH, RQ_IQ2_XXS, 1, HOPPER);
    const Product &up = e.shared_up.items[0], &down = e.down.items[1];
    const auto joins = [&](Operand input, Operand output) {
        Product second = down;
        second.input = input, second.output = output;
        chain::Chain chain(HOPPER, 1);
        assert_true(chain.add(up));
        const bool joined = chain.add(second);
        assert_int_equal(chain.launch().job_count, 1 + joined);
        return joined;
    };
    assert_true(joins(up.output, down.output));
    assert_false(joins(up.output, up.input));
    assert_false(joins(up.output, up.output));
    assert_false(joins(up.output.from_col(STEP_COLS), down.output));
}

void test_results_are_posted_only_if_the_mailbox_has_room(void **)
{
    const Experts e(PRO, RQ_FP4, 1, HOPPER);
    chain::Chain chain(HOPPER, 1);
    assert_int_equal(e.add_to(chain), 5);
    const chain::Extent routed = {e.down.items[0].output, PRO.experts_used};
    const chain::Extent dense = {e.down.items[1].output, 1}, input = {e.up.items[0].input, 1};
    const size_t for_the_mix =
        sizeof(float) * (RQ_STREAMS * PRO.width + MIX_SUMS * PRO.width / MIX_COLS) + input.bytes;
    assert_false(chain.post({dense, input}, 0));
    assert_false(chain.post({dense, routed}, chain::Mailboxes::BOX_BYTES - routed.bytes));
    assert_true(chain.post({dense, routed}, for_the_mix));
}

} // namespace

int main()
{
    const CMUnitTest tests[] = {
        cmocka_unit_test(test_one_type_throughout_with_every_number_of_rows),
        cmocka_unit_test(test_each_type_in_each_role_beside_each_other),
        cmocka_unit_test(test_random_mixes_on_every_number_of_processors),
        cmocka_unit_test(test_the_mixture_of_experts_is_one_launch),
        cmocka_unit_test(test_only_what_the_chain_makes_comes_by_post),
        cmocka_unit_test(test_a_stage_that_mail_cannot_order_does_not_join),
        cmocka_unit_test(test_results_are_posted_only_if_the_mailbox_has_room),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
