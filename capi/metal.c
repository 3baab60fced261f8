/* Lending MTLBuffers to the library. */
#include "capi/error.h"
#include "capi/runtime.h"

static rt_status report(rt_outcome outcome) {
    return outcome.status == RT_OK ? RT_OK : RT_FAIL(outcome.status, "%s", outcome.reason);
}

rt_status rt_metal_register_buffer(void *buffer, void **contents) {
    RT_REQUIRE(buffer);
    RT_REQUIRE(contents);
    const rt_backend_table *metal = NULL;
    RT_TRY(rt_find_backend(RT_BACKEND_METAL, &metal));
    return report(metal->register_buffer(buffer, contents));
}

rt_status rt_metal_unregister_buffer(void *buffer) {
    RT_REQUIRE(buffer);
    const rt_backend_table *metal = NULL;
    RT_TRY(rt_find_backend(RT_BACKEND_METAL, &metal));
    return report(metal->unregister_buffer(buffer));
}
