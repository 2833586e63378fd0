// Every operator on the CPU. One file, so that what they share is compiled once.
#include "add2/cpu/launch.h"
#include "add2/functors/add.h"

template void add2::cpu::launch(const Plan&, const Add&, const Context&);
