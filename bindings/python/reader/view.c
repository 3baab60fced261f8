#include "bindings/python/reader/view.h"

/* DLPack's tensor, and its C exchange API: https://dmlc.github.io/dlpack/latest/c_api.html */
typedef struct dl_tensor {
    uintptr_t data;
    int32_t device_type, device_id, rank;
    uint8_t kind, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct dl_exchange {
    uint32_t major, minor;
    void *older, *allocate, *export_owned, *import_owned;
    int (*describe)(PyObject *array, dl_tensor *tensor); /* may be NULL */
} dl_exchange;

enum { DL_CPU = 1, DL_CUDA = 2 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_COMPLEX = 5 };
enum { NO_TYPE = -1 };

/* The fields of a `Way` in Python, and the items that its `attributes_of` gives. */
enum { DTYPE_OF, CODE_OF, ATTRIBUTES_OF, EXCHANGE, HEADER_MAP, IS_SOUND };
enum { ADDRESS, ITEM_SIZE, ORDINAL, SHAPE, STRIDES };

static PyObject *field_of(PyObject *way, int index) {
    PyObject *field = PyTuple_GetItem(way, index);
    return field == Py_None ? NULL : field;
}

static void unpack_way(viewer *viewer, PyObject *way) {
    PyObject *capsule = field_of(way, EXCHANGE), *map = field_of(way, HEADER_MAP);
    viewer->dtype_of = field_of(way, DTYPE_OF);
    viewer->code_of = field_of(way, CODE_OF);
    viewer->attributes_of = field_of(way, ATTRIBUTES_OF);
    viewer->is_sound = field_of(way, IS_SOUND);
    viewer->exchange = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    viewer->map = map ? (const header_map *)PyBytes_AsString(map) : NULL;
}

outcome choose_way(viewer *viewer, PyObject *array) {
    PyObject *class = PyObject_Type(array);
    if (class == viewer->class) {
        Py_DecRef(class);
    } else {
        close_viewer(viewer);
        viewer->class = class;
        viewer->way = PyObject_GetItem(viewer->ways, class);
        if (viewer->way && viewer->way != Py_None)
            unpack_way(viewer, viewer->way);
        if (PyErr_Occurred())
            return FAILED;
    }
    return viewer->way == Py_None ? DECLINED : VIEWED;
}

void close_viewer(viewer *viewer) {
    Py_DecRef(viewer->class);
    Py_DecRef(viewer->way);
    Py_DecRef(viewer->dtype);
    *viewer = (struct viewer){.ways = viewer->ways};
}

static outcome take_numpy_type(viewer *viewer, PyObject *array, view *view) {
    PyObject *dtype = PyObject_CallFunctionObjArgs(viewer->dtype_of, array, NULL);
    if (!dtype)
        return FAILED;
    if (dtype != viewer->dtype) {
        PyObject *code = PyObject_CallFunctionObjArgs(viewer->code_of, dtype, NULL);
        viewer->code = code && code != Py_None ? (rt_dtype)PyLong_AsLongLong(code) : NO_TYPE;
        Py_DecRef(code);
        if (!code) {
            Py_DecRef(dtype);
            return FAILED;
        }
    }
    Py_DecRef(viewer->dtype);
    viewer->dtype = dtype;
    view->dtype = viewer->code;
    return view->dtype == NO_TYPE ? DECLINED : VIEWED;
}

/* The format is not asked for, since the protocol has none for bfloat16. */
static outcome view_buffer(PyObject *array, view *view) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)) {
        PyErr_Clear();
        return DECLINED;
    }
    view->address = (uintptr_t)buffer.buf;
    view->item_size = buffer.itemsize;
    view->is_writable = !buffer.readonly;
    view->rank = buffer.ndim;
    for (int axis = 0; axis < view->rank && axis < MOST_AXES; axis++) {
        view->shape[axis] = buffer.shape[axis];
        view->strides[axis] = buffer.strides[axis];
    }
    PyBuffer_Release(&buffer);
    return view->rank <= MOST_AXES ? VIEWED : DECLINED;
}

static int64_t integer_in(PyObject *tuple, int index) {
    return PyLong_AsLongLong(PyTuple_GetItem(tuple, index));
}

static outcome view_attributes(const viewer *viewer, PyObject *array, view *view) {
    PyObject *attributes = PyObject_CallFunctionObjArgs(viewer->attributes_of, array, NULL);
    if (!attributes)
        return FAILED;
    PyObject *shape = PyTuple_GetItem(attributes, SHAPE);
    PyObject *strides = PyTuple_GetItem(attributes, STRIDES);
    view->address = (uintptr_t)integer_in(attributes, ADDRESS);
    view->item_size = integer_in(attributes, ITEM_SIZE);
    view->device = (rt_device){RT_BACKEND_CUDA, (int32_t)integer_in(attributes, ORDINAL)};
    view->rank = (int)PyTuple_Size(shape);
    for (int axis = 0; axis < view->rank && axis < MOST_AXES; axis++) {
        view->shape[axis] = integer_in(shape, axis);
        view->strides[axis] = integer_in(strides, axis);
    }
    Py_DecRef(attributes);
    return PyErr_Occurred() ? FAILED : view->rank <= MOST_AXES ? VIEWED : DECLINED;
}

