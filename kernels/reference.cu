// The reference that every kernel must match: a plain matmul of the dequantized weights. It shares no code with MMQ.
#include "abi.h"
#include "operands.cuh"

#include <cmath>

constexpr int TILE = 16;
constexpr int BLOCK = 256;
constexpr int PARTS = 1024;

// All bits set is a NaN, and one that no arithmetic produces.
constexpr uint32_t POISON = 0xFFFFFFFF;

static __global__ void mt_reference(const float * pool, const float * x, float * reference, const int64_t k,
                                    const int64_t columns, const float scale) {
    __shared__ float rows[TILE][TILE + 1];
    __shared__ float cols[TILE][TILE + 1];
    const int64_t column = blockIdx.x * TILE + threadIdx.y;
    float sum = 0.0f;
    for (int64_t k0 = 0; k0 < k; k0 += TILE) {
        const int64_t i = k0 + threadIdx.x;
        rows[threadIdx.y][threadIdx.x] = i < k ? pool[(blockIdx.y * TILE + threadIdx.y) * k + i] : 0.0f;
        cols[threadIdx.y][threadIdx.x] = i < k && column < columns ? x[column * k + i] : 0.0f;
        __syncthreads();
        for (int j = 0; j < TILE; ++j) {
            sum += rows[threadIdx.x][j] * cols[threadIdx.y][j];
        }
        __syncthreads();
    }
    if (column < columns) {
        reference[column * POOL_ROWS + blockIdx.y * TILE + threadIdx.x] = sum * scale;
    }
}

void compute_reference() {
    const operands & o = current;
    const dim3 grid((o.activation_columns() + TILE - 1) / TILE, POOL_ROWS / TILE);
    mt_reference<<<grid, dim3(TILE, TILE), 0, o.stream>>>((const float *)o.pool_floats.data,
                                                          (const float *)o.activations.data, (float *)o.reference.data,
                                                          o.k, o.activation_columns(), o.has_scale ? SCALE : 1.0f);
    CUDA_CHECK(cudaGetLastError());
}

static __host__ __device__ void add(mt_comparison & total, const mt_comparison & part) {
    total.squared_error += part.squared_error;
    total.squared_reference += part.squared_reference;
    total.largest_error = fmax(total.largest_error, part.largest_error);
    total.not_finite += part.not_finite;
    total.stray_writes += part.stray_writes;
}

// A gate lies `rows_to_gate` after its up matrix; without a gate that is 0.
// The rows of `heads` are interleaved, and each head has as many columns as any other; without a batch it is 1.
// Values are tested by their bits, as fast math may assume that there are no NaNs.
static __global__ void mt_compare_columns(mt_comparison * parts, const uint32_t * result, const float * reference,
                                          const int32_t * ids, const int64_t m, const int64_t columns,
                                          const int64_t columns_per_activation, const int64_t first_row,
                                          const int64_t rows_to_gate, const float * addend, const int64_t heads) {
    float squared_error = 0.0f, squared_reference = 0.0f, largest_error = 0.0f;
    uint32_t not_finite = 0, stray_writes = 0;
    for (int64_t column = int64_t(blockIdx.x) - POISON_COLUMNS; column < columns + POISON_COLUMNS; column += PARTS) {
        const bool is_outside = column < 0 || column >= columns;
        const int64_t matrix_row = first_row + (ids && !is_outside ? ids[column] * m : column / (columns / heads));
        const int64_t expected_at = column / columns_per_activation * POOL_ROWS;
        for (int64_t i = threadIdx.x; i < m; i += BLOCK) {
            const uint32_t bits = result[column * m + i];
            if (is_outside) {
                stray_writes += bits != POISON;
            } else if ((bits >> 23 & 0xFF) == 0xFF) {
                ++not_finite;
            } else {
                const float added = addend ? addend[(ids ? ids[column] * m : 0) + i] : 0.0f;
                float expected = reference[expected_at + pool_row(matrix_row + i * heads)] + added;
                if (rows_to_gate) {
                    const float gate = reference[expected_at + pool_row(matrix_row + rows_to_gate + i)] + added;
                    expected *= gate / (1.0f + expf(-gate));
                }
                const float error = fabsf(__uint_as_float(bits) - expected);
                squared_error += error * error;
                squared_reference += expected * expected;
                largest_error = fmaxf(largest_error, error);
            }
        }
    }
    __shared__ mt_comparison sums[BLOCK];
    sums[threadIdx.x] = {squared_error, squared_reference, largest_error, not_finite, stray_writes};
    for (unsigned half = BLOCK / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) {
            add(sums[threadIdx.x], sums[threadIdx.x + half]);
        }
    }
    if (threadIdx.x == 0) {
        parts[blockIdx.x] = sums[0];
    }
}

void mt_poison() {
    const operands & o = current;
    if (o.gated) {
        CUDA_CHECK(cudaMemsetAsync(o.products.data, 0xFF, o.product_bytes(), o.stream));
    }
    CUDA_CHECK(cudaMemsetAsync(o.output.data, 0xFF, (o.output_columns() + 2 * POISON_COLUMNS) * o.m * sizeof(float),
                               o.stream));
}

void mt_compare(const int32_t rotation, mt_comparison * comparison) {
    const operands & o = current;
    static mt_comparison parts[PARTS];
    // The operation is done with its scratch memory by the time this runs.
    mt_comparison * device_parts = (mt_comparison *)o.scratch.data;
    const int64_t rows = o.matrices() * o.m;
    mt_compare_columns<<<PARTS, BLOCK, 0, o.stream>>>(
        device_parts, (const uint32_t *)o.result(), (const float *)o.reference.data, o.routing(rotation), o.m,
        o.output_columns(), o.shared ? o.slots() : 1, o.up_tensor(rotation) * rows, o.gated ? rows : 0, o.addend(),
        std::max<int64_t>(o.heads, 1));
    CUDA_CHECK(cudaGetLastError());
    CUDA_CHECK(cudaMemcpyAsync(parts, device_parts, sizeof(parts), cudaMemcpyDeviceToHost, o.stream));
    CUDA_CHECK(cudaStreamSynchronize(o.stream));
    *comparison = {};
    for (const mt_comparison & part : parts) {
        add(*comparison, part);
    }
}
