#pragma once

#include <functional>

namespace ebbtide::os {

// Lets SIGTERM end the process only after `last_words` has run, on a thread of its own, or after 20
// seconds. So it works while the program's threads are stuck. It does nothing if the program
// handles or ignores the signal, and a handler that the program sets later replaces it.
//
// Call it once in a process. A forked child has the default again, and may call it too.
void before_termination(std::function<void()> last_words);

}  // namespace ebbtide::os
