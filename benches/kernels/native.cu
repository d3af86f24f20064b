// The benchmark kernels as a CUDA programmer would write them: the algorithms of the WGSL files,
// with no bounds checks and no clearing of shared memory beyond what each needs.

extern "C" __global__ void __launch_bounds__(256)
saxpy(float a, const float* __restrict__ x, float* __restrict__ y, size_t n) {
    unsigned i = blockIdx.x * 256 + threadIdx.x;
    if (i < n) y[i] = a * x[i] + y[i];
}

extern "C" __global__ void __launch_bounds__(256)
reduction(unsigned n, const float* __restrict__ x, float* __restrict__ sums) {
    __shared__ float partial[256];
    unsigned me = threadIdx.x;
    float sum = 0;
    for (unsigned i = blockIdx.x * 256 + me; i < n; i += gridDim.x * 256) sum += x[i];
    partial[me] = sum;
    __syncthreads();
    for (unsigned half = 128; half > 0; half /= 2) {
        if (me < half) partial[me] += partial[me + half];
        __syncthreads();
    }
    if (me == 0) sums[blockIdx.x] = partial[0];
}

extern "C" __global__ void __launch_bounds__(256)
histogram(unsigned n, const float* __restrict__ x, unsigned* __restrict__ bins) {
    __shared__ unsigned local[256];
    unsigned me = threadIdx.x;
    local[me] = 0;
    __syncthreads();
    for (unsigned i = blockIdx.x * 256 + me; i < n; i += gridDim.x * 256)
        atomicAdd(&local[min(unsigned(x[i] * 256), 255u)], 1);
    __syncthreads();
    atomicAdd(&bins[me], local[me]);
}

extern "C" __global__ void __launch_bounds__(256)
transpose(unsigned n, const float* __restrict__ x, float* __restrict__ y) {
    __shared__ float tile[32][33];
    for (unsigned j = 0; j < 32; j += 8) {
        unsigned row = blockIdx.y * 32 + threadIdx.y + j, column = blockIdx.x * 32 + threadIdx.x;
        if (row < n && column < n) tile[threadIdx.y + j][threadIdx.x] = x[row * n + column];
    }
    __syncthreads();
    for (unsigned j = 0; j < 32; j += 8) {
        unsigned row = blockIdx.x * 32 + threadIdx.y + j, column = blockIdx.y * 32 + threadIdx.x;
        if (row < n && column < n) y[row * n + column] = tile[threadIdx.x][threadIdx.y + j];
    }
}

extern "C" __global__ void __launch_bounds__(256)
softmax(unsigned n, const float* __restrict__ x, float* __restrict__ y) {
    __shared__ float partial[256];
    unsigned me = threadIdx.x, row = blockIdx.x * n;
    float most = -3.0e38f;
    for (unsigned i = me; i < n; i += 256) most = fmaxf(most, x[row + i]);
    partial[me] = most;
    __syncthreads();
    for (unsigned half = 128; half > 0; half /= 2) {
        if (me < half) partial[me] = fmaxf(partial[me], partial[me + half]);
        __syncthreads();
    }
    most = partial[0];
    __syncthreads();

    float sum = 0;
    for (unsigned i = me; i < n; i += 256) sum += expf(x[row + i] - most);
    partial[me] = sum;
    __syncthreads();
    for (unsigned half = 128; half > 0; half /= 2) {
        if (me < half) partial[me] += partial[me + half];
        __syncthreads();
    }
    float scale = 1.0f / partial[0];
    for (unsigned i = me; i < n; i += 256) y[row + i] = expf(x[row + i] - most) * scale;
}

extern "C" __global__ void __launch_bounds__(256)
product(unsigned n, const float* __restrict__ x, float* __restrict__ y) {
    __shared__ __align__(16) float a[64][16], b[16][64];
    unsigned tx = threadIdx.x, ty = threadIdx.y;
    float sums[4][4] = {};
    for (unsigned start = 0; start < n; start += 16) {
        #pragma unroll
        for (unsigned i = 0; i < 4; i++) {
            a[ty + 16 * i][tx] = x[(blockIdx.y * 64 + ty + 16 * i) * n + start + tx];
            b[ty][tx + 16 * i] = x[(n + start + ty) * n + blockIdx.x * 64 + tx + 16 * i];
        }
        __syncthreads();
        #pragma unroll
        for (unsigned k = 0; k < 16; k++)
            for (unsigned i = 0; i < 4; i++)
                for (unsigned j = 0; j < 4; j++) sums[i][j] += a[ty * 4 + i][k] * b[k][tx * 4 + j];
        __syncthreads();
    }
    for (unsigned i = 0; i < 4; i++)
        for (unsigned j = 0; j < 4; j++) y[(blockIdx.y * 64 + ty * 4 + i) * n + blockIdx.x * 64 + tx * 4 + j] = sums[i][j];
}
