#include "capi/step/sparse.h"

#include "capi/optimizer/binding.h"
#include "capi/optimizer/fields.h"
#include "capi/structs.h"

/* A range of the tensor that has a gradient, which starts at `place` in the gathered array. */
typedef struct stretch {
    uint64_t begin, size, place;
} stretch;

/* One of the rows that the caller has listed. */
typedef struct listed_row {
    uint64_t index, position; /* in the tensor, and in the list */
    uint64_t repeat;          /* the rows with the same index that come before it */
    uint64_t place;           /* of its copy, if it has one */
} listed_row;

/* One tensor's gradient. The memory is kept for the next step. */
typedef struct gathered {
    bool is_partial;
    stretch *stretches;
    listed_row *rows, *spare_rows;
    uint64_t stretch_count, capacity; /* the capacity is that of all three arrays */
    void *memory;                     /* on the device */
    uint64_t bytes;
} gathered;

typedef struct rt_sparse {
    rt_array *dense; /* the passed gradients, with the sparse ones absent */
    gathered of[];
} rt_sparse;

static bool is_sparse(const rt_array *gradient) {
    return gradient->dtype == RT_SPARSE_ROWS && gradient->data;
}

static rt_status read_rows(rt_adam *optimizer, uint64_t tensor, const rt_array *gradient,
                           rt_sparse_rows *rows) {
    RT_TRY(rt_read_struct("rt_sparse_rows", gradient->data, RT_SIZE_THROUGH(rt_sparse_rows, values),
                          rows, sizeof *rows));
    const rt_label label = rt_label_of(optimizer, "gradient", tensor);
    const uint64_t size = optimizer->values[tensor].size, width = rows->width;
    if (gradient->size != size)
        return RT_REFUSE("%s has %" PRIu64 " elements, not %" PRIu64, rt_describe(label).text,
                         gradient->size, size);
    if (width == 0 || size % width != 0)
        return RT_REFUSE("%s has rows of %" PRIu64 " elements, which do not divide its %" PRIu64,
                         rt_describe(label).text, width, size);
    if (rows->count > RT_MOST_ELEMENTS / width)
        return RT_REFUSE("%s has more than 2^48 elements", rt_describe(label).text);
    if (rows->count > 0 && !(rows->indices && rows->values.data))
        return RT_REFUSE("the indices or the values of %s are null", rt_describe(label).text);
    return rt_check_array(&optimizer->queue, &rows->values, rows->count * width,
                          rt_label_of(optimizer, "list of rows", tensor));
}

enum { DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };

/* One pass of a radix sort, which keeps the order of rows with the same digit. qsort would take
 * longer than the rest of the step. */
static void sort_by_digit(listed_row *to, const listed_row *from, uint64_t count, int shift) {
    uint64_t places[DIGITS + 1] = {0};
    for (uint64_t i = 0; i < count; i++)
        places[(from[i].index >> shift) % DIGITS + 1]++;
    for (int digit = 1; digit < DIGITS; digit++)
        places[digit] += places[digit - 1];
    for (uint64_t i = 0; i < count; i++)
        to[places[(from[i].index >> shift) % DIGITS]++] = from[i];
}

static void release_lists(gathered *own) {
    free(own->rows);
    free(own->spare_rows);
    free(own->stretches);
}

/* The copy is checked, not the caller's list, which a data loader's thread may be refilling. */
static rt_status copy_indices(gathered *own, const rt_sparse_rows *given, uint64_t row_count,
                              rt_label label) {
    const uint64_t count = given->count;
    if (count >= own->capacity) {
        release_lists(own);
        const uint64_t capacity = count + count / 4 + 1;
        own->rows = malloc(capacity * sizeof *own->rows);
        own->spare_rows = malloc(capacity * sizeof *own->rows);
        own->stretches = malloc(capacity * sizeof *own->stretches);
        own->capacity = own->rows && own->spare_rows && own->stretches ? capacity : 0;
        if (own->capacity == 0)
            return RT_OUT_OF_MEMORY();
    }
    for (uint64_t i = 0; i < count; i++) {
        own->rows[i] = (listed_row){.index = (uint64_t)given->indices[i], .position = i};
        if (own->rows[i].index >= row_count)
            return RT_REFUSE("index %" PRIu64 " of %s is %" PRId64 ", and there are %" PRIu64
                             " rows",
                             i, rt_describe(label).text, (int64_t)own->rows[i].index, row_count);
    }
    return RT_OK;
}

