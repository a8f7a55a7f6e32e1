/* The back ends that rq_device_find() chooses among. */
#ifndef RQ_BACKEND_DEVICES_H
#define RQ_BACKEND_DEVICES_H

#include "backend/backend.h"

extern const rq_device rq_cpu_device;
extern const rq_device rq_cuda_device; /* defined only in a build with RQ_WITH_CUDA */

#endif
