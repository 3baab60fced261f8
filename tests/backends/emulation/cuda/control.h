/* How tests steer and watch the emulated runtime. Python reads these declarations too. */

/* The caller's own use of a device, as an array library's would be: never traced, never failing. */
void *emulator_allocate(uint64_t bytes, int device, int managed);
void emulator_free(void *memory);
void emulator_copy(void *to, const void *from, uint64_t bytes);

/* Notes that the caller waits for the device, as it does to read an array. */
void emulator_wait(void);

/* The device whose context is current in this thread. A thread starts with none, which is -1. */
int emulator_current_device(void);
void emulator_set_current_device(int device);

/* A bit for each device whose context was made current, and so created, since the last call. */
unsigned emulator_take_contexts(void);

/* The driver's CUDA version, such as 13020, and the devices' architectures, such as 90. */
void emulator_set_machine(int driver, int first_device, int second_device);

/* Takes all other host memory for managed, so that a CPU library's arrays can stand in for a GPU's.
 */
void emulator_manage_host_memory(int manages);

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
    int waits; /* whether it blocks the host until the device has caught up */
} emulator_call;

/* Traces may nest. Starting gives the index at which this one's calls begin, in the list that
 * stopping gives. The list lasts until the next call. */
uint64_t emulator_start_trace(void);
const emulator_call *emulator_stop_trace(uint64_t *count);

typedef struct emulator_graph emulator_graph;

/* Between these two, work on the stream is recorded and not run. If the capture broke one of CUDA's
 * rules there is no graph, and `refusal` says which until the next capture ends. */
void emulator_begin_capture(uintptr_t stream);
emulator_graph *emulator_end_capture(const char **refusal);

/* Records work of the caller's own, such as an array library's kernel. */
void emulator_capture_work(uintptr_t stream, void (*work)(void));

uint64_t emulator_launch_count(const emulator_graph *graph);
void emulator_replay(const emulator_graph *graph);
void emulator_free_graph(emulator_graph *graph);
