// Runs the calls of a segment, and allocates their temporary tensors. segments.py writes the script.
#pragma once
#include <stdarg.h>

#include "basics.hpp"

// A script is an array of longs: this header, and then each Call followed by its CallViews and its numbers.
struct Script {
  long given, slots, calls;  // a slot holds one tensor; the first `given` slots are the caller's
};
struct Call {
  int (*function)(long j, void* const* pointers, const long* numbers);
  long views, numbers;  // how many of each follow
};
struct CallView {
  long slot, bytes, offset, offset_per_micro_batch, is_freed_after;
};

// Takes the micro-batch index `j` and a pointer for each given slot. Stops at the first call that fails.
extern "C" int run_segment(const Script* script, long j, ...) {
  char *data[script->slots], *memory[script->slots];
  va_list given;
  va_start(given, j);
  for (long s = 0; s < script->slots; ++s) data[s] = s < script->given ? va_arg(given, char*) : nullptr, memory[s] = nullptr;
  va_end(given);
  int status = 0;
  const Call* call = (const Call*)(script + 1);
  for (long done = 0; done < script->calls && !status; ++done) {
    const CallView* const views = (const CallView*)(call + 1);
    const long* const numbers = (const long*)(views + call->views);
    void* pointers[call->views];
    for (long v = 0; v < call->views; ++v) {
      const CallView& view = views[v];
      if (!data[view.slot]) data[view.slot] = aligned(memory[view.slot] = allocate(view.bytes));
      pointers[v] = data[view.slot] + view.offset + j * view.offset_per_micro_batch;
    }
    status = call->function(j, pointers, numbers);
    for (long v = 0; v < call->views; ++v)
      if (views[v].is_freed_after) free(memory[views[v].slot]), memory[views[v].slot] = nullptr;
    call = (const Call*)(numbers + call->numbers);
  }
  for (long s = script->given; s < script->slots; ++s) free(memory[s]);
  return status;
}
