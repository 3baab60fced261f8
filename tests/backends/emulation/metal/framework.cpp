// A stand-in for Metal and Foundation, written from Apple's documentation. It ends the process over
// what their validation would. The variable EMULATED_MAC names one way in which this Mac is
// unusual.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include <array>
#include <utility>
#include <vector>

#include "tests/backends/emulation/fibres.hpp"
#include "tests/backends/emulation/memory.hpp"
#include "tests/backends/emulation/metal/kernels.hpp"
#include "tests/backends/emulation/metal/objects.hpp"

using namespace objects;

namespace {

uint64_t commit_count, dispatch_count, max_buffer_length = uint64_t(1) << 36;
uint64_t working_set = max_buffer_length;
int64_t requests_before_failure = -1, commits_before_fault = -1;

bool is_due(int64_t &countdown) { return countdown >= 0 && countdown-- == 0; }

bool mac_is(std::string_view oddity) {
    const char *named = getenv("EMULATED_MAC");
    return named && named == oddity;
}

void require(bool condition, const char *rule) {
    if (!condition)
        fibres::fail("%s", rule);
}

struct Triple {
    Word first, second, third;
};

struct String : Object {
    std::string text;

    explicit String(const char *text) : text(text) {}
    Answer receive(Message &message) override {
        return message == "UTF8String" ? Word(text.c_str()) : Answer{};
    }
};

struct Error : Object {
    Answer receive(Message &message) override {
        return message == "localizedDescription"
                   ? autorelease(make(new String("as Metal explains")))
                   : Answer{};
    }
};

Id fail_with_error(Id *error) {
    *error = autorelease(make(new Error));
    return 0;
}

struct ProcessInfo : Object {
    Answer receive(Message &message) override {
        if (message == "isOperatingSystemAtLeastVersion:")
            return message.next<Triple>().first <= (mac_is("on macOS 12") ? 12 : 14);
        return {};
    }
};

struct Buffer : Object {
    Id device;
    Word storage_mode, length;
    char *memory;

    Buffer(Id device, Word length, Word options)
        : device(device), storage_mode(options >> 4 & 15), length(length),
          memory(static_cast<char *>(memory::allocate(length, 16, memory::Kind::managed, 0))) {
        require(memory, "the host is out of memory");
        memset(memory, 0, length);
    }
    ~Buffer() override { memory::release(*memory::find(memory)); }

    bool responds_to(std::string_view name) const override {
        return name == "contents" || name == "storageMode";
    }
    Answer receive(Message &message) override {
        return message == "contents"      ? (storage_mode == 2 ? 0 : Word(memory))
               : message == "length"      ? length
               : message == "storageMode" ? storage_mode
               : message == "device"      ? device
                                          : Answer{};
    }
};

struct CompileOptions : Object {
    bool is_safe = false, is_precise = false;
    Word language = 0;

    bool responds_to(std::string_view) const override { return !mac_is("on macOS 14"); }
    Answer receive(Message &message) override {
        if (message == "setLanguageVersion:")
            return language = message.next();
        if (message == "setFastMathEnabled:")
            return is_safe = is_precise = !char(message.next<int>());
        if (mac_is("on macOS 14"))
            return {};
        if (message == "setMathMode:")
            return is_safe = message.next() == 0;
        if (message == "setMathFloatingPointFunctions:")
            return is_precise = message.next() == 1;
        return {};
    }
};

struct Function : Object {
    kernels::Kernel kernel;

    explicit Function(kernels::Kernel kernel) : kernel(kernel) {}
};

struct Library : Object {
    Answer receive(Message &message) override {
        if (message != "newFunctionWithName:")
            return {};
        const std::string &name = as<String>(message.next()).text;
        const kernels::Kernel kernel = mac_is("unable to " + name) ? [] {} : kernels::find(name);
        return kernel ? make(new Function(kernel)) : 0;
    }
};

struct Pipeline : Function {
    using Function::Function;

