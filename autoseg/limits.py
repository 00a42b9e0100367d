"""The largest inputs accepted. Anything larger is refused before memory is asked for."""

MAX_VOXELS = 2**31  # a channel, as stored and as resampled; four scans of 512x512x2048
MAX_CLASSES = 1000
MAX_LABEL_VALUE = 2**31 - 1
MAX_JSON_BYTES = 64 * 2**20
