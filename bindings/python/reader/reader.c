/* Reads a whole list of arrays in one call. pyrift/_arrays/reader.py describes each function.
 *
 * The lists are the callers' own, so their items stay alive while Python code runs in between. */
#include <string.h>

#include "bindings/python/reader/view.h"

#define FUNCTION(name)                                                                             \
    static PyObject *name(PyObject *ways, PyObject *const *arguments, Py_ssize_t given)
#define TAKES(count)                                                                               \
    if (given != (count))                                                                          \
    return refuse("wrong number of arguments")

enum { ABSENT, LOCATED, LEFT }; /* what `locate` says of an array */
enum { NOWHERE = 8 };           /* an empty array's address, since librift takes 0 to mean absent */
/* A step pushes torch's objects out of the caches, so they are fetched this many arrays ahead. */
enum { AHEAD = 8, LINE_WORDS = 8 };

/* What `pack_layout` in Python writes. */
typedef struct layout {
    int64_t backend, ordinal, is_complex, rank;
    int64_t shape_and_strides[]; /* strides are in elements */
} layout;

static PyObject *refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return NULL;
}

static PyObject *none(void) {
    Py_IncRef(Py_None);
    return Py_None;
}

static bool is_float(rt_dtype dtype) {
    return dtype == RT_FLOAT32 || dtype == RT_FLOAT64 || dtype == RT_BFLOAT16 ||
           dtype == RT_FLOAT16;
}

static bool is_aligned(const view *view) {
    return !(view->address & ((view->item_size >> view->is_complex) - 1));
}

static bool is_c_ordered(const view *view) {
    int64_t expected = view->item_size;
    for (int axis = view->rank; axis-- > 0; expected *= view->shape[axis])
        if (view->shape[axis] != 1 && view->strides[axis] != expected)
            return false;
    return true;
}

/* Whether the elements fill a range of memory, in any order of the axes. */
static bool is_dense(const view *view) {
    for (int64_t covered = view->item_size; covered < view->size * view->item_size;) {
        int axis = view->rank - 1;
        while (axis >= 0 && (view->shape[axis] == 1 || view->strides[axis] != covered))
            axis--;
        if (axis < 0)
            return false;
        covered *= view->shape[axis];
    }
    return true;
}

/* A layout of negative rank stands for any dense array of real numbers. */
static bool has_layout(const view *view, const layout *layout) {
    if (view->device.backend != layout->backend || view->device.index != layout->ordinal ||
        view->is_complex != layout->is_complex)
        return false;
    if (layout->rank < 0)
        return is_dense(view);
    if (view->rank != layout->rank)
        return false;
    const int64_t *shape = layout->shape_and_strides, *strides = shape + layout->rank;
    for (int axis = 0; axis < view->rank; axis++)
        if (view->shape[axis] != shape[axis] ||
            (shape[axis] > 1 && view->size &&
             view->strides[axis] != strides[axis] * view->item_size))
            return false;
    return true;
}

static const layout *next_layout(const layout *layout) {
    return layout->rank < 0 ? layout : (const void *)(layout->shape_and_strides + 2 * layout->rank);
}

/* Any number may be passed, since prefetching cannot fault. */
static void prefetch(uint64_t address) {
    __builtin_prefetch((const void *)address); // NOLINT(performance-no-int-to-ptr)
}

static void prefetch_header(const header_map *map, uint64_t header, uint64_t storage) {
    for (uint64_t word = map->storage; word < map->keys + LINE_WORDS; word += LINE_WORDS)
        prefetch(header + 8 * (word < map->keys ? word : map->keys));
    prefetch(storage + 8 * map->data);
    prefetch(storage + 8 * map->capacity);
}

static void prefetch_tensor(const viewer *viewer, PyObject *array) {
    PyObject *class = PyObject_Type(array);
    const uint64_t *header = class == viewer->class ? header_of(viewer->map, array) : NULL;
    if (header)
        prefetch_header(viewer->map, (uintptr_t)header, header[viewer->map->storage]);
    Py_DecRef(class);
}

