// A stand-in for the Objective-C runtime. It ends the process over an unknown selector, a message
// to a freed object, or an autorelease outside a pool.
#pragma once

#include <stdarg.h>
#include <stdint.h>

#include <functional>
#include <mutex>
#include <optional>
#include <string_view>

namespace objects {

using Word = uintptr_t; // any argument or result but a struct
using Id = Word;        // never reused
using Answer = std::optional<Word>;

class Message {
  public:
    Message(std::string_view selector, va_list *arguments)
        : selector(selector), arguments(arguments) {}

    bool operator==(std::string_view name) const { return selector == name; }
    template <class T = Word> T next() { return va_arg(*arguments, T); }

  private:
    std::string_view selector;
    va_list *arguments;
};

struct Object {
    virtual ~Object() = default;
    // Gives nothing for a selector that it does not know.
    virtual Answer receive(Message &) { return {}; }
    virtual bool responds_to(std::string_view) const { return false; }
};

// Held while a message is answered.
extern std::recursive_mutex &turn;

// Takes the object, and gives the one reference to it.
Id make(Object *object);
Id retain(Id id);
void release(Id id);
Id autorelease(Id id);

Object &find(Id id);
[[noreturn]] void fail_at_class();

template <class Class> Class &as(Id id) {
    Class *object = dynamic_cast<Class *>(&find(id));
    if (!object)
        fail_at_class();
    return *object;
}

// The references that have not been released, pools included.
uint64_t reference_count();

// `receive` answers the messages to the class itself.
void define_class(const char *name, std::function<Answer(Message &)> receive);

} // namespace objects
