#include "base.cuh"
#include "codegen/middle.cuh"
int top;
