// Objects, the journal, and the controls that tests call.
#include "state.h"

#include <stdarg.h>
#include <stdio.h>

typedef struct {
  char text[1 << 16];
  size_t length;
} Text;

static const char *const KINDS[] = {
    "context", "stream",    "event",  "pool", "module",      "kernel",   "graph",   "node",
    "exec",    "condition", "memory", "host", "reservation", "physical", "mapping",
};

_Thread_local Object *objects;
_Thread_local size_t object_count;
static _Thread_local struct {
  Text journal, complaints;
  unsigned made[MAPPING + 1];
  uint64_t calls, first_failure, last_failure;
  const char *failed;
} *state;

static void append(Text *to, const char *format, va_list arguments) {
  size_t room = sizeof to->text - to->length;
  size_t wanted = vsnprintf(to->text + to->length, room, format, arguments);
  to->length += wanted < room ? wanted : room - 1;
}

void note(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  append(&state->journal, format, arguments);
  va_end(arguments);
}

CUresult complain(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  append(&state->complaints, format, arguments);
  append(&state->complaints, "\n", arguments);
  va_end(arguments);
  return CUDA_ERROR_INVALID_VALUE;
}

bool fails(const char *call) {
  uint64_t index = state->calls++;
  if (index == state->first_failure) state->failed = call;
  return state->first_failure <= index && index <= state->last_failure;
}

Object *create(Kind kind, Object *owner) {
  if (object_count == MAX_OBJECTS) abort();
  Object *object = &objects[object_count++];
  *object = (Object){.kind = kind, .live = true, .owner = owner};
  snprintf(object->name, sizeof object->name, "%s%u", KINDS[kind], ++state->made[kind]);
  return object;
}

void destroy(Object *object) {
  object->live = false;
  EACH (part)
    if (part->live && part->owner == object) destroy(part);
}

Object *use(const char *call, const void *handle, Kind kind) {
  EACH (object)
    if (object == handle && object->kind == kind) {
      if (object->live) return object;
      complain("%s: %s is already destroyed", call, object->name);
      return NULL;
    }
  complain("%s: %p is no %s", call, handle, KINDS[kind]);
  return NULL;
}

CUresult release(const char *call, const void *handle, Kind kind) {
  Object *object = use(call, handle, kind);
  if (!object) return CUDA_ERROR_INVALID_HANDLE;
  if (object->owner)
    return complain("%s: %s belongs to %s", call, object->name, object->owner->name);
  if (fails(call)) {
    object->excused = true;
    return FAULT;
  }
  destroy(object);
  return CUDA_SUCCESS;
}

// The newest piece of memory of this kind, live or not, that holds an address.
Object *memory_at(Kind kind, uint64_t address) {
  Object *found = NULL;
  EACH (object)
    if (object->kind == kind && address - (uint64_t)object->start < object->size) found = object;
  return found;
}

const char *address_name(uint64_t address) {
  static _Thread_local char name[64];
  snprintf(name, sizeof name, "%llu", (unsigned long long)address);
  for (Kind kind = MEMORY; kind <= RESERVATION; kind++) {
    Object *memory = memory_at(kind, address);
    if (memory)
      snprintf(name, sizeof name, "%s+%td", memory->name, (char *)address - memory->start);
  }
  return name;
}

void test_driver_open(void) {
  if (state) abort();
  state = calloc(1, sizeof *state);
  objects = calloc(MAX_OBJECTS, sizeof *objects);
  state->first_failure = UINT64_MAX;
  state->failed = "";
}

void test_driver_close(void) {
  EACH (object)
    if (object->kind != MAPPING) free(object->start);
  free(objects);
  free(state);
  objects = NULL, object_count = 0, state = NULL;
}

// Fails `count` calls, after `skip` more have succeeded.
void test_driver_fail(uint32_t skip, uint32_t count) {
  state->first_failure = state->calls + skip;
  state->last_failure = state->first_failure + count - 1;
}

// The first call that was made to fail, or nothing.
const char *test_driver_failed_call(void) { return state->failed; }

// The journal since it was last taken.
const char *test_driver_take_journal(void) {
  state->journal.text[state->journal.length] = 0;
  state->journal.length = 0;
  return state->journal.text;
}

const char *test_driver_complaints(void) { return state->complaints.text; }

// Adds a complaint for everything that is still held.
const char *test_driver_leaks(void) {
  EACH (object)
    if (object->live && !object->owner && !object->excused) complain("%s is leaked", object->name);
  EACH (object)
    if (object->kind == CONTEXT && object->size) complain("%s is still pushed", object->name);
  return state->complaints.text;
}
