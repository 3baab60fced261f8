#include "capi/structs.h"

#include <string.h>

#include "capi/error.h"

rt_status rt_check_struct_size(const char *name, uint64_t size, uint64_t least_size) {
    enum { IMPLAUSIBLE_SIZE = 4096 }; /* catches most structs that were never initialised */
    if (size < least_size || size >= IMPLAUSIBLE_SIZE)
        return RT_REFUSE("%s.struct_size is %" PRIu64 "; set it to sizeof(%s)", name, size, name);
    return RT_OK;
}

rt_status rt_read_struct(const char *name, const void *theirs, uint64_t least_size, void *ours,
                         uint64_t our_size) {
    const uint64_t size = *(const uint64_t *)theirs;
    RT_TRY(rt_check_struct_size(name, size, least_size));
    for (uint64_t i = our_size; i < size; i++)
        if (((const char *)theirs)[i])
            return RT_REFUSE("%s sets fields that librift %s does not have", name, rt_version());
    memset(ours, 0, our_size);
    memcpy(ours, theirs, size < our_size ? size : our_size);
    return RT_OK;
}

void rt_write_struct(void *theirs, const void *ours, uint64_t our_size) {
    const uint64_t size = *(const uint64_t *)theirs;
    memset(theirs, 0, size);
    memcpy(theirs, ours, size < our_size ? size : our_size);
    *(uint64_t *)theirs = size;
}
