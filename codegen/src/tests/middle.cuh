#include "base.cuh"
int middle;
