"""The `iree` pipeline: attach a spec, and let IREE tile."""
