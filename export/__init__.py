"""Makes a bundle: transforms, solvers, calibration and the pipeline."""