    Answer receive(Message &message) override {
        return message == "threadExecutionWidth"            ? (mac_is("64 wide") ? 64 : 32)
               : message == "maxTotalThreadsPerThreadgroup" ? 256
                                                            : Answer{};
    }
};

struct Dispatch {
    kernels::Kernel kernel = nullptr;
    kernels::Bindings buffers;
    std::map<unsigned, std::string> bytes;
    unsigned threadgroups = 0, threads = 0;
};

// Nothing runs until it is waited for, so a missing wait shows.
struct CommandBuffer : Object {
    enum { not_enqueued = 0, committed = 2, completed = 4, failed = 5 };
    Word status = not_enqueued;
    bool is_encoding = false;
    std::vector<Dispatch> dispatches;
    std::vector<Id> retained;

    ~CommandBuffer() override {
        for (const Id id : retained)
            release(id);
    }

    void execute() {
        const memory::Access checks_red_zones(0);
        const bool faults = is_due(commits_before_fault);
        dispatches.resize(faults ? (dispatches.size() + 1) / 2 : dispatches.size());
        for (auto &[kernel, buffers, bytes, threadgroups, threads] : dispatches) {
            for (auto &[index, copy] : bytes)
                buffers[index] = copy.data();
            kernels::run(kernel, buffers, threadgroups, threads);
        }
        status = faults ? failed : completed;
    }

    Answer receive(Message &message) override;
};

struct Encoder : Object {
    CommandBuffer *commands;
    Dispatch state;

    explicit Encoder(CommandBuffer *commands) : commands(commands) {}
    ~Encoder() override { require(!commands, "an encoder is released without endEncoding"); }

    static unsigned binding_index(Word index) {
        require(index < 31, "there are 31 buffer indices");
        return unsigned(index);
    }

    void set_buffer(Message &message) {
        const Id id = message.next();
        const Word offset = message.next();
        const Buffer &buffer = as<Buffer>(id);
        require(offset < buffer.length, "a buffer is bound past its end");
        state.buffers[binding_index(message.next())] = buffer.memory + offset;
        commands->retained.push_back(retain(id));
    }

    void set_bytes(Message &message) {
        const char *bytes = message.next<const char *>();
        const Word length = message.next();
        require(length < 4096, "setBytes takes less than 4 KB");
        state.bytes[binding_index(message.next())].assign(bytes, length);
    }

    void dispatch(Message &message) {
        const Triple groups = message.next<Triple>(), threads = message.next<Triple>();
        require(state.kernel, "a dispatch has no pipeline");
        require(groups.second * groups.third * threads.second * threads.third == 1, "not 1-d");
        require(threads.first <= 256, "a threadgroup is too large for its pipeline");
        require(groups.first * threads.first - 1 < UINT32_MAX, "a grid is empty or too large");
        state.threadgroups = unsigned(groups.first), state.threads = unsigned(threads.first);
        commands->dispatches.push_back(state);
    }

    Answer receive(Message &message) override {
        require(commands, "an encoder is used after endEncoding");
        if (message == "setComputePipelineState:")
            state.kernel = as<Pipeline>(message.next()).kernel;
        else if (message == "setBuffer:offset:atIndex:")
            set_buffer(message);
        else if (message == "setBytes:length:atIndex:")
            set_bytes(message);
        else if (message == "dispatchThreadgroups:threadsPerThreadgroup:")
            dispatch(message);
        else if (message == "endEncoding")
            std::exchange(commands, nullptr)->is_encoding = false;
        else
            return {};
        return 0;
    }
};

Answer CommandBuffer::receive(Message &message) {
    if (message == "computeCommandEncoderWithDispatchType:") {
        require(status == not_enqueued && !is_encoding, "a command buffer takes no encoder now");
        is_encoding = !is_due(requests_before_failure);
        return is_encoding ? autorelease(make(new Encoder(this))) : 0;
    }
    if (message == "commit") {
        require(status == not_enqueued && !is_encoding, "a command buffer cannot be committed now");
        commit_count++, dispatch_count += dispatches.size();
        return status = committed;
    }
    if (message == "waitUntilCompleted") {
        require(status == committed, "waiting for a command buffer that will never complete");
        return execute(), 0;
    }
    if (message == "error")
        return status == failed ? autorelease(make(new Error)) : 0;
    return message == "status" ? status : Answer{};
}

struct Queue : Object {
    Answer receive(Message &message) override {
        if (message != "commandBuffer")
            return {};
        return is_due(requests_before_failure) ? 0 : autorelease(make(new CommandBuffer));
    }
};

struct Device : Object {
    Id self = make(this);
    bool is_unified;

