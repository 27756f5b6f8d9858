"""Running trained models: posterior dumps, streaming, recognition, evaluation and ONNX export."""
