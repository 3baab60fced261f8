#include "tests/backends/emulation/memory.hpp"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "tests/backends/emulation/fibres.hpp"

namespace memory {
namespace {

// Unlike poison, this changes when arithmetic is done on it. As a float it is huge.
constexpr char red = 0x7e;
constexpr size_t red_bytes = 256, guard_bytes = 1 << 20;

// Never destroyed: arrays may be freed while the process exits.
auto &live = *new std::map<const char *, Allocation>;

void protect(const Allocation &allocation, int protection) {
    if (mprotect(allocation.pages, allocation.page_bytes, protection) != 0)
        fibres::fail("cannot protect memory");
}

void open(const Allocation &allocation) {
    if (allocation.kind == Kind::device)
        protect(allocation, PROT_READ | PROT_WRITE);
}

void check_and_close(const Allocation &allocation) {
    const auto is_red = [](char byte) { return byte == red; };
    const auto &[data, size, kind, device, pages, page_bytes] = allocation;
    if (!std::all_of(data - red_bytes, data, is_red) ||
        !std::all_of(data + size, pages + page_bytes, is_red))
        fibres::fail("an allocation of %zu bytes was overrun", size);
    if (kind == Kind::device)
        protect(allocation, PROT_NONE);
}

size_t round_up(size_t size, size_t multiple) { return size + -size % multiple; }

} // namespace

void *allocate(size_t size, size_t alignment, Kind kind, int device) {
    const size_t padded = round_up(size, alignment);
    const size_t page_bytes = round_up(red_bytes + padded, size_t(getpagesize()));
    void *mapping =
        mmap(nullptr, page_bytes + 2 * guard_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return nullptr;
    char *pages = static_cast<char *>(mapping) + guard_bytes, *data = pages + page_bytes - padded;
    const Allocation &made = live[data] = {data, size, kind, device, pages, page_bytes};
    protect(made, PROT_READ | PROT_WRITE);
    memset(data - red_bytes, red, red_bytes);
    memset(data, fibres::poison, size);
    memset(data + size, red, padded - size);
    check_and_close(made);
    return data;
}

void release(const Allocation &allocation) {
    munmap(allocation.pages - guard_bytes, allocation.page_bytes + 2 * guard_bytes);
    live.erase(allocation.data);
}

size_t live_count() { return live.size(); }

const Allocation *find(const void *address) {
    auto after = live.upper_bound(static_cast<const char *>(address));
    if (after == live.begin())
        return nullptr;
    const Allocation &before = (--after)->second;
    return address == before.data || address < before.data + before.size ? &before : nullptr;
}

template <class Visitor> void Access::for_each(Visitor visit) const {
    if (only)
        visit(*only);
    if (device >= 0)
        for (const auto &[_, allocation] : live)
            if (allocation.device == device || allocation.kind != Kind::device)
                visit(allocation);
}

Access::Access(int device) : device(device) { for_each(open); }

Access::Access(const void *address, size_t size) : only(find(address)) {
    if (only && static_cast<const char *>(address) + size > only->data + only->size)
        fibres::fail("a copy overruns an allocation of %zu bytes", only->size);
    for_each(open);
}

Access::~Access() {
    // A copy stays in bounds, and the other end of it may have closed the allocation already.
    if (only && only->kind == Kind::device)
        protect(*only, PROT_NONE);
    else if (!only)
        for_each(check_and_close);
}

} // namespace memory
