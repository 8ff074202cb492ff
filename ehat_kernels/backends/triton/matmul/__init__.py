"""A sliced linear layer's three matmuls: the output, the input's gradient and the weight's."""
