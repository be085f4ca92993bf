// Launched with blocks of any size, and with at least n threads in all.
__global__ void differences(const float* x, float* out, int n) {
  // Your code goes here.
}
