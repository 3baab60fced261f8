#include "tests/backends/emulation/metal/objects.hpp"

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "tests/backends/emulation/fibres.hpp"

namespace objects {

// These are never destroyed: arrays may be freed while the process exits.
std::recursive_mutex &turn = *new std::recursive_mutex;

namespace {

struct Entry {
    Object *object;
    uint64_t references;
};

std::map<Id, Entry> &live() {
    static auto &entries = *new std::map<Id, Entry>;
    return entries;
}

std::map<std::string, Id> &classes() {
    static auto &ids = *new std::map<std::string, Id>;
    return ids;
}

Entry &entry_of(Id id) {
    const auto found = live().find(id);
    if (found == live().end())
        fibres::fail("an object that was freed, or never made, is used");
    return found->second;
}

struct Class : Object {
    std::function<Answer(Message &)> method;

    explicit Class(std::function<Answer(Message &)> method) : method(std::move(method)) {}
    Answer receive(Message &message) override { return method(message); }
};

struct Pool;
thread_local Pool *innermost;

struct Pool : Object {
    Pool *outer = std::exchange(innermost, this);
    std::vector<Id> pending;

    ~Pool() override {
        if (std::exchange(innermost, outer) != this)
            fibres::fail("a pool is drained out of order, or on another thread");
        for (const Id id : pending)
            release(id);
    }
};

__attribute__((constructor)) void define_pools() {
    define_class("NSAutoreleasePool",
                 [](Message &message) { return message == "alloc" ? make(new Pool) : Answer{}; });
}

Answer deliver(Id receiver, Message &message) {
    Object &object = find(receiver);
    if (message == "init")
        return receiver;
    if (message == "retain")
        return retain(receiver);
    if (message == "release" || (message == "drain" && dynamic_cast<Pool *>(&object)))
        return release(receiver), 0;
    if (message == "respondsToSelector:")
        return object.responds_to(message.next<const char *>());
    return object.receive(message);
}

} // namespace

Id make(Object *object) {
    static Id latest = 0;
    live()[latest += 16] = {object, 1};
    return latest;
}

Object &find(Id id) { return *entry_of(id).object; }

void fail_at_class() { fibres::fail("an argument is an object of the wrong class"); }

Id retain(Id id) {
    entry_of(id).references++;
    return id;
}

void release(Id id) {
    if (--entry_of(id).references == 0)
        delete live().extract(id).mapped().object;
}

Id autorelease(Id id) {
    if (!innermost)
        fibres::fail("an object is autoreleased with no pool in place");
    innermost->pending.push_back(id);
    return id;
}

uint64_t reference_count() {
    uint64_t count = 0;
    for (const auto &[_, entry] : live())
        count += entry.references;
    return count;
}

void define_class(const char *name, std::function<Answer(Message &)> receive) {
    classes()[name] = make(new Class(std::move(receive)));
}

} // namespace objects

#pragma GCC visibility push(default)
extern "C" {

// A selector is its own name.
const char *sel_registerName(const char *name) { return name; }

objects::Id objc_getClass(const char *name) {
    const auto found = objects::classes().find(name);
    if (found == objects::classes().end())
        fibres::fail("there is no class %s", name);
    return found->second;
}

// Callers cast this to each method's signature. On Linux, variadic arguments arrive the same way.
objects::Word objc_msgSend(objects::Id receiver, const char *selector, ...) {
    if (!receiver)
        return 0;
    const std::lock_guard lock(objects::turn);
    va_list arguments;
    va_start(arguments, selector);
    objects::Message message(selector, &arguments);
    const objects::Answer answer = objects::deliver(receiver, message);
    va_end(arguments);
    if (!answer)
        fibres::fail("an object does not know the selector %s", selector);
    return *answer;
}
}
#pragma GCC visibility pop
