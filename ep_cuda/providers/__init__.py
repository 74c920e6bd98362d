"""Who computes a node: CUDA kernels on a device, or the CPU. Private."""
