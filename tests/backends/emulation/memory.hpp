// Device memory. It starts poisoned, has red zones and then guard pages on both sides, and faults
// when touched by anything but a copy or a kernel on its own device.
#pragma once

#include <stddef.h>

namespace memory {

enum class Kind { device, managed, pinned };

struct Allocation {
    char *data;
    size_t size;
    Kind kind;
    int device;
    char *pages;
    size_t page_bytes;
};

// The end is as near to the guard page as the alignment allows. Null if the host has no room.
void *allocate(size_t size, size_t alignment, Kind kind, int device);
void release(const Allocation &allocation);
size_t live_count();

// The allocation that holds this address, or null.
const Allocation *find(const void *address);

// Opens device memory while it lives, and then checks the red zones.
class Access {
  public:
    explicit Access(int device);              // all of a device's, for a kernel
    Access(const void *address, size_t size); // one range, which may be the host's, for a copy
    Access(const Access &) = delete;
    ~Access();

  private:
    template <class Visitor> void for_each(Visitor visit) const;
    int device = -1;
    const Allocation *only = nullptr;
};

} // namespace memory
