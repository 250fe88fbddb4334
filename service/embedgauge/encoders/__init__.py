"""ONNX encoders that turn text or table rows into vectors."""
