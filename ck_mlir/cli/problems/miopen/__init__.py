"""The problems that MIOpenDriver states and ckProfiler does not."""
