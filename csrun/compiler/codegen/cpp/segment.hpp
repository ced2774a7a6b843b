// Runs the steps of a segment, and allocates their temporary tensors. segments.py writes the script.
#pragma once
#include <stdarg.h>

#include "basics.hpp"

// A script is an array of longs: this header, and then each Step followed by its StepViews and its numbers.
struct Script {
  long given, slots, steps;  // a slot holds one tensor; the first `given` slots are the caller's
};
struct Step {
  int (*function)(long j, void* const* pointers, const long* numbers);
  long views, numbers;  // how many of each follow
};
struct StepView {
  long slot, bytes, offset, offset_per_micro_batch, is_freed_after;
};

// Takes the micro-batch index `j` and a pointer for each given slot. Stops at the first step that fails.
extern "C" int run_segment(const Script* script, long j, ...) {
  char *data[script->slots], *memory[script->slots];
  va_list given;
  va_start(given, j);
  for (long s = 0; s < script->slots; ++s) data[s] = s < script->given ? va_arg(given, char*) : nullptr, memory[s] = nullptr;
  va_end(given);
  int status = 0;
  const Step* step = (const Step*)(script + 1);
  for (long done = 0; done < script->steps && !status; ++done) {
    const StepView* const views = (const StepView*)(step + 1);
    const long* const numbers = (const long*)(views + step->views);
    void* pointers[step->views];
    for (long v = 0; v < step->views; ++v) {
      const StepView& view = views[v];
      if (!data[view.slot]) data[view.slot] = aligned(memory[view.slot] = allocate(view.bytes));
      pointers[v] = data[view.slot] + view.offset + j * view.offset_per_micro_batch;
    }
    status = step->function(j, pointers, numbers);
    for (long v = 0; v < step->views; ++v)
      if (views[v].is_freed_after) free(memory[views[v].slot]), memory[views[v].slot] = nullptr;
    step = (const Step*)(numbers + step->numbers);
  }
  for (long s = script->given; s < script->slots; ++s) free(memory[s]);
  return status;
}
