"""ONNX models. Each identity's run in a child of the executor, as ONNX Runtime can crash."""