static outcome locate_like(viewer *viewer, PyObject *array, const layout *layout, bool is_written,
                           rt_array *row) {
    view view;
    const outcome result = view_array(viewer, array, &view);
    if (result != VIEWED)
        return result;
    if (!is_float(view.dtype) || !has_layout(&view, layout) || (is_written && !view.is_writable) ||
        (view.size && !is_aligned(&view)))
        return DECLINED;
    row->data = (void *)(view.size ? view.address : NOWHERE); // NOLINT(performance-no-int-to-ptr)
    row->size = (uint64_t)view.size << view.is_complex;
    row->dtype = view.dtype;
    return VIEWED;
}

static bool note_class(PyObject *classes, PyObject *class) {
    for (Py_ssize_t index = PyList_Size(classes); index-- > 0;)
        if (PyList_GetItem(classes, index) == class)
            return true;
    return PyList_Append(classes, class) == 0;
}

static PyObject *locate_into(viewer *viewer, PyObject *arrays, Py_ssize_t count, PyObject *packed,
                             bool is_written, rt_array *rows) {
    char *layouts;
    Py_ssize_t length;
    if (PyBytes_AsStringAndSize(packed, &layouts, &length))
        return NULL;
    PyObject *statuses = PyBytes_FromStringAndSize(NULL, count), *classes = PyList_New(0);
    char *status = statuses && classes ? PyBytes_AsString(statuses) : NULL;
    const layout *layout = (const void *)layouts;
    PyObject *noted = NULL;
    for (Py_ssize_t index = 0; status && index < count; index++) {
        PyObject *array = PyList_GetItem(arrays, index);
        if (viewer->map && index + AHEAD < count)
            prefetch_tensor(viewer, PyList_GetItem(arrays, index + AHEAD));
        const bool is_expected = (const char *)layout < layouts + length;
        outcome result = DECLINED;
        rows[index] = (rt_array){0};
        if (array != Py_None && is_expected)
            result = locate_like(viewer, array, layout, is_written, &rows[index]);
        status[index] = (char)(array == Py_None ? ABSENT : result == VIEWED ? LOCATED : LEFT);
        if (result == VIEWED && viewer->class != noted) {
            noted = viewer->class;
            result = note_class(classes, noted) ? VIEWED : FAILED;
        }
        if (result == FAILED)
            status = NULL;
        if (is_expected)
            layout = next_layout(layout);
    }
    PyObject *result = status ? Py_BuildValue("OO", statuses, classes) : NULL;
    Py_DecRef(statuses);
    Py_DecRef(classes);
    return result;
}

FUNCTION(locate) {
    TAKES(4);
    const Py_ssize_t count = PyList_Size(arguments[0]);
    const int is_written = count < 0 ? -1 : PyObject_IsTrue(arguments[3]);
    Py_buffer table;
    if (is_written < 0 || PyObject_GetBuffer(arguments[2], &table, PyBUF_WRITABLE))
        return NULL;
    viewer viewer = {.ways = ways};
    PyObject *result =
        table.len < count * (Py_ssize_t)sizeof(rt_array)
            ? refuse("the table is too short")
            : locate_into(&viewer, arguments[0], count, arguments[1], is_written, table.buf);
    close_viewer(&viewer);
    PyBuffer_Release(&table);
    return result;
}

FUNCTION(locate_plain) {
    TAKES(1);
    viewer viewer = {.ways = ways};
    view view;
    const outcome result = view_array(&viewer, arguments[0], &view);
    close_viewer(&viewer);
    if (result == FAILED)
        return NULL;
    if (result == DECLINED || !view.size || view.is_complex || !view.is_writable ||
        !(is_float(view.dtype) || view.dtype == RT_INT64) || !is_aligned(&view) ||
        !is_c_ordered(&view))
        return none();
    return Py_BuildValue("(KLi)(ii)", (unsigned long long)view.address, (long long)view.size,
                         view.dtype, view.device.backend, view.device.index);
}

