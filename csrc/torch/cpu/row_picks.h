// Picking rows of a mapped file a few at a time.
//
// The kernel maps a whole folio of the page cache for each row that is touched, up to 2 MiB in a
// few microseconds. So one batch can map all of a table before the watchdog wakes. Rows are only
// copied, so the parts give the whole's bits.
#pragma once

#include <ATen/core/boxing/BoxedKernel.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>
#include <c10/util/FunctionRef.h>

namespace ebbtide {

// index_select, which embedding calls, and indexing by a tensor.
bool picks_rows(const c10::FunctionSchema& schema);

// Runs such an operator through `run_part` and returns true, if its table is a mapped file that the
// budget has no room for. Otherwise it leaves the stack as it is.
bool try_pick_in_parts(c10::Stack& stack, int argument_count,
                       c10::function_ref<void(c10::Stack&)> run_part);

}  // namespace ebbtide
