// Runs a GPU kernel's lanes on one CPU thread, switching between them where they synchronise.
// Nothing here is particular to CUDA: a warp is Metal's SIMD group, and a block its threadgroup.
//
// Shared memory is whatever kernels declare `static thread_local`. It is poisoned for each block.
#pragma once

#include <stdint.h>

#include <functional>

namespace fibres {

constexpr unsigned warp_size = 32, most_lanes = 1024;

// A NaN in every float format.
constexpr unsigned char poison = 0xff;

// Where the lane that is running stands.
struct Position {
    unsigned lane, lane_count, block, block_count;
};
extern Position position;

// Each warp runs as far as it can before the next starts, so a missing barrier reads poison in one
// order or the other. The order covers blocks, warps and lanes. One thread at a time may call this.
void run(unsigned blocks, unsigned lanes, bool backwards, const std::function<void()> &kernel);

// Waits for all lanes of the block that have not returned, and counts those that voted.
unsigned barrier(bool vote = false);

// Waits for the lanes of this warp that `mask` names, and gives the word that each one offered.
const uint64_t *exchange(uint32_t mask, uint64_t word);

// Ends the process over something that a GPU would not forgive.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char *format, ...);

} // namespace fibres
