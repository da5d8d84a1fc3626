"""SparseDownsample, SparseUpsample and SparseSubdivide."""

from . import downsample, scatters, segments, subdivide, upsample

RULES = [*segments.RULES, *scatters.RULES, *downsample.RULES, *subdivide.RULES, *upsample.RULES]
