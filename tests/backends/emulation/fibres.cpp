// The checked longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "tests/backends/emulation/fibres.hpp"

#include <link.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

namespace fibres {

Position position;

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("emulation: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    abort();
}

namespace {

// ---- Scheduling ---------------------------------------------------------------------------------

// Sets of lanes are masks. A lane that is in none of them has returned.
struct Warp {
    uint32_t ready, exchanging, at_barrier, awaited;
    uint64_t offered[warp_size], exchanged[warp_size];
};

constexpr unsigned no_lane = ~0U;

Warp warps[most_lanes / warp_size];
unsigned warp_count, warps_passed, votes_cast, votes_counted;
bool is_backwards;

Warp &own_warp() { return warps[position.lane / warp_size]; }
uint32_t own_bit() { return 1U << position.lane % warp_size; }

void complete_exchange(Warp &warp) {
    if (warp.awaited & warp.at_barrier)
        fail("lanes wait in a warp operation for others that wait at a barrier");
    for (unsigned i = 0; i < warp_size; i++)
        warp.exchanged[i] = warp.exchanging >> i & 1 ? warp.offered[i] : ~uint64_t(0);
    warp.ready = warp.exchanging;
    warp.exchanging = warp.awaited = 0;
}

bool complete_barrier() {
    bool any_waited = false;
    for (Warp &warp : std::span(warps, warp_count)) {
        any_waited |= warp.at_barrier != 0;
        warp.ready = warp.at_barrier;
        warp.at_barrier = 0;
    }
    warps_passed = 0;
    votes_counted = std::exchange(votes_cast, 0);
    return any_waited;
}

unsigned take_ready_lane() {
    do {
        for (; warps_passed < warp_count; warps_passed++) {
            const unsigned index = is_backwards ? warp_count - 1 - warps_passed : warps_passed;
            Warp &warp = warps[index];
            if (!warp.ready && warp.exchanging)
                complete_exchange(warp);
            if (!warp.ready)
                continue;
            const int bit =
                is_backwards ? 31 - __builtin_clz(warp.ready) : __builtin_ctz(warp.ready);
            warp.ready &= ~(1U << bit);
            return index * warp_size + unsigned(bit);
        }
    } while (complete_barrier());
    return no_lane;
}

// ---- Switching ----------------------------------------------------------------------------------

// A lane keeps a fibre only while it waits, so a kernel that never synchronises runs on one.
// ucontext starts each fibre once; _longjmp switches after that, since it makes no system call.
struct Fibre {
    jmp_buf registers;
};

Fibre launcher, *running = &launcher, *waiting[most_lanes];
std::vector<Fibre *> idle;
const std::function<void()> *current_kernel;

void serve_lanes();

[[noreturn]] void start_fibre() {
    constexpr size_t stack_bytes = 128 << 10, guard_bytes = 64 << 10;
    static size_t made = 0;
    char *memory = static_cast<char *>(
        mmap(nullptr, guard_bytes + stack_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (memory == MAP_FAILED || mprotect(memory + guard_bytes, stack_bytes, PROT_READ | PROT_WRITE))
        fail("no memory for a stack");
    ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = memory + guard_bytes;
    start.uc_stack.ss_size = stack_bytes - made++ % 64 * 320; // spreads them over the cache's sets
    makecontext(&start, serve_lanes, 0);
    running = new Fibre;
    setcontext(&start);
    abort();
}

// With no fibre named, to an idle or a new one.
void switch_to(Fibre *fibre) {
    if (_setjmp(running->registers))
        return;
    if (!fibre && idle.empty())
        start_fibre();
    running = fibre ? fibre : idle.back();
    if (!fibre)
        idle.pop_back();
    _longjmp(running->registers, 1);
}

// The fibre that the next lane waits on, or null if that lane has yet to start.
Fibre *advance() {
    position.lane = take_ready_lane();
    return position.lane == no_lane ? &launcher : std::exchange(waiting[position.lane], nullptr);
}

void serve_lanes() {
    for (;;) {
        (*current_kernel)();
        if (Fibre *next = advance()) {
            idle.push_back(running);
            switch_to(next);
        }
    }
}

void wait() {
    waiting[position.lane] = running;
    switch_to(advance());
}

// ---- Shared memory ------------------------------------------------------------------------------

// All of this library's thread-local variables, since no attribute that would gather the kernels'
// own in a section is honoured inside templates by GCC before 14.
std::span<char> thread_local_memory() {
    static thread_local std::span<char> found;
    const auto look = [](dl_phdr_info *library, size_t, void *) {
        char *begin = static_cast<char *>(library->dlpi_tls_data);
        const uintptr_t offset = uintptr_t(&found) - uintptr_t(begin);
        for (const auto &header : std::span(library->dlpi_phdr, library->dlpi_phnum))
            if (header.p_type == PT_TLS && offset < header.p_memsz)
                found = {begin, header.p_memsz};
        return int(!found.empty());
    };
    if (found.empty() && !dl_iterate_phdr(look, nullptr))
        fail("cannot find thread-local memory");
    return found;
}

void run_block() {
    for (unsigned i = 0; i < warp_count; i++) {
        const unsigned lanes = std::min(warp_size, position.lane_count - i * warp_size);
        warps[i].ready = ~0U >> (warp_size - lanes);
    }
    warps_passed = 0;
    switch_to(advance());
}

} // namespace

void run(unsigned blocks, unsigned lanes, bool backwards, const std::function<void()> &kernel) {
    const std::span<char> shared = thread_local_memory();
    const std::vector<char> hosts_own(shared.begin(), shared.end());
    current_kernel = &kernel;
    is_backwards = backwards;
    warp_count = (lanes + warp_size - 1) / warp_size;
    for (unsigned i = 0; i < blocks; i++) {
        position = {0, lanes, backwards ? blocks - 1 - i : i, blocks};
        memset(shared.data(), poison, shared.size());
        run_block();
    }
    std::ranges::copy(hosts_own, shared.begin());
}

unsigned barrier(bool vote) {
    own_warp().at_barrier |= own_bit();
    votes_cast += vote;
    wait();
    return votes_counted;
}

const uint64_t *exchange(uint32_t mask, uint64_t word) {
    if (!(mask & own_bit()))
        fail("lane %u is not in the mask of its warp operation", position.lane);
    Warp &warp = own_warp();
    warp.offered[position.lane % warp_size] = word;
    warp.exchanging |= own_bit();
    warp.awaited |= mask;
    wait();
    return warp.exchanged;
}

} // namespace fibres
