/* What runs: versions, backends, instruction set and threads. */
#include "capi/runtime.h"

#include <stddef.h>

#include "capi/error.h"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/team.h"

static const struct {
    const char *name;
    const rt_backend_table *table;
} backends[RT_BACKEND_COUNT] = {
    [RT_BACKEND_CPU] = {"cpu", &rt_cpu_backend},
    [RT_BACKEND_CUDA] = {"cuda", &rt_cuda_backend},
    [RT_BACKEND_METAL] = {"metal", &rt_metal_backend},
};

uint32_t rt_abi_version(void) { return RT_ABI_VERSION; }

const char *rt_version(void) { return RT_VERSION; }

const char *rt_backend_name(rt_backend backend) { return backends[backend].name; }

rt_status rt_backend_is_built(rt_backend backend, int32_t *built) {
    RT_REQUIRE(built);
    if (backend < 0 || backend >= RT_BACKEND_COUNT)
        return RT_REFUSE("%" PRId32 " is not a backend", backend);
    *built = backends[backend].table->probe != NULL;
    return RT_OK;
}

rt_status rt_find_backend(rt_backend backend, const rt_backend_table **table) {
    int32_t built = 0;
    RT_TRY(rt_backend_is_built(backend, &built));
    *table = backends[backend].table;
    const rt_outcome probed =
        built ? (*table)->probe()
              : (rt_outcome){RT_ERROR_BACKEND_UNAVAILABLE, "librift was built without it"};
    if (probed.status != RT_OK)
        return RT_FAIL(RT_ERROR_BACKEND_UNAVAILABLE, "the %s backend is unavailable: %s",
                       rt_backend_name(backend), probed.reason);
    return RT_OK;
}

rt_status rt_backend_is_available(rt_backend backend, int32_t *available) {
    RT_REQUIRE(available);
    const rt_backend_table *table = NULL;
    const rt_status status = rt_find_backend(backend, &table);
    if (status == RT_ERROR_INVALID_ARGUMENT)
        return status;
    *available = status == RT_OK;
    return RT_OK;
}

rt_status rt_instruction_set(const char **name) {
    RT_REQUIRE(name);
    const rt_backend_table *table = NULL;
    RT_TRY(rt_find_backend(RT_BACKEND_CPU, &table));
    *name = rt_chosen_isa()->name;
    return RT_OK;
}

rt_status rt_set_thread_count(int32_t count) {
    if (count < 0 || count > RT_MOST_THREADS)
        return RT_REFUSE("the thread count is %" PRId32 "; it must be in [0, %d]", count,
                         RT_MOST_THREADS);
    rt_parallel_set_threads(count);
    return RT_OK;
}

rt_status rt_thread_count(int32_t *count) {
    RT_REQUIRE(count);
    *count = rt_parallel_threads();
    return RT_OK;
}

rt_status rt_thread_source(const char **name) {
    RT_REQUIRE(name);
    *name = rt_team_source();
    return RT_OK;
}

rt_status rt_advise_huge_pages(void *memory, uint64_t bytes) {
    RT_REQUIRE(memory);
    rt_cpu_advise_huge_pages(memory, bytes);
    return RT_OK;
}
