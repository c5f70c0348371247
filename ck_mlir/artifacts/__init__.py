"""What outlives a process: saved kernels and tuning results."""
