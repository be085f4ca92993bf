// Launched with blocks of 256 threads, and as many blocks as cover the n elements.
__global__ void block_sum(const float* x, float* sums, int n) {
  // Your code goes here.
}
