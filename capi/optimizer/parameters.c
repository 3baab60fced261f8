#include "capi/optimizer/parameters.h"

#include <stdlib.h>
#include <string.h>

#include "capi/error.h"
#include "capi/structs.h"

rt_shared_parameter *rt_hold_parameter(rt_shared_parameter *shared) {
    atomic_fetch_add(&shared->holders, 1);
    return shared;
}

void rt_drop_parameter(rt_shared_parameter *shared) {
    if (atomic_fetch_sub(&shared->holders, 1) > 1)
        return;
    if (shared->parameter.release)
        shared->parameter.release(shared->parameter.owner);
    free(shared);
}

rt_status rt_parameter_list_create(rt_parameter_list **list) {
    RT_REQUIRE(list);
    *list = calloc(1, sizeof **list);
    return *list ? RT_OK : RT_OUT_OF_MEMORY();
}

static rt_status make_room(rt_parameter_list *list) {
    if (list->count == RT_MOST_PARAMETERS)
        return RT_REFUSE("a list holds at most %d parameters", RT_MOST_PARAMETERS);
    if (list->count < list->capacity)
        return RT_OK;
    const uint64_t capacity = 2 * list->capacity + 16;
    void *larger = realloc((void *)list->items, capacity * sizeof *list->items);
    if (!larger)
        return RT_OUT_OF_MEMORY();
    list->items = (rt_shared_parameter **)larger;
    list->capacity = capacity;
    return RT_OK;
}

rt_status rt_parameter_list_add(rt_parameter_list *list, const rt_parameter *parameter) {
    RT_REQUIRE(list);
    RT_REQUIRE(parameter);
    rt_parameter added;
    RT_TRY(rt_read_struct("rt_parameter", parameter, RT_SIZE_THROUGH(rt_parameter, is_replica),
                          &added, sizeof added));
    if (!added.name || !*added.name)
        return RT_REFUSE("parameter %" PRIu64 " has an empty name", list->count);
    const size_t name_bytes = strnlen(added.name, RT_MOST_NAME_BYTES + 1) + 1;
    if (name_bytes > RT_MOST_NAME_BYTES + 1)
        return RT_REFUSE("the name '%.200s...' is longer than %d bytes", added.name,
                         RT_MOST_NAME_BYTES);
    rt_axis axes[RT_MOST_AXES];
    uint64_t rank = 0;
    RT_TRY(rt_read_shape(&added, axes, &rank));
    RT_TRY(make_room(list));

    rt_shared_parameter *shared = malloc(sizeof *shared + rank * sizeof *axes + name_bytes);
    if (!shared)
        return RT_OUT_OF_MEMORY();
    atomic_init(&shared->holders, 1);
    shared->shape = (rt_shape){rank, memcpy(shared->axes, axes, rank * sizeof *axes)};
    added.name = memcpy(shared->axes + rank, added.name, name_bytes);
    added.shape = added.strides = NULL;
    shared->parameter = added;
    list->items[list->count++] = shared;
    return RT_OK;
}

rt_status rt_parameter_list_release(rt_parameter_list *list) {
    RT_REQUIRE(list);
    for (uint64_t i = 0; i < list->count; i++)
        rt_drop_parameter(list->items[i]);
    free((void *)list->items);
    free(list);
    return RT_OK;
}
