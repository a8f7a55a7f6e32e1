#include "server/model_card.h"

#include "model/contents.h"
#include "model/memory/costs.h"

api_model_card api_model_card_of(const rq_engine *engine)
{
    const rq_model *model = rq_engine_model(engine);
    const rq_network *network = rq_model_network_alone(model);
    const rq_weight_totals totals = rq_network_weigh(network);
    int main_type = 0;
    for (int type = 0; type < RQ_TYPE_LIMIT; type++)
        main_type = totals.type_bytes[type] > totals.type_bytes[main_type] ? type : main_type;
    const rq_plan *plan = rq_engine_plan(engine);
    const uint64_t bytes = (uint64_t)totals.total_bytes;
    return (api_model_card){
        .architecture = network->architecture == RQ_ARCH_V41 ? "deepseek41" : "deepseek4",
        .format = model->json ? "safetensors" : "gguf",
        .main_type = rq_type_describe(main_type)->name,
        .parameters = totals.total_values,
        .bytes = bytes,
        .gpu_bytes = plan->on_host ? 0 : bytes - RQ_MIN(plan->footprint.host_experts, bytes),
        .layers = network->layer_count,
        .width = network->shape.width};
}
