/* The tables that the IQ block types index. */
#ifndef RQ_FORMAT_CODEBOOKS_H
#define RQ_FORMAT_CODEBOOKS_H

#include "base/common.h"

/* Plain bytes, so that a copy works on a GPU. Every entry is aligned to its own size. Books that
 * files use together lie together, as a kernel copies one range of them. */
typedef struct __attribute__((aligned(16))) {
    uint8_t iq2_xxs[256][8]; /* magnitudes: 8, 25 or 43 */
    uint8_t iq2_s[1024][8];
    uint8_t iq2_xs[512][8];
    uint8_t iq3_s[512][4];   /* magnitudes: 1, 3, ... 15 */
    uint8_t iq3_xxs[256][4]; /* magnitudes: 4, 12, ... 52, then 62 */
    int8_t iq4_nl[16];       /* IQ4_XS's too */
    int8_t iq1_s[2048][8];   /* -1, 0 or 1; IQ1_M's too */
} rq_codebooks;

#ifdef __cplusplus
extern "C" const rq_codebooks rq_codebook_tables;
#else
extern const rq_codebooks rq_codebook_tables;
#endif

#endif
