"""Models as single ONNX files. Exporting and loading need the `onnx` extra."""

from leafspot.errors import require

require("onnx", "onnx", "onnxscript", "onnxruntime")
