#include "backend/magnitude.h"

#include "format/blocks.h"

enum {
    SAMPLE_ROWS = 8,
    MOST_EXPONENT = 60, /* so that float32 holds the product of any two scales */
};

static double mean_square(const rq_tensor *tensor, int row)
{
    const rq_tensor wide = rq_tensor_widened(tensor);
    float squares[8] = {0};
    for (int col = 0; col + 8 <= tensor->cols; col += 8) {
        float values[8];
        rq_tensor_decode8(values, &wide, row, col, &rq_codebook_tables);
        for (int i = 0; i < 8; i++)
            squares[i] += values[i] * values[i];
    }
    double sum = 0;
    for (int i = 0; i < 8; i++)
        sum += squares[i];
    return sum / tensor->cols;
}

float rq_magnitude(const rq_network *network, int layer, rq_weight_role role)
{
    const rq_tensor *first = rq_network_weight(network, layer, role, 0);
    const int count = rq_matrices_in_role(network, layer, role);
    const int64_t rows = first->data ? (int64_t)count * first->rows : 0;
    const int samples = (int)RQ_MIN(rows, SAMPLE_ROWS);
    double sum = 0;
    for (int i = 0; i < samples; i++) {
        const int64_t row = rows * (2 * i + 1) / (2 * (int64_t)samples);
        const rq_tensor *tensor = rq_network_weight(network, layer, role, (int)(row / first->rows));
        sum += mean_square(tensor, (int)(row % first->rows));
    }
    return sum > 0 && isfinite(sum) ? (float)sqrt(sum / samples) : 1;
}

int rq_scale_exponent(float magnitude, float target)
{
    const float exponent = roundf(log2f(magnitude / target));
    return (int)fminf(fmaxf(exponent, -MOST_EXPONENT), MOST_EXPONENT);
}
