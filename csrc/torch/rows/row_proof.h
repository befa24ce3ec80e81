#pragma once

#include "rows/describe_rows.h"
#include "rows/place.h"

namespace ebbtide {

// Whether this kind of call gives the same bits in blocks on this machine. If so, it fills in the
// call's results.
//
// The first time in a session, it runs the operator on made-up rows of the same width, strides and
// alignment: on as many as fit, at once and then in blocks. So nothing depends on the program's
// values, which are often all alike in a first step. The host waits for that once.
bool prove_rows(const Place& place, DescribedCall& described, Bytes block);

}  // namespace ebbtide
