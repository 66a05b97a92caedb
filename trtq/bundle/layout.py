"""Where things are in a bundle. Format 1 freezes these paths."""

from trtq.core.contract import Phase

MANIFEST = "manifest.json"
PLAN = "plan.json"
REPORT = "report.html"
CHECKPOINT = "checkpoint"
KERNELS = "kernels"
TRITON_CONFIG = "config.pbtxt"
EXPORT = "tensorrt_llm"
EXPORTED_ENGINES = f"{EXPORT}/engines/"
EXPORT_OPTIONS = "llm_api.yaml"
EDITABLE = (TRITON_CONFIG, EXPORT_OPTIONS)  # a bundle is still whole if these are changed


def graph_path(phase: Phase) -> str:
    return f"graphs/{phase}.onnx"


def engine_path(phase: Phase) -> str:
    return f"engines/{phase}.engine"


def layer_report_path(phase: Phase) -> str:
    return f"engines/{phase}.layers.txt"
