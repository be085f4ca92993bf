// Launched with any number of blocks, of any size.
__global__ void histogram(const int* values, int* counts, int n, int bins) {
  // Your code goes here.
}
