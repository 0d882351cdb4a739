"""The handles behind a description, the flat buffers of trained weights, and the route that gradients take."""
