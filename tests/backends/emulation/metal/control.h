/* How tests steer and watch the stand-in for Metal. Python reads these declarations too. */

/* References to objects that have not been released. */
uint64_t emulator_reference_count(void);

/* Command buffers and dispatches that have been committed. */
uint64_t emulator_commit_count(void);
uint64_t emulator_dispatch_count(void);

/* Lets this many requests for a buffer, command buffer or encoder pass, and answers the next with
 * nil, once; -1 fails none. Returns whether the failure before this one was still to come. */
int emulator_fail_after(int64_t requests);

/* Lets this many command buffers pass. The next stops half way, with an error. */
void emulator_fault_after(int64_t commits);

void emulator_set_max_buffer_length(uint64_t bytes);
void emulator_set_working_set(uint64_t bytes);
