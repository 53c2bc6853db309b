"""Changes a graph: new nodes, dead nodes, inlined functions and a higher opset."""
