"""Lengths whose unit is written out in a header."""

MM_PER_UNIT = {
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
    # The micro sign, the Greek letter, and ImageJ's escape of the first.
    **dict.fromkeys(("µm", "μm", r"\u00b5m", "um", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("m", "meter", "metre"), 1000.0),
}


def mm_per(unit: str) -> float | None:
    """None for pixels, and for inches, which only come from a printer's resolution."""
    return MM_PER_UNIT.get(unit.strip().lower().removesuffix("s"))
