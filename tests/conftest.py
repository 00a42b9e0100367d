import os

# Test processes run side by side on tiny arrays, where more threads would only wait on each other.
os.environ["OMP_NUM_THREADS"] = "1"
for name in ("AUTOSEG_ROOT", "AUTOSEG_PRECISION", "nnUNet_raw", "nnUNet_preprocessed"):
    os.environ.pop(name, None)
