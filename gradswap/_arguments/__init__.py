"""A call's data: containers, parameters, the plan, outputs, and the NumPy boundary."""
