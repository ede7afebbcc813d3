// A CUDA driver with no GPU. It does work at once, in host memory, and keeps a journal of the graph
// calls as C sees them. It complains of every misuse, and fails the call that a test chooses.
//
// Each thread has a driver of its own, so that tests run side by side.
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(hidden)

enum { MAX_OBJECTS = 4096, MAX_PARAMETERS = 8, MAX_EDGES = 8, TOTAL_MEMORY = 1 << 30 };

typedef enum {
  CONTEXT,
  STREAM,
  EVENT,
  POOL,
  MODULE,
  KERNEL,
  GRAPH,
  NODE,
  EXEC,
  CONDITION,
  MEMORY,
  HOST,
  RESERVATION,
  PHYSICAL,
  MAPPING,
} Kind;

// A kernel launch, a copy or a fill, with the values of the kernel's arguments.
typedef struct {
  CUgraphNodeParams params;
  uint64_t arguments[MAX_PARAMETERS];
  void *pointers[MAX_PARAMETERS];
} Work;

// Every handle points to one of these. None is reused, so a stale handle is always recognised.
typedef struct Object {
  Kind kind;
  char name[32];
  bool live;
  bool excused;          // its release was made to fail, or it lasts as long as the process
  struct Object *owner;  // what it dies with: a node's graph, a body's node, a kernel's module
  char *start;           // memory's first byte, or a module's text
  size_t size;           // memory's bytes, a kernel's parameters or a node's edges
  union {
    struct Object *capture;  // a stream's
    size_t parameter_sizes[MAX_PARAMETERS];
    struct {
      Work work;
      struct Object *after[MAX_EDGES];
      CUgraphEdgeData edges[MAX_EDGES];
      CUgraph bodies[MAX_EDGES];
      struct Object *original;  // the node that an instance's is a copy of
    };
  };
} Object;

extern _Thread_local Object *objects;
extern _Thread_local size_t object_count;
#define EACH(o) for (Object *o = objects; o < objects + object_count; o++)

Object *create(Kind kind, Object *owner);
void destroy(Object *object);
// The live object of this kind behind a handle. Anything else is a complaint, and null.
Object *use(const char *call, const void *handle, Kind kind);
Object *memory_at(Kind kind, uint64_t address);
const char *address_name(uint64_t address);
CUresult release(const char *call, const void *handle, Kind kind);

// Counts a call, and says whether it is to fail.
bool fails(const char *call);
__attribute__((format(printf, 1, 2))) void note(const char *format, ...);
__attribute__((format(printf, 1, 2))) CUresult complain(const char *format, ...);

CUresult read_work(const char *call, const CUgraphNodeParams *params, Work *work);
void note_work(const Work *work);
void run(const Work *work);
Object *add_node(Object *graph, const Work *work);

#pragma GCC visibility pop

#define FAULT CUDA_ERROR_OUT_OF_MEMORY
#define ENTER \
  if (fails(__func__)) return FAULT
#define USE(name, handle, kind)               \
  Object *name = use(__func__, handle, kind); \
  if (!name) return CUDA_ERROR_INVALID_HANDLE
#define REQUIRE(condition) \
  if (!(condition)) return complain("%s: expected %s", __func__, #condition)