/* Writes all of a view but its address, and gives the end of what it wrote. */
static int64_t *write_form(int64_t *form, const view *view) {
    *form++ = (int64_t)view->device.index << 32 | view->device.backend << 24 |
              view->is_complex << 16 | view->dtype << 8 | view->rank;
    for (int axis = 0; axis < view->rank; axis++) {
        *form++ = view->shape[axis];
        *form++ = view->strides[axis];
    }
    return form;
}

FUNCTION(describe) {
    TAKES(1);
    const Py_ssize_t count = PyList_Size(arguments[0]);
    if (count < 0)
        return NULL;
    /* The addresses, then the forms. */
    PyObject *room = PyBytes_FromStringAndSize(NULL, count * (2 + 2 * MOST_AXES) * 8);
    PyObject *statuses = room ? PyBytes_FromStringAndSize(NULL, count) : NULL, *result = NULL;
    if (statuses) {
        int64_t *addresses = (void *)PyBytes_AsString(room), *forms = addresses + count;
        int64_t *end = forms;
        char *status = PyBytes_AsString(statuses);
        viewer viewer = {.ways = ways};
        outcome viewed = VIEWED;
        for (Py_ssize_t index = 0; index < count && viewed != FAILED; index++) {
            view view;
            viewed = view_array(&viewer, PyList_GetItem(arguments[0], index), &view);
            status[index] = viewed == VIEWED ? LOCATED : LEFT;
            addresses[index] = viewed == VIEWED ? (int64_t)view.address : 0;
            end = viewed == VIEWED ? write_form(end, &view) : end;
        }
        close_viewer(&viewer);
        if (viewed != FAILED)
            result = Py_BuildValue("ONN", statuses,
                                   PyBytes_FromStringAndSize((char *)forms, (end - forms) * 8),
                                   PyBytes_FromStringAndSize((char *)addresses, count * 8));
    }
    Py_DecRef(room);
    Py_DecRef(statuses);
    return result;
}

/* A record holds the words of a tensor's C++ object from `storage` to `keys`, those of its storage
 * from `data` to `capacity`, and last the address of the tensor's object, for prefetching. */
static size_t header_words(const header_map *map) { return map->keys + 1 - map->storage; }
static size_t storage_words(const header_map *map) { return map->capacity + 1 - map->data; }
static size_t record_words(const header_map *map) {
    return header_words(map) + storage_words(map) + 1;
}

static void write_record(const header_map *map, PyObject *tensor, uint64_t *record) {
    const uint64_t *header = header_of(map, tensor);
    memcpy(record, header + map->storage, 8 * header_words(map));
    memcpy(record + header_words(map), storage_of(map, header) + map->data, 8 * storage_words(map));
    record[record_words(map) - 1] = (uintptr_t)header;
}

/* The first comparison shows that the tensor still has a storage. */
static bool matches_record(const header_map *map, PyObject *tensor, const uint64_t *record) {
    const uint64_t *header = header_of(map, tensor);
    return header && !memcmp(record, header + map->storage, 8 * header_words(map)) &&
           !memcmp(record + header_words(map), storage_of(map, header) + map->data,
                   8 * storage_words(map));
}

/* A record's first words are pointers, such as those to the tensor's Python object and to its
 * autograd data. The step is about to follow them, so they are prefetched too. */
static void prefetch_recorded(const header_map *map, const uint64_t *record) {
    enum { POINTERS = 5 };
    prefetch_header(map, record[record_words(map) - 1], record[0]);
    for (int word = 1; word < POINTERS; word++)
        if (record[word])
            prefetch(record[word]);
}

