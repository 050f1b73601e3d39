"""Moments and cumulants of samples. `MomentAccumulator` lies outside, where pickles name it."""
