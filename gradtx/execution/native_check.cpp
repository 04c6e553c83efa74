// The check of checks.py, in C++. It runs under the interpreter's lock, and is called through ctypes.PyDLL.
#include <Python.h>

#include <c10/core/TensorImpl.h>

#include <algorithm>
#include <vector>

using Word = int64_t;
using c10::TensorImpl;

// The fields of one tensor's record. Its sizes and then its strides follow them.
enum { RANK, TYPE, PART_TYPE, KEYS, DTYPE, DEVICE, REACH, FIELDS };
enum { SAME, MOVED, CHANGED };

static Word payload;  // Where a tensor's Python object keeps its TensorImpl.
static PyObject *part_name, *spec_name;

static TensorImpl* impl_of(PyObject* tensor) { return *(TensorImpl**)((char*)tensor + payload); }

// The DTensor keeps its attribute alive.
static PyObject* borrow(PyObject* dtensor, PyObject* name) {
    PyObject* attribute = PyObject_GetAttr(dtensor, name);
    if (attribute) Py_DECREF(attribute);
    else PyErr_Clear();
    return attribute;
}

// The tensor that holds the memory, if the classes and a DTensor's placements are as recorded.
static TensorImpl* find(PyObject* tensor, const Word* record, PyObject* spec) {
    if ((Word)Py_TYPE(tensor) != record[TYPE]) return nullptr;
    if (spec == Py_None) return impl_of(tensor);
    PyObject *part = borrow(tensor, part_name), *own_spec = borrow(tensor, spec_name);
    if (!part || !own_spec || (Word)Py_TYPE(part) != record[PART_TYPE]) return nullptr;
    if (PyObject_RichCompareBool(own_spec, spec, Py_EQ) == 1) return impl_of(part);
    PyErr_Clear();
    return nullptr;
}

// A step's traffic has pushed every header out of the cache. Short loops over all of them let those misses overlap.
static void find_all(PyObject* tensors, PyObject** specs, const Word* record, std::vector<TensorImpl*>& found) {
    found.resize(PyList_GET_SIZE(tensors));
    for (size_t i = 0; i < found.size(); i++, record += FIELDS + 2 * record[RANK]) {
        found[i] = find(PyList_GET_ITEM(tensors, i), record, specs[i]);
        for (size_t at = 0; found[i] && at < sizeof(TensorImpl); at += 64) __builtin_prefetch((char*)found[i] + at);
    }
    for (TensorImpl* impl : found)
        if (impl) __builtin_prefetch((char*)impl->unsafe_storage().unsafeGetStorageImpl() + 32);
}

// The tensor's address, or -1 if it is of another kind or its storage is too small.
static Word locate(TensorImpl* impl, const Word* record) try {
    if (!impl || (Word)impl->key_set().raw_repr() != record[KEYS] || impl->dim() != record[RANK]) return -1;
    if ((Word)impl->dtype().toScalarType() != record[DTYPE] || impl->device().index() != record[DEVICE]) return -1;
    const Word *sizes = record + FIELDS, *strides = sizes + record[RANK];
    const Word *own_sizes = impl->sizes().data(), *own_strides = impl->strides().data();
    for (Word axis = 0; axis < record[RANK]; axis++)
        if (own_sizes[axis] != sizes[axis] || own_strides[axis] != strides[axis]) return -1;
    if (!record[REACH]) return 0;
    const c10::Storage& storage = impl->unsafe_storage();
    const Word offset = impl->storage_offset() * impl->itemsize();
    if (!storage || (Word)storage.nbytes() < offset + record[REACH]) return -1;
    // Asking for mutable memory also ends its sharing with a lazy clone.
    const Word start = (Word)storage.mutable_data();
    return start ? start + offset : -1;
} catch (...) {
    return -1;
}

// Finds the payload by a tensor whose TensorImpl is known, since torch's versions lay the object out differently.
extern "C" Word start(PyObject* tensor, Word impl) {
    part_name = PyUnicode_InternFromString("_local_tensor");
    spec_name = PyUnicode_InternFromString("_spec");
    for (payload = sizeof(PyObject); payload < (Word)sizeof(PyObject) + 16; payload += 8)
        if ((Word)impl_of(tensor) == impl) return FIELDS;
    return 0;
}

extern "C" void remember(PyObject* tensor, PyObject* part, Word reach, Word* record) {
    TensorImpl* impl = impl_of(part);
    record[TYPE] = (Word)Py_TYPE(tensor);
    record[PART_TYPE] = (Word)Py_TYPE(part);
    record[KEYS] = impl->key_set().raw_repr();
    record[DTYPE] = (Word)impl->dtype().toScalarType();
    record[DEVICE] = impl->device().index();
    record[REACH] = reach;
    std::copy_n(impl->sizes().data(), record[RANK], record + FIELDS);
    std::copy_n(impl->strides().data(), record[RANK], record + FIELDS + record[RANK]);
}

extern "C" Word compare(PyObject* written, PyObject* grads, PyObject* specs, PyObject* odd, const Word* record,
                        Word* address, Word nowhere, const Word* starts, const Word* ends, Word spans) {
    const Word written_count = PyList_GET_SIZE(written), grad_count = PyList_GET_SIZE(grads);
    Word finding = SAME;
    std::vector<TensorImpl*> impls;
    find_all(written, PySequence_Fast_ITEMS(specs), record, impls);
    for (Word i = 0; i < written_count; i++, address++, record += FIELDS + 2 * record[RANK]) {
        const Word found = locate(impls[i], record);
        if (found < 0) return CHANGED;
        if (found != *address) finding = MOVED;
        *address = found;
    }
    find_all(grads, PySequence_Fast_ITEMS(specs) + written_count, record, impls);
    for (Word i = 0; i < grad_count; i++, address++, record += FIELDS + 2 * record[RANK]) {
        PyObject* grad = PyList_GET_ITEM(grads, i);
        *address = nowhere;
        address[grad_count] = grad != Py_None;
        if (grad == Py_None) continue;
        const Word found = locate(impls[i], record);
        const Word following = std::upper_bound(ends, ends + spans, found) - ends;
        if (found >= 0 && (following == spans || starts[following] >= found + record[REACH])) {
            *address = found;
        } else if (PyObject* position = PyLong_FromLongLong(i)) {
            PyList_Append(odd, position);
            Py_DECREF(position);
        }
    }
    return finding;
}

extern "C" void bump_versions(PyObject* written, PyObject* specs, const Word* addresses, const Word* pairs, Word count) {
    std::vector<TensorImpl*> impls;
    for (const Word* pair = pairs; pair < pairs + 2 * count; pair += 2) {
        if (!addresses[pair[1]]) continue;
        PyObject* tensor = PyList_GET_ITEM(written, pair[0]);
        impls.push_back(impl_of(tensor));
        if (PyList_GET_ITEM(specs, pair[0]) != Py_None)
            if (PyObject* part = borrow(tensor, part_name)) impls.push_back(impl_of(part));
    }
    // An atomic increment waits for its own miss, so the counters are read first.
    std::erase_if(impls, [](TensorImpl* impl) { return !impl->version_counter().enabled(); });
    for (TensorImpl* impl : impls) impl->version_counter().current_version();
    for (TensorImpl* impl : impls) impl->bump_version();
}
