extern "C" __global__ void saxpy(float a, const float* x, float* y, size_t n) {
    size_t stride = (size_t)gridDim.x * blockDim.x;
    for (size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; i < n; i += stride) {
        y[i] += a * x[i];
    }
}

// c = a b, where b has 1024 rows and columns. Each block of 32 by 32 threads makes one tile.
extern "C" __global__ void product(const float* a, const float* b, float* c) {
    __shared__ float left[32][32], right[32][32];
    unsigned x = threadIdx.x, y = threadIdx.y;
    unsigned column = blockIdx.x * 32 + x, row = blockIdx.y * 32 + y;
    float sum = 0;
    for (unsigned tile = 0; tile < 1024; tile += 32) {
        left[y][x] = a[row * 1024 + tile + x];
        right[y][x] = b[(tile + y) * 1024 + column];
        __syncthreads();
        for (unsigned k = 0; k < 32; k++) sum += left[y][k] * right[k][x];
        __syncthreads();
    }
    c[row * 1024 + column] = sum;
}
