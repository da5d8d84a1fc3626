"""SparseDownsample, SparseUpsample and SparseSubdivide."""

from . import downsample, segments, subdivide, upsample

RULES = [*segments.RULES, *downsample.RULES, *subdivide.RULES, *upsample.RULES]
