"""Train, evaluate and compare clustering-based self-supervised image encoders.

The names in ``__all__`` are the public interface. Everything else is internal.
"""

import pkgutil
from importlib import import_module
from typing import Any

# In a checkout this folder shadows the installed one, which alone holds methods/ and benchmarks/.
__path__ = pkgutil.extend_path(__path__, __name__)

# Imported on first use, so that `sslbench --help` and `compare` never wait for torch.
_HOMES = {
    "RunError": "runtime.errors",
    "UsageError": "runtime.errors",
    "Settings": "runtime.settings",
    "Method": "training.method",
    "Batch": "training.method",
    "Position": "training.method",
    "Setup": "training.method",
    "Network": "nn",
    "mlp": "nn",
    "sinkhorn": "algorithms.sinkhorn",
    "Benchmark": "evaluation.benchmark",
    "ImageBenchmark": "evaluation.benchmark",
    "Context": "evaluation.benchmark",
    "Outcome": "evaluation.benchmark",
    "NotApplicable": "evaluation.benchmark",
    "Request": "encoders.extraction",
    "CentreCrop": "data.views.fixed",
    "Metric": "schema",
    "train": "training.run",
    "sweep": "sweeps.run",
    "evaluate": "evaluation.run",
    "compare": "reporting.compare",
    "cluster": "analysis.cluster",
    "load_encoder": "encoders.loading",
    "inspect": "encoders.inspection",
    "export": "encoders.export",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sslbench' has no attribute {name!r}")
    return getattr(import_module(f"sslbench.{_HOMES[name]}"), name)
