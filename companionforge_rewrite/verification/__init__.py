"""Running an original beside its fused model: to compare their numbers, or their costs.

onnxruntime and the kernels are imported only by the calls.
"""

from companionforge_rewrite.verification.benchmarking import Benchmark, bench
from companionforge_rewrite.verification.feeds import Inputs
from companionforge_rewrite.verification.outcome import Verification
from companionforge_rewrite.verification.running import run_file
from companionforge_rewrite.verification.verifying import verify

__all__ = ["Benchmark", "Inputs", "Verification", "bench", "run_file", "verify"]
