static __device__ unsigned long long now(void)
{
	unsigned long long nanoseconds;

	asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
	return nanoseconds;
}

/* Stands for a training step: it reads its batch, and lasts for a set time. */
extern "C" __global__ void step(const volatile char *batch, unsigned long long nanoseconds)
{
	unsigned long long start = now();

	while (now() - start < nanoseconds)
		(void)batch[threadIdx.x];
}
