// A team is the threads that share a row: a power of two of them within a warp, or a whole block.
#pragma once

#include <string.h>

#include "kernels/cuda/block.cuh"
#include "kernels/losses.hpp"

namespace {

// Elements that move in one access.
template <class Stored, int Size> struct alignas(Size * sizeof(Stored)) Group {
    static constexpr int size = Size;
    Stored of[Size];

    static RT_INLINE Group read(const void *array, uint64_t at) {
        return *reinterpret_cast<const Group *>(typed<Stored>(array) + at);
    }

    // Results are the first to leave the cache, which still has to hold rows for a second reading.
    RT_INLINE void write(void *array, uint64_t at) const {
        Stored *to = typed<Stored>(array) + at;
        if constexpr (sizeof(Group) == sizeof(int4)) {
            int4 bits;
            memcpy(&bits, this, sizeof bits);
            __stcs(reinterpret_cast<int4 *>(to), bits);
        } else {
            *reinterpret_cast<Group *>(to) = *this;
        }
    }
};

// Part of the job's arrays: whole 16-byte groups, and the single elements on either side of them.
template <class Stored> struct Stretch {
    static constexpr unsigned group_size = 16 / sizeof(Stored);
    uint64_t begin, head, groups, singles;

    RT_INLINE Stretch(const rt_loss_job &job, uint64_t begin, uint64_t size, bool grouped)
        : begin(begin) {
        const uintptr_t address = uintptr_t(typed<Stored>(job.inputs[0]) + begin);
        head = grouped ? at_most(uint64_t(-address % 16 / sizeof(Stored)), size) : size;
        groups = (size - head) / group_size;
        singles = size - groups * group_size;
    }
};

// Whether the array is absent, or has its groups where the first input has.
RT_INLINE bool is_in_step(const rt_loss_job &job, const void *array) {
    return !array || (uintptr_t(array) - uintptr_t(job.inputs[0])) % 16 == 0;
}

RT_INLINE bool are_in_step(const rt_loss_job &job) {
    return is_in_step(job, job.inputs[1]) && is_in_step(job, job.inputs[2]) &&
           is_in_step(job, job.outputs[0]) && is_in_step(job, job.outputs[1]);
}

template <class Word, class Value> RT_INLINE Value shuffle(Value value, unsigned distance) {
    Word words[sizeof value / sizeof(Word)];
    memcpy(words, &value, sizeof value);
    for (Word &word : words)
        word = __shfl_xor_sync(~0U, word, distance);
    memcpy(static_cast<void *>(&value), words, sizeof value);
    return value;
}

struct Team {
    unsigned size, rank;

    RT_INLINE explicit Team(unsigned size) : size(size), rank(threadIdx.x & (size - 1)) {}

    // Gives every member the same combination of their values, which are structs of Words. All
    // threads of the block call it, and it orders what a team reads before what it then writes.
    template <class Word, class Value, class Combine>
    RT_INLINE Value reduce(Value value, Combine combine) const {
        __shared__ Word of_warp[warp_size][sizeof value / sizeof(Word)];
        const auto across = [&](unsigned lanes) {
#pragma unroll 1
            for (unsigned distance = lanes / 2; distance > 0; distance /= 2) {
                const Value other = shuffle<Word>(value, distance);
                const bool is_second = threadIdx.x & distance;
                value = combine(is_second ? other : value, is_second ? value : other);
            }
        };
        across(at_most(size, warp_size));
        if (size <= warp_size) {
            __syncwarp();
            return value;
        }
        if (rank % warp_size == 0)
            memcpy(of_warp[rank / warp_size], &value, sizeof value);
        __syncthreads();
        memcpy(static_cast<void *>(&value), of_warp[rank & (size / warp_size - 1)], sizeof value);
        __syncthreads();
        across(size / warp_size);
        return value;
    }

    // Calls visit(index, one Group per input) for every element, with several loads in flight.
    template <int Inputs, bool Backwards, class Stored, class Visitor>
    RT_INLINE void walk(const rt_loss_job &job, const Stretch<Stored> &stretch,
                        Visitor visit) const {
        constexpr unsigned group_size = Stretch<Stored>::group_size;
        sweep<Inputs, Group<Stored, group_size>>(job, stretch.groups, visit, [&](uint64_t i) {
            return stretch.begin + stretch.head +
                   (Backwards ? stretch.groups - 1 - i : i) * group_size;
        });
        sweep<Inputs, Group<Stored, 1>>(job, stretch.singles, visit, [&](uint64_t i) {
            return stretch.begin + i + (i < stretch.head ? 0 : stretch.groups * group_size);
        });
    }

  private:
    template <int Inputs, class Loaded, class Visitor, class Locate>
    RT_INLINE void sweep(const rt_loss_job &job, uint64_t count, Visitor visit,
                         Locate locate) const {
        constexpr unsigned depth = Inputs == 1 ? 4 : 2;
#pragma unroll 1
        for (uint64_t first = rank; first < count; first += depth * size) {
            Loaded loaded[depth][Inputs];
#pragma unroll
            for (unsigned j = 0; j < depth; j++)
                for (int input = 0; input < Inputs; input++)
                    if (first + j * size < count)
                        loaded[j][input] =
                            Loaded::read(job.inputs[input], locate(first + j * size));
#pragma unroll
            for (unsigned j = 0; j < depth; j++)
                if (first + j * size < count)
                    visit(locate(first + j * size), loaded[j]);
        }
    }
};

} // namespace
