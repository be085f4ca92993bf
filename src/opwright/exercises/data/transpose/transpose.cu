// Launched with blocks of (32, 32) threads. blockIdx.x counts tiles along the columns of x, and
// blockIdx.y along its rows.
__global__ void transpose(const float* x, float* out, int rows, int columns) {
  const int row = blockIdx.y * 32 + threadIdx.y, column = blockIdx.x * 32 + threadIdx.x;
  if (row < rows && column < columns) out[column * rows + row] = x[row * columns + column];
}
