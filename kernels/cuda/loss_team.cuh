// A team is the threads that share a row: a power of two of them within a warp, or a whole block.
#pragma once

#include <string.h>

#include "kernels/cuda/block.cuh"
#include "kernels/losses/losses.hpp"

namespace {

// Elements that move in one access.
template <class T, int Size> struct alignas(Size * sizeof(T)) Packet {
    static constexpr int size = Size;
    using Halves = Packet<uint16_t, Size>;
    T of[Size];

    // Gives the bits as they are stored, so that nothing waits for them before `decode`.
    static RT_INLINE Packet fetch(const rt_array &array, uint64_t at) {
        if (!is_narrow<T>(array))
            return *reinterpret_cast<const Packet *>(typed<T>(array) + at);
        Packet packet = {};
        const Halves halves = *reinterpret_cast<const Halves *>(typed<uint16_t>(array) + at);
        memcpy(&packet, &halves, sizeof halves);
        return packet;
    }

    RT_INLINE void decode(const rt_array &array) {
        if (!is_narrow<T>(array))
            return;
        Halves halves;
        memcpy(&halves, this, sizeof halves);
        if (array.dtype == RT_BFLOAT16)
            widen<RT_BFLOAT16>(halves);
        else
            widen<RT_FLOAT16>(halves);
    }

    RT_INLINE void write(const rt_array &array, uint64_t at) const {
        if (!is_narrow<T>(array))
            return stream_to(typed<T>(array) + at);
        const Halves halves =
            array.dtype == RT_BFLOAT16 ? narrow<RT_BFLOAT16>() : narrow<RT_FLOAT16>();
        halves.stream_to(typed<uint16_t>(array) + at);
    }

    // A streaming store is evicted first, which leaves the cache to rows that will be read again.
    RT_INLINE void stream_to(T *to) const {
        if constexpr (Size == 1)
            *to = of[0];
        else if constexpr (sizeof(Packet) == sizeof(int4))
            __stcs(reinterpret_cast<int4 *>(to), same_bits<int4>(*this));
        else
            __stcs(reinterpret_cast<long long *>(to), same_bits<long long>(*this));
    }

  private:
    template <rt_dtype Type> RT_INLINE void widen(const Halves &halves) {
#pragma unroll
        for (int lane = 0; lane < Size; lane++)
            of[lane] = from_half(Type, halves.of[lane]);
    }

    template <rt_dtype Type> RT_INLINE Halves narrow() const {
        Halves halves;
#pragma unroll
        for (int lane = 0; lane < Size; lane++)
            halves.of[lane] = to_half(Type, float(of[lane]));
        return halves;
    }
};

template <class T> constexpr unsigned packet_size = 16 / sizeof(T);

// How many elements come before the array's first whole packet.
template <class T> RT_INLINE unsigned lead_of(const rt_array &array) {
    const uintptr_t address = uintptr_t(array.data);
    return -(is_narrow<T>(array) ? address / sizeof(uint16_t) : address / sizeof(T)) %
           packet_size<T>;
}

// Part of the job's arrays: whole packets, and the single elements on either side of them.
template <class T> struct Stretch {
    uint64_t begin, head, packets, singles;

    RT_INLINE Stretch(const rt_loss_job &job, uint64_t begin, uint64_t size, bool packed)
        : begin(begin) {
        head = packed ? at_most((lead_of<T>(job.inputs[0]) - begin) % packet_size<T>, size) : size;
        packets = (size - head) / packet_size<T>;
        singles = size - packets * packet_size<T>;
    }
};

// Whether the array is absent, or has its packets where the first input has.
template <class T> RT_INLINE bool is_in_step(const rt_loss_job &job, const rt_array &array) {
    return !array.data || lead_of<T>(array) == lead_of<T>(job.inputs[0]);
}

template <class T> RT_INLINE bool are_in_step(const rt_loss_job &job) {
    return is_in_step<T>(job, job.inputs[1]) && is_in_step<T>(job, job.inputs[2]) &&
           is_in_step<T>(job, job.outputs[0]) && is_in_step<T>(job, job.outputs[1]);
}

template <class Word, class Value> RT_INLINE Value shuffle(Value value, unsigned distance) {
    constexpr size_t bytes = sizeof value;
    Word words[bytes / sizeof(Word)];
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
        constexpr size_t bytes = sizeof value;
        __shared__ Word of_warp[warp_size][bytes / sizeof(Word)];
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

    // Calls visit(index, one Packet per input) for every element, with several loads in flight.
    template <int Inputs, bool Backwards, class T, class Visitor>
    RT_INLINE void walk(const rt_loss_job &job, const Stretch<T> &stretch, Visitor visit) const {
        sweep<Inputs, Packet<T, packet_size<T>>>(job, stretch.packets, visit, [&](uint64_t i) {
            return stretch.begin + stretch.head +
                   (Backwards ? stretch.packets - 1 - i : i) * packet_size<T>;
        });
        sweep<Inputs, Packet<T, 1>>(job, stretch.singles, visit, [&](uint64_t i) {
            return stretch.begin + i + (i < stretch.head ? 0 : stretch.packets * packet_size<T>);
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
                            Loaded::fetch(job.inputs[input], locate(first + j * size));
#pragma unroll
            for (unsigned j = 0; j < depth; j++)
                if (first + j * size < count) {
                    for (int input = 0; input < Inputs; input++)
                        loaded[j][input].decode(job.inputs[input]);
                    visit(locate(first + j * size), loaded[j]);
                }
        }
    }
};

} // namespace
