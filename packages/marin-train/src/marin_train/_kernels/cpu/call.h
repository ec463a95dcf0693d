// How XLA calls a kernel, through its foreign function interface, and how a kernel's tasks share XLA's threads.

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/param.h>

#include "xla/ffi/api/c_api.h"

typedef const XLA_FFI_CallFrame *Call;
typedef void Task(Call call, long task);

#define BUFFER(i) ((XLA_FFI_Buffer *)call->args.args[i])
#define IN(i) (BUFFER(i)->data)
#define OUT(i) (((XLA_FFI_Buffer *)call->rets.rets[i])->data)
#define DIM(i, axis) (BUFFER(i)->dims[axis])

// Below this many entries, waking a thread costs more than it saves.
#define WORTH_THREADS (1 << 17)

typedef struct {
  Task *run;
  Call call;
  long tasks;
  atomic_long taken, done, holders;
} Job;

static void take_tasks(Job *job) {
  for (long task; (task = job->taken++) < job->tasks; job->done++) job->run(job->call, task);
}

static void let_go(Job *job) {
  if (--job->holders == 0) free(job);
}

static void help(void *job) {
  take_tasks(job);
  let_go(job);
}

static long count_helpers(Call call, long tasks) {
  int64_t entries = 1, threads = 1;
  for (long axis = 0; axis < BUFFER(0)->rank; axis++) entries *= DIM(0, axis);
  if (entries < WORTH_THREADS) return 0;
  XLA_FFI_ThreadPool_NumThreads_Args ask = {sizeof ask, NULL, call->ctx, &threads};
  XLA_FFI_Error_Destroy_Args no_pool = {sizeof no_pool, NULL, call->api->XLA_FFI_ThreadPool_NumThreads(&ask)};
  if (no_pool.error) call->api->XLA_FFI_Error_Destroy(&no_pool);
  return MAX(1, MIN(threads, tasks)) - 1;
}

// The caller works too, and waits only for tasks that have begun, so a pool with no free thread cannot block it.
static void run_tasks(Call call, Task *run, long tasks) {
  long helpers = count_helpers(call, tasks);
  Job *job = malloc(sizeof(Job));
  *job = (Job){run, call, tasks, 0, 0, helpers + 1};
  XLA_FFI_ThreadPool_Schedule_Args order = {sizeof order, NULL, call->ctx, help, job};
  while (helpers--) call->api->XLA_FFI_ThreadPool_Schedule(&order);
  take_tasks(job);
  while (job->done < tasks) sched_yield();
  let_go(job);
}

// XLA's first call asks only for the version of the interface.
static int told_version(Call call) {
  if (!call->extension_start || call->extension_start->type != XLA_FFI_Extension_Metadata) return 0;
  XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)call->extension_start)->metadata;
  XLA_FFI_Api_Version version = {sizeof version, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
  metadata->api_version = version;
  metadata->traits = 0;
  return 1;
}

// Defines a kernel by the body of one of its tasks. Tasks write apart, so no result depends on the threads.
#define KERNEL(name, tasks)                                       \
  static Task name##_task;                                        \
  XLA_FFI_Error *name(Call call) {                                \
    if (!told_version(call)) run_tasks(call, name##_task, tasks); \
    return NULL;                                                  \
  }                                                               \
  static void name##_task(Call call, long task)
