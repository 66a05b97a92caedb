"""Recording a step of a model as a strongly typed ONNX graph."""
