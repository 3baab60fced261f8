/* How tests steer and watch the emulated runtime. Python reads these declarations too. */

/* The caller's own use of a device, as an array library's would be: never traced, never failing. */
void *emulator_allocate(uint64_t bytes, int device, int managed);
void emulator_free(void *memory);
void emulator_copy(void *to, const void *from, uint64_t bytes);

/* The device whose context is current in this thread. A thread starts with none, which is -1. */
int emulator_current_device(void);
void emulator_set_current_device(int device);

/* A bit for each device whose context was made current, and so created, since the last call. */
unsigned emulator_take_contexts(void);

/* The driver's CUDA version, such as 13020, and the devices' architectures, such as 90. */
void emulator_set_machine(int driver, int first_device, int second_device);

/* Allocations and events that have not been freed. */
uint64_t emulator_live_count(void);

/* Runs lanes forwards (1), backwards (-1), or by the default (0): a seeded choice per launch. */
void emulator_set_order(int order);

/* Lets this many calls pass and makes the next one fail, once; -1 fails none. Calls that free or
 * that only ask are passed over. Returns whether the failure before this one was still to come. */
int emulator_fail_after(int64_t calls);

/* Lets this many launches pass. The next is accepted but stops half way; the first wait after it
 * reports that, and then every call does. -1 brings the device back. */
void emulator_fault_after(int64_t launches);

typedef struct emulator_call {
    const char *name;
    int device;
    uintptr_t stream, event;
    uint64_t bytes;
} emulator_call;

/* The calls between these two. The list lasts until the next trace starts. */
void emulator_start_trace(void);
const emulator_call *emulator_stop_trace(uint64_t *count);
