// Two kernels that copy their argument into a ledger: its tables, and the gradients' addresses.
#include "kernels/cuda/ledger.cuh"

namespace {

__global__ void deliver(const __grid_constant__ rt_parcel parcel) {
    if (__syncthreads_or(*parcel.delivered_version >= parcel.version))
        return;
    for (uint64_t i = threadIdx.x; i < parcel.count; i += blockDim.x)
        parcel.to[i] = parcel.words[i];
    if (threadIdx.x == 0)
        *parcel.delivered_version = parcel.version;
}

RT_INLINE void aim_survey(const rt_posting &posting, uint64_t tensor, rt_reference gradient) {
    const rt_entry &entry = posting.entries[tensor];
    const uint32_t first = entry.first_span[RT_PASS_SURVEY];
    const uint32_t count = posting.entries[tensor + 1].first_span[RT_PASS_SURVEY] - first;
    rt_span *spans = posting.survey + first;
    if (count > 0) {
        spans[0].operands[RT_VALUE] = rt_element_of(gradient, 0);
        spans[0].formats[RT_VALUE] = rt_format(rt_type_of(gradient));
        spans[0].is_idle = !gradient;
    }
    if (count > 1)
        spans[1].is_idle =
            !(gradient && (entry.is_float16 || posting.terms[entry.group].checks_values));
}

__global__ void post(const __grid_constant__ rt_posting posting) {
    const uint64_t i = uint64_t(blockIdx.x) * blockDim.x + threadIdx.x, place = posting.first + i;
    if (i >= posting.count)
        return;
    const rt_reference array = posting.references[i];
    posting.posted[place] = array;
    if (place < posting.tensor_count)
        aim_survey(posting, place, array);
}

} // namespace

cudaError_t rt_cuda_deliver(rt_parcel *parcel, cudaStream_t stream) {
    void *arguments[] = {parcel};
    return cudaLaunchKernel(deliver, 1, rt_cuda_block_threads, arguments, 0, stream);
}

cudaError_t rt_cuda_post(rt_posting *posting, cudaStream_t stream) {
    // A warp reads its argument one word at a time, so small blocks on many processors are faster.
    const unsigned blocks = unsigned((posting->count + warp_size - 1) / warp_size);
    void *arguments[] = {posting};
    return cudaLaunchKernel(post, blocks, warp_size, arguments, 0, stream);
}