    explicit Device(bool is_unified) : is_unified(is_unified) {}

    static Id new_library(Message &message) {
        require(!as<String>(message.next()).text.empty(), "there is no source");
        const CompileOptions &options = as<CompileOptions>(message.next());
        require(options.is_safe && options.is_precise, "fast math is on");
        require(options.language == 3 << 16, "the language is not the 3.0 that is linted");
        return mac_is("unable to compile") ? fail_with_error(message.next<Id *>())
                                           : make(new Library);
    }

    Answer receive(Message &message) override {
        if (message == "newBufferWithLength:options:") {
            const Word length = message.next(), options = message.next();
            require(length > 0 && length <= max_buffer_length, "a buffer is empty or too long");
            return is_due(requests_before_failure) ? 0 : make(new Buffer(self, length, options));
        }
        if (message == "newComputePipelineStateWithFunction:error:") {
            const kernels::Kernel kernel = as<Function>(message.next()).kernel;
            return mac_is("unable to link") ? fail_with_error(message.next<Id *>())
                                            : make(new Pipeline(kernel));
        }
        return message == "newLibraryWithSource:options:error:" ? new_library(message)
               : message == "newCommandQueue"                   ? make(new Queue)
               : message == "hasUnifiedMemory" ? is_unified && !mac_is("without unified memory")
               : message == "registryID"       ? self
               : message == "maxBufferLength"  ? max_buffer_length
               : message == "recommendedMaxWorkingSetSize" ? working_set
                                                           : Answer{};
    }
};

// A discrete GPU comes first, to be passed over.
struct Devices : Object {
    Answer receive(Message &message) override {
        static const std::array all = {(new Device(false))->self, (new Device(true))->self};
        if (message == "objectAtIndex:") {
            const Word index = message.next();
            require(index < all.size(), "an index is past the end of its array");
            return all[index];
        }
        return message == "count" ? all.size() : Answer{};
    }
};

__attribute__((constructor)) void define_classes() {
    define_class("MTLCompileOptions", [](Message &message) {
        return message == "alloc" ? make(new CompileOptions) : Answer{};
    });
    define_class("NSProcessInfo", [](Message &message) {
        return message == "processInfo" ? autorelease(make(new ProcessInfo)) : Answer{};
    });
    define_class("NSString", [](Message &message) {
        return message == "stringWithCString:encoding:"
                   ? autorelease(make(new String(message.next<const char *>())))
                   : Answer{};
    });
}

} // namespace

extern "C" void *__real_dlopen(const char *path, int mode);

// This library is its own Metal framework.
extern "C" void *__wrap_dlopen(const char *path, int mode) {
    Dl_info own;
    dladdr(reinterpret_cast<void *>(__wrap_dlopen), &own);
    const bool is_metal = strcmp(path, "/System/Library/Frameworks/Metal.framework/Metal") == 0;
    return __real_dlopen(is_metal && !mac_is("not a Mac") ? own.dli_fname : path, mode);
}

#pragma GCC visibility push(default)
extern "C" {
#include "tests/backends/emulation/metal/control.h"

Id MTLCopyAllDevices() {
    const std::lock_guard lock(turn);
    return make(new Devices);
}

uint64_t emulator_reference_count() {
    const std::lock_guard lock(turn);
    return reference_count();
}

uint64_t emulator_commit_count() { return commit_count; }
uint64_t emulator_dispatch_count() { return dispatch_count; }

int emulator_fail_after(int64_t requests) {
    return std::exchange(requests_before_failure, requests) >= 0;
}

void emulator_fault_after(int64_t commits) { commits_before_fault = commits; }
void emulator_set_max_buffer_length(uint64_t bytes) { max_buffer_length = bytes; }
void emulator_set_working_set(uint64_t bytes) { working_set = bytes; }
}
#pragma GCC visibility pop