static void sort_rows(gathered *own, uint64_t count) {
    uint64_t all_bits = 0;
    for (uint64_t i = 0; i < count; i++)
        all_bits |= own->rows[i].index;
    for (int shift = 0; all_bits >> shift > 0; shift += DIGIT_BITS) {
        listed_row *sorted = own->spare_rows;
        sort_by_digit(sorted, own->rows, count, shift);
        own->spare_rows = own->rows;
        own->rows = sorted;
    }
    listed_row *rows = own->rows;
    for (uint64_t i = 1; i < count; i++)
        rows[i].repeat = rows[i].index == rows[i - 1].index ? rows[i - 1].repeat + 1 : 0;
}

/* Whether a gradient of 0 leaves an element and its state as they are. Weight decay does not, nor
 * does a slot that an option turns on, such as a momentum, nor the average. */
static bool rests_without_gradient(const rt_adam *optimizer, uint64_t tensor) {
    const rt_rule_definition *rule = optimizer->settings.rule;
    const double *options = rt_group_of(optimizer, tensor)->options;
    bool rests = rule->can_rest && options[RT_WEIGHT_DECAY] == 0 && options[RT_EMA_DECAY] == 0;
    for (int slot = 0; slot < rule->slot_count; slot++) {
        const int option = rule->slots[slot].enabled_by;
        rests &= option == RT_NO_OPTION || options[option] == 0;
    }
    return rests;
}

/* Returns the number of elements in the stretches. */
static uint64_t find_stretches(const rt_adam *optimizer, uint64_t tensor, gathered *own,
                               const rt_sparse_rows *given) {
    const uint64_t size = optimizer->values[tensor].size;
    own->is_partial = rests_without_gradient(optimizer, tensor);
    own->stretches[0] = (stretch){0, size, 0};
    own->stretch_count = !own->is_partial;
    if (!own->is_partial)
        return size;
    /* The elements of a block of int8 state share a scale, so they are stored together. */
    const uint64_t unit =
        optimizer->settings.state_precision == RT_PRECISION_INT8 ? RT_BLOCK_SIZE : 1;
    uint64_t covered = 0, covered_end = 0;
    for (const listed_row *row = own->rows; row < own->rows + given->count; row++) {
        const uint64_t begin = row->index * given->width & -unit;
        const uint64_t rounded_end = ((row->index + 1) * given->width + unit - 1) & -unit;
        if (own->stretch_count == 0 || begin > covered_end)
            own->stretches[own->stretch_count++] = (stretch){begin, 0, covered};
        stretch *last = &own->stretches[own->stretch_count - 1];
        covered_end = rounded_end < size ? rounded_end : size;
        last->size = covered_end - last->begin;
        covered = last->place + last->size;
    }
    return covered;
}

static void release_memory(rt_queue *queue, gathered *own) {
    rt_queue_release(queue, RT_ON_DEVICE, own->memory);
    own->memory = NULL;
    own->bytes = 0;
}

/* If the memory has to grow, it gets `spare` bytes more, since the next batch may be larger. */
static rt_status reserve_memory(rt_queue *queue, gathered *own, uint64_t bytes, uint64_t spare) {
    if (bytes < own->bytes)
        return RT_OK;
    RT_TRY(rt_queue_synchronize(queue)); /* the last step may still be reading it */
    release_memory(queue, own);
    RT_TRY(rt_queue_allocate(queue, RT_ON_DEVICE, bytes + spare + 1, &own->memory));
    own->bytes = bytes + spare + 1;
    return RT_OK;
}

static void push_sum(rt_queue *queue, rt_array to, rt_array from, unsigned uses) {
    const rt_span span = rt_span_of_pair(&to, &from, uses);
    rt_queue_push(queue, &span);
}

static rt_status run_sums(rt_queue *queue) {
    const rt_constants ones = {.own = {[RT_BLEND_KEEP] = 1, [RT_BLEND_GAIN] = 1}};
    return rt_queue_apply_to_scratch(queue, RT_FORMULA_BLEND, &ones, 1);
}

/* The first row of each index goes to its place in `all`. Every second repeat is copied behind the
 * `covered` elements, to take in the repeat that follows it. */
