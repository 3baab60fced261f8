// One stream capture: which streams belong to it, in what order they work, and what it recorded.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include <cuda_runtime.h>

// One piece of recorded work.
struct Node {
    enum Kind { launch, transfer, callers_own } kind;
    std::function<void()> run;
};

// For each stream, how many of its nodes are sure to have run.
using Progress = std::map<cudaStream_t, size_t>;

class Capture {
  public:
    explicit Capture(cudaStream_t origin) : origin(origin), streams{{origin, {}}} {}

    // In the order of recording, which is one in which they may run.
    std::vector<Node> nodes;
    // The first thing that CUDA would have refused, after which the capture is invalid.
    std::string refusal;

    bool includes(cudaStream_t stream) const { return streams.contains(stream); }
    const Progress &progress_of(cudaStream_t stream) { return streams[stream]; }

    void add(cudaStream_t stream, Node node) {
        nodes.push_back(std::move(node));
        streams[stream][stream]++;
    }

    // A stream that waits for captured work becomes part of the capture.
    void follow(cudaStream_t stream, const Progress &awaited) {
        Progress &own = streams[stream];
        for (const auto &[other, count] : awaited)
            own[other] = std::max(own[other], count);
    }

    // Whether the stream that began the capture has waited for the work of all the others.
    bool is_joined() {
        for (auto &[stream, progress] : streams)
            if (streams[origin][stream] != progress[stream])
                return false;
        return true;
    }

  private:
    cudaStream_t origin;
    std::map<cudaStream_t, Progress> streams;
};
