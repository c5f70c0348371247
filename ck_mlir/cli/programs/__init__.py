"""CK's examples and ckProfiler's operations, a row each."""
