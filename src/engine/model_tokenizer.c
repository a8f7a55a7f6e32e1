#include "engine/model_tokenizer.h"

rq_status rq_model_tokenizer(rq_tokenizer **out, const rq_model *model, rq_error *err)
{
    rq_vocabulary vocabulary;
    *out = NULL;
    RQ_TRY(rq_model_vocabulary(&vocabulary, model, err));
    const int rows = rq_model_network(model)->shape.vocab;
    const rq_status status =
        vocabulary.token_count <= rows
            ? rq_tokenizer_open(out, &vocabulary, err)
            : rq_fail(err, RQ_ERR_FORMAT,
                      "the tokenizer has %d tokens and the model only %d; is it this model's own?",
                      vocabulary.token_count, rows);
    rq_vocabulary_free(&vocabulary);
    return status;
}