static rt_status copy_rows(rt_queue *queue, gathered *own, const rt_sparse_rows *given,
                           const rt_array *all, uint64_t covered) {
    const uint64_t width = given->width;
    const stretch *at = own->stretches;
    for (listed_row *row = own->rows; row < own->rows + given->count; row++) {
        if (row->repeat % 2 == 1)
            continue;
        while (at->begin + at->size <= row->index * width)
            at++;
        row->place = row->repeat ? covered : at->place + row->index * width - at->begin;
        covered += row->repeat ? width : 0;
        push_sum(queue, rt_slice(all, row->place, width),
                 rt_slice(&given->values, row->position * width, width), RT_READS_GRADIENT);
    }
    return run_sums(queue);
}

/* Adds up repeated rows in pairs, then pairs of pairs. The spans of a batch run in any order, so a
 * batch may write each sum only once. This way a row that is listed n times takes log n batches. */
static rt_status sum_repeats(rt_queue *queue, const gathered *own, const rt_sparse_rows *given,
                             const rt_array *all) {
    const uint64_t width = given->width;
    for (uint64_t distance = 1;; distance *= 2) {
        bool has_pairs = false;
        for (const listed_row *row = own->rows; row < own->rows + given->count; row++)
            if ((row->repeat & (2 * distance - 1)) == distance) {
                push_sum(queue, rt_slice(all, (row - distance)->place, width),
                         distance == 1 ? rt_slice(&given->values, row->position * width, width)
                                       : rt_slice(all, row->place, width),
                         RT_READS_VALUE | RT_READS_GRADIENT);
                has_pairs = true;
            }
        if (!has_pairs)
            return RT_OK;
        RT_TRY(run_sums(queue));
    }
}

static rt_status gather(rt_adam *optimizer, uint64_t tensor, const rt_array *gradient) {
    rt_queue *queue = &optimizer->queue;
    gathered *own = &optimizer->sparse->of[tensor];
    rt_sparse_rows given;
    RT_TRY(read_rows(optimizer, tensor, gradient, &given));
    RT_TRY(copy_indices(own, &given, gradient->size / given.width,
                        rt_label_of(optimizer, "gradient", tensor)));
    sort_rows(own, given.count);
    const uint64_t covered = find_stretches(optimizer, tensor, own, &given);
    uint64_t distinct = 0, copied_repeats = 0;
    for (const listed_row *row = own->rows; row < own->rows + given.count; row++) {
        distinct += row->repeat == 0;
        copied_repeats += row->repeat > 0 && row->repeat % 2 == 0;
    }

    const rt_dtype type = given.values.dtype == RT_FLOAT64 ? RT_FLOAT64 : RT_FLOAT32;
    const uint64_t size = covered + copied_repeats * given.width, bytes = rt_dtype_size(type);
    RT_TRY(reserve_memory(queue, own, size * bytes, given.count * given.width / 4 * bytes));
    const rt_array all = {own->memory, size, type}, sums = {own->memory, covered, type};
    if (covered > distinct * given.width) {
        push_sum(queue, sums, (rt_array){0}, 0);
        RT_TRY(run_sums(queue));
    }
    RT_TRY(copy_rows(queue, own, &given, &all, covered));
    RT_TRY(sum_repeats(queue, own, &given, &all));
    optimizer->checked_gradients[tensor] = sums;
    return RT_OK;
}

rt_status rt_take_any_gradients(rt_step *step, const rt_array *gradients, uint64_t count) {
    rt_adam *optimizer = step->optimizer;
    for (uint64_t i = 0; i < count && count == optimizer->count; i++)
        step->has_sparse |= is_sparse(&gradients[i]);
    if (!step->has_sparse)
        return rt_take_passed_gradients(optimizer, gradients, count);
    if (!optimizer->sparse) {
        optimizer->sparse =
            calloc(1, sizeof(rt_sparse) + count * (sizeof(gathered) + sizeof(rt_array)));
        if (!optimizer->sparse)
            return RT_OUT_OF_MEMORY();
        optimizer->sparse->dense = (rt_array *)(optimizer->sparse->of + count);
    }
    rt_sparse *sparse = optimizer->sparse;
    for (uint64_t i = 0; i < count; i++) {
        sparse->dense[i] = is_sparse(&gradients[i]) ? (rt_array){0} : gradients[i];
        sparse->of[i].is_partial = false;
    }
    RT_TRY(rt_take_passed_gradients(optimizer, sparse->dense, count));
    uint64_t span_count = optimizer->storage.first_piece[count];
    for (uint64_t i = 0; i < count; i++)
        if (is_sparse(&gradients[i])) {
            RT_TRY(gather(optimizer, i, &gradients[i]));
            span_count += sparse->of[i].stretch_count;
        }
    return rt_queue_reserve(&optimizer->queue, span_count); /* so that the write cannot fail */
}

