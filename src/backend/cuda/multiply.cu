/* The operation `multiply`: from roles and activations to matrices and operands, and on to the
 * kernels that suit the batch. */
#include "backend/cuda/backend.cuh"
#include "backend/cuda/products/decode/launch.cuh"

namespace rq::cuda
{
namespace
{

/* For the profile: how many experts' weights a product reads if picks are spread evenly. */
double matrices_read(const Product &p, int rows)
{
    const double unpicked = p.routed() ? std::pow(1 - 1.0 * p.picks_per_row / p.experts, rows) : 0;
    return p.routed() ? p.experts * (1 - unpicked) : 1;
}

const rq_product *routed_product(const rq_multiply_args &args)
{
    const rq_product *end = args.products + rq_product_count(&args);
    const rq_product *found = std::find_if(
        args.products, end, [](const rq_product &p) { return rq_is_routed(p.weights); });
    return found == end ? nullptr : found;
}

} // namespace

bool Backend::groups_picks() const
{
    return path_ != Path::DECODE || should_group(rows_, picks_per_row_, queue_.card());
}

Product Backend::resolve(const rq_layer_plan &plan, const rq_product &product, bool settled)
{
    const LayerWeights &w = weights(plan);
    Product p = {w[product.weights], w[product.up], product.limit, act(product.from, plan)};
    const float input = magnitudes_[product.from], size = p.weights.gain() * input;
    const float magnitude =
        p.gated() ? std::min(size, p.limit) * std::min(p.up.gain() * input, p.limit) : size;
    p.output = output(product.to, plan, magnitude).from_col(product.column);
    p.group_rows = product.groups ? p.weights.rows / product.groups : 0;
    if (rq_is_routed(product.weights)) {
        p.routing = scratch_.routing;
        p.picks_per_row = picks_per_row_;
        p.picks_per_input = is_by_pick(product.from) ? 1 : picks_per_row_;
        p.experts = rq_experts_of(&shape_, &plan);
        p.grouped = groups_picks();
        p.weighted = product.to == RQ_ACT_EXPERT_OUTPUTS;
        p.settled = settled;
    }
    return p;
}

Products Backend::resolve(const rq_multiply_args &args, bool settled)
{
    Products products;
    for (int i = 0; i < rq_product_count(&args); i++)
        products.add(resolve(*args.plan, args.products[i], settled));
    return products;
}

void Backend::name_stage(const char *name, const Products &products, int rows)
{
    double bytes = 0, flops = 0;
    for (const Product &p : products) {
        bytes += matrices_read(p, rows) * static_cast<double>(p.weights.bytes() + p.up.bytes());
        flops += 2.0 * rows * std::max(p.picks_per_row, 1) * (p.weights.rows + p.up.rows) *
                 p.weights.cols;
    }
    queue_.stage(name, bytes, flops);
}

void Backend::multiply(const char *stage, const Products &products, int rows, Path path)
{
    name_stage(stage, products, rows);
    if (path == Path::EXACT) {
        for (const Product &p : products)
            exact_product(queue_, p, rows, weights_.books);
    } else if (path == Path::PREFILL) {
        const Fp8Inputs fp8 = queue_.card().hopper ? scratch_.fp8 : Fp8Inputs{};
        matmul(queue_, products, rows, {weights_.books, gives_way(), fp8});
    } else {
        const decode::StagePlan plan =
            decode::plan_stage(queue_.card(), rows, weights_.books, products);
        for (const decode::ManyRowsPlan &many : plan.many_rows)
            decode::launch_many_rows(queue_, many);
        for (chain::Chain chain : plan.chains) {
            chain.time_as(queue_.next_turn());
            chain.run(queue_, mailboxes_);
        }
        matvec(queue_, plan.rest, rows, weights_.books, plan.rest.count < products.count,
               scratch_.work);
    }
}

/* The host's experts join in around the products with the routed ones. */
void Backend::before_products(const rq_multiply_args &args, bool observed)
{
    const int layer = args.plan->layer;
    const rq_product *routed = host_ && host_->host_slots(layer) ? routed_product(args) : nullptr;
    if (routed && routed->up) {
        end_chain();
        host_->before_up(layer, scratch_.routing, act(routed->from), observed);
    } else if (routed && host_->crosses_whole(layer)) {
        end_chain();
        host_->before_down(layer);
    }
}

void Backend::after_products(const rq_multiply_args &args)
{
    const int layer = args.plan->layer;
    const rq_product *routed = host_ && host_->host_slots(layer) ? routed_product(args) : nullptr;
    if (routed && !routed->up) {
        end_chain();
        host_->after_down(layer, scratch_.routing, act(routed->to));
    }
    routing_is_new_ = chain_ && chain_->launch().has_picks();
}

/* If nothing has been collected after it, the caller is about to look at its results. */
void Backend::launch(const rq_multiply_args &args)
{
    before_products(args, &args == std::get_if<rq_multiply_args>(&collected_.back()));
    multiply_in_chain(args.name, resolve(args, !routing_is_new_));
    after_products(args);
}

} // namespace rq::cuda
