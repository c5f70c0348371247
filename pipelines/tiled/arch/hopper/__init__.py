"""NVIDIA's Hopper."""
