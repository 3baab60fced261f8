#ifndef RT_RUNTIME_H
#define RT_RUNTIME_H

#include "kernels/backend.h"

enum { RT_BACKEND_COUNT = RT_BACKEND_METAL + 1 };

/* The table of a backend that can run here. */
rt_status rt_find_backend(rt_backend backend, const rt_backend_table **table);

const char *rt_backend_name(rt_backend backend);

#endif
