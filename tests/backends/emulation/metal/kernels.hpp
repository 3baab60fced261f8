// The shaders, compiled as C++.
#pragma once

#include <map>
#include <string>

namespace kernels {

using Kernel = void (*)();
using Bindings = std::map<unsigned, void *>;

// Null if the shaders have none of this name.
Kernel find(const std::string &name);

// Runs threadgroups with subnormals flushed, forwards and backwards by turns.
void run(Kernel kernel, const Bindings &bindings, unsigned threadgroups, unsigned threads);

} // namespace kernels
