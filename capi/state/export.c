/* Listing and reading the state. */
#include <stdlib.h>
#include <string.h>

#include "capi/state/keys.h"
#include "capi/structs.h"

typedef struct listed_key {
    rt_state_key key;
    const char *text;
} listed_key;

/* One allocation: the keys, then their texts. */
typedef struct rt_listing {
    uint64_t count;
    listed_key keys[];
} rt_listing;

static bool is_listed(const rt_adam *optimizer, rt_state_key key) {
    if (key.field == RT_STEP_FIELD)
        return optimizer->tensors[key.tensor].step_count != optimizer->step_count;
    if (key.field == RT_RUNNING_FIELD + RT_EMA_COUNT)
        return rt_has_field(optimizer, key.tensor, RT_AVERAGE_FIELD);
    if (rt_is_number_field(key.field))
        return key.field != RT_MODE_FIELD && rt_field_name(optimizer->settings.rule, key.field);
    return rt_has_field(optimizer, key.tensor, key.field);
}

static rt_status make_listing(rt_adam *optimizer) {
    RT_TRY(rt_check_average_is_out(optimizer));
    if (optimizer->listing)
        return RT_OK;
    const uint64_t most_keys = 1 + RT_FIELD_COUNT * optimizer->count;
    size_t text_bytes = 0;
    for (uint64_t i = 0; i < optimizer->count; i++)
        text_bytes += RT_FIELD_COUNT * (RT_FIELD_NAME_BYTES + 1 + strlen(optimizer->names[i]));
    rt_listing *listing = malloc(sizeof *listing + most_keys * sizeof(listed_key) + text_bytes);
    if (!listing)
        return RT_OUT_OF_MEMORY();

    char *text = (char *)(listing->keys + most_keys);
    listing->keys[0] = (listed_key){{optimizer->count, RT_STEP_FIELD}, "step"};
    listing->count = 1;
    if (rt_has_modes(optimizer->settings.rule))
        listing->keys[listing->count++] = (listed_key){{optimizer->count, RT_MODE_FIELD}, "mode"};
    for (rt_state_key key = {0}; key.field < RT_FIELD_COUNT; key.field++)
        for (key.tensor = 0; key.tensor < optimizer->count; key.tensor++)
            if (is_listed(optimizer, key)) {
                listing->keys[listing->count++] = (listed_key){key, text};
                text =
                    stpcpy(stpcpy(text, rt_field_name(optimizer->settings.rule, key.field)), ".");
                text = stpcpy(text, optimizer->names[key.tensor]) + 1;
            }
    optimizer->listing = listing;
    return RT_OK;
}

static rt_status count_entries(rt_adam *optimizer, uint64_t *count) {
    RT_REQUIRE(count);
    RT_TRY(make_listing(optimizer));
    *count = optimizer->listing->count;
    return RT_OK;
}

rt_status rt_adam_state_entry_count(rt_adam *optimizer, uint64_t *count) {
    RT_RETURN_IN_TURN(optimizer, count_entries(optimizer, count));
}

/* The entry's address if it is one array in host memory, or else NULL. */
static void *host_address(rt_adam *optimizer, rt_state_key key) {
    if (rt_is_number_field(key.field))
        return rt_number_of(optimizer, key);
    const uint64_t *first = &optimizer->storage.first_piece[key.tensor];
    const bool on_host =
        optimizer->queue.device.backend == RT_BACKEND_CPU || optimizer->storage.spilled_bytes > 0;
    return on_host && first[1] == *first + 1 ? optimizer->storage.pieces[*first].fields[key.field]
                                             : NULL;
}

static rt_status describe_entry(rt_adam *optimizer, uint64_t index, rt_state_entry *entry) {
    RT_REQUIRE(entry);
    RT_TRY(rt_check_struct_size("rt_state_entry", entry->struct_size,
                                RT_SIZE_THROUGH(rt_state_entry, array)));
    RT_TRY(make_listing(optimizer));
    if (index >= optimizer->listing->count)
        return RT_REFUSE("there is no state entry %" PRIu64, index);
    if (optimizer->storage.spilled_bytes > 0) /* a GPU may still be writing it */
        RT_TRY(rt_queue_synchronize(&optimizer->queue));
    const listed_key *listed = &optimizer->listing->keys[index];
    rt_state_entry found = {.key = listed->text, .array = rt_state_shape(optimizer, listed->key)};
    found.array.data = host_address(optimizer, listed->key);
    rt_write_struct(entry, &found, sizeof found);
    return RT_OK;
}

rt_status rt_adam_state_entry(rt_adam *optimizer, uint64_t index, rt_state_entry *entry) {
    RT_RETURN_IN_TURN(optimizer, describe_entry(optimizer, index, entry));
}

static rt_status read_entry(rt_adam *optimizer, const char *text, const rt_array *destination) {
    RT_REQUIRE(destination);
    RT_REQUIRE(destination->data || destination->size == 0);
    rt_state_key key;
    RT_TRY(rt_parse_state_key(optimizer, text, 0, &key));
    RT_TRY(rt_check_average_is_out(optimizer));
    if (!rt_is_number_field(key.field) && !rt_has_field(optimizer, key.tensor, key.field))
        return rt_refuse_state_key(text);
    const rt_array shape = rt_state_shape(optimizer, key);
    if (destination->size != shape.size || destination->dtype != shape.dtype)
        return RT_REFUSE("the destination for '%.200s' has the wrong size or type", text);
    if (optimizer->queue.write_lost)
        return RT_FAIL(RT_ERROR_DEVICE, "the device failed after writing began, so the state may "
                                        "be torn");
    if (rt_is_number_field(key.field)) {
        memcpy(destination->data, rt_number_of(optimizer, key), RT_NUMBER_BYTES);
        return RT_OK;
    }
    RT_FOR_EACH_PIECE(piece, &optimizer->storage, key.tensor) {
        const rt_array part = rt_field_of(optimizer, key.tensor, piece, key.field);
        void *to = rt_slice(destination, rt_field_size(key.field, piece->begin), part.size).data;
        RT_TRY(
            rt_queue_copy(&optimizer->queue, to, part.data, part.size * rt_dtype_size(part.dtype)));
    }
    return RT_OK;
}

rt_status rt_adam_read_state(rt_adam *optimizer, const char *key, const rt_array *destination) {
    RT_RETURN_IN_TURN(optimizer, read_entry(optimizer, key, destination));
}

static rt_status read_running(const rt_adam *optimizer, double *numbers, uint64_t count) {
    RT_REQUIRE(numbers);
    const uint64_t each = (uint64_t)optimizer->settings.rule->running_count;
    if (count != optimizer->count * each)
        return RT_REFUSE("there is room for %" PRIu64 " running numbers, but there are %" PRIu64,
                         count, optimizer->count * each);
    for (uint64_t i = 0; i < optimizer->count; i++)
        memcpy(numbers + i * each, optimizer->tensors[i].running.of, each * sizeof *numbers);
    return RT_OK;
}

rt_status rt_adam_running_numbers(rt_adam *optimizer, double *numbers, uint64_t count) {
    RT_RETURN_IN_TURN(optimizer, read_running(optimizer, numbers, count));
}
