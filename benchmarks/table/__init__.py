"""The table of GPU figures. `benchmarks.modelled` counts it on a simulated GPU, and `benchmarks.gpu` measures it."""
