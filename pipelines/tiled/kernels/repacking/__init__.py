"""A contraction after a launch that copies its awkward operands into a layout that it can load widely."""
