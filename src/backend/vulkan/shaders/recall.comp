#version 460
/* Engram's gate. Workgroup (x, y) takes stream x of token y. */
#include "lib/common.glsl"

ARGUMENTS(rq_vk_recall);

const float LEAST_MATCH = 1e-6;

void main()
{
    const uint part = gl_WorkGroupID.x, row = gl_WorkGroupID.y;
    const address stream = row_of(args.streams, row * RQ_STREAMS + part, args.width);
    const address keys = row_of(args.keys, row, (RQ_STREAMS + 1) * args.width);
    const address key = row_of(keys, part, args.width),
                  value = row_of(keys, RQ_STREAMS, args.width);

    float product = 0, stream_squares = 0, key_squares = 0;
    for (uint first = 8 * THREAD; first < args.width; first += 8 * THREADS) {
        const eight s = load(stream, first), k = load(key, first);
        const uint at = part * args.width + first;
        product = add_dot(product, matrixCompMult(s, load(args.stream_norm, at)),
                          matrixCompMult(k, load(args.key_norm, at)));
        stream_squares = add_dot(stream_squares, s, s);
        key_squares = add_dot(key_squares, k, k);
    }
    const float match = workgroup_sum(product) * inverse_rms(stream_squares, args.width, args.eps) *
                        inverse_rms(key_squares, args.width, args.eps) *
                        inversesqrt(float(args.width));
    const float root = sqrt(abs(match) < LEAST_MATCH ? LEAST_MATCH : abs(match));
    const float gate = sigmoid(match < 0 ? -root : root);
    for (uint first = 8 * THREAD; first < args.width; first += 8 * THREADS)
        store(stream, first, load(stream, first) + load(value, first) * gate);
}
