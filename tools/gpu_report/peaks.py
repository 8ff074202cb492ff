"""What model FLOPs utilisation is a share of."""

# NVIDIA's dense 16-bit TFLOP/s, by the first part of a name that fits.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}


def peak_flops(card):
    return next((1e12 * peak for name, peak in PEAKS.items() if name in (card or "")), None)
