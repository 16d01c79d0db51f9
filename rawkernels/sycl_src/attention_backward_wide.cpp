// Attention's backward pass for heads so wide that their tiles do not fit in local memory.
#define TILES_IN_SCRATCH 1
#include "attention_backward.cpp"
