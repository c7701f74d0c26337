/* Adds to *sum each word times its position, so that a word out of place shows too. */
extern "C" __global__ void checksum(const unsigned int *words, unsigned long long nr,
				    unsigned long long *sum)
{
	unsigned long long stride = (unsigned long long)gridDim.x * blockDim.x, part = 0;

	for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < nr; i += stride)
		part += words[i] * (i + 1);
	atomicAdd(sum, part);
}