static bool is_partial(const rt_step *step, uint64_t tensor) {
    return step->has_sparse && step->optimizer->sparse->of[tensor].is_partial;
}

/* The first stretch that ends after the element, or the end of them all. */
static const stretch *stretch_from(const gathered *own, uint64_t element) {
    uint64_t low = 0, high = own->stretch_count;
    while (low < high) {
        const uint64_t middle = (low + high) / 2;
        if (own->stretches[middle].begin + own->stretches[middle].size <= element)
            low = middle + 1;
        else
            high = middle;
    }
    return own->stretches + low;
}

static void *advanced(void *address, uint64_t bytes) {
    return address ? (char *)address + bytes : NULL;
}

static void push_stretches(const rt_step *step, uint64_t tensor, const rt_piece *piece,
                           const rt_span *span) {
    rt_adam *optimizer = step->optimizer;
    const gathered *own = &optimizer->sparse->of[tensor];
    const uint64_t piece_end = piece->begin + piece->size;
    const rt_dtype remainder = rt_field_type(rt_layout_of(optimizer, tensor), RT_REMAINDER_FIELD);
    for (const stretch *at = stretch_from(own, piece->begin);
         at < own->stretches + own->stretch_count && at->begin < piece_end; at++) {
        const uint64_t begin = at->begin > piece->begin ? at->begin : piece->begin;
        const uint64_t end = at->begin + at->size < piece_end ? at->begin + at->size : piece_end;
        const uint64_t skipped = begin - piece->begin;
        rt_span part = *span;
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++) {
            const uint64_t extras = operand == RT_VALUE ? skipped * rt_dtype_size(remainder)
                                                        : skipped / RT_BLOCK_SIZE * sizeof(int16_t);
            part.operands[operand] =
                advanced(span->operands[operand], skipped * rt_dtype_size(span->formats[operand]));
            part.extras[operand] = advanced(span->extras[operand], extras);
        }
        part.operands[RT_GRADIENT] =
            rt_slice(&step->gradients[tensor], at->place + begin - at->begin, 0).data;
        part.random_offset += (uint32_t)skipped;
        part.size = end - begin;
        rt_queue_push(&optimizer->queue, &part);
    }
}

void rt_push_with_gradient(const rt_step *step, uint64_t tensor, const rt_piece *piece,
                           rt_span *span) {
    if (is_partial(step, tensor)) {
        push_stretches(step, tensor, piece, span);
        return;
    }
    span->operands[RT_GRADIENT] = rt_slice(&step->gradients[tensor], piece->begin, 0).data;
    rt_queue_push(&step->optimizer->queue, span);
}

void rt_push_stepped_values(const rt_step *step, uint64_t tensor, uint64_t row) {
    rt_adam *optimizer = step->optimizer;
    if (!is_partial(step, tensor)) {
        rt_queue_push_measurement(&optimizer->queue, &optimizer->values[tensor], RT_MEASURE_LARGEST,
                                  row);
        return;
    }
    const gathered *own = &optimizer->sparse->of[tensor];
    for (const stretch *at = own->stretches; at < own->stretches + own->stretch_count; at++) {
        const rt_array part = rt_slice(&optimizer->values[tensor], at->begin, at->size);
        rt_queue_push_measurement(&optimizer->queue, &part, RT_MEASURE_LARGEST, row);
    }
}

uint64_t rt_place_in_gradient(const rt_step *step, uint64_t tensor, uint64_t element) {
    if (!is_partial(step, tensor))
        return element;
    const stretch *at = stretch_from(&step->optimizer->sparse->of[tensor], element);
    return at->place + element - at->begin;
}

uint64_t rt_place_in_tensor(const rt_step *step, uint64_t tensor, uint64_t place) {
    if (!is_partial(step, tensor))
        return place;
    const stretch *at = step->optimizer->sparse->of[tensor].stretches;
    while (at->place + at->size <= place)
        at++;
    return at->begin + place - at->place;
}

void rt_release_sparse(rt_adam *optimizer) {
    for (uint64_t i = 0; optimizer->sparse && i < optimizer->count; i++) {
        gathered *own = &optimizer->sparse->of[i];
        release_memory(&optimizer->queue, own);
        release_lists(own);
    }
    free(optimizer->sparse);
}
