"""Tests of the analysis, and the random nodes that they draw."""