static rt_dtype type_of(const dl_tensor *tensor) {
    switch (tensor->lanes == 1 ? tensor->kind << 8 | tensor->bits : 0) {
    case DL_FLOAT << 8 | 32:
    case DL_COMPLEX << 8 | 64: return RT_FLOAT32;
    case DL_FLOAT << 8 | 64:
    case DL_COMPLEX << 8 | 128: return RT_FLOAT64;
    case DL_FLOAT << 8 | 16: return RT_FLOAT16;
    case DL_BFLOAT << 8 | 16: return RT_BFLOAT16;
    case DL_INT << 8 | 8: return RT_INT8;
    case DL_UINT << 8 | 8: return RT_UINT8;
    case DL_INT << 8 | 16: return RT_INT16;
    case DL_INT << 8 | 64: return RT_INT64;
    default: return NO_TYPE;
    }
}

/* DLPack gives an address for a tensor whose storage was freed or shrunk, and does not say that
 * one is negated or conjugated lazily. */
static outcome check_tensor(const viewer *viewer, PyObject *tensor, const view *view) {
    const header_map *map = viewer->map;
    if (!map) {
        PyObject *answer = PyObject_CallFunctionObjArgs(viewer->is_sound, tensor, NULL);
        const int is_sound = answer ? PyObject_IsTrue(answer) : -1;
        Py_DecRef(answer);
        return is_sound < 0 ? FAILED : is_sound ? VIEWED : DECLINED;
    }
    const uint64_t *header = header_of(map, tensor), *storage = storage_of(map, header);
    if (header[map->keys] & map->lazy_signs)
        return DECLINED;
    uint64_t end = view->address + view->item_size;
    for (int axis = 0; axis < view->rank; axis++) {
        if (view->shape[axis] == 0)
            return VIEWED;
        end += (view->shape[axis] - 1) * view->strides[axis];
    }
    const uint64_t data = storage[map->data];
    return data && data <= view->address && end - data <= storage[map->capacity] ? VIEWED
                                                                                 : DECLINED;
}

static outcome view_tensor(const viewer *viewer, PyObject *array, view *view) {
    const dl_exchange *exchange = viewer->exchange;
    const header_map *map = viewer->map;
    const uint64_t *header = map ? header_of(map, array) : NULL;
    if (exchange->major != 1 || !exchange->describe ||
        (map && !(header && storage_of(map, header))))
        return DECLINED;
    dl_tensor tensor;
    if (exchange->describe(array, &tensor)) {
        PyErr_Clear();
        return DECLINED;
    }
    view->dtype = type_of(&tensor);
    if (view->dtype == NO_TYPE || tensor.rank > MOST_AXES)
        return DECLINED;
    if (tensor.device_type == DL_CUDA)
        view->device = (rt_device){RT_BACKEND_CUDA, tensor.device_id};
    else if (tensor.device_type != DL_CPU)
        return DECLINED;
    view->address = tensor.data + tensor.byte_offset;
    view->item_size = tensor.bits / 8;
    view->is_complex = tensor.kind == DL_COMPLEX;
    view->rank = tensor.rank;
    for (int axis = 0; axis < view->rank; axis++) {
        view->shape[axis] = tensor.shape[axis];
        view->strides[axis] = tensor.strides[axis] * view->item_size;
    }
    view->has_shape_in_header = map && (uintptr_t)tensor.shape - (uintptr_t)header < 8 * map->keys;
    return check_tensor(viewer, array, view);
}

outcome view_array(viewer *viewer, PyObject *array, view *view) {
    outcome result = choose_way(viewer, array);
    if (result != VIEWED)
        return result;
    view->device = (rt_device){RT_BACKEND_CPU, 0};
    view->is_complex = view->has_shape_in_header = false;
    view->is_writable = true;
    if (viewer->exchange)
        result = view_tensor(viewer, array, view);
    else if ((result = take_numpy_type(viewer, array, view)) == VIEWED) // NOLINT(*-in-if-condition)
        result =
            viewer->attributes_of ? view_attributes(viewer, array, view) : view_buffer(array, view);
    view->size = 1;
    for (int axis = 0; result == VIEWED && axis < view->rank; axis++)
        view->size *= view->shape[axis];
    return result;
}
