#include "tests/backends/emulation/metal/kernels.hpp"

#include "kernels/float_mode.h"

#include <metal_stdlib>

namespace {

const kernels::Bindings *current;

// What each attribute of a kernel's argument stands for.
namespace bound {

struct Buffer {
    void *memory;

    template <class T> operator T *() const { return static_cast<T *>(memory); }
    template <class T>
        requires std::is_class_v<T>
    operator T &() const {
        return *static_cast<T *>(memory);
    }
};

Buffer buffer(unsigned index) {
    const auto found = current->find(index);
    if (found == current->end())
        fibres::fail("nothing is bound at buffer index %u", index);
    return {found->second};
}

struct Position {
    unsigned (*read)();
    operator unsigned() const { return read(); }
};

using fibres::position, fibres::warp_size;
const Position threadgroup_position_in_grid = {[] { return position.block; }};
const Position simdgroup_index_in_threadgroup = {[] { return position.lane / warp_size; }};
const Position thread_index_in_simdgroup = {[] { return position.lane % warp_size; }};

} // namespace bound

#define __METAL_VERSION__ 300
#include "shaders.hpp"
#undef kernel

} // namespace

kernels::Kernel kernels::find(const std::string &name) {
    if (name == "measure")
        return [] { measure(); };
    if (name == "apply")
        return [] { apply(); };
    return nullptr;
}

void kernels::run(Kernel kernel, const Bindings &bindings, unsigned threadgroups,
                  unsigned threads) {
    static bool backwards = false;
    backwards = !backwards;
    current = &bindings;
    const rt_float_mode callers = rt_float_mode_enter();
    rt_float_mode_set(true);
    fibres::run(threadgroups, threads, backwards, kernel);
    rt_float_mode_leave(callers);
}