FUNCTION(record_headers) {
    TAKES(1);
    const Py_ssize_t count = PyList_Size(arguments[0]);
    viewer viewer = {.ways = ways};
    PyObject *records = count == 0 ? PyBytes_FromStringAndSize(NULL, 0) : NULL;
    for (Py_ssize_t index = 0; index < count; index++) {
        PyObject *tensor = PyList_GetItem(arguments[0], index);
        view view;
        const outcome result = view_array(&viewer, tensor, &view);
        if (result != VIEWED || !view.has_shape_in_header) {
            Py_DecRef(records);
            records = result == FAILED ? NULL : none();
            break;
        }
        const Py_ssize_t size = 8 * (Py_ssize_t)record_words(viewer.map);
        records = records ? records : PyBytes_FromStringAndSize(NULL, count * size);
        if (!records)
            break;
        write_record(viewer.map, tensor, (void *)(PyBytes_AsString(records) + index * size));
    }
    close_viewer(&viewer);
    return records;
}

/* Compares a tensor with the next record, and moves past that. */
static outcome match_next(viewer *viewer, PyObject *tensor, const uint64_t **next,
                          const uint64_t *end) {
    const outcome result = choose_way(viewer, tensor);
    const header_map *map = viewer->map;
    if (result != VIEWED || !map)
        return result == FAILED ? FAILED : DECLINED;
    const uint64_t *record = *next;
    const size_t words = record_words(map), left = (size_t)(end - record);
    if (left < words)
        return DECLINED;
    if (left >= (AHEAD + 1) * words)
        prefetch_recorded(map, record + AHEAD * words);
    *next += words;
    return matches_record(map, tensor, record) ? VIEWED : DECLINED;
}

FUNCTION(have_headers) {
    TAKES(3);
    char *records;
    Py_ssize_t length;
    const Py_ssize_t count = PyList_Size(arguments[0]);
    const int are_weak = count < 0 ? -1 : PyObject_IsTrue(arguments[2]);
    if (are_weak < 0 || PyBytes_AsStringAndSize(arguments[1], &records, &length))
        return NULL;
    const uint64_t *record = (const void *)records, *end = record + length / 8;
    viewer viewer = {.ways = ways};
    outcome result = VIEWED;
    for (Py_ssize_t index = 0; index < count && result == VIEWED; index++) {
        if (index + AHEAD < count)
            prefetch((uintptr_t)PyList_GetItem(arguments[0], index + AHEAD));
        PyObject *item = PyList_GetItem(arguments[0], index);
        PyObject *tensor = are_weak ? PyObject_CallNoArgs(item) : item;
        result = tensor ? match_next(&viewer, tensor, &record, end) : FAILED;
        if (are_weak)
            Py_DecRef(tensor);
    }
    close_viewer(&viewer);
    return result == FAILED ? NULL : PyBool_FromLong(result == VIEWED && record == end);
}

FUNCTION(are_identical) {
    (void)ways;
    TAKES(2);
    const Py_ssize_t count = PyList_Size(arguments[0]), other_count = PyList_Size(arguments[1]);
    if (count < 0 || other_count < 0)
        return NULL;
    Py_ssize_t same = 0;
    while (same < count && same < other_count &&
           PyList_GetItem(arguments[0], same) == PyList_GetItem(arguments[1], same))
        same++;
    return PyBool_FromLong(same == count && same == other_count);
}

#define LISTED(name) {#name, name, METH_FASTCALL, NULL}
static PyMethodDef functions[] = {
    LISTED(locate),         LISTED(locate_plain), LISTED(describe),
    LISTED(record_headers), LISTED(have_headers), LISTED(are_identical),
};

/* Sets each function as an attribute of `target`. They look up an array's class in `ways`. */
__attribute__((visibility("default"))) int pyrift_add_reader(PyObject *target, PyObject *ways) {
    int status = 0;
    for (size_t index = 0; index < sizeof functions / sizeof *functions && !status; index++) {
        PyObject *function = PyCFunction_NewEx(&functions[index], ways, NULL);
        status = function ? PyObject_SetAttrString(target, functions[index].name, function) : -1;
        Py_DecRef(function);
    }
    return status;
}
